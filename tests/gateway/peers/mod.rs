//! What the operator learns about peers, and the commands that probe, add and remove them.

mod editing;
mod health;
mod ping;
mod refusals;

use serde_json::Value;
use tightwire_tests::rig::{Network, run};
use tightwire_tests::{Finished, binary};

/// Runs `tightwire` on the near gateway.
fn tightwire(network: &Network, arguments: &[&str]) -> Finished {
    network.near.gateway.run(binary(), arguments).unwrap()
}

fn json(finished: Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:?}"))
}

fn show(network: &Network) -> Value {
    json(network.command("show", "--json"))
}

/// Has the router drop the packets that match, and no others.
fn drop_in_router(network: &Network, matches: &str) {
    let rules = format!(
        "nft flush ruleset; add table inet path; \
         add chain inet path forward {{ type filter hook forward priority 0; }}; \
         add rule inet path forward {matches} drop"
    );
    run(network.router.namespace(), &rules);
}

#[track_caller]
fn assert_has_line(text: &str, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(
        text.lines().any(has_all),
        "no line with {parts:?} in\n{text}"
    );
}

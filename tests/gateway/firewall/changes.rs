//! Rules that come and go under traffic.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::firewall::*;
use tightwire_tests::network::Family;
use tightwire_tests::offload::{LEGACY_DELAY, NFTABLES_DELAY, Protocol, assert_stops_within};
use tightwire_tests::rig::{Network, Setup, wait_for_status};
use tightwire_tests::traffic::transfer;
use tightwire_tests::{Gateway, TIMEOUT, wait_until};

/// Far more than a TCP window, so conntrack loses the connection if it misses this many bytes.
const STEP: u64 = 12 << 20;

fn drop_invalid() -> String {
    chain(
        "inet",
        "routed",
        "filter hook forward",
        "ct state invalid drop",
    )
}

/// Runs `changes` during one TCP connection, which must then deliver all its bytes. `changes` gets
/// a function that returns once another [`STEP`] of bytes has been sent.
fn under_a_connection(network: &Network, changes: impl FnOnce(&dyn Fn())) {
    let (near, far) = network.hosts(Family::V4);
    // Conntrack refuses the retransmission of a segment from before it took the connection up, with
    // any WireGuard. A window that no queue overflows with keeps a busy machine from losing one.
    (near.namespace.sysctl("ipv4/tcp_wmem", "4096 131072 131072")).unwrap();
    let (progress, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let deadline = Instant::now() + 4 * TIMEOUT;
    let more = |sent| {
        progress.store(sent, Relaxed);
        // The other tests need the CPUs too.
        thread::sleep(Duration::from_millis(1));
        !is_done.load(Relaxed) && Instant::now() < deadline
    };
    let wait_for_progress = || {
        let goal = progress.load(Relaxed) + STEP;
        wait_until("the connection to go on", || progress.load(Relaxed) >= goal);
    };
    thread::scope(|scope| {
        let connection = scope.spawn(|| transfer(&near, &far, more));
        wait_for_progress();
        changes(&wait_for_progress);
        wait_for_progress();
        is_done.store(true, Relaxed);
        connection.join().unwrap().unwrap();
    });
}

fn fast_packets(gateway: &Gateway) -> u64 {
    gateway.status().unwrap().packets.fast.total()
}

#[test]
fn a_connection_survives_a_flush_that_leaves_connection_tracking_on() {
    // Conntrack follows the forwarded packets, although no rule looks at them.
    let elsewhere = [
        chain("inet", "local", "filter hook input", "ct state new counter"),
        "table inet other { chain unused { ct state new counter; }; }\n".into(),
    ];
    for rules in elsewhere {
        let network = Setup::ON_VETH.network();
        load(&network, &(rules + &drop_invalid()));
        let gateway = network.start();
        under_a_connection(&network, |wait_for_progress| {
            run(&network, "nft flush chain inet test routed");
            // This outlasts the delay before the fast path may reopen.
            thread::sleep(Duration::from_secs(3));
            assert!(gateway.status().unwrap().offload.active);
            wait_for_progress();
            run(
                &network,
                "nft add rule inet test routed ct state invalid drop",
            );
        });
        // The flow is offloaded, and its entry is kept true throughout.
        assert!(fast_packets(&gateway) > 1000);
    }
}

#[test]
fn a_connection_survives_a_reload_of_the_whole_rule_set_however_long_that_takes() {
    let network = Setup::ON_VETH.network();
    load(&network, &drop_invalid());
    let gateway = network.start();
    under_a_connection(&network, |wait_for_progress| {
        for pause in [0, 1000].map(Duration::from_millis) {
            load(&network, "");
            thread::sleep(pause);
            load(&network, &drop_invalid());
            wait_for_progress();
        }
        load(&network, "");
        wait_for_rules(&gateway, false);
        let before = fast_packets(&gateway);
        wait_for_status(&gateway, "the fast path to take over", |status| {
            status.packets.fast.total() > before + 1000
        });
        wait_for_progress();
        load(&network, &drop_invalid());
    });
}

#[test]
fn a_connection_from_before_there_were_rules_goes_on_under_them() {
    let network = Setup::ON_VETH.network();
    let gateway = network.start();
    under_a_connection(&network, |_| {
        assert!(fast_packets(&gateway) > 1000);
        load(&network, &drop_invalid());
        wait_for_rules(&gateway, true);
    });
}

/// The first rule on the host stops traffic within `limit`.
fn assert_holds_within(limit: Duration, add: &str, remove: &str) {
    let (network, gateway) = Setup::ON_VETH.connect();
    let (near, far) = network.hosts(Family::V4);
    let open = || {
        wait_for_rules(&gateway, false);
        network.warm_up(&gateway);
        Protocol::Udp.connect(&near, &far)
    };
    let script = |script| {
        let network = &network;
        move || drop(run(network, script))
    };
    assert_stops_within(limit, open, script(add), script(remove));
}

#[test]
fn a_new_nftables_rule_holds_within_30_ms() {
    let rules = chain("inet", "closed", "filter hook forward", "drop");
    let add = format!("nft '{rules}'");
    assert_holds_within(NFTABLES_DELAY, &add, "nft flush ruleset");
}

#[test]
fn a_new_legacy_rule_holds_within_250_ms() {
    let [add, remove] = ["-A", "-D"].map(|it| format!("iptables-legacy -w {it} FORWARD -j DROP"));
    assert_holds_within(LEGACY_DELAY, &add, &remove);
}

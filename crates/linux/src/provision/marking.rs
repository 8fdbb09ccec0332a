//! Lets a full tunnel's peers through a strict reverse-path filter, as wg-quick does.
//!
//! The filter looks for the way of an answer, which without the tunnel's mark leads into the
//! tunnel. So an nftables table marks what arrives for the listen port.

use std::process::{Command, Stdio};

use super::Plan;
use super::routes::guard_metric;
use crate::netlink::Netlink;
use crate::xdp::RpFilter;
use crate::{Context, Error, sysctl};

const TABLE_PREFIX: &str = "tightwire-";
const CHAIN: &str = "peers";
/// How the name of its table begins, and its own.
pub(crate) const MARKING_CHAIN: (&str, &str) = (TABLE_PREFIX, CHAIN);

/// A tunnel's name may have characters that a table's cannot.
fn table(tunnel: &str) -> String {
    format!("ip {TABLE_PREFIX}{:x}", guard_metric(tunnel))
}

/// Does nothing on a host without a strict filter. The tunnel may work without it, so this warns.
pub fn apply(netlink: &mut Netlink, plan: &Plan) -> Result<(), Error> {
    let Some(&(mark, _)) = plan
        .full_tunnel
        .iter()
        .find(|(_, net)| net.addr().is_ipv4())
    else {
        return Ok(());
    };
    let links = netlink.links().to("list the host's devices")?;
    if !links
        .iter()
        .any(|it| sysctl::rp_filter(&it.name) == RpFilter::Strict)
    {
        return Ok(());
    }
    let (table, port) = (table(&plan.name), plan.listen_port);
    let rules = format!(
        "add table {table}; flush table {table}; \
         add chain {table} {CHAIN} {{ type filter hook prerouting priority mangle; }}; \
         add rule {table} {CHAIN} udp dport {port} fib daddr type local meta mark set {mark}"
    );
    if !(nft(&rules) && sysctl::heed_marks_in_reverse_paths()) {
        tracing::warn!(
            "{} takes the default route, so a strict reverse-path filter drops its peers' packets; \
             install nftables and run as root, or set rp_filter=2 on the WAN",
            plan.name
        );
    }
    Ok(())
}

pub fn remove(tunnel: &str) {
    // Most tunnels have none.
    nft(&format!("delete table {}", table(tunnel)));
}

/// Returns whether it has worked.
fn nft(commands: &str) -> bool {
    let output = Command::new("nft")
        .arg(commands)
        .stdin(Stdio::null())
        .output();
    output.is_ok_and(|output| output.status.success())
}

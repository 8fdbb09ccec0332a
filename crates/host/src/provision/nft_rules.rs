//! A full tunnel's nftables rules, which do what wg-quick's do.
//!
//! A strict reverse-path filter looks up the route of a reply, which without the tunnel's mark
//! leads into the tunnel. So one rule marks the packets for the listen port. Further rules keep
//! neighbours from probing the tunnel's addresses (CVE-2019-14899).

use std::process::{Command, Stdio};

use tightwire_sys::{Context, Error};
use tightwire_xdp_abi::RpFilter;

use super::Plan;
use super::routes::guard_metric;
use crate::netlink::Netlink;
use crate::sysctl;

const TABLE_PREFIX: &str = "tightwire-";
const CHAIN: &str = "peers";
/// The comment on each of these rules. The rules are stateless and concern only packets for this
/// host, so the firewall scan ignores them.
pub(crate) const RULE_COMMENT: &str = "set up by tightwire";

/// Names the table by a hash, since a tunnel's name may have characters that nftables forbids.
fn table(tunnel: &str, ipv4: bool) -> String {
    format!("{} {TABLE_PREFIX}{:x}", family(ipv4), guard_metric(tunnel))
}

fn family(ipv4: bool) -> &'static str {
    if ipv4 { "ip" } else { "ip6" }
}

/// Installs the rules, or deletes old rules if any `may_exist`. A failure of `nft` only gives a
/// warning, since the tunnel may work without the rules.
pub fn apply(netlink: &mut Netlink, plan: &Plan, may_exist: bool) -> Result<(), Error> {
    let name = &plan.name;
    for ipv4 in [true, false] {
        let table = table(name, ipv4);
        let full = (plan.full_tunnel.iter()).find(|(_, net)| net.addr().is_ipv4() == ipv4);
        let (mut rules, mut marks) = (Vec::new(), false);
        if let Some((mark, _)) = full {
            rules.extend(address_drop_rules(plan, ipv4));
            marks = ipv4 && has_strict_filter(netlink)?;
            let port = plan.listen_port;
            let rule = format!("udp dport {port} fib daddr type local meta mark set {mark}");
            rules.extend(marks.then_some(rule));
        }
        if rules.is_empty() {
            if may_exist {
                nft(&format!("delete table {table}"));
            }
            continue;
        }
        let rules = rules
            .iter()
            .map(|it| format!("add rule {table} {CHAIN} {it} comment \"{RULE_COMMENT}\"; "));
        let is_set = nft(&format!(
            "add table {table}; flush table {table}; \
             add chain {table} {CHAIN} {{ type filter hook prerouting priority mangle; }}; {}",
            rules.collect::<String>()
        ));
        if marks && !(is_set && sysctl::enable_src_valid_mark()) {
            tracing::warn!(
                "{name} takes the default route, so a strict reverse-path filter drops its peers' \
                 packets; install nftables and set net.ipv4.conf.all.src_valid_mark=1, or set \
                 rp_filter=2 on the WAN"
            );
        } else if !is_set {
            tracing::warn!("{name}'s addresses can be reached from outside it; install nftables");
        }
    }
    Ok(())
}

fn address_drop_rules(plan: &Plan, ipv4: bool) -> impl Iterator<Item = String> {
    let addresses = plan.addresses.iter().map(|net| net.addr());
    let shielded = addresses.filter(move |it| plan.shields_addresses && it.is_ipv4() == ipv4);
    shielded.map(move |address| {
        let (name, family) = (&plan.name, family(ipv4));
        format!("iifname != \"{name}\" {family} daddr {address} fib saddr type != local drop")
    })
}

fn has_strict_filter(netlink: &mut Netlink) -> Result<bool, Error> {
    let links = netlink.links().to("list the host's devices")?;
    Ok((links.iter()).any(|it| sysctl::rp_filter(&it.name) == RpFilter::Strict))
}

pub fn remove(tunnel: &str) {
    for ipv4 in [true, false] {
        // Most tunnels have no such table, so a failure is normal.
        nft(&format!("delete table {}", table(tunnel, ipv4)));
    }
}

/// Runs `nft`, and returns whether it succeeded.
fn nft(commands: &str) -> bool {
    let output = Command::new("nft")
        .arg(commands)
        .stdin(Stdio::null())
        .output();
    output.is_ok_and(|output| output.status.success())
}

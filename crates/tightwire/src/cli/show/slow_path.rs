//! Says in one short line why a tunnel's packets take the kernel path.

use crate::api::status::{Offload, Port, RULE_REASON, Status, TABLE_FULL_REASON};

/// The lines of the ports and of the rules have the whole reasons.
const MAX_CHARS: usize = 100;
/// Even a fast tunnel sends a few packets through Linux, such as the first of each flow.
const NEGLIGIBLE_PART: u64 = 100;

/// Returns `None` if nearly all packets are fast, and nothing is known to slow the next ones.
pub fn reason(status: &Status) -> Option<String> {
    let (packets, offload) = (&status.packets, &status.offload);
    let is_notable = packets.kernel.total() > packets.total() / NEGLIGIBLE_PART;
    let left_to_linux = status.ports.iter().find(|port| port.path == "kernel");
    let reason = if status.device_moved {
        "its device is in another network namespace".into()
    } else if status.ports.is_empty() {
        "no NIC is accelerated; set `ports`, or see `tightwire doctor`".into()
    } else if let Some(cause) = &offload.unavailable {
        format!("no flow can be offloaded past the firewall: {cause}")
    } else if let Some(port) = left_to_linux {
        of_port(port)?
    } else if !is_notable {
        return None;
    } else {
        let partly = status.ports.iter().find_map(of_port);
        partly.or_else(|| of_offload(offload)).unwrap_or_else(|| {
            "it is this host's own traffic, or passes a device that is not a port".into()
        })
    };
    Some(match reason.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &reason[..end]),
        None => reason,
    })
}

/// A port's reason has a clause for each limitation, of which some only cost it zero-copy.
fn of_port(port: &Port) -> Option<String> {
    let (name, reason) = (
        &port.name,
        port.reason.as_deref().unwrap_or("it is not accelerated"),
    );
    if port.kernel_path_chosen {
        return Some(format!(
            "on {name}, the kernel path is faster than copy mode"
        ));
    }
    let telling = reason.split("; ").find(|it| it.contains("the kernel path"));
    let first = reason.split("; ").next().filter(|_| port.path == "kernel");
    Some(format!("{name}: {}", telling.or(first)?))
}

fn of_offload(offload: &Offload) -> Option<String> {
    let reasons = offload
        .kernel_packets
        .iter()
        .filter(|it| offload.active && *it.1 > 0);
    let (reason, _) = reasons.max_by_key(|it| it.1)?;
    let clause = match (reason.as_str(), offload.rules.first()) {
        (RULE_REASON, Some(slowest)) => &slowest.rule,
        (RULE_REASON, None) => "a firewall rule must see each packet",
        (TABLE_FULL_REASON, _) => "the table of offloaded flows is full",
        ("new_flow", _) => "its connections end before they are offloaded past the firewall",
        ("protocol", _) => "behind a firewall, only TCP and UDP are offloaded",
        ("local", _) => "it is this host's own traffic",
        ("conntrack", _) => "its connections are untracked, or have a conntrack helper or zone",
        ("device", _) => "it passes a device that is not a port, or that has a shaper or filter",
        _ => "its routes or sizes do not suit the fast path; see `tightwire explain`",
    };
    Some(clause.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::metrics::sample;

    #[test]
    fn the_reason_is_the_one_that_costs_most_and_fits_a_line() {
        let mut status = sample::offloading("tw0");
        let mut after = |change: &dyn Fn(&mut Status)| {
            change(&mut status);
            reason(&status).unwrap_or_default()
        };
        assert!(after(&|_| {}).starts_with("on wan0, the kernel path is faster"));
        let clauses = "veth has no zero-copy; packets take the kernel path because of a qdisc";
        let blocked = after(&|it| {
            it.ports[1].kernel_path_chosen = false;
            it.ports[1].reason = Some(clauses.into());
        });
        assert_eq!(
            blocked,
            "wan0: packets take the kernel path because of a qdisc"
        );
        assert_eq!(after(&|it| it.ports[1].path = "copy".into()), blocked);
        let long = after(&|it| it.ports[1].reason = Some("the kernel path ".repeat(20)));
        assert_eq!(long.chars().count(), MAX_CHARS + 1);
        let by_rule = after(&|it| it.ports[1].reason = Some("veth has no zero-copy".into()));
        assert!(by_rule.starts_with("`limit` in `nft` chain"), "{by_rule}");
        assert!(after(&|it| it.offload.active = false).contains("own traffic"));
        assert_eq!(after(&|it| it.packets.fast.encrypted = 5000), "");
        assert!(after(&|it| it.ports.clear()).starts_with("no NIC is accelerated"));
    }
}

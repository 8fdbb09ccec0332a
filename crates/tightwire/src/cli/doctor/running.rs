//! Checks a running gateway's status: its routes, its ports' paths, its drops and flow offload.

use super::cure::Cure;
use super::facts::{Facts, State};
use super::peers;
use super::ports::pasteable;
use super::report::{Level, Report, count};
use crate::api::status::{Liveness, Peer, Port, Status, TABLE_FULL_REASON};
use crate::cli::rule_text;
use crate::text::list;

/// How many missing routes, and how many missing addresses, a finding names.
const NAMED_PREFIXES: usize = 3;
/// How many rules get a finding, for each tunnel.
const NAMED_RULES: usize = 3;
/// A cause of the kernel path gets a finding once it has affected this many packets.
const NOTABLE_PACKETS: u64 = 1000;

pub fn check(facts: &Facts, report: &mut Report) {
    let mut checked_ports = Vec::new();
    for (name, state) in facts.checked_tunnels() {
        match state {
            State::Running(Err(_)) if facts.privileges.is_unprivileged() => {
                report.could_not_check(format_args!("the status of {name}"));
            }
            State::Running(Err(failure)) => {
                report.failure(Level::Note, failure.clone());
            }
            _ => {}
        }
        let Some(status) = state.status() else {
            continue;
        };
        let has_handshake = |peer: &&Peer| peer.latest_handshake != 0;
        let connected = status.peers.iter().filter(has_handshake).count();
        let peers = count(status.peers.len(), "peer");
        report.ok(format_args!(
            "{name} runs, and has shaken hands with {connected} of {peers}"
        ));
        // The tunnels of a process share its ports.
        for port in &status.ports {
            if !checked_ports.contains(&&port.name) {
                checked_ports.push(&port.name);
                check_port(name, port, report);
            }
        }
        let mut tunnels = facts.tunnels.iter().map(|(tunnel, _)| tunnel);
        let tunnel = tunnels.find(|it| it.name == name);
        check_missing(facts, status, report);
        check_offload(status, state.is_running(), report);
        if status.standby {
            report.ok(format_args!("{name} stands by for its source address"));
            continue;
        }
        if status.multipath == Some(Liveness::Dead) {
            (report.note(format_args!("{name} is dead, so it takes no flows")))
                .help("check that its peer runs, and that its UDP port is open in both directions");
        }
        peers::check(status, tunnel, report);
    }
}

fn check_missing(facts: &Facts, status: &Status, report: &mut Report) {
    let name = &status.name;
    let routes = status.missing_routes.iter().take(NAMED_PREFIXES);
    let addresses = status.missing_addresses.iter().take(NAMED_PREFIXES);
    let mut missing = Vec::from_iter(routes.map(|it| format!("the route for {it}")));
    missing.extend(addresses.map(|it| format!("the address {it}")));
    if missing.is_empty() {
        return;
    }
    let finding = report.problem(format_args!("{name} lacks {}", list(missing)));
    match facts.links.values().any(|it| it.name == *name && !it.is_up) {
        true => finding.run(Cure::LinkUp, format_args!("ip link set dev {name} up")),
        false => finding.run(Cure::Reload, format_args!("tightwire reload {name}")),
    };
}

fn check_port(tunnel: &str, port: &Port, report: &mut Report) {
    let name = &port.name;
    if port.path == "kernel" && !port.kernel_path_chosen {
        let why = pasteable(port.reason.as_deref().unwrap_or_default(), name);
        report.note(format_args!(
            "{tunnel} has {name} on the kernel path: {why}"
        ));
    }
    if port.tx_drops > 0 {
        let packets = count(port.tx_drops, "packet");
        let text = format_args!("{name} has dropped {packets} instead of sending them");
        (report.note(text)).help("check its carrier, and the MTU on both ends of its link");
    }
    let lost: u64 = port.rx_overflows.iter().sum();
    if lost > 0 {
        let all = lost + port.rx_packets.iter().sum::<u64>();
        let text =
            format_args!("{name} has lost {lost} of {all} packets, since a lane fell behind");
        let command = format_args!("tightwire top {tunnel}");
        let finding = report.note(text).run(Cure::Top, command);
        finding.help("if a thread is always busy there, give the gateway more `lanes` or `cpus`");
    }
}

/// No finding here has a cure, since only the rule's author knows which packets it must see.
fn check_offload(status: &Status, is_in_this_namespace: bool, report: &mut Report) {
    let (name, offload) = (&status.name, &status.offload);
    if let Some(cause) = &offload.unavailable {
        report.note(format_args!(
            "{name} cannot offload flows, so its traffic takes the kernel path: {cause}"
        ));
    }
    if !offload.active {
        return;
    }
    let matters = |packets: u64| packets >= NOTABLE_PACKETS;
    let slowed = |packets| format!("about {packets} packets of {name} have taken the kernel path");
    let rules = offload.rules.iter().filter(|it| matters(it.packets));
    for rule in rules.take(NAMED_RULES) {
        let text = format_args!("{}, because {}", slowed(rule.packets), rule.rule);
        let finding = report.note(text);
        if is_in_this_namespace && let Some(text) = rule_text::of(&rule.location) {
            finding.help(format_args!("the rule is `{text}`"));
        }
        finding
            .help("it keeps its effect that way; `tightwire explain` tells if a flow reaches it");
    }
    let refused = offload.kernel_packets.get(TABLE_FULL_REASON).copied();
    if let Some(packets) = refused.filter(|&it| matters(it)) {
        let text = format_args!("{}, because the table of flows was full", slowed(packets));
        let help = format_args!("`tightwire flows {name}` shows which clients have the flows");
        report.note(text).help(help);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::metrics::sample;

    fn findings(change: impl FnOnce(&mut Status)) -> String {
        let (mut status, mut report) = (sample::offloading("tw0"), Report::default());
        change(&mut status);
        check_offload(&status, false, &mut report);
        report.to_string()
    }

    #[test]
    fn only_what_has_slowed_many_packets_is_named() {
        assert_eq!(findings(|it| it.offload.rules[0].packets = 999), "");
        let text = findings(|it| it.offload.rules[0].packets = 1000);
        assert!(text.contains("about 1000 packets of tw0"), "{text}");
        assert!(text.contains("`limit`") && !text.contains("LOG"), "{text}");

        let text = findings(|it| _ = it.offload.kernel_packets.insert("table_full".into(), 1000));
        assert!(text.contains("the table of flows was full"), "{text}");
    }

    #[test]
    fn what_offload_lacks_is_a_note() {
        let text = findings(|it| {
            (it.offload.active, it.offload.unavailable) = (false, Some("no ctnetlink".into()));
        });
        assert!(
            text.starts_with("note ") && text.ends_with("path: no ctnetlink\n"),
            "{text}"
        );
    }
}

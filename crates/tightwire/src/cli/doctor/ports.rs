//! Checks what keeps each port from its fastest path.

use std::collections::BTreeSet;

use tightwire_config::XdpMode;
use tightwire_dataplane::geometry::{MAX_JUMBO_FRAME_LEN, RX_RING};
use tightwire_host::netlink::{LinkKind, Netlink};
use tightwire_host::{routed_devices, routed_nics};
use tightwire_io::forecast::{Forecast, Limitation, NicForecast, PortForecast};
use tightwire_packet::ethernet;

use super::cure::Cure;
use super::facts::Facts;
use super::report::{Finding, Level, Report, count, toml_list};
use super::shell::quote;
use crate::daemon::placement::Placement;

/// A receive ring below this holds less than half a millisecond at a million packets a second.
const SMALL_RING: u32 = 512;

pub fn check(
    facts: &Facts,
    forecast: &Forecast,
    placement: Option<&Placement>,
    report: &mut Report,
) {
    let has_ports = facts.statuses().find(|status| !status.ports.is_empty());
    if let Some(status) = has_ports.filter(|_| forecast.ports.is_empty()) {
        let name = &status.name;
        let text = format_args!("{name} runs with ports that are not checked here");
        (report.note(text)).help("also give doctor the file that has its [dataplane]");
    } else if forecast.ports.is_empty() {
        let finding = report.note("there are no ports, so all traffic takes the kernel path");
        suggest_ports(finding);
    }
    let lanes = placement.map_or(1, |it| it.lanes.len() as u32);
    for port in &forecast.ports {
        check_port(facts, port, report);
        for nic in &port.nics {
            let is_connected = !nic.limitations.iter().any(blocks_all_traffic);
            if let Some(why) = nic.kernel_path_reason.filter(|_| is_connected) {
                let (name, driver) = (&nic.location.name, &nic.driver);
                report.ok(format_args!("{name}: {driver}, kernel path; {why}"));
                continue;
            }
            check_nic(facts, port, nic, report);
            check_queues(nic, lanes, report);
        }
    }
    if !forecast.ports.is_empty() {
        check_bridges(facts, forecast, report);
    }
}

/// Names the members that are left to Linux, and the routed bridges that no port covers.
fn check_bridges(facts: &Facts, forecast: &Forecast, report: &mut Report) {
    let notes = forecast.ports.iter().flat_map(|port| &port.bridge_notes);
    for note in BTreeSet::from_iter(notes) {
        report.note(note);
    }
    let routed = Netlink::open().and_then(|mut netlink| routed_devices(&mut netlink));
    let bridge_at = |device: &u32| {
        let link = facts.links.get(device)?;
        let lower = link.lower.and_then(|index| facts.links.get(&index));
        let mut layers = [link].into_iter().chain(lower);
        Some(layers.find(|it| it.kind == LinkKind::Bridge)?.index)
    };
    for bridge in BTreeSet::from_iter(routed.iter().flatten().filter_map(bridge_at)) {
        let members = facts.links.values().filter(|it| it.master == Some(bridge));
        let members = count(members.count(), "member");
        let name = &facts.links[&bridge].name;
        if facts.links[&bridge].has_carrier
            && !(forecast.ports.iter()).any(|it| it.bridges.contains(&bridge) || it.name == *name)
        {
            let text = format_args!(
                "no port covers the bridge {name}, so the traffic of its {members} takes the \
                 kernel path"
            );
            report.note(text).help(
                "for containers and guests that is the faster path; otherwise add the bridge to \
                 `ports`",
            );
        }
    }
}

/// Whether this keeps the NIC from passing packets on any path.
fn blocks_all_traffic(limitation: &Limitation) -> bool {
    matches!(limitation, Limitation::Down | Limitation::NoCarrier)
}

fn suggest_ports(finding: &mut Finding) {
    match Netlink::open().and_then(|mut netlink| routed_nics(&mut netlink)) {
        Ok(nics) if !nics.is_empty() => {
            finding.set_in_dataplane(Cure::Ports, format_args!("ports = {}", toml_list(nics)))
        }
        _ => finding.help("no route leaves by an Ethernet NIC; `ip link` lists the devices"),
    };
}

fn check_port(facts: &Facts, port: &PortForecast, report: &mut Report) {
    let name = &port.name;
    if facts.link(name).is_none() {
        return suggest_ports(report.problem(format_args!("there is no device named {name}")));
    }
    if let Some(why) = &port.refusal {
        let level = Level::problem_if(facts.requires_xdp() && port.nics.is_empty());
        let which = if port.nics.is_empty() { "" } else { "part of " };
        let text = format_args!("{which}{name} takes the kernel path: {why}");
        (report.add(level, text))
            .help("the fast path serves NICs, bonds, bridges, and plain VLANs on those");
    }
}

fn check_nic(facts: &Facts, port: &PortForecast, nic: &NicForecast, report: &mut Report) {
    let (name, driver) = (&nic.location.name, &nic.driver);
    let running = facts.running_port(&port.name);
    // If a running gateway has AF_XDP sockets on the NIC, a forecast that it cannot is wrong.
    let has_sockets = running.is_some_and(|it| it.path != "kernel") && port.nics.len() == 1;
    let level = Level::problem_if(facts.requires_xdp());
    let mut is_fast = true;
    for limitation in &nic.limitations {
        let is_partial = matches!(limitation, Limitation::Ambiguity { .. });
        if is_partial
            || blocks_all_traffic(limitation)
            || !has_sockets && !is_own_program(facts, port, limitation)
        {
            report_limitation(facts, port, nic, limitation, level, report);
            is_fast &= is_partial;
        }
    }
    if !is_fast {
        return;
    }

    let path = match (running, &nic.no_zero_copy) {
        (Some(port), _) if port.path == "kernel" => return,
        (Some(port), _) => format!("in {} mode", port.path),
        (None, Some(why)) if facts.dataplane.xdp == XdpMode::ZeroCopy => {
            let text = format_args!("{name} cannot have zero-copy: {}", pasteable(why, name));
            report
                .problem(text)
                .set_in_dataplane(Cure::XdpAuto, "xdp = \"auto\"");
            return;
        }
        (None, Some(_)) => "XDP in copy mode".into(),
        (None, None) if nic.features.zero_copy.is_none() => "XDP features unannounced".into(),
        (None, None) => "offers zero-copy".into(),
    };
    let (queues, mtu) = (count(nic.location.queues, "queue"), nic.mtu);
    let mut summary = format!("{driver}, {queues}, MTU {mtu}, {path}");
    if nic.mtu as usize + ethernet::HEADER_LEN > MAX_JUMBO_FRAME_LEN {
        summary += &format!("; frames above {MAX_JUMBO_FRAME_LEN} bytes take the kernel path");
    }
    report.ok(format_args!("{name}: {summary}"));

    let could_do_better = nic.features.zero_copy == Some(true) && !facts.requires_xdp();
    let why = match running {
        Some(port) => port.reason.as_ref().filter(|_| port.path == "copy"),
        None => nic.no_zero_copy.as_ref(),
    };
    if let Some(why) = why.filter(|_| could_do_better) {
        let why = pasteable(why, name);
        report.note(format_args!("{name} could have zero-copy: {why}"));
    }
}

/// Shell-quotes the NIC's name in a reason from the gateway, which may contain a command.
pub fn pasteable(reason: &str, nic: &str) -> String {
    reason.replace(&format!(" {nic}"), &format!(" {}", quote(nic)))
}

fn is_own_program(facts: &Facts, port: &PortForecast, limitation: &Limitation) -> bool {
    *limitation == Limitation::XdpProgram
        && match facts.running_port(&port.name) {
            Some(port) => !(port.reason.iter()).any(|it| it.contains("another XDP program")),
            None => facts.is_running() && facts.statuses().next().is_none(),
        }
}

/// `level` applies to the findings that put the NIC on the kernel path.
fn report_limitation(
    facts: &Facts,
    port: &PortForecast,
    nic: &NicForecast,
    limitation: &Limitation,
    level: Level,
    report: &mut Report,
) {
    let (name, driver, quoted) = (&nic.location.name, &nic.driver, quote(&nic.location.name));
    let slow = |why: &str| format!("{name} takes the kernel path: {why}");
    match limitation {
        Limitation::Down => {
            // A member of a bond may be down, since the bond has others.
            let level = Level::problem_if(facts.has_config && port.nics.len() == 1);
            (report.add(level, format_args!("{name} is down")))
                .run(Cure::LinkUp, format_args!("ip link set dev {quoted} up"));
        }
        Limitation::NoCarrier => {
            (report.note(format_args!("{name} has no carrier")))
                .help("check its cable, and the other end");
        }
        Limitation::XdpProgram => {
            let finding = report.add(level, slow("another XDP program is attached"));
            match facts.other_tunnels.iter().find(|(_, it)| it.is_running()) {
                Some((other, _)) => finding.help(format_args!(
                    "if it belongs to {other}, run both tunnels in one `tightwire up`"
                )),
                // No command is offered, since removing the program could open a firewall.
                None => finding.help(format_args!(
                    "it may be a firewall; `ip link show dev {quoted}` names it, and the port is \
                     accelerated once its owner has removed it"
                )),
            };
        }
        Limitation::Mtu(limit) => {
            let (why, max) = (format!("its MTU is {}, and {limit}", nic.mtu), limit.max);
            let finding = report.add(level, slow(&why)).help(format_args!(
                "lower the MTU to {max} on every other host of that link first, and only then \
                 here, or their long frames are dropped"
            ));
            // Pasted too early the command drops traffic, so it is offered only where `up` fails.
            if level == Level::Problem {
                let command = format_args!("ip link set dev {quoted} mtu {max}");
                finding.run(Cure::NicMtu, command);
            }
        }
        Limitation::Offload(offload) => {
            let why = format!("{driver} has no XDP while {offload} is on");
            let command = format_args!("ethtool -K {quoted} {offload} off");
            report.add(level, slow(&why)).run(Cure::Offload, command);
        }
        Limitation::Queues { max } => {
            let why = format!("{driver} has XDP with at most {}", count(max, "queue"));
            (report.add(level, slow(&why))).run(Cure::Queues, set_queues(nic, *max));
        }
        Limitation::FewerQueuesThanPeer => {
            let why = "its other end sends on more queues than it has";
            let finding = report.add(level, slow(why));
            if nic.location.queues < nic.max_queues {
                finding.run(Cure::Queues, set_queues(nic, nic.max_queues));
            }
            finding.help(format_args!(
                "the other end can have fewer: `ethtool -L PEER tx {}`",
                nic.location.queues
            ));
        }
        Limitation::NoXdp => {
            (report.add(level, slow(&format!("{driver} announces no native XDP"))))
                .help("use a NIC whose driver has it, or leave this one out of `ports`");
        }
        Limitation::DriverBug(why) => {
            report.add(level, slow(&pasteable(why, name)));
        }
        Limitation::Ambiguity { reason, cure } => {
            let finding = report.note(format_args!("{name}: {}", pasteable(reason, name)));
            if let Some(feature) = cure {
                let command = format_args!("ethtool -K {quoted} {feature} off");
                finding.run(Cure::Offload, command);
            }
        }
    }
}

fn set_queues(nic: &NicForecast, queues: u32) -> String {
    let channels = nic.channel_kinds.iter().map(|it| format!(" {it} {queues}"));
    let name = quote(&nic.location.name);
    format!("ethtool -L {name}{}", String::from_iter(channels))
}

fn check_queues(nic: &NicForecast, lanes: u32, report: &mut Report) {
    let (name, queues) = (&nic.location.name, nic.location.queues);
    let wanted = lanes.min(nic.max_queues);
    if queues < wanted {
        let text = format_args!(
            "{name} has {} for {lanes} lanes, so not every lane receives from it",
            count(queues, "queue")
        );
        let finding = report.note(text);
        match &*nic.driver {
            // If queues are left over, virtio_net takes some for XDP, and then has no zero-copy.
            "virtio_net" => finding
                .run(Cure::Queues, set_queues(nic, nic.max_queues))
                .help("it accepts that only while the gateway is stopped"),
            "veth" => finding
                .run(Cure::Queues, set_queues(nic, wanted))
                .help("the new queues are used only if the other end sends on as many"),
            _ => finding.run(Cure::Queues, set_queues(nic, wanted)),
        };
    }
    // Some drivers break if their rings grow while AF_XDP sockets are bound.
    if let Some((ring, max)) = nic.ring
        && ring < max.min(SMALL_RING)
        && !nic.limitations.contains(&Limitation::XdpProgram)
    {
        let text =
            format_args!("{name} has receive rings of {ring}, which a short burst overflows");
        let size = max.min(RX_RING as u32);
        let command = format_args!("ethtool -G {} rx {size}", quote(name));
        let finding = report.note(text).run(Cure::ReceiveRing, command);
        finding.help("do that only while the gateway is stopped");
    }
}

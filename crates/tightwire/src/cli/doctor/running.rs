//! What a running gateway knows: its ports' paths, its losses, and its peers' troubles.

use ipnet::IpNet;
use tightwire_config::{Format, Tunnel};

use super::case::{Case, State};
use super::cure::Cure;
use super::ports::pasteable;
use super::report::{Finding, Level, Report, count};
use super::shell::quote;
use crate::api::status::{Liveness, Peer, Port, Status};
use crate::cli::terminal::list;

/// Peers that get a finding of their own, of each kind.
const NAMED_PEERS: usize = 3;
/// Missing routes, and missing addresses, that a finding names.
const NAMED_PREFIXES: usize = 3;

pub fn check(case: &Case, report: &mut Report) {
    let mut told = Vec::new();
    for (name, state) in case.subjects() {
        match state {
            State::Running(Err(_)) if case.account.is_ordinary() => {
                report.could_not_see(format_args!("the status of {name}"));
            }
            State::Running(Err(failure)) => {
                report.failure(Level::Note, failure.clone());
            }
            _ => {}
        }
        let Some(status) = state.status() else {
            continue;
        };
        let greeted = status
            .peers
            .iter()
            .filter(|it| it.latest_handshake != 0)
            .count();
        let peers = count(status.peers.len(), "peer");
        report.ok(format_args!(
            "{name} runs, and has shaken hands with {greeted} of {peers}"
        ));
        // The tunnels of a process share its ports.
        for port in &status.ports {
            if !told.contains(&&port.name) {
                told.push(&port.name);
                check_port(name, port, report);
            }
        }
        let mut tunnels = case.tunnels.iter().map(|(tunnel, _)| tunnel);
        let tunnel = tunnels.find(|it| it.name == name);
        check_missing(case, status, report);
        if status.standby {
            report.ok(format_args!("{name} stands by for its source address"));
            continue;
        }
        if status.multipath == Some(Liveness::Dead) {
            (report.note(format_args!("{name} is dead, so it takes no flows")))
                .help("see that its peer runs, and that its UDP port is open in both directions");
        }
        check_handshakes(status, tunnel, report);
        check_sources(status, report);
    }
}

fn check_missing(case: &Case, status: &Status, report: &mut Report) {
    let name = &status.name;
    let routes = status
        .missing_routes
        .iter()
        .map(|it| format!("the route for {it}"));
    let addresses = status
        .missing_addresses
        .iter()
        .map(|it| format!("the address {it}"));
    let missing: Vec<_> = routes
        .take(NAMED_PREFIXES)
        .chain(addresses.take(NAMED_PREFIXES))
        .collect();
    if missing.is_empty() {
        return;
    }
    let finding = report.problem(format_args!("{name} lacks {}", list(missing)));
    match case.links.values().any(|it| it.name == *name && !it.is_up) {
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
        (report.note(format_args!(
            "{name} has dropped {packets} instead of sending them"
        )))
        .help("look at its carrier, and at the MTU on both ends of its link");
    }
    let lost: u64 = port.rx_overflows.iter().sum();
    if lost > 0 {
        let all = lost + port.rx_packets.iter().sum::<u64>();
        let text =
            format_args!("{name} has lost {lost} of {all} packets, since a lane fell behind");
        (report
            .note(text)
            .run(Cure::Top, format_args!("tightwire top {tunnel}")))
        .help("if a thread is always busy there, give the gateway more `lanes` or `cpus`");
    }
}

fn check_handshakes(status: &Status, tunnel: Option<&Tunnel>, report: &mut Report) {
    let name = &status.name;
    let Some(key) = &status.public_key else {
        (report.note(format_args!(
            "{name} has no private key, so it shakes no hands"
        )))
        .help(format_args!(
            "`wg set {name} private-key FILE` gives it the key that is in FILE"
        ));
        return;
    };
    let mut silent: Vec<_> = status
        .peers
        .iter()
        .filter(|it| it.latest_handshake == 0)
        .collect();
    // Those that we could call say more than those that have yet to call us.
    silent.sort_by_key(|peer| peer.endpoint.is_none());
    let has_called = status.handshakes.get("initiations_sent") > Some(&0);
    for peer in silent.iter().take(NAMED_PEERS) {
        let finding = report.note(format_args!(
            "{name} has never shaken hands with {}",
            title(peer)
        ));
        let port = status.listen_port;
        match peer.endpoint {
            None => finding.help(format_args!(
                "it has no endpoint, so it must call UDP port {port}"
            )),
            Some(_) if !has_called => set_keepalive(finding, tunnel)
                .help("nothing has been sent to it yet; that calls it without waiting for traffic"),
            Some(endpoint) => finding.help(format_args!(
                "see that UDP reaches {endpoint}, and that the peer has our public key {key}"
            )),
        };
    }
    tell_more(name, silent.len(), "never shaken hands", report);

    let signs = [
        (
            "bad_mac1",
            format!("a caller has a wrong public key for us; ours is {key}"),
        ),
        (
            "unknown_peer",
            "a caller's public key is no peer's; compare `wg show` there".into(),
        ),
        (
            "bad_response",
            "give both ends the same preshared key, or none".into(),
        ),
    ];
    for (counter, meaning) in signs.iter().filter(|_| !silent.is_empty()) {
        if let Some(drops) = status.drops.get(*counter).filter(|&&drops| drops > 0) {
            let messages = count(drops, "handshake message");
            (report.note(format_args!("{name} has dropped {messages} as {counter}"))).help(meaning);
        }
    }
}

fn check_sources(status: &Status, report: &mut Report) {
    let name = &status.name;
    let is_allowed = |peer: &Peer, source| peer.allowed_ips.iter().any(|it| it.contains(&source));
    let refused = status
        .peers
        .iter()
        .filter_map(|it| Some((it, it.last_refused_source?)));
    let refused: Vec<_> = refused.collect();
    for &(peer, source) in refused.iter().take(NAMED_PEERS) {
        let finding = report.note(format_args!(
            "{name} has refused {} from {}, the last one with the source {source}",
            count(peer.source_not_allowed, "packet"),
            title(peer)
        ));
        let mut others = status
            .peers
            .iter()
            .filter(|it| it.public_key != peer.public_key);
        if let Some(owner) = others.find(|it| is_allowed(it, source)) {
            finding.help(format_args!(
                "that address is among the allowed IPs of {}",
                title(owner)
            ));
        } else if is_allowed(peer, source) {
            finding.help("its allowed IPs have that address by now");
        } else {
            // The peer has chosen that address, so only the operator can say that it may have it.
            finding.help(format_args!(
                "if that peer is meant to have the address, add {} to its allowed IPs",
                IpNet::from(source)
            ));
        }
    }
    tell_more(name, refused.len(), "sent from refused sources", report);
}

fn tell_more(tunnel: &str, peers: usize, what: &str, report: &mut Report) {
    if peers > NAMED_PEERS {
        (report.note(format_args!(
            "in all, {peers} peers of {tunnel} have {what}"
        )))
        .run(Cure::Show, format_args!("tightwire show {tunnel}"));
    }
}

fn set_keepalive<'a>(finding: &'a mut Finding, tunnel: Option<&Tunnel>) -> &'a mut Finding {
    let line = match tunnel.map(|it| it.format) {
        Some(Format::WgQuick) => "PersistentKeepalive = 25",
        Some(Format::Toml) | None => "persistent_keepalive = 25",
    };
    let file = tunnel.map_or("its file".into(), |it| quote(&it.file));
    finding.set(
        Cure::Keepalive,
        line,
        format_args!("for that peer in {file}"),
    )
}

fn title(peer: &Peer) -> String {
    format!("peer {}", peer.name.as_ref().unwrap_or(&peer.public_key))
}

//! Checks a running tunnel's peers: failed handshakes, silence, loss and refused sources.

use ipnet::IpNet;
use tightwire_config::{Format, Tunnel};
use tightwire_sys::clock;

use super::cure::Cure;
use super::report::{Finding, Report, count};
use super::shell::quote;
use crate::api::status::{Peer, Status};
use crate::text::{ago, duration};

/// How many peers get a finding of their own, for each kind of finding.
const NAMED_PEERS: usize = 3;
/// How many refused callers get a finding of their own.
const NAMED_CALLERS: usize = 8;

pub fn check(status: &Status, tunnel: Option<&Tunnel>, report: &mut Report) {
    let (name, now) = (&status.name, clock::wall().as_secs());
    let Some(key) = &status.public_key else {
        let text = format_args!("{name} has no private key, so it makes no handshakes");
        let help =
            format_args!("`wg set {name} private-key FILE` gives it the key that is in FILE");
        report.note(text).help(help);
        return;
    };
    check_refusals(status, now, report);
    check_silence(status, key, tunnel, now, report);
    check_callers(status, report);
    check_loss(status, report);
    check_sources(status, report);
}

fn check_refusals(status: &Status, now: u64, report: &mut Report) {
    let (name, refusals) = (&status.name, &status.refused_handshakes);
    for refusal in refusals.iter().take(NAMED_CALLERS) {
        let (caller, when) = (refusal.caller(), ago(refusal.latest, now));
        let text = format_args!(
            "{name} has had a handshake fail with {caller}, {when}: {}",
            refusal.reason
        );
        report.note(text).help(&refusal.cure);
    }
    if refusals.len() > NAMED_CALLERS {
        let text = format_args!("handshakes of {name} have failed with more callers");
        (report.note(text)).run(Cure::Show, format_args!("tightwire show {name}"));
    }
}

/// A peer without an endpoint is idle until it calls, and a refused peer has its finding already.
fn check_silence(
    status: &Status,
    key: &str,
    tunnel: Option<&Tunnel>,
    now: u64,
    report: &mut Report,
) {
    let name = &status.name;
    let is_unheard = |it: &&Peer| it.silent_since.is_some() || it.latest_handshake == 0;
    let peers =
        (status.peers.iter().filter(is_unheard)).filter(|it| status.refusal_of(it).is_none());
    let mut peers = Vec::from_iter(peers.filter_map(|it| Some((it, it.endpoint?))));
    peers.sort_by_key(|(peer, _)| peer.silent_since.is_none());
    for &(peer, endpoint) in peers.iter().take(NAMED_PEERS) {
        let title = title(peer);
        let finding = match peer.silent_since.filter(|_| peer.latest_handshake != 0) {
            Some(since) => report.note(format_args!(
                "{title} of {name} does not answer, for {} now, although there is traffic for it",
                duration(now.saturating_sub(since))
            )),
            None if peer.silent_since.is_some() => report.note(format_args!(
                "{title} of {name} does not answer, and has never shaken hands"
            )),
            None => report.note(format_args!("{name} has never shaken hands with {title}")),
        };
        match peer.tx_bytes {
            0 => set_keepalive(finding, tunnel)
                .help("nothing has been sent to it yet; a keepalive starts a handshake at once"),
            _ => finding.help(format_args!(
                "check that it runs, that UDP passes to and from {endpoint}, that its public key \
                 is {}, and that it has ours, {key}",
                peer.public_key
            )),
        };
    }
    report_remaining(name, peers.len(), "not answered", report);
}

/// If every peer must call and none has, the likely cause is that no datagram arrives.
fn check_callers(status: &Status, report: &mut Report) {
    let is_unheard = |peer: &Peer| peer.endpoint.is_none();
    if !status.peers.is_empty()
        && status.peers.iter().all(is_unheard)
        && status.refused_handshakes.is_empty()
    {
        let (name, port) = (&status.name, status.listen_port);
        (report.note(format_args!("no handshake has reached {name} lately"))).help(format_args!(
            "its peers have no endpoint, so they must call it; check that UDP port {port} is open"
        ));
    }
}

fn check_loss(status: &Status, report: &mut Report) {
    let name = &status.name;
    let lossy = Vec::from_iter(status.peers.iter().filter(|peer| peer.is_lossy()));
    for peer in lossy.iter().take(NAMED_PEERS) {
        let percent = 100.0 * peer.recent_loss().unwrap_or(0.0);
        let text = format_args!(
            "{percent:.0}% of the packets from {} to {name} are lost",
            title(peer)
        );
        report.note(text).help(format_args!(
            "unless this host drops them, the path does; `tightwire ping {name} ADDRESS`, with an \
             address of that peer, tells whether only large packets are lost"
        ));
    }
    report_remaining(name, lossy.len(), "lost packets", report);
}

fn check_sources(status: &Status, report: &mut Report) {
    let name = &status.name;
    let is_allowed = |peer: &Peer, source| peer.allowed_ips.iter().any(|it| it.contains(&source));
    let peers = status.peers.iter();
    let refused = Vec::from_iter(peers.filter_map(|it| Some((it, it.last_refused_source?))));
    for &(peer, source) in refused.iter().take(NAMED_PEERS) {
        let finding = report.note(format_args!(
            "{name} has refused {} from {}, the last one with the source {source}",
            count(peer.source_not_allowed, "packet"),
            title(peer)
        ));
        let mut others = (status.peers.iter()).filter(|it| it.public_key != peer.public_key);
        if let Some(owner) = others.find(|it| is_allowed(it, source)) {
            finding.help(format_args!(
                "that address is among the allowed IPs of {}",
                title(owner)
            ));
        } else if is_allowed(peer, source) {
            finding.help("that address has since been added to its allowed IPs");
        } else {
            // Only `help:`, since the peer chose that address, and only the operator can allow it.
            finding.help(format_args!(
                "if that peer is meant to have the address, add {} to its allowed IPs",
                IpNet::from(source)
            ));
        }
    }
    report_remaining(name, refused.len(), "sent from refused sources", report);
}

fn report_remaining(tunnel: &str, peers: usize, what: &str, report: &mut Report) {
    if peers > NAMED_PEERS {
        let text = format_args!("in all, {peers} peers of {tunnel} have {what}");
        (report.note(text)).run(Cure::Show, format_args!("tightwire show {tunnel}"));
    }
}

fn set_keepalive<'a>(finding: &'a mut Finding, tunnel: Option<&Tunnel>) -> &'a mut Finding {
    let line = match tunnel.map(|it| it.format) {
        Some(Format::WgQuick) => "PersistentKeepalive = 25",
        Some(Format::Toml) | None => "persistent_keepalive = 25",
    };
    let file = tunnel.map_or("its file".into(), |it| quote(&it.file));
    let place = format_args!("for that peer in {file}");
    finding.set(Cure::Keepalive, line, place)
}

fn title(peer: &Peer) -> String {
    format!("peer {}", peer.title())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::metrics::sample;

    fn findings(change: impl FnOnce(&mut Status)) -> String {
        let (mut status, mut report) = (sample::status("tw0"), Report::default());
        status.public_key = Some("ours".into());
        change(&mut status);
        check(&status, None, &mut report);
        report.to_string()
    }

    #[test]
    fn an_idle_peer_is_no_finding() {
        let never_called = |peer: &mut Peer| (peer.endpoint, peer.latest_handshake) = (None, 0);
        assert_eq!(findings(|it| never_called(&mut it.peers[0])), "");
        let text = findings(|it| it.peers.iter_mut().for_each(never_called));
        assert!(text.contains("UDP port 51820 is open"), "{text}");
    }

    #[test]
    fn a_refused_peer_gets_its_own_cause_and_no_other() {
        let text = findings(|status| {
            status
                .peers
                .iter_mut()
                .for_each(|it| it.silent_since = Some(1));
            status.refused_handshakes = vec![sample::refusal(Some(0))];
        });
        assert!(
            text.contains("fail with peer site-0 at 192.0.2.9:7"),
            "{text}"
        );
        assert!(
            text.contains("peer site-1 of tw0 does not answer"),
            "{text}"
        );
        assert_eq!(text.matches("site-0").count(), 1, "{text}");
    }
}

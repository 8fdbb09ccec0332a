//! Rules and connection tracking see a peer's outer packets as they do with kernel WireGuard.

use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::checks::assert_streams;
use tightwire_tests::firewall::*;
use tightwire_tests::network::{Family, Nic, Veth};
use tightwire_tests::rig::{DATA, Initiator, Network, Setup, message_type};
use tightwire_tests::{Dataplane, wait_until};

#[test]
fn a_ban_on_input_or_output_stops_a_peer_that_has_a_session() {
    for (program, chain) in [
        ("iptables-nft", "INPUT -s"),
        ("iptables-nft", "OUTPUT -d"),
        ("iptables-legacy -w", "INPUT -s"),
    ] {
        let (network, gateway) = Setup::FAST.connect();
        let banned = match chain.starts_with("INPUT") {
            true => network.inbound(Family::V4),
            false => network.outbound(Family::V4),
        };
        let peer = network.far.outside(Family::V4).address;
        run(&network, &format!("{program} -I {chain} {peer} -j DROP"));
        wait_for_rules(&gateway, true);
        assert_nothing_arrives(&banned);

        run(&network, &format!("{program} -D {chain} {peer} -j DROP"));
        banned.carry(b"the ban is lifted").unwrap();
        assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    }
}

const FULL_BYPASS: &str = r#"firewall = "bypass""#;

/// The links have no checksum offload, because NAT would damage a GSO packet on such links.
fn every_setting() -> [Setup; 4] {
    let [prefixes, bypass] =
        [&[BYPASS_BOTH_LANS], &[FULL_BYPASS]].map(|it| Setup::FAST.with_dataplane_options(it));
    [Setup::FAST, prefixes, bypass, Setup::KERNEL].map(|it| it.on(Nic::Veth(Veth::WIRE)))
}

/// Each data message leaves from `port`, and traffic flows.
fn assert_translated(network: &Network, port: u16) {
    let gateway = network.start();
    let tap = network.wan_tap();
    network.establish();
    let (near, far) = network.hosts(Family::V4);
    let ours = network.near.outside(network.setup.outer).address;
    for _ in 0..2 {
        let frame = tap.find(|it| it.source.ip() == ours && message_type(it) == Some(DATA));
        assert_eq!(frame.unwrap().source.port(), port);
    }
    let streams = || moved_by(&gateway, 100, || assert_streams(&far, &near)).fast;
    // Only offload can translate a data message, and a full bypass has no offload.
    let Dataplane { ports, options, .. } = network.setup.dataplane;
    if ports.is_empty() || options.contains(&FULL_BYPASS) {
        assert_eq!(streams().encrypted, 0);
    } else {
        wait_until("data messages to be fast", || streams().encrypted > 0);
    }
    // If our data messages had left from another port, the peer would have roamed to that port.
    let endpoint = network.far_wg("show", "endpoints");
    assert!(
        endpoint.trim_end().ends_with(&format!(":{port}")),
        "{endpoint}"
    );
}

#[test]
fn replies_through_a_redirected_listen_port_are_translated_under_every_setting() {
    for (setup, outer) in every_setting().into_iter().zip(Family::BOTH.repeat(2)) {
        let setup = setup.over(outer).initiated_by(Initiator::Stock);
        let mut network = setup.network();
        let endpoint = network.theirs.peers[0].endpoint.as_mut();
        endpoint.unwrap().set_port(53);
        network.stock.apply(&network.theirs).unwrap();
        let rule = "udp dport 53 redirect to 51820";
        load(&network, &chain("inet", "c", "nat hook prerouting", rule));
        assert_translated(&network, 53);
    }
}

#[test]
fn the_source_port_that_nat_gives_our_initiation_is_kept_under_every_setting() {
    for setup in every_setting() {
        let network = setup.network();
        let rule = "udp sport 51820 masquerade to :4500";
        load(&network, &chain("inet", "c", "nat hook postrouting", rule));
        assert_translated(&network, 4500);
    }
}

#[test]
fn a_peers_conntrack_entry_lives_while_the_tunnel_is_used() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let mut network = Setup::ON_VETH.network();
    let rules = "meta l4proto 17 ct state != established drop";
    load(&network, &chain("inet", "c", "filter hook input", rules));
    for name in ["timeout", "timeout_stream"] {
        let (name, seconds) = (
            format!("netfilter/nf_conntrack_udp_{name}"),
            TIMEOUT.as_secs().to_string(),
        );
        network.near.gateway.sysctl(&name, &seconds).unwrap();
    }
    let gateway = network.start();
    network.establish();
    let (start, outbound) = (Instant::now(), network.outbound(Family::V4));
    while start.elapsed() < TIMEOUT + Duration::from_secs(1) {
        outbound.carry(b"in use").unwrap();
        thread::sleep(Duration::from_millis(50));
    }

    // The far side forgets its session, and initiates a handshake.
    network.theirs.peers[0] = network.ours.as_peer(&network.near, Some(Family::V4));
    network.far_wg(
        "set",
        &format!("peer {} remove", network.ours.private_key.public_key()),
    );
    network.stock.apply(&network.theirs).unwrap();
    network.inbound(Family::V4).carry(&[7; 3000]).unwrap();
    let handshakes = gateway.status().unwrap().handshakes;
    assert_eq!((handshakes.initiations_sent, handshakes.completed), (1, 2));
}

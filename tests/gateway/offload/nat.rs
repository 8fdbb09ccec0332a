//! Offloaded flows are translated as conntrack says, with right checksums.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use tightwire_tests::Gateway;
use tightwire_tests::checks::assert_fast;
use tightwire_tests::firewall::{chain, moved_by, run};
use tightwire_tests::network::{Family, LAN, Nic, Site, WAN};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::{DATA, Initiator, Network, Setup, message_type};
use tightwire_tests::traffic::{IpPacket, Tap, UdpFrame, pattern};

/// nft's name for a family.
fn ip(family: Family) -> &'static str {
    family.pick("ip", "ip6")
}

/// Adds a NAT chain beside those of the stateful firewall.
fn add_nat(network: &Network, hook: &str, rules: &str) {
    let chain = chain("inet", hook, &format!("nat hook {hook}"), rules);
    run(network, &format!("nft '{chain}'"));
}

/// The connection becomes fast, and stays so with whole payloads and right checksums.
fn assert_carried(network: &Network, gateway: &Gateway, connection: &Connection) -> Flow {
    const ROUNDS: usize = 20;
    let flow = wait_for_offload(gateway, connection);
    let taps = [&network.near, &network.far].map(|site| Tap::open(&site.host_link).unwrap());
    assert_fast(moved_by(gateway, ROUNDS as u64, || {
        (0..ROUNDS).for_each(|_| connection.exchange());
    }));
    let ends = [connection.source, connection.translated_destination].map(|it| it.ip());
    for (tap, site) in taps.iter().zip([&network.near, &network.far]) {
        let is_here = |&end: &_| Family::BOTH.iter().any(|&it| site.host(it).address == end);
        let Some(host) = ends.into_iter().find(is_here) else {
            continue;
        };
        let has_arrived = |it: &IpPacket| {
            it.destination() == host && [IpPacket::TCP, IpPacket::UDP].contains(&it.protocol())
        };
        for packet in tap
            .gather(ROUNDS, |it| Some(it).filter(has_arrived))
            .unwrap()
        {
            assert!(packet.has_valid_checksums(), "{connection}: {packet:?}");
        }
    }
    if connection.protocol == Tcp {
        assert_fast(moved_by(gateway, 100, || connection.transfer(256 << 10)));
    }
    flow
}

fn assert_masquerades(setup: Setup) {
    let (network, gateway) = setup.connect_stateful();
    let tunnel = network.ours.name.as_str();
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let on_lan = network.near.lan_address(family, 1).addr();
        let in_tunnel = network.near.inside(family).address;
        for (from, to, mask, devices) in [
            (&near, &far, in_tunnel, [LAN, tunnel]),
            (&far, &near, on_lan, [tunnel, LAN]),
        ] {
            for protocol in Protocol::BOTH {
                let connection = protocol.connect(from, to);
                assert_eq!(connection.translated_source.ip(), mask);
                let Direction { input, output, .. } =
                    assert_carried(&network, &gateway, &connection).original;
                assert_eq!([input.unwrap(), output.unwrap()], devices);
            }
        }
    }
    setup.assert_paths(&gateway);
}

#[test]
fn masquerade_is_fast_for_both_protocols_families_and_directions() {
    assert_masquerades(Setup::FAST);
}

#[test]
fn unfinished_checksums_from_a_veth_are_translated() {
    assert_masquerades(Setup::FAST.with_offloads().over(Family::V6));
}

#[test]
fn snat_dnat_and_both_at_once_are_fast_and_a_redirect_reaches_the_gateway() {
    const SNAT: u16 = 5001;
    const DNAT: u16 = 5002;
    const FORWARDED: u16 = 5003;
    const UNTRANSLATED: u16 = 5004;
    const REDIRECTED: u16 = 5005;
    const CALLED: u16 = 80;
    let network = Setup::FAST.stateful_network();
    let sites = [(&network.near, &network.far), (&network.far, &network.near)];
    let alias = |site: &Site, family| site.lan_address(family, 20).addr();
    let mut destinations =
        format!("th dport 53 meta l4proto {{ 6, 17 }} redirect to {REDIRECTED}\n");
    let mut sources = format!("th dport {{ {DNAT}, {UNTRANSLATED} }} accept\n");
    for family in Family::BOTH {
        let when =
            |field, address| format!("{} {field} {address} meta l4proto {{ 6, 17 }}", ip(family));
        for (site, _) in sites {
            let (host, alias) = (site.host(family).address, alias(site, family));
            let [server, mask] = [(host, DNAT), (alias, 6000)].map(SocketAddr::from);
            let ip = ip(family);
            destinations += &format!("{} dnat {ip} to {server}\n", when("daddr", alias));
            sources += &format!(
                "{} th dport {SNAT} snat {ip} to {mask}\n",
                when("saddr", host)
            );
        }
        let public = when("daddr", network.near.outside(family).address);
        let server = SocketAddr::new(network.far.host(family).address, FORWARDED);
        destinations += &format!(
            "{public} th dport {CALLED} dnat {} to {server}\n",
            ip(family)
        );
    }
    add_nat(&network, "prerouting", &destinations);
    run(
        &network,
        &format!("nft 'table inet test {{ chain translate {{\n{sources}}}; }}'"),
    );
    let gateway = network.start_established();

    for (family, protocol) in Family::BOTH
        .into_iter()
        .flat_map(|it| [(it, Tcp), (it, Udp)])
    {
        for (from, to) in sites {
            let dial = |port| {
                protocol
                    .dial(&from.host(family), &to.host(family))
                    .port(port)
            };
            let snat = dial(SNAT).open();
            assert_eq!(snat.translated_source, (alias(from, family), 6000).into());
            let dnat = dial(DNAT).via((alias(to, family), CALLED)).open();
            let plain = dial(UNTRANSLATED).open();
            for connection in [&dnat, &plain] {
                assert_eq!(connection.translated_source, connection.source);
            }
            for connection in [snat, dnat, plain] {
                assert_carried(&network, &gateway, &connection);
            }
        }

        // A port of the gateway's public address leads to a host behind the peer.
        let (near, far) = network.hosts(family);
        let visitor = network.router.host(&network.near, family);
        let public = (network.near.outside(family).address, CALLED);
        let forwarded = protocol
            .dial(&visitor, &far)
            .port(FORWARDED)
            .via(public)
            .open();
        let mask = network.near.inside(family);
        assert_eq!(forwarded.translated_source.ip(), mask.address);
        let flow = assert_carried(&network, &gateway, &forwarded);
        assert_eq!(flow.original.input.unwrap(), WAN);

        // Without the translation, the fast path would forward these packets to the near host.
        let redirected = protocol.dial(&far, &mask).port(REDIRECTED);
        assert_not_offloaded(&gateway, &redirected.via((near.address, 53)).open());
    }
}

#[test]
fn a_zero_udp_checksum_stays_zero_and_no_other_becomes_zero() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    let sites = [(&network.near, &network.far), (&network.far, &network.near)];
    for (family, (from, to)) in Family::BOTH
        .into_iter()
        .flat_map(|it| sites.map(|s| (it, s)))
    {
        let connection = Udp.connect(&from.host(family), &to.host(family));
        wait_for_offload(&gateway, &connection);
        let sent = UdpFrame {
            destination_mac: from.gateway.link(LAN).unwrap().mac().unwrap(),
            source_mac: from.host_link.mac().unwrap(),
            source: connection.source,
            destination: connection.destination,
            ttl: 64,
            payload: vec![0; 2],
        };
        // In these frames, the checksum is followed by two bytes of payload.
        let at = sent.to_bytes().len() - 4;
        let translated = UdpFrame {
            source: connection.translated_source,
            ..sent.clone()
        };
        // With its own checksum as payload, a datagram's checksum comes out as zero.
        let payload = translated.to_bytes()[at..at + 2].to_vec();
        let mut cases = vec![(
            UdpFrame {
                payload,
                ..sent.clone()
            }
            .to_bytes(),
            [0xff; 2],
        )];
        if family == Family::V4 {
            let mut unchecked = sent.to_bytes();
            unchecked[at..at + 2].fill(0);
            cases.push((unchecked, [0; 2]));
        }
        let [sender, receiver] = [from, to].map(|site| Tap::open(&site.host_link).unwrap());
        for (frame, checksum) in cases {
            wait_for_only_fast(&gateway, "the crafted datagrams", 1, || {
                sender.inject_bytes(&frame).unwrap();
                let is_it = |it: &IpPacket| it.protocol() == IpPacket::UDP;
                let arrived = receiver.first(is_it).unwrap();
                assert_eq!(arrived.source(), connection.translated_source.ip());
                assert_eq!(arrived.payload()[6..8], checksum, "{connection}");
            });
        }
    }
}

#[test]
fn udp_that_is_never_answered_is_fast_and_opens_no_way_back() {
    let network = Setup::FAST.stateful_network();
    run(
        &network,
        "nft add rule inet test first ct direction reply drop",
    );
    let gateway = network.start_established();
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        for connection in [Udp.connect(&near, &far), Udp.connect(&far, &near)] {
            wait_for_only_fast(&gateway, &connection.to_string(), 1, || {
                connection.request()
            });
            let flow = flow_of(&gateway, &connection).unwrap();
            assert!(flow.original.fast && !flow.reply.fast, "{flow:#?}");

            for _ in 0..30 {
                connection.server.send(pattern(0, 100)).unwrap();
                connection.request();
                thread::sleep(Duration::from_millis(1));
            }
            connection.client.set_nonblocking(true).unwrap();
            assert!(connection.client.peek_sender().is_err(), "{connection}");
        }
    }
}

/// Traffic is fast, and all data messages pass between `ours` and `theirs`, as the router sees them.
fn assert_outer(network: &Network, ours: SocketAddr, theirs: SocketAddr) {
    let tap = network.wan_tap();
    let gateway = network.start_established();
    let (near, far) = network.hosts(Family::V4);
    for protocol in Protocol::BOTH {
        assert_carried(network, &gateway, &protocol.connect(&far, &near));
    }
    let frames = tap.drain().unwrap();
    let messages = frames.iter().filter_map(|frame| UdpFrame::parse(frame));
    let mut counts = [0; 2];
    for message in messages.filter(|it| message_type(it) == Some(DATA)) {
        let ends = [message.source, message.destination];
        assert!(ends == [ours, theirs] || ends == [theirs, ours], "{ends:?}");
        counts[usize::from(message.source == ours)] += 1;
    }
    assert!(counts.iter().all(|&it| it > 100), "{counts:?}");

    let outer = flows(&gateway).into_iter().find(|it| it.outer).unwrap();
    let [arriving, leaving] = outer.from(theirs).unwrap();
    assert_eq!(
        (arriving.destination, leaving.translated_source),
        (ours, ours)
    );
    assert_eq!(
        arriving.translated_destination.port(),
        network.ours.listen_port
    );
    // The peer's endpoint is what the socket would have seen.
    let endpoint = gateway.status().unwrap().peers[0].endpoint;
    assert_eq!(endpoint, Some(arriving.translated_source));
}

fn far_endpoint(network: &Network) -> SocketAddr {
    let address = network.far.outside(network.setup.outer).address;
    (address, network.theirs.listen_port).into()
}

#[test]
fn a_redirected_listen_port_is_fast() {
    for outer in Family::BOTH {
        let setup = Setup::FAST.over(outer).initiated_by(Initiator::Stock);
        let mut network = setup.stateful_network();
        let endpoint = network.theirs.peers[0].endpoint.as_mut().unwrap();
        endpoint.set_port(53);
        let ours = *endpoint;
        network.stock.apply(&network.theirs).unwrap();
        add_nat(&network, "prerouting", "udp dport 53 redirect to 51820");
        assert_outer(&network, ours, far_endpoint(&network));
    }
}

#[test]
fn outer_packets_are_fast_with_their_source_and_destination_translated() {
    for outer in Family::BOTH {
        let mut network = Setup::FAST.over(outer).stateful_network();
        // The router reaches this address through the gateway, which does not have it.
        let ours = SocketAddr::new(network.near.wan_address(outer, 25).addr(), 4500);
        let through = network.near.outside(outer).address;
        let route = format!("route add {} via {through}", ours.ip());
        network.router.namespace().ip(&route).unwrap();
        let (theirs, ip) = (far_endpoint(&network), ip(outer));
        let alias = SocketAddr::new(network.far.wan_address(outer, 25).addr(), 9);
        network.ours.peers[0].endpoint = Some(alias);
        add_nat(
            &network,
            "output",
            &format!("udp dport 9 dnat {ip} to {theirs}"),
        );
        let snat = format!("udp sport 51820 oifname {WAN} snat {ip} to {ours}");
        run(
            &network,
            &format!("nft 'add rule inet test translate {snat}'"),
        );
        assert_outer(&network, ours, theirs);
    }
}

#[test]
fn spoke_to_spoke_is_fast_with_and_without_masquerade() {
    const UNTRANSLATED: u16 = 5004;
    let mut network = Setup::FAST.stateful_network();
    let rule = format!("th dport {UNTRANSLATED} accept");
    run(
        &network,
        &format!("nft add rule inet test translate {rule}"),
    );
    let (gateway, other, _stock) = network.start_hub();
    for (family, protocol) in Family::BOTH
        .into_iter()
        .flat_map(|it| [(it, Tcp), (it, Udp)])
    {
        let dial = || protocol.dial(&network.far.host(family), &other.host(family));
        let (masked, plain) = (dial().open(), dial().port(UNTRANSLATED).open());
        assert_eq!(
            masked.translated_source.ip(),
            network.near.inside(family).address
        );
        assert_eq!(plain.translated_source, plain.source);
        for connection in [masked, plain] {
            let flow = assert_carried(&network, &gateway, &connection);
            assert_eq!(flow.original.input, flow.original.output);
        }
    }
}

#[test]
fn every_threading_design_translates_and_closes() {
    for (threading, options) in [
        ("single", &[][..]),
        ("pipeline", &["lanes = 2"]),
        ("inline", &["lanes = 4"]),
        ("auto", &["lanes = 4"]),
        ("rss", &["lanes = 4"]),
    ] {
        let setup = Setup::FAST.on(Nic::Usual { queues: 4 });
        let setup = setup.with_dataplane_options(options);
        let (network, gateway) = setup.with_threading(threading).connect_stateful();
        assert_eq!(gateway.status().unwrap().threading, threading);
        for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
            assert_carried(&network, &gateway, &Udp.connect(&far, &near));
            // Each connection's ports lead to other queues.
            for connection in [Tcp.connect(&near, &far), Tcp.connect(&far, &near)] {
                assert_carried(&network, &gateway, &connection);
                connection.close();
                conntrack::wait_until_closed(&network, connection.source);
            }
        }
    }
}

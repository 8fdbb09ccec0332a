//! A flow is offloaded only for the device and the peer that Linux has seen it come from.

use std::net::SocketAddr;

use tightwire_tests::firewall::{counters, run};
use tightwire_tests::network::{Family, LAN, Link, Site, WAN};
use tightwire_tests::offload::Protocol::Udp;
use tightwire_tests::offload::*;
use tightwire_tests::rig::{DATA, Network, Setup, message_type, wait_for_status};
use tightwire_tests::traffic::{Pipe, Tap, UdpFrame};
use tightwire_tests::{Gateway, Stock, Tunnel, wait_until};

const COPIES: u64 = 40;

/// Sends datagrams with these addresses from `link` to the port `to`. Between them, the true
/// connection goes on, and its ends would notice a datagram that is not theirs.
fn send_copies(link: &Link, to: &Link, ends: [SocketAddr; 2], payload: &[u8], beside: &Connection) {
    let mut frame = UdpFrame {
        destination_mac: to.mac().unwrap(),
        source_mac: link.mac().unwrap(),
        source: ends[0],
        destination: ends[1],
        ttl: 64,
        payload: payload.into(),
    };
    let tap = Tap::open(link).unwrap();
    for _ in 0..COPIES {
        // Equal headers would let the gateway merge a burst, which a rule counts as one packet.
        frame.ttl += 1;
        tap.inject(&frame).unwrap();
        beside.exchange();
    }
}

/// The network's only rule with a counter sees each copy that `send` makes.
fn assert_linux_sees(network: &Network, send: impl FnOnce()) {
    let before = counters(network)[0];
    send();
    wait_until("the rule to count each copy", || {
        counters(network)[0] == before + COPIES
    });
}

/// The addresses that the connection's packets have on a site's LAN, as its host sends them.
fn as_sent_from(site: &Site, family: Family, connection: &Connection) -> [SocketAddr; 2] {
    match connection.source.ip() == site.host(family).address {
        true => [connection.source, connection.destination],
        false => [
            connection.translated_destination,
            connection.translated_source,
        ],
    }
}

/// Calls `check` with an offloaded flow of each family and direction.
fn for_each_flow(network: &Network, gateway: &Gateway, check: impl Fn(Family, &Connection)) {
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        for connection in [Udp.connect(&near, &far), Udp.connect(&far, &near)] {
            wait_for_offload(gateway, &connection);
            check(family, &connection);
            wait_for_offload(gateway, &connection);
        }
    }
}

#[test]
fn a_known_tuple_on_another_port_meets_the_rules() {
    let network = Setup::FAST.stateful_network();
    run(
        &network,
        &format!(
            "nft 'add chain inet test foreign
                  add rule inet test foreign counter drop
                  add rule inet test first iifname {WAN} jump foreign
                  insert rule inet test local iifname {LAN} udp dport 51820 jump foreign'"
        ),
    );
    let wan_tap = network.wan_tap();
    let gateway = network.start_established();
    let [lan, wan] = [LAN, WAN].map(|name| network.near.gateway.link(name).unwrap());
    let router = network.router.link(&network.near).unwrap();
    let peer = network.far.outside(Family::V4).address;
    let message = wan_tap.find(|it| it.source.ip() == peer && message_type(it) == Some(DATA));
    let message = message.unwrap();

    for_each_flow(&network, &gateway, |family, connection| {
        // Plain packets that claim to be the near host's, and then to have come from the tunnel.
        for site in [&network.near, &network.far] {
            let ends = as_sent_from(site, family, connection);
            assert_linux_sees(&network, || {
                send_copies(&router, &wan, ends, b"copy", connection)
            });
        }
        let (host, ends) = (
            &network.near.host_link,
            [message.source, message.destination],
        );
        assert_linux_sees(&network, || {
            send_copies(host, &lan, ends, &message.payload, connection)
        });
    });
}

#[test]
fn a_known_tuple_from_another_peer_or_tunnel_is_refused() {
    let mut network = Setup::FAST.stateful_network();
    let (spoke, spokes_tunnel) = network.add_peer(2, Family::V4);
    let _spoke = Stock::usual(&spoke.gateway, &spokes_tunnel).unwrap();

    // The second tunnel's peer may use the far site's addresses, so only a rule stops it.
    let mut second = Tunnel::new(&network.near);
    second.listen_port += 1;
    second.addresses.clear();
    second.options.push(r#"table = "off""#.into());
    let (stranger, mut theirs) = network.add_peer_site(3, &mut second, Family::V4);
    second.peers[0].allowed_ips.extend(network.far.prefixes());
    theirs.peers[0] = second.as_peer(&network.near, Some(Family::V4));
    let _stranger = Stock::usual(&stranger.gateway, &theirs).unwrap();
    let rule = format!("iifname \"{}\" counter drop", second.name);
    run(&network, &format!("nft 'add rule inet test first {rule}'"));

    let gateway = network.start_with(&[network.ours.clone(), second]);
    network.establish();
    let near = network.near.host(Family::V4);
    let to_spoke = Pipe::open(&near, &spoke.host(Family::V4)).unwrap();
    to_spoke.carry(b"hello").unwrap();
    let from_stranger = Pipe::open(&stranger.host(Family::V4), &near).unwrap();
    from_stranger.send(b"hello").unwrap();
    wait_until("the second tunnel's session", || counters(&network) == [1]);

    for_each_flow(&network, &gateway, |family, connection| {
        let ends = as_sent_from(&network.far, family, connection);
        let send_from = |site: &Site| {
            let port = site.gateway.link(LAN).unwrap();
            send_copies(&site.host_link, &port, ends, b"copy", connection);
        };
        let before = gateway.status().unwrap();
        send_from(&spoke);
        wait_for_status(&gateway, "each copy to be dropped", |status| {
            status.drops_since(&before).get("source_not_allowed") == Some(&COPIES)
        });
        assert_linux_sees(&network, || send_from(&stranger));
    });
}

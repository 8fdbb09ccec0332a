//! The gateway takes only what Linux would route into the tunnel, and what is sealed for it.

use std::net::Ipv4Addr;

use ipnet::IpNet;
use tightwire_tests::checks::{assert_ping, assert_streams_on_path, exchange};
use tightwire_tests::network::{Cabling, Family, Host, LAN, Link, Namespace, Veth, WAN};
use tightwire_tests::overload::flood_frame;
use tightwire_tests::rig::{Network, Setup, ip};
use tightwire_tests::traffic::{IpPacket, Tap, UdpFrame, multicast};
use tightwire_tests::{Gateway, wait_for};

const VRRP: u8 = 112;
const BROADCAST: [u8; 6] = [0xff; 6];
const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x77];

/// Nothing of `traffic` is taken from the LAN port, enters the tunnel, or is dropped by it.
#[track_caller]
fn assert_left_to_linux(gateway: &Gateway, traffic: impl FnOnce()) {
    let before = gateway.status().unwrap();
    traffic();
    let after = gateway.status().unwrap();
    assert_eq!(after.packets, before.packets);
    assert_eq!(after.drops_since(&before), [].into());
    let [earlier, now] = [&before, &after].map(|status| &status.port(LAN).unwrap().rx_packets);
    assert_eq!(now, earlier);
}

/// Lets the router answer the near host in the clear.
fn route_near_lan_at_router(network: &Network) {
    let (near, link) = (&network.near, network.router.link(&network.near).unwrap());
    for family in Family::BOTH {
        let gateway = near.outside(family).address;
        link.add_route(near.lan_address(family, 0), Some(gateway))
            .unwrap();
    }
}

/// A host on another LAN of the near gateway, in both families.
fn add_second_subnet(network: &Network) -> [Host; 2] {
    let namespace = Namespace::new().unwrap();
    let ends = [(&namespace, "eth0"), (&network.near.gateway, "lan1")];
    let [link, port] = Veth::WIRE.connect(ends).unwrap();
    Family::BOTH.map(|family| {
        let addresses = family.pick(
            ["198.51.100.225/27", "198.51.100.234/27"],
            ["2001:db8:a:7::1/64", "2001:db8:a:7::a/64"],
        );
        let [router, host] = addresses.map(|address| address.parse::<IpNet>().unwrap());
        port.add_address(router).unwrap();
        link.add_address(host).unwrap();
        link.add_route(family.everything(), Some(router.addr()))
            .unwrap();
        Host {
            namespace: namespace.clone(),
            address: host.addr(),
        }
    })
}

/// A DHCP server on the gateway hears a client that has no address yet.
fn assert_dhcp_is_heard(network: &Network) {
    let server = Host {
        namespace: network.near.gateway.clone(),
        address: Ipv4Addr::UNSPECIFIED.into(),
    };
    let server = server.udp_socket().unwrap();
    let client = &network.near.host_link;
    let discover = UdpFrame {
        destination_mac: BROADCAST,
        source_mac: client.mac().unwrap(),
        source: (Ipv4Addr::UNSPECIFIED, 68).into(),
        destination: (Ipv4Addr::BROADCAST, server.local_addr().unwrap().port()).into(),
        ttl: 64,
        payload: b"discover".into(),
    };
    Tap::open(client).unwrap().inject(&discover).unwrap();
    assert_eq!(
        server.recv_from(&mut [0; 64]).unwrap(),
        (8, discover.source)
    );
}

#[test]
fn local_traffic_stays_with_linux_under_a_full_tunnel() {
    let mut network = Setup::FAST.network();
    network.allow_everything();
    let neighbours = add_second_subnet(&network);
    let near = &network.near;
    // With an IPv6 default route, XDP would leave all IPv6 to Linux.
    ip(&near.gateway, "-6 route delete default");
    let gateway = network.start();
    network.warm_up(&gateway);

    assert_left_to_linux(&gateway, || {
        // The flush makes ARP and neighbour discovery part of the traffic.
        ip(&near.host, "neighbour flush all");
        ip(&near.gateway, "neighbour flush all");
        assert_dhcp_is_heard(&network);
        let lan = near.gateway.link(LAN).unwrap();
        for (family, neighbour) in Family::BOTH.into_iter().zip(&neighbours) {
            let group = family.pick("224.0.0.18", "ff02::12").parse().unwrap();
            multicast(&near.host_link, &lan, group, VRRP).unwrap();
            let (host, outside) = (near.host(family), near.outside(family));
            let on_the_lan = Host {
                address: near.lan_address(family, 1).addr(),
                ..outside.clone()
            };
            exchange(&host, &on_the_lan);
            exchange(&host, neighbour);
            exchange(&network.router.host(near, family), &outside);
            assert_ping(&host, &outside, &[]);
            assert_ping(&host, &near.inside(family), &[]);
        }
    });
    network.warm_up(&gateway);
}

#[test]
fn without_routes_of_its_own_the_tunnel_gets_just_what_is_routed_to_it() {
    let mut network = Setup::FAST.with_options(&["table = \"off\""]).network();
    network.allow_everything();
    route_near_lan_at_router(&network);
    let gateway = network.start();
    let near = &network.near;
    let assert_router_answers = || {
        for family in Family::BOTH {
            assert_ping(&near.host(family), &network.router.host(near, family), &[]);
        }
    };
    let assert_far_lan_takes_the_default_route = || {
        let wan = network.wan_tap();
        for family in Family::BOTH {
            network.outbound(family).send(b"plain").unwrap();
            wan.find(|frame| frame.payload == b"plain").unwrap();
        }
    };

    for _ in 0..2 {
        assert_left_to_linux(&gateway, assert_far_lan_takes_the_default_route);
        network.change_tunnel_routes("add");
        network.warm_up(&gateway);
        for family in Family::BOTH {
            assert_streams_on_path(&network, &gateway, family);
        }
        assert_left_to_linux(&gateway, assert_router_answers);
        network.change_tunnel_routes("delete");
    }
}

/// Each of the frames, sent from `link`, reaches Linux on the gateway's `port` as it was.
fn assert_pass_untouched(network: &Network, link: &Link, port: &str, frames: &[Vec<u8>]) {
    let sender = Tap::open(link).unwrap();
    let linux = Tap::open(&network.near.gateway.link(port).unwrap()).unwrap();
    for frame in frames {
        sender.inject_bytes(frame).unwrap();
        let has_arrived = || Ok(linux.drain()?.contains(frame).then_some(()));
        wait_for(&format!("{frame:02x?}"), has_arrived).unwrap();
    }
}

#[test]
fn unrelated_frames_pass_untouched() {
    // This needs veth, because a NIC would filter out frames for other MACs.
    let (network, gateway) = Setup::ON_VETH.connect();
    let (host, plain) = flood_frame(&network, LAN);
    let (router, sealed) = flood_frame(&network, WAN);
    let changed = |frame: &UdpFrame, change: &dyn Fn(&mut UdpFrame)| {
        let mut frame = frame.clone();
        change(&mut frame);
        frame.to_bytes()
    };
    let with_ethertype = |ethertype: u16| {
        let mut frame = plain.to_bytes();
        frame[12..14].copy_from_slice(&ethertype.to_be_bytes());
        frame
    };
    let (near, far) = network.hosts(Family::V6);
    let ipv6 = IpPacket::udp(near.address, far.address, b"for another router");
    let on_the_lan = [
        changed(&plain, &|frame| frame.destination_mac = OTHER_MAC),
        changed(&plain, &|frame| frame.destination_mac = BROADCAST),
        ipv6.to_frame(plain.source_mac, OTHER_MAC),
        // LLDP, MPLS, and IPv4 that claims to be IPv6.
        with_ethertype(0x88cc),
        with_ethertype(0x8847),
        with_ethertype(0x86dd),
        plain.to_bytes()[..30].to_vec(),
    ];
    let elsewhere = network.near.host(Family::V4).address;
    let on_the_wan = [
        changed(&sealed, &|frame| frame.destination_mac = OTHER_MAC),
        changed(&sealed, &|frame| frame.destination.set_port(51821)),
        // Another WireGuard behind the gateway, on the same port.
        changed(&sealed, &|frame| frame.destination.set_ip(elsewhere)),
    ];
    assert_left_to_linux(&gateway, || {
        assert_pass_untouched(&network, &host, LAN, &on_the_lan);
        assert_pass_untouched(&network, &router, WAN, &on_the_wan);
    });
}

//! Links with checksum offload, GSO and GRO.

use std::net::{SocketAddr, UdpSocket};

use rustix::process::Signal;
use tightwire_tests::checks::{
    ONE_AT_A_TIME, assert_all_on_path, assert_path, counted, exchange_with,
};
use tightwire_tests::network::{Family, Host, LAN, Nic, Veth, WAN};
use tightwire_tests::overload::while_stopped;
use tightwire_tests::rig::{Network, Setup, ip, link_counts, shell, wait_for_status};
use tightwire_tests::traffic::{IpPacket, Pipe, Tap, UDP_HEADER, pattern, send_gso, transfer};
use tightwire_tests::{Dataplane, Gateway, Guest, Relay, TIMEOUT, TunnelName, binary, wait_until};

/// Senders behind such a veth leave partial checksums, and hand over GSO packets.
#[test]
fn tcp_and_udp_work_with_the_default_offloads_of_veth() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.with_offloads().connect();
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let status = || gateway.status().unwrap();
            assert_path(
                setup,
                counted(status, || exchange_with(&ONE_AT_A_TIME, &near, &far)),
            );
        }
    }
}

/// Joins the two hosts by a VXLAN, with further `options`. Returns their addresses within it.
fn join_by_vxlan(network: &Network, outer: Family, id: u8, options: &str) -> [[Host; 2]; 2] {
    let (near, far) = network.hosts(outer);
    let ends = [(1, &near, &far), (2, &far, &near)].map(|(number, own, other)| {
        let (name, local, remote) = (format!("vxlan{id}"), own.address, other.address);
        let link = format!("type vxlan id {id} local {local} remote {remote} {options}");
        ip(&own.namespace, &format!("link add {name} mtu 1300 {link}"));
        let link = own.namespace.link(&name).unwrap();
        link.set_up().unwrap();
        let nets = [
            format!("198.18.{id}.{number}/24"),
            format!("2001:db8:ff{id}::{number}/64"),
        ];
        nets.map(|net| {
            let net: ipnet::IpNet = net.parse().unwrap();
            link.add_address(net).unwrap();
            let (namespace, address) = (own.namespace.clone(), net.addr());
            Host { namespace, address }
        })
    });
    let [[near_v4, near_v6], [far_v4, far_v6]] = ends;
    [[near_v4, far_v4], [near_v6, far_v6]]
}

/// A receiver does not verify a veth's partial checksums, so only the near host's link offloads.
#[test]
fn vxlan_with_partial_inner_checksums_arrives_whole() {
    let (network, gateway) = Setup::ON_VETH.connect();
    let offload = [("tx-checksum-ip-generic", true)];
    network.near.host_link.set_features(&offload).unwrap();
    for (id, outer, options) in [
        (1, Family::V4, "dstport 4789 noudpcsum"),
        (2, Family::V4, "dstport 8472 udpcsum"),
        (3, Family::V6, "dstport 443"),
        (4, Family::V6, "dstport 53 udp6zerocsumtx udp6zerocsumrx"),
    ] {
        for [near, far] in join_by_vxlan(&network, outer, id, options) {
            let pipe = Pipe::open(&near, &far).unwrap();
            for length in [1, 100, 1201] {
                pipe.carry(pattern(0, length)).unwrap();
            }
            assert_eq!(
                transfer(&near, &far, |sent| sent < 1 << 18).unwrap(),
                1 << 18
            );
        }
    }
    // Ordinary datagrams from that link still take the fast path.
    let before = gateway.status().unwrap().packets;
    for pipe in Family::BOTH.map(|family| network.outbound(family)) {
        pipe.carry(pattern(0, 1201)).unwrap();
    }
    wait_for_status(&gateway, "both to be counted as fast", |status| {
        status.packets.since(before).fast.encrypted >= 2
    });
}

#[test]
fn completing_checksums_does_not_make_a_corrupt_packet_valid() {
    let (network, gateway) = Setup::FAST.with_offloads().connect();
    for (from, to) in [(&network.near, &network.far), (&network.far, &network.near)] {
        let [entry, exit] = [from, to].map(|site| Tap::open(&site.host_link).unwrap());
        let macs = [&from.host_link, &from.gateway.link(LAN).unwrap()].map(|it| it.mac().unwrap());
        for family in Family::BOTH {
            let destination = to.host(family).address;
            let whole = IpPacket::udp(from.host(family).address, destination, b"data");
            // Flips a bit of the checksum, and then a bit of the data.
            for from_the_end in [5, 1] {
                let mut corrupt = whole.clone();
                corrupt.0[whole.length() - from_the_end] ^= 0x10;
                let frame = corrupt.to_frame(macs[0], macs[1]);
                assert_all_on_path(network.setup, &gateway, 1, || {
                    entry.inject_bytes(&frame).unwrap()
                });
                let arrived = exit.first(|packet| {
                    packet.destination() == destination && packet.protocol() == IpPacket::UDP
                });
                assert_eq!(arrived.unwrap().payload(), corrupt.payload());
            }
        }
    }
}

/// Turns on UDP GSO at the router, and UDP GRO on the gateway's WAN port.
fn allow_merging(network: &Network, mtu: u32) {
    let port = network.near.gateway.link(WAN).unwrap();
    let router = network.router.link(&network.near).unwrap();
    for (end, features) in [
        (port, ["rx-gro", "rx-udp-gro-forwarding"]),
        (router, ["tx-checksum-ip-generic", "tx-udp-segmentation"]),
    ] {
        end.set_features(&features.map(|name| (name, true)))
            .unwrap();
        end.set_mtu(mtu).unwrap();
    }
}

/// Whether GRO merges a burst depends on timing and on the machine's other UDP tunnels, so the
/// router relays the far side's messages as one GSO packet.
#[test]
fn bursts_that_gro_merges_on_the_wan_are_all_decrypted() {
    const BURST: u64 = 32;
    const LENGTH: usize = 300;
    for outer in Family::BOTH {
        // XDP sees the packets before they are merged.
        for (mtu, path) in [(1500, Setup::FAST), (9000, Setup::KERNEL)] {
            let network = path
                .on(Nic::Veth(Veth::WIRE))
                .over(outer)
                .with_options(&["mtu = 1420"])
                .network();
            allow_merging(&network, mtu);
            let mut gateway = network.start();
            if mtu == 1500 {
                network.warm_up(&gateway);
            } else {
                network.establish();
                wait_for_gro(&network, &mut gateway);
            }

            let (near, relay) = (&network.near, Relay::new(&network));
            let pipe = network.inbound(Family::V4);
            (0..BURST).for_each(|number| pipe.send(pattern(number, LENGTH)).unwrap());
            let sealed = relay.take(BURST as usize);
            let linux = Tap::open(&near.gateway.link(WAN).unwrap()).unwrap();
            assert_all_on_path(path, &gateway, BURST, || {
                Relay::pass_as_burst(&network, &sealed)
            });
            for number in 0..BURST {
                let arrived = pipe.receive(TIMEOUT).unwrap();
                assert_eq!(arrived.as_deref(), Some(pattern(number, LENGTH)));
            }
            if mtu == 9000 {
                let merged = linux.first(|packet| packet.length() > BURST as usize * LENGTH);
                merged.expect("the burst did not arrive merged");
            }
        }
    }
}

/// Both ends are Tightwire, since stock WireGuard may send its messages one by one.
#[test]
fn tcp_crosses_the_kernel_path_in_gso_packets() {
    for outer in Family::BOTH {
        let network = Setup::KERNEL.with_offloads().over(outer).network();
        let (mut theirs, namespace) = (network.theirs.clone(), &network.far.gateway);
        ip(namespace, &format!("link del {}", theirs.name));
        (theirs.name, theirs.listen_port) = (TunnelName::unique(), 1);
        let mut ours = network.ours.clone();
        ours.peers[0].endpoint.as_mut().unwrap().set_port(1);
        let far = Gateway::start(
            binary(),
            namespace,
            std::slice::from_ref(&theirs),
            Dataplane::KERNEL,
        )
        .unwrap();
        let near = network.start_with(&[ours]);
        for (near_host, far_host) in Family::BOTH.map(|family| network.hosts(family)) {
            assert_eq!(
                transfer(&near_host, &far_host, |sent| sent < 8 << 20).unwrap(),
                8 << 20
            );
        }
        let mean = |namespace, device: &str, direction: &str| {
            let (bytes, packets) = link_counts(namespace, device, direction);
            bytes / packets
        };
        let means = [
            mean(&network.near.gateway, network.ours.name.as_str(), "tx"),
            mean(&network.near.gateway, WAN, "tx"),
            mean(namespace, theirs.name.as_str(), "rx"),
        ];
        // An emulated sender is so slow that its GSO packets have only two segments.
        let least = if Guest::current().is_some() {
            2000
        } else {
            4000
        };
        assert!(means.iter().all(|&mean| mean > least), "{means:?}");
        // The gateway's counters still count segments.
        let least = (16 << 20) / 1420;
        assert!(near.status().unwrap().packets.kernel.encrypted > least);
        assert!(far.status().unwrap().packets.kernel.decrypted > least);
    }
}

#[test]
fn a_gso_packet_of_the_hosts_own_datagrams_arrives_segmented() {
    let (network, _gateway) = Setup::KERNEL.connect();
    for family in Family::BOTH {
        let pipe = Pipe::open(&network.near.inside(family), &network.far.host(family)).unwrap();
        let datagrams = [pattern(0, 999), pattern(1, 999), pattern(2, 5)];
        send_gso(&pipe.source, pipe.sink.local_addr().unwrap(), &datagrams).unwrap();
        for datagram in datagrams {
            assert_eq!(pipe.receive(TIMEOUT).unwrap().as_deref(), Some(datagram));
        }
    }
}

/// A socket on the router, and the address at which the gateway listens.
fn router_socket_and_target(network: &Network) -> (UdpSocket, SocketAddr) {
    let router = network.router.host(&network.near, Family::V4);
    let address = network.near.outside(Family::V4).address;
    let ours = SocketAddr::new(address, network.ours.listen_port);
    (router.udp_socket().unwrap(), ours)
}

/// A keepalive for no session.
const FORGED: [u8; 32] = {
    let mut message = [0; 32];
    message[0] = 4;
    message
};

/// Sends bursts until the gateway has judged its rules, and its sockets take a GSO packet whole.
/// Returns how many messages that has added to `unknown_index`.
fn wait_for_gro(network: &Network, gateway: &mut Gateway) -> u64 {
    let (router, ours) = router_socket_and_target(network);
    let reads = || {
        let listing = shell(&network.near.gateway, "nstat -asz UdpInDatagrams");
        let count = listing.split_whitespace().nth(2).unwrap();
        count.parse::<u64>().unwrap()
    };
    let mut sent = 0;
    wait_until("GRO to be on", || {
        let before = reads();
        while_stopped(gateway, |_| {
            send_gso(&router, ours, &[&FORGED[..]; 64]).unwrap()
        });
        sent += 64;
        wait_for_status(gateway, "the burst", |it| it.drops["unknown_index"] == sent);
        reads() - before < 64
    });
    sent
}

#[test]
fn handshakes_and_data_in_one_gso_packet_each_reach_their_thread() {
    let (network, mut gateway) = Setup::KERNEL.on(Nic::Veth(Veth::WIRE)).connect();
    allow_merging(&network, 1500);
    wait_for_gro(&network, &mut gateway);
    let (relay, pipe) = (Relay::new(&network), network.inbound(Family::V4));
    let (router, ours) = router_socket_and_target(&network);
    let mut initiation = [0; 148];
    initiation[0] = 1;
    for (length, refused) in [(300, 1), (10, 2)] {
        pipe.send(pattern(0, length)).unwrap();
        let sealed = relay.take(1);
        let mut segments = [&sealed[0].payload()[UDP_HEADER..], &initiation];
        // Only the last segment of a GSO packet may be shorter.
        segments.sort_by_key(|it| std::cmp::Reverse(it.len()));
        send_gso(&router, ours, &segments).unwrap();
        assert_eq!(
            pipe.receive(TIMEOUT).unwrap().as_deref(),
            Some(pattern(0, length))
        );
        wait_for_status(&gateway, "the initiation", |it| {
            it.drops["bad_mac1"] == refused
        });
    }
}

#[test]
fn a_backlog_of_gso_packets_does_not_starve_the_tun_device() {
    const GSO_PACKETS: u64 = 48;
    let setup = Setup::KERNEL
        .on(Nic::Veth(Veth::WIRE))
        .with_threading("single");
    let (network, mut gateway) = setup.connect();
    allow_merging(&network, 1500);
    let (router, ours) = router_socket_and_target(&network);
    let (pipe, relay) = (network.inbound(Family::V4), Relay::new(&network));
    pipe.send(b"behind the backlog").unwrap();
    let last = relay.take(1);
    let earlier = wait_for_gro(&network, &mut gateway);

    let before = gateway.status().unwrap().packets;
    gateway.process().signal(Signal::STOP).unwrap();
    (0..GSO_PACKETS).for_each(|_| send_gso(&router, ours, &[&FORGED[..]; 64]).unwrap());
    send_gso(&router, ours, &[&last[0].payload()[UDP_HEADER..]]).unwrap();
    // The ICMP error for this address shows when the lane has read the TUN device.
    let nowhere = "10.99.0.1:9";
    ip(
        &network.near.gateway,
        &format!("route add 10.99.0.1 dev {}", network.ours.name),
    );
    let lan = network.lan_tap();
    network
        .near
        .host(Family::V4)
        .udp_socket()
        .unwrap()
        .send_to(b"early", nowhere)
        .unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    gateway.process().signal(Signal::CONT).unwrap();

    let host = network.near.host(Family::V4).address;
    let first = lan.first(|packet| packet.destination() == host).unwrap();
    assert_eq!(first.protocol(), IpPacket::ICMP);
    assert!(pipe.receive(TIMEOUT).unwrap().is_some());
    wait_for_status(&gateway, "every count", |it| {
        it.drops["unknown_index"] == earlier + 64 * GSO_PACKETS && it.packets != before
    });
}

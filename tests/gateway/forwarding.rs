//! What a router owes each packet: its size, TTL, checksums, fragments and next hop.

use socket2::SockRef;
use tightwire_testbed::Tunnel;
use tightwire_testbed::network::{Family, Host, Nic, Veth};
use tightwire_testbed::traffic::{Pipe, Stream, Tap, connect, pattern};

use crate::rig::{DATA, Setup, ip, message_type, wait_for_status};
use crate::traffic::{
    STREAM, assert_fast, assert_kernel, assert_ping, counted, exchange_with, ping,
};

/// A veth with its default offloads does not keep order itself.
const ONE_AT_A_TIME: Stream = Stream {
    window: 1,
    ..STREAM
};

/// IP and UDP, or IP and ICMP.
fn headers(family: Family) -> usize {
    match family {
        Family::V4 => 28,
        Family::V6 => 48,
    }
}

#[test]
fn every_size_up_to_the_mtu_arrives_and_is_padded() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.connect();
        let before = gateway.status().unwrap().packets;
        let (tap, ours) = (network.wan_tap(), network.near.outside(setup.outer).address);
        let mut each_way = 0;
        for inner in Family::BOTH {
            let (outbound, inbound) = (network.outbound(inner), network.inbound(inner));
            for size in headers(inner)..=Tunnel::MTU {
                let payload = pattern(size as u64, size - headers(inner));
                outbound.carry(payload).unwrap();
                inbound.carry(payload).unwrap();
                each_way += 1;

                let sealed = tap.find(|frame| {
                    let is_keepalive = frame.payload.len() == 32;
                    frame.source.ip() == ours && message_type(frame) == Some(DATA) && !is_keepalive
                });
                let padded = size.next_multiple_of(16).min(Tunnel::MTU);
                assert_eq!(
                    sealed.unwrap().payload.len(),
                    32 + padded,
                    "for {size} bytes"
                );
            }
        }

        let status = wait_for_status(&gateway, "every packet to be counted", |status| {
            let moved = status.packets.since(before);
            moved.fast.total() + moved.kernel.total() >= 2 * each_way
        });
        match setup.dataplane.ports {
            [] => assert_kernel(status.packets.since(before)),
            _ => assert_fast(status.packets.since(before)),
        }
    }
}

#[test]
fn packet_above_the_mtu_brings_too_big() {
    let (network, _gateway) = Setup::FAST.connect();
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let length = (Tunnel::MTU + 1 - headers(family)).to_string();
        let output = ping(&near, &far, &["-M", "do", "-s", &length]).stdout;
        assert!(output.replace(' ', "").contains("mtu=1420"), "{output}");
    }
}

#[test]
fn clamping_lets_tcp_work_without_path_mtu_discovery() {
    /// What TCP's timestamps take of each segment.
    const OPTIONS: usize = 12;
    // The last has unfinished checksums, which must be finished before the MSS changes.
    for setup in [
        Setup::FAST,
        Setup::KERNEL,
        Setup::FAST.on(Nic::Veth(Veth::DEFAULT)),
    ] {
        let options = &["clamp_mss = true"];
        let (network, gateway) = Setup { options, ..setup }.connect();
        for (family, mss) in [(Family::V4, 1380), (Family::V6, 1360)] {
            let (near, far) = network.hosts(family);
            for (from, to) in [(&near, &far), (&far, &near)] {
                let ends = <[_; 2]>::from(connect(from, to).unwrap());
                let sizes = ends.map(|end| SockRef::from(&end).tcp_mss().unwrap() as usize);
                assert_eq!(sizes, [mss - OPTIONS; 2]);
            }
            let moved = counted(
                || gateway.status().unwrap(),
                || exchange_with(&ONE_AT_A_TIME, &near, &far),
            );
            match setup.dataplane.ports {
                [] => assert_kernel(moved),
                _ => assert_fast(moved),
            }
            // Neither host has been told of a smaller MTU.
            for (from, to) in [(&near, &far), (&far, &near)] {
                let route = ip(&from.namespace, &format!("route get {}", to.address));
                assert!(!route.contains("mtu"), "{route}");
            }
        }
    }
}

#[test]
fn fragmented_pings_are_answered() {
    for setup in Setup::BOTH_PATHS {
        let (network, gateway) = setup.connect();
        let before = gateway.status().unwrap();
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let both_ways = [(&near, &far), (&far, &near)];
            // Each host first learns the path's MTU, from a ping that is refused.
            for (from, to) in both_ways {
                assert!(!ping(from, to, &["-M", "do", "-s", "1440"]).status.success());
            }
            for (from, to) in both_ways {
                assert_ping(from, to, &["-s", "4000", "-p", "c0ffee"]);
            }
        }
        assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
    }
}

#[test]
fn ttl_goes_down_by_one_at_each_gateway() {
    for setup in Setup::BOTH_PATHS {
        let (network, _gateway) = setup.connect();
        for family in Family::BOTH {
            let directions = [
                (network.outbound(family), &network.far),
                (network.inbound(family), &network.near),
            ];
            for (pipe, receiver) in directions {
                let tap = Tap::open(&receiver.host_link).unwrap();
                for ttl in [3, 64, 255] {
                    match family {
                        Family::V4 => pipe.source.set_ttl(ttl.into()).unwrap(),
                        Family::V6 => {
                            rustix::net::sockopt::set_ipv6_unicast_hops(&pipe.source, Some(ttl))
                                .unwrap();
                        }
                    }
                    pipe.carry(&[ttl]).unwrap();
                    assert_eq!(
                        tap.find(|frame| frame.payload == [ttl]).unwrap().ttl,
                        ttl - 2
                    );
                }
            }
        }
    }
}

#[test]
fn expiring_packet_brings_time_exceeded_from_the_gateway() {
    let (network, _gateway) = Setup::FAST.connect();
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let lan = network.near.lan_address(family, 1).addr();
        let tunnel = network.near.inside(family).address;
        for (from, to, ttl) in [(&near, &far, "1"), (&far, &near, "2")] {
            let output = ping(from, to, &["-t", ttl]).stdout;
            let is_from = |address| output.contains(&format!("From {address} "));
            assert!(
                output.contains("exceeded") && (is_from(lan) || is_from(tunnel)),
                "{output}"
            );
        }
    }
}

/// Senders behind such a veth leave their checksums unfinished, and hand over super-packets.
#[test]
fn tcp_and_udp_work_with_the_default_offloads_of_veth() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.on(Nic::Veth(Veth::DEFAULT)).connect();
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            let status = || gateway.status().unwrap();
            let moved = counted(status, || exchange_with(&ONE_AT_A_TIME, &near, &far));
            match setup.dataplane.ports {
                [] => assert_kernel(moved),
                _ => assert_fast(moved),
            }
        }
    }
}

#[test]
fn first_packet_to_an_unresolved_neighbour_arrives() {
    let (network, gateway) = Setup::FAST.connect();
    for family in Family::BOTH {
        // A host that has never spoken.
        let address = network.near.lan_address(family, 20);
        network.near.host_link.add_address(address).unwrap();
        let silent = Host {
            namespace: network.near.host.clone(),
            address: address.addr(),
        };
        Pipe::open(&network.far.host(family), &silent)
            .unwrap()
            .carry(b"first")
            .unwrap();

        // Neighbours that were known: the host, and the router.
        for pipe in [network.inbound(family), network.outbound(family)] {
            ip(&network.near.gateway, "neighbour flush all");
            pipe.carry(b"first again").unwrap();
        }
    }
    network.warm_up(&gateway);
}

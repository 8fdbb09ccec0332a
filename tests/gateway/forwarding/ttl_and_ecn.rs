//! The TTL, ECN and DSCP of forwarded packets.

use std::net::IpAddr;

use tightwire_tests::checks::{assert_all_on_path, assert_ping, ping};
use tightwire_tests::icmp::{IcmpError, Kind};
use tightwire_tests::network::{Family, Site};
use tightwire_tests::rig::Setup;
use tightwire_tests::traffic::{IpPacket, Pipe, Tap};
use tightwire_tests::{Relay, TIMEOUT};

/// Expedited forwarding, in its place in the TOS byte.
const EF: u8 = 46 << 2;
const NOT_ECT: u8 = 0b00;
const ECT_1: u8 = 0b01;
const ECT_0: u8 = 0b10;
const CE: u8 = 0b11;
/// Longer than a keepalive with its headers.
const PAYLOAD: &[u8] = &[7; 100];

#[test]
fn ttl_goes_down_by_one_at_each_gateway() {
    for setup in Setup::BOTH_PATHS {
        let (network, gateway) = setup.connect();
        for family in Family::BOTH {
            let directions = [
                (network.outbound(family), &network.far),
                (network.inbound(family), &network.near),
            ];
            for (pipe, receiver) in directions {
                let tap = Tap::open(&receiver.host_link).unwrap();
                for ttl in [3, 64, 255] {
                    pipe.set_ttl(ttl).unwrap();
                    assert_all_on_path(setup, &gateway, 1, || pipe.carry(&[ttl]).unwrap());
                    let arrived = tap.find(|frame| frame.payload == [ttl]).unwrap();
                    assert_eq!(arrived.ttl, ttl - 2);
                }
            }
        }
    }
}

/// Whether the other site's allowed IPs have `address` for this site's gateway.
fn is_gateway_of(site: &Site, family: Family, address: IpAddr) -> bool {
    [
        site.lan_address(family, 1).addr(),
        site.inside(family).address,
    ]
    .contains(&address)
}

#[test]
fn traceroute_shows_each_gateway_once() {
    let (network, _gateway) = Setup::FAST.connect();
    let (near, far) = (&network.near, &network.far);
    for (from, to) in [(near, far), (far, near)] {
        for limit in ["ipv4/icmp_ratelimit", "ipv6/icmp/ratelimit"] {
            near.gateway.sysctl(limit, "0").unwrap();
            far.gateway.sysctl(limit, "0").unwrap();
        }
        for family in Family::BOTH {
            let (source, target) = (from.host(family), to.host(family));
            let pipe = Pipe::open(&source, &target).unwrap();
            let tap = Tap::open(&from.host_link).unwrap();
            let assert_expired_at = |site, protocol| {
                let error = IcmpError::next(&tap);
                assert_eq!(error.kind, Kind::TimeExceeded);
                assert!(is_gateway_of(site, family, error.source), "{error:?}");
                let quoted = (error.quoted.destination(), error.quoted.protocol());
                assert_eq!(quoted, (target.address, protocol));
            };
            for (ttl, site) in [(1, from), (2, to)] {
                pipe.set_ttl(ttl).unwrap();
                pipe.send(b"expires").unwrap();
                assert_expired_at(site, IpPacket::UDP);
                assert!(
                    !ping(&source, &target, &["-t", &ttl.to_string()])
                        .status
                        .success()
                );
                assert_expired_at(site, family.pick(IpPacket::ICMP, IpPacket::ICMPV6));
            }
            pipe.set_ttl(3).unwrap();
            pipe.carry(b"arrives").unwrap();
            assert_ping(&source, &target, &["-t", "3"]);
        }
    }
}

fn carries_payload(packet: &IpPacket) -> bool {
    packet.protocol() == IpPacket::UDP && packet.payload().len() > PAYLOAD.len()
}

#[test]
fn outer_header_has_the_inner_ecn_and_no_dscp() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.connect();
        let (wan, far_lan) = (
            network.wan_tap(),
            Tap::open(&network.far.host_link).unwrap(),
        );
        for inner in Family::BOTH {
            let pipe = network.outbound(inner);
            // As in Linux, an inner CE mark is not copied to the outer header.
            for (ecn, outer) in [
                (ECT_0, ECT_0),
                (ECT_1, ECT_1),
                (NOT_ECT, NOT_ECT),
                (CE, ECT_0),
            ] {
                pipe.set_tos(EF | ecn).unwrap();
                assert_all_on_path(setup, &gateway, 1, || pipe.carry(PAYLOAD).unwrap());
                assert_eq!(wan.first(carries_payload).unwrap().tos(), outer);
                assert_eq!(far_lan.first(carries_payload).unwrap().tos(), EF | ecn);
            }
        }
    }
}

#[test]
fn congestion_on_the_wan_reaches_inner_packets_that_can_carry_it() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let (network, gateway) = setup.connect();
        let (relay, lan) = (Relay::new(&network), network.lan_tap());
        for inner in Family::BOTH {
            let pipe = network.inbound(inner);
            let cases = [
                (ECT_0, CE, CE),
                (ECT_1, CE, CE),
                (ECT_0, ECT_0, ECT_0),
                (NOT_ECT, CE, NOT_ECT),
            ];
            for (sent, outer, expected) in cases {
                pipe.set_tos(EF | sent).unwrap();
                pipe.send(PAYLOAD).unwrap();
                let mut sealed = relay.take(1).remove(0);
                sealed.set_tos(outer);
                assert_all_on_path(setup, &gateway, 1, || relay.pass(&sealed));
                assert_eq!(pipe.receive(TIMEOUT).unwrap().as_deref(), Some(PAYLOAD));
                let arrived = lan.first(carries_payload).unwrap();
                assert_eq!(arrived.tos(), EF | expected);
                assert!(arrived.has_valid_checksums(), "{arrived:?}");
            }
        }
    }
}

//! The XDP program's per-CPU cache of verdicts.

use std::thread;
use std::time::Duration;

use tightwire_io::xdp::{
    BridgePort, DeviceSettings, InterfaceSettings, Kind, KnownSource, Plain, RpFilter, timing,
};
use tightwire_tests::xdp::frames::{Frame, IP, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

use crate::offload::{OFFLOADED, behind_firewall, permit, segment, tuple};

const SECOND: Verdict = taken(Kind::Plain, SECOND_TUNNEL);
/// The cache may expire during any single attempt.
const ATTEMPTS: usize = 20;
/// The first byte of an IPv4 header's checksum.
const CHECKSUM: usize = IP + 10;

fn stay_on_one_cpu() {
    tightwire_host::topology::set_affinity(&[rustix::thread::sched_getcpu()]).unwrap();
}

fn on_one_cpu() -> Gateway {
    stay_on_one_cpu();
    Gateway::new()
}

/// Sends more than the program looks up uncached. These are single test runs, since the kernel
/// sleeps after a run with a repeat count.
fn flood(gateway: &Gateway, frame: &Frame) {
    (0..10).for_each(|_| _ = gateway.receive(gateway.lan, 0, frame));
}

/// Flips each bit of the frame's headers, and requires the same verdict behind a flood of the frame
/// as after a change of the maps, which empties the cache.
fn compare_near_misses(gateway: &mut Gateway, port: InterfaceSettings, frame: &Frame) {
    assert!(gateway.receive(gateway.lan, 0, frame).is_some());
    for bit in 0..8 * frame.0.len().min(IP + 60) {
        let mut flipped = frame.clone();
        flipped.0[bit / 8] ^= 1 << (bit % 8);
        let similar = match bit / 8 {
            CHECKSUM => flipped,
            _ => flipped.fix_checksum(),
        };
        gateway.set_port(port);
        let uncached = gateway.receive(gateway.lan, 0, &similar);
        gateway.set_port(port);
        flood(gateway, frame);
        gateway.expect(uncached, &format!("bit {bit}"), similar);
    }
}

#[test]
fn no_bit_of_a_header_that_matters_is_missing_from_the_key() {
    let mut gateway = on_one_cpu();
    for selector in ["ipproto 16", "dport 6", "sport 40001", "iif lan tos 0x10"] {
        crate::plain::divert(selector);
    }
    let port = InterfaceSettings {
        rp_filter: RpFilter::Strict,
        ..PORT
    };
    for family in [V4, V6] {
        for packet in [family.plain().ttl(3), family.sealed()] {
            compare_near_misses(&mut gateway, port, &packet.frame());
        }
    }
}

#[test]
fn behind_a_bridge_the_verdict_holds_for_one_source_mac() {
    let mut gateway = on_one_cpu();
    let bridge_port = BridgePort {
        member: 7,
        vlan: 10,
    };
    let port = InterfaceSettings {
        bridge_port: Some(bridge_port),
        ..PORT
    };
    let known = KnownSource {
        seen: tightwire_sys::clock::now(),
        ageing_time: Duration::from_secs(3600),
    };
    for (frame, verdict) in [(V4.plain().frame(), PLAIN), (V6.sealed().frame(), SEALED)] {
        let mac = frame.0[6..12].try_into().unwrap();
        let mut learn = |behind, source| {
            let sources = [((behind, mac), source)].into();
            gateway.program.set_known_sources(&sources).unwrap();
            gateway.set_port(port);
            [(); 2].map(|()| gateway.receive(gateway.lan, 0, &frame))
        };
        for other in [(8, 10), (7, 11)].map(|(member, vlan)| BridgePort { member, vlan }) {
            assert_eq!(learn(other, known), [PASSED; 2]);
        }
        let seen = tightwire_protocol::Instant::default();
        let ageing_time = Duration::from_secs(4);
        let due = KnownSource { seen, ageing_time };
        assert_eq!(learn(bridge_port, due)[0], PASSED);
        assert_eq!(learn(bridge_port, known), [verdict; 2]);
        compare_near_misses(&mut gateway, port, &frame);
        flood(&gateway, &frame);
        gateway.program.set_known_sources(&[].into()).unwrap();
        gateway.expect(PASSED, "a forgotten source", frame);
    }
}

#[test]
fn no_bit_of_a_header_that_a_permit_depends_on_is_missing_from_the_key() {
    stay_on_one_cpu();
    let (mut gateway, mut permits) = behind_firewall();
    for family in [V4, V6] {
        let datagram = family.plain().to(family.local).ttl(3).frame();
        let reset = segment(&family, 0x5004)
            .write(IP + 1, &[0x40])
            .fix_checksum();
        for (frame, is_outer) in [
            (datagram, false),
            (segment(&family, 0x5010), false),
            (reset, false),
            (family.sealed().frame(), true),
        ] {
            (permits.insert(tuple(&frame), gateway.lan, permit(is_outer))).unwrap();
            compare_near_misses(&mut gateway, crate::offload::BEHIND_FIREWALL, &frame);
        }
    }
}

#[test]
fn a_cached_verdict_holds_only_for_its_device_vlan_and_frame_length() {
    let gateway = on_one_cpu();
    let frame = V4.sealed().frame();
    for _ in 0..ATTEMPTS {
        flood(&gateway, &frame);
        assert_eq!(gateway.receive(ifindex("dmz"), 0, &frame), PASSED);
        gateway.expect(PASSED, "tagged", frame.clone().vlan_tagged());
        gateway.expect(PASSED, "too long", frame.clone().resize(1515));
    }
}

#[test]
fn a_change_of_any_map_ends_cached_verdicts_at_once() {
    let mut gateway = on_one_cpu();
    let (plain, sealed, tun) = (V4.plain().frame(), V4.sealed().frame(), ifindex("tun0"));
    for _ in 0..ATTEMPTS {
        flood(&gateway, &plain);
        gateway.set_port(InterfaceSettings {
            plain: Plain::None,
            ..PORT
        });
        gateway.expect(PASSED, "the port", plain.clone());
        gateway.set_port(PORT);

        flood(&gateway, &plain);
        let filtered = DeviceSettings {
            is_filtered: true,
            ..DEVICE
        };
        (gateway.program.set_tunnel(tun, LISTEN_PORT, filtered)).unwrap();
        gateway.expect(PASSED, "the tunnel", plain.clone());
        (gateway.program.set_tunnel(tun, LISTEN_PORT, DEVICE)).unwrap();

        flood(&gateway, &sealed);
        gateway.set_local_addresses(&[]);
        gateway.expect(PASSED, "the address", sealed.clone());
        gateway.set_local_addresses(&[V4.local]);
        gateway.expect(SEALED, "the address again", sealed.clone());
    }
}

#[test]
fn the_end_of_a_permit_ends_its_cached_verdict_at_once() {
    stay_on_one_cpu();
    let (gateway, mut permits) = behind_firewall();
    let frame = V4.plain().frame();
    for _ in 0..ATTEMPTS {
        (permits.insert(tuple(&frame), gateway.lan, permit(false))).unwrap();
        flood(&gateway, &frame);
        permits.set_epoch(8).unwrap();
        gateway.expect(PASSED, "a new epoch", frame.clone());
        permits.set_epoch(7).unwrap();

        flood(&gateway, &frame);
        gateway.expect(OFFLOADED, "the old epoch", frame.clone());
        permits.remove(tuple(&frame), gateway.lan).unwrap();
        gateway.expect(PASSED, "removed", frame.clone());
    }
}

/// `time_program` fails unless the last frame of each round is redirected.
#[test]
fn the_program_can_be_timed_on_repeated_frames() {
    let _namespace = Gateway::new();
    timing::time_program().unwrap();
}

#[test]
fn the_cache_never_confuses_similar_flows_or_lengths() {
    let gateway = on_one_cpu();
    for selector in ["ipproto 6", "dport 53", "iif lan tos 0x10"] {
        crate::plain::divert(selector);
    }
    ip("rule add from 192.0.2.9 table 7
        -6 rule add from 2001:db8::9 table 7");
    for family in [V4, V6] {
        let plain = || family.plain();
        for (verdict, case, packet) in [
            (PLAIN, "the same", plain()),
            (SECOND, "protocol", plain().protocol(TCP)),
            (SECOND, "port", plain().port(53)),
            (SECOND, "TOS", plain().tos(0x10)),
            (SECOND, "source", plain().from(family.peer)),
            (SECOND, "destination", plain().to(family.second_remote)),
            (PASSED, "too long", plain().total_len(TUNNEL_MTU + 1)),
        ] {
            for _ in 0..ATTEMPTS {
                flood(&gateway, &plain().frame());
                gateway.expect(verdict, case, packet.frame());
            }
        }
    }
}

#[test]
fn a_route_is_cached_but_not_beyond_a_tick() {
    let (gateway, packet) = (on_one_cpu(), V4.plain());
    let set_forwarding =
        |value| std::fs::write("/proc/sys/net/ipv4/conf/lan/forwarding", value).unwrap();
    let is_remembered = |_| {
        set_forwarding("1");
        flood(&gateway, &packet.frame());
        set_forwarding("0");
        gateway.receive(gateway.lan, 0, &packet.frame()) == PLAIN
    };
    assert!((0..ATTEMPTS).any(is_remembered));
    thread::sleep(Duration::from_millis(25));
    flood(&gateway, &packet.frame());
    gateway.expect(PASSED, "a tick later", packet);
}

//! What holds for both kinds of frame: Ethernet, ports, queues and tunnels.

use tightwire_linux::xdp::{Kind, MAX_PORTS, MAX_QUEUES, PortSettings, Tag};

use crate::frames::{Frame, V4, V6};
use crate::gateway::*;

/// A frame for each way through the program, with its verdict on a working port.
fn fast_frames() -> [(Verdict, Frame); 4] {
    [
        (PLAIN, V4.plain().frame()),
        (PLAIN, V6.plain().frame()),
        (SEALED, V4.sealed().frame()),
        (SEALED, V6.sealed().frame()),
    ]
}

#[test]
fn only_untagged_ip_frames_for_the_ports_mac_are_taken() {
    let gateway = Gateway::new();
    for (verdict, frame) in fast_frames() {
        let frame = || frame.clone();
        gateway.expect(verdict, "as it is", frame());
        gateway.expect(PASSED, "broadcast", frame().write(0, &[0xff; 6]));
        gateway.expect(PASSED, "multicast", frame().write(0, &[PORT_MAC[0] | 1]));
        for byte in 0..6 {
            gateway.expect(PASSED, "other host", frame().write(byte, &[0x06]));
        }
        gateway.expect(PASSED, "VLAN", frame().vlan_tagged());
        gateway.expect(PASSED, "ARP", frame().set(12, 0x0806));
    }
}

#[test]
fn frames_above_the_ports_limit_go_to_linux() {
    let mut gateway = Gateway::new();
    let max_frame = 300;
    gateway.set_port(PortSettings { max_frame, ..PORT });
    for (verdict, frame) in fast_frames() {
        gateway.expect(verdict, "at the limit", frame.clone().resize(300));
        gateway.expect(PASSED, "above it", frame.resize(301));
    }
}

#[test]
fn each_port_has_its_own_mac_and_sockets() {
    let mut gateway = Gateway::new();
    let dmz = ifindex("dmz");
    let (slot, mac) = (MAX_PORTS as u16 - 1, [2, 0, 0, 0, 0, 7]);
    let for_lan = V4.plain().frame();
    let for_dmz = for_lan.clone().write(0, &mac);
    assert_eq!(gateway.receive(dmz, 0, &for_lan), PASSED, "not a port");

    let settings = PortSettings { slot, mac, ..PORT };
    gateway.program.set_port(dmz, settings).unwrap();
    assert_eq!(gateway.receive(dmz, 0, &for_dmz), PASSED, "no socket");
    gateway.open_socket(slot, 0);
    assert_eq!(gateway.receive(dmz, 0, &for_dmz), PLAIN);
    assert_eq!(gateway.receive(dmz, 0, &for_lan), PASSED);
    gateway.expect(PLAIN, "the first port", for_lan);
}

#[test]
fn a_queue_without_a_socket_is_left_to_linux() {
    let mut gateway = Gateway::new();
    ip("link add wide numrxqueues 257 type veth peer wide-peer");
    let wide = ifindex("wide");
    let slot = 10;
    gateway
        .program
        .set_port(wide, PortSettings { slot, ..PORT })
        .unwrap();
    gateway.open_socket(slot, 1);
    gateway.open_socket(slot, MAX_QUEUES - 1);
    // The queue after the last must not spill into this one.
    gateway.open_socket(slot + 1, 0);
    for (verdict, frame) in fast_frames() {
        let verdicts =
            [0, 1, 2, MAX_QUEUES - 1, MAX_QUEUES].map(|queue| gateway.receive(wide, queue, &frame));
        assert_eq!(verdicts, [PASSED, verdict, PASSED, verdict, PASSED]);
    }
}

#[test]
fn a_removed_port_is_left_to_linux_until_it_is_set_again() {
    let mut gateway = Gateway::new();
    for (verdict, frame) in fast_frames() {
        for _ in 0..2 {
            gateway.program.remove_port(gateway.lan).unwrap();
            gateway.expect(PASSED, "removed", frame.clone());
        }
        gateway.set_port(PORT);
        gateway.expect(verdict, "set again", frame);
    }
}

#[test]
fn a_removed_tunnel_is_left_to_linux_and_the_other_stays() {
    let mut gateway = Gateway::new();
    gateway
        .program
        .remove_tunnel(ifindex("tun0"), LISTEN_PORT)
        .unwrap();
    for (_, frame) in fast_frames() {
        gateway.expect(PASSED, "removed", frame);
    }
    let plain = V4.plain().to(V4.second_remote);
    gateway.expect(taken(Kind::Plain, SECOND_TUNNEL), "other", plain);
    let sealed = V4.sealed().port(SECOND_LISTEN_PORT);
    gateway.expect(taken(Kind::Sealed, SECOND_TUNNEL), "other", sealed);
}

#[test]
fn a_frame_that_the_program_has_not_taken_has_no_tag() {
    let tag = Tag {
        kind: Kind::Sealed,
        tunnel: 0x1234,
    };
    assert_eq!(Tag::read(&tag.to_bytes()), Some(tag));
    assert_eq!(Tag::read(&tag.to_bytes()[..5]), None);
    assert_eq!(Tag::read(&[2, 0, 0, Kind::Plain as u8, 0, 0]), None);
}

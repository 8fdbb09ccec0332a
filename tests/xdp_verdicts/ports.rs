//! What holds for both kinds of frame: Ethernet, ports, queues and tunnels.

use tightwire_io::xdp::{
    DeviceSettings, InterfaceSettings, Kind, MAX_PORTS, MAX_QUEUES, Plain, RpFilter, Tag,
};
use tightwire_tests::xdp::frames::{Frame, V4, V6};
use tightwire_tests::xdp::gateway::*;

/// A frame for each branch of the program, with its verdict on a working port.
fn fast_frames() -> [(Verdict, Frame); 4] {
    [
        (PLAIN, V4.plain().frame()),
        (PLAIN, V6.plain().frame()),
        (SEALED, V4.sealed().frame()),
        (SEALED, V6.sealed().frame()),
    ]
}

#[test]
fn only_ip_frames_for_the_ports_mac_are_taken() {
    let gateway = Gateway::new();
    for (verdict, frame) in fast_frames() {
        let frame = || frame.clone();
        gateway.expect(verdict, "as it is", frame());
        gateway.expect(PASSED, "broadcast", frame().write(0, &[0xff; 6]));
        gateway.expect(PASSED, "multicast", frame().write(0, &[PORT_MAC[0] | 1]));
        for byte in 0..6 {
            gateway.expect(PASSED, "other host", frame().write(byte, &[0x06]));
        }
        gateway.expect(PASSED, "an unknown VLAN", frame().vlan_tagged());
        gateway.expect(PASSED, "ARP", frame().set(12, 0x0806));
    }
}

#[test]
fn a_vlan_has_its_own_device_and_settings() {
    let mut gateway = Gateway::new();
    let (vlan, dmz) = ((gateway.lan, Some(5)), ifindex("dmz"));
    gateway.program.set_interface(vlan, PORT).unwrap();
    for (verdict, frame) in fast_frames() {
        let tagged = || frame.clone().vlan_tagged();
        gateway.expect(verdict, "its id", tagged());
        gateway.expect(verdict, "with a priority", tagged().set(14, 0xa005));
        gateway.expect(PASSED, "another id", tagged().set(14, 0x0105));
        gateway.expect(PASSED, "no id", tagged().set(14, 0xa000));
        gateway.expect(PASSED, "802.1ad", tagged().set(12, 0x88a8));
        gateway.expect(PASSED, "two tags", tagged().vlan_tagged());
        let len = tagged().0.len();
        gateway.expect(PASSED, "cut short", tagged().resize(len - 1));
    }

    // The reverse path to the sender is `lan`.
    for (device, verdict) in [(dmz, PASSED), (gateway.lan, PLAIN)] {
        let rp_filter = RpFilter::Strict;
        let settings = InterfaceSettings {
            device,
            rp_filter,
            ..PORT
        };
        gateway.program.set_interface(vlan, settings).unwrap();
        gateway.expect(verdict, "reverse path", V4.plain().frame().vlan_tagged());
    }
}

#[test]
fn past_a_firewall_only_packets_between_bypass_prefixes_are_taken() {
    for (plain, is_filtered) in [(Plain::Bypassing, false), (Plain::All, true)] {
        let mut gateway = Gateway::new();
        gateway.set_port(InterfaceSettings { plain, ..PORT });
        let device = DeviceSettings {
            is_filtered,
            ..DEVICE
        };
        (gateway
            .program
            .set_tunnel(ifindex("tun0"), LISTEN_PORT, device))
        .unwrap();
        let steps = [
            (["10.1.0.0/16", "fd01::/16"], PASSED),
            (["172.16.0.0/12", "fd09::/16"], PASSED),
            (["10.0.0.0/24", "fd00::/64"], PLAIN),
        ];
        for (prefixes, verdict) in steps {
            for (prefix, family) in prefixes.into_iter().zip([V4, V6]) {
                (gateway.program.add_bypass_prefix(prefix.parse().unwrap())).unwrap();
                gateway.expect(verdict, prefix, family.plain());
                gateway.expect(SEALED, prefix, family.sealed());
            }
        }
    }
}

#[test]
fn each_kind_of_frame_can_be_left_to_linux() {
    let mut gateway = Gateway::new();
    for (plain, takes_sealed, taken) in [(Plain::None, true, SEALED), (Plain::All, false, PLAIN)] {
        gateway.set_port(InterfaceSettings {
            plain,
            takes_sealed,
            ..PORT
        });
        for (verdict, frame) in fast_frames() {
            gateway.expect(verdict.filter(|_| verdict == taken), "one kind", frame);
        }
    }
}

#[test]
fn ipv6_is_not_forwarded_for_the_devices_own_setting_alone() {
    let mut gateway = Gateway::new();
    gateway.set_port(InterfaceSettings {
        forwards_ipv6: false,
        ..PORT
    });
    gateway.expect(PASSED, "IPv6", V6.plain());
    gateway.expect(SEALED, "for the host", V6.sealed());
    gateway.expect(PLAIN, "IPv4", V4.plain());
}

#[test]
fn frames_above_the_ports_limit_go_to_linux() {
    let mut gateway = Gateway::new();
    let max_frame = 300;
    gateway.set_port(InterfaceSettings { max_frame, ..PORT });
    for (verdict, frame) in fast_frames() {
        gateway.expect(verdict, "at the limit", frame.clone().resize(300));
        gateway.expect(PASSED, "above it", frame.resize(301));
    }
}

/// A test run puts what exceeds a page into further buffers, as a driver does.
#[test]
fn a_multi_buffer_frame_has_the_length_of_all_its_buffers() {
    let mut gateway = Gateway::new();
    ip("link set tun0 mtu 8920");
    let max_frame = 9014;
    gateway.set_port(InterfaceSettings { max_frame, ..PORT });
    for family in [V4, V6] {
        let plain = |len| family.plain().total_len(len).frame();
        let sealed = |len| family.sealed().total_len(len).frame();
        gateway.expect(PLAIN, "the tunnel's MTU", plain(8920));
        gateway.expect(PASSED, "above it", plain(8921));
        gateway.expect(PASSED, "cut short", plain(8920).resize(14 + 8919));
        gateway.expect(SEALED, "the port's MTU", sealed(9000));
        gateway.expect(PASSED, "above it", sealed(9001));
        gateway.expect(PASSED, "cut short", sealed(9000).resize(14 + 8999));
    }
}

#[test]
fn each_port_has_its_own_mac_and_sockets() {
    let mut gateway = Gateway::new();
    let dmz = ifindex("dmz");
    let (nic_index, mac) = (MAX_PORTS as u8 - 1, [2, 0, 0, 0, 0, 7]);
    let for_lan = V4.plain().frame();
    let for_dmz = for_lan.clone().write(0, &mac);
    assert_eq!(gateway.receive(dmz, 0, &for_lan), PASSED, "not a port");

    let settings = InterfaceSettings {
        nic_index,
        mac,
        ..PORT
    };
    gateway
        .program
        .set_interface((dmz, None), settings)
        .unwrap();
    assert_eq!(gateway.receive(dmz, 0, &for_dmz), PASSED, "no socket");
    gateway.open_socket(nic_index, 0);
    assert_eq!(gateway.receive(dmz, 0, &for_dmz), PLAIN);
    assert_eq!(gateway.receive(dmz, 0, &for_lan), PASSED);
    gateway.expect(PLAIN, "the first port", for_lan);
}

#[test]
fn a_queue_without_a_socket_is_left_to_linux() {
    let mut gateway = Gateway::new();
    ip("link add wide numrxqueues 257 type veth peer wide-peer");
    let wide = ifindex("wide");
    let nic_index = 10;
    gateway
        .program
        .set_interface((wide, None), InterfaceSettings { nic_index, ..PORT })
        .unwrap();
    gateway.open_socket(nic_index, 1);
    gateway.open_socket(nic_index, MAX_QUEUES - 1);
    // The queue after a port's last must not reach the next port's first socket.
    gateway.open_socket(nic_index + 1, 0);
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
            gateway
                .program
                .remove_interface((gateway.lan, None))
                .unwrap();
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
        tunnel: SECOND_TUNNEL,
        device: 0x5678_9abc,
    };
    assert_eq!(Tag::read(&tag.to_bytes()), Some(tag));
    assert_eq!(Tag::read(&tag.to_bytes()[..Tag::LEN - 1]), None);
    assert_eq!(Tag::read(&[2, 0, Kind::Plain as u8, 0, 0, 0, 0, 0]), None);
}

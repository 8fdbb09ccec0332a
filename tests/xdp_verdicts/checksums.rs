//! Partial checksums, as a sender behind a virtual NIC leaves them.

use tightwire_io::xdp::InterfaceSettings;
use tightwire_tests::xdp::frames::{Family, Frame, ICMP, IP, SCTP, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

const IPIP: u8 = 4;
const IPV6: u8 = 41;
const GRE: u8 = 47;
const ESP: u8 = 50;
const MPLS: u8 = 137;

fn behind_virtual_nic() -> Gateway {
    let mut gateway = Gateway::new();
    let is_virtual = true;
    gateway.set_port(InterfaceSettings { is_virtual, ..PORT });
    gateway
}

fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    ((bytes.chunks(2).map(word).sum::<u32>() - 1) % 0xffff + 1) as u16
}

/// A datagram whose checksum is absent, partial and complete.
fn datagrams(family: &Family, payload: &[u8]) -> [Frame; 3] {
    let udp = family.transport();
    let frame = family.plain().data_len(payload.len()).frame();
    let absent = frame.write(udp + 8, payload).set(udp + 6, 0);
    let addresses = &absent.0[IP + if family.header_len == 20 { 12 } else { 8 }..udp];
    let pseudo_header = sum(&[addresses, &[0, 17], &absent.0[udp + 4..udp + 6]].concat());
    let partial = absent.clone().set(udp + 6, pseudo_header);
    let complete = partial.clone().set(udp + 6, !sum(&partial.0[udp..]));
    [absent, partial, complete]
}

#[test]
fn ordinary_datagrams_of_every_length_are_taken_from_a_virtual_nic() {
    let gateway = behind_virtual_nic();
    let payload = Vec::from_iter((0..1372).map(|at| (at % 251) as u8));
    for family in [V4, V6] {
        for len in 0..=payload.len() {
            for frame in datagrams(&family, &payload[..len]) {
                gateway.expect(PLAIN, &format!("{len} bytes"), frame);
            }
        }
        let [.., complete] = datagrams(&family, &payload[..700]);
        let padded = complete.resize(1100).set(1098, 0x1234).set(800, 0x1234);
        gateway.expect(PLAIN, "with bytes behind the packet", padded);
    }
}

#[test]
fn udp_tunnels_from_a_virtual_nic_go_to_linux_unless_their_checksum_is_right() {
    let gateway = behind_virtual_nic();
    // FOU, GUE, VXLAN, VXLAN with a VLAN, and Geneve with all its options and two VLANs.
    for headers in [0, 4, 22, 26, 282] {
        for (outer, inner) in [(V4, V4), (V4, V6), (V6, V4), (V6, V6)] {
            for len in [0, 1, 333, 1000] {
                let packet = inner.plain().data_len(len).frame();
                let payload = [&vec![0; headers], &packet.0[IP..]].concat();
                let [absent, partial, complete] = datagrams(&outer, &payload);
                let case = format!("{len} bytes behind {headers}");
                gateway.expect(PASSED, &case, absent);
                gateway.expect(PASSED, &case, partial);
                gateway.expect(PLAIN, &case, complete.clone());
                let inner_checksum = outer.transport() + 8 + headers + inner.header_len + 6;
                gateway.expect(PASSED, &case, complete.set(inner_checksum, 0x1234));
            }
        }
    }
}

#[test]
fn sctp_and_ip_tunnels_from_a_virtual_nic_go_to_linux() {
    let gateway = behind_virtual_nic();
    for family in [V4, V6] {
        for protocol in [SCTP, IPIP, IPV6, GRE, MPLS] {
            let packet = || family.plain().protocol(protocol);
            gateway.expect(PASSED, &format!("protocol {protocol}"), packet());
            gateway.expect(PLAIN, "a fragment", packet().fragment(0, true));
        }
        for protocol in [TCP, ICMP, ESP] {
            let packet = family.plain().protocol(protocol);
            gateway.expect(PLAIN, &format!("protocol {protocol}"), packet);
        }
        gateway.expect(SEALED, "a data message", family.sealed());
    }
}

#[test]
fn checksums_from_a_physical_nic_are_not_inspected() {
    let gateway = Gateway::new();
    for family in [V4, V6] {
        for protocol in [SCTP, IPIP, IPV6, GRE, MPLS] {
            let packet = family.plain().protocol(protocol);
            gateway.expect(PLAIN, &format!("protocol {protocol}"), packet);
        }
        for frame in datagrams(&family, &V4.plain().frame().0) {
            gateway.expect(PLAIN, "a UDP tunnel", frame);
        }
    }
}

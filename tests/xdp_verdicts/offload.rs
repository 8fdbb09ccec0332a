//! Behind a firewall, the program takes only the frames of flows that have a permit.

use tightwire_io::xdp::{InterfaceSettings, Kind, Permits, Plain};
use tightwire_offload::XdpPermit;
use tightwire_packet::{IpPacket, Tuple};
use tightwire_tests::xdp::frames::*;
use tightwire_tests::xdp::gateway::*;

pub const OFFLOADED: Verdict = taken(Kind::Offloaded, TUNNEL);
pub const BEHIND_FIREWALL: InterfaceSettings = InterfaceSettings {
    plain: Plain::None,
    takes_sealed: false,
    offloads: true,
    ..PORT
};

pub fn behind_firewall() -> (Gateway, Permits) {
    let mut gateway = Gateway::new();
    gateway.set_port(BEHIND_FIREWALL);
    let device = tightwire_io::xdp::DeviceSettings {
        mtu: TUNNEL_MTU as u16,
        ..DEVICE
    };
    (gateway
        .program
        .set_tunnel(ifindex("tun0"), LISTEN_PORT, device))
    .unwrap();
    let mut permits = gateway.program.offload.take().unwrap().unwrap().permits;
    permits.set_epoch(7).unwrap();
    (gateway, permits)
}

pub fn permit(is_outer: bool) -> XdpPermit {
    XdpPermit {
        epoch: 7,
        tunnel: ifindex("tun0"),
        is_outer,
        dscp: 0,
    }
}

pub fn tuple(frame: &Frame) -> Tuple {
    let ip = IpPacket::parse(&frame.0[IP..]).unwrap();
    ip.flow().unwrap().key.into()
}

#[test]
fn a_permit_is_for_one_tuple_on_one_device_in_one_epoch() {
    let (mut gateway, mut permits) = behind_firewall();
    for family in [V4, V6] {
        // As an answer to a masqueraded flow, it is addressed to the gateway.
        let packet = family.plain().to(family.local);
        let (lan, flow) = (gateway.lan, tuple(&packet.frame()));
        gateway.expect(PASSED, "no permit", packet.clone());
        permits.insert(flow, ifindex("dmz"), permit(false)).unwrap();
        gateway.expect(PASSED, "another device", packet.clone());
        permits.insert(flow, lan, permit(false)).unwrap();
        gateway.expect(OFFLOADED, "permitted", packet.clone());
        gateway.expect(OFFLOADED, "ECN", packet.clone().tos(3));
        gateway.expect(OFFLOADED, "full", packet.clone().total_len(TUNNEL_MTU));

        let udp_len = family.transport() + 4;
        for (case, frame) in [
            ("port", packet.clone().port(8).frame()),
            ("source", packet.clone().from(family.peer).frame()),
            ("destination", family.plain().frame()),
            ("protocol", segment(&family, 0x5010)),
            ("DSCP", packet.clone().tos(4).frame()),
            ("TTL", packet.clone().ttl(1).frame()),
            ("too big", packet.clone().total_len(TUNNEL_MTU + 1).frame()),
            ("fragment", packet.clone().fragment(0, true)),
            ("short UDP", packet.frame().set(udp_len, 7)),
            ("long UDP", packet.frame().set(udp_len, 41)),
        ] {
            gateway.expect(PASSED, case, frame);
        }

        permits.set_epoch(8).unwrap();
        gateway.expect(PASSED, "new epoch", packet.clone());
        permits.set_epoch(7).unwrap();
        gateway.set_port(InterfaceSettings {
            offloads: false,
            ..BEHIND_FIREWALL
        });
        gateway.expect(PASSED, "a port without offload", packet.clone());
        gateway.set_port(BEHIND_FIREWALL);
        permits.remove(flow, lan).unwrap();
        gateway.expect(PASSED, "removed", packet);
    }
}

/// A segment for the gateway's address, with this data offset and these flags.
pub fn segment(family: &Family, word: u16) -> Frame {
    let packet = family.plain().to(family.local).protocol(TCP);
    packet.frame().set(family.transport() + 12, word)
}

/// A FIN or RST that reached conntrack could close the flow's liberal entry.
#[test]
fn every_segment_that_could_close_a_connection_is_taken() {
    const FIN: u16 = 1;
    const SYN: u16 = 2;
    const RST: u16 = 4;
    const ACK: u16 = 16;
    const URG: u16 = 32;
    let (gateway, mut permits) = behind_firewall();
    for family in [V4, V6] {
        let flow = tuple(&segment(&family, 0x5010));
        permits.insert(flow, gateway.lan, permit(false)).unwrap();
        for flags in 0..=255 {
            let is_taken =
                [ACK, ACK | FIN, ACK | RST, RST].contains(&(flags & (FIN | SYN | RST | ACK | URG)));
            let verdict = OFFLOADED.filter(|_| is_taken);
            gateway.expect(
                verdict,
                &format!("{flags:#x}"),
                segment(&family, 0x5000 | flags),
            );
        }
        gateway.expect(OFFLOADED, "all options", segment(&family, 0xa010));
        gateway.expect(PASSED, "beyond its end", segment(&family, 0xb010));
        gateway.expect(PASSED, "a short header", segment(&family, 0x4010));
    }
}

#[test]
fn an_outer_flow_has_only_its_data_messages_taken_on_whichever_port() {
    let (gateway, mut permits) = behind_firewall();
    for family in [V4, V6] {
        let message = family.sealed().port(53);
        gateway.expect(PASSED, "no permit", family.sealed());
        (permits.insert(tuple(&message.frame()), gateway.lan, permit(true))).unwrap();
        gateway.expect(SEALED, "redirected", message.clone().tos(0x88).ttl(1));
        gateway.expect(PASSED, "handshake", message.starting_with([1, 0, 0, 0]));
    }
}

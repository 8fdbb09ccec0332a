//! Fuzz target: the XDP program, against the parser that the lanes use.
//!
//! libFuzzer cannot see into the kernel, so this has only the seeded form.

use tightwire_fuzz::{fuzz, take};
use tightwire_io::xdp::Kind;
use tightwire_packet::{Datagram, IpPacket};
use tightwire_tests::xdp::frames::{Frame, IP, TCP, V4, V6};
use tightwire_tests::xdp::gateway::*;

/// The input's first byte says whether to mend an IPv4 header's checksum.
#[test]
fn the_program_takes_only_what_the_lanes_can_read() {
    let gateway = Gateway::new();
    let mut samples = Vec::new();
    for family in [V4, V6] {
        let plain = || family.plain().data_len(4);
        let (tcp, sealed) = (plain().protocol(TCP), family.sealed().data_len(4));
        for frame in [tcp.frame(), plain().fragment(0, true), sealed.frame()] {
            samples.push([&[1], &frame.0[..]].concat());
        }
    }
    fuzz(50_000, &samples, |mut input| {
        let [fixes] = take(&mut input);
        // Linux refuses to run the program on less than an Ethernet header.
        let mut frame = Frame(input.to_vec()).resize(input.len().max(IP));
        if fixes != 0 && input.len() >= IP + 20 && input[IP] != 0 {
            frame = frame.fix_checksum();
        }
        let Some(tag) = gateway.receive(gateway.lan, 0, &frame) else {
            return false;
        };
        assert_eq!(frame.0[..6], PORT_MAC);
        let packet = &frame.0[tightwire_packet::ethernet::header_len(&frame.0)..];
        if tag.kind == Kind::Plain {
            assert!(IpPacket::parse(packet).unwrap().is_plainly_forwardable());
            return true;
        }
        let datagram = Datagram::parse(packet).unwrap();
        let address = datagram.destination.ip().to_string();
        assert!([V4.local, V6.local].contains(&address.as_str()));
        assert!([LISTEN_PORT, SECOND_LISTEN_PORT].contains(&datagram.destination.port()));
        assert!(packet[datagram.payload].starts_with(&[4, 0, 0, 0]));
        true
    });
}

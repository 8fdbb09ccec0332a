//! Fuzz targets: the header views, GSO and GRO.

use tightwire_fuzz::{fuzz, take};

use crate::checksum::Sum;
use crate::ip::protocol::{TCP, UDP};
use crate::offload::VirtioNetHdr;
use crate::offload::tests::{merge, merge_prefix, packet, split, stream, tcp, udp};
use crate::{Datagram, Ecn, IpPacket, ethernet, icmp};

const FAMILIES: [bool; 2] = [true, false];

#[test]
fn packets() {
    let syn = b"\0\x07\0\x09SEQU\0\0\0\0\x70\x02\xff\xff\0\0\0\0\x01\x02\x04\xff\xff\x04\x02\0";
    let mut samples = Vec::new();
    for ipv4 in FAMILIES {
        samples.extend([udp(ipv4, 0, b"abc"), packet(ipv4, TCP, 0, syn)]);
        samples.push(packet(ipv4, 1, 0, b"\x08\0\0\0\0\0\0\0ping"));
    }
    // Options, a first fragment and an echo request.
    let extended = b"\x2c\0\x01\x04\0\0\0\0\x3a\0\0\x01\0\0\0\x07\x80\0\0\0\0\0\0\0";
    samples.push(packet(false, 60, 0, extended));
    fuzz(50_000, &samples, |input| {
        assert!(ethernet::header_len(input) <= ethernet::MAX_LEN);
        if let Some(datagram) = Datagram::parse(input) {
            assert!(datagram.payload.start >= 28 && input.get(datagram.payload).is_some());
        }
        IpPacket::parse(input).is_some_and(|ip| {
            check_answer(&ip);
            check_forwarding(&ip, input);
            true
        })
    });
}

fn check_answer(ip: &IpPacket<&[u8]>) {
    if let Some(error) = icmp::unreachable(ip, &mut [0; icmp::MAX_LEN]) {
        let error = IpPacket::parse(error).unwrap();
        assert_eq!(error.destination(), ip.source());
        assert_eq!(icmp::unreachable(&error, &mut [0; icmp::MAX_LEN]), None);
    }
}

/// Forwarding must not change the flow, the padding, or the validity of any checksum.
fn check_forwarding(before: &IpPacket<&[u8]>, padded: &[u8]) {
    let mut bytes = padded.to_vec();
    let mut after = IpPacket::parse(&mut bytes[..]).unwrap();
    after.clamp_mss(576);
    after.merge_ecn(Ecn::Ce);
    assert_eq!(
        after.is_plainly_forwardable(),
        before.is_plainly_forwardable()
    );
    after.decrement_ttl();
    assert_eq!(after.ttl(), before.ttl().saturating_sub(1));
    let sum = |bytes: &[u8]| u16::from_be_bytes(Sum::of(bytes).folded()) % 0xffff;
    let start = if before.is_ipv4() { 0 } else { 8 };
    assert_eq!(sum(&after.bytes()[start..]), sum(&before.bytes()[start..]));
    after.complete_offloaded_checksum();
    assert_eq!(after.ports(), before.ports());
    assert_eq!(after.flow_hash(true, 0), before.flow_hash(true, 0));
    let len = before.bytes().len();
    assert_eq!(bytes[len..], padded[len..]);
}

/// The input is what a TUN device gives: a virtio-net header, and a packet.
#[test]
fn gso_packets() {
    let mut samples = Vec::new();
    for ipv4 in FAMILIES {
        let datagrams = vec![udp(ipv4, 0, b"abc"), udp(ipv4, 1, b"de")];
        for packets in [stream(ipv4, &[7; 25], 10), datagrams] {
            let (offload, whole) = merge_prefix(&packets).0;
            samples.push([&offload.to_bytes()[..], &whole].concat());
        }
    }
    fuzz(50_000, &samples, |mut whole| {
        let segments = split(VirtioNetHdr::from_bytes(take(&mut whole)), whole);
        let total: usize = segments.iter().map(Vec::len).sum();
        if segments.len() < 2 {
            assert_eq!(total, whole.len());
            return false;
        }
        // Each segment after the first adds a copy of the headers, and nothing else.
        let headers_len = (total - whole.len()) / (segments.len() - 1);
        let payloads = segments.iter().flat_map(|segment| &segment[headers_len..]);
        assert!(payloads.eq(&whole[headers_len..]));
        let original = IpPacket::parse(whole).unwrap();
        for segment in &segments {
            let ip = IpPacket::parse(segment).unwrap();
            assert_eq!(ip.bytes().len(), segment.len());
            assert_eq!(ip.flow_hash(true, 0), original.flow_hash(true, 0));
        }
        true
    });
}

/// The input is packets, each preceded by its length and a flag that says to fix its checksums.
#[test]
fn gro_packets() {
    let mut samples = Vec::new();
    for ipv4 in FAMILIES {
        let datagrams = Vec::from_iter((0..3).map(|number| udp(ipv4, number, b"abc")));
        let mut segments = stream(ipv4, &[7; 25], 10);
        segments.push(tcp(ipv4, 3, 25, 0x11, b"end"));
        for packets in [segments, datagrams] {
            let framed = |it: &Vec<u8>| [&[it.len() as u8, 1], &it[..]].concat();
            samples.push(Vec::from_iter(packets.iter().flat_map(framed)));
        }
    }
    fuzz(30_000, &samples, |mut input| {
        let mut packets = Vec::new();
        while let [len @ 1..=u8::MAX, fixes_checksums] = take(&mut input)
            && let Some(packet) = input.split_off(..usize::from(len))
        {
            let fixed = (fixes_checksums != 0).then(|| with_right_checksums(packet));
            packets.push(fixed.flatten().unwrap_or_else(|| packet.to_vec()));
        }
        let merged = merge(&packets);
        let again = merged.iter().flat_map(|(how, whole)| split(*how, whole));
        assert_eq!(Vec::from_iter(again), packets);
        let ((offload, whole), taken) = merge_prefix(&packets);
        assert_eq!(split(offload, &whole), packets[..taken]);
        taken > 1
    });
}

fn with_right_checksums(packet: &[u8]) -> Option<Vec<u8>> {
    let ip = IpPacket::parse(packet)?;
    let (protocol, segment) = ip.segment()?;
    let start = ip.bytes().len() - segment.len();
    let field = start + if protocol == UDP { 6 } else { 16 };
    let mut bytes = ip.bytes().to_vec();
    bytes.get_mut(field..field + 2)?.fill(0);
    let len = segment.len() as u16;
    let pseudo = Sum::pseudo_header(ip.source(), ip.destination(), protocol, len);
    let sum = pseudo + Sum::of(&bytes[start..]);
    let checksum = match protocol {
        UDP => sum.nonzero_checksum(),
        _ => sum.checksum(),
    };
    bytes[field..field + 2].copy_from_slice(&checksum);
    if ip.is_ipv4() {
        bytes[10..12].fill(0);
        let checksum = Sum::of(&bytes[..start]).checksum();
        bytes[10..12].copy_from_slice(&checksum);
    }
    Some(bytes)
}

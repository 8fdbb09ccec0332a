//! Round trips through GRO and GSO.

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::IpPacket;

const TCP_HEADER: &[u8] =
    b"\x03\xe8\x07\xd0SEQU\x01\x02\x03\x04\x60F\xff\xff\0\0\0\0\x01\x01\x04\x02";

/// Builds an IP packet by hand. Its IPv4 ID is about to wrap.
pub fn packet(ipv4: bool, protocol: u8, number: u16, segment: &[u8]) -> Vec<u8> {
    let len = segment.len() as u16;
    let mut bytes = if ipv4 {
        let [len, id] = [len + 20, 0xfffe_u16.wrapping_add(number)].map(u16::to_be_bytes);
        let mut header = [
            &[0x45, 2],
            &len[..],
            &id,
            &[0x40, 0, 64, protocol, 0, 0],
            &[10; 8],
        ]
        .concat();
        let checksum = Sum::of(&header).checksum();
        header[10..12].copy_from_slice(&checksum);
        header
    } else {
        [
            &[0x60, 0x21, 2, 3],
            &len.to_be_bytes()[..],
            &[protocol, 64],
            &[0xfd; 32],
        ]
        .concat()
    };
    let field = bytes.len() + if protocol == 6 { 16 } else { 6 };
    bytes.extend(segment);
    let ip = IpPacket::parse(&bytes).unwrap();
    let sum = Sum::pseudo_header(ip.source(), ip.destination(), protocol, len) + Sum::of(segment);
    bytes[field..field + 2].copy_from_slice(&sum.nonzero_checksum());
    bytes
}

pub fn tcp(ipv4: bool, number: u16, before: usize, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut segment = [TCP_HEADER, payload].concat();
    segment[4..8].copy_from_slice(&0xffff_ff00_u32.wrapping_add(before as u32).to_be_bytes());
    segment[TCP_FLAGS] = flags;
    packet(ipv4, 6, number, &segment)
}

pub fn udp(ipv4: bool, number: u16, payload: &[u8]) -> Vec<u8> {
    let header = [0, 7, 0, 9, 0, 8 + payload.len() as u8, 0, 0];
    packet(ipv4, 17, number, &[&header, payload].concat())
}

/// Splits `data` into TCP segments, of which the last has PSH.
pub fn stream(ipv4: bool, data: &[u8], gso_size: usize) -> Vec<Vec<u8>> {
    let segment = |(payload, number): (&[u8], u16)| {
        let before = usize::from(number) * gso_size;
        let is_last = before + payload.len() == data.len();
        let flags = if is_last { ACK | PSH } else { ACK };
        tcp(ipv4, number, before, flags, payload)
    };
    data.chunks(gso_size).zip(0..).map(segment).collect()
}

pub fn split(offload: VirtioNetHdr, whole: &[u8]) -> Vec<Vec<u8>> {
    let mut whole = whole.to_vec();
    let mut segmenter = Segmenter::new(VirtioNetHdr::from_bytes(offload.to_bytes()), &mut whole);
    let next = || {
        let mut segment = vec![0; segmenter.next_len()?];
        segmenter.write_next(&whole, &mut segment);
        Some(segment)
    };
    std::iter::from_fn(next).collect()
}

/// What would be written to a TUN device.
pub fn merge(packets: &[Vec<u8>]) -> Vec<(VirtioNetHdr, Vec<u8>)> {
    let (mut coalescer, mut written) = (Coalescer::<&[u8], { 1 << 10 }>::default(), Vec::new());
    for packet in packets.iter().map(Some).chain([None]) {
        if packet.is_some_and(|it| coalescer.push(it).is_ok()) {
            continue;
        }
        if !coalescer.is_empty() {
            let (offload, parts) = coalescer.finish();
            written.push((offload, Vec::from_iter(parts).concat()));
            coalescer.drain().for_each(drop);
        }
        written.extend(
            packet
                .filter(|it| coalescer.push(it).is_err())
                .map(|it| (VirtioNetHdr::default(), it.clone())),
        );
    }
    written
}

/// Merges as many of the first packets as fit one GSO packet. Returns that packet, and their count.
pub fn merge_prefix(packets: &[Vec<u8>]) -> ((VirtioNetHdr, Vec<u8>), usize) {
    let mut run = GroFlow::default();
    let taken = packets.iter().take_while(|it| run.push(it)).count();
    let (offload, headers) = run.finish();
    let payloads = packets[..taken].iter().flat_map(|it| &it[headers.len()..]);
    let whole = headers.iter().chain(payloads).copied().collect();
    ((offload, whole), taken)
}

fn round_trip(packets: &[Vec<u8>]) -> usize {
    let written = merge(packets);
    let again: Vec<_> = written
        .iter()
        .flat_map(|(offload, whole)| split(*offload, whole))
        .collect();
    assert!(again == packets, "{packets:02x?}\nbecame\n{again:02x?}");
    written.len()
}

#[test]
fn gro_fills_its_packets_and_gso_restores_the_stream() {
    let mut data = vec![0; 70_000];
    StdRng::seed_from_u64(1).fill_bytes(&mut data);
    for ipv4 in [true, false] {
        for (len, gso_size, merged) in [
            (1, 9, 1),
            (2000, 1000, 1),
            (5001, 1367, 1),
            (70_000, 1380, 2),
        ] {
            assert_eq!(round_trip(&stream(ipv4, &data[..len], gso_size)), merged);
        }
    }
}

#[test]
fn gro_neither_loses_nor_repairs_a_flipped_bit() {
    for ipv4 in [true, false] {
        let good = stream(ipv4, &[7; 40], 10);
        let transport = if ipv4 { 20 } else { 40 };
        for (index, bit) in
            (0..4).flat_map(|index| (0..8 * good[0].len()).map(move |bit| (index, bit)))
        {
            let mut packets = good.clone();
            packets[index][bit / 8] ^= 1 << (bit % 8);
            assert!(round_trip(&packets) > 1, "index {index}, bit {bit}");
            // Tries the same flipped bit with a corrected TCP checksum.
            if bit / 8 >= transport {
                let mut segment = packets[index][transport..].to_vec();
                segment[TCP_CHECKSUM..][..2].fill(0);
                packets[index] = packet(ipv4, 6, index as u16, &segment);
                round_trip(&packets);
            }
        }
    }
}

#[test]
fn only_the_first_segment_has_cwr_and_only_the_last_fin() {
    for (ipv4, gso_type) in [
        (true, VIRTIO_NET_HDR_GSO_TCPV4),
        (false, VIRTIO_NET_HDR_GSO_TCPV6),
    ] {
        // This is the header from a NIC whose GRO has already verified the checksums.
        let offload = VirtioNetHdr {
            gso_type,
            gso_size: 2,
            ..VirtioNetHdr::default()
        };
        let expected = [
            tcp(ipv4, 0, 0, 0x90, b"ab"),
            tcp(ipv4, 1, 2, 0x10, b"cd"),
            tcp(ipv4, 2, 4, 0x19, b"e"),
        ];
        assert_eq!(split(offload, &tcp(ipv4, 0, 0, 0x99, b"abcde")), expected);
    }
}

#[test]
fn udp_is_segmented_and_a_single_datagram_gets_its_checksum() {
    for (ipv4, start) in [(true, 20), (false, 40)] {
        let udp = |number, payload: &[u8]| udp(ipv4, number, payload);
        let mut whole = udp(0, b"abcde");
        let ip = IpPacket::parse(&whole).unwrap();
        let partial = Sum::pseudo_header(ip.source(), ip.destination(), 17, 13).folded();
        whole[start + 6..][..2].copy_from_slice(&partial);
        let lone = VirtioNetHdr {
            flags: VIRTIO_NET_HDR_F_NEEDS_CSUM,
            csum_start: start as u16,
            csum_offset: 6,
            ..VirtioNetHdr::default()
        };
        assert_eq!(split(lone, &whole), [udp(0, b"abcde")]);
        let gso = VirtioNetHdr {
            gso_type: VIRTIO_NET_HDR_GSO_UDP_L4,
            gso_size: 3,
            ..lone
        };
        assert_eq!(split(gso, &whole), [udp(0, b"abc"), udp(1, b"de")]);
    }
}

#[test]
fn datagrams_merge_only_if_segmentation_restores_them() {
    let taken = |packets: &[Vec<u8>]| {
        let ((offload, whole), taken) = merge_prefix(packets);
        assert_eq!(split(offload, &whole), packets[..taken]);
        taken
    };
    for ipv4 in [true, false] {
        let payloads: [&[u8]; 4] = [b"abc", b"def", b"gh", b"ij"];
        let good = Vec::from_iter((0..).zip(payloads).map(|(at, it)| udp(ipv4, at, it)));
        assert_eq!(taken(&good), 3);
        assert_eq!(round_trip(&good), 2);
        let many = Vec::from_iter((0..65).map(|at| udp(ipv4, at, b"abc")));
        assert_eq!(taken(&many), 64);
        for bit in 0..8 * good[1].len() {
            let mut packets = good.clone();
            packets[1][bit / 8] ^= 1 << (bit % 8);
            assert_eq!(taken(&packets), 1, "bit {bit}");
        }
        // The sender has left the checksum out, where it would have been all ones.
        let mut bare = udp(ipv4, 0, &[0, 0]);
        let field = bare.len() - 4;
        bare[field..].rotate_left(2);
        assert_eq!(taken(&[bare]), 0);
    }
}

#[test]
fn any_header_on_any_packet_loses_no_byte() {
    let mut random = StdRng::seed_from_u64(3);
    for _ in 0..20_000 {
        let mut whole = tcp(random.random(), 0, 0, ACK, &[0; 30]);
        let place = random.random_range(0..whole.len());
        whole[place] = random.random();
        let offload = VirtioNetHdr {
            flags: random.random_range(0..2),
            gso_type: random.random_range(0..6),
            hdr_len: random.random(),
            gso_size: random.random_range(0..40),
            csum_start: random.random_range(0..100),
            csum_offset: random.random_range(0..100),
        };
        assert!(split(offload, &whole).concat().len() >= whole.len());
    }
}

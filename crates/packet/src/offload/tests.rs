use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use super::*;
use crate::IpPacket;

const TCP_HEADER: &[u8] =
    b"\x03\xe8\x07\xd0SEQU\x01\x02\x03\x04\x60F\xff\xff\0\0\0\0\x01\x01\x04\x02";

/// Written field by field. Its IPv4 ID and its sequence number are about to wrap.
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

/// The last has PSH.
pub fn stream(ipv4: bool, data: &[u8], piece_len: usize) -> Vec<Vec<u8>> {
    let piece = |(payload, number): (&[u8], u16)| {
        let before = usize::from(number) * piece_len;
        let is_last = before + payload.len() == data.len();
        tcp(
            ipv4,
            number,
            before,
            if is_last { ACK | PSH } else { ACK },
            payload,
        )
    };
    data.chunks(piece_len).zip(0..).map(piece).collect()
}

pub fn cut(offload: Offload, whole: &[u8]) -> Vec<Vec<u8>> {
    let mut whole = whole.to_vec();
    let mut cutter = Segmenter::new(Offload::from_bytes(offload.to_bytes()), &mut whole);
    let next = || {
        let mut piece = vec![0; cutter.next_len()?];
        cutter.cut(&whole, &mut piece);
        Some(piece)
    };
    std::iter::from_fn(next).collect()
}

/// What would be written to a TUN device.
pub fn merge(packets: &[Vec<u8>]) -> Vec<(Offload, Vec<u8>)> {
    let (mut merger, mut written) = (Coalescer::default(), Vec::new());
    for packet in packets.iter().map(Some).chain([None]) {
        if packet.is_some_and(|it| merger.push(it)) {
            continue;
        }
        if merger.pieces() > 0 {
            let (offload, bytes) = merger.finish();
            written.push((offload, bytes.to_vec()));
        }
        written.extend(
            packet
                .filter(|it| !merger.push(it))
                .map(|it| (Offload::default(), it.clone())),
        );
    }
    written
}

fn round_trip(packets: &[Vec<u8>]) -> usize {
    let written = merge(packets);
    let again: Vec<_> = written
        .iter()
        .flat_map(|(offload, whole)| cut(*offload, whole))
        .collect();
    assert!(again == packets, "{packets:02x?}\nbecame\n{again:02x?}");
    written.len()
}

#[test]
fn a_stream_merges_into_as_few_as_fit_and_is_cut_back_exactly() {
    let mut data = vec![0; 70_000];
    StdRng::seed_from_u64(1).fill_bytes(&mut data);
    for ipv4 in [true, false] {
        for (len, piece_len, merged) in [
            (1, 9, 1),
            (2000, 1000, 1),
            (5001, 1367, 1),
            (70_000, 1380, 2),
        ] {
            assert_eq!(round_trip(&stream(ipv4, &data[..len], piece_len)), merged);
        }
    }
}

#[test]
fn no_change_to_a_packet_is_lost_in_merging_and_no_damage_is_mended() {
    for ipv4 in [true, false] {
        let good = stream(ipv4, &[7; 40], 10);
        let transport = if ipv4 { 20 } else { 40 };
        for (piece, bit) in
            (0..4).flat_map(|piece| (0..8 * good[0].len()).map(move |bit| (piece, bit)))
        {
            let mut packets = good.clone();
            packets[piece][bit / 8] ^= 1 << (bit % 8);
            assert!(round_trip(&packets) > 1, "piece {piece}, bit {bit}");
            // The same with the TCP checksum put right.
            if bit / 8 >= transport {
                let mut segment = packets[piece][transport..].to_vec();
                segment[TCP_CHECKSUM..][..2].fill(0);
                packets[piece] = packet(ipv4, 6, piece as u16, &segment);
                round_trip(&packets);
            }
        }
    }
}

#[test]
fn only_the_first_piece_has_cwr_and_only_the_last_fin() {
    for (ipv4, kind) in [(true, TCP_V4), (false, TCP_V6)] {
        // As from a NIC that has merged it, and has vouched for the checksums.
        let offload = Offload {
            kind,
            piece_len: 2,
            ..Offload::default()
        };
        let expected = [
            tcp(ipv4, 0, 0, 0x90, b"ab"),
            tcp(ipv4, 1, 2, 0x10, b"cd"),
            tcp(ipv4, 2, 4, 0x19, b"e"),
        ];
        assert_eq!(cut(offload, &tcp(ipv4, 0, 0, 0x99, b"abcde")), expected);
    }
}

#[test]
fn udp_is_cut_into_datagrams_and_a_lone_one_gets_its_checksum() {
    for (ipv4, start) in [(true, 20), (false, 40)] {
        let udp = |number, payload: &[u8]| udp(ipv4, number, payload);
        let mut whole = udp(0, b"abcde");
        let ip = IpPacket::parse(&whole).unwrap();
        let partial = Sum::pseudo_header(ip.source(), ip.destination(), 17, 13).folded();
        whole[start + 6..][..2].copy_from_slice(&partial);
        let lone = Offload {
            flags: NEEDS_CHECKSUM,
            checksum_start: start as u16,
            checksum_offset: 6,
            ..Offload::default()
        };
        assert_eq!(cut(lone, &whole), [udp(0, b"abcde")]);
        assert_eq!(
            cut(
                Offload {
                    kind: UDP,
                    piece_len: 3,
                    ..lone
                },
                &whole
            ),
            [udp(0, b"abc"), udp(1, b"de")]
        );
    }
}

#[test]
fn datagrams_make_a_run_only_if_cutting_gives_them_back() {
    let taken = |packets: &[Vec<u8>]| {
        let mut run = Run::of_tcp_or_udp();
        let taken = &packets[..packets.iter().take_while(|it| run.push(it)).count()];
        let (offload, headers) = run.finish();
        let payloads = taken.iter().flat_map(|it| &it[headers.len()..]);
        let whole = Vec::from_iter(headers.iter().chain(payloads).copied());
        assert_eq!(cut(offload, &whole), taken);
        taken.len()
    };
    for ipv4 in [true, false] {
        let payloads: [&[u8]; 4] = [b"abc", b"def", b"gh", b"ij"];
        let good = Vec::from_iter((0..).zip(payloads).map(|(at, it)| udp(ipv4, at, it)));
        assert_eq!(taken(&good), 3);
        assert_eq!(merge(&good).len(), 4);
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
        let offload = Offload {
            flags: random.random_range(0..2),
            kind: random.random_range(0..6),
            headers_len: random.random(),
            piece_len: random.random_range(0..40),
            checksum_start: random.random_range(0..100),
            checksum_offset: random.random_range(0..100),
        };
        assert!(cut(offload, &whole).concat().len() >= whole.len());
    }
}

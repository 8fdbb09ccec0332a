//! From port to port.

use tightwire_dataplane::geometry::{FILL_RING, MAX_FRAME_LEN, RX_RING};
use tightwire_dataplane::{Ingress, Threads, Update};
use tightwire_engine_rig::*;

#[test]
fn every_length_crosses_both_ways_in_every_mix_of_families() {
    for outer in Family::BOTH {
        let mut rig = Rig::connected(Setup {
            outer,
            ..Setup::default()
        });
        let mut sent = 0;
        for (side, inner) in [A, B]
            .into_iter()
            .flat_map(|s| Family::BOTH.map(|f| (s, f)))
        {
            let lengths = inner.header_len() + 8..=MTU;
            let all: Vec<_> = lengths
                .map(|len| packet(side, TUNNEL, inner, len, len))
                .collect();
            for burst in all.chunks(RX_RING) {
                rig.assert_carries(side, burst);
            }
            sent += all.len() as u64;
        }
        for side in [A, B] {
            let fast = rig.counters(side).fast;
            assert_eq!(fast.encrypted, sent / 2);
            // B has also opened the packet that began the handshake.
            assert_eq!(fast.decrypted, sent / 2 + u64::from(side == B));
            assert_eq!(rig.drops(side), []);
        }
    }
}

#[test]
fn order_holds_with_every_design_and_any_number_of_umems() {
    for split_umems in [false, true] {
        let setup = Setup {
            split_umems,
            ..Setup::default()
        };
        for setup in setup.all_designs() {
            let mut rig = Rig::connected(setup);
            let bursts = [A, B].map(|side| packets(side, RX_RING));
            let mut sent = 0;
            // Often enough for every frame to be used again.
            while sent < 3 * FILL_RING as u64 {
                for len in [1, 63, 65, RX_RING] {
                    // B then has both directions in its batches.
                    for packet in &bursts[B][..len] {
                        rig.sites[B].arrive_on_lan(TUNNEL, &packet.bytes());
                    }
                    rig.assert_carries(A, &bursts[A][..len]);
                    rig.assert_arrived(A, &bursts[B][..len], 2);
                    sent += len as u64;
                }
            }
            let fast = rig.counters(A).fast;
            assert_eq!([fast.encrypted, fast.decrypted], [sent; 2]);
        }
    }
}

#[test]
fn outer_headers_name_the_endpoints_and_counters_run_in_order() {
    for outer in Family::BOTH {
        let mut rig = Rig::connected(Setup {
            outer,
            threads: Threads::pipeline(1, 3),
            ..Setup::default()
        });
        let sockets = [A, B].map(|side| rig.sites[side].socket(TUNNEL));
        let datagrams = rig.seal(A, &packets(A, 500));
        assert_eq!(datagrams.len(), 500);
        for (datagram, counter) in datagrams.iter().zip(1u64..) {
            assert_eq!(([datagram.from, datagram.to], datagram.ttl), (sockets, 64));
            assert_eq!(datagram.counter(), counter);
        }
    }
}

#[test]
fn padding_is_zero_and_stops_at_the_mtu() {
    for split_umems in [false, true] {
        let mut rig = Rig::with_bare_peer(Setup {
            split_umems,
            ..Setup::default()
        });
        let mut check = |mtu, len, padded| {
            rig.sites[A].handle.send(Update::Mtu(TUNNEL, mtu));
            let sent = packet(A, TUNNEL, Family::V4, len, 1);
            // What follows a packet in its frame is no part of it.
            rig.sites[A].arrive_on_lan(TUNNEL, &[sent.bytes(), vec![0xff; 20]].concat());
            rig.settle();
            let mut expected = sent.after_hops(1).bytes();
            expected.resize(padded, 0);
            assert_eq!(std::mem::take(&mut rig.bare_peer().opened), [expected]);
        };
        for (len, padded) in [(28, 32), (48, 48), (49, 64), (1409, 1420), (1420, 1420)] {
            check(1420, len, padded);
        }
        check(1000, 993, 1000);
        check(1000, 1001, 1001);
    }
}

#[test]
fn any_padding_is_accepted_and_trimmed() {
    let mut rig = Rig::with_bare_peer(Setup::default());
    for family in Family::BOTH {
        for padding in [0, 1, 12, 300] {
            let sent = small(B, family);
            let datagram = rig.sealed_by_bare_peer(&[sent.bytes(), vec![0; padding]].concat());
            rig.deliver(A, &[datagram]);
            rig.assert_arrived(A, &[sent], 1);
        }
    }
}

#[test]
fn the_longest_frame_has_room_for_its_headers_and_tag() {
    let mut rig = Rig::with_bare_peer(Setup {
        outer: Family::V6,
        wan_mtu: Some(9000),
        ..Setup::default()
    });
    rig.sites[A].handle.send(Update::Mtu(TUNNEL, 8000));
    let longest = MAX_FRAME_LEN - wire::ETHERNET_LEN;
    let lengths = longest - 15..=longest;
    let sent: Vec<_> = lengths
        .map(|len| packet(A, TUNNEL, Family::V4, len, 0))
        .collect();
    rig.send(A, &sent);
    assert_eq!(rig.bare_peer().opened.len(), 16);
    assert_eq!(rig.counters(A).fast.encrypted, 16);
}

#[test]
fn ecn_goes_out_and_congestion_comes_in_but_dscp_stays_inside() {
    const DSCP: u8 = 0xb8;
    // Inner mark, outer mark as sent, outer mark as it arrives, inner mark afterwards.
    let cases = [
        [0, 0, 3, 0],
        [1, 1, 1, 1],
        [1, 1, 3, 3],
        [2, 2, 0, 2],
        [2, 2, 1, 1],
        [2, 2, 3, 3],
        [3, 2, 2, 3],
    ];
    for (outer, wan_mtu) in [
        (Family::V4, Some(1500)),
        (Family::V6, Some(1500)),
        (Family::V4, None),
    ] {
        let mut rig = Rig::connected(Setup {
            outer,
            wan_mtu,
            ..Setup::default()
        });
        for (inner, [mark, sent, arriving, merged]) in
            Family::BOTH.into_iter().flat_map(|f| cases.map(|c| (f, c)))
        {
            let marked = |mark| Packet {
                tos: DSCP | mark,
                ..small(A, inner)
            };
            let mut datagrams = rig.seal(A, &[marked(mark)]);
            assert_eq!(std::mem::replace(&mut datagrams[0].tos, arriving), sent);
            rig.deliver(B, &datagrams);
            match wan_mtu {
                Some(_) => rig.assert_arrived(B, &[marked(merged)], 2),
                None => assert_eq!(
                    rig.sites[B].take_tun(),
                    [marked(merged).after_hops(1).bytes()]
                ),
            }
        }
    }
}

#[test]
fn an_unfinished_checksum_is_completed_only_behind_a_virtual_nic() {
    let mut rig = Rig::with_bare_peer(Setup::default());
    for family in Family::BOTH {
        let sent = packet(A, TUNNEL, family, 96, 0);
        for virtual_nic in [true, false] {
            let bytes = sent.bytes_with_unfinished_checksum();
            rig.sites[A].arrive(LAN, TUNNEL, Ingress::PortPlain { virtual_nic }, &bytes);
        }
        rig.settle();
        let sent = sent.after_hops(1);
        let expected = [sent.bytes(), sent.bytes_with_unfinished_checksum()];
        assert_eq!(std::mem::take(&mut rig.bare_peer().opened), expected);
    }
}

#[test]
fn overload_is_shed_at_the_receive_ring() {
    let mut rig = Rig::connected(Setup::default());
    let burst = packets(A, RX_RING + 5);
    rig.send(A, &burst);
    rig.assert_arrived(B, &burst[..RX_RING], 2);
    let queue = rig.sites[A].status(rig.now).queues[0];
    assert_eq!((queue.received, queue.overflowed), (RX_RING as u64 + 1, 5));
    assert_eq!(rig.drops(A), []);
}

//! Each reason has its own counter. The drops of staged packets are tested in `staging.rs`.

use std::time::Duration;

use tightwire_dataplane::geometry::{FRAME_SIZE, TX_RING, XDP_HEADROOM};
use tightwire_dataplane::{DropReason, Ingress, Path, PeerRef};
use tightwire_engine_rig::*;
use tightwire_protocol::limits::REPLAY_WINDOW;

/// Of three messages in one batch, only the damaged one in the middle is lost.
#[track_caller]
fn assert_damage_counts_as(reason: DropReason, damage: impl Fn(&mut Vec<u8>)) {
    for split_umems in [false, true] {
        let mut rig = Rig::connected(Setup {
            split_umems,
            ..Setup::default()
        });
        let mut sent = packets(A, 3);
        let mut datagrams = rig.seal(A, &sent);
        let intact = datagrams[1].clone();
        damage(&mut datagrams[1].payload);
        rig.deliver(B, &datagrams);
        // The damaged message has not used up its counter.
        rig.deliver(B, &[intact]);
        sent.swap(1, 2);
        rig.assert_arrived(B, &sent, 2);
        assert_eq!(rig.drops(B), [(reason, 1)]);
        assert!(rig.sites[B].take_tun().is_empty());
    }
}

#[test]
fn truncated() {
    assert_damage_counts_as(DropReason::Truncated, |message| message.truncate(31));
}

#[test]
fn unknown_index() {
    assert_damage_counts_as(DropReason::UnknownIndex, |message| message[4] ^= 1);
}

#[test]
fn bad_tag() {
    assert_damage_counts_as(DropReason::BadTag, |message| message[14] ^= 1);
    assert_damage_counts_as(DropReason::BadTag, |message| message[16] ^= 1);
    assert_damage_counts_as(DropReason::BadTag, |message| message.truncate(32));
}

#[test]
fn expired_key() {
    let mut rig = Rig::connected(Setup::default());
    let datagrams = rig.seal(A, &packets(A, 2));
    rig.cut = true;
    rig.wait(Duration::from_secs(179));
    for datagram in &datagrams {
        rig.sites[B].arrive_on_wan(rig.now, datagram);
        rig.settle();
        rig.wait(Duration::from_secs(1));
    }
    assert_eq!(rig.sites[B].take_lan().len(), 1);
    assert_eq!(rig.drops(B), [(DropReason::ExpiredKey, 1)]);
}

#[test]
fn replay_in_one_batch_in_the_next_and_behind_the_window() {
    for setup in Setup::default().all_worker_counts() {
        let mut rig = Rig::connected(setup);
        let sent = packets(A, 2);
        let datagrams = rig.seal(A, &sent);
        rig.deliver(B, &vec![datagrams[0].clone(); 200]);
        rig.assert_arrived(B, &sent[..1], 2);

        let burst = vec![small(A, Family::V4); 1000];
        (0..=REPLAY_WINDOW / 1000).for_each(|_| rig.assert_carries(A, &burst));
        rig.deliver(B, &datagrams[1..]);
        assert_eq!(rig.drops(B), [(DropReason::Replay, 200)]);
    }
}

#[track_caller]
fn assert_plaintexts_count_as(reason: DropReason, texts: &[Vec<u8>]) {
    let mut rig = Rig::with_bare_peer(Setup::default());
    let datagrams: Vec<_> = texts
        .iter()
        .map(|text| rig.sealed_by_bare_peer(text))
        .collect();
    rig.deliver(A, &datagrams);
    assert_eq!(rig.drops(A), [(reason, texts.len() as u64)]);
    assert!(rig.sites[A].take_lan().is_empty() && rig.sites[A].take_tun().is_empty());
}

#[test]
fn malformed_inner() {
    let [v4, v6] = Family::BOTH.map(|family| small(B, family).bytes()[..99].to_vec());
    assert_plaintexts_count_as(
        DropReason::MalformedInner,
        &[v4, v6, vec![0; 48], vec![0x45]],
    );
}

#[test]
fn source_not_allowed_for_a_stranger_and_for_another_peers_nested_prefix() {
    let spoofed = |family| {
        [host(7, TUNNEL, family, 1), host(B, TUNNEL, family, 200)].map(|source| {
            let mut packet = small(B, family);
            packet.from.set_ip(source);
            packet.bytes()
        })
    };
    assert_plaintexts_count_as(
        DropReason::SourceNotAllowed,
        &Family::BOTH.map(spoofed).concat(),
    );
}

#[test]
fn no_peer_and_no_endpoint_are_answered_with_a_limited_number_of_errors() {
    for family in Family::BOTH {
        for (reason, site, number) in [(DropReason::NoPeer, 7, 1), (DropReason::NoEndpoint, B, 200)]
        {
            let mut rig = Rig::connected(Setup::default());
            let mut sent = small(A, family);
            sent.to.set_ip(host(site, TUNNEL, family, number));
            let burst = vec![sent.clone(); 100];
            for (pause, allowed) in [(0, 50), (10, 10), (1000, 50)] {
                rig.wait(Duration::from_millis(pause));
                assert_eq!(rig.seal(A, &burst), []);
                let errors = rig.sites[A].take_tun();
                assert_eq!(errors.len(), allowed);
                let icmp = &errors[0][family.header_len()..];
                assert_eq!(icmp[..2], [[3, 1], [1, 3]][family as usize]);
                assert_eq!(icmp[8..], sent.after_hops(1).bytes());
            }
            assert_eq!(rig.drops(A), [(reason, 300)]);
        }
    }
}

#[test]
fn routing_loop() {
    let mut rig = Rig::connected(Setup::default());
    let mut path = rig.sites[A].path(TUNNEL, rig.sites[A].endpoint());
    path.path = Path::Loop;
    rig.sites[A]
        .handle
        .set_path(PeerRef::new(TUNNEL, PEER), *path);
    assert_eq!(rig.seal(A, &packets(A, 2)), []);
    assert_eq!(rig.drops(A), [(DropReason::RoutingLoop, 2)]);
}

#[test]
fn oversized() {
    let mut rig = Rig::connected(Setup::default());
    let whole_frame = FRAME_SIZE - XDP_HEADROOM - wire::ETHERNET_LEN;
    let sent = [15, 16].map(|room| packet(A, TUNNEL, Family::V4, whole_frame - room, 0));
    assert_eq!(rig.seal(A, &sent).len(), 1);
    assert_eq!(rig.drops(A), [(DropReason::Oversized, 1)]);
}

#[test]
fn a_full_transmit_ring_in_both_directions() {
    let mut rig = Rig::connected(Setup::default());
    let plain = small(B, Family::V4).bytes();
    for _ in 0..2 {
        let datagrams = rig.seal(A, &vec![small(A, Family::V4); TX_RING / 2 + 5]);
        let site = &mut rig.sites[B];
        for datagram in datagrams {
            site.arrive(
                WAN,
                TUNNEL,
                Ingress::PortSealed { device: 0 },
                &datagram.bytes(),
            );
            site.arrive_on_lan(TUNNEL, &plain);
        }
        site.poll_until_idle(rig.now);
    }
    assert_eq!(rig.drops(B), [(DropReason::TransmitRingFull, 20)]);
    assert_eq!(rig.counters(B).fast.encrypted, TX_RING as u64);
}

#[test]
fn linux_refuses_a_packet_or_a_message() {
    let mut rig = Rig::connected(Setup {
        wan_mtu: None,
        ..Setup::default()
    });
    rig.sites[B].ports().kernel_refuses = true;
    rig.send(A, &packets(A, 2));
    rig.send(B, &packets(B, 3));
    assert_eq!(
        rig.drops(B),
        [
            (DropReason::TunWriteFailed, 2),
            (DropReason::UdpSendFailed, 3)
        ]
    );
    assert_eq!(rig.counters(B).kernel.encrypted, 0);
}

//! Packets that wait for a handshake.

use std::time::Duration;

use tightwire_dataplane::{DropReason, Ingress, RxPacket, UmemId};
use tightwire_engine_rig::*;
use tightwire_protocol::limits::MAX_STAGED_PACKETS;

/// The handshake completes, but A's lane has yet to hear of the session.
fn about_to_release(rig: &mut Rig, initiation: &[Packet]) {
    rig.sites[B].arrive_on_wan(rig.now, &initiation[0]);
    let response = rig.sites[B].work(rig.now);
    rig.sites[A].arrive_on_wan(rig.now, &response[0]);
    rig.sites[A].control(rig.now);
}

#[test]
fn staged_packets_leave_in_order_and_before_later_ones() {
    for setup in Setup::default().all_worker_counts() {
        for staged in [1, 64, 100, MAX_STAGED_PACKETS] {
            let mut rig = Rig::new(setup);
            let sent = packets(A, staged + 200);
            let initiation = rig.seal(A, &sent[..staged]);
            assert_eq!(initiation.len(), 1);
            about_to_release(&mut rig, &initiation);
            rig.send(A, &sent[staged..]);
            rig.assert_arrived(B, &sent, 2);
            let counters = rig.counters(A);
            assert_eq!(
                (counters.kernel.encrypted, counters.fast.encrypted),
                (staged as u64, 200)
            );
        }
    }
}

#[test]
fn a_responder_holds_its_packets_until_the_key_is_confirmed() {
    let mut rig = Rig::new(Setup::default());
    let initiation = rig.seal(A, &packets(A, 1));
    about_to_release(&mut rig, &initiation);
    let sent = packets(B, 10);
    assert_eq!(rig.seal(B, &sent), []);
    rig.settle();
    rig.assert_arrived(A, &sent, 2);
}

#[test]
fn the_oldest_staged_packets_make_room() {
    let mut rig = Rig::new(Setup::default());
    let sent = packets(A, MAX_STAGED_PACKETS + 7);
    rig.send(A, &sent);
    rig.assert_arrived(B, &sent[7..], 2);
    assert_eq!(rig.drops(A), [(DropReason::NoSession, 7)]);
}

#[test]
fn staged_packets_are_dropped_when_the_peer_never_answers() {
    let mut rig = Rig::new(Setup::default());
    rig.cut = true;
    rig.send(A, &packets(A, 5));
    rig.wait(Duration::from_secs(110));
    assert_eq!(rig.drops(A), [(DropReason::NoSession, 5)]);
    rig.cut = false;
    rig.assert_carries(A, &packets(A, 1));
}

#[test]
fn a_staged_packet_that_fits_no_frame_is_dropped_alone() {
    let mut rig = Rig::new(Setup::default());
    // It arrives with the least headroom that will do, so a frame with the usual is too short.
    let huge = packet(A, TUNNEL, Family::V4, 65_488, 0).bytes();
    let (ports, pools) = rig.sites[A].lanes[0].ports_and_pools();
    let mut frame = pools[UmemId::KERNEL].take(16, huge.len()).unwrap();
    frame.copy_from_slice(&huge);
    let (tunnel, ingress) = (TUNNEL, Ingress::Tun);
    ports.arrive_in_frame(RxPacket {
        frame,
        tunnel,
        ingress,
    });
    let initiation = rig.sites[A].work(rig.now);

    let sent = packets(A, 3);
    assert_eq!(rig.seal(A, &sent), []);
    rig.deliver(B, &initiation);
    rig.assert_arrived(B, &sent, 2);
    assert_eq!(rig.drops(A), [(DropReason::Oversized, 1)]);
}

#[test]
fn a_lane_without_kernel_frames_neither_spins_nor_neglects_its_ports() {
    for setup in Setup::default().all_worker_counts() {
        let mut rig = Rig::new(setup);
        let staged = packets(A, 3);
        let initiation = rig.seal(A, &staged);
        let frames = rig.sites[A].exhaust(rig.now, UmemId::KERNEL);
        rig.deliver(B, &initiation);
        rig.assert_arrived(B, &[], 2);
        rig.assert_carries(A, &packets(A, 100));

        rig.sites[A].give_back(frames);
        rig.settle();
        rig.assert_arrived(B, &staged, 2);
    }
}

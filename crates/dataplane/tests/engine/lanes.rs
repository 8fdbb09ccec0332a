//! Several lanes: handing over, lending, and a shared counter.

use tightwire_dataplane::geometry::RX_RING;
use tightwire_dataplane::{BATCH, DropReason, Ingress, Threads};
use tightwire_engine_rig::*;

const PLAIN: Ingress = Ingress::PortPlain { virtual_nic: false };

fn flood(site: &mut Gateway, lane: usize, packets: &[Packet]) {
    (packets.iter()).for_each(|it| site.arrive_at(lane, LAN, TUNNEL, PLAIN, &it.bytes()));
}

fn counters(datagrams: &[Packet]) -> Vec<u64> {
    datagrams.iter().map(Packet::counter).collect()
}

#[test]
fn no_design_uses_a_counter_twice_and_only_rss_sends_them_out_of_order() {
    for threads in [
        Threads::pipeline(3, 2),
        Threads::inline(3),
        Threads::rss(3),
        Threads::auto(3),
    ] {
        let mut rig = Rig::connected(Setup::default().with(threads, 3));
        (0..3).for_each(|lane| flood(&mut rig.sites[A], lane, &packets(A, 300)));
        let datagrams = rig.sites[A].work(rig.now);
        let mut sent = counters(&datagrams);
        assert_eq!(sent.is_sorted(), threads != Threads::rss(3));
        sent.sort();
        assert!(sent.into_iter().eq(1..=900), "{threads:?}");
        rig.deliver(B, &datagrams);
        assert_eq!(rig.sites[B].take_lan().len(), 900);
    }
}

#[test]
fn a_lane_stops_receiving_before_it_would_drop_for_a_stalled_one() {
    let mut rig = Rig::connected(Setup::default().with(Threads::inline(2), 2));
    let (site, sent) = (&mut rig.sites[A], packets(A, RX_RING + 800));
    for burst in sent.chunks(RX_RING) {
        flood(site, 0, burst);
        while site.lanes[0].poll(rig.now) {}
    }
    assert!((800..RX_RING).contains(&site.frames_in_flight()));
    let mut datagrams = Vec::new();
    while site.poll(rig.now) {
        site.drain_queue(1);
        datagrams.extend(site.take_wan());
    }
    for burst in datagrams.chunks(RX_RING) {
        rig.deliver(B, burst);
    }
    rig.assert_arrived(B, &sent, 2);
}

#[test]
fn auto_lends_only_while_a_lane_has_a_backlog_and_in_both_directions() {
    let mut rig = Rig::connected(Setup::default().with(Threads::auto(3), 1));
    let helped = |rig: &Rig| {
        rig.sites
            .each_ref()
            .map(|site| site.handle.work()[1].batches_helped)
    };
    for _ in 0..10 {
        rig.assert_carries(A, &packets(A, BATCH));
    }
    assert_eq!(helped(&rig), [0, 0]);
    rig.assert_carries(A, &packets(A, RX_RING));
    assert!(helped(&rig).iter().all(|&batches| batches >= 4));
    assert_eq!(
        rig.counters(B).fast.decrypted,
        (1 + 10 * BATCH + RX_RING) as u64
    );
}

#[test]
fn a_lender_takes_back_what_no_helper_begins() {
    let mut rig = Rig::connected(Setup::default().with(Threads::auto(2), 1));
    let site = &mut rig.sites[A];
    flood(site, 0, &packets(A, RX_RING));
    while site.lanes[0].poll(rig.now) {}
    assert_eq!(site.frames_in_flight(), 0);
    assert!(
        counters(&site.work(rig.now))
            .into_iter()
            .eq(1..=RX_RING as u64)
    );
}

#[test]
fn a_batch_far_behind_the_shared_counter_is_dropped_as_late() {
    for (overtaking, late) in [(4096 - 10, 0), (4096 - 9, 10)] {
        // Only with a worker can a lane be halted between a counter and its transmission.
        let threads = Threads {
            workers: 1,
            ..Threads::rss(2)
        };
        let mut rig = Rig::connected(Setup {
            on_worker_start: None,
            ..Setup::default().with(threads, 2)
        });
        let site = &mut rig.sites[A];
        flood(site, 0, &packets(A, 10));
        site.lanes[0].poll(rig.now);
        for burst in packets(A, overtaking).chunks(RX_RING / 2) {
            flood(site, 1, burst);
            while site.lanes[1].poll(rig.now) | site.workers[0].poll() {}
            site.drain_queue(1);
        }
        assert_eq!(site.work(rig.now).len(), overtaking + 10 - late);
        assert_eq!(site.counters(rig.now).drops(DropReason::Late), late as u64);
    }
}

#[test]
fn a_shared_window_refuses_a_replay_on_another_queue() {
    let mut rig = Rig::connected(Setup::default().with(Threads::rss(2), 2));
    let datagram = rig.seal(A, &packets(A, 1)).remove(0).bytes();
    for lane in [1, 0] {
        rig.sites[B].arrive_at(
            lane,
            WAN,
            TUNNEL,
            Ingress::PortSealed { device: 0 },
            &datagram,
        );
    }
    rig.settle();
    rig.assert_arrived(B, &packets(A, 1), 2);
    assert_eq!(rig.drops(B), [(DropReason::Replay, 1)]);
}

#[test]
fn any_lane_knows_a_session_before_its_first_packet() {
    for threads in [Threads::rss(2), Threads::inline(2)] {
        let mut rig = Rig::new(Setup::default().with(threads, 2));
        let initiation = rig.seal(A, &packets(A, 1));
        rig.sites[B].arrive_on_wan(rig.now, &initiation[0]);
        // B answers, and none of its lanes polls until the data is there.
        rig.sites[B].control(rig.now);
        let response = rig.sites[B].take_wan();
        rig.sites[A].arrive_on_wan(rig.now, &response[0]);
        let data = rig.sites[A].work(rig.now);
        rig.sites[B].arrive_on_wan(rig.now, &data[0]);
        rig.settle();
        assert_eq!(rig.drops(B), []);
        assert_eq!(rig.counters(B).fast.decrypted, 1);
    }
}

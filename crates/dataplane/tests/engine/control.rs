//! Between the lane and the control thread: reports, updates, sleep and wake-ups.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, RecvTimeoutError};
use tightwire_dataplane::{Engine, Lane, PeerRef, Pools, Report, Threads, TunnelSetup, Update};
use tightwire_engine_rig::*;
use tightwire_protocol::limits::MAX_ACTIVITY_DELAY;
use tightwire_protocol::{Command, Event, Instant, PeerId};

/// Runs a lane on a thread of its own. The channel closes when it has stopped.
fn run(lane: Lane<MemoryPorts>, clock: impl Fn() -> Instant + Send + 'static) -> Receiver<()> {
    let (alive, stopped) = channel::bounded(0);
    thread::spawn(move || {
        lane.run(clock);
        drop(alive);
    });
    stopped
}

/// A clock on which a lane spins for one poll only. The clock tells `on_reading` the poll's number.
fn fast_clock(on_reading: impl Fn(u64)) -> impl Fn() -> Instant {
    let polls = Cell::new(0);
    move || {
        on_reading(polls.get());
        Instant::default() + Duration::from_millis(polls.replace(polls.get() + 1))
    }
}

fn real_time_from(start: Instant) -> impl Fn() -> Instant {
    let origin = std::time::Instant::now();
    move || start + origin.elapsed()
}

#[track_caller]
fn assert_stops(stopped: &Receiver<()>) {
    assert_eq!(
        stopped.recv_timeout(TIMEOUT),
        Err(RecvTimeoutError::Disconnected)
    );
}

#[derive(Default)]
struct WakeCount(AtomicUsize);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// One tunnel without keys or ports.
fn bare_engine(peers: usize, control: Waker) -> Engine<MemoryPorts> {
    let tunnel = TunnelSetup {
        mtu: MTU as u16,
        clamp_mss: false,
        peers,
        allowed_ips: Default::default(),
    };
    let io = vec![(MemoryPorts::new(0, &[]), Pools::default())];
    Engine::new(Threads::SINGLE, io, vec![tunnel], control)
}

fn keepalive() -> Command {
    let unless_sent_after = Instant::default();
    Command::SendKeepalive { unless_sent_after }
}

#[test]
fn a_sleeping_lane_wakes_for_each_update_and_stops_when_told() {
    let Engine {
        mut lanes, handle, ..
    } = bare_engine(1, Waker::noop().clone());
    let stopped = run(lanes.remove(0), fast_clock(|_| {}));
    (0..2000).for_each(|_| assert!(handle.status(TIMEOUT).is_some()));
    handle.send(Update::Stop);
    assert_stops(&stopped);
    assert!(handle.status(TIMEOUT).is_none());
}

#[test]
fn a_lane_told_to_stop_does_not_go_to_sleep_first() {
    let Engine {
        mut lanes, handle, ..
    } = bare_engine(1, Waker::noop().clone());
    // The update comes just before a poll that would otherwise end in sleep.
    let clock = fast_clock(move |poll| {
        if poll == 1 {
            handle.send(Update::Stop);
        }
    });
    assert_stops(&run(lanes.remove(0), clock));
}

#[test]
fn workers_and_lanes_wake_a_lane_that_sleeps_with_packets_pending() {
    for setup in Setup::default().all_designs() {
        let mut rig = Rig::connected(setup);
        for packet in packets(B, 1000) {
            rig.sites[B].arrive_on_lan(TUNNEL, &packet.bytes());
        }
        let [
            _,
            Gateway {
                lanes, mut handle, ..
            },
        ] = rig.sites;
        let start = |lane| run(lane, real_time_from(rig.now));
        let stopped: Vec<_> = lanes.into_iter().rev().map(start).collect();
        // Asking for the status would wake the lane. Reports come unasked.
        let (start, mut sealed_bytes) = (std::time::Instant::now(), 0);
        let padded = |packet: &Packet| packet.bytes().len().next_multiple_of(16).min(MTU) + 32;
        let expected: usize = packets(B, 1000).iter().map(padded).sum();
        while sealed_bytes < expected as u64 {
            match handle.poll_report() {
                Some(Report::Activity(_, _, activity)) => sealed_bytes += activity.tx_bytes(),
                _ => thread::sleep(Duration::from_millis(1)),
            }
            assert!(start.elapsed() < TIMEOUT);
        }
        handle.send(Update::Stop);
        stopped.iter().for_each(assert_stops);
    }
}

#[test]
fn activity_is_reported_in_one_summary_with_time_to_spare() {
    let mut rig = Rig::connected(Setup::default());
    rig.wait(Duration::from_secs(1));
    let site = &mut rig.sites[A];
    for millis in 0..10 {
        site.arrive_on_lan(TUNNEL, &packet(A, TUNNEL, Family::V4, 48, 0).bytes());
        site.poll_until_idle(rig.now + Duration::from_millis(millis));
    }
    assert!(site.handle.poll_report().is_none());
    site.poll_until_idle(rig.now + MAX_ACTIVITY_DELAY / 2);
    let Some(Report::Activity(TUNNEL, PEER, activity)) = site.handle.poll_report() else {
        panic!("no summary");
    };
    assert_eq!(activity.tx_bytes(), 10 * 80);
    assert!(site.handle.poll_report().is_none());
}

#[test]
fn events_that_find_the_queue_full_follow_promptly() {
    const PEERS: u32 = 6000;
    let wakes = Arc::new(WakeCount::default());
    let mut engine = bare_engine(PEERS as usize, Arc::clone(&wakes).into());
    let now = Instant::default();
    for peer in (0..PEERS).map(PeerId) {
        engine
            .handle
            .command(PeerRef::new(TUNNEL, peer), keepalive());
        engine.lanes[0].poll(now);
    }
    let mut wanting = Vec::new();
    for millis in [2, 4] {
        assert!(wakes.0.swap(0, Ordering::Relaxed) > 0);
        while let Some(report) = engine.handle.poll_report() {
            if let Report::Event(_, peer, Event::WantHandshake { .. }) = report {
                wanting.push(peer.0);
            }
        }
        engine.lanes[0].poll(now + Duration::from_millis(millis));
    }
    assert!(wanting.into_iter().eq(0..PEERS));
}

#[test]
fn a_command_in_every_turn_does_not_hold_up_packets() {
    let mut rig = Rig::connected(Setup::default());
    let (site, sent) = (&mut rig.sites[A], packets(A, 100));
    sent.iter()
        .for_each(|packet| site.arrive_on_lan(TUNNEL, &packet.bytes()));
    for _ in 0..3 {
        // Its time lies ahead, so each of these does send a keepalive.
        let unless_sent_after = rig.now + Duration::from_secs(1);
        let command = Command::SendKeepalive { unless_sent_after };
        site.handle.command(PeerRef::new(TUNNEL, PEER), command);
        site.poll(rig.now);
    }
    let mut frames = 0;
    site.ports().drain(WAN, |_| frames += 1);
    assert_eq!(frames, 100 + 3);
}

#[test]
fn a_replaced_table_is_freed_by_the_control_thread_and_not_by_a_lane() {
    let removals = [
        Update::AllowedIps(TUNNEL, Arc::default()),
        Update::RemoveTunnel(TUNNEL),
    ];
    for removal in removals {
        let wakes = Arc::new(WakeCount::default());
        let mut engine = bare_engine(1, Arc::clone(&wakes).into());
        let (prefixes, routes) = (Arc::default(), Arc::default());
        let (old_prefixes, old_routes) = (Arc::downgrade(&prefixes), Arc::downgrade(&routes));
        let alive = || [old_prefixes.strong_count(), old_routes.strong_count()].map(|it| it > 0);
        engine.handle.send(Update::AllowedIps(TUNNEL, prefixes));
        engine.handle.send(Update::ForwardingTable(routes));
        engine.handle.send(removal);
        engine.handle.send(Update::ForwardingTable(Arc::default()));

        while engine.lanes[0].poll(Instant::default()) {}
        assert_eq!(alive(), [true, true]);
        assert!(wakes.0.load(Ordering::Relaxed) > 0);
        assert!(engine.handle.poll_report().is_none());
        assert_eq!(alive(), [false, false]);
    }
}

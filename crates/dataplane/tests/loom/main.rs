//! The hand-overs between threads, in every interleaving with up to two or three preemptions.
//!
//! These are the engine's own source files, on loom's atomics. A lost wake-up shows as a deadlock,
//! and a missing acquire or release as a stale value.

#[path = "../../src/boards.rs"]
#[expect(dead_code, reason = "the engine uses the rest")]
mod boards;
#[path = "../../src/doorbell.rs"]
mod doorbell;
#[path = "../../src/rounds.rs"]
mod rounds;
mod sync;

use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::Notify;
use loom::thread;

use boards::Boards;
use doorbell::Doorbell;
use rounds::Rounds;
use sync::{AtomicUsize, Ordering::Relaxed, Queue};

fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(scenario);
}

#[derive(Default)]
struct Bed(Notify);

impl Wake for Bed {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// Its frames are plain memory, which only the hand-over orders.
type Batch = Arc<AtomicUsize>;

struct Team {
    boards: Boards<Batch>,
    beds: Vec<Arc<Bed>>,
}

impl Team {
    fn new(lanes: usize, workers: usize) -> Arc<Self> {
        let beds: Vec<Arc<Bed>> = (0..lanes + workers).map(|_| Arc::default()).collect();
        let doorbells = beds
            .iter()
            .map(|bed| Doorbell::new(Waker::from(bed.clone())));
        let boards = Boards::new(lanes, 2, doorbells.collect());
        Arc::new(Self { boards, beds })
    }

    /// As a lane does.
    fn sleep_until(&self, lane: usize, has_work: impl Fn() -> bool) {
        while !has_work() {
            if self.boards.doorbell(lane).arm_unless(&has_work) {
                self.sleep(lane);
            }
        }
    }

    fn sleep(&self, thread: usize) {
        self.beds[thread].0.wait();
        self.boards.doorbell(thread).disarm();
    }

    fn offer(&self, lane: usize) {
        let batch = Batch::default();
        batch.store(1, Relaxed);
        self.boards.offer(lane, batch);
    }

    fn serve(&self) -> bool {
        self.boards.serve(&mut 0, |batch| seal(batch))
    }

    fn collect(&self, lane: usize) {
        self.sleep_until(lane, || self.boards.has_done(lane));
        assert_eq!(self.boards.collect(lane).unwrap().load(Relaxed), 2);
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + 'static) -> thread::JoinHandle<()> {
        let team = Arc::clone(self);
        thread::spawn(move || work(&team))
    }

    fn work(&self, thread: usize) {
        while !self.boards.have_lanes_ended() {
            if !self.serve() && self.boards.arm_worker(thread) {
                self.sleep(thread);
            }
        }
    }
}

/// A batch that is sealed twice, or before it was filled, does not come to 2.
fn seal(batch: &Batch) {
    batch.store(batch.load(Relaxed) * 2, Relaxed);
}

#[test]
fn a_lane_wakes_for_the_packets_of_each_other_lane() {
    model(2, || {
        let team = Team::new(3, 0);
        let rings = Arc::new([Queue::new(1), Queue::new(1)]);
        let senders = [0, 1].map(|number| {
            let rings = Arc::clone(&rings);
            team.spawn(move |team| {
                rings[number].push(number).unwrap();
                team.boards.doorbell(0).ring();
            })
        });
        let mut received = Vec::new();
        while received.len() < 2 {
            team.sleep_until(0, || !rings.iter().all(Queue::is_empty));
            received.extend(rings.iter().filter_map(Queue::pop));
        }
        senders.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(received.iter().sum::<usize>(), 1);
    });
}

#[test]
fn a_worker_wakes_for_each_batch_and_for_the_end() {
    model(3, || {
        let team = Team::new(1, 1);
        let worker = team.spawn(|team| team.work(1));
        (0..2).for_each(|_| team.offer(0));
        (0..2).for_each(|_| team.collect(0));
        team.boards.note_lane_ended();
        worker.join().unwrap();
    });
}

#[test]
fn of_two_workers_one_takes_the_batch() {
    model(2, || {
        let team = Team::new(1, 2);
        let workers = [1, 2].map(|thread| team.spawn(move |team| team.work(thread)));
        team.offer(0);
        team.collect(0);
        team.boards.note_lane_ended();
        workers.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn a_lent_batch_is_sealed_once_by_its_lender_or_by_a_helper() {
    model(3, || {
        let team = Team::new(2, 0);
        team.boards.set_pressed(0, true);
        let helper = team.spawn(|team| (0..2).for_each(|_| _ = team.serve()));
        (0..2).for_each(|_| team.offer(0));
        for _ in 0..2 {
            match team.boards.take(0) {
                Some(batch) => assert_eq!(batch.load(Relaxed), 1),
                None => team.collect(0),
            }
        }
        helper.join().unwrap();
        assert!(team.boards.take(0).is_none() && !team.boards.has_done(0));
    });
}

/// A sweep in small: lane 1 hands a packet to lane 0 in the first round, and lane 0 lets go of the
/// peer in the second.
#[test]
fn a_peer_changes_lanes_only_after_its_last_packet() {
    model(3, || {
        let team = Team::new(2, 0);
        let shared = Arc::new((Rounds::new(2), AtomicUsize::new(0), AtomicUsize::new(0)));
        let finish = |team: &Team, rounds: &Rounds, lane, round| {
            if rounds.finish_one() {
                team.boards.ring_lanes();
            }
            team.sleep_until(lane, || rounds.finished() == round);
        };
        let theirs = Arc::clone(&shared);
        let new_lane = team.spawn(move |team| {
            let (rounds, handed, counter) = &*theirs;
            handed.store(1, Relaxed);
            (1..=2).for_each(|round| finish(team, rounds, 1, round));
            assert_eq!(counter.load(Relaxed), 1, "a counter would be used twice");
        });
        let (rounds, handed, counter) = &*shared;
        finish(&team, rounds, 0, 1);
        counter.store(handed.load(Relaxed), Relaxed);
        finish(&team, rounds, 0, 2);
        new_lane.join().unwrap();
    });
}

//! The hand-offs between threads, in every interleaving with up to two or three preemptions.
//!
//! These are the engine's own source files, on loom's atomics. A lost wake-up shows as a deadlock,
//! and a missing acquire or release as a stale value.

#[path = "../../src/sched/epoch.rs"]
mod epoch;
mod sync;
#[path = "../../src/sched/waker.rs"]
mod waker;
#[path = "../../src/sched/work_queues.rs"]
#[expect(dead_code, reason = "the engine uses the rest")]
mod work_queues;

use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::Notify;
use loom::thread;

use epoch::EpochBarrier;
use sync::{AtomicUsize, Ordering::Relaxed, Queue};
use waker::IdleWaker;
use work_queues::WorkQueues;

fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(scenario);
}

#[derive(Default)]
struct Parker(Notify);

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// Its frames are plain memory, which only the hand-off orders.
type Batch = Arc<AtomicUsize>;

struct Threads {
    queues: WorkQueues<Batch>,
    parkers: Vec<Arc<Parker>>,
}

impl Threads {
    fn new(lanes: usize, workers: usize) -> Arc<Self> {
        let parkers: Vec<Arc<Parker>> = (0..lanes + workers).map(|_| Arc::default()).collect();
        let wakers = parkers
            .iter()
            .map(|parker| IdleWaker::new(Waker::from(parker.clone())));
        let queues = WorkQueues::new(lanes, 2, wakers.collect());
        Arc::new(Self { queues, parkers })
    }

    /// As a lane does.
    fn sleep_until(&self, lane: usize, has_work: impl Fn() -> bool) {
        while !has_work() {
            if self.queues.waker(lane).arm_unless(&has_work) {
                self.sleep(lane);
            }
        }
    }

    fn sleep(&self, thread: usize) {
        self.parkers[thread].0.wait();
        self.queues.waker(thread).disarm();
    }

    fn submit(&self, lane: usize) {
        let batch = Batch::default();
        batch.store(1, Relaxed);
        self.queues.push(lane, batch);
    }

    fn serve(&self) -> bool {
        self.queues.serve(&mut 0, |batch| seal(batch))
    }

    fn collect(&self, lane: usize) {
        self.sleep_until(lane, || self.queues.has_finished(lane));
        assert_eq!(self.queues.pop_finished(lane).unwrap().load(Relaxed), 2);
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + 'static) -> thread::JoinHandle<()> {
        let threads = Arc::clone(self);
        thread::spawn(move || work(&threads))
    }

    fn work(&self, thread: usize) {
        while !self.queues.have_lanes_ended() {
            if !self.serve() && self.queues.arm_worker(thread) {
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
        let threads = Threads::new(3, 0);
        let rings = Arc::new([Queue::new(1), Queue::new(1)]);
        let senders = [0, 1].map(|number| {
            let rings = Arc::clone(&rings);
            threads.spawn(move |threads| {
                rings[number].push(number).unwrap();
                threads.queues.waker(0).wake();
            })
        });
        let mut received = Vec::new();
        while received.len() < 2 {
            threads.sleep_until(0, || !rings.iter().all(Queue::is_empty));
            received.extend(rings.iter().filter_map(Queue::pop));
        }
        senders.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(received.iter().sum::<usize>(), 1);
    });
}

#[test]
fn a_worker_wakes_for_each_batch_and_for_the_end() {
    model(3, || {
        let threads = Threads::new(1, 1);
        let worker = threads.spawn(|threads| threads.work(1));
        (0..2).for_each(|_| threads.submit(0));
        (0..2).for_each(|_| threads.collect(0));
        threads.queues.note_lane_ended();
        worker.join().unwrap();
    });
}

#[test]
fn of_two_workers_one_takes_the_batch() {
    model(2, || {
        let threads = Threads::new(1, 2);
        let workers = [1, 2].map(|thread| threads.spawn(move |threads| threads.work(thread)));
        threads.submit(0);
        threads.collect(0);
        threads.queues.note_lane_ended();
        workers.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn a_lent_batch_is_sealed_once_by_its_lender_or_by_a_helper() {
    model(3, || {
        let threads = Threads::new(2, 0);
        threads.queues.set_busy(0, true);
        let helper = threads.spawn(|threads| (0..2).for_each(|_| _ = threads.serve()));
        (0..2).for_each(|_| threads.submit(0));
        for _ in 0..2 {
            match threads.queues.pop(0) {
                Some(batch) => assert_eq!(batch.load(Relaxed), 1),
                None => threads.collect(0),
            }
        }
        helper.join().unwrap();
        assert!(threads.queues.pop(0).is_none() && !threads.queues.has_finished(0));
    });
}

/// A small grace period: lane 1 hands a packet to lane 0 in the first epoch, and lane 0 releases the
/// peer in the second.
#[test]
fn a_peer_changes_lanes_only_after_its_last_packet() {
    model(3, || {
        let threads = Threads::new(2, 0);
        let shared = Arc::new((
            EpochBarrier::new(2),
            AtomicUsize::new(0),
            AtomicUsize::new(0),
        ));
        let finish = |threads: &Threads, barrier: &EpochBarrier, lane, epoch| {
            if barrier.arrive() {
                threads.queues.wake_lanes();
            }
            threads.sleep_until(lane, || barrier.finished() == epoch);
        };
        let theirs = Arc::clone(&shared);
        let new_lane = threads.spawn(move |threads| {
            let (barrier, handed, counter) = &*theirs;
            handed.store(1, Relaxed);
            (1..=2).for_each(|epoch| finish(threads, barrier, 1, epoch));
            assert_eq!(counter.load(Relaxed), 1, "a counter would be used twice");
        });
        let (barrier, handed, counter) = &*shared;
        finish(&threads, barrier, 0, 1);
        counter.store(handed.load(Relaxed), Relaxed);
        finish(&threads, barrier, 0, 2);
        new_lane.join().unwrap();
    });
}

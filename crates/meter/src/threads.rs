//! Runs lanes and workers, each on a CPU of its own, until a burst has left.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{hint, thread, time};

use crossbeam::utils::CachePadded;
use tightwire_dataplane::{Lane, Worker};
use tightwire_protocol::Instant;

use crate::cpus::{cpus, pin};
use crate::wire::Wire;

/// A burst that takes longer has lost packets in the engine.
const TIMEOUT: Duration = Duration::from_secs(20);

/// For one lane: how many frames it had sent by each time since the start.
pub(crate) type Timeline = Vec<(usize, Duration)>;

pub(crate) struct Burst {
    pub start: Instant,
    pub packets: usize,
}

struct Progress {
    is_oversubscribed: bool,
    starting: AtomicUsize,
    origin: std::sync::OnceLock<time::Instant>,
    /// By lane: packets that have left or are lost.
    gone: Vec<CachePadded<AtomicUsize>>,
    is_over: CachePadded<AtomicBool>,
}

impl Progress {
    fn idle(&self) {
        match self.is_oversubscribed {
            true => thread::yield_now(),
            false => hint::spin_loop(),
        }
    }
}

impl Burst {
    pub fn run(&self, lanes: &mut [Lane<Wire>], workers: &mut [Worker]) -> Vec<Timeline> {
        let progress = &Progress {
            is_oversubscribed: lanes.len() + workers.len() > cpus().len(),
            starting: AtomicUsize::new(lanes.len() + workers.len()),
            origin: Default::default(),
            gone: lanes.iter().map(|_| Default::default()).collect(),
            is_over: Default::default(),
        };
        thread::scope(|scope| {
            for (worker, place) in workers.iter_mut().zip(lanes.len()..) {
                scope.spawn(move || {
                    self.wait_for_all(progress, place);
                    while !progress.is_over.load(Relaxed) {
                        if !worker.poll() {
                            progress.idle();
                        }
                    }
                });
            }
            let run = |(place, lane)| scope.spawn(move || self.run_lane(progress, place, lane));
            let threads: Vec<_> = lanes.iter_mut().enumerate().map(run).collect();
            (threads.into_iter().map(|it| it.join().unwrap_or_default())).collect()
        })
    }

    /// Returns when all threads are on their CPUs.
    fn wait_for_all(&self, progress: &Progress, place: usize) -> time::Instant {
        pin(place);
        progress.starting.fetch_sub(1, Relaxed);
        while progress.starting.load(Relaxed) > 0 {
            thread::yield_now();
        }
        *progress.origin.get_or_init(time::Instant::now)
    }

    fn run_lane(&self, progress: &Progress, place: usize, lane: &mut Lane<Wire>) -> Timeline {
        let mut timeline = Timeline::with_capacity(self.packets);
        let origin = self.wait_for_all(progress, place);
        let mut elapsed = Duration::ZERO;
        while !progress.is_over.load(Relaxed) {
            let worked = lane.poll(self.start + elapsed);
            elapsed = origin.elapsed();
            let Wire { sent, lost, .. } = lane.ports_and_pools().0;
            if sent.len() > timeline.last().map_or(0, |&(count, _)| count) {
                timeline.push((sent.len(), elapsed));
                progress.gone[place].store(sent.len() + lost.len(), Relaxed);
            } else if !worked {
                progress.gone[place].store(sent.len() + lost.len(), Relaxed);
                let gone: usize = progress.gone.iter().map(|it| it.load(Relaxed)).sum();
                if gone >= self.packets || elapsed > TIMEOUT {
                    progress.is_over.store(true, Relaxed);
                }
                progress.idle();
            }
        }
        timeline
    }
}

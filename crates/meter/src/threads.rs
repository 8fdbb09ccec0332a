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
const PATIENCE: Duration = Duration::from_secs(20);

/// For one lane: how many frames it had sent by each time since the start.
pub(crate) type Timeline = Vec<(usize, Duration)>;

pub(crate) struct Race {
    pub start: Instant,
    pub packets: usize,
}

struct Track {
    shares_cpus: bool,
    absent: AtomicUsize,
    origin: std::sync::OnceLock<time::Instant>,
    /// By lane: packets that have left or are lost.
    gone: Vec<CachePadded<AtomicUsize>>,
    is_over: CachePadded<AtomicBool>,
}

impl Track {
    fn idle(&self) {
        match self.shares_cpus {
            true => thread::yield_now(),
            false => hint::spin_loop(),
        }
    }
}

impl Race {
    pub fn run(&self, lanes: &mut [Lane<Wire>], workers: &mut [Worker]) -> Vec<Timeline> {
        let track = &Track {
            shares_cpus: lanes.len() + workers.len() > cpus().len(),
            absent: AtomicUsize::new(lanes.len() + workers.len()),
            origin: Default::default(),
            gone: lanes.iter().map(|_| Default::default()).collect(),
            is_over: Default::default(),
        };
        thread::scope(|scope| {
            for (worker, place) in workers.iter_mut().zip(lanes.len()..) {
                scope.spawn(move || {
                    self.line_up(track, place);
                    while !track.is_over.load(Relaxed) {
                        if !worker.poll() {
                            track.idle();
                        }
                    }
                });
            }
            let run = |(place, lane)| scope.spawn(move || self.run_lane(track, place, lane));
            let threads: Vec<_> = lanes.iter_mut().enumerate().map(run).collect();
            (threads.into_iter().map(|it| it.join().unwrap_or_default())).collect()
        })
    }

    /// Returns when all threads are on their CPUs.
    fn line_up(&self, track: &Track, place: usize) -> time::Instant {
        pin(place);
        track.absent.fetch_sub(1, Relaxed);
        while track.absent.load(Relaxed) > 0 {
            thread::yield_now();
        }
        *track.origin.get_or_init(time::Instant::now)
    }

    fn run_lane(&self, track: &Track, place: usize, lane: &mut Lane<Wire>) -> Timeline {
        let mut timeline = Timeline::with_capacity(self.packets);
        let origin = self.line_up(track, place);
        let mut elapsed = Duration::ZERO;
        while !track.is_over.load(Relaxed) {
            let worked = lane.poll(self.start + elapsed);
            elapsed = origin.elapsed();
            let Wire { sent, lost, .. } = lane.ports_and_pools().0;
            if sent.len() > timeline.last().map_or(0, |&(count, _)| count) {
                timeline.push((sent.len(), elapsed));
                track.gone[place].store(sent.len() + lost.len(), Relaxed);
            } else if !worked {
                track.gone[place].store(sent.len() + lost.len(), Relaxed);
                let gone: usize = track.gone.iter().map(|it| it.load(Relaxed)).sum();
                if gone >= self.packets || elapsed > PATIENCE {
                    track.is_over.store(true, Relaxed);
                }
                track.idle();
            }
        }
        timeline
    }
}

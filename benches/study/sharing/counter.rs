//! Compares ways to share a send counter: a mutex, a spinlock, an atomic, and one owner.

use std::hint::{black_box, spin_loop};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Barrier, Mutex, PoisonError};
use std::time::Instant;
use std::{panic, thread};

use anyhow::{Result, ensure};
use crossbeam::utils::CachePadded;
use tightwire_benches::{Quartiles, interleave};
use tightwire_crypto::{Cipher, Job, Key, MAX_BATCH};
use tightwire_host::topology::set_affinity;
use tightwire_tests::machine;

use super::{ROUNDS, TRIAL_TIME, ZEROED_MESSAGES};
use crate::report::{Axis, Basis, Study};

#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// Each thread has a tunnel to itself.
    Owner,
    Atomic,
    Spinlock,
    Mutex,
    /// This is what `threading = "rss"` does.
    AtomicOnceABatch,
}

const METHODS: [(Method, &str); 5] = [
    (Method::Owner, "One owner"),
    (Method::Atomic, "Atomic"),
    (Method::Spinlock, "Spinlock"),
    (Method::Mutex, "Mutex"),
    (Method::AtomicOnceABatch, "Atomic, once a batch"),
];

/// Each counter shares a cache line with its lock, and with nothing else.
#[derive(Default)]
struct Shared {
    atomic: CachePadded<AtomicU64>,
    spinlock: CachePadded<(AtomicBool, AtomicU64)>,
    mutex: CachePadded<Mutex<u64>>,
}

pub fn run(study: &mut Study) -> Result<()> {
    let cpus = machine::cpus()?;
    let is_measured = |count: &usize| count.is_power_of_two() || *count == cpus.len();
    let counts: Vec<_> = (1..=cpus.len()).filter(is_measured).collect();
    let tables = [
        (
            "sharing-counter",
            "one seal after each reservation",
            1,
            &METHODS[..4],
        ),
        (
            "sharing-counter-batch",
            "sealed in batches of 64",
            MAX_BATCH,
            &METHODS[..],
        ),
    ];
    for (name, how, batch, methods) in tables {
        let title = format!("The send counter at 48 B, {how}");
        let mut table = Basis::InMemory.table(name, &title, Axis::Log("Threads"), "Mpps");
        for &threads in &counts {
            let run = |(method, _)| Ok(measure(method, &cpus[..threads], batch)? / 1e6);
            let rates = interleave("The send counter", methods, ROUNDS, run)?;
            for (rates, (_, name)) in rates.into_iter().zip(methods) {
                table.add(name, threads, Quartiles::of(rates));
            }
        }
        table.note("Threads that own their counter have a tunnel each; the others share one.");
        if batch > 1 {
            table
                .note("A batch's reservations follow one another, so the cache line seldom moves.");
        }
        study.publish(&table)?;
    }
    Ok(())
}

/// The packets a second that a thread on each of these CPUs seals, in total.
fn measure(method: Method, cpus: &[usize], batch: usize) -> Result<f64> {
    let (shared, barrier) = (Shared::default(), Barrier::new(cpus.len()));
    let work = |cpu| {
        let pinned = set_affinity(&[cpu]);
        let key = Key::new(
            &[if method == Method::Owner {
                cpu as u8
            } else {
                0
            }; 32],
        );
        barrier.wait();
        let start = Instant::now();
        let sealed = seal_for_a_trial(&shared, method, &key, batch);
        pinned.map(|()| (sealed, start..Instant::now()))
    };
    let trials = thread::scope(|scope| {
        let threads: Vec<_> = (cpus.iter())
            .map(|&cpu| scope.spawn(move || work(cpu)))
            .collect();
        let ends = threads.into_iter().map(|thread| thread.join());
        ends.map(|end| end.unwrap_or_else(|cause| panic::resume_unwind(cause)))
            .collect::<Result<Vec<(u64, Range<Instant>)>, _>>()
    })?;
    let (mut sealed, mut span) = (0, trials[0].1.clone());
    for (count, trial) in trials {
        sealed += count;
        span = span.start.min(trial.start)..span.end.max(trial.end);
    }
    ensure!(
        method == Method::Owner || shared.reserve(method, &mut 0, 0) == sealed,
        "two threads got the same counter"
    );
    Ok(sealed as f64 / (span.end - span.start).as_secs_f64())
}

fn seal_for_a_trial(shared: &Shared, method: Method, key: &Key, batch: usize) -> u64 {
    let (mut cipher, mut messages, mut counters) = (Cipher::new(), ZEROED_MESSAGES, [0; MAX_BATCH]);
    let at_once = if method == Method::AtomicOnceABatch {
        batch
    } else {
        1
    };
    let (start, mut own, mut sealed) = (Instant::now(), 0, 0);
    while start.elapsed() < TRIAL_TIME {
        for messages in messages.chunks_mut(batch) {
            for counters in counters[..batch].chunks_mut(at_once) {
                let first = shared.reserve(method, &mut own, at_once as u64);
                (counters.iter_mut().zip(first..)).for_each(|(slot, counter)| *slot = counter);
            }
            let jobs = messages.iter_mut().zip(counters);
            cipher.seal(jobs.map(|(message, counter)| Job::in_place(key, counter, message)));
        }
        black_box(&messages);
        sealed += MAX_BATCH as u64;
    }
    sealed
}

impl Shared {
    /// Reserves `count` consecutive counters, and returns the first.
    #[inline]
    fn reserve(&self, method: Method, own: &mut u64, count: u64) -> u64 {
        let advance = |next: &mut u64| std::mem::replace(next, *next + count);
        match method {
            Method::Owner => advance(own),
            Method::Atomic | Method::AtomicOnceABatch => self.atomic.fetch_add(count, Relaxed),
            Method::Mutex => {
                advance(&mut self.mutex.lock().unwrap_or_else(PoisonError::into_inner))
            }
            Method::Spinlock => {
                let (is_held, next) = &*self.spinlock;
                while is_held.swap(true, Acquire) {
                    while is_held.load(Relaxed) {
                        spin_loop();
                    }
                }
                let first = next.load(Relaxed);
                next.store(first + count, Relaxed);
                is_held.store(false, Release);
                first
            }
        }
    }
}

//! Detects hung threads.
//!
//! Ten times per limit, the watchdog wakes each watched thread and requests a heartbeat. A thread
//! that does not answer is charged for the time that it ran or was blocked, but not for time spent
//! waiting for a CPU. SIGSTOP and suspend do not count either, since they stop the watchdog too.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::Duration;
use std::{fs, thread};

use rustix::thread::{Pid, gettid};
use tightwire_sys::Error;

use super::Role;
use crate::secrets;

const ROUNDS: u32 = 10;
/// A runnable thread that gets less than 1/10 of a CPU is starved.
const STARVED_BELOW: u32 = 10;
/// A thread that has no waker must beat at least this often.
pub const MAX_BEAT_INTERVAL: Duration = Duration::from_secs(2);

static WATCHED: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

thread_local! {
    static CURRENT: RefCell<Weak<Watched>> = const { RefCell::new(Weak::new()) };
}

/// How long a thread may be unresponsive, in multiples of the configured limit.
#[derive(Clone, Copy)]
pub enum HangLimit {
    /// Lanes and workers, whose loop iterations take microseconds.
    Packets = 1,
    /// One step may change the key for a million peers, or wait for a driver that resets its NIC.
    LongJobs = 4,
}

/// The watchdog watches the thread that created this value, until the value is dropped.
pub struct Heartbeat(Arc<Watched>);

struct Watched {
    name: String,
    id: Pid,
    hang_limit: HangLimit,
    waker: Waker,
    is_requested: AtomicBool,
}

impl Heartbeat {
    /// `waker` must wake the thread, so that it calls `beat`.
    pub fn start(hang_limit: HangLimit, waker: Waker) -> Self {
        let watched = Arc::new(Watched {
            name: super::current_name(),
            id: gettid(),
            hang_limit,
            waker,
            is_requested: AtomicBool::new(false),
        });
        CURRENT.set(Arc::downgrade(&watched));
        entries().push(Entry {
            thread: Arc::downgrade(&watched),
            stall: Stall::default(),
        });
        Self(watched)
    }

    /// Call this once per loop iteration. It costs one load, unless a heartbeat was requested.
    #[inline]
    pub fn beat(&self) {
        if self.0.is_requested.load(Relaxed) {
            self.answer();
        }
    }

    #[cold]
    fn answer(&self) {
        #[cfg(debug_assertions)]
        super::fault_injection::inject(&self.0.name);
        self.0.is_requested.store(false, Relaxed);
        // The cipher spills keys to the stack, and this is the only call that an idle lane makes.
        secrets::wipe_stack();
    }
}

/// Sends a heartbeat from inside a job of unbounded length, if this thread is watched.
pub fn note_progress() {
    if let Some(watched) = CURRENT.with_borrow(Weak::upgrade) {
        Heartbeat(watched).beat();
    }
}

/// Starts the watchdog, which calls `on_hang` with a hung thread's name and limit.
pub fn start(
    limit: Duration,
    on_hang: impl Fn(&str, Duration) + Send + 'static,
) -> Result<(), Error> {
    let watch = move || {
        loop {
            thread::sleep(limit / ROUNDS);
            #[cfg(debug_assertions)]
            super::fault_injection::read_script();
            if let Some(thread) = check_all(limit) {
                on_hang(&thread.name, limit * thread.hang_limit as u32);
            }
        }
    };
    super::spawn("watchdog", Role::PLAIN, watch).map(drop)
}

fn entries() -> MutexGuard<'static, Vec<Entry>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Entry {
    thread: Weak<Watched>,
    stall: Stall,
}

/// Checks all threads once, and returns one that has hung.
fn check_all(limit: Duration) -> Option<Arc<Watched>> {
    let (mut all, round) = (entries(), limit / ROUNDS);
    all.retain(|entry| entry.thread.strong_count() > 0);
    let mut stalled = Vec::new();
    for Entry { thread, stall } in all.iter_mut() {
        let Some(thread) = thread.upgrade() else {
            continue;
        };
        if thread.is_requested.swap(true, Relaxed) {
            let activity = stall.observe(Sample::of(thread.id), round);
            stalled.push((thread, stall, activity));
        } else {
            *stall = Stall::default();
            thread.waker.wake_by_ref();
        }
    }
    let is_any_starved =
        (stalled.iter()).any(|(.., activity)| matches!(activity, Activity::Starved(_)));
    stalled.into_iter().find_map(|(thread, stall, activity)| {
        stall.charged += activity.charge(is_any_starved, round);
        (stall.charged >= limit * thread.hang_limit as u32).then_some(thread)
    })
}

#[derive(Default)]
struct Stall {
    charged: Duration,
    /// The thread's CPU time at the previous round.
    cpu_time: Option<Duration>,
}

/// A thread's state during the last round, with the CPU time that it got.
#[derive(Clone, Copy)]
enum Activity {
    Running(Duration),
    Starved(Duration),
    Blocked,
}

impl Stall {
    /// Without a sample, as when /proc is not mounted, the whole round is charged.
    fn observe(&mut self, sample: Option<Sample>, round: Duration) -> Activity {
        let Some(Sample {
            is_runnable,
            cpu_time,
        }) = sample
        else {
            return Activity::Blocked;
        };
        let before = self.cpu_time.replace(cpu_time).unwrap_or(cpu_time);
        // A virtual machine that was paused may report the pause as CPU time, hence the cap.
        match cpu_time.saturating_sub(before).min(round) {
            _ if !is_runnable => Activity::Blocked,
            ran if ran < round / STARVED_BELOW => Activity::Starved(ran),
            ran => Activity::Running(ran),
        }
    }
}

impl Activity {
    fn charge(self, is_any_starved: bool, round: Duration) -> Duration {
        match self {
            Self::Starved(ran) => ran,
            // This thread may be waiting for the starved one.
            _ if is_any_starved => Duration::ZERO,
            Self::Running(ran) => ran,
            Self::Blocked => round,
        }
    }
}

/// The scheduler's view of a thread.
struct Sample {
    is_runnable: bool,
    cpu_time: Duration,
}

impl Sample {
    fn of(thread: Pid) -> Option<Self> {
        let path = format!("/proc/self/task/{}/stat", thread.as_raw_nonzero());
        let line = fs::read_to_string(path).ok()?;
        let mut fields = line.rsplit_once(") ")?.1.split(' ');
        let is_runnable = fields.next()? == "R";
        let user_and_system = fields.skip(10).take(2).map(|it| it.parse::<u64>().ok());
        // SAFETY: `sysconf` only reads a value. (rustix would need /proc/self/auxv, which a
        // non-dumpable process cannot open.)
        let hertz = unsafe { libc::sysconf(libc::_SC_CLK_TCK) };
        let cpu_time = Duration::from_secs(user_and_system.sum::<Option<u64>>()?)
            .checked_div(hertz.try_into().ok()?)?;
        Some(Self {
            is_runnable,
            cpu_time,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unresponsive_thread_is_not_charged_for_waiting_for_a_cpu() {
        let (ms, round) = (Duration::from_millis, Duration::from_secs(3));
        for (is_runnable, ran, is_another_starved, charge) in [
            (true, 3000, false, 3000),
            (true, 1000, false, 1000),
            (true, 600_000, false, 3000),
            (true, 0, true, 0),
            (true, 20, true, 20),
            (true, 3000, true, 0),
            (false, 0, false, 3000),
            (false, 0, true, 0),
        ] {
            let sample = |cpu_time| {
                Some(Sample {
                    is_runnable,
                    cpu_time,
                })
            };
            let mut stall = Stall::default();
            stall.observe(sample(ms(70_000)), round);
            let activity = stall.observe(sample(ms(70_000 + ran)), round);
            let charged = activity.charge(is_another_starved, round);
            assert_eq!(charged, ms(charge), "{is_runnable} {ran}");
        }
    }
}

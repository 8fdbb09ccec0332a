//! Notices a thread that hangs.
//!
//! Ten times within the limit, each watched thread is woken and asked for a beat. One that stays
//! silent is charged only with time that was its own: what it ran, or spent blocked. Waiting for a
//! CPU costs nothing. Nor does a stop or a suspend, which the watchdog sleeps through too.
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
/// A thread that wants a CPU, and gets less than this part of one, is starved.
const STARVED_BELOW: u32 = 10;
/// A thread without a waker beats at least this often.
pub const UNASKED_BEAT: Duration = Duration::from_secs(2);

static WATCHED: Mutex<Vec<Patient>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: RefCell<Weak<Watched>> = const { RefCell::new(Weak::new()) };
}

/// In multiples of the limit.
#[derive(Clone, Copy)]
pub enum Patience {
    /// A turn takes microseconds.
    Packets = 1,
    /// One step may change the key for a million peers, or wait for a driver that resets its NIC.
    LongJobs = 4,
}

/// The thread that has made it is watched until it is dropped.
pub struct Pulse(Arc<Watched>);

struct Watched {
    name: String,
    id: Pid,
    patience: Patience,
    waker: Waker,
    is_asked: AtomicBool,
}

impl Pulse {
    /// `waker` makes the thread beat.
    pub fn start(patience: Patience, waker: Waker) -> Self {
        let watched = Arc::new(Watched {
            name: super::current_name(),
            id: gettid(),
            patience,
            waker,
            is_asked: AtomicBool::new(false),
        });
        OWN.set(Arc::downgrade(&watched));
        patients().push(Patient {
            thread: Arc::downgrade(&watched),
            silence: Silence::default(),
        });
        Self(watched)
    }

    /// To be called between two turns or jobs. Unless the thread has been asked, it costs one load.
    #[inline]
    pub fn beat(&self) {
        if self.0.is_asked.load(Relaxed) {
            self.answer();
        }
    }

    #[cold]
    fn answer(&self) {
        #[cfg(debug_assertions)]
        super::rehearsal::play(&self.0.name);
        self.0.is_asked.store(false, Relaxed);
        // The cipher spills keys there, and this is the one call that even an idle lane makes.
        secrets::wipe_stack();
    }
}

/// A beat from within a job whose length the user decides, if this thread is watched.
pub fn note_progress() {
    if let Some(watched) = OWN.with_borrow(Weak::upgrade) {
        Pulse(watched).beat();
    }
}

/// Calls `on_hang` with a thread's name and its limit, once it has been silent for that long.
pub fn start(
    limit: Duration,
    on_hang: impl Fn(&str, Duration) + Send + 'static,
) -> Result<(), Error> {
    let watch = move || {
        loop {
            thread::sleep(limit / ROUNDS);
            #[cfg(debug_assertions)]
            super::rehearsal::read_script();
            if let Some(thread) = make_round(limit) {
                on_hang(&thread.name, limit * thread.patience as u32);
            }
        }
    };
    super::spawn("watchdog", Role::PLAIN, watch).map(drop)
}

fn patients() -> MutexGuard<'static, Vec<Patient>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Patient {
    thread: Weak<Watched>,
    silence: Silence,
}

/// Returns a thread that hangs.
fn make_round(limit: Duration) -> Option<Arc<Watched>> {
    let (mut all, round) = (patients(), limit / ROUNDS);
    all.retain(|patient| patient.thread.strong_count() > 0);
    let mut silent = Vec::new();
    for Patient { thread, silence } in all.iter_mut() {
        let Some(thread) = thread.upgrade() else {
            continue;
        };
        if thread.is_asked.swap(true, Relaxed) {
            let doing = silence.observe(Sample::of(thread.id), round);
            silent.push((thread, silence, doing));
        } else {
            *silence = Silence::default();
            thread.waker.wake_by_ref();
        }
    }
    let is_any_starved = (silent.iter()).any(|(.., doing)| matches!(doing, Doing::Starved(_)));
    silent.into_iter().find_map(|(thread, silence, doing)| {
        silence.charged += doing.charge(is_any_starved, round);
        (silence.charged >= limit * thread.patience as u32).then_some(thread)
    })
}

#[derive(Default)]
struct Silence {
    charged: Duration,
    /// As at the last round.
    has_run: Option<Duration>,
}

/// In the last round, with the time that it ran.
#[derive(Clone, Copy)]
enum Doing {
    Running(Duration),
    Starved(Duration),
    Blocked,
}

impl Silence {
    /// Without a sample, as without /proc, all time counts.
    fn observe(&mut self, sample: Option<Sample>, round: Duration) -> Doing {
        let Some(Sample { wants_cpu, has_run }) = sample else {
            return Doing::Blocked;
        };
        let before = self.has_run.replace(has_run).unwrap_or(has_run);
        // A virtual machine that was paused may book that time as run.
        match has_run.saturating_sub(before).min(round) {
            _ if !wants_cpu => Doing::Blocked,
            ran if ran < round / STARVED_BELOW => Doing::Starved(ran),
            ran => Doing::Running(ran),
        }
    }
}

impl Doing {
    fn charge(self, is_any_starved: bool, round: Duration) -> Duration {
        match self {
            Self::Starved(ran) => ran,
            // It may be waiting for that one.
            _ if is_any_starved => Duration::ZERO,
            Self::Running(ran) => ran,
            Self::Blocked => round,
        }
    }
}

/// The scheduler's view of a thread.
struct Sample {
    wants_cpu: bool,
    has_run: Duration,
}

impl Sample {
    fn of(thread: Pid) -> Option<Self> {
        let path = format!("/proc/self/task/{}/stat", thread.as_raw_nonzero());
        let line = fs::read_to_string(path).ok()?;
        let mut fields = line.rsplit_once(") ")?.1.split(' ');
        let wants_cpu = fields.next()? == "R";
        let user_and_system = fields.skip(10).take(2).map(|it| it.parse::<u64>().ok());
        // SAFETY: it only reads a setting. rustix would need /proc/self/auxv, which is closed to us.
        let hertz = unsafe { libc::sysconf(libc::_SC_CLK_TCK) };
        let has_run = Duration::from_secs(user_and_system.sum::<Option<u64>>()?)
            .checked_div(hertz.try_into().ok()?)?;
        Some(Self { wants_cpu, has_run })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_thread_is_charged_only_with_time_of_its_own() {
        let (ms, round) = (Duration::from_millis, Duration::from_secs(3));
        for (wants_cpu, ran, is_another_starved, charge) in [
            (true, 3000, false, 3000),
            (true, 1000, false, 1000),
            (true, 600_000, false, 3000),
            (true, 0, true, 0),
            (true, 20, true, 20),
            (true, 3000, true, 0),
            (false, 0, false, 3000),
            (false, 0, true, 0),
        ] {
            let sample = |has_run| Some(Sample { wants_cpu, has_run });
            let mut silence = Silence::default();
            silence.observe(sample(ms(70_000)), round);
            let doing = silence.observe(sample(ms(70_000 + ran)), round);
            let charged = doing.charge(is_another_starved, round);
            assert_eq!(charged, ms(charge), "{wants_cpu} {ran}");
        }
    }
}

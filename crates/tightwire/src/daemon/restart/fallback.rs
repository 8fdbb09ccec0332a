//! Keeps the tunnels up if the process's new program fails or crashes before it has the sessions.
//!
//! The stand-in still forwards then, and the program has worked only with duplicates of what it has
//! inherited. So it calls `execve` again, which also frees whatever the failed start has taken.
//!
//! | Attempt | Program | `[dataplane]` |
//! |---|---|---|
//! | 0 | new | new |
//! | 1 | old | old |
//! | 2, 4, … | new | one lane, and no ports |
//! | 3, 5, … | old | one lane, and no ports |

use std::os::fd::BorrowedFd;
use std::time::Duration;

use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use tightwire_config::{Dataplane, Threading};
use tightwire_sandbox::exec::{self, Rescue};
use tightwire_sys::{Error, PollSet};

use super::handover::Written;
use super::{Descriptors, Fd, Memfd};
use crate::daemon::systemd;
use crate::{Failure, log};

/// After these attempts each kind has failed once, so only a shortage that passes can help.
const QUICK_ATTEMPTS: u32 = 4;
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Programs {
    pub new: Fd,
    pub old: Fd,
}

/// One start of the process's next program. An older or a later release may read this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Attempt {
    number: u32,
    /// Why the first attempt has failed.
    failure: Option<Failure>,
}

/// What the next attempt needs. Dropping it gives that up, and wipes the handover.
pub(super) struct Fallback {
    /// This field is first, since it refers to the others.
    _rescue: Rescue,
    attempt: Attempt,
    programs: Programs,
    memfd: Memfd,
    originals: Descriptors,
}

impl Attempt {
    /// Exits if neither program can be run. The host then stays as after a crash.
    pub fn make(mut self, programs: Programs, written: &Written) -> ! {
        for _ in 0..QUICK_ATTEMPTS {
            let os = written.for_process(self.program(programs), &self).exec();
            let failure = Failure::from(Error::system("replace the program", &os));
            log::log_fatal(&failure.to_string());
            self = self.after(failure);
        }
        signal_hook::low_level::exit(1)
    }

    /// Pauses after many failures. Returns false if the stand-in has ended, or the process is to stop.
    pub fn is_worthwhile(&self, stand_in: BorrowedFd<'_>) -> bool {
        if self.number < QUICK_ATTEMPTS {
            return true;
        }
        // The stand-in sends nothing unasked, so its channel is readable only once it has ended.
        let mut poll = PollSet::default();
        let entry = poll.add(&stand_in);
        poll.wait(Some(PAUSE));
        // systemd's watchdog would end the unit, and with it the stand-in, which still forwards.
        systemd::notify(NotifyState::Watchdog);
        !poll.is_ready(entry) && !exec::is_pending(&[SIGTERM, SIGINT, SIGUSR1])
    }

    pub fn dataplane(&self, new: Dataplane, old: Dataplane) -> Dataplane {
        match self.number {
            0 => new,
            1 => old,
            _ => Dataplane {
                threading: Threading::Single,
                lanes: Some(1),
                ..Dataplane::default()
            },
        }
    }

    /// What the client is told if this attempt succeeds.
    pub fn outcome(&self) -> Result<(), Failure> {
        let Some(Failure { cause, cure }) = &self.failure else {
            return Ok(());
        };
        let state = match self.number {
            1 => "the old program goes on with the old [dataplane]",
            _ if self.runs_old_program() => "the old program goes on with one lane and no ports",
            _ => "the new program goes on with one lane and no ports",
        };
        let cause = format_args!("{cause}, so {state}");
        Err(Failure::with_optional_cure(cause, cure.as_deref()))
    }

    fn after(&self, failure: Failure) -> Self {
        Self {
            number: self.number.saturating_add(1),
            failure: self.failure.clone().or(Some(failure)),
        }
    }

    fn runs_old_program(&self) -> bool {
        self.number % 2 == 1
    }

    fn program(&self, programs: Programs) -> Fd {
        match self.runs_old_program() {
            true => programs.old,
            false => programs.new,
        }
    }
}

impl Fallback {
    /// From now on a crash leads to the next attempt.
    pub fn arm(attempt: Attempt, programs: Programs, memfd: Memfd, originals: Descriptors) -> Self {
        let crashed = attempt.after(Failure::new(
            "the new program has crashed as it started",
            "the log may have the cause",
        ));
        let written = Written {
            memfd: &memfd,
            descriptors: &originals,
        };
        Self {
            _rescue: Rescue::arm(written.for_process(crashed.program(programs), &crashed)),
            attempt,
            programs,
            memfd,
            originals,
        }
    }

    pub fn descriptors(&self) -> Result<Descriptors, Failure> {
        self.originals.duplicate()
    }

    pub fn take(&self, failure: Failure) -> ! {
        log::log_fatal(&format!("cannot take over from the stand-in: {failure}"));
        let written = Written {
            memfd: &self.memfd,
            descriptors: &self.originals,
        };
        self.attempt.after(failure).make(self.programs, &written)
    }
}

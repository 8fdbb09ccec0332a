//! Turns signals into requests to the supervisor.

use std::ffi::c_int;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam::channel::Sender;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::{Handle, Signals};
use tightwire_sandbox::exec;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::Context;

use super::Request;
use crate::Failure;
use crate::daemon::hooks;

const SIGNALS: [c_int; 4] = [SIGTERM, SIGINT, SIGUSR1, SIGHUP];

#[derive(Clone)]
pub struct SignalThread {
    handle: Handle,
    thread: Arc<JoinHandle<()>>,
}

impl SignalThread {
    pub fn start(supervisor: Sender<Request>) -> Result<Self, Failure> {
        let mut signals = Signals::new(SIGNALS).to("catch signals")?;
        let handle = signals.handle();
        let send = move |signal| {
            if signal != SIGHUP {
                hooks::note_stop_signal();
            }
            let _ = supervisor.send(Request::Signal(signal));
        };
        let forward = move || {
            signals.forever().for_each(&send);
            signals.pending().for_each(&send);
        };
        let thread = Arc::new(threads::spawn("signals", Role::PLAIN, forward)?);
        Ok(Self { handle, thread })
    }

    /// Further signals stay pending for the calling thread, and so for the program that it runs next.
    /// The thread ends once it has queued the earlier ones.
    pub(super) fn stop(&self) {
        exec::keep_pending(&SIGNALS);
        self.handle.close();
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }
}

/// The signals are blocked during a restart. Each thread that starts programs must call this
/// afterwards, since they inherit its mask.
pub fn unblock_signals() {
    exec::set_blocked(&SIGNALS, false);
}

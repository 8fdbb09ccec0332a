//! Keeps new clients in their sockets' backlogs during a restart, where the next program finds them.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long closing waits for the clients that are being served. Traffic does not wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

/// For the clients of `wg`, who change the settings that a restart passes on first.
pub static WG: Gate = Gate::new();
/// For commands and scrapes.
pub static OTHERS: Gate = Gate::new();

pub struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    is_closed: bool,
    clients: usize,
}

/// A client is being served until this is dropped.
pub struct Pass(&'static Gate);

/// The gate opens when this is dropped.
pub struct Closed(&'static Gate);

impl Gate {
    const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                is_closed: false,
                clients: 0,
            }),
            changed: Condvar::new(),
        }
    }

    /// Waits while the gate is closed.
    pub fn enter(&'static self) -> Pass {
        let state = self.changed.wait_while(self.state(), |it| it.is_closed);
        state.unwrap_or_else(PoisonError::into_inner).clients += 1;
        Pass(self)
    }

    /// Waits for the clients to leave.
    pub fn close(&'static self) -> Closed {
        let mut state = self.state();
        state.is_closed = true;
        drop((self.changed).wait_timeout_while(state, PATIENCE, |it| it.clients > 0));
        Closed(self)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.change(|state| state.clients -= 1);
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.change(|state| state.is_closed = false);
    }
}

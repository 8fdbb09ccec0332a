//! Sends the gateway's state to systemd. Without systemd, these functions do nothing.

use std::thread;

use sd_notify::NotifyState;
use tightwire_sandbox::threads::{self, Role};

use super::control::ControlHandle;
use crate::Failure;

pub fn notify(state: NotifyState) {
    let now = NotifyState::monotonic_usec_now();
    let states: Vec<_> = [state].into_iter().chain(now).collect();
    if let Err(error) = sd_notify::notify(&states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Pings systemd's watchdog for as long as the control thread and every lane answer.
pub fn feed_watchdog(handle: ControlHandle) -> Result<(), Failure> {
    let Some(timeout) = sd_notify::watchdog_enabled() else {
        return Ok(());
    };
    let feed = move || {
        while let Some(are_alive) = handle.call(|control| control.gather().is_ok()) {
            if are_alive {
                notify(NotifyState::Watchdog);
            }
            thread::sleep(timeout / 4);
        }
    };
    threads::spawn("systemd", Role::PLAIN, feed)?;
    Ok(())
}

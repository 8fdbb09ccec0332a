//! Sends the gateway's state to systemd. Without systemd, these functions do nothing.

use std::thread;
use std::time::Duration;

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

/// Feeds the watchdog, and lets it wait this much longer than usual from now on.
pub fn extend_watchdog(extra: Duration) {
    if let Some(timeout) = sd_notify::watchdog_enabled() {
        let micros = (timeout + extra).as_micros().try_into();
        notify(NotifyState::WatchdogUsec(micros.unwrap_or(u32::MAX)));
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

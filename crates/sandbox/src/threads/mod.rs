//! Starts the daemon's threads, each with the least privilege that it needs.

#[cfg(debug_assertions)]
mod fault_injection;
mod filter;
mod role;
pub mod watchdog;

use std::sync::mpsc;
use std::thread::{self, Builder, JoinHandle};

pub use role::Role;

use crate::secrets::Mapping;
use tightwire_sys::{Context, Error};

const STACK_BYTES: usize = 2 << 20;
/// Room for the signal stack that a new thread maps. The standard library panics without it.
const HEADROOM: usize = 512 << 10;

/// The current thread's name in messages.
pub fn current_name() -> String {
    match thread::current().name() {
        Some("main") | None => "control".into(),
        Some(name) => name.into(),
    }
}

/// Starts a thread, and returns once it has dropped its privileges to `role`.
pub fn spawn<T: Send + 'static>(
    name: &str,
    role: Role,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    spawn_prepared(name, move || role.assume(), work)
}

/// Starts a thread, and returns once it has run `prepare`.
pub fn spawn_prepared<T: Send + 'static>(
    name: &str,
    prepare: impl FnOnce() + Send + 'static,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let (preparing, prepared) = mpsc::channel::<()>();
    let thread = spawn_inheriting(name, move || {
        prepare();
        drop(preparing);
        work()
    })?;
    let _ = prepared.recv();
    Ok(thread)
}

/// Starts a thread that inherits the current thread's role.
pub fn spawn_inheriting<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES);
    let room = Mapping::new(STACK_BYTES + HEADROOM).map(drop);
    let spawned = room.and_then(|()| builder.spawn(work));
    spawned
        .to(format_args!("start the thread {name}"))
        .map_err(|error| match error.help() {
            Some(_) => error,
            None => error.with_cure(
                "raise the limit on threads (`ulimit -u`, TasksMax) or on memory (`ulimit -v`)",
            ),
        })
}

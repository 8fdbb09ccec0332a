//! The daemon's threads: each starts with the least that it needs, and is watched if it must not
//! hang.

mod filter;
#[cfg(debug_assertions)]
mod rehearsal;
mod role;
pub mod watchdog;

use std::sync::mpsc;
use std::thread::{self, Builder, JoinHandle};

pub use role::Role;

use crate::secrets::Mapping;
use tightwire_sys::{Context, Error};

const STACK_BYTES: usize = 2 << 20;
/// For what a new thread maps by itself. The standard library panics if that fails.
const ELBOW_ROOM: usize = 512 << 10;

/// As messages call this thread.
pub fn current_name() -> String {
    match thread::current().name() {
        Some("main") | None => "control".into(),
        Some(name) => name.into(),
    }
}

/// Returns once the thread has taken on its role.
pub fn spawn<T: Send + 'static>(
    name: &str,
    role: Role,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    spawn_prepared(name, move || role.assume(), work)
}

/// Returns once the thread has run `prepare`.
pub fn spawn_prepared<T: Send + 'static>(
    name: &str,
    prepare: impl FnOnce() + Send + 'static,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let (preparing, prepared) = mpsc::channel::<()>();
    let thread = spawn_alike(name, move || {
        prepare();
        drop(preparing);
        work()
    })?;
    let _ = prepared.recv();
    Ok(thread)
}

/// The thread has the role of this one.
pub fn spawn_alike<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES);
    let room = Mapping::new(STACK_BYTES + ELBOW_ROOM).map(drop);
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

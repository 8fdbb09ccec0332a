//! Faults on demand, for the tests. Release builds have none of this.
//!
//! `TIGHTWIRE_REHEARSAL` names a file. Once that says `panic`, `spin` or `block` and a thread's
//! name, the thread does so at its next beat.

use std::sync::OnceLock;
use std::{env, fs, hint, thread};

static SCRIPT: OnceLock<String> = OnceLock::new();

/// On the watchdog's thread, since a lane can open no file.
pub(super) fn read_script() {
    if let Some(path) = env::var_os("TIGHTWIRE_REHEARSAL")
        && let Ok(script) = fs::read_to_string(path)
        && !script.is_empty()
    {
        SCRIPT.get_or_init(|| script);
    }
}

pub(super) fn play(own_name: &str) {
    let script = SCRIPT.get().and_then(|it| it.trim().split_once(' '));
    while let Some((fault, _)) = script.filter(|&(_, name)| name == own_name) {
        match fault {
            "spin" => hint::spin_loop(),
            "block" => thread::park(),
            _ => panic!("a rehearsal"),
        }
    }
}

//! Fault injection for the tests, in debug builds only.
//!
//! `TIGHTWIRE_INJECT_FAULT` names a file. Once the file holds `panic`, `spin` or `block` and a
//! thread's name, that thread does so at its next heartbeat.

use std::sync::OnceLock;
use std::{env, fs, hint, thread};

static SCRIPT: OnceLock<String> = OnceLock::new();

/// Runs on the watchdog's thread, since a lane cannot open files.
pub(super) fn read_script() {
    if let Some(path) = env::var_os("TIGHTWIRE_INJECT_FAULT")
        && let Ok(script) = fs::read_to_string(path)
        && !script.is_empty()
    {
        SCRIPT.get_or_init(|| script);
    }
}

pub(super) fn inject(own_name: &str) {
    let script = SCRIPT.get().and_then(|it| it.trim().split_once(' '));
    while let Some((fault, _)) = script.filter(|&(_, name)| name == own_name) {
        match fault {
            "spin" => hint::spin_loop(),
            "block" => thread::park(),
            _ => panic!("an injected fault"),
        }
    }
}

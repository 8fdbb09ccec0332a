//! The daemon's log.

use std::io::{self, IsTerminal};

pub fn start() {
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // The journal adds its own time.
    if io::stderr().is_terminal() || std::env::var_os("JOURNAL_STREAM").is_none() {
        log.init();
    } else {
        log.without_time().init();
    }
}

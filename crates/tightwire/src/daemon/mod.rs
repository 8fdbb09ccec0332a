//! `up`: the gateway itself.
//!
//! The main thread starts the lanes and their workers, and then becomes the control thread. All other
//! threads only wait for something slow (a signal, a client, a name server) and post it a message.

mod advice;
mod control;
mod firewall;
mod lane_threads;
mod mailbox;
mod overflows;
mod peer_routes;
mod repairs;
mod report;
mod resolver;
mod router;
mod start;
mod threads;
mod tunnel;

use std::path::PathBuf;
use std::{panic, process};

use tightwire_config::Overrides;

use crate::{Failure, log};

pub fn run(files: &[PathBuf], overrides: &Overrides) -> Result<(), Failure> {
    let config = tightwire_config::load(files, overrides)?;
    if config.tunnels.is_empty() {
        return Err(Failure::new(
            "no file has an [interface] section, so there is no tunnel to run",
            "name a tunnel's file too",
        ));
    }
    log::start();
    abort_on_panic();
    start::start(config)?.run()
}

/// A gateway that has lost a thread must not stay half alive, however it was built.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::abort();
    }));
}

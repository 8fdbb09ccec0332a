//! `tightwire up`: the running gateway.
//!
//! The main thread starts the lanes and crypto workers ([`start`]), and then becomes the control
//! thread, whose event loop is in [`control`]. The [`supervisor`] thread does what may take long:
//! it runs hooks, reads files, and stops tunnels. All other threads wait for something slow (a
//! signal, a client, a name server, a disk), and pass their results to one of these two.
//!
//! A program that takes over in a [`restart`] begins at [`resume`] instead of [`run`].

mod advice;
pub mod caller;
mod control;
mod explain;
mod flows;
pub mod hooks;
mod layout;
mod merging;
mod missing;
pub mod offload;
mod pacing;
pub mod placement;
mod probe;
mod restart;
mod safeguards;
pub mod saved;
mod server;
pub mod service;
mod sources;
mod start;
mod supervisor;
mod systemd;

use std::sync::Arc;
use std::thread::JoinHandle;

use control::Control;
pub use layout::Layout;
use restart::Program;
pub use restart::{is_restarting, resume};
pub use safeguards::{exit_out_of_memory, protect_memory};
pub use sources::Sources;
use start::Threads;
pub use start::insisted_mode;
use supervisor::{Beginning, ManagedTunnel, StopReason, Supervisor};
use tightwire_config::{self as config, Config};
use tightwire_dataplane::TunnelId;
use tightwire_sandbox::secrets;

use crate::{Failure, log};

/// The control thread's state, and the supervisor's thread.
type Launched = (Control, JoinHandle<Result<(), Failure>>);

pub fn run(sources: Sources) -> Result<(), Failure> {
    let config = secrets::with_stack_wipe(|| config::load(&sources.files, &sources.overrides))?;
    if config.tunnels.is_empty() {
        return Err(Failure::new(
            "no file has an [interface] section, so there is no tunnel to run",
            "name a tunnel's file too",
        ));
    }
    serve(|| launch(config, sources, Box::new(|| {})))
}

/// Runs a tunnel without a file, for another program to set up. The files have the process's settings.
pub fn run_blank(
    tunnel: config::Tunnel,
    sources: Sources,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(), Failure> {
    let config = Config {
        tunnels: vec![tunnel],
        ..config::load(&sources.files, &sources.overrides)?
    };
    serve(|| launch(config, sources, Box::new(on_ready)))
}

/// `launch` returns once the gateway forwards, and this thread has only the control thread's
/// privileges.
fn serve(launch: impl FnOnce() -> Result<Launched, Failure>) -> Result<(), Failure> {
    crate::api::keep_spare_descriptor();
    log::start();
    safeguards::abort_on_thread_failure()?;
    let (control, supervisor) = secrets::with_stack_wipe(launch)?;
    control.run();
    // A panic would have ended the process.
    supervisor.join().unwrap_or(Ok(()))
}

fn launch(
    config: Config,
    sources: Sources,
    on_ready: Box<dyn FnOnce() + Send>,
) -> Result<Launched, Failure> {
    config.warnings.iter().for_each(|it| tracing::warn!("{it}"));
    let (threads, channels) = Threads::start()?;
    // Moving a tunnel leaves its key on the stack, where a struct's padding could pick it up.
    let files: Vec<_> =
        secrets::with_stack_wipe(|| config.tunnels.into_iter().map(Arc::new).collect());
    let mut tunnels = Vec::new();
    for (file, id) in files.into_iter().zip((0..).map(TunnelId)) {
        let claim = threads.server.serve_commands(id, &file.name)?;
        tunnels.push(ManagedTunnel::new(id, file, Some(claim)));
    }

    let process = (config.dataplane, config.metrics);
    let started = start::start(&mut tunnels, process.clone(), &threads.server, channels);
    let (control, metrics) = match started {
        Ok(started) => started,
        Err(failure) => {
            for tunnel in tunnels {
                let undone = tunnel.finish_stop(StopReason::FailedStart);
                undone.unwrap_or_else(|it| tracing::warn!("{it}"));
            }
            return Err(failure);
        }
    };
    let program = Program::current();
    let supervisor = Supervisor::new(&threads, tunnels, sources, process, metrics, program);
    let thread = threads.supervise(supervisor, Beginning::Start(on_ready));
    Ok((control, thread))
}

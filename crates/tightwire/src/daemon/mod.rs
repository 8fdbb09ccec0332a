//! `tightwire up`: the running gateway.
//!
//! The main thread starts the lanes and crypto workers ([`start`]), and then becomes the control
//! thread, whose event loop is in [`control`]. The [`supervisor`] thread does what may take long:
//! it runs hooks, reads files, and stops tunnels. All other threads wait for something slow (a
//! signal, a client, a name server, a disk), and pass their results to one of these two.

mod advice;
mod control;
mod explain;
mod flows;
pub mod hooks;
mod layout;
mod missing;
pub mod offload;
pub mod placement;
mod probe;
mod safeguards;
pub mod saved;
mod server;
mod start;
mod supervisor;
mod systemd;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use control::{Channels, Control, ControlHandle};
use crossbeam::channel;
pub use layout::Layout;
pub use safeguards::{exit_out_of_memory, protect_memory};
use server::ControlServer;
pub use start::insisted_mode;
use supervisor::{ManagedTunnel, Sources, StopReason, Supervisor};
use tightwire_config::{self as config, Config, Overrides};
use tightwire_dataplane::TunnelId;
use tightwire_device::blank_tunnel;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{Role, spawn};
use tightwire_sys::EventFd;

use crate::api::control_socket;
use crate::{Failure, log};

pub fn run(files: &[PathBuf], overrides: &Overrides) -> Result<(), Failure> {
    let config = secrets::with_stack_wipe(|| config::load(files, overrides))?;
    if config.tunnels.is_empty() {
        return Err(Failure::new(
            "no file has an [interface] section, so there is no tunnel to run",
            "name a tunnel's file too",
        ));
    }
    let sources = Sources {
        files: files.into(),
        overrides: overrides.clone(),
        wg_quick: None,
    };
    serve(config, sources, || {})
}

/// Runs a tunnel without settings, for wg-quick to set up. `files` have the process's settings.
pub fn run_blank(
    name: &str,
    files: &[PathBuf],
    wg_quick: Option<OwnedFd>,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(), Failure> {
    let config = Config {
        tunnels: vec![blank_tunnel(name)],
        ..config::load(files, &Overrides::default())?
    };
    let sources = Sources {
        wg_quick,
        ..Sources::default()
    };
    serve(config, sources, on_ready)
}

fn serve(
    config: Config,
    sources: Sources,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(), Failure> {
    log::start();
    safeguards::abort_on_thread_failure()?;
    let (control, supervisor) = secrets::with_stack_wipe(|| launch(config, sources, on_ready))?;
    control.run();
    // A panic would have ended the process.
    supervisor.join().unwrap_or(Ok(()))
}

/// Returns once the gateway forwards, and this thread has only the control thread's privileges.
fn launch(
    config: Config,
    sources: Sources,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(Control, JoinHandle<Result<(), Failure>>), Failure> {
    config.warnings.iter().for_each(|it| tracing::warn!("{it}"));
    let waker = EventFd::new()?;
    let (handle, jobs) = ControlHandle::new(Arc::clone(&waker));
    let (supervisor, requests) = channel::bounded(supervisor::CAPACITY);
    supervisor::forward_signals(supervisor.clone())?;
    let server = ControlServer::new(handle, supervisor.clone());
    let channels = Channels {
        waker,
        jobs,
        supervisor,
    };
    // Moving a tunnel leaves its key on the stack, where a struct's padding could pick it up.
    let files: Vec<_> =
        secrets::with_stack_wipe(|| config.tunnels.into_iter().map(Arc::new).collect());
    let mut tunnels = Vec::new();
    for (file, id) in files.into_iter().zip((0..).map(TunnelId)) {
        let claim = server.serve_commands(id, &file.name)?;
        tunnels.push(ManagedTunnel::new(id, file, claim));
    }
    // The thread is started now, because nothing may fail once the start has succeeded.
    let (sender, receiver) = channel::bounded::<Supervisor>(1);
    let supervise = move || receiver.recv().map_or(Ok(()), |it| it.run(on_ready));
    let thread = spawn("keeper", Supervisor::role(&tunnels), supervise)?;

    let process = (config.dataplane, config.metrics);
    let control = match start::start(&mut tunnels, process.clone(), &server, channels) {
        Ok(control) => control,
        Err(failure) => {
            for tunnel in tunnels {
                let undone = tunnel.finish_stop(StopReason::FailedStart);
                undone.unwrap_or_else(|it| tracing::warn!("{it}"));
            }
            return Err(failure);
        }
    };
    let has_ports = process.0.auto_ports || !process.0.ports.is_empty();
    let role = Role::of_control(has_ports).with_access_to(control_socket::DIRECTORY);
    role.assume();
    safeguards::missing().for_each(|it| tracing::warn!("{it}"));
    server.is_running.store(true, Ordering::Release);
    let _ = sender.send(Supervisor {
        server,
        requests,
        tunnels,
        sources,
        process,
    });
    Ok((control, thread))
}

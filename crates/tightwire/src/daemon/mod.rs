//! `up`: the gateway itself.
//!
//! The main thread starts the lanes and their workers, and then becomes the control thread. The
//! keeper runs hooks and reads files. All other threads only wait for something slow (a signal, a
//! client, a name server, a disk), and hand those two their work.

mod advice;
pub mod change;
mod control;
mod explain;
mod firewall;
pub mod hooks;
mod lane_threads;
mod layout;
mod loops;
mod mailbox;
mod peer_routes;
pub mod placement;
mod repairs;
mod report;
mod requests;
mod resolver;
mod router;
mod safeguards;
pub mod saved;
mod start;
mod supervisor;
mod systemd;
mod tunnel;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use control::Control;
use crossbeam::channel;
pub use layout::Layout;
use mailbox::Mailbox;
use requests::Desk;
pub use safeguards::{end_for_want_of_memory, hide_memory};
pub use start::insisted_mode;
use supervisor::{End, Keeper, Kept, Sources};
use tightwire_config::{self as config, Config, Overrides};
use tightwire_dataplane::TunnelId;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{Role, spawn};
use tightwire_sys::EventFd;

use crate::api::control_socket;
use crate::{Failure, log};

pub fn run(files: &[PathBuf], overrides: &Overrides) -> Result<(), Failure> {
    let config = secrets::without_traces(|| config::load(files, overrides))?;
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

/// Runs a device for wg-quick to set up. `files` have the process's settings.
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

pub fn blank_tunnel(name: &str) -> config::Tunnel {
    config::Tunnel {
        name: name.into(),
        file: PathBuf::new(),
        format: config::Format::WgQuick,
        private_key: None,
        listen_port: None,
        addresses: Vec::new(),
        mtu: None,
        table: config::Table::Off,
        fwmark: None,
        // The device then outlasts a crash with wg-quick's routes, and drops their packets.
        leak_guard: true,
        guard_prefixes: Vec::new(),
        clamp_mss: false,
        multipath: false,
        source_addresses: Vec::new(),
        hooks: config::Hooks::default(),
        dns: config::Dns::default(),
        save_config: false,
        peers: Vec::new(),
    }
}

fn serve(
    config: Config,
    sources: Sources,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(), Failure> {
    log::start();
    safeguards::end_with_any_thread()?;
    let (control, keeper) = secrets::without_traces(|| launch(config, sources, on_ready))?;
    control.run();
    // A panic would have ended the process.
    keeper.join().unwrap_or(Ok(()))
}

/// Returns once the gateway forwards, and this thread has only what the control thread needs.
fn launch(
    config: Config,
    sources: Sources,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(Control, JoinHandle<Result<(), Failure>>), Failure> {
    config.warnings.iter().for_each(|it| tracing::warn!("{it}"));
    let bell = EventFd::new()?;
    let (mailbox, jobs) = Mailbox::new(Arc::clone(&bell));
    let (wish, wishes) = channel::bounded(supervisor::CAPACITY);
    let desk = Desk::new(mailbox, wish);
    supervisor::forward_signals(Arc::clone(&desk))?;
    let mut tunnels = Vec::new();
    // Moving a tunnel leaves its key on the stack, from where a struct's unused bytes could carry it on.
    let files: Vec<_> =
        secrets::without_traces(|| config.tunnels.into_iter().map(Arc::new).collect());
    for (file, id) in files.into_iter().zip((0..).map(TunnelId)) {
        let claim = desk.serve_commands(id, &file.name)?;
        tunnels.push(Kept::new(id, file, claim));
    }
    // Beforehand, since nothing may fail once the start has succeeded.
    let (handover, handed) = channel::bounded::<Keeper>(1);
    let keep = move || handed.recv().map_or(Ok(()), |keeper| keeper.run(on_ready));
    let keeper = spawn("keeper", Keeper::role(&tunnels), keep)?;

    let process = (config.dataplane, config.metrics);
    let control = match start::start(&mut tunnels, process.clone(), &desk, (bell, jobs)) {
        Ok(control) => control,
        Err(failure) => {
            let undone = tunnels
                .into_iter()
                .map(|it| it.finish_stop(End::FailedStart));
            undone
                .filter_map(Result::err)
                .for_each(|it| tracing::warn!("{it}"));
            return Err(failure);
        }
    };
    let has_ports = process.0.auto_ports || !process.0.ports.is_empty();
    let role = Role::of_control(has_ports).with_access_to(control_socket::DIRECTORY);
    role.assume();
    safeguards::missing().for_each(|it| tracing::warn!("{it}"));
    desk.is_running.store(true, Ordering::Release);
    let _ = handover.send(Keeper {
        desk,
        wishes,
        tunnels,
        sources,
        process,
    });
    Ok((control, keeper))
}

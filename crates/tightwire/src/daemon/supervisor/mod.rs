//! The supervisor: runs the tunnels' hooks, signals readiness, reloads files and stops tunnels.
//!
//! These steps may take long, and a hook may use its tunnel or `wg`, so they have their own thread.

mod managed_tunnel;
mod memory;
mod pre_up;
mod reload;
mod reload_peer;
mod wg_quick_down;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender};
pub use managed_tunnel::{ManagedTunnel, StopReason};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tightwire_config::{Dataplane, Hooks, Metrics, Overrides};
use tightwire_dataplane::TunnelId;
use tightwire_protocol::PublicKey;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, PollSet};
pub use wg_quick_down::WgQuickDown;

use super::server::ControlServer;
use super::{advice, systemd};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::daemon::hooks;

/// Requests that can be queued. Further senders block.
pub const CAPACITY: usize = 256;
/// How long to wait for wg-quick to exit. It never does if a hook stays in the foreground.
const WG_QUICK_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Request {
    Stop,
    Down(TunnelId, Client),
    InterfaceDeleted(TunnelId),
    Reload(TunnelId, Client),
    ReloadPeer(TunnelId, PublicKey, Client),
    ReloadAll,
}

/// Where the process's settings come from.
#[derive(Default)]
pub struct Sources {
    pub files: Vec<PathBuf>,
    pub overrides: Overrides,
    /// A pidfd of the wg-quick that has started us, and has yet to run the tunnel's up hooks.
    pub wg_quick: Option<OwnedFd>,
}

pub struct Supervisor {
    pub server: Arc<ControlServer>,
    pub requests: Receiver<Request>,
    /// The running tunnels, in the order of their files.
    pub tunnels: Vec<ManagedTunnel>,
    pub sources: Sources,
    /// The process's settings, which a reload cannot change.
    pub process: (Dataplane, Option<Metrics>),
}

impl Supervisor {
    /// Hooks change only with a restart, so a gateway without any never needs to run a program.
    pub fn role(tunnels: &[ManagedTunnel]) -> Role {
        let runs_programs = |ManagedTunnel { file, .. }: &ManagedTunnel| {
            file.hooks != Hooks::default() || !file.dns.servers.is_empty()
        };
        match tunnels.iter().any(runs_programs) {
            true => Role::HOOKS,
            false => Role::SUPERVISOR,
        }
    }

    /// Returns once the last tunnel and the control thread have stopped.
    pub fn run(mut self, on_ready: impl FnOnce()) -> Result<(), Failure> {
        let started = (self.tunnels.iter_mut()).try_for_each(ManagedTunnel::finish_start);
        if let Err(failure) = started {
            self.stop_all(StopReason::FailedStart)
                .unwrap_or_else(|it| tracing::warn!("{it}"));
            return Err(failure);
        }
        self.open_ports();
        (self.tunnels.iter()).for_each(|it| advice::on_forwarding(&it.file, &self.process.0));
        self.server.is_ready.store(true, Ordering::Release);
        systemd::notify(NotifyState::Ready);
        on_ready();
        loop {
            // The start and each reload have freed the memory of a parsed file.
            secrets::return_free_memory().unwrap_or_else(|it| tracing::warn!("{}", it.to_line()));
            let (id, client) = match self.requests.recv().unwrap_or(Request::Stop) {
                Request::Stop => return self.stop_all(StopReason::Signal),
                Request::Down(id, client) => (id, Some(client)),
                Request::InterfaceDeleted(id) => (id, None),
                Request::Reload(id, client) => {
                    client.answer(self.reload(Some(id)));
                    continue;
                }
                Request::ReloadPeer(id, key, client) => {
                    client.answer(secrets::with_stack_wipe(|| self.reload_peer(id, key)));
                    continue;
                }
                Request::ReloadAll => {
                    // The outcome has been logged.
                    let _ = self.reload(None);
                    continue;
                }
            };
            let outcome = secrets::with_stack_wipe(|| self.stop_one(id, client.is_some()));
            client.iter().for_each(|it| it.answer(outcome.clone()));
            match outcome {
                outcome if self.tunnels.is_empty() => return outcome,
                Err(failure) => tracing::warn!("{failure}"),
                Ok(()) => {}
            }
        }
    }

    /// Opens the fast path once all up hooks have run, since they may add rules.
    fn open_ports(&mut self) {
        let control = self.server.control.clone();
        let open = move || _ = control.call(|it| it.open_ports());
        let Some(wg_quick) = self.sources.wg_quick.take() else {
            return open();
        };
        let open_after_exit = move || {
            let mut poll = PollSet::default();
            let (entry, start) = (poll.add(&wg_quick), Instant::now());
            while !poll.is_ready(entry) && start.elapsed() < WG_QUICK_TIMEOUT {
                poll.wait(Some(WG_QUICK_TIMEOUT.saturating_sub(start.elapsed())));
            }
            open();
        };
        if let Err(error) = threads::spawn("wg-quick", Role::PLAIN, open_after_exit) {
            tracing::warn!("all traffic takes the kernel path: {}", error.to_line());
        }
    }

    /// Either `tightwire down` has requested the stop, or the interface has been deleted.
    fn stop_one(&mut self, id: TunnelId, is_requested: bool) -> Result<(), Failure> {
        let Some(index) = self.tunnels.iter().position(|it| it.id == id) else {
            return Ok(());
        };
        let reason = match is_requested {
            true => StopReason::Down,
            false => self.tunnels[index].reason_for_deletion(),
        };
        if self.tunnels.len() == 1 {
            return self.stop_all(reason);
        }
        let mut tunnel = self.tunnels.remove(index);
        // A reload reads all files, and must not fail on a stopped tunnel's file that is gone.
        self.sources
            .files
            .retain(|file| *file != tunnel.file.file || file.exists());
        let begun = tunnel.begin_stop(reason, &self.server.control);
        let detached = self.server.control.call(move |it| it.detach(id));
        begun
            .and(detached.unwrap_or(Ok(())))
            .and(tunnel.finish_stop(reason))
    }

    fn stop_all(&mut self, reason: StopReason) -> Result<(), Failure> {
        systemd::notify(NotifyState::Stopping);
        let (control, mut outcome) = (&self.server.control, Ok(()));
        for tunnel in self.tunnels.iter_mut().rev() {
            outcome = outcome.and(tunnel.begin_stop(reason, control));
        }
        if let Some(stopped) = control.call(|it| it.stop()) {
            let _ = stopped.recv();
        }
        let finished = self
            .tunnels
            .drain(..)
            .rev()
            .map(|it| it.finish_stop(reason));
        finished.fold(outcome, Result::and)
    }
}

pub fn forward_signals(supervisor: Sender<Request>) -> Result<(), Failure> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).to("catch signals")?;
    let forward = move || {
        for signal in &mut signals {
            let request = if signal == SIGHUP {
                Request::ReloadAll
            } else {
                hooks::note_stop_signal();
                Request::Stop
            };
            let _ = supervisor.send(request);
        }
    };
    threads::spawn("signals", Role::PLAIN, forward)?;
    Ok(())
}

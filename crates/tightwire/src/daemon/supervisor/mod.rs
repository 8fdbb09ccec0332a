//! The supervisor: runs the tunnels' hooks, signals readiness, reloads files and stops tunnels.
//!
//! These steps may take long, and a hook may use its tunnel or `wg`, so they have their own thread.

mod managed_tunnel;
pub mod memory;
mod outcome;
mod pre_up;
mod reload;
mod reload_peer;
mod restart;
mod save_lock;
mod signals;
mod wg_quick_down;

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
pub use managed_tunnel::{ManagedRecord, ManagedTunnel, StopReason};
pub use outcome::{Operation, Outcome};
pub use restart::Arrival;
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGTERM, SIGUSR1};
pub use signals::{SignalThread, unblock_signals};
use tightwire_config::{Dataplane, Metrics};
use tightwire_dataplane::TunnelId;
use tightwire_protocol::PublicKey;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::PollSet;
pub use wg_quick_down::WgQuickDown;

use super::restart::Program;
use super::server::ControlServer;
use super::sources::Sources;
use super::start::Threads;
use super::{advice, systemd};
use crate::Failure;
use crate::api::control_socket::{Client, Process};
use crate::api::metrics;

/// Requests that can be queued. Further senders block.
pub const CAPACITY: usize = 256;
/// How long to wait for wg-quick to exit. It never does if a hook stays in the foreground.
const WG_QUICK_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Request {
    Signal(c_int),
    /// From `tightwire down`, or without a client if the interface has been deleted.
    Stop(TunnelId, Option<Client>),
    /// Without a tunnel, it reloads the whole process.
    Reload(Option<TunnelId>, Client),
    ReloadPeer(TunnelId, PublicKey, Client),
    Restart(Client),
    Process(Client),
}

/// What the supervisor does first, once the lanes forward.
pub enum Beginning {
    /// Runs the PostUp hooks, and then calls the function.
    Start(Box<dyn FnOnce() + Send>),
    Restart(Box<Arrival>),
}

pub struct Supervisor {
    server: Arc<ControlServer>,
    signals: SignalThread,
    requests: Receiver<Request>,
    /// Requests that were taken from the queue out of turn, and come before it.
    postponed: VecDeque<Request>,
    /// The running tunnels, in the order of their IDs.
    tunnels: Vec<ManagedTunnel>,
    pub sources: Sources,
    /// The process's settings. To change them, a reload restarts the program.
    pub process: (Dataplane, Option<Metrics>),
    pub metrics: Option<metrics::Listener>,
    pub program: Program,
}

impl Supervisor {
    pub fn new(
        threads: &Threads,
        tunnels: Vec<ManagedTunnel>,
        sources: Sources,
        process: (Dataplane, Option<Metrics>),
        metrics: Option<metrics::Listener>,
        program: Program,
    ) -> Self {
        Self {
            server: Arc::clone(&threads.server),
            signals: threads.signals.clone(),
            requests: threads.requests.clone(),
            postponed: VecDeque::new(),
            tunnels,
            sources,
            process,
            metrics,
            program,
        }
    }

    /// Returns once the last tunnel and the control thread have stopped.
    pub fn run(mut self, beginning: Beginning) -> Result<(), Failure> {
        unblock_signals();
        match beginning {
            Beginning::Start(on_ready) => self.finish_start().map(|()| on_ready())?,
            Beginning::Restart(arrival) => self.finish_restart(*arrival),
        }
        while !self.tunnels.is_empty() {
            // The start and each reload have freed the memory of a parsed file.
            secrets::return_free_memory().unwrap_or_else(|it| tracing::warn!("{}", it.to_line()));
            let request = (self.postponed.pop_front()).or_else(|| self.requests.recv().ok());
            match request.unwrap_or(Request::Signal(SIGTERM)) {
                Request::Signal(SIGHUP) => self.reload(None, None),
                Request::Signal(SIGUSR1) => return self.stop_all(StopReason::UnitRestart),
                Request::Signal(_) => return self.stop_all(StopReason::Signal),
                Request::Reload(only, client) => self.reload(only, Some(client)),
                Request::ReloadPeer(id, key, client) => self.reload_peer(id, key, client),
                Request::Restart(client) => self.restart(client),
                Request::Process(client) => client.answer(Ok(Process {
                    tunnels: self.files().map(|it| it.name.clone()).collect(),
                    is_shared_service: self.sources.is_shared_service(),
                })),
                Request::Stop(id, client) => {
                    let outcome = secrets::with_stack_wipe(|| self.stop_one(id, client.is_some()));
                    client.inspect(|it| it.answer(outcome.clone()));
                    if self.tunnels.is_empty() {
                        return outcome;
                    }
                    outcome.unwrap_or_else(|failure| tracing::warn!("{failure}"));
                }
            }
        }
        // A reload has removed the last tunnel.
        self.stop_all(StopReason::FileRemoved)
    }

    fn finish_start(&mut self) -> Result<(), Failure> {
        let started = (self.tunnels.iter_mut()).try_for_each(ManagedTunnel::finish_start);
        if let Err(failure) = started {
            self.stop_all(StopReason::FailedStart)
                .unwrap_or_else(|it| tracing::warn!("{it}"));
            return Err(failure);
        }
        self.open_ports();
        (self.files()).for_each(|it| advice::on_forwarding(it, &self.process.0));
        self.server.is_ready.store(true, Ordering::Release);
        systemd::notify(NotifyState::Ready);
        Ok(())
    }

    fn files(&self) -> impl Iterator<Item = &tightwire_config::Tunnel> {
        self.tunnels.iter().map(|it| &*it.file)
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
        let Some(tunnel) = self.tunnels.iter().find(|it| it.id == id) else {
            return Ok(());
        };
        let reason = match is_requested {
            true => StopReason::Down,
            false => tunnel.reason_for_deletion(),
        };
        if self.tunnels.len() == 1 {
            return self.stop_all(reason);
        }
        let file = Arc::clone(&tunnel.file);
        let removed = self.remove(id, reason);
        self.sources.note_stopped(&file);
        removed
    }

    /// Stops one tunnel, while the control thread goes on.
    fn remove(&mut self, id: TunnelId, reason: StopReason) -> Result<(), Failure> {
        let Some(index) = self.tunnels.iter().position(|it| it.id == id) else {
            return Ok(());
        };
        let begun = self.begin_stop(index, reason);
        let tunnel = self.tunnels.remove(index);
        let detached = self.server.control.call(move |it| it.detach(id));
        begun
            .and(detached.unwrap_or(Ok(())))
            .and(tunnel.finish_stop(reason))
    }

    /// Runs the PreDown hooks and saves the file, while the tunnel still carries traffic.
    fn begin_stop(&mut self, index: usize, reason: StopReason) -> Result<(), Failure> {
        let tunnel = &self.tunnels[index];
        let hooks_result = tunnel.run_pre_down(reason);
        let file = tunnel.saves_file(reason).then(|| tunnel.file.file.clone());
        let _lock = file.and_then(|it| self.lock_for_saving(&it));
        hooks_result.and(self.tunnels[index].save(reason, &self.server.control))
    }

    fn stop_all(&mut self, reason: StopReason) -> Result<(), Failure> {
        systemd::notify(NotifyState::Stopping);
        let mut outcome = Ok(());
        for index in (0..self.tunnels.len()).rev() {
            outcome = outcome.and(self.begin_stop(index, reason));
        }
        if let Some(stopped) = self.server.control.call(|it| it.stop()) {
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

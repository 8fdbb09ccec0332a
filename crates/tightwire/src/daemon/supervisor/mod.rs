//! The tunnels' lives, in order: hooks, readiness, reloads and the end.
//!
//! These may take long, and a hook may use its tunnel or `wg`. So they have a thread of their own.

mod kept;
mod memory;
mod pre_up;
mod reload;
mod wg_quick_down;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
pub use kept::{End, Kept};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tightwire_config::{Dataplane, Hooks, Metrics, Overrides};
use tightwire_dataplane::TunnelId;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, PollSet};
pub use wg_quick_down::WgQuickDown;

use super::requests::Desk;
use super::{advice, systemd};
use crate::Failure;
use crate::api::control_socket::Caller;
use crate::daemon::hooks;

/// Wishes that can wait. The threads behind further ones block.
pub const CAPACITY: usize = 256;
/// A hook may stay in the foreground, and then wg-quick never ends.
const WG_QUICK_LIMIT: Duration = Duration::from_secs(60);

pub enum Wish {
    Stop,
    Down(TunnelId, Caller),
    Deleted(TunnelId),
    Reload(TunnelId, Caller),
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

pub struct Keeper {
    pub desk: Arc<Desk>,
    pub wishes: Receiver<Wish>,
    /// Those that run, in the order of their files.
    pub tunnels: Vec<Kept>,
    pub sources: Sources,
    /// As at the start.
    pub process: (Dataplane, Option<Metrics>),
}

impl Keeper {
    /// Hooks change only with a restart, so without any, none will ever run.
    pub fn role(tunnels: &[Kept]) -> Role {
        let runs_programs = |Kept { file, .. }: &Kept| {
            file.hooks != Hooks::default() || !file.dns.servers.is_empty()
        };
        match tunnels.iter().any(runs_programs) {
            true => Role::HOOKS,
            false => Role::KEEPER,
        }
    }

    /// Returns once the last tunnel and the control thread have ended.
    pub fn run(mut self, on_ready: impl FnOnce()) -> Result<(), Failure> {
        let started = (self.tunnels.iter_mut()).try_for_each(Kept::finish_start);
        if let Err(failure) = started {
            self.stop_all(End::FailedStart)
                .unwrap_or_else(|it| tracing::warn!("{it}"));
            return Err(failure);
        }
        self.open_ports();
        (self.tunnels.iter()).for_each(|it| advice::on_forwarding(&it.file, &self.process.0));
        self.desk.is_ready.store(true, Ordering::Release);
        systemd::tell(NotifyState::Ready);
        on_ready();
        loop {
            // The start and each reload leave a parsed file behind.
            secrets::return_free_memory().unwrap_or_else(|it| tracing::warn!("{}", it.to_line()));
            let (id, caller) = match self.wishes.recv().unwrap_or(Wish::Stop) {
                Wish::Stop => return self.stop_all(End::Stop),
                Wish::Down(id, caller) => (id, Some(caller)),
                Wish::Deleted(id) => (id, None),
                Wish::Reload(id, caller) => {
                    caller.answer(self.reload(Some(id)));
                    continue;
                }
                Wish::ReloadAll => {
                    // The log has the outcome.
                    let _ = self.reload(None);
                    continue;
                }
            };
            let end = caller.as_ref().map_or(End::Deleted, |_| End::Down);
            let outcome = secrets::without_traces(|| self.stop_one(id, end));
            caller.iter().for_each(|it| it.answer(outcome.clone()));
            match outcome {
                outcome if self.tunnels.is_empty() => return outcome,
                Err(failure) => tracing::warn!("{failure}"),
                Ok(()) => {}
            }
        }
    }

    /// Opens the fast path once all up hooks have run, since they may add rules.
    fn open_ports(&mut self) {
        let mailbox = self.desk.mailbox.clone();
        let open = move || _ = mailbox.call(|control| control.open_ports());
        let Some(wg_quick) = self.sources.wg_quick.take() else {
            return open();
        };
        let open_after_its_end = move || {
            let mut poll = PollSet::default();
            let (entry, start) = (poll.add(&wg_quick), Instant::now());
            while !poll.is_ready(entry) && start.elapsed() < WG_QUICK_LIMIT {
                poll.wait(Some(WG_QUICK_LIMIT.saturating_sub(start.elapsed())));
            }
            open();
        };
        if let Err(error) = threads::spawn("wg-quick", Role::PLAIN, open_after_its_end) {
            tracing::warn!("all traffic takes the kernel path: {}", error.to_line());
        }
    }

    fn stop_one(&mut self, id: TunnelId, end: End) -> Result<(), Failure> {
        let Some(place) = self.tunnels.iter().position(|it| it.id == id) else {
            return Ok(());
        };
        let end = match end {
            End::Deleted => self.tunnels[place].end_by_deletion(),
            end => end,
        };
        if self.tunnels.len() == 1 {
            return self.stop_all(end);
        }
        let mut tunnel = self.tunnels.remove(place);
        self.sources
            .files
            .retain(|file| *file != tunnel.file.file || file.exists());
        let begun = tunnel.begin_stop(end, &self.desk.mailbox);
        let detached = self.desk.mailbox.call(move |control| control.detach(id));
        begun
            .and(detached.unwrap_or(Ok(())))
            .and(tunnel.finish_stop(end))
    }

    fn stop_all(&mut self, end: End) -> Result<(), Failure> {
        systemd::tell(NotifyState::Stopping);
        let (mailbox, mut outcome) = (&self.desk.mailbox, Ok(()));
        for tunnel in self.tunnels.iter_mut().rev() {
            outcome = outcome.and(tunnel.begin_stop(end, mailbox));
        }
        if let Some(ended) = mailbox.call(|control| control.end()) {
            let _ = ended.recv();
        }
        let finished = self.tunnels.drain(..).rev().map(|it| it.finish_stop(end));
        finished.fold(outcome, Result::and)
    }
}

pub fn forward_signals(desk: Arc<Desk>) -> Result<(), Failure> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).to("catch signals")?;
    let forward = move || {
        for signal in &mut signals {
            let wish = if signal == SIGHUP {
                Wish::ReloadAll
            } else {
                hooks::note_stop_signal();
                Wish::Stop
            };
            let _ = desk.wishes.send(wish);
        }
    };
    threads::spawn("signals", Role::PLAIN, forward)?;
    Ok(())
}

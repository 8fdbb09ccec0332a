//! Starts and stops one tunnel, as far as its hooks and its traces on the host are concerned.

mod handover;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightwire_config::{self as config, Format};
use tightwire_dataplane::TunnelId;
use tightwire_device::has_file;
use tightwire_device::state::State;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;
use tightwire_sys::clock;

pub use self::handover::ManagedRecord;
use super::WgQuickDown;
use super::pre_up::PreUpSettings;
use crate::Failure;
use crate::api::control_socket::Claim;
use crate::daemon::control::ControlHandle;
use crate::daemon::hooks::Hooks;
use crate::daemon::saved::{self, moved_device, owner, state_record};

#[derive(Clone, Copy, PartialEq)]
pub enum StopReason {
    /// SIGTERM or SIGINT.
    Signal,
    /// systemd is about to start the unit again.
    UnitRestart,
    /// `tightwire down`.
    Down,
    /// A reload has found the tunnel's file gone.
    FileRemoved,
    /// The interface was deleted, perhaps with its namespace, but nobody asked to stop the tunnel.
    /// As after a crash, the leak guards stay. So does the hooks' work, which may be a kill switch.
    InterfaceDeleted,
    /// `wg-quick down` has deleted the interface, and has saved the file if `SaveConfig` is on.
    WgQuickDown {
        has_run_hooks: bool,
    },
    FailedStart,
}

impl StopReason {
    fn may_return(self) -> bool {
        matches!(self, Self::Signal | Self::UnitRestart)
    }
}

/// What an earlier run left on the host. A failed start leaves that in place.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Leftovers {
    Nothing,
    /// Leak guards, or the interface. This is assumed until the host has been inspected.
    Guards,
    /// The interface and all the work of the up hooks, which therefore do not run again.
    Everything,
}

/// What becomes of the saved state when the tunnel has stopped.
enum StateAfterStop {
    Keep,
    Remove,
    Replace(State),
}

pub struct ManagedTunnel {
    pub id: TunnelId,
    /// Includes the `pre_up_settings` once those are known.
    pub file: Arc<config::Tunnel>,
    pub(super) pre_up_settings: PreUpSettings,
    pub wg_quick_down: Arc<WgQuickDown>,
    /// Set once the hooks begin to run. They differ from the file's until a reload has applied those.
    pub(super) hooks: Option<Hooks>,
    leftovers: Leftovers,
    state_after_stop: StateAfterStop,
    pub uapi: Option<Claim>,
    /// This field is last, so that the tunnel's name is released last. A restart's stand-in has none.
    claim: Option<Claim>,
}

impl ManagedTunnel {
    pub fn new(id: TunnelId, file: Arc<config::Tunnel>, claim: Option<Claim>) -> Self {
        Self {
            id,
            wg_quick_down: Arc::new(WgQuickDown::new(&file.name)),
            file,
            pre_up_settings: PreUpSettings::default(),
            hooks: None,
            leftovers: Leftovers::Guards,
            state_after_stop: StateAfterStop::Keep,
            uapi: None,
            claim,
        }
    }

    /// Deals with what an earlier run left, and runs the PreUp hooks. Returns the saved state.
    pub fn begin_start(&mut self) -> Result<Option<State>, Failure> {
        let file = Arc::clone(&self.file);
        let (name, mut netlink) = (&file.name, Netlink::open()?);
        owner::take(name)?;
        // This fails if the interface is another program's, before any hook can disturb it.
        let has_interface = provision::has_device(&mut netlink, name)?;
        moved_device::check_replaceable(&mut netlink, name)?;
        if !provision::has_remains(&mut netlink, name)? {
            self.leftovers = Leftovers::Nothing;
        }
        let state: Option<State> = state_record(name).read()?;
        if state.is_none() {
            self.state_after_stop = StateAfterStop::Remove;
        }
        let old_hooks = Hooks::left_over(name)?;
        let saved = old_hooks.as_ref().and_then(|it| it.pre_up_settings.clone());
        let old_settings = PreUpSettings::from_saved(saved);
        let resumed_file = old_settings.complete(&file);
        // A hook may have changed the interface, or have run `wg set`.
        let is_intact = has_interface
            && (state.as_ref()).is_some_and(|it| it.is_fully_restorable(&resumed_file));
        let hooks = Hooks::of(&file)?;
        let mut remove_interface = || remove_device(&mut netlink, name);
        match old_hooks {
            Some(old) if is_intact && old.are_complete && old.match_config(&file) => {
                if old.exist() {
                    tracing::info!(
                        "{name}: its up hooks ran before the crash, and do not run again"
                    );
                }
                (self.hooks, self.leftovers) = (Some(old), Leftovers::Everything);
                (self.pre_up_settings, self.file) = (old_settings, resumed_file);
                return Ok(state);
            }
            // A down hook may fail, since its up hook may not have run.
            Some(old) if old.exist() => {
                (old.undo(remove_interface)).unwrap_or_else(|it| tracing::warn!("{it}"));
            }
            Some(old) => old.undo(|| Ok(()))?,
            None if hooks.exist() => remove_interface()?,
            None => {}
        }
        moved_device::remove(&mut netlink, name)?;
        let hooks = self.hooks.insert(hooks);
        // A controller calls as soon as it sees the device, and then waits in this socket's backlog.
        if !has_file(&file) {
            self.uapi = Some(Claim::uapi(name)?);
        } else if file.private_key.is_none() && file.hooks.pre_up.is_empty() {
            self.uapi = Claim::uapi(name).ok();
        }
        if file.hooks.pre_up.is_empty() {
            return hooks.pre_up().map(|()| state);
        }
        provision::make_device(&mut netlink, name)?;
        self.pre_up_settings = PreUpSettings::collect(name, || hooks.pre_up())?;
        if !provision::has_device(&mut netlink, name)? {
            return Err(Failure::new(
                format_args!("a PreUp hook has moved or deleted the device {name}"),
                "move it in a PostUp hook, and delete the device that this start has moved",
            ));
        }
        hooks.pre_up_settings = self.pre_up_settings.to_saved();
        self.file = self.pre_up_settings.complete(&file);
        Ok(state)
    }

    /// Sets the DNS servers and runs the PostUp hooks, once the tunnel carries traffic.
    pub fn finish_start(&mut self) -> Result<(), Failure> {
        let Some(hooks) = &mut self.hooks else {
            return Ok(());
        };
        hooks.set_dns(&self.file.dns)?;
        match self.leftovers {
            Leftovers::Everything => Ok(()),
            Leftovers::Nothing | Leftovers::Guards => hooks.post_up(),
        }
    }

    /// Finds out why the tunnel's interface is gone.
    pub fn reason_for_deletion(&self) -> StopReason {
        if !has_file(&self.file) {
            return StopReason::Down;
        }
        let Some(path) = self.wg_quick_down.recent_file() else {
            return StopReason::InterfaceDeleted;
        };
        // For a TOML tunnel, wg-quick has read another file, which may have other hooks.
        let has_equal_hooks = |hooks: &Hooks| {
            let theirs = config::load(&[path], &config::Overrides::default());
            theirs.is_ok_and(|it| it.tunnels.iter().any(|it| hooks.have_down_hooks_of(it)))
        };
        let has_run_hooks =
            self.file.format == Format::WgQuick || self.hooks.as_ref().is_some_and(has_equal_hooks);
        StopReason::WgQuickDown { has_run_hooks }
    }

    pub fn run_pre_down(&self, reason: StopReason) -> Result<(), Failure> {
        self.hooks_to_undo(reason).map_or(Ok(()), Hooks::pre_down)
    }

    /// A deleted interface has lost its addresses, so the file is not saved then.
    pub fn saves_file(&self, reason: StopReason) -> bool {
        (reason.may_return() || reason == StopReason::Down) && self.file.save_config
    }

    /// Saves the file for `SaveConfig`, and takes the state that the next start needs.
    pub fn save(&mut self, reason: StopReason, control: &ControlHandle) -> Result<(), Failure> {
        match reason {
            StopReason::FailedStart => {}
            StopReason::InterfaceDeleted => self.state_after_stop = StateAfterStop::Keep,
            _ => self.state_after_stop = StateAfterStop::Remove,
        }
        let mut file = Arc::clone(&self.file);
        if self.saves_file(reason)
            && let Some(live) = control.call_on(self.id, |tunnel, shared| {
                tunnel.save_state();
                tunnel.live_file(shared)
            })
        {
            if let Err(error) = config::save_within(&live, super::memory::free()) {
                self.state_after_stop = StateAfterStop::Keep;
                return Err(error.into());
            }
            file = Arc::new(live);
        }
        // The next start needs the endpoints to call the peers. Leak guards that stay may also hide
        // the name server from it.
        if reason.may_return() && has_file(&file) {
            let state = control.call_on(self.id, move |tunnel, _| {
                let state = (tunnel.device).state_under(&file, clock::now(), clock::wall());
                state.without_changes(&file)
            });
            self.state_after_stop = state
                .flatten()
                .map_or(StateAfterStop::Remove, StateAfterStop::Replace);
        }
        Ok(())
    }

    /// Removes what the tunnel has set up, except for leak guards that are to stay.
    pub fn finish_stop(mut self, reason: StopReason) -> Result<(), Failure> {
        let outcome = self.clean_up(reason);
        owner::release(&self.file.name);
        outcome
    }

    fn clean_up(&mut self, reason: StopReason) -> Result<(), Failure> {
        if reason == StopReason::FailedStart && self.leftovers == Leftovers::Everything {
            return Ok(());
        }
        self.uapi = None;
        let removed = self.remove_from_host(reason);
        let name = &self.file.name;
        if !matches!(self.state_after_stop, StateAfterStop::Keep) {
            state_record(name).remove();
        }
        if let StateAfterStop::Replace(state) = &self.state_after_stop {
            (state_record(name).write(state)).unwrap_or_else(|it| tracing::warn!("{it}"));
        }
        if reason != StopReason::FailedStart && !self.keeps_guards(reason) {
            saved::remove_copies(name);
        }
        let runs_post_down = self.hooks_to_undo(reason).is_some();
        let Some(mut hooks) = self.hooks.take() else {
            return removed;
        };
        if reason == StopReason::InterfaceDeleted {
            if hooks.exist() {
                tracing::info!(
                    "{name}: its down hooks wait for the next start, or `tightwire down {name}`"
                );
            }
            return removed;
        }
        hooks.unset_dns();
        if !runs_post_down && reason == StopReason::FailedStart {
            return removed.and(hooks.abandon());
        }
        let hooks_result = if runs_post_down {
            hooks.post_down()
        } else {
            Ok(())
        };
        hooks.forget();
        removed.and(hooks_result)
    }

    /// As in wg-quick, the down hooks do not run after an up hook has failed.
    fn hooks_to_undo(&self, reason: StopReason) -> Option<&Hooks> {
        let are_due = match reason {
            StopReason::Signal | StopReason::UnitRestart => true,
            StopReason::Down | StopReason::FileRemoved => true,
            StopReason::InterfaceDeleted => false,
            StopReason::WgQuickDown { has_run_hooks } => !has_run_hooks,
            StopReason::FailedStart => self.leftovers != Leftovers::Everything,
        };
        (self.hooks.as_ref()).filter(|hooks| hooks.are_complete && are_due)
    }

    fn keeps_guards(&self, reason: StopReason) -> bool {
        match reason {
            StopReason::FailedStart => self.leftovers != Leftovers::Nothing,
            StopReason::Signal => self.file.leak_guard && self.file.format == Format::Toml,
            StopReason::UnitRestart | StopReason::InterfaceDeleted => self.file.leak_guard,
            StopReason::Down | StopReason::FileRemoved | StopReason::WgQuickDown { .. } => false,
        }
    }

    fn remove_from_host(&self, reason: StopReason) -> Result<(), Failure> {
        let (name, keeps_guards) = (&self.file.name, self.keeps_guards(reason));
        if !keeps_guards {
            let netlink = &mut Netlink::open()?;
            provision::remove(netlink, name)?;
            moved_device::remove(netlink, name)?;
        } else if self.hooks.as_ref().is_some_and(Hooks::exist) {
            let netlink = &mut Netlink::open()?;
            // In another namespace, the device's routes are the only guard.
            match moved_device::other_exit(netlink, name)? {
                Some(exit) => tracing::info!(
                    "{name}: its device stays in another network namespace, whose packets could \
                     otherwise leave through {exit}"
                ),
                None => remove_device(netlink, name)?,
            }
        }
        match (reason, keeps_guards) {
            (StopReason::FailedStart, _) => {}
            (_, false) => tracing::info!("{name} is down"),
            (_, true) => tracing::info!(
                "{name} has stopped; its routes stay guarded until `tightwire down {name}`"
            ),
        }
        Ok(())
    }
}

/// Deletes the tunnel's device, in whichever namespace it is.
fn remove_device(netlink: &mut Netlink, name: &str) -> Result<(), Failure> {
    provision::remove_device(netlink, name)?;
    moved_device::remove(netlink, name)
}

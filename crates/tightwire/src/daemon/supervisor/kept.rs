//! One tunnel's start and stop, as far as the host and the hooks are concerned.

use std::sync::Arc;

use tightwire_config::{self as config, Format};
use tightwire_dataplane::TunnelId;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use super::WgQuickDown;
use super::pre_up::PreUpSettings;
use crate::Failure;
use crate::api::control_socket::Claim;
use crate::daemon::hooks::Hooks;
use crate::daemon::mailbox::Mailbox;
use crate::daemon::saved;
use crate::daemon::saved::state::State;
use crate::daemon::tunnel::has_file;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Stop,
    Down,
    /// The device has been deleted or moved away, and nobody has asked for the tunnel's end. As
    /// after a crash, the guards stay, and so does the hooks' work, which may be a kill switch.
    Deleted,
    /// `wg-quick down` has deleted the device, and has saved the file if that was to be done.
    WgQuickDown {
        has_run_hooks: bool,
    },
    FailedStart,
}

pub struct Kept {
    pub id: TunnelId,
    /// With `pre_up_settings`, once those are known.
    pub file: Arc<config::Tunnel>,
    pub(super) pre_up_settings: PreUpSettings,
    pub wg_quick_down: Arc<WgQuickDown>,
    /// Those that have begun to run. A reload does not change them, so that they stay in pairs.
    pub hooks: Option<Hooks>,
    /// The hooks are those of a run that crashed, and what they did is still there.
    has_taken_over: bool,
    /// This run is the first to set anything up. A failed start must not lift another's guard.
    is_first: bool,
    /// The saved state has what would otherwise be lost.
    keeps_state: bool,
    /// To replace the saved state after a stop, since the guards may hide the name server.
    resolved_names: Option<State>,
    pub uapi: Option<Claim>,
    /// Last, so that the name is freed last.
    _claim: Claim,
}

impl Kept {
    pub fn new(id: TunnelId, file: Arc<config::Tunnel>, claim: Claim) -> Self {
        Self {
            id,
            wg_quick_down: Arc::new(WgQuickDown::new(&file.name)),
            file,
            pre_up_settings: PreUpSettings::default(),
            hooks: None,
            has_taken_over: false,
            is_first: false,
            keeps_state: true,
            resolved_names: None,
            uapi: None,
            _claim: claim,
        }
    }

    pub fn begin_start(&mut self) -> Result<(), Failure> {
        let file = Arc::clone(&self.file);
        let (name, mut netlink) = (&file.name, Netlink::open()?);
        // Before any hook, which might disturb that device's own.
        let has_device = provision::has_device(&mut netlink, name)?;
        self.is_first = !provision::has_remains(&mut netlink, name)?;
        let state: Option<State> = State::record(name).read()?;
        self.keeps_state = state.is_some();
        let left = Hooks::left_by(name)?;
        let earlier =
            PreUpSettings::from_saved(left.as_ref().and_then(|it| it.pre_up_settings.clone()));
        let as_earlier = earlier.complete(&file);
        // A hook's work may be on the device, or have gone through `wg`.
        let is_intact = has_device && state.is_some_and(|it| it.is_whole_under(&as_earlier));
        let hooks = Hooks::of(&self.file)?;
        let mut remove_device = || Ok(provision::remove_device(&mut netlink, name)?);
        match left {
            Some(left) if is_intact && left.are_complete && left.are_those_of(&self.file) => {
                if left.exist() {
                    tracing::info!(
                        "{name}: its up hooks ran before the crash, and do not run again"
                    );
                }
                (self.hooks, self.has_taken_over) = (Some(left), true);
                (self.pre_up_settings, self.file) = (earlier, as_earlier);
                return Ok(());
            }
            // Some may fail, since their counterparts may not have run.
            Some(left) if left.exist() => left
                .undo(remove_device)
                .unwrap_or_else(|it| tracing::warn!("{it}")),
            Some(left) => left.undo(|| Ok(()))?,
            None if hooks.exist() => remove_device()?,
            None => {}
        }
        let hooks = self.hooks.insert(hooks);
        if file.hooks.pre_up.is_empty() {
            return hooks.pre_up();
        }
        provision::make_device(&mut netlink, name)?;
        self.pre_up_settings = PreUpSettings::collect(name, || hooks.pre_up())?;
        hooks.pre_up_settings = self.pre_up_settings.to_saved();
        self.file = self.pre_up_settings.complete(&file);
        Ok(())
    }

    /// How the tunnel ends, now that its device is gone.
    pub fn end_by_deletion(&self) -> End {
        if !has_file(&self.file) {
            return End::Down;
        }
        let Some(path) = self.wg_quick_down.recent_file() else {
            return End::Deleted;
        };
        // For a TOML tunnel, wg-quick has read another file, which may have other hooks.
        let has_equal_hooks = |hooks: &Hooks| {
            let theirs = config::load(&[path], &config::Overrides::default());
            theirs.is_ok_and(|it| it.tunnels.iter().any(|it| hooks.have_down_hooks_of(it)))
        };
        let has_run_hooks =
            self.file.format == Format::WgQuick || self.hooks.as_ref().is_some_and(has_equal_hooks);
        End::WgQuickDown { has_run_hooks }
    }

    pub fn finish_start(&mut self) -> Result<(), Failure> {
        let Some(hooks) = &mut self.hooks else {
            return Ok(());
        };
        hooks.set_dns(&self.file.dns)?;
        if self.has_taken_over {
            return Ok(());
        }
        hooks.post_up()
    }

    /// While the tunnel still carries traffic.
    pub fn begin_stop(&mut self, end: End, mailbox: &Mailbox) -> Result<(), Failure> {
        self.keeps_state = match end {
            End::FailedStart => self.keeps_state,
            End::Deleted => true,
            End::WgQuickDown { .. } => false,
            End::Stop | End::Down => self.file.save_config,
        };
        let has_name = |peer: &config::Peer| peer.endpoint.is_some() && peer.address().is_none();
        if end == End::Stop && self.keeps_guard(end) && self.file.peers.iter().any(has_name) {
            let live = mailbox.call_on(self.id, |tunnel, _| tunnel.device());
            self.resolved_names = live.and_then(|live| State::of_host_names(&self.file, live));
        }
        let hooked = self.hooks_to_undo(end).map_or(Ok(()), Hooks::pre_down);
        // A deleted device has lost its addresses.
        if !self.file.save_config || !matches!(end, End::Stop | End::Down) {
            return hooked;
        }
        let live = mailbox.call_on(self.id, |tunnel, common| {
            tunnel.save_state();
            tunnel.as_file(common)
        });
        let saved = live.map_or(Ok(()), |live| {
            Ok(config::save_within(&live, super::memory::free())?)
        });
        self.keeps_state = saved.is_err();
        hooked.and(saved)
    }

    /// Removes what the tunnel has set up, unless its leak guard is to stay.
    pub fn finish_stop(mut self, end: End) -> Result<(), Failure> {
        if end == End::FailedStart && self.has_taken_over {
            return Ok(());
        }
        self.uapi = None;
        let removed = self.remove_from_host(end);
        let name = &self.file.name;
        if !self.keeps_state {
            State::record(name).remove();
            if let Some(Err(failure)) =
                (self.resolved_names.take()).map(|it| State::record(name).write(&it))
            {
                tracing::warn!("{failure}");
            }
        }
        if end != End::FailedStart && !self.keeps_guard(end) {
            saved::remove_copies(name);
        }
        let is_owed = self.hooks_to_undo(end).is_some();
        let Some(mut hooks) = self.hooks.take() else {
            return removed;
        };
        if end == End::Deleted {
            if hooks.exist() {
                tracing::info!(
                    "{name}: its down hooks wait for the next start, or `tightwire down {name}`"
                );
            }
            return removed;
        }
        hooks.unset_dns();
        if !is_owed && end == End::FailedStart {
            return removed.and(hooks.abandon());
        }
        let hooked = if is_owed { hooks.post_down() } else { Ok(()) };
        hooks.forget();
        removed.and(hooked)
    }

    /// As in wg-quick, there are none after an up hook has failed.
    fn hooks_to_undo(&self, end: End) -> Option<&Hooks> {
        let are_due = match end {
            End::Stop | End::Down => true,
            End::Deleted => false,
            End::WgQuickDown { has_run_hooks } => !has_run_hooks,
            End::FailedStart => !self.has_taken_over,
        };
        (self.hooks.as_ref()).filter(|hooks| hooks.are_complete && are_due)
    }

    fn keeps_guard(&self, end: End) -> bool {
        match end {
            End::FailedStart => !self.is_first,
            End::Stop => self.file.leak_guard && self.file.format == Format::Toml,
            End::Deleted => self.file.leak_guard,
            End::Down | End::WgQuickDown { .. } => false,
        }
    }

    fn remove_from_host(&self, end: End) -> Result<(), Failure> {
        let (name, keeps_guard) = (&self.file.name, self.keeps_guard(end));
        if !keeps_guard {
            provision::remove(&mut Netlink::open()?, name)?;
        } else if self.hooks.as_ref().is_some_and(Hooks::exist) {
            provision::remove_device(&mut Netlink::open()?, name)?;
        }
        match (end, keeps_guard) {
            (End::FailedStart, _) => {}
            (_, false) => tracing::info!("{name} is down"),
            (_, true) => tracing::info!(
                "{name} has stopped; its routes stay guarded until `tightwire down {name}`"
            ),
        }
        Ok(())
    }
}

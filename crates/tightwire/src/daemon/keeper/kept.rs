//! One tunnel's start and stop, as far as the host and the hooks are concerned.

use std::sync::Arc;

use tightwire_config::{self as config, Format};
use tightwire_engine::TunnelId;
use tightwire_linux::netlink::Netlink;
use tightwire_linux::provision;

use crate::Failure;
use crate::control_socket::Claim;
use crate::daemon::mailbox::Mailbox;
use crate::hooks::Hooks;
use crate::saved::state::State;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Stop,
    Down,
    /// Someone has deleted the device.
    Deleted,
    FailedStart,
}

pub struct Kept {
    pub id: TunnelId,
    pub file: Arc<config::Tunnel>,
    /// Those that have begun to run. A reload does not change them, so that they stay in pairs.
    pub hooks: Option<Hooks>,
    /// The hooks are those of a run that crashed, and what they did is still there.
    has_taken_over: bool,
    /// This run is the first to set anything up. A failed start must not lift another's guard.
    is_first: bool,
    /// The saved state has what would otherwise be lost.
    keeps_state: bool,
    pub uapi: Option<Claim>,
    /// Last, so that the name is freed last.
    _claim: Claim,
}

impl Kept {
    pub fn new(id: TunnelId, file: config::Tunnel, claim: Claim) -> Self {
        Self {
            id,
            file: Arc::new(file),
            hooks: None,
            has_taken_over: false,
            is_first: false,
            keeps_state: true,
            uapi: None,
            _claim: claim,
        }
    }

    pub fn begin_start(&mut self) -> Result<(), Failure> {
        let (name, mut netlink) = (&self.file.name, Netlink::open()?);
        // Before any hook, which might disturb that device's own.
        let has_device = provision::has_device(&mut netlink, name)?;
        self.is_first = !provision::has_remains(&mut netlink, name)?;
        let state: Option<State> = State::record(name).read()?;
        self.keeps_state = state.is_some();
        // A hook's work may be on the device, or have gone through `wg`.
        let is_intact = has_device && state.is_some_and(|it| it.is_whole_under(&self.file));
        let hooks = Hooks::of(&self.file)?;
        let mut remove_device = || Ok(provision::remove_device(&mut netlink, name)?);
        match Hooks::left_by(name)? {
            Some(left) if is_intact && left.are_complete && left.are_those_of(&self.file) => {
                if left.exist() {
                    tracing::info!(
                        "{name}: its up hooks ran before the crash, and do not run again"
                    );
                }
                (self.hooks, self.has_taken_over) = (Some(left), true);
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
        self.hooks.insert(hooks).pre_up()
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
        self.keeps_state = if end == End::FailedStart {
            self.keeps_state
        } else {
            self.file.save_config
        };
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
        if !self.keeps_state {
            State::record(&self.file.name).remove();
        }
        let is_owed = self.hooks_to_undo(end).is_some();
        let Some(mut hooks) = self.hooks.take() else {
            return removed;
        };
        hooks.unset_dns();
        if !is_owed {
            return removed.and(hooks.abandon());
        }
        let hooked = hooks.post_down();
        hooks.forget();
        removed.and(hooked)
    }

    /// As in wg-quick, there are none after an up hook has failed.
    fn hooks_to_undo(&self, end: End) -> Option<&Hooks> {
        let is_left_as_found = end == End::FailedStart && self.has_taken_over;
        (self.hooks.as_ref()).filter(|hooks| hooks.are_complete && !is_left_as_found)
    }

    fn remove_from_host(&self, end: End) -> Result<(), Failure> {
        let (name, file) = (&self.file.name, &self.file);
        let keeps_guard = match end {
            End::FailedStart => !self.is_first,
            End::Stop | End::Deleted => file.leak_guard && file.format == Format::Toml,
            End::Down => false,
        };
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

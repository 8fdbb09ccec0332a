//! Reads the files again, and applies the difference.
//!
//! The lanes are built for a set of tunnels and for the process's settings. So a reload that adds a
//! tunnel or changes those settings ends in a [restart](crate::daemon::restart) of the same program.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_device::{File, blank_tunnel, has_file};
use tightwire_host::provision;
use tightwire_packet::PrefixTable;
use tightwire_sandbox::secrets;

use super::restart::NewTunnel;
use super::{ManagedTunnel, Operation, Outcome, StopReason, Supervisor, memory};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::daemon::control::ControlHandle;
use crate::failure::in_any_order;
use crate::text::escape;

/// What a reload has to do.
#[derive(Default)]
struct Steps {
    stop: Vec<TunnelId>,
    reload: Vec<(TunnelId, Arc<config::Tunnel>)>,
    start: Vec<Arc<config::Tunnel>>,
    changes_process: bool,
}

impl Supervisor {
    /// Reloads one tunnel, or the whole process.
    pub(super) fn reload(&mut self, only: Option<TunnelId>, client: Option<Client>) {
        let mut outcome = Outcome::begin(Operation::Reload);
        secrets::with_stack_wipe(|| {
            let steps = self.plan(only, &mut outcome.warnings);
            if let Some(steps) = outcome.note(steps) {
                self.carry_out(steps, client.as_ref(), &mut outcome);
            }
        });
        outcome.finish(client);
    }

    /// All files are read, since they are checked against each other.
    fn plan(
        &mut self,
        only: Option<TunnelId>,
        warnings: &mut Vec<String>,
    ) -> Result<Steps, Failure> {
        let running = self.tunnels.iter().map(|it| &*it.file);
        let config = (self.sources).reload(running, only.is_none(), memory::free())?;
        let mut steps = Steps {
            changes_process: (config.dataplane, config.metrics) != self.process,
            ..Steps::default()
        };
        if !self.files().all(has_file) {
            return steps.changes_process.then_some(steps).ok_or_else(|| {
                Failure::new(
                    "another program has set this tunnel up, so the gateway knows no file",
                    "use `wg syncconf NAME <(wg-quick strip NAME)`",
                )
            });
        }
        let mut files: Vec<_> = config.tunnels.into_iter().map(Arc::new).collect();
        let runs = |file: &config::Tunnel| self.files().any(|it| it.name == file.name);
        files.retain(|it| runs(it) || only.is_none() && !self.sources.stays_down(it));
        steps.start = files.iter().filter(|it| !runs(it)).cloned().collect();

        let blank = Arc::new(blank_tunnel(""));
        let mut changes = Vec::from_iter(steps.start.iter().map(|it| (&blank, Arc::clone(it))));
        for tunnel in (self.tunnels.iter()).filter(|it| only.is_none_or(|id| id == it.id)) {
            let new = files.iter().find(|it| it.name == tunnel.file.name);
            let new = new.map(|it| tunnel.pre_up_settings.complete(it));
            changes.push((&tunnel.file, Arc::clone(new.as_ref().unwrap_or(&blank))));
            match new {
                Some(new) => steps.reload.push((tunnel.id, new)),
                None if only.is_none() => steps.stop.push(tunnel.id),
                None => return Err(lacks_tunnel(&tunnel.file)),
            }
        }
        memory::check_room(changes.iter().map(|(old, new)| (*old, new)))?;
        for (old, new) in &changes {
            guard_moving_prefixes(old, new, &files)?;
        }
        warnings.extend(config.warnings);
        Ok(steps)
    }

    /// Tunnels stop first and start last, so that a port or a route can pass from one to another.
    fn carry_out(&mut self, steps: Steps, client: Option<&Client>, outcome: &mut Outcome) {
        for id in steps.stop {
            if let Some(tunnel) = self.tunnels.iter().find(|it| it.id == id) {
                tracing::info!("{} is in no file any more, and stops", tunnel.file.name);
            }
            outcome.note(self.remove(id, StopReason::FileRemoved));
        }
        let mut reloaded = Vec::new();
        let all = in_any_order(steps.reload, |(id, file)| {
            let mut tunnels = self.tunnels.iter_mut().filter(|it| it.id == *id);
            tunnels
                .try_for_each(|it| it.reload(file, &self.server.control, &mut outcome.warnings))?;
            reloaded.push(*id);
            Ok(())
        });
        outcome.note(all);
        for tunnel in self
            .tunnels
            .iter_mut()
            .filter(|it| reloaded.contains(&it.id))
        {
            let changed = tunnel.follow_hooks(&self.server.control, &mut outcome.warnings);
            outcome.note(changed);
        }
        let begin = |file| outcome.note(NewTunnel::begin(file, &self.server));
        let new = Vec::from_iter(steps.start.into_iter().filter_map(begin));
        if !new.is_empty() || steps.changes_process && !self.tunnels.is_empty() {
            self.replace_program(new, client, outcome);
        }
    }
}

/// A prefix that moves to another tunnel gets that tunnel's leak guard first, so that its
/// packets cannot leak between the two reloads.
pub(super) fn guard_moving_prefixes(
    old: &config::Tunnel,
    new: &config::Tunnel,
    files: &[Arc<config::Tunnel>],
) -> Result<(), Failure> {
    let others = files
        .iter()
        .filter(|it| it.leak_guard && it.name != old.name);
    let remaining: HashSet<_> = new.routes().collect();
    let removed = old.routes().filter(|route| !remaining.contains(route));
    let removed: Vec<_> = removed.map(|(_, net)| net).collect();
    let starts: BTreeSet<_> = removed.iter().map(IpNet::addr).collect();
    let removed: PrefixTable<()> = removed.into_iter().map(|net| (net, ())).collect();
    let overlaps = |net: &IpNet| {
        removed.lookup(net.addr()).is_some()
            || starts.range(net.addr()..=net.broadcast()).next().is_some()
    };
    for other in others {
        let moving = other.routes().filter(|(_, net)| overlaps(net));
        provision::guard_ahead(&other.name, &Vec::from_iter(moving))?;
    }
    Ok(())
}

pub(super) fn lacks_tunnel(old: &config::Tunnel) -> Failure {
    let file = escape(&old.file.to_string_lossy());
    Failure::new(
        format_args!("{file} no longer has a tunnel named {}", old.name),
        "to rename or remove a tunnel, run `tightwire reload` without a name",
    )
}

impl ManagedTunnel {
    fn reload(
        &mut self,
        file: &Arc<config::Tunnel>,
        control: &ControlHandle,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let indexed = File::new(Arc::clone(file));
        let applied = control.call_on(self.id, |tunnel, shared| {
            tunnel.reload(indexed, None, shared)
        });
        applied.unwrap_or(Ok(()))?;
        let old = std::mem::replace(&mut self.file, Arc::clone(file));
        self.follow_dns(&old.dns, warnings);
        tracing::info!("{} is reloaded: peers: {}", file.name, file.peers.len());
        Ok(())
    }

    pub(super) fn follow_dns(&mut self, old: &config::Dns, warnings: &mut Vec<String>) {
        if let Some(hooks) = self.hooks.as_mut().filter(|_| self.file.dns != *old) {
            warnings.extend(hooks.set_dns(&self.file.dns).err().map(|it| it.to_string()));
        }
    }

    fn follow_hooks(
        &mut self,
        control: &ControlHandle,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let Some(hooks) = (self.hooks.as_mut()).filter(|it| !it.match_config(&self.file)) else {
            return Ok(());
        };
        if !hooks.stay_up_in(&self.file) {
            // The down hooks will run, and may remove the tunnel's firewall rules.
            let id = self.id;
            control.call(move |it| it.hold_traffic(id));
        }
        let changed = hooks.change_to(&self.file, warnings);
        control.call(|it| it.release_traffic());
        changed
    }
}

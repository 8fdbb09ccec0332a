//! Reads the files again, and applies the difference.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ipnet::IpNet;
use sd_notify::NotifyState;
use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_device::File;
use tightwire_host::provision;
use tightwire_packet::PrefixTable;
use tightwire_sandbox::secrets;

use super::{ManagedTunnel, Supervisor, memory};
use crate::Failure;
use crate::daemon::control::ControlHandle;
use crate::daemon::systemd;
use crate::failure::in_any_order;
use crate::text::escape;

impl Supervisor {
    /// Reloads one tunnel, or all. Returns the warnings.
    pub(super) fn reload(&mut self, only: Option<TunnelId>) -> Result<Vec<String>, Failure> {
        systemd::notify(NotifyState::Reloading);
        let outcome = secrets::with_stack_wipe(|| self.try_to_reload(only));
        match &outcome {
            Ok(warnings) => warnings.iter().for_each(|it| tracing::warn!("{it}")),
            Err(failure) => tracing::error!("cannot reload: {failure}"),
        }
        systemd::notify(NotifyState::Ready);
        outcome
    }

    /// All files are read, since they are checked against each other.
    fn try_to_reload(&mut self, only: Option<TunnelId>) -> Result<Vec<String>, Failure> {
        if self.sources.files.is_empty() {
            return Err(Failure::new(
                "wg-quick has set this tunnel up, so the gateway knows no file",
                "use `wg syncconf NAME <(wg-quick strip NAME)`",
            ));
        }
        let config =
            config::load_within(&self.sources.files, &self.sources.overrides, memory::free())?;
        let files: Vec<_> = config.tunnels.into_iter().map(Arc::new).collect();
        let mut steps = Vec::new();
        for (index, tunnel) in self.tunnels.iter().enumerate() {
            if only.is_none_or(|id| id == tunnel.id) {
                let file = successor(&files, &tunnel.file)?;
                steps.push((index, tunnel.pre_up_settings.complete(&file)));
            }
        }
        memory::check_room(
            steps
                .iter()
                .map(|(index, new)| (&self.tunnels[*index].file, new)),
        )?;
        for (index, new) in &steps {
            self.guard_moving_prefixes(&self.tunnels[*index].file, new, &files)?;
        }

        let mut warnings = config.warnings;
        if (config.dataplane, config.metrics) != self.process {
            warnings.push("[dataplane] and [metrics] change only with a restart".into());
        }
        let outcome = in_any_order(steps, |(index, file)| {
            self.tunnels[*index].reload(file, &self.server.control, &mut warnings)
        });
        outcome.map(|_| warnings)
    }

    /// A prefix that moves to another tunnel gets that tunnel's leak guard first, so that its
    /// packets cannot leak between the two reloads.
    fn guard_moving_prefixes(
        &self,
        old: &config::Tunnel,
        new: &config::Tunnel,
        files: &[Arc<config::Tunnel>],
    ) -> Result<(), Failure> {
        let runs = |name: &String| self.tunnels.iter().any(|it| it.file.name == *name);
        let others = files
            .iter()
            .filter(|it| it.leak_guard && it.name != old.name && runs(&it.name));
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
}

/// The tunnel's new settings.
pub(super) fn successor(
    files: &[Arc<config::Tunnel>],
    old: &config::Tunnel,
) -> Result<Arc<config::Tunnel>, Failure> {
    let new = files
        .iter()
        .find(|new| (&new.file, &new.name) == (&old.file, &old.name));
    new.cloned().ok_or_else(|| {
        let file = escape(&old.file.to_string_lossy());
        Failure::new(
            format_args!("{file} no longer has a tunnel named {}", old.name),
            "restart the gateway to rename or remove a tunnel",
        )
    })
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
        if let Some(hooks) = &mut self.hooks {
            if !hooks.match_config(file) {
                warnings.push(format!(
                    "the hooks of {} change only with a restart",
                    file.name
                ));
            }
            if file.dns != old.dns {
                warnings.extend(hooks.set_dns(&file.dns).err().map(|it| it.to_string()));
            }
        }
        tracing::info!("{} is reloaded: peers: {}", file.name, file.peers.len());
        Ok(())
    }
}

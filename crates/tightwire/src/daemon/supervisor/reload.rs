//! Reads the files again, and applies the difference.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use ipnet::IpNet;
use sd_notify::NotifyState;
use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_host::provision;
use tightwire_packet::PrefixTable;
use tightwire_sandbox::secrets;

use super::{Keeper, Kept, memory};
use crate::Failure;
use crate::cli::terminal::escape;
use crate::daemon::mailbox::Mailbox;
use crate::daemon::systemd;
use crate::daemon::tunnel::File;
use crate::failure::in_any_order;

impl Keeper {
    /// One tunnel, or all. Returns the warnings.
    pub(super) fn reload(&mut self, only: Option<TunnelId>) -> Result<Vec<String>, Failure> {
        systemd::tell(NotifyState::Reloading);
        let outcome = secrets::without_traces(|| self.try_to_reload(only));
        match &outcome {
            Ok(warnings) => warnings.iter().for_each(|it| tracing::warn!("{it}")),
            Err(failure) => tracing::error!("cannot reload: {failure}"),
        }
        systemd::tell(NotifyState::Ready);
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
        for (place, kept) in self.tunnels.iter().enumerate() {
            if only.is_none_or(|id| id == kept.id) {
                let file = successor(&files, &kept.file)?;
                steps.push((place, kept.pre_up_settings.complete(&file)));
            }
        }
        memory::check_room(
            steps
                .iter()
                .map(|(place, new)| (&self.tunnels[*place].file, new)),
        )?;
        for (place, new) in &steps {
            self.guard_moving(&self.tunnels[*place].file, new, &files)?;
        }

        let mut warnings = config.warnings;
        if (config.dataplane, config.metrics) != self.process {
            warnings.push("[dataplane] and [metrics] change only with a restart".into());
        }
        let outcome = in_any_order(steps, |(place, file)| {
            self.tunnels[*place].reload(file, &self.desk.mailbox, &mut warnings)
        });
        outcome.map(|_| warnings)
    }

    /// What a tunnel gives up to another must not be without a route and a guard in between.
    fn guard_moving(
        &self,
        old: &config::Tunnel,
        new: &config::Tunnel,
        files: &[Arc<config::Tunnel>],
    ) -> Result<(), Failure> {
        let runs = |name: &String| self.tunnels.iter().any(|it| it.file.name == *name);
        let others = files
            .iter()
            .filter(|it| it.leak_guard && it.name != old.name && runs(&it.name));
        let kept: HashSet<_> = new.routes().collect();
        let given_up = old.routes().filter(|route| !kept.contains(route));
        let given_up: Vec<_> = given_up.map(|(_, net)| net).collect();
        let starts: BTreeSet<_> = given_up.iter().map(IpNet::addr).collect();
        let given_up: PrefixTable<()> = given_up.into_iter().map(|net| (net, ())).collect();
        let overlaps = |net: &IpNet| {
            given_up.lookup(net.addr()).is_some()
                || starts.range(net.addr()..=net.broadcast()).next().is_some()
        };
        for other in others {
            let moving = other.routes().filter(|(_, net)| overlaps(net));
            provision::guard_ahead(&other.name, &Vec::from_iter(moving))?;
        }
        Ok(())
    }
}

fn successor(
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

impl Kept {
    fn reload(
        &mut self,
        file: &Arc<config::Tunnel>,
        mailbox: &Mailbox,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let indexed = File::new(Arc::clone(file));
        let applied = mailbox.call_on(self.id, |tunnel, common| tunnel.reload(indexed, common));
        applied.unwrap_or(Ok(()))?;
        let old = std::mem::replace(&mut self.file, Arc::clone(file));
        if let Some(hooks) = &mut self.hooks {
            if !hooks.are_those_of(file) {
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

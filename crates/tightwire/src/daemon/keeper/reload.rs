//! Reads the files again, and applies the difference.

use std::sync::Arc;

use sd_notify::NotifyState;
use tightwire_config as config;
use tightwire_engine::TunnelId;

use super::{Keeper, Kept};
use crate::Failure;
use crate::daemon::mailbox::Mailbox;
use crate::daemon::systemd;
use crate::daemon::tunnel::File;
use crate::terminal::escape;

impl Keeper {
    /// One tunnel, or all. Returns the warnings.
    pub(super) fn reload(&mut self, only: Option<TunnelId>) -> Result<Vec<String>, Failure> {
        systemd::tell(NotifyState::Reloading);
        let outcome = self.try_to_reload(only);
        match &outcome {
            Ok(warnings) => warnings.iter().for_each(|it| tracing::warn!("{it}")),
            Err(failure) => tracing::error!("cannot reload: {failure}"),
        }
        systemd::tell(NotifyState::Ready);
        outcome
    }

    /// All files are read, since they are checked against each other.
    fn try_to_reload(&mut self, only: Option<TunnelId>) -> Result<Vec<String>, Failure> {
        let wanted = |tunnel: &&mut Kept| only.is_none_or(|id| id == tunnel.id);
        let mut tunnels: Vec<_> = self.tunnels.iter_mut().filter(wanted).collect();
        if tunnels
            .iter()
            .any(|it| !self.sources.files.contains(&it.file.file))
        {
            return Err(Failure::new(
                "wg-quick has set this tunnel up, so the gateway knows no file",
                "use `wg syncconf NAME <(wg-quick strip NAME)`",
            ));
        }
        let mut config = config::load(&self.sources.files, &self.sources.overrides)?;
        let successor = |kept: &&mut Kept| take_successor(&mut config.tunnels, &kept.file);
        let files: Vec<_> = tunnels.iter().map(successor).collect::<Result<_, _>>()?;

        let mut warnings = config.warnings;
        if (config.dataplane, config.metrics) != self.process {
            warnings.push("[dataplane] and [metrics] change only with a restart".into());
        }
        let reload = |(kept, file): (&mut &mut Kept, _)| {
            kept.reload(file, &self.desk.mailbox, &mut warnings)
        };
        let outcomes = tunnels.iter_mut().zip(files).map(reload);
        outcomes.fold(Ok(()), Result::and).map(|()| warnings)
    }
}

fn take_successor(
    files: &mut Vec<config::Tunnel>,
    old: &config::Tunnel,
) -> Result<config::Tunnel, Failure> {
    let is_successor = |new: &config::Tunnel| (&new.file, &new.name) == (&old.file, &old.name);
    let place = files.iter().position(is_successor).ok_or_else(|| {
        let file = escape(&old.file.to_string_lossy());
        Failure::new(
            format_args!("{file} no longer has a tunnel named {}", old.name),
            "restart the gateway to rename or remove a tunnel",
        )
    })?;
    Ok(files.swap_remove(place))
}

impl Kept {
    fn reload(
        &mut self,
        file: config::Tunnel,
        mailbox: &Mailbox,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let file = Arc::new(file);
        let indexed = File::new(Arc::clone(&file));
        let applied = mailbox.call_on(self.id, |tunnel, common| tunnel.reload(indexed, common));
        applied.unwrap_or(Ok(()))?;
        let old = std::mem::replace(&mut self.file, Arc::clone(&file));
        if let Some(hooks) = &mut self.hooks {
            if !hooks.are_those_of(&file) {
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

//! Where a process's settings come from, and which of its files' tunnels have been taken down.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tightwire_config::{self as config, Config, Overrides};

use super::service::{Service, Unit};
use crate::Failure;

#[derive(Default)]
pub struct Sources {
    pub files: Vec<PathBuf>,
    pub overrides: Overrides,
    /// Present if the files were found, and not named on the command line.
    pub service: Option<Service>,
    /// By name.
    pub stopped: BTreeMap<String, Stopped>,
    /// A pidfd of the wg-quick that has started us, and has yet to run the tunnel's up hooks.
    pub wg_quick: Option<OwnedFd>,
}

/// The file of a tunnel that has stopped while its process goes on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Stopped {
    file: OsString,
    modified: Option<SystemTime>,
}

impl Sources {
    pub fn of_files(files: Vec<PathBuf>, overrides: Overrides) -> Self {
        Self {
            files,
            overrides,
            ..Self::default()
        }
    }

    /// Also returns warnings.
    pub fn of_unit(unit: Unit) -> Result<(Self, Vec<String>), Failure> {
        let mut service = Service::new(unit);
        let (files, warnings) = service.first_files()?;
        let sources = Self {
            files,
            service: Some(service),
            ..Self::default()
        };
        Ok((sources, warnings))
    }

    pub fn is_shared_service(&self) -> bool {
        (self.service.as_ref()).is_some_and(|it| it.unit == Unit::Shared)
    }

    /// Reads the files again, within `memory`. The shared service looks for new and removed files only
    /// if it `may_change_tunnels`.
    pub fn reload<'a>(
        &mut self,
        running: impl Iterator<Item = &'a config::Tunnel>,
        may_change_tunnels: bool,
        memory: usize,
    ) -> Result<Config, Failure> {
        let searches = may_change_tunnels || !self.is_shared_service();
        let (files, warnings) = match self.service.as_mut().filter(|_| searches) {
            Some(service) => service.files(memory)?,
            None => (self.needed_files(running), Vec::new()),
        };
        let mut config = config::load_within(&files, &self.overrides, memory)?;
        config.warnings.extend(warnings);
        (self.stopped).retain(|_, it| files.iter().any(|file| *file == it.file));
        self.files = files;
        Ok(config)
    }

    /// The files, without those that are gone and that nothing running has come from.
    pub fn needed_files<'a>(
        &self,
        running: impl Iterator<Item = &'a config::Tunnel>,
    ) -> Vec<PathBuf> {
        let in_use = Vec::from_iter(running.map(|it| &it.file));
        let is_optional = |file: &PathBuf| {
            !in_use.contains(&file)
                && (self.service.is_some() || self.stopped.values().any(|it| *file == it.file))
        };
        let is_needed = |file: &&PathBuf| file.exists() || !is_optional(file);
        self.files.iter().filter(is_needed).cloned().collect()
    }

    pub fn note_stopped(&mut self, tunnel: &config::Tunnel) {
        (self.stopped).insert(tunnel.name.clone(), Stopped::of(&tunnel.file));
    }

    /// A reload must not undo `down`, so a stopped tunnel stays down until its file is touched.
    pub fn stays_down(&self, tunnel: &config::Tunnel) -> bool {
        self.stopped.get(&tunnel.name) == Some(&Stopped::of(&tunnel.file))
    }
}

impl Stopped {
    fn of(file: &Path) -> Self {
        Self {
            file: file.into(),
            modified: file.metadata().and_then(|it| it.modified()).ok(),
        }
    }
}

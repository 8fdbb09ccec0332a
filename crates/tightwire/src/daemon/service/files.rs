//! Finds the configuration files for a service.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tightwire_config::{Config, Dataplane, Overrides};
use tightwire_sys::Error;

use crate::Failure;

/// The `[dataplane]` and `[metrics]` of every service that has none of its own.
const SHARED: &str = "dataplane.toml";

pub struct Directories<'a> {
    pub tightwire: &'a Path,
    pub wireguard: &'a Path,
    /// The most bytes that reading files may take.
    pub memory: usize,
}

#[derive(Debug, Default)]
pub struct Files {
    pub own: Vec<PathBuf>,
    /// `dataplane.toml`, if it applies.
    pub shared: Option<PathBuf>,
    pub warning: Option<String>,
}

impl Files {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.own.iter().chain(&self.shared).cloned().collect()
    }
}

impl Directories<'_> {
    pub fn of_tunnel(&self, name: &str) -> Result<Files, Failure> {
        let toml = self.tightwire.join(format!("{name}.toml"));
        let conf = self.wireguard.join(format!("{name}.conf"));
        let mut files = Files::default();
        if exists(&toml) {
            files.own.push(toml.clone());
        }
        let own = self.load(&files.own)?;
        if !own.tunnels.is_empty() {
            files.shared = self.shared().filter(|shared| {
                !has_process_settings(&own) && !self.has_section_of(toml.clone(), shared.clone())
            });
            let (toml, path) = (toml.display(), conf.display());
            let warning = format!("{toml} defines {name}, so {path} is not read");
            files.warning = exists(&conf).then_some(warning);
        } else if exists(&conf) {
            files.shared = self.shared().filter(|_| files.own.is_empty());
            files.own.insert(0, conf);
        } else {
            let (toml, conf) = (toml.display(), conf.display());
            return Err(Failure::new(
                format!("there is no {conf}, and no [interface] in {toml}"),
                "write one of them, or correct the tunnel's name",
            ));
        }
        if let Some(shared) = self.shared().filter(|_| files.shared.is_none())
            && self
                .load(std::slice::from_ref(&shared))
                .is_ok_and(|it| it.metrics.is_some())
            && own.metrics.is_none()
        {
            let (toml, shared) = (toml.display(), shared.display());
            let warning = format!("{toml} takes the place of {shared}; copy [metrics] into it");
            files.warning.get_or_insert(warning);
        }
        self.check_name(&files, name)?;
        Ok(files)
    }

    /// The files for a device that wg-quick sets up. Only their process settings are used.
    pub fn of_device(&self, name: &str) -> Files {
        let own = Some(self.tightwire.join(format!("{name}.toml"))).filter(|it| exists(it));
        Files {
            shared: self.shared().filter(|_| own.is_none()),
            own: Vec::from_iter(own),
            warning: None,
        }
    }

    pub fn all_files(&self) -> Result<Files, Failure> {
        let directory = self.tightwire.display();
        let mut own = match list(self.tightwire) {
            Err(os) if os.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(|os| {
                Error::system(format_args!("read {directory}"), &os).with_cure("run as root")
            })?,
        };
        let shared = self.shared();
        own.retain(|path| Some(path) != shared.as_ref());
        own.sort();
        Ok(Files {
            own,
            shared,
            warning: None,
        })
    }

    /// Like [`Self::all_files`], but fails if they have no tunnel.
    pub fn of_all_tunnels(&self) -> Result<Files, Failure> {
        let (files, directory) = (self.all_files()?, self.tightwire.display());
        if self.load(&files.paths())?.tunnels.is_empty() {
            let example = self.wireguard.join("wg0.conf");
            return Err(Failure::new(
                format!("no .toml or .conf file in {directory} defines a tunnel"),
                format!(
                    "put one there, or link it: ln -s {} {directory}/",
                    example.display()
                ),
            ));
        }
        Ok(files)
    }

    fn shared(&self) -> Option<PathBuf> {
        Some(self.tightwire.join(SHARED)).filter(|path| exists(path))
    }

    pub fn load(&self, files: &[PathBuf]) -> Result<Config, Failure> {
        Ok(tightwire_config::load_within(
            files,
            &Overrides::default(),
            self.memory,
        )?)
    }

    /// Whether `valid` repeats a section of `other`. A section that only restates the defaults cannot
    /// be seen in the parsed settings, but loading both files together fails.
    fn has_section_of(&self, valid: PathBuf, other: PathBuf) -> bool {
        let both = [valid, other];
        self.load(&both).is_err() && self.load(&both[1..]).is_ok()
    }

    /// A unit reloads the tunnel with its instance's name, so the file must define that tunnel.
    fn check_name(&self, files: &Files, name: &str) -> Result<(), Failure> {
        let tunnels = self.load(&files.paths())?.tunnels;
        let Some(other) = tunnels.iter().find(|tunnel| tunnel.name != name) else {
            return Ok(());
        };
        let (file, other) = (other.file.display(), &other.name);
        Err(Failure::new(
            format!("{file} defines the tunnel {other}, but this service is for {name}"),
            format!("name that file {other}.toml, or remove its `name`"),
        ))
    }
}

pub fn has_process_settings(config: &Config) -> bool {
    config.dataplane != Dataplane::default() || config.metrics.is_some()
}

/// A broken link or an unreadable directory counts as existing, so that reading it reports the
/// error.
fn exists(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_err_and(|os| os.kind() == ErrorKind::NotFound)
}

/// Lists the configuration files, except hidden ones such as editors leave behind.
fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        let bytes = name.as_encoded_bytes();
        if !bytes.starts_with(b".") && (bytes.ends_with(b".toml") || bytes.ends_with(b".conf")) {
            files.push(directory.join(name));
        }
    }
    Ok(files)
}

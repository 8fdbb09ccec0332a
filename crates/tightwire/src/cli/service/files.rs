//! Which files a service runs.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tightwire_config::{Config, Dataplane, Overrides};
use tightwire_sys::Error;

use crate::Failure;

/// The process settings of every service that has none of its own.
const SHARED: &str = "dataplane.toml";

pub struct Directories<'a> {
    pub tightwire: &'a Path,
    pub wireguard: &'a Path,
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
        if is_there(&toml) {
            files.own.push(toml.clone());
        }
        let own = load(&files.own)?;
        if !own.tunnels.is_empty() {
            files.shared = self.shared().filter(|shared| {
                !has_process_settings(&own) && !has_section_of(toml.clone(), shared.clone())
            });
            let (toml, path) = (toml.display(), conf.display());
            let warning = format!("{toml} defines {name}, so {path} is not read");
            files.warning = is_there(&conf).then_some(warning);
        } else if is_there(&conf) {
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
            && load(std::slice::from_ref(&shared)).is_ok_and(|it| it.metrics.is_some())
            && own.metrics.is_none()
        {
            let (toml, shared) = (toml.display(), shared.display());
            let warning = format!("{toml} takes the place of {shared}; copy [metrics] into it");
            files.warning.get_or_insert(warning);
        }
        check_name(&files, name)?;
        Ok(files)
    }

    /// Only process settings count, since wg-quick brings the tunnel's.
    pub fn of_device(&self, name: &str) -> Files {
        let own = Some(self.tightwire.join(format!("{name}.toml"))).filter(|it| is_there(it));
        Files {
            shared: self.shared().filter(|_| own.is_none()),
            own: Vec::from_iter(own),
            warning: None,
        }
    }

    pub fn of_all_tunnels(&self) -> Result<Files, Failure> {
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
        let files = Files {
            own,
            shared,
            warning: None,
        };
        if load(&files.paths())?.tunnels.is_empty() {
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
        Some(self.tightwire.join(SHARED)).filter(|path| is_there(path))
    }
}

pub fn load(files: &[PathBuf]) -> Result<Config, Failure> {
    Ok(tightwire_config::load(files, &Overrides::default())?)
}

pub fn has_process_settings(config: &Config) -> bool {
    config.dataplane != Dataplane::default() || config.metrics.is_some()
}

/// A section that only repeats the defaults shows in nothing but its clash with the other file's.
fn has_section_of(sound: PathBuf, other: PathBuf) -> bool {
    let both = [sound, other];
    load(&both).is_err() && load(&both[1..]).is_ok()
}

/// The unit reloads its tunnel by the unit's name.
fn check_name(files: &Files, name: &str) -> Result<(), Failure> {
    let tunnels = load(&files.paths())?.tunnels;
    let Some(other) = tunnels.iter().find(|tunnel| tunnel.name != name) else {
        return Ok(());
    };
    let (file, other) = (other.file.display(), &other.name);
    Err(Failure::new(
        format!("{file} defines the tunnel {other}, but this service is for {name}"),
        format!("name that file {other}.toml, or remove its `name`"),
    ))
}

/// A broken link or a closed directory counts, so that reading it tells what is wrong.
fn is_there(path: &Path) -> bool {
    !fs::symlink_metadata(path).is_err_and(|os| os.kind() == ErrorKind::NotFound)
}

/// Without hidden files, which editors leave.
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

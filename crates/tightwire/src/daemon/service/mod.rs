//! Which files a systemd unit runs, and which of them it must leave to another unit.

mod files;
mod lease;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use files::{Directories, Files};
pub use lease::Leases;
use serde::{Deserialize, Serialize};
use tightwire_config::{Tunnel, XdpMode};

use crate::Failure;
use crate::api::control_socket;
use crate::text::escape;

const CURE_FOR_SHARING: &str = "to share NICs, link the tunnels' files into /etc/tightwire and \
                                run tightwire.service in place of their units; or give each \
                                its own [dataplane] in /etc/tightwire/NAME.toml";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    /// tightwire.service.
    Shared,
    /// tightwire@NAME.service.
    Instance(String),
    /// A device that another program sets up, with the process settings that its unit would have.
    Device(String),
}

pub struct Service {
    pub unit: Unit,
    pub leases: Leases<'static>,
}

impl Service {
    pub fn new(unit: Unit) -> Self {
        let holder = match &unit {
            Unit::Shared => "tightwire.service".into(),
            Unit::Instance(name) => format!("tightwire@{name}.service"),
            Unit::Device(name) => format!("the device {name}"),
        };
        let leases = Leases::new(Path::new(control_socket::DIRECTORY), holder);
        Self { unit, leases }
    }

    /// Returns the files for a start, and warnings.
    pub fn first_files(&mut self) -> Result<(Vec<PathBuf>, Vec<String>), Failure> {
        if self.unit == Unit::Shared {
            directories(usize::MAX).of_all_tunnels()?;
        }
        self.files(usize::MAX)
    }

    /// Returns the files, which may have no tunnel, and warnings. Reading them may take `memory`.
    pub fn files(&mut self, memory: usize) -> Result<(Vec<PathBuf>, Vec<String>), Failure> {
        let directories = directories(memory);
        let mut files = match &self.unit {
            Unit::Shared => directories.all_files()?,
            Unit::Instance(name) => directories.of_tunnel(name)?,
            Unit::Device(name) => directories.of_device(name),
        };
        let warnings = resolve_conflicts(&directories, &mut files, &mut self.leases)?;
        Ok((files.paths(), warnings))
    }
}

/// The file from which the tunnel's unit would run it.
pub fn file_of(name: &str) -> Result<PathBuf, Failure> {
    Ok(directories(usize::MAX).of_tunnel(name)?.own.remove(0))
}

/// The tunnels in the shared service's files.
pub fn shared_tunnels() -> Result<Vec<Tunnel>, Failure> {
    let directories = directories(usize::MAX);
    let files = directories.of_all_tunnels()?;
    Ok(directories.load(&files.paths())?.tunnels)
}

fn directories(memory: usize) -> Directories<'static> {
    Directories {
        tightwire: Path::new("/etc/tightwire"),
        wireguard: Path::new("/etc/wireguard"),
        memory,
    }
}

/// Two processes cannot share a NIC, a metrics port or pinned CPUs. The later process starts
/// without them and returns warnings, since a tunnel that stays down after a reboot may lock its
/// operator out.
fn resolve_conflicts(
    directories: &Directories,
    files: &mut Files,
    leases: &mut Leases,
) -> Result<Vec<String>, Failure> {
    leases.forget_needs();
    let mut warnings = Vec::from_iter(files.warning.take());
    if let Some(shared) = &files.shared
        && let settings = directories.load(std::slice::from_ref(shared))?
        && files::has_process_settings(&settings)
        && let Err(holder) = leases.take("dataplane")
    {
        // The other instance may still exit and free the tunnel's name, and we would run without
        // ports.
        if holder == leases.holder() {
            return Err(Failure::new(
                format_args!("{holder} is running already, or has not finished exiting"),
                "stop it, or try again in a moment",
            ));
        }
        let cause = format!("{holder} is using {}", shared.display());
        if settings.dataplane.xdp != XdpMode::Auto {
            return Err(Failure::new(cause, CURE_FOR_SHARING));
        }
        warnings.push(format!(
            "{cause}, so this process runs without it; {CURE_FOR_SHARING}"
        ));
        files.shared = None;
    }
    for port in directories.load(&files.paths())?.dataplane.ports {
        if let Err(holder) = leases.take(&format!("port-{port}")) {
            let port = escape(&port);
            warnings.push(format!("{holder} has the port {port}; {CURE_FOR_SHARING}"));
        }
    }
    Ok(warnings)
}

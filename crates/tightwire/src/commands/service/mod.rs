//! `service`: `up`, for the files that a systemd unit stands for.

mod files;
mod lease;

use std::path::Path;

use tightwire_config::{Overrides, Tunnel, XdpMode};

use crate::cli::tunnel_name;
use crate::{Failure, control_socket, daemon, terminal};
use files::{Directories, Files};
use lease::Leases;

const CURE_FOR_SHARING: &str = "to share NICs, link the tunnels' files into /etc/tightwire and \
                                run tightwire.service in place of their units; or give each \
                                its own [dataplane] in /etc/tightwire/NAME.toml";

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel of /etc/tightwire/NAME.toml, or else /etc/wireguard/NAME.conf [default: those of
    /// all files in /etc/tightwire]
    #[arg(value_parser = tunnel_name)]
    name: Option<String>,
    /// Reload the running tunnels of /etc/tightwire instead, and no others
    #[arg(long, conflicts_with = "name")]
    reload: bool,
}

pub fn service(options: Options) -> Result<(), Failure> {
    let directories = Directories {
        tightwire: Path::new("/etc/tightwire"),
        wireguard: Path::new("/etc/wireguard"),
    };
    let mut files = match &options.name {
        Some(name) => directories.of_tunnel(name)?,
        None => directories.of_all_tunnels()?,
    };
    if options.reload {
        return reload(&files);
    }
    let holder = options.name.map(|name| format!("@{name}"));
    let holder = format!("tightwire{}.service", holder.unwrap_or_default());
    let mut leases = Leases::new(Path::new(control_socket::DIRECTORY), holder);
    for warning in share_machine(&mut files, &mut leases)? {
        terminal::warn(warning);
    }
    daemon::run(&files.paths(), &Overrides::default())
}

/// Two processes cannot share a NIC, a metrics port or pinned CPUs. The later one does without
/// them and returns warnings, since a tunnel that stays down after a reboot may lock its operator
/// out.
fn share_machine(files: &mut Files, leases: &mut Leases) -> Result<Vec<String>, Failure> {
    let mut warnings = Vec::from_iter(files.warning.take());
    if let Some(shared) = &files.shared
        && let settings = files::load(std::slice::from_ref(shared))?
        && files::has_process_settings(&settings)
        && let Err(holder) = leases.take("dataplane")
    {
        let cause = format!("{holder} is using {}", shared.display());
        if settings.dataplane.xdp != XdpMode::Auto {
            return Err(Failure::new(cause, CURE_FOR_SHARING));
        }
        warnings.push(format!(
            "{cause}, so this process runs without it; {CURE_FOR_SHARING}"
        ));
        files.shared = None;
    }
    for port in files::load(&files.paths())?.dataplane.ports {
        if let Err(holder) = leases.take(&format!("port-{port}")) {
            let port = terminal::escape(&port);
            warnings.push(format!("{holder} has the port {port}; {CURE_FOR_SHARING}"));
        }
    }
    Ok(warnings)
}

/// A tunnel that fails does not keep the others from reloading.
fn reload(files: &Files) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for Tunnel { name, .. } in files::load(&files.paths())?.tunnels {
        let is_idle = control_socket::not_running(&name).cause;
        let reloaded =
            super::reload(Some(name)).map_err(|failure| match failure.cause == is_idle {
                true => Failure::new(is_idle, "a new tunnel needs `systemctl restart tightwire`"),
                false => failure,
            });
        outcome = outcome.and(reloaded);
    }
    outcome
}

#[cfg(test)]
mod tests;

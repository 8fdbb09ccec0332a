//! `service`: runs `up` with the files that belong to a systemd unit.

mod files;
mod lease;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use tightwire_config::{Overrides, Tunnel, XdpMode};

use crate::api::control_socket;
use crate::cli::args::tunnel_name;
use crate::cli::terminal;
use crate::failure::in_any_order;
use crate::text::escape;
use crate::{Failure, daemon};
use files::{Directories, Files};
use lease::Leases;

const CURE_FOR_SHARING: &str = "to share NICs, link the tunnels' files into /etc/tightwire and \
                                run tightwire.service in place of their units; or give each \
                                its own [dataplane] in /etc/tightwire/NAME.toml";

static DIRECTORIES: LazyLock<Directories> = LazyLock::new(|| Directories {
    tightwire: Path::new("/etc/tightwire"),
    wireguard: Path::new("/etc/wireguard"),
});

#[derive(clap::Args)]
pub struct Options {
    /// Run /etc/tightwire/NAME.toml, or else /etc/wireguard/NAME.conf [default: all files in
    /// /etc/tightwire]
    #[arg(value_parser = tunnel_name)]
    name: Option<String>,
    /// Reload the running tunnels of /etc/tightwire instead, and no others
    #[arg(long, conflicts_with = "name")]
    reload: bool,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let mut files = match &options.name {
        Some(name) => DIRECTORIES.of_tunnel(name)?,
        None => DIRECTORIES.of_all_tunnels()?,
    };
    if options.reload {
        return reload(&files);
    }
    let holder = options.name.map(|name| format!("@{name}"));
    let holder = format!("tightwire{}.service", holder.unwrap_or_default());
    let _leases = lease(&mut files, holder)?;
    daemon::run(&files.paths(), &Overrides::default())
}

/// The file from which the tunnel's unit would run it.
pub fn file_of(name: &str) -> Result<std::path::PathBuf, Failure> {
    Ok(DIRECTORIES.of_tunnel(name)?.own.remove(0))
}

/// Runs a device for wg-quick, with the process settings that its unit would have.
pub fn serve_device(
    name: &str,
    wg_quick: Option<OwnedFd>,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<(), Failure> {
    let mut files = DIRECTORIES.of_device(name);
    let _leases = lease(&mut files, format!("wg-quick's {name}"))?;
    daemon::run_blank(name, &files.paths(), wg_quick, on_ready)
}

fn lease(files: &mut Files, holder: String) -> Result<Leases<'static>, Failure> {
    let mut leases = Leases::new(Path::new(control_socket::DIRECTORY), holder);
    let warnings = resolve_conflicts(files, &mut leases)?;
    warnings.iter().for_each(terminal::warn);
    Ok(leases)
}

/// Two processes cannot share a NIC, a metrics port or pinned CPUs. The later process starts
/// without them and returns warnings, since a tunnel that stays down after a reboot may lock its
/// operator out.
fn resolve_conflicts(files: &mut Files, leases: &mut Leases) -> Result<Vec<String>, Failure> {
    let mut warnings = Vec::from_iter(files.warning.take());
    if let Some(shared) = &files.shared
        && let settings = files::load(std::slice::from_ref(shared))?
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
    for port in files::load(&files.paths())?.dataplane.ports {
        if let Err(holder) = leases.take(&format!("port-{port}")) {
            let port = escape(&port);
            warnings.push(format!("{holder} has the port {port}; {CURE_FOR_SHARING}"));
        }
    }
    Ok(warnings)
}

/// A tunnel that fails does not keep the others from reloading.
fn reload(files: &Files) -> Result<(), Failure> {
    let reload = |Tunnel { name, .. }: &Tunnel| {
        super::reload::reload_one(name)?.ok_or_else(|| {
            let cause = control_socket::not_running(name).cause;
            Failure::new(cause, "a new tunnel needs `systemctl restart tightwire`")
        })
    };
    in_any_order(files::load(&files.paths())?.tunnels, reload).map(drop)
}

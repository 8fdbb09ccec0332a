//! `service`: runs `up` with the files that belong to a systemd unit.

use tightwire_config::Tunnel;

use super::reload::ask;
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::cli::args::tunnel_name;
use crate::cli::terminal;
use crate::daemon::service::{self, Unit};
use crate::daemon::{self, Sources};
use crate::failure::in_any_order;

#[derive(clap::Args)]
pub struct Options {
    /// Run /etc/tightwire/NAME.toml, or else /etc/wireguard/NAME.conf [default: all files in
    /// /etc/tightwire]
    #[arg(value_parser = tunnel_name)]
    name: Option<String>,
    /// Reload the service that runs /etc/tightwire instead, and no other
    #[arg(long, conflicts_with = "name")]
    reload: bool,
}

pub fn run(options: Options) -> Result<(), Failure> {
    if options.reload {
        return reload();
    }
    daemon::run(sources(options.name.map_or(Unit::Shared, Unit::Instance))?)
}

pub fn sources(unit: Unit) -> Result<Sources, Failure> {
    let (sources, warnings) = Sources::of_unit(unit)?;
    warnings.iter().for_each(terminal::warn);
    Ok(sources)
}

fn reload() -> Result<(), Failure> {
    let mut processes = control_socket::processes()?;
    // Another network namespace may have such a service too.
    processes.sort_by_cached_key(|it| control_socket::ensure_here(&it.0).is_err());
    let mut processes = processes.into_iter();
    if let Some((name, _)) =
        processes.find(|it| it.1.as_ref().is_some_and(|it| it.is_shared_service))
    {
        return ask(&name, Request::ReloadAll)?.ok_or_else(|| control_socket::not_running(&name));
    }
    // The package may have been upgraded under a service of release 0.1.0.
    let reload = |Tunnel { name, .. }: &Tunnel| {
        ask(name, Request::Reload)?.ok_or_else(|| {
            let cause = control_socket::not_running(name).cause;
            Failure::new(cause, "run `systemctl restart tightwire`")
        })
    };
    in_any_order(service::shared_tunnels()?, reload).map(drop)
}

//! `restart`: has running gateways replace their program.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::cli::terminal;

/// Without a name, one process that fails does not keep the others from restarting.
pub fn run(name: Option<String>) -> Result<(), Failure> {
    if let Some(name) = name {
        return control_socket::ensure_here(&name).and_then(|()| restart(&name));
    }
    let processes = control_socket::processes()?;
    if processes.is_empty() {
        return Err(control_socket::none_running());
    }
    let outcomes = processes.iter().map(|(name, _)| restart(name));
    let mut failures = Vec::from_iter(outcomes.filter_map(Result::err));
    let last = failures.pop();
    failures.iter().for_each(terminal::fail);
    last.map_or(Ok(()), Err)
}

fn restart(name: &str) -> Result<(), Failure> {
    let warnings: Option<Vec<String>> = match control_socket::ask(name, Request::Restart) {
        Err(failure) if control_socket::is_unknown_request(&failure) => {
            return Err(Failure::new(
                format_args!("{name} runs a release that has no `restart`, and goes on with it"),
                format_args!(
                    "when a short outage suits you, run `systemctl restart tightwire@{name}` or \
                     `systemctl restart tightwire`; without systemd, stop it and start it again"
                ),
            ));
        }
        answer => answer?,
    };
    let warnings = warnings.ok_or_else(|| control_socket::not_running(name))?;
    warnings.iter().for_each(terminal::warn);
    Ok(())
}

//! `reload`: makes running tunnels read their files again.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::cli::terminal;
use crate::failure::in_any_order;

/// Without a name, one process that fails does not keep the others from reloading.
pub fn run(name: Option<String>) -> Result<(), Failure> {
    if let Some(name) = name {
        return ask(&name, Request::Reload)?.ok_or_else(|| control_socket::not_running(&name));
    }
    let reloaded = in_any_order(control_socket::processes()?, |(name, process)| {
        let request = process
            .as_ref()
            .map_or(Request::Reload, |_| Request::ReloadAll);
        match ask(name, request) {
            Err(refusal) if control_socket::is_in_other_namespace(&refusal) => Ok(None),
            answer => answer,
        }
    })?;
    let any = reloaded.into_iter().flatten().next();
    any.ok_or_else(control_socket::none_running)
}

/// Prints the reload's warnings. Returns `None` if the tunnel does not run.
pub(super) fn ask(name: &str, request: Request) -> Result<Option<()>, Failure> {
    let warnings: Option<Vec<String>> = control_socket::ask(name, request)?;
    Ok(warnings.map(|warnings| warnings.iter().for_each(terminal::warn)))
}

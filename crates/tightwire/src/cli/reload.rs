//! `reload`: makes running tunnels read their files again.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::cli::terminal;
use crate::failure::in_any_order;

/// Without a name, one tunnel that fails does not keep the others from reloading.
pub fn run(name: Option<String>) -> Result<(), Failure> {
    if let Some(name) = name {
        return reload_one(&name)?.ok_or_else(|| control_socket::not_running(&name));
    }
    let reloaded = in_any_order(control_socket::names()?, |name| reload_one(name))?;
    let any = reloaded.into_iter().flatten().next();
    any.ok_or_else(control_socket::none_running)
}

/// Returns `None` if the tunnel does not run.
pub(super) fn reload_one(name: &str) -> Result<Option<()>, Failure> {
    let warnings: Option<Vec<String>> = control_socket::ask(name, Request::Reload)?;
    Ok(warnings.map(|warnings| warnings.iter().for_each(terminal::warn)))
}

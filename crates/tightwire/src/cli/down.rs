//! `down`: stops a tunnel, or cleans up after a gateway that has ended.

use tightwire_device::state::State;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use crate::api::control_socket::{self, Claim, Request};
use crate::cli::terminal;
use crate::daemon::hooks::Hooks;
use crate::daemon::saved;
use crate::{Failure, log};

pub fn run(name: &str) -> Result<(), Failure> {
    if control_socket::ask::<()>(name, Request::Down)?.is_some() {
        return Ok(());
    }
    // Holding the name keeps a gateway from starting meanwhile, and removes stale sockets.
    let _claim = Claim::new(name)?;
    Claim::remove_dead_uapi(name);
    log::start();
    let mut netlink = Netlink::open()?;
    let hooks = Hooks::left_over(name)?;
    if !provision::has_remains(&mut netlink, name)? && hooks.is_none() {
        terminal::warn(format_args!(
            "{name} is not running, and has no device or leak guard in this network namespace; \
             `tightwire show` lists the tunnels' names"
        ));
    }
    let record = saved::state_record(name);
    let state: Option<State> = record.read()?;
    if state.is_some_and(|state| state.is_for_saving) {
        terminal::warn(format_args!(
            "{name} has ended without saving its file; unless the host reboots, the next start \
             restores what `wg` had changed, and saves it when it stops"
        ));
    } else {
        record.remove();
    }
    saved::remove_copies(name);
    let mut remove = || Ok(provision::remove(&mut netlink, name)?);
    match hooks {
        Some(hooks) => hooks.undo(remove),
        None => remove(),
    }
}

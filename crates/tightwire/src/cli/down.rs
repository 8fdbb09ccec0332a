//! `down`: stops a tunnel, or cleans up after a gateway that has ended.

use tightwire_device::state::State;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use crate::api::control_socket::{self, Claim, Request};
use crate::cli::terminal;
use crate::daemon::caller::own_namespace;
use crate::daemon::hooks::Hooks;
use crate::daemon::saved::{self, moved_device, owner};
use crate::{Failure, log};

pub fn run(name: &str) -> Result<(), Failure> {
    log::start();
    // Another namespace's tunnel is meant only if this namespace has nothing of that name.
    if control_socket::ensure_here(name).is_err()
        && (owner::has_files(name, own_namespace()?) || has_remains(name)?)
    {
        terminal::warn(format_args!(
            "{name} goes on running in another network namespace; only this one's remains are removed"
        ));
        return clean_up(name);
    }
    if control_socket::ask::<()>(name, Request::Down)?.is_some() {
        return Ok(());
    }
    // Holding the name keeps a gateway from starting meanwhile, and removes stale sockets.
    let _claim = Claim::new(name)?;
    Claim::remove_dead_uapi(name);
    owner::take(name)?;
    let outcome = has_remains(name).and_then(|has_remains| {
        if !has_remains {
            terminal::warn(format_args!(
                "{name} is not running, and has no device or leak guard in this network namespace; \
                 `tightwire show` lists the tunnels' names"
            ));
        }
        clean_up(name)
    });
    owner::release(name);
    outcome
}

/// Whether this namespace has a device, a leak guard or hooks to undo.
fn has_remains(name: &str) -> Result<bool, Failure> {
    let netlink = &mut Netlink::open()?;
    Ok(provision::has_remains(netlink, name)?
        || Hooks::left_over(name)?.is_some()
        || moved_device::left_over(netlink, name)?.is_some())
}

fn clean_up(name: &str) -> Result<(), Failure> {
    let netlink = &mut Netlink::open()?;
    let hooks = Hooks::left_over(name)?;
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
    let mut remove = || {
        provision::remove(netlink, name)?;
        moved_device::remove(netlink, name)
    };
    match hooks {
        Some(hooks) => hooks.undo(remove),
        None => remove(),
    }
}

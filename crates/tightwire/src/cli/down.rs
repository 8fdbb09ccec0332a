//! `down`: stops a tunnel, or cleans up after a gateway that has ended.

use tightwire_device::state::State;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use crate::api::control_socket::{self, Claim, Request};
use crate::cli::terminal;
use crate::daemon::hooks::Hooks;
use crate::daemon::saved::{self, moved_device, owner};
use crate::{Failure, log};

pub fn run(name: &str) -> Result<(), Failure> {
    match control_socket::ask::<()>(name, Request::Down) {
        Ok(Some(())) => return Ok(()),
        Ok(None) => {}
        // This namespace may still have the remains of its own tunnel of that name.
        Err(refusal) if control_socket::is_in_other_namespace(&refusal) => {
            return clean_up(name)?.then_some(()).ok_or(refusal);
        }
        Err(failure) => return Err(failure),
    }
    // Holding the name keeps a gateway from starting meanwhile, and removes stale sockets.
    let _claim = Claim::new(name)?;
    Claim::remove_dead_uapi(name);
    if !owner::is_foreign(name) {
        owner::take(name)?;
    }
    let had_remains = clean_up(name);
    owner::release(name);
    if !had_remains? {
        terminal::warn(format_args!(
            "{name} is not running, and has no device or leak guard in this network namespace; \
             `tightwire show` lists the tunnels' names"
        ));
    }
    Ok(())
}

/// Returns whether this namespace had a device, a leak guard or hooks to undo.
fn clean_up(name: &str) -> Result<bool, Failure> {
    log::start();
    let netlink = &mut Netlink::open()?;
    let hooks = Hooks::left_over(name)?;
    let has_remains = hooks.is_some()
        || provision::has_remains(netlink, name)?
        || moved_device::left_over(netlink, name)?.is_some();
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
        Some(hooks) => hooks.undo(remove)?,
        None => remove()?,
    }
    Ok(has_remains)
}

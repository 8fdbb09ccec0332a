//! `down`.

use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use crate::api::control_socket::{self, Claim, Verb};
use crate::cli::terminal;
use crate::daemon::hooks::Hooks;
use crate::daemon::saved;
use crate::daemon::saved::state::State;
use crate::{Failure, log};

pub fn down(name: &str) -> Result<(), Failure> {
    if control_socket::ask::<()>(name, Verb::Down)?.is_some() {
        return Ok(());
    }
    // Keeps a gateway from starting meanwhile, and takes a dead one's sockets along.
    let _claim = Claim::new(name)?;
    Claim::remove_dead_uapi(name);
    log::start();
    let mut netlink = Netlink::open()?;
    let hooks = Hooks::left_by(name)?;
    if !provision::has_remains(&mut netlink, name)? && hooks.is_none() {
        terminal::warn(format_args!(
            "{name} is not running, and has no device or leak guard in this network namespace; \
             `tightwire show` lists the tunnels' names"
        ));
    }
    let record = State::record(name);
    if record
        .read()?
        .is_some_and(|state: State| state.is_for_saving)
    {
        terminal::warn(format_args!(
            "{name} has ended without saving its file; until a reboot, the next start takes up what \
             `wg` had changed, and its stop saves that"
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

//! `down`.

use tightwire_linux::netlink::Netlink;
use tightwire_linux::provision;

use crate::control_socket::{self, Claim, Verb};
use crate::{Failure, terminal};

pub fn down(name: &str) -> Result<(), Failure> {
    if control_socket::ask::<()>(name, Verb::Down)?.is_some() {
        return Ok(());
    }
    // Keeps a gateway from starting meanwhile, and takes a dead one's socket along.
    let _claim = Claim::new(name)?;
    let mut netlink = Netlink::open()?;
    if !provision::has_remains(&mut netlink, name)? {
        terminal::warn(format_args!(
            "{name} is not running, and has no device or leak guard in this network namespace"
        ));
    }
    Ok(provision::remove(&mut netlink, name)?)
}

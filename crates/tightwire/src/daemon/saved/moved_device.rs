//! Records where a tunnel's device has been moved, so that `up` and `down` find it without a gateway.

use tightwire_host::netlink::Netlink;
use tightwire_host::provision::MovedDevice;

use super::{Record, owner};
use crate::Failure;
use crate::text::escape;

fn record(tunnel: &str) -> Record {
    Record::of_namespace(tunnel, owner::MOVED)
}

pub fn note(tunnel: &str, device: MovedDevice) {
    (record(tunnel).write(&device)).unwrap_or_else(|it| tracing::warn!("{it}"));
}

pub fn forget(tunnel: &str) {
    record(tunnel).remove();
    record(tunnel).remove_copies();
}

/// The device that a gateway has left in another namespace.
pub fn left_over(netlink: &mut Netlink, tunnel: &str) -> Result<Option<MovedDevice>, Failure> {
    let Some(device): Option<MovedDevice> = record(tunnel).read()? else {
        return Ok(None);
    };
    if device.is_left_over(netlink)? {
        return Ok(Some(device));
    }
    forget(tunnel);
    Ok(None)
}

pub fn remove(netlink: &mut Netlink, tunnel: &str) -> Result<(), Failure> {
    if let Some(device) = left_over(netlink, tunnel)? {
        device.delete(netlink)?;
        forget(tunnel);
    }
    Ok(())
}

/// The device through which the other namespace's packets could leave, if the moved one were deleted.
pub fn other_exit(netlink: &mut Netlink, tunnel: &str) -> Result<Option<String>, Failure> {
    let device = left_over(netlink, tunnel)?;
    let exit = device.map(|it| it.other_exit(netlink)).transpose()?;
    Ok(exit.flatten().map(|name| escape(&name)))
}

/// A start replaces the device. Taking it over would need queues that are opened in its namespace,
/// and those would keep that namespace alive.
///
/// The device's routes drop its namespace's packets. This fails if they could leak without those.
pub fn check_replaceable(netlink: &mut Netlink, tunnel: &str) -> Result<(), Failure> {
    if let Some(exit) = other_exit(netlink, tunnel)? {
        return Err(Failure::new(
            format_args!(
                "the last run's device {tunnel} is in another network namespace, whose packets \
                 could leave through {exit} without it"
            ),
            format_args!("once that can do no harm, delete it with `tightwire down {tunnel}`"),
        ));
    }
    if left_over(netlink, tunnel)?.is_some() {
        tracing::warn!(
            "{tunnel} was in another network namespace, and starts in this one; move it again, \
             unless a hook does"
        );
    }
    Ok(())
}

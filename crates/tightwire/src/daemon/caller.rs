//! Decides what a client may do, by its network namespace.
//!
//! The sockets are files, which clients of any namespace can reach. But a device's name holds only
//! within its namespace, so such a client may mean another tunnel than ours.

use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use tightwire_dataplane::TunnelId;
use tightwire_host::netlink::Link;
use tightwire_host::provision::{self, OtherNamespace};
use tightwire_sys::Error;

use super::control::ControlHandle;

/// Each level includes the ones before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    /// The client's namespace has another device of the tunnel's name.
    None,
    /// The name means nothing there, so monitoring from another container works.
    Read,
    /// The client is in the namespace of the gateway, or of the tunnel's device.
    Change,
}

/// The cookie of this process's namespace.
pub fn own_namespace() -> Result<u64, Error> {
    static COOKIE: OnceLock<u64> = OnceLock::new();
    match COOKIE.get() {
        Some(&cookie) => Ok(cookie),
        None => provision::namespace_cookie().map(|it| *COOKIE.get_or_init(|| it)),
    }
}

pub fn is_in_own_namespace(client: &UnixStream) -> bool {
    provision::cookie_of(client).is_ok_and(|it| own_namespace().is_ok_and(|own| own == it))
}

/// `control` is `None` while the control thread takes no jobs.
pub fn access(client: &UnixStream, control: Option<&ControlHandle>, id: TunnelId) -> Access {
    if is_in_own_namespace(client) {
        return Access::Change;
    }
    // Of the threads that run jobs, only the control thread may look into another namespace.
    let examine = |(control, client): (&ControlHandle, UnixStream)| {
        control.call_on(id, move |tunnel, shared| {
            tunnel.follow_device(shared);
            let (name, device) = (tunnel.device.name(), tunnel.interface.moved_device());
            OtherNamespace::of(&client, name, device).ok()
        })?
    };
    match control.zip(client.try_clone().ok()).and_then(examine) {
        Some(namespace) if namespace.has_namesake => Access::None,
        Some(namespace) if namespace.has_device => Access::Change,
        _ => Access::Read,
    }
}

/// `wg` also serves the kernel's WireGuard, whose device may have taken the name of a moved tunnel.
pub fn access_for_wg(
    client: &UnixStream,
    control: &ControlHandle,
    id: TunnelId,
    name: &str,
) -> Access {
    let has_namesake = || Link::named(name).is_some_and(|it| !provision::is_ours(&it));
    match is_in_own_namespace(client) && has_namesake() {
        true => Access::None,
        false => access(client, Some(control), id),
    }
}

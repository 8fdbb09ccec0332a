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
use super::saved::owner;

/// Each level includes the ones before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    /// The client's namespace has another device of the tunnel's name, or such a tunnel's remains.
    Namesake,
    /// The name has no other meaning there.
    Outside,
    /// The client is in the namespace of the gateway, or of the tunnel's device.
    Inside,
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
pub(super) fn access(client: &UnixStream, control: Option<&ControlHandle>, id: TunnelId) -> Access {
    if is_in_own_namespace(client) {
        return Access::Inside;
    }
    // Of the threads that run jobs, only the control thread may look into another namespace.
    let examine = |(control, client): (&ControlHandle, UnixStream)| {
        control.call_on(id, move |tunnel, shared| {
            tunnel.follow_device(shared);
            let (name, device) = (tunnel.device.name(), tunnel.interface.moved_device());
            let namespace = OtherNamespace::of(&client, name, device);
            let has_files =
                provision::cookie_of(&client).is_ok_and(|it| owner::has_files(name, it));
            match namespace {
                Ok(it) if it.has_namesake => Access::Namesake,
                Ok(it) if it.has_device => Access::Inside,
                _ if has_files => Access::Namesake,
                _ => Access::Outside,
            }
        })
    };
    let examined = control.zip(client.try_clone().ok()).and_then(examine);
    examined.unwrap_or(Access::Outside)
}

/// `wg` also serves the kernel's WireGuard, whose device may have taken the name of a moved tunnel.
pub(super) fn admits_wg(
    client: &UnixStream,
    control: &ControlHandle,
    id: TunnelId,
    name: &str,
) -> bool {
    match is_in_own_namespace(client) {
        true => Link::named(name).is_none_or(|it| provision::is_ours(&it)),
        false => access(client, Some(control), id) > Access::Namesake,
    }
}

//! Finds the routes and addresses that a tunnel's file lists, but its interface has lost.

use std::sync::Arc;

use ipnet::IpNet;
use tightwire_dataplane::TunnelId;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;
use tightwire_sys::clock;

use super::control::{self, ControlHandle};
use crate::api::health::Health;
use crate::api::status::Status;

/// The most routes, and the most addresses, that a status lists.
const MAX_LISTED: usize = 100;

/// Adds what is missing to the status. Linux scans all its routes for this, so the client's thread
/// does it instead of the control thread.
pub fn report(handle: &ControlHandle, id: TunnelId, status: &mut Status) {
    let current_file = || {
        handle.call_on(id, |it, _| {
            (Arc::clone(&it.device.file().settings), it.interface.index)
        })
    };
    // The file does not say what a device should have in another namespace.
    let Some((file, ifindex)) = current_file().filter(|_| !status.device_moved) else {
        return;
    };
    let plan = control::plan(&file, status.listen_port, Vec::new());
    let mut missing =
        match Netlink::open().and_then(|mut it| provision::missing(&mut it, &plan, ifindex)) {
            Ok(missing) => missing,
            Err(error) => return status.warnings.push(error.to_line()),
        };
    let is_complete = missing.routes.is_empty() && missing.addresses.is_empty();
    // A reload may have removed them from the file meanwhile.
    if is_complete || current_file().is_none_or(|(now, _)| !Arc::ptr_eq(&now, &file)) {
        return;
    }
    let name = &file.name;
    let link = Netlink::open()
        .ok()
        .and_then(|mut it| it.link_named(name).ok()?);
    let cure = match link {
        Some(link) if !link.is_up => format!("ip link set dev {name} up"),
        _ => format!("tightwire reload {name}"),
    };
    let mut warn = |what: &str, nets: &mut Vec<IpNet>| {
        let others = match nets.len() {
            0 => return,
            1 => String::new(),
            all => format!(" and {} more", all - 1),
        };
        let first = nets[0];
        (status.warnings).push(format!("it lacks {what} {first}{others}; run `{cure}`"));
        nets.truncate(MAX_LISTED);
    };
    warn("the route for", &mut missing.routes);
    warn("the address", &mut missing.addresses);
    (status.missing_routes, status.missing_addresses) = (missing.routes, missing.addresses);
    let peers = status.health.take().unwrap_or_default().peers;
    status.health = Some(Health::of(status, peers, clock::wall().as_secs()));
}

//! Finds the routes and addresses that a tunnel's file has, and its device has lost.

use std::sync::Arc;

use ipnet::IpNet;
use tightwire_dataplane::TunnelId;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision;

use crate::api::status::Status;
use crate::daemon::mailbox::Mailbox;

/// The most routes, and the most addresses, that a status lists.
const MOST_LISTED: usize = 100;

/// Adds them to the status. Linux walks all of its routes for this, so it runs on the client's
/// thread and not on the control thread.
pub fn report(mailbox: &Mailbox, id: TunnelId, status: &mut Status) {
    let ask = || {
        mailbox.call_on(id, |it, _| {
            (Arc::clone(&it.file.settings), it.identity.device)
        })
    };
    let Some((file, device)) = ask() else {
        return;
    };
    let plan = super::file::plan(&file, status.listen_port, Vec::new());
    let mut missing =
        match Netlink::open().and_then(|mut it| provision::missing(&mut it, &plan, device)) {
            Ok(missing) => missing,
            Err(error) => return status.warnings.push(error.to_line()),
        };
    let is_whole = missing.routes.is_empty() && missing.addresses.is_empty();
    // A reload may have removed them meanwhile.
    if is_whole || ask().is_none_or(|(now, _)| !Arc::ptr_eq(&now, &file)) {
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
        nets.truncate(MOST_LISTED);
    };
    warn("the route for", &mut missing.routes);
    warn("the address", &mut missing.addresses);
    (status.missing_routes, status.missing_addresses) = (missing.routes, missing.addresses);
}

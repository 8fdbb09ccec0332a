//! Sets up a tunnel on the host: its device, addresses, routes, leak guards and rules.
//!
//! Each object carries a mark of its owner. So a start after a crash finds what is left, and
//! [`remove`] needs only the tunnel's name.

mod difference;
mod leak_protection;
mod mtu;
mod multipath;
mod namespace;
mod nft_rules;
mod routes;
mod rules;
pub(crate) mod tun;

use std::net::SocketAddr;
use std::{fmt, io};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tightwire_sys::{Context, Error, retry_while};

use crate::netlink::{Address, Link, Netlink};
use crate::{Tun, sysctl};
pub use difference::change_routes;
pub use leak_protection::{Installed, LeakProtection};
pub use multipath::set_carrier;
pub use namespace::{Location, MovedDevice, OtherNamespace, cookie_of, locate, namespace_cookie};
pub(crate) use nft_rules::RULE_COMMENT;
pub use routes::check_routes;

/// The device alias that distinguishes our TUN devices from other programs' devices.
const ALIAS: &str = "tightwire";
/// The `txqueuelen` of a TUN device, which equals the size of a port's receive ring.
const TUN_QUEUE: u32 = tightwire_dataplane::geometry::RX_RING as u32;
/// The MTU of a new kernel WireGuard device.
const FIRST_MTU: u16 = 1420;

/// The state that a tunnel wants the host to have. A restart passes it to a later release, so a new
/// field needs a default.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    pub addresses: Vec<IpNet>,
    /// `None` derives the MTU from the routes to `endpoints`.
    pub mtu: Option<u16>,
    pub endpoints: Vec<SocketAddr>,
    pub listen_port: u16,
    pub mark: Option<u32>,
    /// The prefixes to route into the tunnel, each with its table.
    pub routes: Vec<(u32, IpNet)>,
    /// The default routes among `routes` that need rules to direct unmarked packets to them.
    pub full_tunnel: Vec<(u32, IpNet)>,
    pub leak_guard: bool,
    /// Further prefixes to guard in the main table, for routes that other programs add.
    pub guard_prefixes: Vec<IpNet>,
    /// The tunnel shares its routes with other tunnels, and its device starts without a carrier.
    pub multipath: bool,
    /// With a full tunnel, drop outside packets for `addresses`, as wg-quick does.
    pub shields_addresses: bool,
}

pub struct Device {
    pub tun: Tun,
    pub index: u32,
    pub mtu: u16,
}

pub fn is_ours(link: &Link) -> bool {
    link.alias == ALIAS
}

/// Whether an earlier run has left anything that [`remove`] would remove.
pub fn has_remains(netlink: &mut Netlink, name: &str) -> Result<bool, Error> {
    let link = netlink
        .link_named(name)
        .to(format_args!("look for the device {name}"))?;
    Ok(link.is_some_and(|link| is_ours(&link)) || !routes::guards(netlink, name)?.is_empty())
}

/// Creates only the device, for PreUp hooks. The device stays down until [`apply`] takes it over.
pub fn make_device(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    let (tun, _) = open_device(netlink, name, 1)?;
    (tun.set_persistent(true)).to(format_args!("make the device {name}"))
}

/// Makes the host match the plan. Whatever an earlier run left and the plan still wants stays in
/// place throughout. The device gets a queue for each of `readers` lanes.
pub fn apply(netlink: &mut Netlink, plan: &Plan, readers: usize) -> Result<Device, Error> {
    let (tun, link) = open_device(netlink, &plan.name, readers)?;
    let (index, mtu) = (link.index, mtu::choose(netlink, plan, link.index)?);
    tun.set_persistent(plan.leak_guard)
        .and_then(|()| netlink.set_tunnel_mtu(index, link.mtu, mtu))
        .and_then(|()| netlink.set_up(index))
        .to(format_args!("bring up {}", plan.name))?;
    if plan.multipath {
        set_carrier(&plan.name, index, false)?;
    }
    sysctl::disable_redirects(&plan.name);
    sysctl::promote_secondaries(&plan.name);
    let had_nft_rules = may_have_nft_rules(netlink)?;
    connect(netlink, plan, index)?;
    nft_rules::apply(netlink, plan, had_nft_rules)?;
    Ok(Device { tun, index, mtu })
}

/// Changes the host from one plan to the next, and rolls back on failure. This also restores what
/// the host has lost, so the two plans may be equal.
pub fn change(tun: &Tun, device: u32, old: &Plan, new: &Plan) -> Result<(), Error> {
    let netlink = &mut Netlink::open()?;
    let mut transition = |from: &Plan, to: &Plan| {
        let action = format_args!("change the device {}", to.name);
        tun.set_persistent(to.leak_guard).to(action)?;
        let link = netlink.link_named(&to.name).to(action)?;
        let link = link.ok_or(io::ErrorKind::NotFound).to(action)?;
        // An MTU set by hand stays, unless the plan's MTU changes or IPv6 needs a larger one.
        if to.mtu != from.mtu || link.mtu < mtu::minimum(to) {
            let mtu = mtu::choose(netlink, to, device)?;
            netlink.set_tunnel_mtu(device, link.mtu, mtu).to(action)?;
        }
        // A device that is down accepts no routes. It gets them when it comes up.
        if link.is_up {
            connect(netlink, to, device)?;
        }
        if from.multipath && !to.multipath {
            // A container may forbid this. With a steady carrier the sysctl has no effect anyway.
            let _ = multipath::set_membership(&to.name, false);
        }
        nft_rules::apply(netlink, to, !from.full_tunnel.is_empty())
    };
    // Report the first error, not the rollback's.
    transition(old, new).inspect_err(|_| _ = transition(new, old))
}

/// Like [`change`], for a device in another namespace. Its addresses, routes and MTU are that
/// namespace's business, so only the leak guards and rules here follow the plan.
pub fn change_guards(tun: &Tun, old: &Plan, new: &Plan) -> Result<(), Error> {
    let netlink = &mut Netlink::open()?;
    let mut transition = |to: &Plan| {
        (tun.set_persistent(to.leak_guard)).to(format_args!("change the device {}", to.name))?;
        let had_nft_rules = may_have_nft_rules(netlink)?;
        routes::apply_guards(netlink, to)?;
        rules::apply(netlink, to)?;
        nft_rules::apply(netlink, to, had_nft_rules)
    };
    transition(new).inspect_err(|_| _ = transition(old))
}

/// Updates the nftables rules after a change of only the listen port.
pub fn follow_listen_port(plan: &Plan) -> Result<(), Error> {
    nft_rules::apply(&mut Netlink::open()?, plan, false)
}

/// Gives a device that is up its addresses, routes and rules.
pub fn connect(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
    if plan.multipath {
        multipath::set_membership(&plan.name, true)?;
    }
    // Add before deleting: a device that loses its last IPv4 address loses the hooks' routes too.
    add_addresses(netlink, plan, device)?;
    routes::apply(netlink, plan, device)?;
    if delete_old_addresses(netlink, plan, device)? {
        // Such a device's next hop in a multipath route is marked dead until it joins again.
        multipath::leave_all(netlink, &plan.name, device)?;
        routes::apply(netlink, plan, device)?;
    }
    rules::apply(netlink, plan)
}

/// The addresses and routes that a plan wants and the device lacks.
#[derive(Default)]
pub struct Missing {
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
}

pub fn missing(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<Missing, Error> {
    let present = netlink.addresses().to("list the host's addresses")?;
    let is_there = |net: &IpNet| (present.iter()).any(|it| (it.device, it.net) == (device, *net));
    let addresses = plan.addresses.iter().copied();
    Ok(Missing {
        addresses: addresses.filter(|net| !is_there(net)).collect(),
        routes: routes::missing(netlink, plan, device)?,
    })
}

/// Adds leak guards for the routes that a tunnel is about to take over from another tunnel.
pub fn guard_ahead(name: &str, moving: &[(u32, IpNet)]) -> Result<(), Error> {
    let mut netlink = Netlink::open()?;
    moving.iter().try_for_each(|&(table, net)| {
        let added = netlink.add_route(&routes::guard(name, table, net));
        leak_protection::ignore_eexist(added).to(format_args!("guard {net} for {name}"))
    })
}

/// Removes all that a tunnel of this name has set up, and nothing else.
pub fn remove(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    remove_device(netlink, name)?;
    if may_have_nft_rules(netlink)? {
        nft_rules::remove(name);
    }
    routes::remove_guards(netlink, name)?;
    rules::remove_unused(netlink)
}

/// Deletes the device, and with it its addresses and routes. The leak guards stay.
pub fn remove_device(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    let action = format_args!("delete the device {name}");
    match netlink.link_named(name).to(action)? {
        Some(link) if is_ours(&link) => {
            multipath::leave_all(netlink, name, link.index)?;
            netlink.delete_link(link.index).to(action)
        }
        _ => Ok(()),
    }
}

/// Whether an earlier run has left its device. Fails if another program's device has the name.
pub fn has_device(netlink: &mut Netlink, name: &str) -> Result<bool, Error> {
    let link = netlink.link_named(name);
    match link.to(format_args!("look for the device {name}"))? {
        Some(link) if !is_ours(&link) => Err(Error::new(
            format_args!("a device named {name} exists, and is not Tightwire's"),
            "give the tunnel another name, or take that device down (`wg-quick down`, `ip link del`)",
        )),
        link => Ok(link.is_some()),
    }
}

/// Only a host with a full tunnel can have our nftables rules. Other hosts need not load nftables.
fn may_have_nft_rules(netlink: &mut Netlink) -> Result<bool, Error> {
    Ok(!rules::list_with_priorities(netlink)?.is_empty())
}

fn open_device(netlink: &mut Netlink, name: &str, readers: usize) -> Result<(Tun, Link), Error> {
    let action = format_args!("make the device {name}");
    let is_new = !has_device(netlink, name)?;
    // Linux would silently let two processes share the queues.
    let is_free = || match netlink.link_named(name)? {
        Some(link) if link.has_open_queues => Err(io::Error::from_raw_os_error(libc::EBUSY)),
        _ => Ok(()),
    };
    retry_while(io::ErrorKind::ResourceBusy, is_free)
        .to(format_args!("open the TUN device {name}"))?;
    let tun = Tun::open(name, readers)?;
    let link = netlink.link_named(name).to(action)?;
    let mut link = link.ok_or(io::ErrorKind::NotFound).to(action)?;
    netlink.set_alias(link.index, ALIAS).to(action)?;
    if is_new {
        (netlink.prepare_tunnel(link.index, FIRST_MTU, TUN_QUEUE)).to(action)?;
        link.mtu = FIRST_MTU.into();
    }
    Ok((tun, link))
}

/// Deletes our addresses that the plan no longer has, and returns whether there were any.
fn delete_old_addresses(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<bool, Error> {
    let mut old = netlink.addresses().to("list the host's addresses")?;
    old.retain(|it| it.device == device && it.is_ours && !plan.addresses.contains(&it.net));
    for Address { net, .. } in &old {
        let deleted = netlink.delete_address(device, *net);
        deleted.to(format_args!("take {net} from {}", plan.name))?;
    }
    // Deleting a primary address deletes its secondaries too, unless the device promotes them.
    if !old.is_empty() {
        add_addresses(netlink, plan, device)?;
    }
    Ok(!old.is_empty())
}

fn add_addresses(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
    plan.addresses.iter().try_for_each(|&net| {
        let added = netlink.add_address(device, net);
        added.map_err(|os| explain_failure(format_args!("add {net} to {}", plan.name), net, &os))
    })
}

/// Explains why Linux refused an address or route.
fn explain_failure(action: fmt::Arguments, net: IpNet, os: &io::Error) -> Error {
    let error = Error::system(action, os);
    match os.raw_os_error() {
        Some(libc::EACCES | libc::EOPNOTSUPP | libc::EAFNOSUPPORT) if net.addr().is_ipv6() => error
            .with_cure(
                "turn IPv6 on (net.ipv6.conf.default.disable_ipv6=0), or leave the prefix out",
            ),
        Some(libc::EEXIST) => error.with_cure(format_args!(
            "`ip route show table all {net}` shows the route in the way; if that is this site's own \
             network, take it out of `allowed_ips`, and otherwise remove the route or set `table`"
        )),
        _ => error,
    }
}

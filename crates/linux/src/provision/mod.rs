//! What a tunnel sets up on the host: its device, addresses, routes, leak guard and rules.
//!
//! There is no state file. Everything carries a mark that says whose it is, so a start after a
//! crash finds what is there, and [`remove`] needs only the tunnel's name.

mod defences;
mod marking;
mod mtu;
mod routes;
mod rules;

use std::net::SocketAddr;
use std::{fmt, io};

use ipnet::IpNet;

pub use defences::{Defences, Present};
pub(crate) use marking::MARKING_CHAIN;
pub(crate) use routes::LEAST_GUARD_METRIC;

use crate::netlink::{Link, Netlink};
use crate::{Context, Error, Tun, sysctl};

/// Tells our TUN devices from those of other programs.
const ALIAS: &str = "tightwire";
/// Packets that can wait for the lane in a TUN device: as many as in a port's receive ring.
const TUN_QUEUE: u32 = tightwire_engine::geometry::RX_RING as u32;

/// All that a tunnel wants.
pub struct Plan {
    pub name: String,
    pub addresses: Vec<IpNet>,
    /// Without one, it follows from the routes to `endpoints`.
    pub mtu: Option<u16>,
    pub endpoints: Vec<SocketAddr>,
    pub listen_port: u16,
    pub mark: Option<u32>,
    /// Each with its table.
    pub routes: Vec<(u32, IpNet)>,
    /// The default routes among them that unmarked packets are led to by rules.
    pub full_tunnel: Vec<(u32, IpNet)>,
    pub leak_guard: bool,
    /// To be guarded in the main table, for routes that others add.
    pub guard_prefixes: Vec<IpNet>,
}

pub struct Device {
    pub tun: Tun,
    pub index: u32,
    pub mtu: u16,
}

/// Whether an earlier run has left anything that [`remove`] would remove.
pub fn has_remains(netlink: &mut Netlink, name: &str) -> Result<bool, Error> {
    let link = netlink
        .link_named(name)
        .to(format_args!("look for the device {name}"))?;
    Ok(link.is_some_and(|link| link.alias == ALIAS) || !routes::guards(netlink, name)?.is_empty())
}

/// Makes the host match the plan. What an earlier run left and the plan still wants is never
/// absent in between.
pub fn apply(netlink: &mut Netlink, plan: &Plan) -> Result<Device, Error> {
    let name = &plan.name;
    let (tun, link) = open_device(netlink, name)?;
    let mtu = match plan.mtu {
        Some(mtu) => mtu,
        None => mtu::choose(netlink, plan, link.index)?,
    };
    tun.set_persistent(plan.leak_guard)
        .and_then(|()| netlink.bring_up_tunnel(&link, mtu, TUN_QUEUE))
        .to(format_args!("bring up {name}"))?;
    sysctl::stop_redirects(name);
    remove_marking(netlink, name)?;
    connect(netlink, plan, link.index)?;
    marking::apply(netlink, plan)?;
    Ok(Device {
        tun,
        index: link.index,
        mtu,
    })
}

/// Gives a device that is up its addresses, routes and rules.
pub fn connect(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
    set_addresses(netlink, plan, device)?;
    routes::apply(netlink, plan, device)?;
    rules::apply(netlink, plan)
}

/// Removes all that a tunnel of this name has set up, and nothing else.
pub fn remove(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    let action = format_args!("delete the device {name}");
    if let Some(link) = netlink.link_named(name).to(action)?
        && link.alias == ALIAS
    {
        // Its addresses and routes go with it.
        netlink.delete_link(link.index).to(action)?;
    }
    remove_marking(netlink, name)?;
    routes::remove_guards(netlink, name)?;
    rules::remove_unused(netlink)
}

/// Only a host with a full tunnel can have any, and on others nftables is left unloaded.
fn remove_marking(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    if rules::list_with_priorities(netlink)?
        .iter()
        .any(|rule| rule.ipv4)
    {
        marking::remove(name);
    }
    Ok(())
}

fn open_device(netlink: &mut Netlink, name: &str) -> Result<(Tun, Link), Error> {
    let action = format_args!("make the device {name}");
    if netlink
        .link_named(name)
        .to(action)?
        .is_some_and(|link| link.alias != ALIAS)
    {
        return Err(Error::new(
            format_args!("a device named {name} exists, and is not Tightwire's"),
            "give the tunnel another name, or take that device down (`wg-quick down`, `ip link del`)",
        ));
    }
    let tun = Tun::open(name)?;
    let link = netlink.link_named(name).to(action)?;
    let link = link.ok_or(io::ErrorKind::NotFound).to(action)?;
    netlink.set_alias(link.index, ALIAS).to(action)?;
    Ok((tun, link))
}

fn set_addresses(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
    for old in netlink.addresses().to("list the host's addresses")? {
        if old.device == device && old.is_ours && !plan.addresses.contains(&old.net) {
            let deleted = netlink.delete_address(device, old.net);
            deleted.to(format_args!("take {} from {}", old.net, plan.name))?;
        }
    }
    plan.addresses.iter().try_for_each(|&net| {
        let added = netlink.add_address(device, net);
        added.map_err(|os| refusal(format_args!("add {net} to {}", plan.name), net, &os))
    })
}

/// Explains why Linux refused an address or route.
fn refusal(action: fmt::Arguments, net: IpNet, os: &io::Error) -> Error {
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

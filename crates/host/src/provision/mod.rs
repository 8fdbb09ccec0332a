//! What a tunnel sets up on the host: its device, addresses, routes, leak guard and rules.
//!
//! Everything carries a mark that says whose it is, so a start after a
//! crash finds what is there, and [`remove`] needs only the tunnel's name.

mod defences;
mod marking;
mod mtu;
mod multipath;
mod routes;
mod rules;

use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::{fmt, io};

use ipnet::IpNet;

pub use defences::{Defences, Present};
pub(crate) use marking::RULE_COMMENT;
pub use multipath::set_carrier;
pub use routes::check_routes;

pub(crate) use crate::netlink::LEAST_GUARD_METRIC;
use crate::netlink::{Address, Link, Netlink};
use crate::{Tun, sysctl};
use tightwire_sys::{Context, Error, retry_while, sockopt};

/// Tells our TUN devices from those of other programs.
const ALIAS: &str = "tightwire";
/// Packets that can wait for a lane in a TUN device: as many as in a port's receive ring.
const TUN_QUEUE: u32 = tightwire_dataplane::geometry::RX_RING as u32;
/// That of a new kernel WireGuard device.
const FIRST_MTU: u16 = 1420;

/// All that a tunnel wants.
#[derive(Clone, PartialEq)]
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
    /// It shares its routes with other such tunnels, and its device starts without a carrier.
    pub multipath: bool,
    /// Under a full tunnel, packets for `addresses` must come through it, as with wg-quick.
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

/// It tells this network namespace from all others since the boot.
pub fn namespace_cookie() -> Result<u64, Error> {
    let read = |socket| sockopt::get(&socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE);
    let words: [u32; 2] = UnixDatagram::unbound()
        .and_then(read)
        .to("identify the network namespace")?;
    Ok(u64::from(words[1]) << 32 | u64::from(words[0]))
}

/// Whether an earlier run has left anything that [`remove`] would remove.
pub fn has_remains(netlink: &mut Netlink, name: &str) -> Result<bool, Error> {
    let link = netlink
        .link_named(name)
        .to(format_args!("look for the device {name}"))?;
    Ok(link.is_some_and(|link| is_ours(&link)) || !routes::guards(netlink, name)?.is_empty())
}

/// Makes the device alone, for PreUp hooks. It stays down until [`apply`] takes it over.
pub fn make_device(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    let (tun, _) = open_device(netlink, name, 1)?;
    (tun.set_persistent(true)).to(format_args!("make the device {name}"))
}

/// Makes the host match the plan. What an earlier run left and the plan still wants is never
/// absent in between. `readers` lanes are to read the device.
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
    sysctl::stop_redirects(&plan.name);
    sysctl::promote_secondaries(&plan.name);
    let had_marking = may_have_marking(netlink)?;
    connect(netlink, plan, index)?;
    marking::apply(netlink, plan, had_marking)?;
    Ok(Device { tun, index, mtu })
}

/// Goes from one plan to the next, or else back to the old one. It also restores what the host has
/// lost, so the two may be equal.
pub fn change(tun: &Tun, device: u32, old: &Plan, new: &Plan) -> Result<(), Error> {
    let netlink = &mut Netlink::open()?;
    let mut go = |from: &Plan, to: &Plan| {
        let action = format_args!("change the device {}", to.name);
        tun.set_persistent(to.leak_guard).to(action)?;
        let link = netlink.link_named(&to.name).to(action)?;
        let link = link.ok_or(io::ErrorKind::NotFound).to(action)?;
        // An MTU that was set by hand stays, unless the file asks for another or it shuts IPv6 out.
        if to.mtu != from.mtu || link.mtu < mtu::least(to) {
            let mtu = mtu::choose(netlink, to, device)?;
            netlink.set_tunnel_mtu(device, link.mtu, mtu).to(action)?;
        }
        // One that is down takes no routes, and is connected when it comes up.
        if link.is_up {
            connect(netlink, to, device)?;
        }
        if from.multipath && !to.multipath {
            // A container may forbid it, and with a steady carrier the setting does nothing.
            let _ = multipath::enrol(&to.name, false);
        }
        marking::apply(netlink, to, !from.full_tunnel.is_empty())
    };
    // The first error is the one to tell.
    go(old, new).inspect_err(|_| _ = go(new, old))
}

/// The plan has another listen port, and is otherwise the same.
pub fn follow_listen_port(plan: &Plan) -> Result<(), Error> {
    marking::apply(&mut Netlink::open()?, plan, false)
}

/// Gives a device that is up its addresses, routes and rules.
pub fn connect(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
    if plan.multipath {
        multipath::enrol(&plan.name, true)?;
    }
    // New ones first: with its last IPv4 address, a device loses the routes of hooks too.
    add_addresses(netlink, plan, device)?;
    routes::apply(netlink, plan, device)?;
    if delete_old_addresses(netlink, plan, device)? {
        // In a shared route it is marked as dead instead, until it joins again.
        multipath::leave_all(netlink, &plan.name, device)?;
        routes::apply(netlink, plan, device)?;
    }
    rules::apply(netlink, plan)
}

/// What a plan wants and the device lacks.
#[derive(Default)]
pub struct Missing {
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
}

pub fn missing(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<Missing, Error> {
    let present = netlink.addresses().to("list the host's addresses")?;
    let is_there = |net: &IpNet| (present.iter()).any(|it| (it.device, it.net) == (device, *net));
    Ok(Missing {
        addresses: plan
            .addresses
            .iter()
            .copied()
            .filter(|net| !is_there(net))
            .collect(),
        routes: routes::missing(netlink, plan, device)?,
    })
}

/// Guards routes that a tunnel is about to take from another.
pub fn guard_ahead(name: &str, moving: &[(u32, IpNet)]) -> Result<(), Error> {
    let mut netlink = Netlink::open()?;
    moving.iter().try_for_each(|&(table, net)| {
        let added = netlink.add_route(&routes::guard(name, table, net));
        defences::unless_there(added).to(format_args!("guard {net} for {name}"))
    })
}

/// Removes all that a tunnel of this name has set up, and nothing else.
pub fn remove(netlink: &mut Netlink, name: &str) -> Result<(), Error> {
    remove_device(netlink, name)?;
    if may_have_marking(netlink)? {
        marking::remove(name);
    }
    routes::remove_guards(netlink, name)?;
    rules::remove_unused(netlink)
}

/// Its addresses and routes go with it. The leak guard stays.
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

/// Whether an earlier run has left its device. Fails if the name is another program's.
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

/// Only a host with a full tunnel can have any, and on others nftables is left unloaded.
fn may_have_marking(netlink: &mut Netlink) -> Result<bool, Error> {
    Ok(!rules::list_with_priorities(netlink)?.is_empty())
}

fn open_device(netlink: &mut Netlink, name: &str, readers: usize) -> Result<(Tun, Link), Error> {
    let action = format_args!("make the device {name}");
    let is_new = !has_device(netlink, name)?;
    // Linux would let two processes share the queues in silence.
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

/// Returns whether there were any.
fn delete_old_addresses(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<bool, Error> {
    let mut old = netlink.addresses().to("list the host's addresses")?;
    old.retain(|it| it.device == device && it.is_ours && !plan.addresses.contains(&it.net));
    for Address { net, .. } in &old {
        let deleted = netlink.delete_address(device, *net);
        deleted.to(format_args!("take {net} from {}", plan.name))?;
    }
    // An old one takes the others of its subnet along, unless the device promotes them.
    if !old.is_empty() {
        add_addresses(netlink, plan, device)?;
    }
    Ok(!old.is_empty())
}

fn add_addresses(netlink: &mut Netlink, plan: &Plan, device: u32) -> Result<(), Error> {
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

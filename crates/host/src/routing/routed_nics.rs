//! Finds the NICs that the host's routes use, as suggestions for `ports`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use tightwire_sys::{Context, Error};

use crate::driver::Driver;
use crate::ethtool;
use crate::netlink::{LOCAL_TABLE, Link, LinkKind, Netlink, Route, RouteFilter};

/// Drivers of virtual devices that have a MAC but no physical link.
const TUNNELS: [&str; 10] = [
    "dummy",
    "erspan",
    "geneve",
    "gretap",
    "ifb",
    "ip6erspan",
    "ip6gretap",
    "l2tp_eth",
    "tun",
    "vxlan",
];
/// The driver of a bridge member that leads to a container, and that has no XDP.
const NETKIT: &str = "netkit";

/// Returns the Ethernet NICs and bonds that unicast routes use, sorted. A VLAN, macvlan or bridge
/// is replaced by its lower devices. This needs no privileges.
pub fn routed_nics(netlink: &mut Netlink) -> Result<Vec<String>, Error> {
    let links = netlink.links().to("list the host's devices")?;
    let driver_of = |link: &Link| ethtool::driver(&link.name).map(|it| it.name);
    // Containers come and go by the hundred, and the kernel path is the faster one for their veths.
    let is_for_container = |link: &Link| {
        let driver = Driver::of(&link.name);
        driver.name == NETKIT || driver.is_veth() && driver.passes_gso_packets(&link.name)
    };
    let devices = routed_devices(netlink)?;
    Ok(beneath(&links, devices, driver_of, is_for_container))
}

/// Returns the indexes of the devices that unicast routes use.
pub fn routed_devices(netlink: &mut Netlink) -> Result<BTreeSet<u32>, Error> {
    let mut devices = BTreeSet::new();
    let note = |route: Route| {
        devices.extend(route.devices().filter(|_| leads_beyond_its_link(&route)));
    };
    (netlink.for_each_route(RouteFilter::All, note)).to("list the host's routes")?;
    Ok(devices)
}

/// Excludes the multicast and link-local routes, which every device that is up has.
fn leads_beyond_its_link(route: &Route) -> bool {
    let is_link_local = match route.destination.addr() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    route.table != LOCAL_TABLE && !is_link_local && !route.destination.addr().is_multicast()
}

fn beneath(
    links: &[Link],
    devices: BTreeSet<u32>,
    driver_of: impl Fn(&Link) -> Option<String>,
    is_for_container: impl Fn(&Link) -> bool,
) -> Vec<String> {
    let by_index: BTreeMap<_, _> = links.iter().map(|link| (link.index, link)).collect();
    let is_tunnel = |link| driver_of(link).is_none_or(|it| TUNNELS.contains(&&*it));
    let is_bond = |it: &&&Link| matches!(it.kind, LinkKind::Bond { .. });
    let (mut waiting, mut seen) = (Vec::from_iter(devices), BTreeSet::new());
    let mut names = BTreeSet::new();
    while let Some(device) = waiting.pop() {
        let Some(&link) = by_index.get(&device).filter(|_| seen.insert(device)) else {
            continue;
        };
        // A bond's fast path needs all its members, so the bond is suggested instead of a member.
        let bond = link.master.and_then(|it| by_index.get(&it)).filter(is_bond);
        match (link.kind, bond) {
            (_, Some(bond)) => waiting.push(bond.index),
            (LinkKind::Vlan(_) | LinkKind::MacOrIpVlan, _) => waiting.extend(link.lower),
            (LinkKind::Bridge, _) => {
                let members = links.iter().filter(|it| it.master == Some(device));
                let uplinks = members.filter(|it| !is_for_container(it));
                waiting.extend(uplinks.map(|it| it.index));
            }
            (LinkKind::Other, _) if link.mac.is_none() || is_tunnel(link) => {}
            (LinkKind::Other | LinkKind::Bond { .. }, _) => drop(names.insert(link.name.clone())),
            (LinkKind::Vrf, _) => {}
        }
    }
    names.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::LinkKind::{Bond, Bridge, MacOrIpVlan, Other, Vlan};
    use super::*;
    use crate::netlink::{MAIN_TABLE, Via};

    #[test]
    fn each_routed_device_resolves_to_what_ports_should_name() {
        let bond = Bond {
            is_by_flow: true,
            by_ports: false,
        };
        // The name, the kind, the driver, the lower device, the master, and the answer.
        let host: [(_, _, _, _, _, &[&str]); _] = [
            ("eth0", Other, "ice", None, None, &["eth0"]),
            ("eth0.7", Vlan(Some(7)), "", Some(0), None, &["eth0"]),
            ("mac0", MacOrIpVlan, "", Some(1), None, &["eth0"]),
            ("bond0", bond, "", None, None, &["bond0"]),
            ("eth1", Other, "ice", None, Some(3), &["bond0"]),
            ("bond0.7", Vlan(Some(7)), "", Some(3), None, &["bond0"]),
            ("br0", Bridge, "", None, None, &["eth2"]),
            ("eth2", Other, "igb", None, Some(6), &["eth2"]),
            ("guest0", Other, "veth", None, Some(6), &["guest0"]),
            ("tap0", Other, "tun", None, Some(6), &[]),
            ("vx0", Other, "vxlan", Some(0), None, &[]),
            ("foreign0", MacOrIpVlan, "", None, None, &[]),
        ];
        let link =
            |(&(name, kind, _, lower, master, _), index): (&(&str, _, _, _, _, _), _)| Link {
                index,
                name: name.into(),
                kind,
                lower,
                master,
                mac: Some([2; 6]),
                ..Link::default()
            };
        let links: Vec<_> = host.iter().zip(0..).map(link).collect();
        let driver_of = |link: &Link| Some(host[link.index as usize].2.to_owned());
        let is_for_container = |link: &Link| link.name == "guest0";
        for ((name, .., expected), index) in host.iter().zip(0..) {
            assert_eq!(
                beneath(&links, [index].into(), driver_of, is_for_container),
                *expected,
                "{name}"
            );
        }
        assert_eq!(
            beneath(&links, (0..7).collect(), driver_of, is_for_container),
            ["bond0", "eth0", "eth2"]
        );
    }

    #[test]
    fn routes_that_every_device_has_do_not_count() {
        let counts = |(table, net): (_, &str)| {
            leads_beyond_its_link(&Route::new(table, net.parse().unwrap(), 0, Via::Other))
        };
        let own = ["fe80::/64", "169.254.0.0/16", "ff00::/8"].map(|net| (MAIN_TABLE, net));
        assert_eq!(own.map(counts), [false; 3]);
        assert!(!counts((LOCAL_TABLE, "192.0.2.0/24")));
        assert!(counts((MAIN_TABLE, "::/0")) && counts((7, "192.0.2.0/24")));
    }
}

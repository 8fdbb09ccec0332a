//! Next hops that are unknown, dead, ageing or replaced. Linux sees none of the fast path's traffic.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::thread;

use tightwire_tests::checks::{assert_all_on_path, assert_streams_on_path};
use tightwire_tests::icmp::{IcmpError, Kind};
use tightwire_tests::network::{Family, Host, LAN, Namespace, WAN};
use tightwire_tests::overload::get_through;
use tightwire_tests::rig::{Network, Setup, ip, mac_text};
use tightwire_tests::traffic::{Pipe, Tap};
use tightwire_tests::{Gateway, wait_for};

/// Sets one of the gateway's neighbour settings, on both ports and for both families.
fn tune(network: &Network, name: &str, value: &str) {
    for family in ["ipv4", "ipv6"] {
        for port in [LAN, WAN] {
            let setting = format!("{family}/neigh/{port}/{name}");
            network.near.gateway.sysctl(&setting, value).unwrap();
        }
    }
}

/// A gateway whose neighbours age in a second or two, rather than in a minute.
fn connect_with_short_timers(setup: Setup) -> (Network, Gateway) {
    let network = setup.network();
    tune(&network, "base_reachable_time_ms", "500");
    tune(&network, "delay_first_probe_time", "1");
    tune(&network, "retrans_time_ms", "200");
    let gateway = network.start();
    network.warm_up(&gateway);
    (network, gateway)
}

/// One of the gateway's next hops, and one-way traffic towards it.
struct Neighbour {
    namespace: Namespace,
    device: &'static str,
    address: IpAddr,
    /// The gateway's port towards the neighbour, and that port's address.
    port: (&'static str, IpAddr),
    pipe: Pipe,
}

impl Neighbour {
    /// The host in both families, and the router.
    fn all(network: &Network) -> [Self; 3] {
        let (near, outer) = (&network.near, network.setup.outer);
        let host = |family| Self {
            namespace: near.host.clone(),
            device: "eth0",
            address: near.host(family).address,
            port: (LAN, near.lan_address(family, 1).addr()),
            pipe: network.inbound(family),
        };
        let router = Self {
            namespace: network.router.namespace().clone(),
            device: "site0",
            address: network.router.host(near, outer).address,
            port: (WAN, near.outside(outer).address),
            pipe: network.outbound(Family::V4),
        };
        [host(Family::V4), host(Family::V6), router]
    }

    /// Stops the neighbour from soliciting the gateway, which would reveal the neighbour's MAC.
    fn pin_gateway_mac(&self, network: &Network) {
        let ((port, address), device) = (self.port, self.device);
        let mac = mac_text(&network.near.gateway.link(port).unwrap());
        let entry = format!("{address} dev {device} lladdr {mac} nud permanent");
        ip(&self.namespace, &format!("neighbour replace {entry}"));
    }
}

fn entry(network: &Network, address: IpAddr) -> String {
    ip(&network.near.gateway, &format!("neighbour show {address}"))
}

#[test]
fn first_packet_to_an_unresolved_neighbour_arrives() {
    let (network, gateway) = Setup::FAST.connect();
    for family in Family::BOTH {
        // This host has never sent a packet.
        let address = network.near.lan_address(family, 20);
        network.near.host_link.add_address(address).unwrap();
        let silent = Host {
            namespace: network.near.host.clone(),
            address: address.addr(),
        };
        Pipe::open(&network.far.host(family), &silent)
            .unwrap()
            .carry(b"first")
            .unwrap();

        // The host and the router were resolved before, and are flushed.
        for pipe in [network.inbound(family), network.outbound(family)] {
            ip(&network.near.gateway, "neighbour flush all");
            pipe.carry(b"first again").unwrap();
        }
    }
    network.warm_up(&gateway);
}

#[test]
fn unused_address_stalls_nothing_and_brings_host_unreachable() {
    let (network, gateway) = Setup::FAST.connect();
    tune(&network, "retrans_time_ms", "100");
    for family in Family::BOTH {
        // Linux keeps soliciting for as long as the other traffic takes.
        tune(&network, "mcast_solicit", "100000");
        let unused = network.near.lan_address(family, 21).addr();
        let socket = network.far.host(family).udp_socket().unwrap();
        assert_all_on_path(Setup::KERNEL, &gateway, 20, || {
            (0..20).for_each(|_| _ = socket.send_to(b"anyone?", (unused, 9)).unwrap());
        });
        assert_streams_on_path(&network, &gateway, family);
        assert!(entry(&network, unused).contains("INCOMPLETE"));

        let far_lan = Tap::open(&network.far.host_link).unwrap();
        tune(&network, "mcast_solicit", "3");
        let error = IcmpError::next(&far_lan);
        assert_eq!(
            (error.kind, error.quoted.destination()),
            (Kind::HostUnreachable, unused)
        );
    }
}

#[test]
fn host_that_dies_under_traffic_brings_host_unreachable() {
    let (network, gateway) = connect_with_short_timers(Setup::FAST);
    let pipes = Family::BOTH.map(|family| {
        let address = network.near.lan_address(family, 20);
        network.near.host_link.add_address(address).unwrap();
        let removed = Host {
            address: address.addr(),
            ..network.near.host(family)
        };
        let pipe = Pipe::open(&network.far.host(family), &removed).unwrap();
        pipe.carry(b"alive").unwrap();
        network.near.host_link.remove_address(address).unwrap();
        pipe
    });
    let far_lan = Tap::open(&network.far.host_link).unwrap();
    let living = Family::BOTH.map(|family| network.inbound(family));
    let mut reported = BTreeSet::new();
    wait_for("an error in each family", || {
        pipes
            .iter()
            .try_for_each(|pipe| pipe.send(b"still there?"))?;
        living.iter().try_for_each(|pipe| pipe.carry(b"unharmed"))?;
        for error in far_lan.gather(0, IcmpError::parse)? {
            assert_eq!(error.kind, Kind::HostUnreachable);
            reported.insert(error.quoted.destination());
        }
        Ok((reported.len() == pipes.len()).then_some(()))
    })
    .unwrap();
    network.warm_up(&gateway);
}

#[test]
fn neighbours_in_use_are_confirmed_again_and_again_without_leaving_the_fast_path() {
    let (network, gateway) = connect_with_short_timers(Setup::FAST);
    let neighbours = Neighbour::all(&network);
    neighbours
        .iter()
        .for_each(|it| it.pin_gateway_mac(&network));
    // The first confirmation may stem from the packets that took the kernel path.
    let mut to_come = [(); 3].map(|()| vec![true, false, true, false]);
    assert_all_on_path(network.setup, &gateway, 3, || {
        wait_for("each entry to age and be confirmed twice", || {
            for (neighbour, states) in neighbours.iter().zip(&mut to_come) {
                neighbour.pipe.carry(b"one way")?;
                let is_reachable = entry(&network, neighbour.address).contains("REACHABLE");
                states.pop_if(|next| *next == is_reachable);
            }
            Ok(to_come.iter().all(Vec::is_empty).then_some(()))
        })
        .unwrap();
    });
}

#[test]
fn a_changed_mac_is_noticed_without_an_announcement() {
    for outer in Family::BOTH {
        let (network, gateway) = connect_with_short_timers(Setup::ON_VETH.over(outer));
        let neighbours = Neighbour::all(&network);
        for Neighbour {
            namespace, device, ..
        } in &neighbours
        {
            ip(
                namespace,
                &format!("link set {device} address 02:00:00:00:00:77"),
            );
        }
        neighbours
            .iter()
            .for_each(|it| it.pin_gateway_mac(&network));
        thread::scope(|scope| {
            for neighbour in &neighbours {
                scope.spawn(|| get_through(&neighbour.pipe));
            }
        });
        network.warm_up(&gateway);
        assert_streams_on_path(&network, &gateway, outer);
    }
}

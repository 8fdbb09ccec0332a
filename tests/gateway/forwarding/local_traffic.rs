//! Traffic through the tunnel that begins or ends on the gateway itself.

use std::net::IpAddr;

use ipnet::IpNet;
use tightwire_tests::checks::{assert_kernel, counted, exchange};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Network, Setup, run};
use tightwire_tests::traffic::multicast;

const OSPF: u8 = 89;
const ALL_OSPF_ROUTERS: [&str; 2] = ["224.0.0.5", "ff02::5"];
/// The near and the far end of the tunnel.
const LINK_LOCAL: [&str; 2] = ["fe80::1", "fe80::2"];

#[test]
fn gateways_own_traffic_takes_the_kernel_path() {
    let (network, gateway) = Setup::FAST.connect();
    for family in Family::BOTH {
        let (own, far) = (network.near.inside(family), network.far.host(family));
        assert_kernel(counted(
            || gateway.status().unwrap(),
            || exchange(&own, &far),
        ));
    }
}

fn link_local(address: &str) -> IpNet {
    format!("{address}/64").parse().unwrap()
}

/// OSPF hellos cross the tunnel each way, and the routers reach each other's link-local address.
fn assert_ospf_works(mut network: Network) {
    network.ours.addresses.push(link_local(LINK_LOCAL[0]));
    network.let_far_side_accept_everything();
    let _gateway = network.start();
    let ends = [
        (&network.near, &network.ours),
        (&network.far, &network.theirs),
    ];
    let devices = ends.map(|(site, tunnel)| site.gateway.link(tunnel.name.as_str()).unwrap());
    devices[1].add_address(link_local(LINK_LOCAL[1])).unwrap();

    for (from, to) in [(0, 1), (1, 0)] {
        let (site, tunnel) = ends[from];
        let sources: [IpAddr; 2] = [
            site.inside(Family::V4).address,
            LINK_LOCAL[from].parse().unwrap(),
        ];
        for (group, source) in ALL_OSPF_ROUTERS.into_iter().zip(sources) {
            let heard = multicast(&devices[from], &devices[to], group.parse().unwrap(), OSPF);
            assert_eq!(heard.unwrap(), source);
        }
        let ping = format!("ping -n -c 1 -W 10 {}%{}", LINK_LOCAL[to], tunnel.name);
        run(&site.gateway, &ping);
    }
}

#[test]
fn routing_protocols_work_over_a_tunnel_that_leaves_the_routes_to_them() {
    for setup in Setup::BOTH_PATHS {
        let mut network = setup.with_options(&["table = \"off\""]).network();
        network.allow_everything();
        assert_ospf_works(network);
    }
}

#[test]
fn routing_protocols_work_with_their_groups_among_the_allowed_ips() {
    let mut network = Setup::FAST.network();
    let prefixes = ["224.0.0.5/32", "ff02::5/128", "fe80::/64"];
    let prefixes = prefixes.map(|prefix| prefix.parse::<IpNet>().unwrap());
    network.ours.peers[0].allowed_ips.extend(prefixes);
    assert_ospf_works(network);
}

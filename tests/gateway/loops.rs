//! Allowed IPs and routes that cover the peer's own endpoint.

use tightwire_testbed::network::Family;
use tightwire_testbed::wait_for;

use crate::rig::{Network, Setup, ip};
use crate::traffic::assert_streams_on_path;

fn covering_the_endpoint(setup: Setup) -> Network {
    let mut network = setup.network();
    let far_wan = network.far.wan_address(setup.outer, 0);
    network.ours.peers[0].allowed_ips.push(far_wan);
    network
}

#[test]
fn allowed_ips_that_cover_the_endpoint_are_refused_with_the_reason() {
    for outer in Family::BOTH {
        let network = covering_the_endpoint(Setup::FAST.over(outer));
        let (prefix, endpoint) = (
            network.far.wan_address(outer, 0),
            network.far.outside(outer).address,
        );
        let refusal = network.refusal();
        for part in [&format!("{prefix} covers {endpoint}"), "loop", "`fwmark`"] {
            assert!(refusal.contains(part), "{refusal}");
        }
    }
}

#[test]
fn rule_for_the_mark_keeps_sealed_packets_out_of_a_route_that_covers_the_endpoint() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let network = covering_the_endpoint(setup.with_options(&["fwmark = 81"]));
        let (namespace, flag) = (&network.near.gateway, setup.outer.pick("-4", "-6"));
        let router = network.router.host(&network.near, setup.outer).address;
        ip(
            namespace,
            &format!("route add default via {router} table 100"),
        );
        ip(namespace, &format!("{flag} rule add fwmark 81 lookup 100"));
        let gateway = network.start();
        network.warm_up(&gateway);
        assert_streams_on_path(&network, &gateway, setup.outer);
        assert_eq!(gateway.status().unwrap().drops["routing_loop"], 0);
    }
}

#[test]
fn an_endpoint_that_is_routed_into_its_own_tunnel_is_reported() {
    let (network, mut gateway) = Setup::FAST.connect();
    let (endpoint, name) = (network.far.outside(Family::V4).address, &network.ours.name);
    ip(
        &network.near.gateway,
        &format!("route add {endpoint} dev {name}"),
    );
    let warning = format!("{endpoint}:51820 leads into its own tunnel");
    wait_for("the warning", || {
        Ok(gateway.process().log().contains(&warning).then_some(()))
    })
    .unwrap();
    let pipe = network.outbound(Family::V4);
    wait_for("the drop", || {
        pipe.send(b"would loop")?;
        Ok((gateway.status()?.drops["routing_loop"] > 0).then_some(()))
    })
    .unwrap();
}

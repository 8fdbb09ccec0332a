//! Allowed IPs and routes that cover a peer's endpoint: loops, and tunnels within tunnels.

use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::{Family, Host, Site, Veth};
use tightwire_tests::rig::{Network, Setup, ip, run};
use tightwire_tests::traffic::{Pipe, transfer};
use tightwire_tests::{Gateway, Stock, Tunnel, wait_for, wait_for_log};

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
    let (network, gateway) = Setup::FAST.connect();
    let (endpoint, name) = (network.far.outside(Family::V4).address, &network.ours.name);
    ip(
        &network.near.gateway,
        &format!("route add {endpoint} dev {name}"),
    );
    let warning = format!("{endpoint}:51820 leads into its own tunnel");
    wait_for_log(&gateway, &warning);
    let pipe = network.outbound(Family::V4);
    wait_for("the drop", || {
        pipe.send(b"would loop")?;
        Ok((gateway.status()?.drops["routing_loop"] > 0).then_some(()))
    })
    .unwrap();
}

/// Runs stock WireGuard on the far host, as a second peer that only the far gateway leads to.
/// Returns the two ends of that inner tunnel, the near one first.
fn add_peer_on_far_host(network: &mut Network, outer: Family) -> ([Host; 2], Stock) {
    let (near, far) = (&network.near, &network.far);
    let site = Site::new(2, &Veth::WIRE).unwrap();
    let mut theirs = Tunnel::new(&site);
    // The near site's usual addresses stay outside the inner tunnel.
    let own = near.lan_address(Family::V4, 20);
    near.host_link.add_address(own).unwrap();
    let user = Host {
        namespace: near.host.clone(),
        address: own.addr(),
    };
    let mut us = network.ours.as_peer(near, None);
    us.allowed_ips = vec![user.address.into()];
    theirs.peers.push(us);
    let mut peer = theirs.as_peer(&site, None);
    peer.endpoint = Some((far.host(outer).address, theirs.listen_port).into());
    network.ours.peers.push(peer);
    let behind = Host {
        namespace: far.host.clone(),
        address: site.inside(Family::V4).address,
    };
    ([user, behind], Stock::usual(&far.host, &theirs).unwrap())
}

#[test]
fn a_peer_whose_endpoint_is_another_peers_allowed_ip_is_reached() {
    for setup in Setup::PATHS_AND_FAMILIES {
        let mut network = setup.network();
        let ([near, behind], _stock) = add_peer_on_far_host(&mut network, setup.outer);
        let gateway = network.start();
        for (from, to) in [(&near, &behind), (&behind, &near)] {
            Pipe::open(from, to).unwrap().carry(b"nested").unwrap();
            assert_eq!(transfer(from, to, |sent| sent < 1 << 18).unwrap(), 1 << 18);
        }
        assert_eq!(gateway.status().unwrap().drops["routing_loop"], 0);
        network.warm_up(&gateway);
        assert_streams_on_path(&network, &gateway, Family::V4);

        let question = format!("{} {}", near.address, behind.address);
        let answer = network.command("explain", &question).success().unwrap();
        assert!(
            answer.contains("kernel, because") && !answer.contains("loop"),
            "{answer}"
        );
    }
}

/// Waits until packets for the far LAN are dropped as a loop, before they are encrypted.
fn assert_loop_is_dropped(network: &Network, gateway: &Gateway) {
    let pipe = network.outbound(Family::V4);
    wait_for("a packet to be dropped before it is encrypted", || {
        let before = gateway.status()?;
        pipe.send(b"would loop")?;
        let after = gateway.status()?;
        let is_counted = after.drops["routing_loop"] > before.drops["routing_loop"];
        Ok((is_counted && after.packets == before.packets).then_some(()))
    })
    .unwrap();
}

#[test]
fn a_loop_of_two_peers_is_dropped_until_it_is_broken() {
    let mut network = Setup::FAST.network();
    let ([near, behind], _stock) = add_peer_on_far_host(&mut network, Family::V4);
    let gateway = network.start();
    let nested = Pipe::open(&near, &behind).unwrap();
    nested.carry(b"before").unwrap();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let carrier = &network.ours.peers[0];
    let set_endpoint = |endpoint: String| {
        let key = carrier.public_key;
        run(
            namespace,
            &format!("wg set {name} peer {key} endpoint {endpoint}"),
        )
    };
    // The far side's next packet would otherwise restore the endpoint.
    network.drop_from_far_side();
    set_endpoint(format!("{}:1", behind.address));
    assert_loop_is_dropped(&network, &gateway);

    set_endpoint(carrier.endpoint.unwrap().to_string());
    nested.carry(b"after").unwrap();
}

#[test]
fn a_loop_through_two_tunnels_is_dropped() {
    let network = Setup::FAST.network();
    let (second, site, _stock) = network.add_second_tunnel();
    let gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    network.establish();
    network.drop_from_far_side();
    for (tunnel, other_site) in [(&network.ours, &site), (&second, &network.far)] {
        let (name, key) = (&tunnel.name, tunnel.peers[0].public_key);
        let address = other_site.host(Family::V4).address;
        let line = format!("wg set {name} peer {key} endpoint {address}:1");
        run(&network.near.gateway, &line);
    }
    assert_loop_is_dropped(&network, &gateway);
}

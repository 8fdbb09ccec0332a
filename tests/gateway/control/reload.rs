//! `reload` and SIGHUP.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use tightwire_tests::checks::{STREAM, assert_all_on_path, assert_fast, assert_streams_on_path};
use tightwire_tests::network::Family;
use tightwire_tests::operator::idle_peer;
use tightwire_tests::rig::{
    Setup, exclusive_cpus, ip, snapshot, wait_for_fast_path, wait_for_status,
};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Stock, slowdown, wait_for, wait_until};

#[test]
fn a_hundred_reloads_under_traffic_lose_no_packet_session_or_roamed_endpoint() {
    let _exclusive = exclusive_cpus();
    let (network, gateway) = Setup::FAST.connect();
    // The far side moves to a port that the file does not know.
    network.far_wg("set", "listen-port 51999");
    network.inbound(Family::V4).carry(b"moved").unwrap();
    network.warm_up(&gateway);
    let before = gateway.status().unwrap();
    assert_eq!(before.peers[0].endpoint.unwrap().port(), 51999);

    let reloads = || {
        let rounds = 100 / slowdown();
        for round in 0..rounds {
            let mut next = network.ours.clone();
            if round % 2 == 0 {
                next.peers.insert(0, idle_peer("10.77.0.0/16"));
                next.peers[1]
                    .allowed_ips
                    .push("2001:db8:77::/48".parse().unwrap());
            }
            network.reload(&next);
            if round == rounds / 2 {
                next.name
                    .write_config(&(network.ours.to_toml() + "colour = 1"))
                    .unwrap();
                assert_eq!(network.command("reload", "").status.code(), Some(1));
            }
            assert_eq!(gateway.status().unwrap().peers.len(), next.peers.len());
        }
    };
    let (near, far) = network.hosts(Family::V4);
    let tallies = thread::scope(|scope| {
        let reloads = &scope.spawn(reloads);
        thread::scope(|scope| {
            let stream =
                |(from, to)| scope.spawn(move || STREAM.run(from, to, |_| !reloads.is_finished()));
            [(&near, &far), (&far, &near)]
                .map(stream)
                .map(|it| it.join().unwrap().unwrap())
        })
    });
    for tally in tallies {
        assert!(
            tally.delivered > 1000 && tally.lost == 0 && tally.reordered == 0,
            "{tally:?}"
        );
    }
    let after = gateway.status().unwrap();
    assert_fast(after.packets.since(before.packets));
    assert_eq!(after.handshakes.completed, before.handshakes.completed);
    assert_eq!(after.peers[0].endpoint, before.peers[0].endpoint);
    assert!(after.peers[0].rx_bytes - before.peers[0].rx_bytes > 64 * tallies[1].delivered);
}

#[test]
fn a_prefix_comes_and_goes_with_its_route_guard_match_and_source_check() {
    let mut network = Setup::FAST.network();
    let whole = network.ours.clone();
    let prefix = network.far.lan_address(Family::V6, 0);
    network.ours.peers[0].allowed_ips.retain(|&it| it != prefix);
    let gateway = network.start();
    network.outbound(Family::V4).carry(b"hello").unwrap();
    let routes = || ip(&network.near.gateway, &format!("-6 route show {prefix}"));
    let assert_is_absent = |refused| {
        assert_eq!(routes(), "");
        let before = gateway.status().unwrap().packets;
        network.outbound(Family::V6).send(b"not ours").unwrap();
        network.inbound(Family::V6).send(b"stray").unwrap();
        let status = wait_for_status(&gateway, "a refusal", |it| {
            it.peers[0].source_not_allowed == refused
        });
        assert_eq!(status.packets, before);
        assert_eq!(status.drops["no_peer"], 0);
    };
    assert_is_absent(1);
    let shown = network.command("show", "").success().unwrap();
    let source = network.far.host(Family::V6).address;
    assert!(shown.contains(&format!(
        "the last from {source}; if that is this peer's, add it to `allowed_ips`"
    )));

    network.reload(&whole);
    assert!(routes().contains(&format!("dev {}", whole.name)) && routes().contains("unreachable"));
    network.warm_up(&gateway);
    assert_all_on_path(network.setup, &gateway, 2, || {
        network.outbound(Family::V6).carry(b"there").unwrap();
        network.inbound(Family::V6).carry(b"back").unwrap();
    });
    network.reload(&network.ours);
    assert_is_absent(2);
}

#[test]
fn a_reload_that_linux_refuses_changes_nothing() {
    let (network, gateway) = Setup::FAST.connect();
    let _taken = network
        .near
        .gateway
        .enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:7777")?));
    let state = || snapshot(&network.near.gateway) + &network.wg("showconf", "");
    let before = state();

    let mut next = network.ours.clone();
    next.addresses.push("100.99.0.1/32".parse().unwrap());
    next.options
        .extend(["mtu = 1300".into(), "fwmark = 5".into()]);
    next.peers.push(idle_peer("10.77.0.0/16"));
    let (mut in_use, mut routed) = (next.clone(), next);
    in_use.listen_port = 7777;
    routed.listen_port = 7778;
    routed.peers[1]
        .allowed_ips
        .push(network.near.lan_address(Family::V4, 0));
    for (next, cause) in [(in_use, "UDP port 7777"), (routed, "the route in the way")] {
        network.rewrite(&next);
        let refusal = network.command("reload", "");
        assert!(
            refusal.status.code() == Some(1) && refusal.stderr.contains(cause),
            "{refusal:?}"
        );
        assert_eq!(state(), before);
    }
    network.warm_up(&gateway);
}

#[test]
fn sighup_applies_every_file_with_port_mtu_and_addresses() {
    let network = Setup::FAST.network();
    let (mut second, _site, _stock) = network.add_second_tunnel();
    let mut gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    network.warm_up(&gateway);

    let mut next = network.ours.clone();
    next.listen_port = 40000;
    next.options.push("mtu = 1440".into());
    next.addresses.push("100.99.0.1/32".parse().unwrap());
    network.rewrite(&next);
    second.peers.clear();
    second.name.write_config(&second.to_toml()).unwrap();
    gateway.process().signal(Signal::HUP).unwrap();
    wait_for("the reload", || {
        Ok(gateway
            .status_of(&second.name)?
            .peers
            .is_empty()
            .then_some(()))
    })
    .unwrap();

    let device = ip(
        &network.near.gateway,
        &format!("address show {}", next.name),
    );
    assert!(
        device.contains("mtu 1440") && device.contains("100.99.0.1"),
        "{device}"
    );
    network.warm_up(&gateway);
    assert!(
        network
            .far_wg("show", "endpoints")
            .trim_end()
            .ends_with(":40000")
    );
    assert_streams_on_path(&network, &gateway, Family::V4);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
}

#[test]
fn a_removed_peer_is_shut_out_and_its_successor_works_in_every_design() {
    for threading in ["auto", "pipeline", "inline", "rss"] {
        let (network, gateway) = Setup::FAST.with_threading(threading).connect();
        let mut next = network.ours.clone();
        next.peers.clear();
        network.reload(&next);
        let closed = network.inbound(Family::V4);
        closed.send(b"too late").unwrap();
        wait_for_status(&gateway, "a drop", |it| it.drops["unknown_index"] > 0);
        assert_eq!(closed.receive(Duration::from_millis(20)).unwrap(), None);

        let (site, theirs) = network.add_peer_site(2, &mut next, Family::V6);
        let _stock = Stock::usual(&site.gateway, &theirs).unwrap();
        network.reload(&next);
        let peer = gateway.status().unwrap().peers.remove(0);
        assert_eq!((peer.rx_bytes, peer.latest_handshake), (0, 0));
        let pipe = Pipe::open(&network.near.host(Family::V4), &site.host(Family::V4));
        pipe.unwrap().carry(b"hello").unwrap();
        wait_for_fast_path(&network.near, &site, || gateway.status().unwrap());
    }
}

#[test]
fn a_new_address_keeps_the_routes_that_others_have_added() {
    let mut network = Setup::KERNEL.network();
    network.ours.addresses = vec!["100.99.0.1/24".parse().unwrap()];
    let _gateway = network.start();
    let (namespace, name) = (&network.near.gateway, network.ours.name.clone());
    ip(namespace, &format!("route add 10.9.0.0/16 dev {name}"));
    for address in ["100.99.0.2/24", "100.98.0.1/24"] {
        network.ours.addresses = vec![address.parse().unwrap()];
        network.reload(&network.ours);
        assert!(
            ip(namespace, &format!("-4 -brief address show {name}"))
                .trim_end()
                .ends_with(&format!("  {address}"))
        );
        assert!(ip(namespace, "route get 10.9.0.1").contains(name.as_str()));
    }
}

#[test]
fn a_prefix_that_moves_between_tunnels_is_never_without_a_guard() {
    let network = Setup::KERNEL.network();
    let (mut first, (mut second, _site, _stock)) =
        (network.ours.clone(), network.add_second_tunnel());
    second.peers.push(idle_peer("10.3.0.0/16"));
    let mut gateway = network.start_with(&[first.clone(), second.clone()]);
    let routes = || ip(&network.near.gateway, "route show 10.3.0.0/16");
    let mut move_prefix = |back: bool| {
        let (from, to) = if back {
            (&mut first, &mut second)
        } else {
            (&mut second, &mut first)
        };
        to.peers.push(from.peers.pop().unwrap());
        let names = [from, to].map(|it| {
            it.name
                .write_config(&it.to_toml())
                .map(|_| it.name.to_string())
        });
        names.map(Result::unwrap)
    };
    let [_, to] = move_prefix(false);
    gateway.process().signal(Signal::HUP).unwrap();
    wait_until("the route to move", || {
        routes().contains(&format!("dev {to} "))
    });

    let [from, to] = move_prefix(true);
    gateway
        .command(&["reload", &from])
        .unwrap()
        .success()
        .unwrap();
    assert!(routes().starts_with("unreachable"), "{}", routes());
    gateway
        .command(&["reload", &to])
        .unwrap()
        .success()
        .unwrap();
    assert!(routes().contains(&format!("dev {to} ")) && routes().lines().count() == 2);

    second.peers.pop();
    first.peers.push(idle_peer("10.0.0.0/8"));
    for tunnel in [&first, &second] {
        tunnel.name.write_config(&tunnel.to_toml()).unwrap();
    }
    gateway
        .command(&["reload", &to])
        .unwrap()
        .success()
        .unwrap();
    assert!(ip(&network.near.gateway, "route show 10.0.0.0/8").starts_with("unreachable"));
}

#[test]
fn lost_routes_are_named_and_a_reload_restores_them() {
    let (network, gateway) = Setup::FAST.connect();
    let (namespace, name) = (&network.near.gateway, network.ours.name.as_str());
    let address = network
        .ours
        .addresses
        .iter()
        .find(|it| it.addr().is_ipv4())
        .unwrap();
    let [delete, add] =
        ["delete", "add"].map(|verb| format!("address {verb} {address} dev {name}"));
    let [narrow, wide] = [1200, 1420].map(|mtu| format!("link set {name} mtu {mtu}"));
    for (commands, family) in [
        (&[&delete, &add][..], Family::V4),
        (&[&narrow, &wide], Family::V6),
        (&[&narrow], Family::V6),
    ] {
        commands.iter().for_each(|it| _ = ip(namespace, it));
        let lost = format!("the route for {}", network.far.lan_address(family, 0));
        let shown = network.command("show", "").success().unwrap();
        assert!(shown.contains(&lost), "{shown}");
        let said = gateway.command(&["doctor"]).unwrap().stdout;
        let cure = format!("run: tightwire reload {name}");
        assert!(said.contains(&lost) && said.contains(&cure), "{said}");

        network.command("reload", "").success().unwrap();
        assert!(!network.command("show", "").stdout.contains("lacks"));
        network.warm_up(&gateway);
    }
}

#[test]
fn a_reload_keeps_the_metric_that_a_hook_gave_a_route() {
    let network = Setup::KERNEL.network();
    let (namespace, lan) = (
        &network.near.gateway,
        network.far.lan_address(Family::V4, 0),
    );
    let hook = format!("PostUp = ip route del {lan} dev %i; ip route add {lan} dev %i metric 200");
    let _gateway = network.launch(network.write_conf(&hook));
    let routes = ip(namespace, "route");
    network.command("reload", "").success().unwrap();
    assert_eq!(ip(namespace, "route"), routes);
}

#[test]
fn a_device_that_is_down_is_named_as_the_cause_of_lost_routes() {
    let (network, gateway) = Setup::KERNEL.connect();
    let name = &network.ours.name;
    ip(&network.near.gateway, &format!("link set {name} down"));
    let shown = gateway.command(&["show", name.as_str()]).unwrap().stdout;
    let cure = format!("ip link set dev {name} up");
    assert!(
        shown.contains(&cure) && !shown.contains("reload"),
        "{shown}"
    );
}

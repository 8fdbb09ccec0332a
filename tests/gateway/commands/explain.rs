//! `explain`, compared with the path that real packets take.

use std::net::IpAddr;

use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::operator::idle_peer;
use tightwire_tests::rig::{Network, Setup, ip, run, wait_for_status};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, wait_for};

fn explain(network: &Network, from: IpAddr, to: IpAddr, more: &str) -> String {
    network
        .command("explain", &format!("{from} {to} {more}"))
        .success()
        .unwrap()
}

/// In both directions and families, `explain` names `path`, and a real packet takes that path.
#[track_caller]
fn assert_agree(network: &Network, gateway: &Gateway, path: &str) {
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        for (from, to) in [(&near, &far), (&far, &near)] {
            let told = || explain(network, from.address, to.address, "");
            let is_told = wait_for(path, || {
                Ok(told()
                    .lines()
                    .last()
                    .filter(|it| it.contains(path))
                    .map(drop))
            });
            is_told.unwrap_or_else(|error| panic!("{error}\n{}", told()));
            let before = gateway.status().unwrap().packets;
            Pipe::open(from, to).unwrap().carry(&[0; 16]).unwrap();
            let moved = wait_for_status(gateway, "a count", |it| it.packets != before)
                .packets
                .since(before);
            assert_eq!(
                moved.fast.total() == 1,
                told().ends_with(" fast\n"),
                "{}",
                told()
            );
        }
    }
}

#[test]
fn explain_names_the_path_that_packets_take() {
    let setup = Setup::FAST;
    let (network, gateway) = setup.connect();
    assert_agree(&network, &gateway, "fast");
    let (near, far) = network.hosts(Family::V4);
    let there = explain(&network, near.address, far.address, "");
    for part in [
        LAN,
        &network.far_key(),
        &network.ours.peers[0].endpoint.unwrap().to_string(),
        &format!("on {WAN}, at "),
    ] {
        assert!(there.contains(part), "{there}");
    }
    let back = explain(&network, far.address, near.address, "--protocol icmp");
    assert!(
        back.contains(&format!("next hop: {} on {LAN}, at ", near.address)),
        "{back}"
    );

    run(
        &network.near.gateway,
        "nft add table inet t ; add chain inet t c { type filter hook forward priority 0 ; } ; add rule inet t c counter",
    );
    // Each packet here is the first of its flow.
    assert_agree(
        &network,
        &gateway,
        "fast once offloaded, if the firewall accepts",
    );
    run(
        &network.near.gateway,
        "nft add rule inet t c limit rate 1000/second",
    );
    assert_agree(
        &network,
        &gateway,
        "kernel, because the firewall must see each packet",
    );
    run(&network.near.gateway, "nft flush ruleset");
    let shaper = format!(
        "tc qdisc add dev {} root tbf rate 1gbit burst 1m limit 1m",
        network.ours.name
    );
    run(&network.near.gateway, &shaper);
    assert_agree(
        &network,
        &gateway,
        "kernel, because the firewall or a shaper",
    );

    let (network, gateway) = Setup::KERNEL.connect();
    assert_agree(&network, &gateway, "is not among the `ports`");
}

#[test]
fn explain_names_the_cause_of_a_drop() {
    let mut network = Setup::FAST.network();
    network.ours.peers.push(idle_peer("10.1.0.0/16"));
    let _gateway = network.start();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let (near, far) = (
        network.near.host(Family::V4).address,
        network.far.host(Family::V4).address,
    );
    let [silent, routed, elsewhere] = [1, 2, 3].map(|it| IpAddr::from([10, it, 0, 1]));
    ip(namespace, &format!("route add {routed} dev {name}"));
    ip(namespace, "rule add ipproto 6 dport 25 unreachable");
    let tells = |from, to, more, reason| {
        let told = explain(&network, from, to, more);
        assert!(told.contains(reason), "{told}");
    };
    tells(near, far, "", "waits for a handshake");
    tells(near, silent, "", "dropped as no_endpoint");
    tells(near, routed, "", "dropped as no_peer");
    tells(routed, near, "", "dropped as source_not_allowed");
    tells(near, elsewhere, "", "among no peer's allowed IPs");
    tells(near, far, "--size 1421", "too big for an MTU of 1420");
    tells(
        near,
        far,
        "--protocol tcp --port 25",
        "dropped, since Linux has no route",
    );
    tells(
        network.near.inside(Family::V4).address,
        far,
        "",
        "the host's own packets",
    );
    ip(namespace, &format!("route del 10.1.0.0/16 dev {name}"));
    tells(near, silent, "", "leak guard");
    namespace.sysctl("ipv4/ip_forward", "0").unwrap();
    tells(near, far, "", "net.ipv4.ip_forward is off");
    assert_eq!(
        network.command("explain", "10.0.0.1 ::1").status.code(),
        Some(2)
    );
}

//! Changes on the host hold for offloaded flows as soon as for any other packet.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tightwire_tests::checks::STREAM;
use tightwire_tests::firewall::{moved_by, run};
use tightwire_tests::network::{Family, Host, WAN};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::{Network, Setup};
use tightwire_tests::traffic::Stream;
use tightwire_tests::{Gateway, slowdown, wait_until};

/// The script `change` stops an offloaded flow between the hosts within `limit`.
fn assert_holds(
    (network, gateway): &(Network, Gateway),
    (from, to): (&Host, &Host),
    limit: Duration,
    [change, undo]: [&str; 2],
) {
    println!("{change}");
    let open = || {
        let connection = Udp.connect(from, to);
        wait_for_offload(gateway, &connection);
        connection
    };
    let script = |script| move || drop(run(network, script));
    assert_stops_within(limit, open, script(change), script(undo));
}

#[test]
fn a_new_rule_or_set_element_stops_an_offloaded_flow_in_time() {
    let rig = Setup::FAST.connect_stateful();
    let (near, far) = rig.0.hosts(Family::V4);
    run(
        &rig.0,
        "nft 'add set inet test banned { type ipv4_addr; }
              insert rule inet test routed ip saddr @banned drop'",
    );
    let element = |verb| format!("nft {verb} element inet test banned {{ {} }}", far.address);
    let scripts = [&*element("add"), &element("delete")];
    assert_holds(&rig, (&far, &near), NFTABLES_DELAY, scripts);

    let scripts = [
        "nft add rule inet test first drop",
        "nft flush chain inet test first",
    ];
    assert_holds(&rig, (&near, &far), NFTABLES_DELAY, scripts);

    // Only the peer's outer packets meet this rule.
    let scripts = ["iptables-nft -A OUTPUT -j DROP", "iptables-nft -F OUTPUT"];
    assert_holds(&rig, (&near, &far), NFTABLES_DELAY, scripts);

    let scripts = [
        "iptables-legacy -w -A FORWARD -j DROP",
        "iptables-legacy -w -F FORWARD",
    ];
    assert_holds(&rig, (&far, &near), LEGACY_DELAY, scripts);
}

#[test]
fn a_route_a_routing_rule_or_the_end_of_forwarding_stops_an_offloaded_flow_in_time() {
    let rig = Setup::FAST.connect_stateful();
    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| rig.0.hosts(family));
    for (from, to) in [(&near, &far), (&far6, &near6)] {
        let route = |verb| format!("ip route {verb} blackhole {}", to.address);
        assert_holds(
            &rig,
            (from, to),
            NFTABLES_DELAY,
            [&route("add"), &route("del")],
        );
    }
    for (flag, from, to) in [("-4", &far, &near), ("-6", &near6, &far6)] {
        let rule = |verb| format!("ip {flag} rule {verb} from {} blackhole", from.address);
        assert_holds(
            &rig,
            (from, to),
            NFTABLES_DELAY,
            [&rule("add"), &rule("del")],
        );
    }
    for (setting, from, to) in [
        ("ipv4/conf/lan0/forwarding", &near, &far),
        ("ipv4/ip_forward", &far, &near),
        ("ipv6/conf/all/forwarding", &near6, &far6),
    ] {
        let set = |value| format!("echo {value} > /proc/sys/net/{setting}");
        assert_holds(&rig, (from, to), NFTABLES_DELAY, [&set(0), &set(1)]);
    }
}

#[test]
fn an_offloaded_flow_follows_its_route_to_another_port_only_if_the_rules_allow_that() {
    let network = Setup::FAST.stateful_network();
    run(&network, "nft add rule inet test translate accept");
    let gateway = network.start_established();
    let (near, far) = network.hosts(Family::V4);
    let [allowed, refused] = [5001, 5002].map(|port| Udp.dial(&far, &near).port(port).open());
    let rule = format!("oifname {WAN} udp dport 5002 drop");
    run(&network, &format!("nft add rule inet test first {rule}"));
    for connection in [&allowed, &refused] {
        wait_for_offload(&gateway, connection);
    }

    let router = network.router.host(&network.near, Family::V4);
    (router
        .namespace
        .ip(&format!("route add blackhole {}", near.address)))
    .unwrap();
    let tap = network.wan_tap();
    run(
        &network,
        &format!("ip route add {} via {}", near.address, router.address),
    );
    wait_until("the flow to be fast on its new port", || {
        for connection in [&refused, &allowed] {
            connection.client.send(b"moving").unwrap();
        }
        let direction = flow_of(&gateway, &allowed).map(|flow| flow.original);
        direction.is_some_and(|it| it.fast && it.output.as_deref() == Some(WAN))
    });
    tap.find(|frame| {
        assert_ne!(frame.destination, refused.destination);
        frame.destination == allowed.destination
    })
    .unwrap();
    wait_for_only_fast(&gateway, "the moved flow", 1, || {
        allowed.client.send(b"moved").unwrap();
    });
    for _ in 0..30 {
        refused.client.send(b"this must not leave").unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    allowed.client.send(b"last").unwrap();
    tap.find(|frame| {
        assert_ne!(frame.destination, refused.destination);
        frame.payload == b"last"
    })
    .unwrap();
}

#[test]
fn a_rule_that_changes_every_second_loses_nothing() {
    let (network, gateway) = Setup::FAST.connect_stateful();
    let [(near, far), (near6, far6)] = Family::BOTH.map(|family| network.hosts(family));
    let (tcp, is_done) = (Tcp.connect(&far, &near), AtomicBool::new(false));
    let stream = Stream {
        flows: 4,
        window: 8,
        ..STREAM
    };
    let send = |from, to| {
        let tally = stream.run(from, to, |_| !is_done.load(Relaxed)).unwrap();
        assert!(tally.lost == 0 && tally.delivered > 0, "{tally:?}");
    };
    let before = gateway.status().unwrap();
    let moved = moved_by(&gateway, 1000, || {
        thread::scope(|scope| {
            scope.spawn(|| send(&near, &far));
            scope.spawn(|| send(&far6, &near6));
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    tcp.exchange();
                }
            });
            let changes = scope.spawn(|| {
                let half_period = Duration::from_millis(500) * slowdown();
                for port in 1..=4 {
                    thread::sleep(half_period);
                    run(
                        &network,
                        &format!("nft add rule inet test first tcp dport {port} drop"),
                    );
                    thread::sleep(half_period);
                }
            });
            let outcome = changes.join();
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
    assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
    assert!(moved.fast.total() >= 4 * moved.kernel.total(), "{moved:?}");
    tcp.close();
}

/// On a veth, a port's tap is also the socket by which its lane sends GSO packets.
#[test]
fn the_taps_end_with_the_firewall_and_return_with_it() {
    const ETH_P_ALL: &str = "0003";
    let (network, gateway) = Setup::ON_VETH.connect();
    let taps = || {
        let sockets = tightwire_tests::rig::shell(&network.near.gateway, "cat /proc/net/packet");
        let protocols = sockets
            .lines()
            .filter_map(|it| it.split_whitespace().nth(3));
        protocols.filter(|&it| it == ETH_P_ALL).count()
    };
    let (near, far) = network.hosts(Family::V4);
    for _ in 0..2 {
        run(&network, "iptables-nft -A FORWARD -p sctp -j DROP");
        wait_until("a tap on each port and the tunnel", || taps() == 3);
        let connection = Tcp.connect(&near, &far);
        wait_for_offload(&gateway, &connection);
        run(&network, "nft flush ruleset");
        wait_until("the taps to end", || taps() == 0);
        wait_for_only_fast(&gateway, "a transfer", 100, || connection.transfer(1 << 18));
    }
}

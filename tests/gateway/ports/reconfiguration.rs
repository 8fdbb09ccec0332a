//! Ports that change under a running gateway, and ports that cannot be accelerated.

use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::jumbo::{enable_jumbo_at, set_mtus, wait_for_fast_packets};
use tightwire_tests::network::{Family, LAN, Namespace, Nic, WAN};
use tightwire_tests::overload::{assert_recovers, get_through, while_stopped};
use tightwire_tests::rig::{Setup, ip, run, wait_for_port, wait_for_status};
use tightwire_tests::{Dataplane, PortStatus, wait_until};

#[test]
fn queues_can_be_added_at_any_time_and_taken_while_the_port_is_down() {
    let four = Nic::veth(4);
    let network = Setup::FAST.on(four).network();
    let set_queues = |count| {
        // A veth under XDP needs a receive queue for each transmit queue of its peer.
        let steps = [
            (&network.near.host, "eth0 tx"),
            (&network.near.gateway, "lan0 rx"),
        ];
        let order = if count == 4 { [1, 0] } else { [0, 1] };
        for (namespace, what) in order.map(|step| steps[step]) {
            run(namespace, &format!("ethtool -L {what} {count}"));
        }
    };
    let is_bound = |queues| move |port: &PortStatus| (&*port.path, port.queues) == ("copy", queues);
    set_queues(1);
    let gateway = network.start();
    assert_recovers(&network, &gateway);
    let before = wait_for_port(&gateway, LAN, is_bound(1)).rx_packets;

    set_queues(4);
    wait_for_port(&gateway, LAN, |port| port.rx_packets.len() == 4);
    assert_recovers(&network, &gateway);
    let after = wait_for_port(&gateway, LAN, is_bound(4)).rx_packets;
    assert!(after[0] > before[0] && !after.contains(&0), "{after:?}");

    network.set_lan("down");
    wait_for_port(&gateway, LAN, |port| port.reason() == "the link is down");
    wait_for_port(&gateway, WAN, is_bound(4));
    set_queues(2);
    network.set_lan("up");
    wait_for_port(&gateway, LAN, is_bound(2));
    assert_recovers(&network, &gateway);
}

/// Such a packet fits one large frame, so this needs no multi-buffer sockets.
#[test]
fn packets_take_the_fast_path_soon_after_the_mtu_has_grown_to_3500() {
    let (network, gateway) = Setup::ON_VETH.with_options(&["mtu = 3420"]).connect();
    enable_jumbo_at(&network, &network.far);
    set_mtus(&network, &network.near, [3500; 2]);
    wait_for_fast_packets(&network, &gateway, 3420);
    assert_recovers(&network, &gateway);
}

/// As after a driver reset or a hot-plug, the NIC keeps its index, but its sockets are dead.
#[test]
fn a_nic_that_leaves_and_comes_back_is_accelerated_again() {
    let (network, mut gateway) = Setup::FAST.connect();
    let (original, away) = (&network.near.gateway, Namespace::new().unwrap());
    let leave_and_return = || {
        original
            .link(WAN)
            .unwrap()
            .move_to(&away)
            .unwrap()
            .move_to(original)
            .unwrap();
        ip(original, &format!("link set {WAN} up"));
        original.link(WAN).unwrap().wait_until_usable().unwrap();
        for family in Family::BOTH {
            network.near.address_wan(family, 2).unwrap();
        }
    };
    let received = || gateway.status().unwrap().port(WAN).unwrap().rx_packets[0];
    assert_recovers(&network, &gateway);
    let before = received();
    leave_and_return();
    get_through(&network.outbound(Family::V4));
    network.warm_up(&gateway);
    assert!(received() > before);
    // The gateway then never sees the NIC missing.
    while_stopped(&mut gateway, |_| leave_and_return());
    assert_recovers(&network, &gateway);
    network.setup.assert_paths(&gateway);
}

#[test]
fn a_port_may_go_by_an_alternative_name() {
    let mut network = Setup::ON_VETH.network();
    ip(
        &network.near.gateway,
        &format!("link property add dev {LAN} altname inside"),
    );
    network.setup.dataplane.ports = &["inside", WAN];
    let gateway = network.start();
    network.warm_up(&gateway);
    wait_for_port(&gateway, "inside", |port| port.rx_packets[0] > 0);
}

#[test]
fn a_port_that_joins_a_bridge_and_leaves_it_is_accelerated_again() {
    let (network, gateway) = Setup::ON_VETH.connect();
    let namespace = &network.near.gateway;
    let bridge = namespace.add_bridge("br0").unwrap();
    namespace.link(LAN).unwrap().join_bridge(&bridge).unwrap();
    // The routes still name the port, but the fast path serves only the bridge now.
    wait_until("Linux to get the packets for the LAN", || {
        let before = gateway.status().unwrap().packets;
        network.inbound(Family::V4).send(b"probe").unwrap();
        let status = wait_for_status(&gateway, "a count", |it| it.packets != before);
        status.packets.since(before).kernel.decrypted > 0
    });
    ip(namespace, &format!("link set {LAN} nomaster"));
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V6);
}

#[test]
fn a_veth_that_is_bridged_to_a_possible_trunk_leaves_untagged_plaintext_to_linux() {
    let setup = Setup {
        lan: None,
        dataplane: Dataplane {
            ports: &[WAN],
            ..Dataplane::AUTO
        },
        ..Setup::ON_VETH
    };
    let (network, gateway) = setup.connect();
    let (switch, bridge) = (
        network.router.namespace(),
        network.router.link(&network.near),
    );
    ip(switch, "tuntap add trunk0 mode tap");
    let bridge = bridge.unwrap();
    ip(switch, &format!("link set trunk0 master {}", bridge.name()));
    wait_for_port(&gateway, WAN, |port| port.reason().contains("VLAN tags"));
    let before = gateway.status().unwrap().packets;
    network.establish();
    let after = wait_for_status(&gateway, "both packets to be counted", |status| {
        status.packets.since(before).kernel.encrypted >= 2
    });
    assert_eq!(after.packets.since(before).fast.encrypted, 0);
}

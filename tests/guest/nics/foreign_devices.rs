//! Frames for a port's MAC that Linux would not receive on the port: those of a VLAN that the host
//! lacks, and those for a VLAN or ipvlan in another namespace. None may enter the tunnel.

use std::time::Duration;

use tightwire_tests::Gateway;
use tightwire_tests::network::{Family, Host, LAN, Namespace};
use tightwire_tests::rig::{Network, Setup, ip, mac_text, wait_for_port};
use tightwire_tests::traffic::Pipe;

use crate::guest;

/// Makes a device on the LAN port, and moves it to a new namespace. Its address is one that the
/// gateway routes into the tunnel.
fn add_container(network: &Network, kind: &str) -> Host {
    let (gateway, namespace) = (&network.near.gateway, Namespace::new().unwrap());
    ip(gateway, &format!("link add inner link {LAN} type {kind}"));
    let link = gateway.link("inner").unwrap().move_to(&namespace).unwrap();
    let address = network.far.lan_address(Family::V4, 20);
    link.add_address(address).unwrap();
    link.set_up().unwrap();
    ip(&namespace, "route add default dev inner");
    let address = address.addr();
    Host { namespace, address }
}

/// Has the near host send to `to` in VLAN 30, and to the MAC of the LAN port.
fn send_in_vlan(network: &Network, to: &Host) -> Pipe {
    let (host, address) = (&network.near.host, to.address);
    let mac = mac_text(&network.near.gateway.link(LAN).unwrap());
    ip(host, "link add tagged link eth0 up type vlan id 30");
    ip(host, &format!("route add {address} dev tagged"));
    ip(
        host,
        &format!("neigh add {address} lladdr {mac} dev tagged"),
    );
    Pipe::open(&network.near.host(Family::V4), to).unwrap()
}

fn wait_for_reason(gateway: &Gateway, words: &str) {
    wait_for_port(gateway, LAN, |port| port.reason().contains(words));
}

#[test]
fn an_ipvlan_in_another_namespace_keeps_its_packets() {
    guest();
    let (network, gateway) = Setup::FAST.connect();
    let container = add_container(&network, "ipvlan mode l2");
    wait_for_reason(&gateway, "in another namespace");
    let pipe = Pipe::open(&network.near.host(Family::V4), &container).unwrap();
    pipe.carry(b"not for the tunnel").unwrap();
    network.establish();

    ip(&container.namespace, "link delete inner");
    network.warm_up(&gateway);
}

#[test]
fn a_vlan_in_another_namespace_keeps_its_packets() {
    guest();
    let (network, gateway) = Setup::ON_VETH.connect();
    let container = add_container(&network, "vlan id 30");
    wait_for_reason(&gateway, "VLAN tags");
    let pipe = send_in_vlan(&network, &container);
    pipe.carry(b"not for the tunnel").unwrap();
}

#[test]
fn frames_of_a_vlan_that_only_a_veths_peer_has_are_dropped() {
    guest();
    let network = Setup::ON_VETH.network();
    let pipe = send_in_vlan(&network, &network.far.host(Family::V4));
    let _gateway = network.start();
    let near = network.near.host(Family::V6);
    let untagged = Pipe::open(&near, &network.far.host(Family::V6)).unwrap();
    untagged.carry(b"hello").unwrap();
    pipe.send(b"from another VLAN").unwrap();
    untagged.carry(b"behind it").unwrap();
    assert_eq!(pipe.receive(Duration::from_millis(300)).unwrap(), None);
}

//! Hosts with the rules that wg-easy, the install scripts, Docker and kube-proxy make.
//!
//! The scripts in `models` are written after those programs, with their chains and matches.

use tightwire_host::firewall::RuleReader;
use tightwire_ruleset::MergedUdp;
use tightwire_tests::Gateway;
use tightwire_tests::firewall::run;
use tightwire_tests::iperf::{IPERF, assert_iperf_is_fast};
use tightwire_tests::network::{Family, Host, LAN};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::{Initiator, Network, Setup};

/// A port that no rule set opens.
pub(super) const CLOSED: u16 = 5002;

/// Clients call such a gateway, so its rules must admit their handshakes.
pub(super) fn server(outer: Family) -> Network {
    let setup = Setup::ON_VETH.over(outer).initiated_by(Initiator::Stock);
    let mut network = setup.network();
    network.tunnel_to_the_router();
    network
}

pub(super) fn assert_refused(from: &Host, to: &Host, port: u16) {
    for protocol in Protocol::BOTH {
        protocol.dial(from, to).port(port).assert_refused();
    }
}

/// The far host reaches the router under the gateway's address, and is offloaded. iperf3 runs over
/// the first family.
pub(super) fn assert_fast_to_the_internet(
    network: &Network,
    gateway: &Gateway,
    families: &[Family],
) {
    let ends = |family| {
        (
            network.far.host(family),
            network.router.host(&network.near, family),
        )
    };
    for &family in families {
        let (client, internet) = ends(family);
        let connection = Udp.dial(&client, &internet).port(IPERF).open();
        let mask = network.near.outside(family).address;
        assert_eq!(connection.translated_source.ip(), mask);
        wait_for_offload(gateway, &connection);
    }
    let (client, internet) = ends(families[0]);
    assert_iperf_is_fast(gateway, &client, &internet, (&internet, IPERF));

    // On a port that is left to Linux, the speed depends on merging the outer packets.
    let read = || Ok(RuleReader::new().read()?);
    let (rules, port) = (
        network.near.gateway.enter(read).unwrap(),
        network.ours.listen_port,
    );
    for datagrams in [MergedUdp::SentFrom(port), MergedUdp::ArrivingAt(port)] {
        let judgement = rules.judge_merged(datagrams);
        assert_eq!(judgement.map_err(|it| it.to_string()), Ok(()));
    }
}

/// Runs a script of `models`, which finds the tunnel's device in `$wg` and its clients' networks in
/// `$net` and `$net6`.
pub(super) fn run_model(network: &Network, script: &str) {
    let [net, net6] = Family::BOTH.map(|family| network.far.lan_address(family, 0));
    let wg = &network.ours.name;
    run(network, &format!("wg={wg} net={net} net6={net6}\n{script}"));
}

#[test]
fn wg_easys_legacy_rules_hold_and_are_fast() {
    let network = server(Family::V4);
    run_model(&network, include_str!("models/wg-easy.sh"));
    let gateway = network.start();
    assert_fast_to_the_internet(&network, &gateway, &Family::BOTH);
    for family in Family::BOTH {
        let internet = network.router.host(&network.near, family);
        assert_refused(&network.near.host(family), &internet, CLOSED);
    }
}

#[test]
fn the_install_scripts_rules_hold_and_are_fast() {
    for (script, families) in [
        (
            include_str!("models/angristan.sh"),
            [Family::V6, Family::V4],
        ),
        (include_str!("models/nyr.sh"), Family::BOTH),
        (include_str!("models/pivpn.sh"), Family::BOTH),
    ] {
        let network = server(Family::V4);
        // The scripts open holes in a firewall that is closed, if the host has one.
        run(
            &network,
            "for ipt in iptables-nft ip6tables-nft; do
                 $ipt -A INPUT -p ipv6-icmp -j ACCEPT; $ipt -P INPUT DROP; $ipt -P FORWARD DROP
             done",
        );
        run_model(&network, script);
        let gateway = network.start();
        assert_fast_to_the_internet(&network, &gateway, &families);
        let (near, far) = network.hosts(families[0]);
        assert_refused(&near, &far, CLOSED);
    }
}

/// The near host stands for a container, and the LAN port for its network's device.
#[test]
fn dockers_rules_hold_and_a_published_port_is_fast() {
    let network = server(Family::V4);
    let (container, client) = network.hosts(Family::V4);
    let subnet = network.near.lan_address(Family::V4, 0);
    let names = format!(
        "bridge={LAN} subnet={subnet} container={}",
        container.address
    );
    run_model(
        &network,
        &format!("{names}\n{}", include_str!("models/docker.sh")),
    );
    let gateway = network.start();

    let host = network.near.inside(Family::V4);
    assert_iperf_is_fast(&gateway, &client, &container, (&host, 8080));
    let outbound = Udp.connect(&container, &client);
    assert_eq!(outbound.translated_source.ip(), host.address);
    wait_for_offload(&gateway, &outbound);
    // A container's own address is closed to others, even at a published port.
    assert_refused(&client, &container, IPERF);
    assert_refused(
        &client,
        &network.router.host(&network.near, Family::V4),
        CLOSED,
    );
}

/// The near host stands for a pod, and an unused address of its network for a service.
#[test]
fn kube_proxys_rules_hold_and_a_service_is_fast() {
    for script in [
        include_str!("models/kube-proxy-iptables.sh"),
        include_str!("models/kube-proxy-nftables.sh"),
    ] {
        let network = server(Family::V4);
        let (pod, client) = network.hosts(Family::V4);
        let [pods, service, empty] = [0, 20, 21].map(|it| network.near.lan_address(Family::V4, it));
        let (service, empty) = (service.addr(), empty.addr());
        let names = format!(
            "pods={pods} pod={} service={service} empty={empty}",
            pod.address
        );
        run_model(&network, &format!("{names}\n{script}"));
        let gateway = network.start();

        let service = Host {
            address: service,
            ..pod.clone()
        };
        assert_iperf_is_fast(&gateway, &client, &pod, (&service, 80));
        let node = network.near.inside(Family::V4).address;
        let by_node_port = Tcp
            .dial(&client, &pod)
            .port(IPERF)
            .via((node, 30080))
            .open();
        assert_ne!(by_node_port.translated_source.ip(), client.address);
        wait_for_offload(&gateway, &by_node_port);

        // Only a rule keeps the client from this address, which is a service without endpoints.
        (pod.namespace.ip(&format!("address add {empty} dev eth0"))).unwrap();
        let empty = Host {
            address: empty,
            ..pod
        };
        Tcp.dial(&client, &empty).port(80).assert_refused();
    }
}

//! Ports that cannot send on every queue, or cannot send at all. Every lost packet is counted.

use tightwire_tests::network::{Cabling, Family, Link, Namespace, Nic, Veth, WAN};
use tightwire_tests::overload::{assert_recovers, burst, get_through};
use tightwire_tests::rig::{
    Network, Setup, ip, mac_text, run, set_link, wait_for_fast_path, wait_for_port, wait_for_status,
};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Dataplane, Gateway, Stock, binary, wait_for};

/// The last line of `explain`, for a packet from the near host to the far one.
fn verdict(network: &Network) -> String {
    let (near, far) = network.hosts(Family::V4);
    let explain = network.command("explain", &format!("{} {}", near.address, far.address));
    explain.success().unwrap().lines().last().unwrap().into()
}

fn doctor(network: &Network) -> String {
    let doctor = network.near.gateway.run(binary(), ["doctor"]);
    doctor.unwrap().stdout
}

fn wait_for_verdict(network: &Network, words: &str) {
    wait_for(words, || Ok(verdict(network).contains(words).then_some(())))
        .unwrap_or_else(|error| panic!("{error}: {}", verdict(network)));
}

#[test]
fn the_peers_of_every_lane_are_served_by_a_port_with_fewer_transmit_queues() {
    let mut setup = Setup::FAST.with_threading("inline").on(Nic::veth(2));
    setup.dataplane.options = &["lanes = 2"];
    let mut network = setup.network();
    let (other, theirs) = network.add_peer(2, Family::V4);
    let _stock = Stock::usual(&other.gateway, &theirs).unwrap();
    for port in setup.dataplane.ports {
        run(&network.near.gateway, &format!("ethtool -L {port} tx 1"));
    }
    let gateway = network.start();
    for site in [&network.far, &other] {
        wait_for_fast_path(&network.near, site, || gateway.status().unwrap());
    }
    let status = gateway.status().unwrap();
    assert_ne!(status.peers[0].lane, status.peers[1].lane);
    // The ports are still in copy mode, so no ring has stalled.
    assert!(status.ports.iter().all(|port| port.path == "copy"));
}

/// A switch with a third port, whose qdisc keeps every frame. Linux completes a frame of an AF_XDP
/// socket only when it frees it, so frames that are switched there stall the sender's ring.
struct HoldingSwitch(Namespace);

impl Cabling for HoldingSwitch {
    fn connect(&self, [far, port]: [(&Namespace, &str); 2]) -> anyhow::Result<[Link; 2]> {
        let switch = &self.0;
        // Bridge netfilter would release the frames. It is there only if its module is loaded.
        let _ = switch.sysctl("bridge/bridge-nf-call-iptables", "0");
        let bridge = switch.add_bridge("br0")?;
        let [far, to_far] = Veth::WIRE.connect([far, (switch, "far")])?;
        let [to_port, port] = Veth::WIRE.connect([(switch, "port"), port])?;
        // GRO would release the frames too.
        to_port.set_features(&[("rx-gro", false)])?;
        let [hold, _] = Veth::WIRE.connect([(switch, "hold"), (switch, "nowhere")])?;
        for member in [to_far, to_port, hold] {
            member.join_bridge(&bridge)?;
        }
        bridge.wait_until_usable()?;
        run(switch, "bridge link set dev hold flood off mcast_flood off");
        ip(switch, "link set hold type bridge_slave bcast_flood off");
        run(
            switch,
            "tc qdisc add dev hold root tbf rate 8bit burst 2k limit 100m",
        );
        Ok([far, port])
    }
}

/// Stalls the WAN's transmit ring, and leaves the link itself in working order.
fn stall() -> (Network, Gateway, HoldingSwitch) {
    let switch = HoldingSwitch(Namespace::new().unwrap());
    let setup = Setup::ON_VETH.with_dataplane(Dataplane::COPY);
    let network = setup.network_over(&Veth::WIRE, &switch);
    let gateway = network.start();
    get_through(&network.outbound(Family::V4));
    network.warm_up(&gateway);

    let router = mac_text(&network.router.link(&network.near).unwrap());
    let entry = format!("{router} dev hold master static sticky");
    run(&switch.0, &format!("bridge fdb replace {entry}"));
    wait_for("the transmit ring to fill", || {
        burst(&network, b"held");
        Ok((gateway.status()?.drops["tx_ring_full"] > 0).then_some(()))
    })
    .unwrap();
    run(&switch.0, &format!("bridge fdb del {entry}"));
    (network, gateway, switch)
}

#[test]
fn a_stalled_transmit_ring_is_reported_and_avoided_until_it_drains() {
    const REASON: &str = "the transmit ring of queue 0 has stopped draining";
    let (network, gateway, switch) = stall();
    let port = wait_for_port(&gateway, WAN, |port| port.reason().contains(REASON));
    assert_eq!((&*port.path, port.kernel_path_chosen), ("kernel", false));
    wait_for_verdict(&network, REASON);
    let findings = doctor(&network);
    let has_line = |level, words| {
        (findings.lines()).any(|line| line.starts_with(level) && line.contains(words))
    };
    assert!(has_line("note", REASON), "{findings}");
    assert!(!has_line("ok", "wan0: veth"), "{findings}");

    let before = gateway.status().unwrap().packets;
    get_through(&network.outbound(Family::V4));
    network.inbound(Family::V4).carry(b"by Linux").unwrap();
    assert_eq!(gateway.status().unwrap().packets.fast, before.fast);

    run(&switch.0, "tc qdisc del dev hold root");
    wait_for_port(&gateway, WAN, |port| port.path == "copy");
    assert_recovers(&network, &gateway);
}

#[test]
fn a_port_without_a_carrier_is_never_called_fast() {
    let (network, gateway) = Setup::ON_VETH.connect();
    wait_for_verdict(&network, " fast");
    set_link(network.router.namespace(), "site0", "down");
    wait_for_port(&gateway, WAN, |port| port.reason().contains("no carrier"));
    wait_for_verdict(&network, "lost, since wan0 has no carrier");
    let findings = doctor(&network);
    assert!(findings.contains("wan0 has no carrier"), "{findings}");
    assert!(!findings.contains("wan0: veth"), "{findings}");

    let before = gateway.status().unwrap().packets;
    network.outbound(Family::V4).send(b"in vain").unwrap();
    let after = wait_for_status(&gateway, "the count", |status| status.packets != before);
    assert_eq!(after.packets.fast, before.fast);
}

#[test]
fn frames_that_the_link_drops_on_the_kernel_path_are_counted_too() {
    let setup = Setup::ON_VETH.with_dataplane(Dataplane::COPY);
    let (network, gateway) = setup.connect();
    let router = network.router.link(&network.near).unwrap();
    router.set_mtu(1280).unwrap();
    let (own, far) = (
        network.near.outside(Family::V4),
        network.far.outside(Family::V4),
    );
    Pipe::open(&own, &far).unwrap().send(&[0; 1350]).unwrap();
    wait_for_port(&gateway, WAN, |port| port.tx_drops == 1);
    let findings = doctor(&network);
    assert!(findings.contains("wan0 has dropped 1 packet"), "{findings}");
}

#[test]
fn a_packet_that_must_wait_for_a_handshake_is_not_called_fast() {
    let network = Setup::ON_VETH.network();
    let (own, far) = (
        network.near.outside(Family::V4),
        network.far.outside(Family::V4),
    );
    // With the next hop resolved, only the session is missing.
    Pipe::open(&own, &far).unwrap().carry(b"hello").unwrap();
    let _gateway = network.start();
    wait_for_verdict(&network, "kernel, because the packet waits for a handshake");
}

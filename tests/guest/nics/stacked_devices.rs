//! VLANs, bonds, VLAN-aware bridges, VRFs and PPPoE, which only the guest's kernel has.

use std::time::Duration;

use anyhow::Result;
use tightwire_tests::checks::{
    assert_kernel_streams, assert_streams, assert_streams_on_path, counted,
};
use tightwire_tests::firewall::wait_until_stopped;
use tightwire_tests::network::{
    Cabling, Family, Host, LAN, Link, Namespace, Nic, Pppoe, Veth, WAN,
};
use tightwire_tests::overload::{assert_recovers, get_through};
use tightwire_tests::rig::{Network, Setup, ip, mac_text, run, shell, wait_for_port};
use tightwire_tests::traffic::{Pipe, Tap};
use tightwire_tests::{Gateway, wait_until};

const TRUNK: &str = "trunk";
const MEMBERS: [&str; 2] = ["member0", "member1"];

/// One cable from a switch to the gateway, with the LAN in VLAN 10 and the WAN in VLAN 20.
struct Trunk<C> {
    switch: Namespace,
    cable: C,
}

impl<C: Cabling> Trunk<C> {
    fn new(cable: C) -> Self {
        let switch = Namespace::new().unwrap();
        Self { switch, cable }
    }

    fn add_vlan(
        &self,
        id: u16,
        [(far, far_name), (gateway, name)]: [(&Namespace, &str); 2],
    ) -> Result<[Link; 2]> {
        if gateway.link(TRUNK).is_err() {
            self.cable
                .connect([(&self.switch, TRUNK), (gateway, TRUNK)])?;
        }
        for (namespace, name) in [(&self.switch, far_name), (gateway, name)] {
            ip(
                namespace,
                &format!("link add {name} link {TRUNK} type vlan id {id}"),
            );
        }
        let links = [
            self.switch.link(far_name)?.move_to(far)?,
            gateway.link(name)?,
        ];
        links.iter().try_for_each(Link::set_up)?;
        links.iter().try_for_each(Link::wait_until_usable)?;
        Ok(links)
    }

    fn network(&self, ports: &'static [&'static str]) -> Network {
        let mut setup = Setup::FAST;
        setup.dataplane.ports = ports;
        setup.network_over(self, self)
    }

    fn set_offloads(&self, network: &Network, state: &str) {
        for namespace in [&self.switch, &network.near.gateway] {
            run(
                namespace,
                &format!("ethtool -K {TRUNK} rxvlan {state} txvlan {state}"),
            );
        }
    }
}

impl<C: Cabling> Cabling for Trunk<C> {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        self.add_vlan(if ends[1].1 == LAN { 10 } else { 20 }, ends)
    }
}

/// Two cables, with a bond on either end. The string holds the bonds' mode and options.
struct Bond(Nic, &'static str);

impl Cabling for Bond {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        for member in MEMBERS {
            self.0
                .connect(ends.map(|(namespace, _)| (namespace, member)))?;
        }
        for (namespace, name) in ends {
            ip(
                namespace,
                &format!("link add {name} up type bond mode {}", self.1),
            );
            for member in MEMBERS {
                let offloads = [("rx-vlan-hw-parse", false), ("tx-vlan-hw-insert", false)];
                namespace.link(member)?.set_features(&offloads)?;
                ip(namespace, &format!("link set {member} down"));
            }
        }
        // Both bonds must choose the same active member, since a backup member drops its frames.
        for member in MEMBERS {
            for (namespace, name) in ends {
                ip(namespace, &format!("link set {member} master {name}"));
            }
            for (namespace, name) in ends {
                namespace.link(name)?.wait_until_usable()?;
            }
        }
        let [far, port] = ends.map(|(namespace, name)| namespace.link(name));
        Ok([far?, port?])
    }
}

fn start_fast(network: &Network) -> Gateway {
    let gateway = network.start();
    get_through(&network.outbound(Family::V4));
    network.warm_up(&gateway);
    for family in Family::BOTH {
        assert_streams_on_path(network, &gateway, family);
    }
    gateway
}

#[test]
fn vlans_on_one_nic_are_accelerated() {
    let trunk = Trunk::new(Nic::Virtio);
    let network = trunk.network(&[LAN, WAN]);
    let gateway = start_fast(&network);
    for port in [LAN, WAN] {
        wait_for_port(&gateway, port, |port| port.path == Nic::Virtio.best_path());
    }
}

#[test]
fn vlan_offloads_cost_speed_but_never_confuse_vlans() {
    let trunk = Trunk::new(Veth::WIRE);
    let network = trunk.network(&[TRUNK]);
    trunk.set_offloads(&network, "off");
    let gateway = start_fast(&network);

    // A third VLAN, from which Linux forwards nothing. The untagged side would forward.
    let (namespace, other_host) = (&network.near.gateway, Namespace::new().unwrap());
    let [far, own] = trunk
        .add_vlan(30, [(&other_host, "eth0"), (namespace, "other")])
        .unwrap();
    namespace.sysctl("ipv4/conf/other/forwarding", "0").unwrap();
    let [guest, host] =
        [(far.clone(), &other_host, 10), (own, namespace, 1)].map(|(link, namespace, last)| {
            link.add_address(format!("198.18.0.{last}/24").parse().unwrap())
                .unwrap();
            Host {
                namespace: namespace.clone(),
                address: [198, 18, 0, last].into(),
            }
        });
    far.add_route(Family::V4.everything(), Some(host.address))
        .unwrap();
    let intruder = Pipe::open(&guest, &network.far.host(Family::V4)).unwrap();

    for state in ["off", "on"] {
        trunk.set_offloads(&network, state);
        wait_for_port(&gateway, TRUNK, |port| {
            port.reason().contains("rxvlan off") == (state == "on")
        });
        let before = gateway.status().unwrap();
        intruder.send(b"from another VLAN").unwrap();
        assert_streams(&guest, &host);
        assert_eq!(gateway.status().unwrap().packets, before.packets);

        let (near, far) = network.hosts(Family::V4);
        let moved = counted(|| gateway.status().unwrap(), || assert_streams(&near, &far));
        assert_eq!(moved.fast.encrypted == 0, state == "on", "{moved:?}");
        assert_eq!(moved.kernel.decrypted, 0, "{moved:?}");
    }
}

#[test]
fn an_active_backup_bond_is_accelerated_and_follows_its_active_member() {
    let mut setup = Setup::FAST;
    setup.dataplane.ports = &[LAN, MEMBERS[0], MEMBERS[1]];
    let network = setup.network_over(
        &Nic::USUAL,
        &Bond(Nic::Veth(Veth::WIRE), "active-backup miimon 100"),
    );
    let gateway = start_fast(&network);
    let router = network.router.namespace();
    for [failed, other] in [MEMBERS, [MEMBERS[1], MEMBERS[0]]] {
        ip(router, &format!("link set {other} up"));
        ip(router, &format!("link set {failed} down"));
        let before = wait_for_port(&gateway, other, |_| true).rx_packets[0];
        assert_recovers(&network, &gateway);
        wait_for_port(&gateway, other, |port| port.rx_packets[0] >= before + 3000);
    }
}

#[test]
fn vlans_on_a_balancing_bond_use_every_member() {
    // The emulated cables do not carry LACP.
    assert_every_member_is_used(
        Nic::Veth(Veth::WIRE),
        "802.3ad miimon 100 xmit_hash_policy layer3+4",
    );
    assert_every_member_is_used(Nic::USUAL, "balance-xor xmit_hash_policy layer3+4");
}

fn assert_every_member_is_used(nic: Nic, options: &'static str) {
    let trunk = Trunk::new(Bond(nic, options));
    let network = trunk.network(&[TRUNK]);
    let gateway = start_fast(&network);
    let bond = wait_for_port(&gateway, TRUNK, |port| port.path == nic.best_path());
    assert!(
        bond.queues == 2 && !bond.rx_packets.contains(&0),
        "{bond:?}"
    );

    let taps = MEMBERS.map(|name| Tap::open(&trunk.switch.link(name).unwrap()).unwrap());
    for _ in 0..32 {
        network
            .inbound(Family::V4)
            .carry(b"one of many flows")
            .unwrap();
    }
    for tap in taps {
        let frames = tap.drain().unwrap();
        assert!(frames.iter().any(|it| it.ends_with(b"one of many flows")));
    }
}

/// Without link monitoring the member stays active, but Linux sends nothing to it.
#[test]
fn a_bond_member_without_carrier_gets_no_flows() {
    let bond = Bond(
        Nic::Veth(Veth::WIRE),
        "balance-xor xmit_hash_policy layer3+4 miimon 0",
    );
    let network = Setup::FAST.network_over(&bond, &Nic::USUAL);
    let gateway = start_fast(&network);
    ip(&network.near.host, &format!("link set {} down", MEMBERS[0]));
    wait_until("every flow to arrive", || {
        let arrives = |_| {
            let pipe = network.inbound(Family::V4);
            pipe.send(b"one of many flows").unwrap();
            pipe.receive(Duration::from_millis(500)).unwrap().is_some()
        };
        (0..32).all(arrives)
    });
    assert_recovers(&network, &gateway);
}

/// The host's cable is in VLAN 10 of a VLAN-aware bridge, as on Proxmox or OpenWrt. The VLAN
/// follows the PVID, which hides it from Linux's usual dump.
struct BridgeVlan<C>(C);

impl<C: Cabling> Cabling for BridgeVlan<C> {
    fn connect(
        &self,
        [(far, far_name), (gateway, name)]: [(&Namespace, &str); 2],
    ) -> Result<[Link; 2]> {
        self.0.connect([(far, TRUNK), (gateway, TRUNK)])?;
        let script = format!(
            "ip link add br0 up type bridge vlan_filtering 1; ip link set {TRUNK} master br0
             bridge vlan add vid 9 dev {TRUNK} pvid; bridge vlan add vid 10-11 dev {TRUNK}
             bridge vlan add vid 10 dev br0 self
             ip link add {name} link br0 up type vlan id 10"
        );
        shell(gateway, &script);
        ip(
            far,
            &format!("link add {far_name} link {TRUNK} up type vlan id 10"),
        );
        let links = [far.link(far_name)?, gateway.link(name)?];
        links.iter().try_for_each(Link::wait_until_usable)?;
        Ok(links)
    }
}

/// igb strips tags by default. The gateway turns that off, and an earlier test may have left it so.
fn strip_tags_if_able(network: &Network) -> bool {
    let namespace = &network.near.gateway;
    let features = [("rx-vlan-hw-parse", true)];
    let trunk = namespace.link(TRUNK).unwrap();
    trunk.set_features(&features).unwrap();
    run(namespace, &format!("ethtool -k {TRUNK}")).contains("rx-vlan-offload: on")
}

#[test]
fn tag_stripping_does_not_slow_a_bridge() {
    let network = Setup::FAST.network_over(&BridgeVlan(Nic::USUAL), &Nic::USUAL);
    strip_tags_if_able(&network);
    start_fast(&network);
}

#[test]
fn tag_stripping_that_is_turned_on_again_lets_no_second_tag_pass_for_the_first() {
    let trunk = Trunk::new(Nic::USUAL);
    let network = trunk.network(&[TRUNK]);
    let (namespace, other_host) = (&network.near.gateway, Namespace::new().unwrap());
    (trunk.add_vlan(30, [(&other_host, "outer"), (namespace, "other")])).unwrap();
    let gateway = start_fast(&network);
    let strips = strip_tags_if_able(&network);
    wait_for_port(&gateway, TRUNK, |port| {
        port.reason().contains("rxvlan off") == strips
    });

    // The host in VLAN 30 puts the LAN's tag behind its own, and takes an address of the LAN.
    let address = network.near.lan_address(Family::V4, 27);
    let router = network.near.lan_address(Family::V4, 1).addr();
    let mac = mac_text(&namespace.link(TRUNK).unwrap());
    let script = format!(
        "ip link add inner link outer up type vlan id 10; ip address add {address} dev inner
         ip neighbour add {router} lladdr {mac} dev inner; ip route add default via {router}"
    );
    shell(&other_host, &script);
    let sender = Host {
        namespace: other_host,
        address: address.addr(),
    };
    let pipe = Pipe::open(&sender, &network.far.host(Family::V4)).unwrap();
    pipe.send(b"with two tags").unwrap();
    network.outbound(Family::V4).carry(b"with one").unwrap();
    assert_eq!(pipe.receive(Duration::from_millis(500)).unwrap(), None);
}

#[test]
fn a_vlan_aware_bridge_on_a_bond_follows_its_vlans_and_their_states() {
    let bond = Bond(Nic::Veth(Veth::WIRE), "active-backup miimon 100");
    let network = Setup::FAST.network_over(&BridgeVlan(bond), &Nic::USUAL);
    let gateway = start_fast(&network);
    let (namespace, mac) = (&network.near.gateway, mac_text(&network.near.host_link));
    // A dynamic entry would go with its VLAN, and so hide whether the gateway follows the VLAN.
    run(
        namespace,
        &format!("bridge fdb replace {mac} dev {TRUNK} master static vlan 10"),
    );
    for (close, open) in [
        (
            "set vid 10 dev trunk state blocking",
            "set vid 10 dev trunk state forwarding",
        ),
        (
            "set vid 10 dev br0 state blocking",
            "set vid 10 dev br0 state forwarding",
        ),
        ("delete vid 10 dev trunk", "add vid 10 dev trunk"),
    ] {
        run(namespace, &format!("bridge vlan {close}"));
        for pipe in [Network::outbound, Network::inbound] {
            wait_until_stopped(&gateway, close, &pipe(&network, Family::V4));
        }
        run(namespace, &format!("bridge vlan {open}"));
        get_through(&network.outbound(Family::V4));
        network.warm_up(&gateway);
    }
    ip(&network.near.host, &format!("link set {} down", MEMBERS[0]));
    assert_recovers(&network, &gateway);
}

#[test]
fn a_round_robin_bond_takes_the_kernel_path_and_says_why() {
    let network = Setup::FAST.network_over(&Nic::USUAL, &Bond(Nic::Veth(Veth::WIRE), "balance-rr"));
    let gateway = network.start();
    wait_for_port(&gateway, WAN, |port| {
        port.path == "kernel" && port.reason().contains("bond mode")
    });
    network.establish();
    assert_eq!(gateway.status().unwrap().packets.fast.total(), 0);
}

#[test]
fn a_lan_and_tunnel_in_a_vrf_take_the_kernel_path_and_say_why() {
    let (network, gateway) = Setup::FAST.connect();
    let (namespace, name) = (&network.near.gateway, network.ours.name.as_str());
    ip(namespace, "link add red up type vrf table 10");
    for device in [LAN, name] {
        let keep_addresses = format!("ipv6/conf/{device}/keep_addr_on_down");
        namespace.sysctl(&keep_addresses, "1").unwrap();
        ip(namespace, &format!("link set {device} master red"));
    }
    for family in Family::BOTH {
        let prefix = network.far.lan_address(family, 0);
        ip(namespace, &format!("route add {prefix} dev {name} vrf red"));
    }
    wait_for_port(&gateway, LAN, |port| {
        port.path == "kernel" && port.reason().contains("VRF")
    });
    assert_kernel_streams(&network, &gateway);
}

#[test]
fn pppoe_takes_the_kernel_path_and_says_why() {
    let mut setup = Setup::FAST.with_options(&["mtu = 1420"]);
    setup.dataplane.ports = &[LAN, WAN, Pppoe::NIC];
    let pppoe = Pppoe::default();
    let network = setup.network_over(&Nic::USUAL, &pppoe);
    let gateway = network.start();
    wait_for_port(&gateway, WAN, |port| {
        port.path == "kernel" && port.reason().contains("PPPoE")
    });
    assert_kernel_streams(&network, &gateway);
}

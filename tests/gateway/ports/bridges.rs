//! A LAN on a Linux bridge. VLAN-aware bridges and bonds are tested in the guest.
//!
//! ```text
//!              .--- member0 ---.
//! host's eth0 <                 > lan0, the gateway's bridge
//!              '--- member1 ---'
//! ```
//!
//! The host has a bridge too, and moves by enabling one of its two ports.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::net::sockopt::socket_cookie;
use tightwire_tests::checks::{assert_kernel_streams, assert_streams_on_path, during};
use tightwire_tests::firewall::{
    chain, load, moved_by, run, wait_for_no_reason, wait_for_reason, wait_until_stopped,
};
use tightwire_tests::iperf::assert_iperf_is_fast_between_hosts;
use tightwire_tests::network::{Cabling, Family, LAN, Link, Namespace, ROUTER, Veth, WAN};
use tightwire_tests::offload::Protocol::Udp;
use tightwire_tests::offload::{wait_for_offload, wait_for_only_fast};
use tightwire_tests::rig::{Network, Setup, ip, mac_text, shell, wait_for_port};
use tightwire_tests::traffic::{Pipe, Tap};
use tightwire_tests::{Gateway, wait_until};

const MEMBERS: [&str; 2] = ["member0", "member1"];

/// The ports are isolated, so that the two cables make no loop.
struct TwoCables;

impl Cabling for TwoCables {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        for member in MEMBERS {
            Veth::WIRE.connect(ends.map(|(namespace, _)| (namespace, member)))?;
        }
        // The far end floods, so that its frames take whichever cable is enabled. A bridge without
        // its own MAC would borrow a member's, and seem to send whatever that member sends.
        let settings = [("off", "2:0:0:0:0:a"), ("on", "2:0:0:0:0:1")];
        for ((namespace, name), (learning, mac)) in ends.into_iter().zip(settings) {
            let mut script =
                format!("ip link add {name} address {mac} type bridge mcast_snooping 0\n");
            for member in MEMBERS {
                script += &format!(
                    "ip link set {member} master {name}
                     bridge link set dev {member} isolated on learning {learning}\n"
                );
            }
            shell(namespace, &format!("{script}ip link set {name} up"));
        }
        let [far, near] = ends.map(|(namespace, name)| namespace.link(name));
        let links = [far?, near?];
        links.iter().try_for_each(Link::wait_until_usable)?;
        plug_into(ends[0].0, 0);
        Ok(links)
    }
}

fn plug_into(host: &Namespace, cable: usize) {
    let (on, off) = (MEMBERS[cable], MEMBERS[1 - cable]);
    let script = format!("bridge link set dev {on} state 3; bridge link set dev {off} state 0");
    shell(host, &script);
}

fn bridged_lan() -> Network {
    Setup::ON_VETH.network_over(&TwoCables, &Veth::WIRE)
}

fn connect(network: Network) -> (Network, Gateway) {
    let gateway = network.start();
    network.warm_up(&gateway);
    (network, gateway)
}

/// With fixed neighbours and no router solicitations, the bridge can learn only from routed frames.
fn quiet_lan() -> Network {
    let network = bridged_lan();
    let (near, bridge) = (&network.near, network.near.gateway.link(LAN).unwrap());
    let setting = "ipv6/conf/eth0/router_solicitations";
    near.host.sysctl(setting, "0").unwrap();
    for family in Family::BOTH {
        let router = near.lan_address(family, ROUTER).addr();
        for (own, other, address) in [
            (&near.host_link, &bridge, router),
            (&bridge, &near.host_link, near.host(family).address),
        ] {
            let (mac, device) = (mac_text(other), own.name());
            let line = format!("neighbour replace {address} lladdr {mac} dev {device}");
            ip(own.namespace(), &line);
        }
    }
    network
}

fn start_on_automatic_ports(network: &Network) -> Gateway {
    let mut words = network.write_conf("");
    words.splice(3.., ["--ports".into(), "auto".into()]);
    let gateway = network.launch(words);
    let ports = gateway.status().unwrap().ports;
    let names = Vec::from_iter(ports.iter().map(|it| &*it.name));
    assert_eq!(names, [MEMBERS[0], MEMBERS[1], WAN]);
    network.establish();
    gateway
}

fn arrives(pipe: &Pipe) -> bool {
    (0..5).for_each(|_| pipe.send(b"probe").unwrap());
    pipe.receive(Duration::from_millis(200)).unwrap().is_some()
}

fn move_to_second_port(network: &Network) {
    plug_into(&network.near.host, 1);
    wait_until("the move", || {
        arrives(&network.outbound(Family::V4)) && arrives(&network.inbound(Family::V4))
    });
}

/// The last line of `explain`, from the near host and to it.
fn explained(network: &Network) -> [String; 2] {
    let (near, far) = network.hosts(Family::V4);
    [(&near, &far), (&far, &near)].map(|(from, to)| {
        let told = network.command("explain", &format!("{} {}", from.address, to.address));
        told.success().unwrap().lines().last().unwrap().into()
    })
}

fn doctor(network: &Network, gateway: &Gateway) -> String {
    let text = network.ours.to_toml() + &network.setup.dataplane.to_toml();
    let file = network.ours.name.write_config(&text).unwrap();
    let report = gateway.command(&["doctor", file.to_str().unwrap()]);
    report.unwrap().stdout
}

#[test]
fn iperf_is_fast_on_a_bridged_lan() {
    let network = bridged_lan();
    let gateway = start_on_automatic_ports(&network);
    assert_iperf_is_fast_between_hosts(&network, &gateway);
}

#[test]
fn iperf_is_fast_from_a_bridge_into_a_full_tunnel_behind_masquerade_and_br_netfilter() {
    let mut network = bridged_lan();
    network.allow_everything();
    let rules = format!("oifname {} masquerade", network.ours.name);
    load(
        &network,
        &chain("inet", "hide", "nat hook postrouting", &rules),
    );
    let line = format!("link set {LAN} type bridge nf_call_iptables 1 nf_call_ip6tables 1");
    ip(&network.near.gateway, &line);
    let gateway = start_on_automatic_ports(&network);
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        let connection = Udp.connect(&near, &far);
        let mask = network.near.inside(family).address;
        assert_eq!(connection.translated_source.ip(), mask);
    }
    assert_iperf_is_fast_between_hosts(&network, &gateway);
}

#[test]
fn a_bridged_wan_is_fast_also_after_a_restart() {
    let (network, gateway) = connect(Setup::ON_VETH.network_over(&Veth::WIRE, &TwoCables));
    assert_streams_on_path(&network, &gateway, Family::V4);
    network.command("restart", "").success().unwrap();
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V6);
}

/// The gateway learns of the move only from frames that it would otherwise take itself.
#[test]
fn a_host_that_moves_to_another_port_is_followed_within_a_second() {
    let (network, gateway) = connect(quiet_lan());
    let time_to_follow = |cable: usize| {
        let (there, back) = (network.outbound(Family::V4), network.inbound(Family::V4));
        plug_into(&network.near.host, cable);
        let start = Instant::now();
        wait_until("a reply to reach the new port", || {
            there.send(b"there").unwrap();
            back.send(b"back").unwrap();
            back.receive(Duration::from_millis(10)).unwrap().is_some()
        });
        let delay = start.elapsed();
        network.warm_up(&gateway);
        delay
    };
    // This judges the median, since a busy machine may deschedule the gateway in any one trial.
    let mut delays = [1, 0, 1, 0, 1].map(time_to_follow);
    delays.sort();
    println!("{delays:?}");
    assert!(delays[2] < Duration::from_secs(1), "{delays:?}");
    let before = wait_for_port(&gateway, LAN, |_| true).rx_packets[1];
    assert_streams_on_path(&network, &gateway, Family::V6);
    wait_for_port(&gateway, LAN, |port| port.rx_packets[1] >= before + 3000);
}

#[test]
fn a_busy_host_stays_in_the_forwarding_database_and_a_silent_one_is_left_to_linux() {
    const AGEING_TIME: Duration = Duration::from_secs(2);
    let (network, gateway) = connect(quiet_lan());
    let (mac, centiseconds) = (
        mac_text(&network.near.host_link),
        AGEING_TIME.as_millis() / 10,
    );
    let entry = || run(&network, &format!("bridge fdb get {mac} br {LAN} || true"));
    run(
        &network,
        &format!("ip link set {LAN} type bridge ageing_time {centiseconds}"),
    );
    let there = network.outbound(Family::V4);
    // An entry that has aged out and been learnt again has lost the flag.
    let is_kept = |_| {
        let moved = moved_by(&gateway, 0, || {
            let age = || {
                let member = MEMBERS[0];
                let flag = format!("bridge fdb replace {mac} dev {member} master dynamic sticky");
                run(&network, &flag);
                std::thread::sleep(AGEING_TIME * 3 / 2);
            };
            during(|| there.carry(b"busy").unwrap(), age);
        });
        entry().contains("sticky") && moved.fast.encrypted > 19 * moved.kernel.encrypted
    };
    assert!((0..3).any(is_kept), "{}", entry());

    let back = network.inbound(Family::V4);
    wait_until("Linux to flood", || {
        let moved = moved_by(&gateway, 0, || back.carry(b"flooded").unwrap());
        moved.kernel.decrypted > 0
    });
    assert!(explained(&network)[1].contains("has yet to learn"));
    network.warm_up(&gateway);
}

#[test]
fn nothing_passes_a_port_that_does_not_forward_or_a_locked_one() {
    let (network, gateway) = connect(quiet_lan());
    let (mac, member) = (mac_text(&network.near.host_link), MEMBERS[0]);
    let set = |words: &str| run(&network, &format!("bridge link set dev {member} {words}"));
    // With a static entry, only the port's state can stop the frames.
    let entry = |verb| {
        run(
            &network,
            &format!("bridge fdb {verb} {mac} dev {member} master static"),
        )
    };
    entry("replace");
    set("state 0");
    wait_for_reason(&gateway, "STP state");
    for pipe in [Network::outbound, Network::inbound] {
        wait_until_stopped(
            &gateway,
            "the port to be closed",
            &pipe(&network, Family::V4),
        );
    }
    set("state 3");
    set("locked on learning off");
    network.warm_up(&gateway);
    entry("delete");
    wait_until_stopped(
        &gateway,
        "the host to be locked out",
        &network.outbound(Family::V6),
    );
    entry("replace");
    network.warm_up(&gateway);
}

#[test]
fn a_frame_for_another_station_is_switched_although_its_route_leads_into_the_tunnel() {
    let (network, gateway) = connect(quiet_lan());
    let (near, other) = (&network.near, MEMBERS[1]);
    run(
        &network,
        &format!("bridge link set dev {other} isolated off"),
    );
    let (tap, pipe) = (
        Tap::open(&near.host.link(other).unwrap()),
        network.outbound(Family::V4),
    );
    let router = near.lan_address(Family::V4, ROUTER).addr();
    ip(
        &near.host,
        &format!("neighbour replace {router} lladdr 2:0:0:0:0:77 dev eth0"),
    );
    let before = gateway.status().unwrap().packets;
    pipe.send(b"for another router").unwrap();
    (tap.unwrap().find(|it| it.payload == b"for another router")).unwrap();
    assert_eq!(gateway.status().unwrap().packets, before);
}

#[test]
fn the_bridge_familys_rules_see_every_routed_frame_and_its_forward_chain_slows_none() {
    let (network, gateway) = connect(quiet_lan());
    let nft = |hook| {
        format!(
            "nft '{}'",
            chain("bridge", "test", &format!("filter hook {hook}"), "drop")
        )
    };
    for (script, is_inward) in [
        (nft("prerouting"), true),
        (nft("input"), true),
        (nft("output"), false),
        (nft("postrouting"), false),
        ("ebtables-nft -A INPUT -j DROP".into(), true),
    ] {
        run(&network, &script);
        wait_for_reason(&gateway, "chain `bridge");
        let mut pipes = [network.inbound(Family::V6), network.outbound(Family::V6)];
        pipes.rotate_left(is_inward.into());
        wait_until_stopped(&gateway, &script, &pipes[0]);
        pipes[1].carry(b"the other direction").unwrap();
        let told = &explained(&network)[usize::from(!is_inward)];
        assert!(told.contains("firewall"), "{script}: {told}");
        load(&network, "");
        wait_for_no_reason(&gateway, "chain `bridge");
    }
    run(&network, &nft("forward"));
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
}

#[test]
fn a_rule_for_one_bridge_port_keeps_a_flow_from_offload() {
    let (network, gateway) = connect(quiet_lan());
    let (near, far) = network.hosts(Family::V4);
    let rule = format!(
        "iptables-nft -A FORWARD -m physdev --physdev-in {}",
        MEMBERS[1]
    );
    // A routed packet is never `--physdev-is-bridged`, so this rule treats all ports alike.
    run(&network, &format!("{rule} --physdev-is-bridged -j DROP"));
    wait_for_offload(&gateway, &Udp.connect(&near, &far));

    run(&network, &format!("{rule} -j DROP"));
    let pipe = network.outbound(Family::V4);
    let moved = moved_by(&gateway, 0, || {
        (0..300).for_each(|_| pipe.carry(b"on").unwrap())
    });
    assert_eq!(moved.fast.encrypted, 0);
    plug_into(&near.namespace, 1);
    assert!(!arrives(&pipe));
    load(&network, "");
    wait_until("the new port to work without the rule", || arrives(&pipe));
}

#[test]
fn a_shaper_on_one_member_slows_only_the_hosts_behind_it() {
    let (network, gateway) = connect(quiet_lan());
    // Offloaded flows must meet the shaper too.
    load(
        &network,
        &chain(
            "inet",
            "test",
            "filter hook forward",
            "ct state invalid drop",
        ),
    );
    let shaper = "root tbf rate 1gbit burst 1mb latency 50ms";
    run(
        &network,
        &format!("tc qdisc add dev {} {shaper}", MEMBERS[1]),
    );
    wait_for_reason(&gateway, "tbf qdisc on member1");
    let (there, back) = (network.outbound(Family::V4), network.inbound(Family::V4));
    wait_for_only_fast(&gateway, "the flow", 1, || back.carry(b"probe").unwrap());
    move_to_second_port(&network);
    // The offloaded flow goes to the old port until the gateway has followed the move.
    wait_until("the flow to reach the new port", || arrives(&back));
    let send = || (0..300).for_each(|_| back.carry(b"probe").unwrap());
    let moved = moved_by(&gateway, 0, send);
    assert!(
        moved.fast.decrypted == 0 && moved.kernel.decrypted > 0,
        "{moved:?}"
    );
    wait_for_only_fast(&gateway, "the other direction", 1, || {
        there.carry(b"probe").unwrap()
    });
}

#[test]
fn members_that_are_left_out_are_named_and_their_hosts_take_the_kernel_path() {
    let mut network = quiet_lan();
    network.setup.dataplane.ports = &[MEMBERS[1], WAN];
    let guest = format!("ip tuntap add guest0 mode tap; ip link set guest0 master {LAN}");
    run(&network, &guest);
    let gateway = network.start();
    let report = doctor(&network, &gateway);
    for words in [
        "member0: members of the bridge that are not among",
        "guest0: taps",
    ] {
        wait_for_reason(&gateway, words);
        assert!(report.contains(words), "{report}");
    }
    assert_kernel_streams(&network, &gateway);
    for told in explained(&network) {
        assert!(
            told.contains("behind the bridge's member member0"),
            "{told}"
        );
    }

    move_to_second_port(&network);
    network.warm_up(&gateway);
    assert!(explained(&network).iter().all(|it| it.ends_with(" fast")));
    network.setup.dataplane.ports = &[WAN];
    let report = doctor(&network, &gateway);
    assert!(
        report.contains("no port covers the bridge lan0"),
        "{report}"
    );
}

#[test]
fn containers_come_and_go_without_disturbing_the_other_members() {
    let (network, gateway) = connect(bridged_lan());
    let sockets = || {
        let cookies = gateway
            .xdp_sockets()
            .unwrap()
            .into_iter()
            .map(socket_cookie);
        Vec::from_iter(cookies.map(Result::unwrap))
    };
    let (before, container) = (sockets(), Namespace::new().unwrap());
    let ends = [(&container, "eth0"), (&network.near.gateway, "veth1234")];
    Veth::DEFAULT.connect(ends).unwrap();
    run(&network, &format!("ip link set veth1234 master {LAN}"));
    wait_for_reason(
        &gateway,
        "veth1234: veth has no zero-copy; the NIC's offloads",
    );
    run(&network, "ip link delete veth1234");
    wait_for_no_reason(&gateway, "veth1234");
    assert_eq!(sockets(), before);

    // Some of these veths are gone by the time the gateway asks for their drivers.
    let script = format!(
        "for i in $(seq 40); do
             ip link add brief$i up master {LAN} type veth peer name peer$i; ip link delete brief$i
         done; ip link add last up master {LAN} type veth peer name peer"
    );
    shell(&network.near.gateway, &script);
    wait_for_reason(&gateway, "last: veth has no zero-copy");
    assert_eq!(sockets(), before);
}

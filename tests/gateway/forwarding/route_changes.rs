//! Decrypted packets follow routes and rules as these change.
//!
//! The near host has two cables to the gateway, and an address that is reachable over both.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tightwire_tests::checks::STREAM;
use tightwire_tests::network::{Cabling, Family, Host, LAN, Link, Veth, WAN};
use tightwire_tests::overload::while_stopped;
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, ip, set_link};
use tightwire_tests::traffic::{Tally, Tap, UdpFrame};
use tightwire_tests::{Dataplane, Gateway, slowdown, wait_for, wait_up_to};

const SECOND_LAN: &str = "lan1";
const FLOWS: usize = 48;

/// The cable that each flow took, by its source port.
type Cables = BTreeMap<u16, usize>;

struct TwoCables {
    gateway: Gateway,
    /// The near host's end of each cable.
    cables: [Link; 2],
    family: Family,
    sources: Vec<UdpSocket>,
    sink: UdpSocket,
    network: Network,
}

impl TwoCables {
    fn new(family: Family) -> Self {
        let network = Setup::ON_VETH.network();
        let near = &network.near;
        let ends = [(&near.host, "eth1"), (&near.gateway, SECOND_LAN)];
        let [second, port] = Veth::WIRE.connect(ends).unwrap();
        let net = |host| {
            family.pick(
                format!("198.18.0.{host}/24"),
                format!("2001:db8:2::{host}/64"),
            )
        };
        port.add_address(net(1).parse().unwrap()).unwrap();
        second.add_address(net(10).parse().unwrap()).unwrap();
        let behind = Host {
            namespace: near.host.clone(),
            address: near.lan_address(family, 20).addr(),
        };
        let loopback = near.host.link("lo").unwrap();
        loopback.add_address(behind.address.into()).unwrap();
        for policy in ["ipv4", "ipv6"].map(|it| format!("{it}/fib_multipath_hash_policy")) {
            near.gateway.sysctl(&policy, "1").unwrap();
        }

        let mut network = network;
        network.setup.dataplane = Dataplane {
            ports: &[LAN, SECOND_LAN, WAN],
            ..Dataplane::AUTO
        };
        let gateway = network.start();
        network.warm_up(&gateway);
        let source = |_| network.far.host(family).udp_socket().unwrap();
        Self {
            gateway,
            cables: [network.near.host_link.clone(), second],
            family,
            sources: (0..FLOWS).map(source).collect(),
            sink: behind.udp_socket().unwrap(),
            network,
        }
    }

    /// Runs `ip`. In `line`, HOST is the address behind the cables, FAR is the far host, and FIRST
    /// and SECOND are the next hops on the two cables.
    fn ip(&self, line: &str) {
        let Network { near, far, .. } = &self.network;
        let second = self.family.pick("198.18.0.10", "2001:db8:2::10");
        let line = line
            .replace("HOST", &self.sink.local_addr().unwrap().ip().to_string())
            .replace("FAR", &far.host(self.family).address.to_string())
            .replace(
                "FIRST",
                &format!("via {} dev {LAN}", near.host(self.family).address),
            )
            .replace("SECOND", &format!("via {second} dev {SECOND_LAN}"));
        ip(
            &near.gateway,
            &format!("{}{line}", self.family.pick("", "-6 ")),
        );
    }

    /// Sends a packet of each flow. Returns `None` unless all arrive on the path that `is_fast`
    /// names.
    fn cables(&self, is_fast: bool) -> Option<Cables> {
        let taps = self.cables.each_ref().map(|end| Tap::open(end).unwrap());
        let (before, to) = (
            self.gateway.status().unwrap().packets,
            self.sink.local_addr().unwrap(),
        );
        self.sink
            .set_read_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        for source in &self.sources {
            source.send_to(b"which way?", to).unwrap();
            self.sink.recv(&mut [0; 16]).ok()?;
        }
        let moved = self.gateway.status().unwrap().packets.since(before);
        let other = if is_fast { moved.kernel } else { moved.fast };
        let seen = taps.iter().enumerate().flat_map(|(cable, tap)| {
            // A capture on a link that is down returns an error.
            let frames = tap.drain().unwrap_or_default().into_iter();
            let ours = frames
                .filter_map(|it| UdpFrame::parse(&it))
                .filter(|it| it.destination == to);
            ours.map(move |frame| (frame.source.port(), cable))
        });
        Some(seen.collect()).filter(|all: &Cables| other.decrypted == 0 && all.len() == FLOWS)
    }

    /// Waits until the flows take just these cables.
    #[track_caller]
    fn settle(&self, is_fast: bool, wanted: &[usize]) -> Cables {
        let is_wanted = |all: &Cables| BTreeSet::from_iter(all.values()).into_iter().eq(wanted);
        let what = format!("the flows to take the cables {wanted:?}; fast: {is_fast}");
        let (timeout, start) = (Duration::from_secs(60), Instant::now());
        let cables = wait_up_to(timeout, &what, || {
            Ok(self.cables(is_fast).filter(is_wanted))
        });
        println!("waited {:.1?} for {what}", start.elapsed());
        cables.unwrap()
    }

    fn set_second_cable(&self, state: &str) {
        set_link(&self.network.near.host, "eth1", state);
    }
}

#[test]
fn decrypted_packets_follow_routes_and_rules_as_they_change() {
    const FAST: bool = true;
    let steps = [
        ("route add HOST FIRST metric 20", FAST, 0),
        ("route add HOST SECOND metric 10", FAST, 1),
        ("route add default FIRST table 7", FAST, 1),
        ("rule add priority 9 to HOST lookup 7", FAST, 0),
        ("rule delete priority 9", FAST, 1),
        ("rule add priority 9 from FAR lookup 7", !FAST, 0),
        ("rule delete priority 9", FAST, 1),
        ("rule add priority 9 iif lan0 lookup 7", FAST, 1),
        ("rule add priority 8 ipproto 17 to HOST lookup 7", !FAST, 0),
        ("rule delete priority 8", FAST, 1),
        ("route replace HOST FIRST metric 10", FAST, 0),
        ("route replace HOST SECOND metric 10", FAST, 1),
        // For IPv4, Linux deletes the route without an event.
        ("address flush dev lan1", FAST, 0),
    ];
    for family in Family::BOTH {
        let net = TwoCables::new(family);
        for (change, is_fast, cable) in &steps[..steps.len() - family.pick(0, 1)] {
            println!("{change}");
            net.ip(change);
            net.settle(*is_fast, &[*cable]);
        }
        net.ip("route replace HOST SECOND metric 10 onlink");
        net.ip("link set lan1 down");
        net.settle(FAST, &[0]);
    }
}

#[test]
fn an_ipv6_route_is_used_only_until_it_expires() {
    let net = TwoCables::new(Family::V6);
    // Linux then keeps the expired route, and so sends no event.
    (net.network
        .near
        .gateway
        .sysctl("ipv6/route/gc_interval", "3600"))
    .unwrap();
    net.ip("route add HOST FIRST metric 20");
    net.ip("route add HOST SECOND metric 10 expires 3600");
    net.settle(true, &[1]);
    // The lifetime changes without an event, as it does after a router advertisement.
    let host = net.sink.local_addr().unwrap().ip();
    let line = format!("-6 route append {host} via 2001:db8:2::10 metric 10 expires 2");
    net.network.near.gateway.ip(&line).unwrap_err();
    net.settle(false, &[0]);
}

#[test]
fn on_a_multipath_route_each_flow_keeps_one_live_member() {
    let plain = ["route add HOST nexthop FIRST nexthop SECOND"];
    let by_objects = [
        "nexthop add id 1 FIRST",
        "nexthop add id 2 SECOND",
        "nexthop add id 3 group 1/2",
        "route add HOST nhid 3",
    ];
    for (family, lines) in [
        (Family::V4, &plain[..]),
        (Family::V6, &plain),
        (Family::V4, &by_objects),
    ] {
        let net = TwoCables::new(family);
        lines.iter().for_each(|line| net.ip(line));
        let spread = net.settle(true, &[0, 1]);
        // Unrelated changes make the gateway build its tables anew.
        net.ip("route add unreachable default table 7");
        net.ip("rule add to FAR lookup main");
        assert_eq!(net.settle(true, &[0, 1]), spread);

        net.set_second_cable("down");
        net.settle(true, &[0]);
        // Linux deletes a nexthop object permanently when its device loses the carrier.
        if lines == plain {
            net.set_second_cable("up");
            let is_as_before = || Ok(net.cables(true).filter(|now| *now == spread));
            wait_for("each flow to return to its member", is_as_before).unwrap();
        }
    }
}

#[test]
fn a_million_routes_stall_nothing_and_lost_events_lead_to_a_fresh_dump() {
    let _exclusive = exclusive_cpus();
    // The guest's smaller number still overflows the event socket.
    let count = 1_000_000 / slowdown();
    let mut net = TwoCables::new(Family::V4);
    net.ip("route add HOST FIRST");
    net.settle(true, &[0]);

    let (namespace, gateway) = (
        net.network.near.gateway.clone(),
        net.network.near.host(Family::V4),
    );
    let batch = tempfile::NamedTempFile::new().unwrap();
    let host = net.sink.local_addr().unwrap().ip();
    while_stopped(&mut net.gateway, |_| {
        for first in (0..count).step_by(20_000) {
            let mut lines = String::new();
            for number in first..first + 20_000 {
                let prefix = Ipv4Addr::from_bits(0x1000_0000 + (number << 8));
                writeln!(lines, "route add {prefix}/24 via {}", gateway.address).unwrap();
            }
            fs::write(&batch, lines).unwrap();
            ip(&namespace, &format!("-batch {}", batch.path().display()));
        }
        ip(&namespace, &format!("route replace {host} via 198.18.0.10"));
        let sockets = namespace.enter(|| Ok(fs::read_to_string("/proc/thread-self/net/netlink")?));
        let sockets = sockets.unwrap();
        let mut drops = sockets
            .lines()
            .skip(1)
            .map(|it| it.split_whitespace().nth(8));
        assert!(drops.any(|count| count != Some("0")), "{sockets}");
    });
    net.settle(true, &[1]);

    net.gateway.kill().unwrap();
    let start = Instant::now();
    net.gateway.restart().unwrap();
    println!("started in {:.1?}", start.elapsed());
    net.network.establish();
    net.settle(true, &[1]);

    for (next_hop, cable) in [("FIRST", 0), ("SECOND", 1)] {
        net.ip(&format!("route replace HOST {next_hop}"));
        net.settle(true, &[cable]);
    }

    // The second change makes the gateway dump all routes again.
    let (near, far) = net.network.hosts(Family::V4);
    let tally = thread::scope(|scope| {
        let changes = scope.spawn(|| {
            net.ip("route replace HOST FIRST");
            net.ip("link set lan1 down");
            wait_for("the kernel path to stand in", || Ok(net.cables(false))).unwrap();
            let is_fast = || Ok(net.cables(true));
            wait_up_to(Duration::from_secs(60), "the fast path", is_fast).unwrap()
        });
        STREAM.run(&near, &far, |_| !changes.is_finished()).unwrap()
    });
    let Tally {
        lost, delivered, ..
    } = tally;
    assert!(lost == 0 && delivered > 0, "{tally:?}");
}

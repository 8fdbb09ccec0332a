//! Sets rules on the near gateway, and observes their effect on traffic.

pub mod bpf;
pub mod survey;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use serde_json::Value;

use crate::network::Host;
use crate::rig::{Network, shell, wait_for_status};
use crate::traffic::Pipe;
use crate::{Gateway, Packets, Status, wait_until};

/// The tests' firewalls forward UDP from this source port, and nothing else.
pub const ADMITTED_PORT: u16 = 4000;
/// The LANs of the near and the far site.
pub const BYPASS_BOTH_LANS: &str = r#"bypass_prefixes = ["198.51.100.0/26", "2001:db8:a::/63"]"#;

/// Runs a shell script on the near gateway.
pub fn run(network: &Network, script: &str) -> String {
    shell(&network.near.gateway, script)
}

/// Replaces the whole rule set in one step.
pub fn load(network: &Network, rules: &str) {
    run(
        network,
        &format!("nft -f - <<'END'\nflush ruleset\n{rules}\nEND"),
    );
}

/// A table `test` with one base chain.
pub fn chain(family: &str, name: &str, hook: &str, rules: &str) -> String {
    format!("table {family} test {{\nchain {name} {{\ntype {hook} priority 0\n{rules}\n}}\n}}\n")
}

/// The packets that each rule with a counter has seen, in the order of the rules.
pub fn counters(network: &Network) -> Vec<u64> {
    let listing: Value = serde_json::from_str(&run(network, "nft -j list ruleset")).unwrap();
    let objects = listing["nftables"].as_array().unwrap().iter();
    objects
        .filter_map(|object| object["rule"]["expr"].as_array())
        .flatten()
        .filter_map(|expression| expression["counter"]["packets"].as_u64())
        .collect()
}

/// Waits until a port gives `what` as its reason. No reason may propose to skip the firewall.
pub fn wait_for_reason(gateway: &Gateway, what: &str) -> Status {
    let status = wait_for_status(gateway, &format!("a port to name {what}"), |status| {
        status.ports.iter().any(|port| port.reason().contains(what))
    });
    for port in &status.ports {
        let reason = port.reason().replace("outside `bypass_prefixes`", "");
        assert!(!reason.contains("bypass"), "{port:?}");
    }
    status
}

/// Waits until the gateway knows that the host has rules, or that it has none. With rules, only
/// offloaded flows are fast.
pub fn wait_for_rules(gateway: &Gateway, are_there: bool) -> Status {
    wait_for_status(gateway, "the gateway to notice the rules", |status| {
        status.offload.active == are_there
    })
}

pub fn wait_for_no_reason(gateway: &Gateway, what: &str) -> Status {
    wait_for_status(gateway, &format!("no port to name {what}"), |status| {
        !status.ports.iter().any(|port| port.reason().contains(what))
    })
}

pub fn assert_nothing_arrives(pipe: &Pipe) {
    for _ in 0..10 {
        pipe.send(b"this must not arrive").unwrap();
    }
    assert_eq!(pipe.receive(Duration::from_millis(300)).unwrap(), None);
}

/// Waits until the pipe's datagrams neither arrive nor take the fast path. Silence alone could also
/// mean that the gateway was descheduled.
#[track_caller]
pub fn wait_until_stopped(gateway: &Gateway, what: &str, pipe: &Pipe) {
    wait_until(what, || {
        let before = gateway.status().unwrap().packets;
        (0..5).for_each(|_| pipe.send(b"probe").unwrap());
        let mut arrived = 0;
        while pipe.receive(Duration::from_millis(200)).unwrap().is_some() {
            arrived += 1;
        }
        arrived == 0 && gateway.status().unwrap().packets.since(before).fast.total() == 0
    });
}

/// How the counters moved while `traffic` sent at least `each_way` packets in each direction.
pub fn moved_by(gateway: &Gateway, each_way: u64, traffic: impl FnOnce()) -> Packets {
    let before = gateway.status().unwrap().packets;
    traffic();
    let after = wait_for_status(gateway, "the counters to show the traffic", |status| {
        let Packets { fast, kernel } = status.packets.since(before);
        (fast.encrypted + kernel.encrypted).min(fast.decrypted + kernel.decrypted) >= each_way
    });
    after.packets.since(before)
}

/// Datagrams from [`ADMITTED_PORT`] arrive, and datagrams from another port do not.
pub fn assert_filtered(from: &Host, to: &Host) {
    let refused = Pipe::open(from, to).unwrap();
    let bind = || Ok(UdpSocket::bind((from.address, ADMITTED_PORT))?);
    let admitted = Pipe {
        source: from.namespace.enter(bind).unwrap(),
        sink: refused.sink.try_clone().unwrap(),
    };
    for _ in 0..10 {
        refused.send(b"this must not arrive").unwrap();
        admitted.carry(b"admitted").unwrap();
    }
}

/// Sends requests to `destination`, which must lead to the pipe's sink. The replies must come from
/// `destination`. Returns the source address that the sink saw.
pub fn ask(pipe: &Pipe, destination: SocketAddr) -> SocketAddr {
    let mut buffer = [0; 16];
    let mut ask_once = || {
        pipe.source.send_to(b"question", destination).unwrap();
        let (_, asker) = pipe.sink.recv_from(&mut buffer).expect("the question");
        pipe.sink.send_to(b"answer", asker).unwrap();
        let (_, answerer) = pipe.source.recv_from(&mut buffer).expect("the answer");
        assert_eq!(answerer, destination);
        asker
    };
    // A flow's first packets cross Linux in any case, while it resolves the neighbours.
    let asker = ask_once();
    for _ in 0..20 {
        assert_eq!(ask_once(), asker);
    }
    asker
}

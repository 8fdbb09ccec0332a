//! Measures the start, the memory and `peer add` of a gateway with many idle peers, each with ten
//! routed prefixes.

use std::net::Ipv6Addr;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tightwire_benches::{Progress, Quartiles};
use tightwire_protocol::PublicKey;
use tightwire_tests::network::Family;
use tightwire_tests::{Crowd, Peer, machine};

use super::super::idle::cpu_time;
use super::{TARGET_PEERS, Topology, rounds_for};
use crate::report::{Axis, Basis, Goal, Study};

const PREFIXES: usize = 10;
const START_SECONDS: f64 = 5.0;
const PEER_KIB: f64 = 4.0;
const ADD_SECONDS: f64 = 0.5;
/// `peer add` takes an address from this network, which no other peer's prefix overlaps.
const POOL: &str = "100.64.0.1/24";
/// A gateway has settled once it uses almost no CPU for this long.
const IDLE_TIME: Duration = Duration::from_millis(1200);

struct Measurement {
    family: Family,
    peers: usize,
    seconds: Quartiles,
    kib_each: Quartiles,
    add_seconds: Quartiles,
}

struct Round {
    /// The time until the gateway is ready.
    start: Duration,
    /// The gateway's memory once it has settled.
    kib: f64,
    add: Duration,
}

pub fn run(study: &mut Study, sizes: &[usize], rounds: usize) -> Result<()> {
    let steps = sizes.iter().map(|&peers| 2 * rounds_for(peers, rounds));
    let mut progress = Progress::new("Scale", steps.sum());
    let baseline = measure(0, Family::V4)?.kib;
    let mut measured = Vec::new();
    let cases = Family::BOTH.map(|family| sizes.iter().map(move |&it| (family, it)));
    for (family, peers) in cases.into_iter().flatten() {
        let round = |_| {
            progress.step(format_args!("{peers} peers, {}", name_of(family)));
            measure(peers, family)
        };
        let rounds = (0..rounds_for(peers, rounds)).map(round);
        let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
        measured.push(Measurement {
            family,
            peers,
            seconds: Quartiles::of(rounds.iter().map(|it| it.start.as_secs_f64())),
            kib_each: Quartiles::of(rounds.iter().map(|it| (it.kib - baseline) / peers as f64)),
            add_seconds: Quartiles::of(rounds.iter().map(|it| it.add.as_secs_f64())),
        });
    }
    drop(progress);

    let axis = Axis::Names("Peers");
    let mut starts = Basis::OnVeth.table("veth-scale-start", "Start, until ready", axis, "s");
    let mut memory =
        Basis::OnVeth.table("veth-scale-memory", "Memory of an idle peer", axis, "KiB");
    let mut additions = Basis::OnVeth.table("veth-scale-add", "Adding a peer", axis, "s");
    for case in &measured {
        let peers = case.peers.to_string();
        starts.add(name_of(case.family), &*peers, case.seconds);
        additions.add(name_of(case.family), &*peers, case.add_seconds);
        memory.add(name_of(case.family), peers, case.kib_each);
    }
    starts.note(format!(
        "Each peer has {PREFIXES} prefixes, and each prefix a route and a leak guard."
    ));
    memory.note(format!(
        "With its {PREFIXES} prefixes, and without a session: what the process has beyond the \
         {:.0} MiB of a gateway without peers. The routes in Linux are not counted.",
        baseline / 1024.0
    ));
    (measured.chunk_by(|a, b| a.family == b.family)).for_each(|it| add_targets(study, it));
    [starts, memory, additions]
        .iter()
        .try_for_each(|it| study.publish(it))
}

fn add_targets(study: &mut Study, sizes: &[Measurement]) {
    let Some(reference) = sizes.iter().find(|it| it.peers == TARGET_PEERS) else {
        return;
    };
    let mut at_most = |measure: String, ratio: Quartiles, limit: f64| {
        let measure = format!("{}: {measure}", name_of(reference.family));
        let ratio = ratio.times(limit.recip());
        study.add_target(Basis::OnVeth, measure, Goal::AtMost(1.0), ratio);
    };
    let measure = format!("start with {TARGET_PEERS} peers, over {START_SECONDS} s");
    at_most(measure, reference.seconds, START_SECONDS);
    let measure = format!("memory of an idle peer among {TARGET_PEERS}, over {PEER_KIB} KiB");
    at_most(measure, reference.kib_each, PEER_KIB);
    let measure = format!("adding a peer to {TARGET_PEERS}, over {ADD_SECONDS} s");
    at_most(measure, reference.add_seconds, ADD_SECONDS);
    for case in sizes.iter().filter(|it| it.peers > TARGET_PEERS) {
        let against = format!(
            "for each of {} peers, over each of {TARGET_PEERS}",
            case.peers
        );
        let in_proportion = reference.seconds.median * case.peers as f64 / TARGET_PEERS as f64;
        at_most(format!("start {against}"), case.seconds, in_proportion);
        at_most(
            format!("memory {against}"),
            case.kib_each,
            reference.kib_each.median,
        );
    }
}

fn name_of(family: Family) -> &'static str {
    family.pick("IPv4", "IPv6")
}

/// No two prefixes are adjacent, so each costs two ranges in a lookup table.
fn prefixes(peer: usize, family: Family) -> Vec<IpNet> {
    let as_ipv6 = |net| match net {
        IpNet::V4(net) if family == Family::V6 => {
            let bits = 0xfd << 120 | u128::from(net.addr().to_bits()) << 64;
            IpNet::new_assert(Ipv6Addr::from_bits(bits).into(), 64)
        }
        net => net,
    };
    Crowd::prefixes(peer).take(PREFIXES).map(as_ipv6).collect()
}

fn measure(peers: usize, family: Family) -> Result<Round> {
    let mut topology = Topology::new()?;
    topology.tunnel.addresses.push(POOL.parse()?);
    let peer = |number| Peer {
        public_key: PublicKey::from_bytes(rand::random()),
        preshared_key: None,
        endpoint: None,
        allowed_ips: prefixes(number, family),
    };
    topology.tunnel.peers = (0..peers).map(peer).collect();
    let (mut process, start) = topology.up(&topology.site.gateway, &topology.config(""))?;
    let mut used = Duration::ZERO;
    loop {
        thread::sleep(IDLE_TIME);
        process.ensure_running()?;
        let before = std::mem::replace(&mut used, cpu_time(process.id())?);
        if used.saturating_sub(before) < IDLE_TIME / 20 {
            break;
        }
    }
    let kib = machine::own_memory(process.id())? as f64 / 1024.0;
    let add = time_peer_add(&topology)?;
    drop((process, topology));
    // Linux frees the routes in the background, which would slow the next start.
    thread::sleep(start / 4);
    Ok(Round { start, kib, add })
}

/// `Namespace::run` polls for the end of a program, which would add up to 50 ms.
fn time_peer_add(topology: &Topology) -> Result<Duration> {
    let mut command = Command::new(crate::network::binary()?);
    command.args(["peer", "add", topology.tunnel.name.as_str(), "new"]);
    topology.site.gateway.enter(|| {
        let start = Instant::now();
        let output = command.output()?;
        let error = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`peer add` failed: {error}");
        Ok(start.elapsed())
    })
}

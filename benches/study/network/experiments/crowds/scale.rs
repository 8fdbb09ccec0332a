//! The start and the memory of a gateway with many idle peers, each with ten routed prefixes.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use tightwire_protocol::PublicKey;
use tightwire_tests::{Crowd, Peer, machine};

use super::super::idle::cpu_time;
use super::{Scene, USUAL_PEERS, rounds_for};
use crate::frame::{Axis, Basis, Goal, Progress, Quartiles, Study, Table, Target};

const PREFIXES: usize = 10;
const START_SECONDS: f64 = 5.0;
const PEER_KIB: f64 = 4.0;
/// A gateway has settled once it is all but idle for this long.
const CALM: Duration = Duration::from_millis(1200);

struct Size {
    peers: usize,
    seconds: Quartiles,
    kib_each: Quartiles,
}

pub fn run(study: &mut Study, sizes: &[usize], rounds: usize) -> Result<()> {
    let steps = sizes.iter().map(|&peers| rounds_for(peers, rounds));
    let mut progress = Progress::new("Scale", steps.sum());
    let (_, bare) = measure(0)?;
    let mut measured = Vec::new();
    for &peers in sizes {
        let round = |_| {
            progress.step(format_args!("{peers} peers"));
            measure(peers)
        };
        let rounds = (0..rounds_for(peers, rounds)).map(round);
        let rounds: Vec<_> = rounds.collect::<Result<_>>()?;
        measured.push(Size {
            peers,
            seconds: Quartiles::of(rounds.iter().map(|it| it.0)),
            kib_each: Quartiles::of(rounds.iter().map(|it| (it.1 - bare) / peers as f64)),
        });
    }
    drop(progress);

    let axis = Axis::Names("Peers");
    let mut starts = Table::new("veth-scale-start", "Start, until ready", axis, "s");
    let mut memory = Table::new("veth-scale-memory", "Memory of an idle peer", axis, "KiB");
    for size in &measured {
        let peers = size.peers.to_string();
        starts.add("Tightwire", &*peers, size.seconds, Basis::OnVeth);
        memory.add("Tightwire", peers, size.kib_each, Basis::OnVeth);
    }
    starts.note(format!(
        "Each peer has {PREFIXES} IPv4 prefixes, and each prefix a route and a leak guard."
    ));
    memory.note(format!(
        "With its {PREFIXES} prefixes, and without a session: what the process has beyond the \
         {:.0} MiB of a gateway without peers. The routes in Linux are not counted.",
        bare / 1024.0
    ));
    judge(study, &measured);
    study.publish(&starts).and(study.publish(&memory))
}

fn judge(study: &mut Study, sizes: &[Size]) {
    let Some(usual) = sizes.iter().find(|it| it.peers == USUAL_PEERS) else {
        return;
    };
    let mut at_most = |measure: String, ratio: Quartiles, yardstick: f64| {
        study.judge(Target {
            measure,
            goal: Goal::AtMost(1.0),
            ratio: ratio.times(yardstick.recip()),
            basis: Basis::OnVeth,
        });
    };
    let measure = format!("start with {USUAL_PEERS} peers, over {START_SECONDS} s");
    at_most(measure, usual.seconds, START_SECONDS);
    let measure = format!("memory of an idle peer among {USUAL_PEERS}, over {PEER_KIB} KiB");
    at_most(measure, usual.kib_each, PEER_KIB);
    for size in sizes.iter().filter(|it| it.peers > USUAL_PEERS) {
        let against = format!(
            "for each of {} peers, over each of {USUAL_PEERS}",
            size.peers
        );
        let in_proportion = usual.seconds.median * size.peers as f64 / USUAL_PEERS as f64;
        at_most(format!("start {against}"), size.seconds, in_proportion);
        at_most(
            format!("memory {against}"),
            size.kib_each,
            usual.kib_each.median,
        );
    }
}

/// The seconds until it is ready, and its KiB once it has settled.
fn measure(peers: usize) -> Result<(f64, f64)> {
    let mut scene = Scene::new()?;
    let peer = |number| Peer {
        public_key: PublicKey::from_bytes(rand::random()),
        preshared_key: None,
        endpoint: None,
        allowed_ips: Crowd::prefixes(number).take(PREFIXES).collect(),
    };
    scene.tunnel.peers = (0..peers).map(peer).collect();
    let (mut process, took) = scene.up(&scene.site.gateway, &scene.file(""))?;
    let mut used = Duration::ZERO;
    loop {
        thread::sleep(CALM);
        process.ensure_running()?;
        let before = std::mem::replace(&mut used, cpu_time(process.id())?);
        if used.saturating_sub(before) < CALM / 20 {
            break;
        }
    }
    let memory = machine::own_memory(process.id())?;
    drop((process, scene));
    // Linux frees the routes in the background, which would slow the next start.
    thread::sleep(took / 4);
    Ok((took.as_secs_f64(), memory as f64 / 1024.0))
}

//! Measures what legitimate peers still get from a gateway on one core, while another core floods
//! it with junk.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tightwire_benches::{Quartiles, interleave};
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::traffic::{Flood, pattern};
use tightwire_tests::{Junk, TIMEOUT};

use super::{Running, Topology, compared};
use crate::network::contender::Contender;
use crate::network::rig::COALESCING;
use crate::report::{Axis, Basis, Study};

/// The time from the start of the flood until new peers initiate.
const HEAD_START: Duration = Duration::from_millis(300);
/// Long enough for the one retry that a cookie costs.
const CONNECT_TIME: Duration = Duration::from_millis(5700);
/// The established tunnel's rate, in packets a second.
const PACE: usize = 10_000;
const PAYLOAD: usize = 548;
const VICTIM: usize = 0;
/// The number of initiating peers with a known address, and also of those with a new address.
const INITIATORS: usize = 100;

struct Outcome {
    /// The junk that was sent, in Mpps.
    offered: f64,
    /// `delivered`, `known_connected` and `new_connected` are in percent.
    delivered: f64,
    known_connected: f64,
    new_connected: f64,
    /// The peak growth of the gateway's memory, in MiB.
    growth: f64,
}

type Metric = fn(&Outcome) -> f64;

/// Each table's name, title, unit and value.
#[rustfmt::skip]
const METRICS: [(&str, &str, &str, Metric); 5] = [
    ("offered", "Junk offered", "Mpps", |it| it.offered),
    ("delivered", "Under junk, an established tunnel's packets that arrive", "%",
        |it| it.delivered),
    ("known", "Under junk, peers at known addresses that connect with one retry", "%",
        |it| it.known_connected),
    ("new", "Under junk, peers at new addresses that connect with one retry", "%",
        |it| it.new_connected),
    ("memory", "Under junk, growth of memory", "MiB", |it| it.growth),
];

pub fn run(study: &mut Study, contenders: &[Contender], rounds: usize) -> Result<()> {
    let compared = compared(contenders);
    let mut tables = METRICS.map(|(name, title, unit, _)| {
        let name = format!("veth-junk-{name}");
        Basis::OnVeth.table(&name, title, Axis::Names("Junk"), unit)
    });
    for junk in Junk::ALL {
        let run = |contender| measure(contender, junk);
        let outcomes = interleave(&junk.to_string(), &compared, rounds, run)?;
        for (table, (.., read)) in tables.iter_mut().zip(METRICS) {
            for (contender, outcomes) in compared.iter().zip(&outcomes) {
                let values = Quartiles::of(outcomes.iter().map(read));
                table.add(contender, junk.to_string(), values);
            }
        }
    }
    tables[1].note(format!(
        "{PACE} packets a second, in the flood's queue. The data messages in the junk name their session."
    ));
    tables.iter().try_for_each(|table| study.publish(table))
}

fn measure(contender: Contender, junk: Junk) -> Result<Outcome> {
    let mut topology = Topology::new()?;
    let mut crowd = topology.crowd(1 + 2 * INITIATORS, true)?;
    for peer in &mut topology.tunnel.peers[1 + INITIATORS..] {
        peer.endpoint = None;
    }
    let running = topology.start(contender)?;
    ensure!(
        crowd.call(VICTIM..1, 1, TIMEOUT)?.arrived == 1,
        "{contender} does not connect"
    );
    tightwire_tests::network::defer_receiving(&topology.site.gateway.link(WAN)?, COALESCING)?;

    let sink = topology.site.host(Family::V4).udp_socket()?;
    sink.set_nonblocking(true)?;
    let count = PACE * (HEAD_START + CONNECT_TIME).as_secs() as usize;
    let (to, payload) = (sink.local_addr()?, pattern(0, PAYLOAD));
    // Replays are sealed first. They are authentic, so later counters would push the legitimate
    // messages out of the replay window.
    let early = (junk == Junk::Replays).then(|| crowd.flood(junk, VICTIM));
    let legitimate = (0..count).map(|_| Ok(crowd.sealed_frame(VICTIM, to, payload)?.to_bytes()));
    let legitimate: Vec<_> = legitimate.collect::<Result<_>>()?;
    let mut flood = early.unwrap_or_else(|| crowd.flood(junk, VICTIM))?;

    let load = topology.load()?;
    thread::scope(|scope| {
        let flooding =
            scope.spawn(|| load.enter(|| send(&mut flood, &legitimate, &sink, &running)));
        thread::sleep(HEAD_START);
        load.enter(|| crowd.call(1..1 + 2 * INITIATORS, 2 * INITIATORS, CONNECT_TIME))?;
        let share = |first: usize| {
            let initiators = first..first + INITIATORS;
            percent(
                initiators.filter(|&it| crowd.has_arrived(it)).count(),
                INITIATORS,
            )
        };
        Ok(Outcome {
            known_connected: share(1),
            new_connected: share(1 + INITIATORS),
            ..flooding.join().expect("the sender does not panic")?
        })
    })
}

/// Floods until the initiators are done, with the legitimate frames in between.
fn send(
    flood: &mut Flood,
    legitimate: &[Vec<u8>],
    sink: &UdpSocket,
    running: &Running,
) -> Result<Outcome> {
    const SETTLING_TIME: Duration = Duration::from_millis(200);
    let drain = || std::iter::from_fn(|| sink.recv(&mut [0]).ok()).count();
    let (start, before) = (Instant::now(), running.memory()?);
    let (mut offered, mut sent, mut arrived, mut peak) = (0, 0, 0, before);
    while start.elapsed() < HEAD_START + CONNECT_TIME + SETTLING_TIME {
        let due = (start.elapsed().as_secs_f64() * PACE as f64) as usize;
        while sent < due.min(legitimate.len()) && flood.slip_in(&legitimate[sent])? {
            sent += 1;
            if sent % 100 == 0 {
                arrived += drain();
            }
            if sent % 1000 == 0 {
                peak = peak.max(running.memory()?);
            }
        }
        offered += flood.step()?;
    }
    Ok(Outcome {
        offered: (offered as f64 - sent as f64) / start.elapsed().as_secs_f64() / 1e6,
        delivered: percent(arrived + drain(), sent),
        known_connected: 0.0,
        new_connected: 0.0,
        growth: (peak - before) as f64 / f64::from(1 << 20),
    })
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

//! What honest peers still get from a gateway on one core, while another core floods it with junk.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::traffic::{Flood, pattern};
use tightwire_tests::{Junk, TIMEOUT};

use super::{Running, Scene, entrants};
use crate::frame::{Axis, Basis, Progress, Quartiles, Study, Table};
use crate::network::contender::Contender;
use crate::network::rig::COALESCING;

/// From the start of the flood until new peers call.
const HEAD_START: Duration = Duration::from_millis(300);
/// Enough for one retry, which a cookie costs.
const CALLING: Duration = Duration::from_millis(5700);
/// Of the established tunnel, in packets a second.
const PACE: usize = 10_000;
const PAYLOAD: usize = 548;
const VICTIM: usize = 0;
/// Of each kind: those whose address the gateway knows, and those whose address is new.
const CALLERS: usize = 100;

struct Outcome {
    /// In Mpps.
    offered: f64,
    /// This and the next two are in percent.
    delivered: f64,
    known_connected: f64,
    new_connected: f64,
    /// In MiB, at the worst moment.
    growth: f64,
}

/// A table's name, title and unit, and its figure.
type Reading = (
    &'static str,
    &'static str,
    &'static str,
    fn(&Outcome) -> f64,
);

const READINGS: [Reading; 5] = [
    ("offered", "Junk offered", "Mpps", |it| it.offered),
    (
        "delivered",
        "Under junk, an established tunnel's packets that arrive",
        "%",
        |it| it.delivered,
    ),
    (
        "known",
        "Under junk, peers at known addresses that connect with one retry",
        "%",
        |it| it.known_connected,
    ),
    (
        "new",
        "Under junk, peers at new addresses that connect with one retry",
        "%",
        |it| it.new_connected,
    ),
    ("memory", "Under junk, growth of memory", "MiB", |it| {
        it.growth
    }),
];

pub fn run(study: &mut Study, contenders: &[Contender], rounds: usize) -> Result<()> {
    let entrants = entrants(contenders);
    let mut progress = Progress::new("Junk", Junk::ALL.len() * rounds * entrants.len());
    let mut tables = READINGS.map(|(name, title, unit, _)| {
        Table::new(
            &format!("veth-junk-{name}"),
            title,
            Axis::Names("Junk"),
            unit,
        )
    });
    for junk in Junk::ALL {
        let mut outcomes = Vec::new();
        for &entrant in entrants.iter().cycle().take(rounds * entrants.len()) {
            progress.step(format_args!("{junk}, {entrant}"));
            outcomes.push((entrant, measure(entrant, junk)?));
        }
        for (table, (.., read)) in tables.iter_mut().zip(READINGS) {
            for entrant in &entrants {
                let own = outcomes.iter().filter(|it| it.0 == *entrant);
                let spread = Quartiles::of(own.map(|it| read(&it.1)));
                table.add(entrant, junk.to_string(), spread, Basis::OnVeth);
            }
        }
    }
    drop(progress);
    tables[1].note(format!(
        "{PACE} packets a second, in the flood's queue. The data messages in the junk name their session."
    ));
    tables.iter().try_for_each(|table| study.publish(table))
}

fn measure(entrant: Contender, junk: Junk) -> Result<Outcome> {
    let mut scene = Scene::new()?;
    let mut crowd = scene.crowd(1 + 2 * CALLERS, true)?;
    for peer in &mut scene.tunnel.peers[1 + CALLERS..] {
        peer.endpoint = None;
    }
    let running = scene.start(entrant)?;
    ensure!(
        crowd.call(VICTIM..1, 1, TIMEOUT)?.arrived == 1,
        "{entrant} does not connect"
    );
    tightwire_tests::network::defer_receiving(&scene.site.gateway.link(WAN)?, COALESCING)?;

    let sink = scene.site.host(Family::V4).udp_socket()?;
    sink.set_nonblocking(true)?;
    let count = PACE * (HEAD_START + CALLING).as_secs() as usize;
    let (to, payload) = (sink.local_addr()?, pattern(0, PAYLOAD));
    // A replayed message is authentic. With a later counter, it would outdate the honest ones.
    let early = (junk == Junk::Replays).then(|| crowd.flood(junk, VICTIM));
    let honest = (0..count).map(|_| Ok(crowd.sealed_frame(VICTIM, to, payload)?.to_bytes()));
    let honest: Vec<_> = honest.collect::<Result<_>>()?;
    let mut flood = early.unwrap_or_else(|| crowd.flood(junk, VICTIM))?;

    let load = scene.load()?;
    thread::scope(|scope| {
        let flooding = scope.spawn(|| load.enter(|| send(&mut flood, &honest, &sink, &running)));
        thread::sleep(HEAD_START);
        load.enter(|| crowd.call(1..1 + 2 * CALLERS, 2 * CALLERS, CALLING))?;
        let share = |first: usize| {
            let callers = first..first + CALLERS;
            percent(callers.filter(|&it| crowd.has_arrived(it)).count(), CALLERS)
        };
        Ok(Outcome {
            known_connected: share(1),
            new_connected: share(1 + CALLERS),
            ..flooding.join().expect("the sender does not panic")?
        })
    })
}

/// Floods until the callers are done, with the honest frames in between.
fn send(
    flood: &mut Flood,
    honest: &[Vec<u8>],
    sink: &UdpSocket,
    running: &Running,
) -> Result<Outcome> {
    const SETTLING: Duration = Duration::from_millis(200);
    let drain = || std::iter::from_fn(|| sink.recv(&mut [0]).ok()).count();
    let (start, before) = (Instant::now(), running.memory()?);
    let (mut offered, mut sent, mut arrived, mut most) = (0, 0, 0, before);
    while start.elapsed() < HEAD_START + CALLING + SETTLING {
        let due = (start.elapsed().as_secs_f64() * PACE as f64) as usize;
        while sent < due.min(honest.len()) && flood.slip_in(&honest[sent])? {
            sent += 1;
            if sent % 100 == 0 {
                arrived += drain();
            }
            if sent % 1000 == 0 {
                most = most.max(running.memory()?);
            }
        }
        offered += flood.step()?;
    }
    Ok(Outcome {
        offered: (offered as f64 - sent as f64) / start.elapsed().as_secs_f64() / 1e6,
        delivered: percent(arrived + drain(), sent),
        known_connected: 0.0,
        new_connected: 0.0,
        growth: (most - before) as f64 / f64::from(1 << 20),
    })
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole as f64
}

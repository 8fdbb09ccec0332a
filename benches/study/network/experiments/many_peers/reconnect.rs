//! Measures the time until all peers have a session again, when all need one at once.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tightwire_benches::{Progress, Quartiles};

use super::{Topology, rounds_for};
use crate::network::contender::Contender;
use crate::report::{Axis, Basis, Study};

const LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
enum Initiator {
    Peers,
    Gateway,
}

pub fn run(study: &mut Study, sizes: &[usize], rounds: usize) -> Result<()> {
    let (title, axis) = ("Until all peers have reconnected", Axis::Names("Peers"));
    let mut table = Basis::OnVeth.table("veth-reconnect", title, axis, "s");
    let mut progress = Progress::new("Reconnecting", 2 * sizes.len());
    for &peers in sizes {
        for (series, initiator) in [
            ("the peers initiate", Initiator::Peers),
            ("the gateway initiates", Initiator::Gateway),
        ] {
            progress.step(format_args!("{peers} peers, {series}"));
            let times = (0..rounds_for(peers, rounds)).map(|_| measure(peers, initiator));
            let quartiles = Quartiles::of(times.collect::<Result<Vec<_>>>()?);
            table.add(series, peers.to_string(), quartiles);
        }
    }
    drop(progress);
    table.note(
        "From the first initiation until each peer's first packet is through. The gateway has one \
         core. The peers share another, which spreads their retries. Peers that initiate get a cookie, \
         and use it 5 s later.",
    );
    study.publish(&table)
}

fn measure(peers: usize, initiator: Initiator) -> Result<f64> {
    let mut topology = Topology::new()?;
    let mut crowd = topology.crowd(peers, matches!(initiator, Initiator::Gateway))?;
    let load = topology.load()?;
    let attendance = match initiator {
        Initiator::Peers => {
            let _running = topology.start(Contender::Tightwire)?;
            load.enter(|| crowd.call(0..peers, peers, LIMIT))?
        }
        Initiator::Gateway => thread::scope(|scope| {
            let answering = scope.spawn(|| load.enter(|| crowd.answer(LIMIT)));
            let config = topology.config("persistent_keepalive = 25");
            let _running = topology.up(&topology.one_core()?, &config)?;
            answering.join().expect("the peers do not panic")
        })?,
    };
    ensure!(
        attendance.arrived == peers,
        "not all of {peers} peers got through: {attendance:?}"
    );
    Ok(attendance.took.as_secs_f64())
}

//! How long it takes until all peers have a session again, if all need one at once.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Scene, rounds_for};
use crate::frame::{Axis, Basis, Progress, Quartiles, Study, Table};
use crate::network::contender::Contender;

const LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
enum Caller {
    Peers,
    Gateway,
}

pub fn run(study: &mut Study, sizes: &[usize], rounds: usize) -> Result<()> {
    let (title, axis) = ("Until all peers have reconnected", Axis::Names("Peers"));
    let mut table = Table::new("veth-reconnect", title, axis, "s");
    let mut progress = Progress::new("Reconnecting", 2 * sizes.len());
    for &peers in sizes {
        for (series, caller) in [
            ("the peers call", Caller::Peers),
            ("the gateway calls", Caller::Gateway),
        ] {
            progress.step(format_args!("{peers} peers, {series}"));
            let times = (0..rounds_for(peers, rounds)).map(|_| measure(peers, caller));
            let spread = Quartiles::of(times.collect::<Result<Vec<_>>>()?);
            table.add(series, peers.to_string(), spread, Basis::OnVeth);
        }
    }
    drop(progress);
    table.note(
        "From the first initiation until each peer's first packet is through. The gateway has one \
         core. The peers share another, which spreads their retries. Those that call get a cookie, \
         and use it 5 s later.",
    );
    study.publish(&table)
}

fn measure(peers: usize, caller: Caller) -> Result<f64> {
    let mut scene = Scene::new()?;
    let mut crowd = scene.crowd(peers, matches!(caller, Caller::Gateway))?;
    let load = scene.load()?;
    let attendance = match caller {
        Caller::Peers => {
            let _running = scene.start(Contender::Tightwire)?;
            load.enter(|| crowd.call(0..peers, peers, LIMIT))?
        }
        Caller::Gateway => thread::scope(|scope| {
            let answering = scope.spawn(|| load.enter(|| crowd.answer(LIMIT)));
            let file = scene.file("persistent_keepalive = 25");
            let _running = scene.up(&scene.one_core()?, &file)?;
            answering.join().expect("the peers do not panic")
        })?,
    };
    ensure!(
        attendance.arrived == peers,
        "not all of {peers} peers got through: {attendance:?}"
    );
    Ok(attendance.took.as_secs_f64())
}

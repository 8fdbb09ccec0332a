//! Measures handshakes a second on one core. Each handshake is for a different peer, and counts
//! when the first packet of that peer arrives.

use std::time::Duration;

use anyhow::{Result, ensure};
use tightwire_benches::{Quartiles, interleave};

use super::{Topology, compared};
use crate::network::contender::Contender;
use crate::report::{Axis, Basis, Goal, Study};

const PEERS: usize = 2000;
/// This many concurrent handshakes keep the gateway busy. wireguard-go demands cookies from 128 on,
/// and Tightwire from 512.
const CONCURRENCY: usize = 64;
const LIMIT: Duration = Duration::from_secs(60);

pub fn run(study: &mut Study, contenders: &[Contender], rounds: usize) -> Result<()> {
    let compared = compared(contenders);
    let rates = interleave("Handshakes", &compared, rounds, measure)?;

    let (title, axis) = ("Handshakes on one core", Axis::Names("Role"));
    let mut table = Basis::OnVeth.table("veth-handshakes", title, axis, "a second");
    for (contender, rates) in compared.iter().zip(&rates) {
        let quartiles = Quartiles::of(rates.iter().copied());
        table.add(contender, "responder", quartiles);
    }
    table.note(format!(
        "{PEERS} peers initiate from as many addresses, {CONCURRENCY} at a time, so neither gateway \
         demands a cookie or limits a source."
    ));
    if let [ours, theirs] = &rates[..] {
        let measure = "handshakes on one core, over wireguard-go".into();
        let ratio = Quartiles::of_ratios(ours, theirs);
        study.add_target(Basis::OnVeth, measure, Goal::AtLeast(1.5), ratio);
    }
    study.publish(&table)
}

fn measure(contender: Contender) -> Result<f64> {
    let mut topology = Topology::new()?;
    let mut crowd = topology.crowd(PEERS, false)?;
    let _running = topology.start(contender)?;
    let attendance = (topology.load()?).enter(|| crowd.call(0..PEERS, CONCURRENCY, LIMIT))?;
    ensure!(
        (attendance.arrived, attendance.sent) == (PEERS, 2 * PEERS),
        "with {contender}, peers had to try again: {attendance:?}"
    );
    Ok(PEERS as f64 / attendance.took.as_secs_f64())
}

//! Runs the benchmarks.

use anyhow::Result;
use clap::ValueEnum;

use crate::command::{Run, cargo, cargo_as_root};
use crate::{cache, packages, peers};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Benchmark {
    /// The three below, in turn
    All,
    /// Batch ChaCha20-Poly1305 against a library
    Cipher,
    /// The whole engine path in memory
    Engine,
    /// Packet rate on veth against other WireGuard implementations, as root
    Veth,
}

pub fn run(chosen: Benchmark, arguments: &[String]) -> Result<()> {
    let wants = |benchmark| chosen == benchmark || chosen == Benchmark::All;
    let mut runs = Vec::new();
    if wants(Benchmark::Cipher) {
        runs.push(cargo(
            "bench --locked -p tightwire-crypto --bench cipher --",
        ));
    }
    if wants(Benchmark::Engine) {
        runs.push(cargo(
            "bench --locked -p tightwire-engine --bench engine --",
        ));
    }
    if wants(Benchmark::Veth) {
        packages::install(&[packages::BUILD, packages::TESTBED])?;
        peers::install()?;
        let mut veth = cargo_as_root("bench --locked -p tightwire --bench veth --")?;
        veth.env("TIGHTWIRE_PEERS_DIR", cache::bin()?);
        runs.push(veth);
    }
    runs.iter_mut()
        .try_for_each(|run| run.args(arguments).run())
}

//! The rate of one core on veth, for Tightwire and three other userspace WireGuards.
//!
//! ```text
//! left ------------------ gateway ------------------ peer
//! AF_XDP sender,          the contender,             wireguard-go answers the handshake;
//! first CPU               second CPU                 nftables counts and drops the data
//! ```
//!
//! Every contender gets a fresh copy of the same network for each measurement, and they take turns
//! within each round, so that a noisy spell hits all alike. Needs root, `nft` and two CPUs.

mod contender;
mod counter;
mod idle;
mod rate;
mod report;
mod rig;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use tightwire_testbed::machine;

use crate::frame::{Axis, Basis, Spread, Study, Table};
use contender::Contender;
use report::Series;
use rig::Bench;

#[derive(Args)]
#[group(id = "network")]
pub struct Options {
    /// Measure only these [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Lengths of the Ethernet frames, without the frame check sequence
    #[arg(long, value_delimiter = ',', default_values_t = [64, 1434],
          value_parser = value_parser!(u16).range(60..=1434))]
    sizes: Vec<u16>,
    /// Measurements of each contender at each size
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Length of each measurement
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u64).range(1..=100))]
    seconds: u64,
    /// How long to watch the idle gateway; 0 leaves that out
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(..=3600))]
    idle_seconds: u64,
}

pub fn run(study: &mut Study, options: &Options) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "this benchmark needs root; run it with sudo"
    );
    let [sender_cpu, gateway_cpu, ..] = machine::cpus()?[..] else {
        bail!("this benchmark needs two CPUs: one for the sender and one for the gateway");
    };
    let bench = Bench {
        peers_folder: peers_folder()?,
        sender_cpu,
        gateway_cpu,
    };
    let mut contenders = Contender::value_variants().to_vec();
    contenders.retain(|contender| options.only.is_empty() || options.only.contains(contender));
    for contender in &contenders {
        contender.ensure_installed(&bench.peers_folder)?;
    }

    println!("Measured on veth: {}", machine::describe()?);
    println!(
        "Sender on CPU {sender_cpu}, gateway on CPU {gateway_cpu}; one flow, IPv4; {} rounds of {} s",
        options.rounds, options.seconds
    );
    let axis = Axis::Log("Frame, bytes");
    let mut table = Table::new("veth-size", "Rate by size", axis, "Mpps");
    for &size in &options.sizes {
        let mut all: Vec<_> = contenders
            .iter()
            .map(|&contender| Series::new(contender))
            .collect();
        for round in 1..=options.rounds {
            eprintln!("{size} B: round {round} of {}", options.rounds);
            for series in &mut all {
                let contender = series.contender;
                let duration = Duration::from_secs(options.seconds);
                let sample = rate::measure(&bench, contender, size.into(), duration)
                    .with_context(|| format!("cannot measure {contender} at {size} B"))?;
                series.samples.push(sample);
            }
        }
        report::print_rates(size, &all);
        for series in &all {
            let rates = series.samples.iter().map(|sample| sample.delivered / 1e6);
            table.add(
                series.contender,
                usize::from(size),
                Spread::of(rates),
                Basis::OnVeth,
            );
        }
    }
    study.publish(&table)?;
    if options.idle_seconds > 0 && contenders.contains(&Contender::Tightwire) {
        let idle = idle::measure(&bench, Duration::from_secs(options.idle_seconds))?;
        report::print_idle(&idle);
    }
    Ok(())
}

fn peers_folder() -> Result<PathBuf> {
    let default = || Some(std::env::home_dir()?.join(".cache/tightwire/bin"));
    let folder = std::env::var_os("TIGHTWIRE_PEERS_DIR")
        .map(PathBuf::from)
        .or_else(default);
    folder.context("there is no home folder; set TIGHTWIRE_PEERS_DIR")
}

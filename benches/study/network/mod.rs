//! Compares Tightwire with other gateways, on veth or over the NICs of two machines.
//!
//! ```text
//!            near host ---------- gateway ---------- far gateway ---------- far host
//! floods:    AF_XDP sender,       the contender,     answers handshakes;
//!            first CPU            second CPU         a sink counts and drops
//! ```
//!
//! Everything but the measured gateway is the *load*. [`control`] directs the load in the same way
//! whether it is a thread of this process or another machine. Each *trial* starts one contender
//! afresh. Every round has a trial of each contender, so that a noisy spell affects all alike.

mod contender;
mod control;
mod experiments;
mod load;
mod programs;
mod rig;
mod side;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use tightwire_benches::selected;
use tightwire_tests::machine;
use tightwire_tests::network::{Link, Namespace, Veth, borrow_nic};

use crate::report::Study;
use contender::Contender;
use experiments::Experiment;
use load::LoadNetwork;
use rig::Rig;

#[derive(Args)]
#[group(id = "network")]
#[command(next_help_heading = "On veth and NICs")]
pub struct Options {
    /// Measure only these [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Run only these [default: all]
    #[arg(long, value_delimiter = ',')]
    experiments: Vec<Experiment>,
    /// Lengths of the Ethernet frames in the sweep, without the frame check sequence
    #[arg(long, value_delimiter = ',', default_values_t = [64, 128, 256, 512, 1024, 1434, 1514],
          value_parser = value_parser!(u16).range(60..=1514))]
    sizes: Vec<u16>,
    /// Numbers of peers, for `scale` and `reconnect`
    #[arg(long, value_delimiter = ',', default_values_t = [10_000, 100_000],
          value_parser = value_parser!(u32).range(1..=131_072))]
    peers: Vec<u32>,
    /// Trials of each contender; the targets get three times as many
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Length of each measurement, from 0.05 to 100
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    seconds: Duration,
    /// How long to watch the idle gateway; 0 leaves that out
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(..=900))]
    idle_seconds: u64,
    /// For `gateway` and `load`: an unused NIC that is cabled to the other machine's --lan
    #[arg(long, value_name = "NIC", requires = "wan")]
    lan: Option<String>,
    /// A second unused NIC, cabled to the other machine's --wan
    #[arg(long, value_name = "NIC", requires = "lan")]
    wan: Option<String>,
}

pub fn run_on_veth(study: &mut Study, options: &Options) -> Result<()> {
    ensure!(
        options.lan.is_none(),
        "--lan and --wan are for the parts `gateway` and `load`"
    );
    let contenders = find_contenders(study, options)?;
    let mut rig = Rig::for_floods(&contenders, options.seconds)?;
    experiments::with_floods(study, &mut rig, options)?;
    rig.finish()?;
    let mut rig = Rig::on_wires(&contenders, options.seconds, rig::ETHERNET_MTU)?;
    experiments::end_to_end(study, &mut rig, options)?;
    rig.finish()?;
    experiments::on_own_rigs(study, &contenders, options)
}

/// Runs on the machine under test.
pub fn run_as_gateway(study: &mut Study, options: &Options) -> Result<()> {
    let contenders = find_contenders(study, options)?;
    let gateway = Namespace::new()?;
    let ports = borrow_nics(options, [&gateway, &gateway])?;
    eprintln!("Waiting for `cargo xtask bench load` on the other machine");
    let mut rig = Rig::new(ports, &contenders, options.seconds)?;
    study.record("The load's machine", &rig.load_machine);
    for lacking in contenders.iter().filter(|it| !rig.contenders.contains(it)) {
        study.record(&lacking.to_string(), "absent from the load's kernel");
    }
    experiments::with_floods(study, &mut rig, options)?;
    experiments::end_to_end(study, &mut rig, options)?;
    rig.finish()
}

/// Runs on the machine that sends and counts the traffic.
pub fn run_as_load(options: &Options) -> Result<()> {
    ensure_root()?;
    let links = borrow_nics(options, [&Namespace::new()?, &Namespace::new()?])?;
    eprintln!("Serving `cargo xtask bench gateway` on the other machine, which gets the results");
    LoadNetwork::new(links, Veth::WIRE)?.serve()
}

/// Records the versions of the selected contenders, and returns those that this machine has.
fn find_contenders(study: &mut Study, options: &Options) -> Result<Vec<Contender>> {
    ensure_root()?;
    ensure!(
        machine::cpus()?.len() >= 2,
        "this needs two CPUs: one for the sender and one for the gateway"
    );
    let mut present = Vec::new();
    for contender in selected(&options.only) {
        let version = contender.version()?;
        let text = version.as_deref().unwrap_or("absent from this kernel");
        if !text.is_empty() {
            study.record(&contender.to_string(), text);
        }
        present.extend(version.map(|_| contender));
    }
    ensure!(!present.is_empty(), "this kernel has none of --only");
    let (rounds, seconds) = (options.rounds, options.seconds.as_secs_f64());
    let method = format!("{rounds} rounds of {seconds} s, IPv4; sizes are of plain frames");
    study.record("Network", method);
    Ok(present)
}

fn borrow_nics(options: &Options, into: [&Namespace; 2]) -> Result<[Link; 2]> {
    let (Some(lan), Some(wan)) = (&options.lan, &options.wan) else {
        bail!("name two unused NICs with --lan and --wan");
    };
    ensure!(lan != wan, "--lan and --wan must be two NICs");
    Ok([borrow_nic(into[0], lan)?, borrow_nic(into[1], wan)?])
}

fn ensure_root() -> Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "this part needs root; run it with sudo");
    Ok(())
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.05..=100.0).contains(&seconds), "not from 0.05 to 100");
    Ok(Duration::from_secs_f64(seconds))
}

/// The release build of `tightwire`, which `cargo xtask bench` has just made.
fn binary() -> Result<&'static std::path::Path> {
    ensure!(
        std::env::var_os(tightwire_tests::BINARY_VARIABLE).is_some(),
        "no executable to measure; run the study with `cargo xtask bench`"
    );
    Ok(tightwire_tests::binary())
}

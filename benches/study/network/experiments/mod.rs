//! The experiments on veth and NICs, and what they share.

mod best_path;
mod bulk;
mod end_to_end;
mod firewall;
mod footprint;
mod idle;
mod many_peers;
mod rates;
mod sweeps;
mod targets;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use tightwire_benches::{Quartiles, interleave};

use super::contender::{Contender, Scenario, Variant};
use super::rig::{Rig, Trial};
use super::{Options, selected};
use crate::report::{Axis, Basis, Study, Table};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Experiment {
    /// One core at 64 B, 1434 B and 1024 flows, for the targets
    Targets,
    /// One core against size, flows and offered load, with loss and latency; and decryption
    Sweeps,
    /// Each value of `threading`, in both directions
    Designs,
    /// Through two gateways: idle round trip, TCP and reordering
    EndToEnd,
    /// TCP through two gateways: with offloads, to a hub, on wires and with jumbo frames
    Bulk,
    /// One core on wires, `xdp = "auto"` beside `"copy"`
    BestPath,
    /// One core behind masquerade and a stateful firewall, with default settings
    Firewall,
    /// Short TCP connections a second behind those rules, beside the kernel path alone
    Connections,
    /// The share of fast packets, and losses, while one of those rules changes every second
    RuleChanges,
    /// CPU time and memory without traffic
    Idle,
    /// Memory with many queues, the kernel's share too
    Footprint,
    /// What legitimate peers still get under floods of junk, and memory
    Hostile,
    /// Handshakes a second on one core
    Handshakes,
    /// Start-up time and memory with many peers and prefixes
    Scale,
    /// Many peers that all need a session at once
    Reconnect,
}

pub fn with_floods(study: &mut Study, rig: &mut Rig, options: &Options) -> Result<()> {
    let rounds = usize::from(options.rounds);
    let has_tightwire = rig.contenders.contains(&Contender::Tightwire);
    selected(&options.experiments)
        .into_iter()
        .try_for_each(|experiment| match experiment {
            Experiment::Targets => targets::run(study, rig, 3 * rounds),
            Experiment::Sweeps => sweeps::run(study, rig, rounds, &options.sizes),
            Experiment::Designs if has_tightwire => sweeps::run_designs(study, rig, rounds),
            _ => Ok(()),
        })
}

pub fn end_to_end(study: &mut Study, rig: &mut Rig, options: &Options) -> Result<()> {
    let watches_idle = rig.contenders.contains(&Contender::Tightwire) && options.idle_seconds > 0;
    let watched = Duration::from_secs(options.idle_seconds);
    selected(&options.experiments)
        .into_iter()
        .try_for_each(|experiment| match experiment {
            Experiment::EndToEnd => end_to_end::run(study, rig, options.rounds.into()),
            Experiment::Idle if watches_idle => idle::run(study, rig, watched),
            _ => Ok(()),
        })
}

pub fn on_own_rigs(study: &mut Study, contenders: &[Contender], options: &Options) -> Result<()> {
    if !contenders.contains(&Contender::Tightwire) {
        return Ok(());
    }
    let (rounds, seconds) = (usize::from(options.rounds), options.seconds);
    let peers = Vec::from_iter(options.peers.iter().map(|&peers| peers as usize));
    selected(&options.experiments)
        .into_iter()
        .try_for_each(|experiment| match experiment {
            Experiment::Bulk => bulk::run(study, contenders, seconds, rounds),
            Experiment::BestPath => best_path::run(study, seconds, 3 * rounds),
            Experiment::Firewall => firewall::one_core(study, contenders, seconds, 2 * rounds),
            Experiment::Connections => firewall::connections(study, seconds, 3 * rounds),
            Experiment::RuleChanges => firewall::rule_changes(study, seconds, rounds.div_ceil(2)),
            Experiment::Footprint => footprint::run(study),
            // A round of these experiments takes many seconds, so they get fewer.
            Experiment::Hostile => many_peers::hostile::run(study, contenders, rounds.div_ceil(5)),
            Experiment::Reconnect => many_peers::reconnect::run(study, &peers, rounds.div_ceil(2)),
            Experiment::Scale => many_peers::scale::run(study, &peers, rounds),
            Experiment::Handshakes => many_peers::handshakes::run(study, contenders, rounds),
            _ => Ok(()),
        })
}

/// The results of an experiment's trials.
struct Rounds<T> {
    variants: Vec<Variant>,
    /// Indexed by variant, and then by round.
    results: Vec<Vec<T>>,
    basis: Basis,
}

impl<T> Rounds<T> {
    fn run(
        title: &str,
        rig: &mut Rig,
        (variants, scenario): (Vec<Variant>, Scenario),
        rounds: usize,
        mut measure: impl FnMut(&mut Trial) -> Result<T>,
    ) -> Result<Self> {
        let run = |variant| rig.trial(variant, scenario, &mut measure);
        Ok(Self {
            results: interleave(title, &variants, rounds, run)?,
            variants,
            basis: rig.basis,
        })
    }

    /// The variant's value in each round that has one.
    fn values(&self, variant: Variant, value: impl Fn(&T) -> Option<f64>) -> Vec<f64> {
        let index = self.variants.iter().position(|&it| it == variant);
        let results = index.into_iter().flat_map(|index| &self.results[index]);
        results.filter_map(value).collect()
    }

    /// Returns `None` unless most rounds have a value.
    fn quartiles(&self, variant: Variant, value: impl Fn(&T) -> Option<f64>) -> Option<Quartiles> {
        let values = self.values(variant, value);
        (2 * values.len() > self.results.first()?.len()).then(|| Quartiles::of(values))
    }

    /// Tightwire's value over another contender's, round by round, if both took part.
    fn ratio(&self, other: Contender, value: impl Fn(&T) -> Option<f64>) -> Option<Quartiles> {
        let [ours, theirs] =
            [Contender::Tightwire, other].map(|it| self.values(Variant::Standard(it), &value));
        (!ours.is_empty() && ours.len() == theirs.len())
            .then(|| Quartiles::of_ratios(&ours, &theirs))
    }

    /// The competitor with the highest median.
    fn best_competitor(&self, score: impl Fn(&T) -> Option<f64>) -> Option<Contender> {
        let quartiles = |other| self.quartiles(Variant::Standard(other), &score);
        let median = |other| Some((other, quartiles(other)?.median));
        let medians = Contender::COMPETITORS.into_iter().filter_map(median);
        Some(medians.max_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// The table's name starts with its basis, so that one folder can hold runs on veth and on
    /// NICs.
    fn table(&self, name: &str, title: &str, axis: Axis, unit: &'static str) -> Table {
        let prefix = match self.basis {
            Basis::OnNics => "nics",
            _ => "veth",
        };
        self.basis
            .table(&format!("{prefix}-{name}"), title, axis, unit)
    }
}

fn contenders(rig: &Rig) -> Vec<Variant> {
    Vec::from_iter(rig.contenders.iter().copied().map(Variant::Standard))
}

fn designs() -> impl Iterator<Item = Variant> {
    selected(&[]).into_iter().map(Variant::Tightwire)
}

//! What is measured, and the tables and targets that it makes.

mod best_path;
mod bulk;
mod crowds;
mod end_to_end;
mod footprint;
mod idle;
mod rates;
mod sweeps;
mod targets;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use super::contender::{Contender, Design, Entrant, Setting};
use super::rig::{Rig, Turn};
use super::{Options, selected};
use crate::frame::{Axis, Basis, Progress, Quartiles, Study, Table};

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
    #[value(alias = "offloads")]
    Bulk,
    /// One core on wires, `xdp = "auto"` beside `"copy"`
    BestPath,
    /// CPU time and memory without traffic
    Idle,
    /// Memory with many queues, the kernel's share too
    Footprint,
    /// What honest peers still get under floods of junk, and memory
    Hostile,
    /// Handshakes a second on one core
    Handshakes,
    /// The start and the memory with many peers and prefixes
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
            Experiment::Footprint => footprint::run(study),
            // Each of these rounds takes many seconds.
            Experiment::Hostile => crowds::hostile::run(study, contenders, rounds.div_ceil(5)),
            Experiment::Reconnect => crowds::reconnect::run(study, &peers, rounds.div_ceil(2)),
            Experiment::Scale => crowds::scale::run(study, &peers, rounds),
            Experiment::Handshakes => crowds::handshakes::run(study, contenders, rounds),
            _ => Ok(()),
        })
}

/// What each turn gave, in the order of the turns.
struct Rounds<T> {
    entrants: Vec<Entrant>,
    turns: Vec<(Entrant, T)>,
    basis: Basis,
}

impl<T> Rounds<T> {
    fn run(
        title: &str,
        rig: &mut Rig,
        (entrants, setting): (Vec<Entrant>, Setting),
        rounds: usize,
        mut measure: impl FnMut(&mut Turn) -> Result<T>,
    ) -> Result<Self> {
        let mut progress = Progress::new(title, rounds * entrants.len());
        let mut turns = Vec::new();
        for round in 1..=rounds {
            for &entrant in &entrants {
                progress.step(format_args!("round {round} of {rounds}, {entrant}"));
                turns.push((entrant, rig.turn(entrant, setting, &mut measure)?));
            }
        }
        Ok(Self {
            entrants,
            turns,
            basis: rig.basis,
        })
    }

    /// For each round that has one.
    fn values(&self, entrant: Entrant, value: impl Fn(&T) -> Option<f64>) -> Vec<f64> {
        let turns = self.turns.iter().filter(|turn| turn.0 == entrant);
        turns.filter_map(|turn| value(&turn.1)).collect()
    }

    /// `None` unless most rounds have a value.
    fn spread(&self, entrant: Entrant, value: impl Fn(&T) -> Option<f64>) -> Option<Quartiles> {
        let (values, rounds) = (
            self.values(entrant, value),
            self.turns.len() / self.entrants.len(),
        );
        (2 * values.len() > rounds).then(|| Quartiles::of(values))
    }

    /// Tightwire's value over another's, round by round, if both took part.
    fn ratio(&self, other: Contender, value: impl Fn(&T) -> Option<f64>) -> Option<Quartiles> {
        let [ours, theirs] =
            [Contender::Tightwire, other].map(|it| self.values(Entrant::Usual(it), &value));
        (!ours.is_empty() && ours.len() == theirs.len())
            .then(|| Quartiles::of_ratios(&ours, &theirs))
    }

    /// The peer whose median is highest.
    fn best_peer(&self, merit: impl Fn(&T) -> Option<f64>) -> Option<Contender> {
        let median = |peer| Some((peer, self.spread(Entrant::Usual(peer), &merit)?.median));
        let medians = Contender::PEERS.into_iter().filter_map(median);
        Some(medians.max_by(|a, b| a.1.total_cmp(&b.1))?.0)
    }

    /// Its files are named after the basis too, so that one folder can hold both kinds of run.
    fn table(&self, name: &str, title: &str, axis: Axis, unit: &'static str) -> Table {
        let place = match self.basis {
            Basis::OnNics => "nics",
            _ => "veth",
        };
        Table::new(&format!("{place}-{name}"), title, axis, unit)
    }
}

fn contenders(rig: &Rig) -> Vec<Entrant> {
    rig.contenders.iter().copied().map(Entrant::Usual).collect()
}

fn designs() -> impl Iterator<Item = Entrant> {
    Design::value_variants()
        .iter()
        .copied()
        .map(Entrant::Tightwire)
}

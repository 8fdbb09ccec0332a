//! The floods of one turn, and how they become tables.

use anyhow::Result;

use super::Rounds;
use crate::frame::{Basis, Table, X};
use crate::network::contender::{Contender, Entrant};
use crate::network::load::{Direction, Job, Outcome, Size};
use crate::network::rig::Turn;

pub const SMALL: Job = Job {
    direction: Direction::Encrypt,
    size: Size::Frame(64),
    flows: 1,
    pace: None,
};
pub const LARGE: Job = of_size(Size::Frame(1434));
/// A gateway that loses less than this share is keeping up.
pub const KEEPING_UP: f64 = 0.05;

#[derive(Default)]
pub struct Floods(Vec<(Job, Outcome)>);

pub const fn of_size(size: Size) -> Job {
    Job { size, ..SMALL }
}

pub fn with_flows(flows: u16) -> Job {
    Job { flows, ..SMALL }
}

pub fn decrypting(job: Job) -> Job {
    let direction = Direction::Decrypt;
    Job { direction, ..job }
}

impl Floods {
    /// Runs those of the jobs that have not run yet, and that the entrant can do.
    pub fn run(&mut self, turn: &mut Turn, jobs: impl IntoIterator<Item = Job>) -> Result<()> {
        let can_decrypt = turn.entrant.contender().is_wireguard();
        for job in jobs {
            if self.get(job).is_none() && (can_decrypt || job.direction == Direction::Encrypt) {
                self.0.push((job, turn.flood(job)?));
            }
        }
        Ok(())
    }

    pub fn of(turn: &mut Turn, jobs: &[Job]) -> Result<Self> {
        let mut floods = Self::default();
        floods.run(turn, jobs.iter().copied())?;
        Ok(floods)
    }

    pub fn get(&self, job: Job) -> Option<&Outcome> {
        self.0.iter().find(|it| it.0 == job).map(|it| &it.1)
    }

    pub fn delivered(&self, job: Job) -> Option<f64> {
        self.get(job).map(|outcome| outcome.delivered)
    }
}

pub fn mpps(_: Job, outcome: &Outcome) -> Option<f64> {
    Some(outcome.delivered / 1e6)
}

impl Rounds<Floods> {
    /// Adds a series for each entrant, with a point for each job.
    pub fn fill(
        &self,
        table: &mut Table,
        points: &[(X, Job)],
        value: impl Fn(Job, &Outcome) -> Option<f64>,
    ) {
        for &entrant in &self.entrants {
            for (x, job) in points {
                let spread = self.spread(entrant, |floods| value(*job, floods.get(*job)?));
                if let Some(spread) = spread {
                    table.add(entrant, x.clone(), spread, self.basis);
                }
            }
        }
    }

    pub fn keeps_up(&self, entrant: Entrant, job: Job) -> bool {
        let lost = self.spread(entrant, |floods| Some(floods.get(job)?.lost));
        lost.is_some_and(|lost| lost.median < KEEPING_UP)
    }

    /// Says where the gateway kept up with a sender that ran flat out.
    pub fn note_limits(&self, table: &mut Table, points: &[(X, Job)]) {
        let describe = |&entrant: &Entrant| {
            let places = points
                .iter()
                .filter(|point| self.keeps_up(entrant, point.1));
            let places: Vec<_> = places.map(|(x, _)| x.to_string()).collect();
            match places.len() {
                0 => None,
                count if count == points.len() => Some(format!("{entrant} (everywhere)")),
                _ => Some(format!("{entrant} ({})", places.join("; "))),
            }
        };
        let limited: Vec<_> = self.entrants.iter().filter_map(describe).collect();
        if !limited.is_empty() {
            let (share, list) = (KEEPING_UP * 100.0, limited.join(", "));
            table.note(format!(
                "The sender's core is the limit, since under {share}% is lost, for: {list}."
            ));
        }
    }

    pub fn note_kernel(&self, table: &mut Table) {
        let in_kernel = [
            Contender::Router,
            Contender::KernelWireguard,
            Contender::Ipsec,
        ];
        if self
            .entrants
            .iter()
            .any(|it| in_kernel.contains(&it.contender()))
        {
            table.note(match self.basis {
                Basis::OnNics => {
                    "Softirqs and the kernel's threads run where Linux puts them, so its router \
                     and tunnels are not held to one core."
                }
                _ => "The kernel routes on the sender's core, and is not held to the gateway's.",
            });
        }
    }
}

//! Runs the floods of one trial, and turns their results into tables.

use anyhow::Result;

use super::Rounds;
use crate::network::contender::{Contender, Variant};
use crate::network::load::{Direction, FloodResult, FloodSpec, Size};
use crate::network::rig::Trial;
use crate::report::{Basis, Table, X};

pub const SMALL: FloodSpec = FloodSpec {
    direction: Direction::Encrypt,
    size: Size::Frame(64),
    flows: 1,
    pace: None,
};
pub const LARGE: FloodSpec = of_size(Size::Frame(1434));
/// A gateway that loses less than this share is keeping up.
pub const MAX_LOSS: f64 = 0.05;

#[derive(Default)]
pub struct Floods(Vec<(FloodSpec, FloodResult)>);

pub const fn of_size(size: Size) -> FloodSpec {
    FloodSpec { size, ..SMALL }
}

pub fn with_flows(flows: u16) -> FloodSpec {
    FloodSpec { flows, ..SMALL }
}

pub fn decrypting(spec: FloodSpec) -> FloodSpec {
    let direction = Direction::Decrypt;
    FloodSpec { direction, ..spec }
}

impl Floods {
    /// Runs each flood that has not run yet and that the variant supports.
    pub fn run(
        &mut self,
        trial: &mut Trial,
        specs: impl IntoIterator<Item = FloodSpec>,
    ) -> Result<()> {
        let can_decrypt = trial.variant.contender().is_wireguard();
        for spec in specs {
            if self.get(spec).is_none() && (can_decrypt || spec.direction == Direction::Encrypt) {
                self.0.push((spec, trial.flood(spec)?));
            }
        }
        Ok(())
    }

    pub fn of(trial: &mut Trial, specs: &[FloodSpec]) -> Result<Self> {
        let mut floods = Self::default();
        floods.run(trial, specs.iter().copied())?;
        Ok(floods)
    }

    pub fn get(&self, spec: FloodSpec) -> Option<&FloodResult> {
        self.0.iter().find(|it| it.0 == spec).map(|it| &it.1)
    }

    pub fn delivered(&self, spec: FloodSpec) -> Option<f64> {
        self.get(spec).map(|result| result.delivered)
    }
}

pub fn mpps(_: FloodSpec, result: &FloodResult) -> Option<f64> {
    Some(result.delivered / 1e6)
}

impl Rounds<Floods> {
    /// Adds a series for each variant, with a point for each spec.
    pub fn fill(
        &self,
        table: &mut Table,
        points: &[(X, FloodSpec)],
        value: impl Fn(FloodSpec, &FloodResult) -> Option<f64>,
    ) {
        for &variant in &self.variants {
            for (x, spec) in points {
                let quartiles = self.quartiles(variant, |floods| value(*spec, floods.get(*spec)?));
                if let Some(quartiles) = quartiles {
                    table.add(variant, x.clone(), quartiles);
                }
            }
        }
    }

    pub fn keeps_up(&self, variant: Variant, spec: FloodSpec) -> bool {
        let lost = self.quartiles(variant, |floods| Some(floods.get(spec)?.lost));
        lost.is_some_and(|lost| lost.median < MAX_LOSS)
    }

    /// Notes the points at which the gateway kept up with an unpaced sender, which was then the
    /// limit.
    pub fn note_limits(&self, table: &mut Table, points: &[(X, FloodSpec)]) {
        let describe = |&variant: &Variant| {
            let names = points
                .iter()
                .filter(|point| self.keeps_up(variant, point.1));
            let names: Vec<_> = names.map(|(x, _)| x.to_string()).collect();
            match names.len() {
                0 => None,
                count if count == points.len() => Some(format!("{variant} (everywhere)")),
                _ => Some(format!("{variant} ({})", names.join("; "))),
            }
        };
        let limited: Vec<_> = self.variants.iter().filter_map(describe).collect();
        if !limited.is_empty() {
            let (share, list) = (MAX_LOSS * 100.0, limited.join(", "));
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
            .variants
            .iter()
            .any(|it| in_kernel.contains(&it.contender()))
        {
            table.note(match self.basis {
                Basis::OnNics => {
                    "Softirqs and the kernel's threads run where Linux puts them, so its router \
                     and tunnels are not confined to one core."
                }
                _ => {
                    "The kernel routes on the sender's core, and is not confined to the gateway's."
                }
            });
        }
    }
}

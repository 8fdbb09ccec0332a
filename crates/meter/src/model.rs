//! The cost model: a core's rate is one over its cost for a packet, and a design's is that of its
//! slowest stage.

use serde::Serialize;

use crate::{Direction, Terms};

/// The driver's time to receive and send one packet through AF_XDP. It is assumed, since no physical NIC has
/// been measured: Karlsson and Töpel (2018) forward 22 Mpps on one core with i40e.
pub const ZERO_COPY_DRIVER_NS: f64 = 45.0;
/// The XDP program's time for an IPv4 packet to be encrypted, and for one to be decrypted. These are
/// for users who lack the privileges to measure it, and were measured on the CPU below.
pub const XDP_PROGRAM_NS: [f64; 2] = [29.0, 28.0];
pub const XDP_PROGRAM_CPU: &str = "AMD EPYC, Zen 5";

/// A threading design under the traffic that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Design {
    Single,
    /// One tunnel with one flow.
    Pipeline,
    /// The same, with the queue's interrupt on a core of its own, which is among the cores counted.
    PipelineWithIrqCore,
    AutoOneTunnel,
    /// Many equal tunnels with a flow each.
    AutoManyTunnels,
    Inline,
    /// One tunnel with many flows.
    Rss,
}

impl Design {
    pub const ALL: [Self; 7] = [
        Self::Single,
        Self::Pipeline,
        Self::PipelineWithIrqCore,
        Self::AutoOneTunnel,
        Self::AutoManyTunnels,
        Self::Inline,
        Self::Rss,
    ];

    /// The value of `threading`, and the traffic.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Single => ("single", "one tunnel"),
            Self::Pipeline => ("pipeline", "one tunnel"),
            Self::PipelineWithIrqCore => ("pipeline", "one tunnel, IRQ core"),
            Self::AutoOneTunnel => ("auto", "one tunnel"),
            Self::AutoManyTunnels => ("auto", "many tunnels, a flow each"),
            Self::Inline => ("inline", "many tunnels, a flow each"),
            Self::Rss => ("rss", "one tunnel, many flows"),
        }
    }
}

/// The largest cost on the threads that limit the rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// The driver and the XDP program.
    Driver,
    Lane,
    Cipher,
}

impl Limit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Driver => "driver",
            Self::Lane => "lane",
            Self::Cipher => "cipher",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub mpps: f64,
    pub limit: Limit,
}

impl Terms {
    /// For IP packets of `len` bytes. The driver runs on the lanes' cores, unless the design has a
    /// core for interrupts. `None` if the design cannot use so many cores, or so few.
    pub fn predict(
        &self,
        design: Design,
        len: usize,
        cores: usize,
        driver_ns: f64,
    ) -> Option<Prediction> {
        let (lane, batch, count) = (self.lane.at(len), self.batch.at(len), cores as f64);
        let share = if cores > 1 { self.core_share } else { 1.0 };
        let on_cores = |cores: f64, lane: f64, cipher: f64| {
            let costs = [
                (driver_ns, Limit::Driver),
                (lane, Limit::Lane),
                (cipher, Limit::Cipher),
            ];
            let largest = costs.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
            Prediction {
                mpps: 1e3 * cores / (driver_ns + lane + cipher),
                limit: largest.map_or(Limit::Cipher, |(_, limit)| limit),
            }
        };
        let by_cipher = |mpps| Prediction {
            mpps,
            limit: Limit::Cipher,
        };
        let slower = |a: Prediction, b: Prediction| if a.mpps < b.mpps { a } else { b };
        // These two were measured beside each other, so they have the core share in them.
        let lender = on_cores(1.0, self.lending_lane.at(len), 0.0);
        let helpers = 1e3 * (count - 1.0) / self.lent_batch.at(len);
        let mixed = lane + self.mixing.at(len);

        Some(match (design, cores) {
            (_, 2..) if !self.has_two_cores => return None,
            (Design::Single, 2..) | (Design::Pipeline, ..2) => return None,
            (Design::PipelineWithIrqCore, _) if cores < 3 => return None,
            (Design::Single | Design::AutoOneTunnel, 1) => on_cores(1.0, lane, batch),
            (Design::Pipeline, _) => slower(lender, by_cipher(helpers)),
            (Design::PipelineWithIrqCore, _) => [
                (1.0 / driver_ns, Limit::Driver),
                (1.0 / self.lending_lane.at(len), Limit::Lane),
                ((count - 2.0) / self.lent_batch.at(len), Limit::Cipher),
            ]
            .into_iter()
            .map(|(per_ns, limit)| Prediction {
                mpps: 1e3 * per_ns,
                limit,
            })
            .reduce(slower)?,
            // The lane fills the rest of its time with batches of its own.
            (Design::Single | Design::AutoOneTunnel, _) => {
                let own = batch / share;
                slower(
                    lender,
                    by_cipher((1e3 + helpers * own) / (1e3 / lender.mpps + own)),
                )
            }
            (Design::AutoManyTunnels, _) => on_cores(count * share, mixed, batch),
            (Design::Inline, _) => {
                let handed = self.hand_over.at(len) * (count - 1.0) / count;
                on_cores(count * share, mixed + handed, batch)
            }
            (Design::Rss, _) if self.direction == Direction::Decrypt => on_cores(1.0, lane, batch),
            (Design::Rss, _) => on_cores(count * share, lane, batch),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Line;

    #[test]
    fn a_design_runs_at_the_rate_of_its_slowest_stage() {
        let line = |ns, ns_per_byte| Line { ns, ns_per_byte };
        let terms = Terms {
            direction: Direction::Decrypt,
            lane: line(40.0, 0.0),
            batch: line(0.0, 0.4),
            mixing: line(50.0, 0.0),
            has_two_cores: true,
            lending_lane: line(40.0, 0.0),
            lent_batch: line(0.0, 0.5),
            hand_over: line(400.0, 0.0),
            core_share: 1.0,
        };
        for (design, cores, expected) in [
            (Design::Single, 1, Some((2.0, Limit::Cipher))),
            (Design::Single, 2, None),
            (Design::Pipeline, 1, None),
            (Design::Pipeline, 3, Some((4.0, Limit::Cipher))),
            (Design::Pipeline, 16, Some((10.0, Limit::Driver))),
            (Design::PipelineWithIrqCore, 2, None),
            (Design::PipelineWithIrqCore, 4, Some((4.0, Limit::Cipher))),
            (
                Design::PipelineWithIrqCore,
                16,
                Some((16.67, Limit::Driver)),
            ),
            (Design::AutoOneTunnel, 2, Some((3.6, Limit::Cipher))),
            (Design::AutoOneTunnel, 16, Some((10.0, Limit::Driver))),
            (Design::AutoManyTunnels, 11, Some((20.0, Limit::Cipher))),
            (Design::Inline, 8, Some((8.89, Limit::Lane))),
            (Design::Rss, 8, Some((2.0, Limit::Cipher))),
        ] {
            let predicted = terms.predict(design, 1000, cores, 60.0);
            let rounded = predicted.map(|it| ((it.mpps * 100.0).round() / 100.0, it.limit));
            assert_eq!(rounded, expected, "{design:?} on {cores}");
        }
    }
}

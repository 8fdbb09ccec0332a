//! Finds out what each lane and each peer costs, from the lanes' reports and load counters.

mod plan;

use std::time::Duration;

use rustc_hash::FxHashMap;
use tightwire_protocol::Instant;

use crate::{PeerRef, Work};
use plan::{BaseLoad, PeerLoad};

/// Twice the time between a lane's reports, so that each busy peer is in at least one.
const PERIOD: Duration = Duration::from_millis(100);
/// For this long a migrated peer does not return to the lane that receives its packets, and a
/// contended lane stays out of use. An idle lane cannot tell whether the contention is over.
const HOLD_DOWN: Duration = Duration::from_secs(2);
/// A lane is contended if it waits for its core for this share of the time.
const CONTENDED: f64 = 0.2;

/// What a packet costs its peer's lane beyond its bytes, and a lane that only hands it over, in
/// bytes of cipher work. `tightwire bench` gives 150 to 300 for the first.
const PACKET_COST: u64 = 200;
const HANDOVER_COST: u64 = 100;
/// Fewer packets say too little about where a peer's packets arrive.
const MIN_SAMPLE: u32 = 16;

/// A peer's packets, and the lane at which most of them arrive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    packets: u32,
    /// The lead of `lane` in Boyer and Moore's majority vote.
    lead: u32,
    lane: u8,
}

impl Demand {
    #[inline]
    pub fn note(&mut self, lane: u8, packets: usize) {
        let (packets, lead) = (packets as u32, packets as u32);
        self.add(Self {
            packets,
            lead,
            lane,
        });
    }

    #[inline]
    fn add(&mut self, other: Self) {
        self.packets = self.packets.saturating_add(other.packets);
        if other.lane == self.lane {
            self.lead = self.lead.saturating_add(other.lead);
        } else {
            if other.lead > self.lead {
                self.lane = other.lane;
            }
            self.lead = self.lead.abs_diff(other.lead);
        }
    }

    /// The lane that receives clearly most of the packets. TCP's data leads its acknowledgements by
    /// a little more than a quarter.
    fn rx_lane(self) -> Option<usize> {
        let is_clear = self.packets >= MIN_SAMPLE && self.lead >= self.packets / 4;
        is_clear.then_some(self.lane.into())
    }
}

/// A lane's totals.
#[derive(Clone, Copy, Default)]
pub(crate) struct LaneTimes {
    pub work: Work,
    pub waited: Duration,
}

pub(crate) struct Plan {
    pub moves: Vec<(PeerRef, usize)>,
    /// A bit for each lane.
    pub contended: u32,
}

pub(crate) struct Balancer {
    /// Each peer's packets and bytes since the last plan.
    demands: FxHashMap<PeerRef, (Demand, u64)>,
    planned_at: Instant,
    /// By lane, at the last plan.
    times: Vec<LaneTimes>,
    contended_until: Vec<Instant>,
    held_until: FxHashMap<PeerRef, Instant>,
}

impl Balancer {
    pub fn new(lanes: usize) -> Self {
        Self {
            demands: FxHashMap::default(),
            planned_at: Instant::default(),
            times: vec![LaneTimes::default(); lanes],
            contended_until: vec![Instant::default(); lanes],
            held_until: FxHashMap::default(),
        }
    }

    pub fn note(&mut self, peer: PeerRef, demand: Demand, bytes: u64) {
        let known = self.demands.entry(peer).or_default();
        known.0.add(demand);
        known.1 += bytes;
    }

    /// When the next plan is due. Without traffic there is none.
    pub fn due(&self) -> Option<Instant> {
        (!self.demands.is_empty()).then(|| self.planned_at + PERIOD)
    }

    pub fn plan(
        &mut self,
        now: Instant,
        times: Vec<LaneTimes>,
        owner: impl Fn(PeerRef) -> Option<usize>,
    ) -> Plan {
        self.held_until.retain(|_, at| now < *at);
        let load_of = |(peer, (demand, bytes)): (PeerRef, (Demand, u64))| {
            Some(PeerLoad {
                peer,
                lane: owner(peer)?,
                load: (bytes + u64::from(demand.packets) * PACKET_COST) as f64,
                rx_lane: (demand.rx_lane()).filter(|_| !self.held_until.contains_key(&peer)),
            })
        };
        let mut peers: Vec<_> = self.demands.drain().filter_map(load_of).collect();
        let base_loads: Vec<_> = (times.iter().enumerate())
            .map(|(lane, times)| self.attribute_load(now, lane, times, &mut peers))
            .collect();
        (self.planned_at, self.times) = (now, times);

        let bit = |(lane, base_load): (usize, &BaseLoad)| u32::from(base_load.is_contended) << lane;
        let contended = base_loads.iter().enumerate().map(bit).sum();
        let moves = plan::moves(&base_loads, peers);
        (self.held_until).extend(moves.iter().map(|&(peer, _)| (peer, now + HOLD_DOWN)));
        Plan { moves, contended }
    }

    /// Divides the lane's measured time among its peers, in proportion to their estimated costs.
    fn attribute_load(
        &mut self,
        now: Instant,
        lane: usize,
        times: &LaneTimes,
        all: &mut [PeerLoad],
    ) -> BaseLoad {
        let (period, before) = (
            now.saturating_duration_since(self.planned_at),
            self.times[lane],
        );
        let share = |now: Duration, then| now.saturating_sub(then).div_duration_f64(period);
        if share(times.waited, before.waited) > CONTENDED {
            self.contended_until[lane] = now + HOLD_DOWN;
        }
        let load = share(times.work.own_time, before.work.own_time).min(1.0);
        let handing = ((times.work.handed_over - before.work.handed_over) * HANDOVER_COST) as f64;
        let own = all.iter().filter(|peer| peer.lane == lane);
        let scale = load / (handing + own.map(|peer| peer.load).sum::<f64>()).max(1.0);
        let own = all.iter_mut().filter(|peer| peer.lane == lane);
        BaseLoad {
            load: (load - own.map(|peer| peer.rescale(scale)).sum::<f64>()).max(0.0),
            is_contended: now < self.contended_until[lane],
        }
    }
}

#[cfg(test)]
mod tests {
    use tightwire_protocol::PeerId;

    use super::*;
    use crate::TunnelId;

    const PEER: PeerRef = PeerRef {
        tunnel: TunnelId(0),
        peer: PeerId(0),
    };

    fn demand(runs: &[(u8, usize)]) -> Demand {
        let mut demand = Demand::default();
        (runs.iter()).for_each(|&(lane, packets)| demand.note(lane, packets));
        demand
    }

    #[test]
    fn a_peer_belongs_on_the_lane_where_most_of_its_packets_arrive() {
        assert_eq!(
            demand(&[(1, 20), (2, 64), (1, 20), (2, 20)]).rx_lane(),
            Some(2)
        );
        assert_eq!(demand(&[(1, 64), (2, 64), (3, 20)]).rx_lane(), None);
        assert_eq!(demand(&[(1, 15)]).rx_lane(), None);
    }

    #[test]
    fn a_lane_that_waits_for_its_core_is_left_and_tried_again_later() {
        let (mut balancer, mut now, mut owner) = (Balancer::new(2), Instant::default(), 0);
        let mut times = vec![LaneTimes::default(); 2];
        let mut history = Vec::new();
        for round in 0..30 {
            now += PERIOD;
            times[owner].work.own_time += PERIOD / 2;
            if round == 5 {
                times[0].waited += PERIOD / 3;
            }
            balancer.note(PEER, demand(&[(0, 1000)]), 1_000_000);
            let plan = balancer.plan(now, times.clone(), |_| Some(owner));
            assert_eq!(plan.contended, u32::from((5..25).contains(&round)));
            assert_eq!(balancer.due(), None);
            if let [(_, lane)] = plan.moves[..] {
                owner = lane;
                history.push((round, lane));
            }
        }
        assert_eq!(history, [(5, 1), (25, 0)]);
    }
}

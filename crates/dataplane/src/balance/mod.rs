//! Finds out what each lane and each peer costs, from the lanes' reports and gauges.

mod plan;

use std::time::Duration;

use rustc_hash::FxHashMap;
use tightwire_protocol::Instant;

use crate::{PeerRef, Work};
use plan::{Floor, Tenant};

/// Twice the time between a lane's reports, so that each busy peer has one.
const PERIOD: Duration = Duration::from_millis(100);
/// A peer that has moved does not go back to its packets' lane for so long, and a lane whose core
/// was taken stays out of use. Once it is idle, it cannot tell whether that is over.
const MEMORY: Duration = Duration::from_secs(2);
/// A lane that waits for its core for this share of the time has lost it to another process.
const CROWDED: f64 = 0.2;

/// What a packet costs its peer's lane beyond its bytes, and a lane that only hands it over, in
/// bytes of cipher work. `tightwire bench` gives 150 to 300 for the first.
const PACKET_COST: u64 = 200;
const HANDOVER_COST: u64 = 100;
/// Fewer say too little about where a peer's packets arrive.
const TELLING_PACKETS: u32 = 16;

/// A peer's packets, and the lane at which most of them arrive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    packets: u32,
    /// By how many that lane leads, in the majority vote of Boyer and Moore.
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

    /// A quarter is what TCP's data has over its acknowledgements, and a little less.
    fn home(self) -> Option<usize> {
        let is_clear = self.packets >= TELLING_PACKETS && self.lead >= self.packets / 4;
        is_clear.then_some(self.lane.into())
    }
}

/// A lane's totals.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    pub work: Work,
    pub waited: Duration,
}

pub(crate) struct Plan {
    pub moves: Vec<(PeerRef, usize)>,
    /// A bit for each lane.
    pub crowded: u32,
}

pub(crate) struct Balancer {
    /// Since the last plan, each with its bytes.
    demands: FxHashMap<PeerRef, (Demand, u64)>,
    planned_at: Instant,
    /// By lane, at the last plan.
    times: Vec<Times>,
    crowded_until: Vec<Instant>,
    settled_at: FxHashMap<PeerRef, Instant>,
}

impl Balancer {
    pub fn new(lanes: usize) -> Self {
        Self {
            demands: FxHashMap::default(),
            planned_at: Instant::default(),
            times: vec![Times::default(); lanes],
            crowded_until: vec![Instant::default(); lanes],
            settled_at: FxHashMap::default(),
        }
    }

    pub fn note(&mut self, peer: PeerRef, demand: Demand, bytes: u64) {
        let known = self.demands.entry(peer).or_default();
        known.0.add(demand);
        known.1 += bytes;
    }

    /// Never without traffic.
    pub fn due(&self) -> Option<Instant> {
        (!self.demands.is_empty()).then(|| self.planned_at + PERIOD)
    }

    pub fn plan(
        &mut self,
        now: Instant,
        times: Vec<Times>,
        owner: impl Fn(PeerRef) -> Option<usize>,
    ) -> Plan {
        self.settled_at.retain(|_, at| now < *at);
        let tenant = |(peer, (demand, bytes)): (PeerRef, (Demand, u64))| {
            Some(Tenant {
                peer,
                lane: owner(peer)?,
                load: (bytes + u64::from(demand.packets) * PACKET_COST) as f64,
                home: (demand.home()).filter(|_| !self.settled_at.contains_key(&peer)),
            })
        };
        let mut tenants: Vec<_> = self.demands.drain().filter_map(tenant).collect();
        let floors: Vec<_> = (times.iter().enumerate())
            .map(|(lane, times)| self.survey(now, lane, times, &mut tenants))
            .collect();
        (self.planned_at, self.times) = (now, times);

        let bit = |(lane, floor): (usize, &Floor)| u32::from(floor.is_crowded) << lane;
        let crowded = floors.iter().enumerate().map(bit).sum();
        let moves = plan::moves(&floors, tenants);
        (self.settled_at).extend(moves.iter().map(|&(peer, _)| (peer, now + MEMORY)));
        Plan { moves, crowded }
    }

    /// Divides the lane's time among its tenants, by the costs that they have as their loads.
    fn survey(&mut self, now: Instant, lane: usize, times: &Times, all: &mut [Tenant]) -> Floor {
        let (period, before) = (
            now.saturating_duration_since(self.planned_at),
            self.times[lane],
        );
        let share = |now: Duration, then| now.saturating_sub(then).div_duration_f64(period);
        if share(times.waited, before.waited) > CROWDED {
            self.crowded_until[lane] = now + MEMORY;
        }
        let load = share(times.work.own_time, before.work.own_time).min(1.0);
        let handing = ((times.work.handed_over - before.work.handed_over) * HANDOVER_COST) as f64;
        let own = all.iter().filter(|tenant| tenant.lane == lane);
        let scale = load / (handing + own.map(|tenant| tenant.load).sum::<f64>()).max(1.0);
        let own = all.iter_mut().filter(|tenant| tenant.lane == lane);
        Floor {
            load: (load - own.map(|tenant| tenant.rescale(scale)).sum::<f64>()).max(0.0),
            is_crowded: now < self.crowded_until[lane],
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
    fn a_peer_is_at_home_where_most_of_its_packets_arrive() {
        assert_eq!(
            demand(&[(1, 20), (2, 64), (1, 20), (2, 20)]).home(),
            Some(2)
        );
        assert_eq!(demand(&[(1, 64), (2, 64), (3, 20)]).home(), None);
        assert_eq!(demand(&[(1, 15)]).home(), None);
    }

    #[test]
    fn a_lane_that_waits_for_its_core_is_left_and_tried_again_later() {
        let (mut balancer, mut now, mut owner) = (Balancer::new(2), Instant::default(), 0);
        let mut times = vec![Times::default(); 2];
        let mut history = Vec::new();
        for round in 0..30 {
            now += PERIOD;
            times[owner].work.own_time += PERIOD / 2;
            if round == 5 {
                times[0].waited += PERIOD / 3;
            }
            balancer.note(PEER, demand(&[(0, 1000)]), 1_000_000);
            let plan = balancer.plan(now, times.clone(), |_| Some(owner));
            assert_eq!(plan.crowded, u32::from((5..25).contains(&round)));
            assert_eq!(balancer.due(), None);
            if let [(_, lane)] = plan.moves[..] {
                owner = lane;
                history.push((round, lane));
            }
        }
        assert_eq!(history, [(5, 1), (25, 0)]);
    }
}

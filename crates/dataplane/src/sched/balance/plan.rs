//! Chooses the peers to migrate. Loads are shares of one core.
//!
//! A peer is best off on the lane at which its packets arrive, and leaves only to relieve that
//! lane. The thresholds for returning lie well within those for leaving, so that no peer flaps.

use crate::PeerRef;

/// A lane sheds peers above this load, if another has less by more than the gap.
const HOT: f64 = 0.75;
const WIDE_GAP: f64 = 0.25;
/// A lane takes peers back up to this load, or while their old lane is left with almost as much.
const COOL: f64 = 0.5;
const NARROW_GAP: f64 = 0.15;
/// Moving a peer above this share of a gap would only reverse the gap. Lending serves such a peer.
const MOVABLE: f64 = 0.6;
const IMMOVABLE: f64 = 0.7;
/// A lighter peer gains too little from its receiving lane to be worth a migration.
const NOTICEABLE: f64 = 0.01;
/// The limit for one plan, since all packets of migrating peers are held.
const MAX_MOVES: usize = 1024;
/// Peers that swap lanes return a few at a time, so that neither lane overheats.
const AFFINITY_PASSES: usize = 16;

/// A lane's load without its peers.
pub(super) struct BaseLoad {
    pub load: f64,
    pub is_contended: bool,
}

pub(super) struct PeerLoad {
    pub peer: PeerRef,
    pub lane: usize,
    pub load: f64,
    pub rx_lane: Option<usize>,
}

impl PeerLoad {
    pub(crate) fn rescale(&mut self, scale: f64) -> f64 {
        self.load *= scale;
        self.load
    }
}

struct Planner {
    /// By lane.
    loads: Vec<f64>,
    /// The peers that have not moved yet, heaviest first.
    peers: Vec<PeerLoad>,
    moves: Vec<(PeerRef, usize)>,
}

pub(super) fn moves(base_loads: &[BaseLoad], mut peers: Vec<PeerLoad>) -> Vec<(PeerRef, usize)> {
    // Another process on the lane's core counts as a full load.
    let base = |base_load: &BaseLoad| base_load.load + f64::from(u8::from(base_load.is_contended));
    let mut loads: Vec<_> = base_loads.iter().map(base).collect();
    peers.iter().for_each(|it| loads[it.lane] += it.load);
    peers.sort_by(|a, b| b.load.total_cmp(&a.load));
    let mut planner = Planner {
        loads,
        peers,
        moves: Vec::new(),
    };
    let relief = |loads: &[f64], it: &PeerLoad| relief(base_loads, loads, it);
    // Peers that are not on their receiving lane anyway go first.
    planner.pass(|loads, it| relief(loads, it).filter(|_| it.rx_lane != Some(it.lane)));
    planner.pass(relief);
    let affinity = |loads: &[f64], it: &PeerLoad| {
        affinity(loads, it).filter(|&to| !base_loads[to].is_contended)
    };
    for _ in 0..AFFINITY_PASSES {
        planner.pass(affinity);
    }
    planner.moves
}

impl Planner {
    fn pass(&mut self, destination: impl Fn(&[f64], &PeerLoad) -> Option<usize>) {
        self.peers.retain(|peer| {
            let lane = destination(&self.loads, peer).filter(|_| self.moves.len() < MAX_MOVES);
            if let Some(lane) = lane {
                self.loads[peer.lane] -= peer.load;
                self.loads[lane] += peer.load;
                self.moves.push((peer.peer, lane));
            }
            lane.is_none()
        });
    }
}

fn relief(base_loads: &[BaseLoad], loads: &[f64], peer: &PeerLoad) -> Option<usize> {
    let load = Some(loads[peer.lane]).filter(|&load| load > HOT)?;
    let lanes = (0..loads.len()).filter(|&lane| !base_loads[lane].is_contended);
    let coolest = lanes.min_by(|&a, &b| loads[a].total_cmp(&loads[b]))?;
    let gap = load - loads[coolest];
    let evens = gap > WIDE_GAP && peer.load <= MOVABLE * gap;
    (evens || base_loads[peer.lane].is_contended).then_some(coolest)
}

fn affinity(loads: &[f64], peer: &PeerLoad) -> Option<usize> {
    let rx_lane = peer
        .rx_lane
        .filter(|&rx_lane| rx_lane != peer.lane && peer.load >= NOTICEABLE)?;
    let load = loads[rx_lane] + peer.load;
    let gap = load - (loads[peer.lane] - peer.load);
    (load <= COOL || gap <= NARROW_GAP || peer.load > IMMOVABLE * gap).then_some(rx_lane)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use tightwire_protocol::PeerId;

    use super::*;
    use crate::TunnelId;

    /// A peer's lane, its load, and the lane that receives its packets.
    type Peer = (usize, f64, Option<usize>);

    /// Carries out one plan, and returns how many peers moved.
    fn apply(base_loads: &[f64], contended: Option<usize>, peers: &mut [Peer]) -> usize {
        let base_load = |(lane, &load)| BaseLoad {
            load,
            is_contended: contended == Some(lane),
        };
        let peer = |(&(lane, load, rx_lane), number)| PeerLoad {
            peer: PeerRef {
                tunnel: TunnelId(0),
                peer: PeerId(number),
            },
            lane,
            load,
            rx_lane,
        };
        let base_loads: Vec<_> = base_loads.iter().enumerate().map(base_load).collect();
        let moves = moves(&base_loads, peers.iter().zip(0..).map(peer).collect());
        (moves.iter()).for_each(|&(id, lane)| peers[id.peer.0 as usize].0 = lane);
        moves.len()
    }

    fn on_lane(peers: &[Peer], lane: usize) -> usize {
        peers.iter().filter(|peer| peer.0 == lane).count()
    }

    #[test]
    fn a_full_lane_shares_its_peers_and_a_cool_one_keeps_them() {
        let mut peers = [(0, 1.0 / 32.0, Some(0)); 32];
        assert_eq!(apply(&[0.0; 2], None, &mut peers[..20]), 0);
        apply(&[0.0; 2], None, &mut peers);
        assert_eq!(on_lane(&peers, 1), 8);
    }

    #[test]
    fn a_heavy_peer_stays_on_its_receiving_lane_and_the_light_ones_leave_it() {
        let mut peers = [(0, 0.9, Some(0)), (0, 0.05, Some(0)), (0, 0.05, None)];
        apply(&[0.0; 2], None, &mut peers);
        assert_eq!(peers.map(|peer| peer.0), [0, 1, 1]);

        let mut peers = [(0, 1.0, Some(1))];
        assert_eq!(
            [(); 2].map(|()| apply(&[0.0, 0.3], None, &mut peers)),
            [1, 0]
        );
    }

    #[test]
    fn peers_on_full_lanes_swap_to_reach_their_receiving_lanes() {
        let mut peers: Vec<_> = (0..32)
            .map(|it| (it / 16, 1.0 / 16.0, Some(it % 2)))
            .collect();
        apply(&[0.0; 2], None, &mut peers);
        assert!(peers.iter().all(|peer| peer.2 == Some(peer.0)));
    }

    #[test]
    fn a_contended_lane_is_emptied() {
        let mut peers = [(1, 1.0, Some(1)), (1, 0.01, Some(1)), (0, 0.6, Some(1))];
        apply(&[0.0; 2], Some(1), &mut peers);
        assert_eq!(on_lane(&peers, 1), 0);
    }

    #[test]
    fn any_steady_load_comes_to_rest() {
        let mut random = StdRng::seed_from_u64(1);
        for case in 0..500 {
            let (lanes, count) = (random.random_range(2..9), random.random_range(1..60));
            let base_loads: Vec<_> = (0..lanes).map(|_| random.random_range(0.0..0.3)).collect();
            let most = random.random_range(0.1..2.0) * lanes as f64 / count as f64;
            let peer = |_| {
                let [lane, rx_lane] = [(); 2].map(|()| random.random_range(0..lanes));
                (lane, random.random_range(0.0..most), Some(rx_lane))
            };
            let mut peers: Vec<_> = (0..count).map(peer).collect();
            let rounds = (0..50).take_while(|_| apply(&base_loads, None, &mut peers) > 0);
            assert!(rounds.count() < 50, "case {case}: {base_loads:?} {peers:?}");
        }
    }
}

//! Chooses the peers to move. Loads are shares of one core.
//!
//! A peer is best off on the lane at which its packets arrive, and leaves that only to relieve it.
//! The bounds for going home lie well within those for leaving, so that no peer goes to and fro.

use crate::PeerRef;

/// A lane sheds peers above this load, if another has less by more than the gap.
const HOT: f64 = 0.75;
const WIDE_GAP: f64 = 0.25;
/// It takes peers back up to this load, or while their old lane is left with almost as much.
const COOL: f64 = 0.5;
const NARROW_GAP: f64 = 0.15;
/// A peer above this share of a gap would only turn it around. Lending serves such a one.
const MOVABLE: f64 = 0.6;
const IMMOVABLE: f64 = 0.7;
/// A lighter peer gains too little at home for the trouble of a move.
const NOTICEABLE: f64 = 0.01;
/// In one plan. All their packets are held back while they move.
const MAX_MOVES: usize = 1024;
/// Peers that change places go home in turns.
const HOMING_PASSES: usize = 16;

/// A lane without its peers.
pub(super) struct Floor {
    pub load: f64,
    pub is_crowded: bool,
}

pub(super) struct Tenant {
    pub peer: PeerRef,
    pub lane: usize,
    pub load: f64,
    pub home: Option<usize>,
}

impl Tenant {
    pub(crate) fn rescale(&mut self, scale: f64) -> f64 {
        self.load *= scale;
        self.load
    }
}

struct Planner {
    /// By lane.
    loads: Vec<f64>,
    /// Those that have not moved yet, heaviest first.
    tenants: Vec<Tenant>,
    moves: Vec<(PeerRef, usize)>,
}

pub(super) fn moves(floors: &[Floor], mut tenants: Vec<Tenant>) -> Vec<(PeerRef, usize)> {
    // Whoever has taken a core counts as a full load.
    let base = |floor: &Floor| floor.load + f64::from(u8::from(floor.is_crowded));
    let mut loads: Vec<_> = floors.iter().map(base).collect();
    tenants.iter().for_each(|it| loads[it.lane] += it.load);
    tenants.sort_by(|a, b| b.load.total_cmp(&a.load));
    let mut planner = Planner {
        loads,
        tenants,
        moves: Vec::new(),
    };
    let relief = |loads: &[f64], it: &Tenant| relief(floors, loads, it);
    // Those that are not at home anyway go first.
    planner.pass(|loads, it| relief(loads, it).filter(|_| it.home != Some(it.lane)));
    planner.pass(relief);
    let homing =
        |loads: &[f64], it: &Tenant| homing(loads, it).filter(|&to| !floors[to].is_crowded);
    for _ in 0..HOMING_PASSES {
        planner.pass(homing);
    }
    planner.moves
}

impl Planner {
    fn pass(&mut self, destination: impl Fn(&[f64], &Tenant) -> Option<usize>) {
        self.tenants.retain(|tenant| {
            let lane = destination(&self.loads, tenant).filter(|_| self.moves.len() < MAX_MOVES);
            if let Some(lane) = lane {
                self.loads[tenant.lane] -= tenant.load;
                self.loads[lane] += tenant.load;
                self.moves.push((tenant.peer, lane));
            }
            lane.is_none()
        });
    }
}

fn relief(floors: &[Floor], loads: &[f64], tenant: &Tenant) -> Option<usize> {
    let load = Some(loads[tenant.lane]).filter(|&load| load > HOT)?;
    let lanes = (0..loads.len()).filter(|&lane| !floors[lane].is_crowded);
    let coolest = lanes.min_by(|&a, &b| loads[a].total_cmp(&loads[b]))?;
    let gap = load - loads[coolest];
    let evens = gap > WIDE_GAP && tenant.load <= MOVABLE * gap;
    (evens || floors[tenant.lane].is_crowded).then_some(coolest)
}

fn homing(loads: &[f64], tenant: &Tenant) -> Option<usize> {
    let home = tenant
        .home
        .filter(|&home| home != tenant.lane && tenant.load >= NOTICEABLE)?;
    let load = loads[home] + tenant.load;
    let gap = load - (loads[tenant.lane] - tenant.load);
    (load <= COOL || gap <= NARROW_GAP || tenant.load > IMMOVABLE * gap).then_some(home)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use tightwire_protocol::PeerId;

    use super::*;
    use crate::TunnelId;

    /// A lane, a load and a home.
    type Peer = (usize, f64, Option<usize>);

    /// Carries out one plan, and returns how many peers moved.
    fn apply(floors: &[f64], crowded: Option<usize>, peers: &mut [Peer]) -> usize {
        let floor = |(lane, &load)| Floor {
            load,
            is_crowded: crowded == Some(lane),
        };
        let tenant = |(&(lane, load, home), number)| Tenant {
            peer: PeerRef {
                tunnel: TunnelId(0),
                peer: PeerId(number),
            },
            lane,
            load,
            home,
        };
        let floors: Vec<_> = floors.iter().enumerate().map(floor).collect();
        let moves = moves(&floors, peers.iter().zip(0..).map(tenant).collect());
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
    fn a_heavy_peer_stays_at_home_and_the_light_ones_leave_it() {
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
    fn peers_on_full_lanes_change_places_to_get_home() {
        let mut peers: Vec<_> = (0..32)
            .map(|it| (it / 16, 1.0 / 16.0, Some(it % 2)))
            .collect();
        apply(&[0.0; 2], None, &mut peers);
        assert!(peers.iter().all(|peer| peer.2 == Some(peer.0)));
    }

    #[test]
    fn a_crowded_lane_is_emptied() {
        let mut peers = [(1, 1.0, Some(1)), (1, 0.01, Some(1)), (0, 0.6, Some(1))];
        apply(&[0.0; 2], Some(1), &mut peers);
        assert_eq!(on_lane(&peers, 1), 0);
    }

    #[test]
    fn any_steady_load_comes_to_rest() {
        let mut random = StdRng::seed_from_u64(1);
        for case in 0..500 {
            let (lanes, count) = (random.random_range(2..9), random.random_range(1..60));
            let floors: Vec<_> = (0..lanes).map(|_| random.random_range(0.0..0.3)).collect();
            let most = random.random_range(0.1..2.0) * lanes as f64 / count as f64;
            let peer = |_| {
                let [lane, home] = [(); 2].map(|()| random.random_range(0..lanes));
                (lane, random.random_range(0.0..most), Some(home))
            };
            let mut peers: Vec<_> = (0..count).map(peer).collect();
            let rounds = (0..50).take_while(|_| apply(&floors, None, &mut peers) > 0);
            assert!(rounds.count() < 50, "case {case}: {floors:?} {peers:?}");
        }
    }
}

//! Puts lanes, workers and the control thread's handle together.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use crossbeam::channel;
use crossbeam::sync::Parker;
use tightwire_packet::PrefixTable;
use tightwire_protocol::PeerId;

use crate::boards::Boards;
use crate::crew::Crew;
use crate::doorbell::Doorbell;
use crate::lane::{Links, Reporter, Seat, Tunnels};
use crate::messages::QUEUE_LEN;
use crate::policy::{Policy, Rules};
use crate::roster::Roster;
use crate::team::Team;
use crate::worker::waker_of;
use crate::{Lane, Lanes, MAX_LANES, Pools, Ports, Threads, TunnelId, Worker, handoff};

/// What a lane knows of a tunnel from the start.
#[derive(Default)]
pub struct TunnelSetup {
    pub mtu: u16,
    pub clamp_mss: bool,
    /// They are numbered from zero. [`Lanes::add_peer`] adds more.
    pub peers: usize,
    pub allowed_ips: PrefixTable<PeerId>,
}

impl TunnelSetup {
    fn into_rules(self) -> Rules {
        Rules {
            mtu: self.mtu,
            clamp_mss: self.clamp_mss,
            allowed_ips: Arc::new(self.allowed_ips),
        }
    }
}

/// Each lane and each worker wants a thread; the handle stays with the control thread.
pub struct Engine<P> {
    pub lanes: Vec<Lane<P>>,
    pub workers: Vec<Worker>,
    pub handle: Lanes,
}

impl<P: Ports> Engine<P> {
    /// `equipment` has an entry for each lane. `control` is woken when the handle has reports.
    pub fn new(
        threads: Threads,
        equipment: Vec<(P, Pools)>,
        tunnels: Vec<TunnelSetup>,
        control: Waker,
    ) -> Self {
        assert!((1..=MAX_LANES).contains(&threads.lanes) && equipment.len() == threads.lanes);
        let parkers: Vec<_> = (0..threads.workers).map(|_| Parker::new()).collect();
        let wakers = equipment.iter().map(|(ports, _)| ports.waker());
        let team = Arc::new(team(threads, wakers.chain(parkers.iter().map(waker_of))));

        let has_queue = |(lane, (ports, _)): &(usize, &(P, Pools))| {
            ports.tx_queues().iter().any(|outlet| outlet.lane == *lane)
        };
        let receivers = equipment.iter().enumerate().filter(has_queue).count();
        let mut roster = Roster::new(threads, receivers, tunnels.len());
        let peers: Vec<_> = tunnels.iter().map(|tunnel| tunnel.peers).collect();
        let mut policy = Policy {
            tunnels: tunnels.into_iter().map(TunnelSetup::into_rules).collect(),
            ..Policy::default()
        };
        policy.weigh_tables();

        // A lane that has seen room among the first `QUEUE_LEN` is sure to find some.
        let (send_report, reports) = channel::bounded(QUEUE_LEN + threads.lanes);
        let rings = (handoff::mesh(threads.lanes).into_iter()).zip(handoff::mesh(threads.lanes));
        let (mut lanes, mut queues) = (Vec::new(), Vec::new());
        for ((ports, pools), (parcels, departures)) in equipment.into_iter().zip(rings) {
            let (queue, orders) = channel::bounded(QUEUE_LEN);
            let links = Links {
                team: Arc::clone(&team),
                number: lanes.len(),
                orders,
                reporter: Reporter::new(send_report.clone(), control.clone()),
                parcels,
                departures,
            };
            let tunnels = Tunnels::new(peers.len());
            lanes.push(Lane::new(ports, pools, tunnels, policy.clone(), links));
            queues.push(queue);
        }
        for (&peers, tunnel) in peers.iter().zip((0..).map(TunnelId)) {
            for _ in 0..peers {
                let seats = Seat::for_lanes(threads, roster.extend(tunnel).1);
                (lanes.iter_mut().zip(seats)).for_each(|(lane, seat)| lane.add_seat(tunnel, seat));
            }
        }
        let worker = |(parker, thread)| Worker::new(Arc::clone(&team), thread, parker);
        Self {
            lanes,
            workers: (parkers.into_iter().zip(threads.lanes..).map(worker)).collect(),
            handle: Lanes::new(team, queues, reports, roster),
        }
    }
}

fn team(threads: Threads, wakers: impl Iterator<Item = Waker>) -> Team {
    let doorbells: Vec<_> = wakers.map(Doorbell::new).collect();
    Team {
        threads,
        gauges: doorbells.iter().map(|_| Default::default()).collect(),
        boards: Boards::new(threads.lanes, Crew::batches(threads), doorbells),
        staging: Mutex::default(),
    }
}

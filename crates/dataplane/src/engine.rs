//! Builds the lanes, the workers and the control thread's handle.

use std::sync::Arc;
use std::task::Waker;

use crossbeam::channel;
use crossbeam::sync::Parker;
use tightwire_packet::PrefixTable;
use tightwire_protocol::PeerId;

use crate::control::{ControlReceiver, QUEUE_LEN};
use crate::flow::SharedFlows;
use crate::forward::{Tables, TunnelSettings};
use crate::pipeline::{Io, PeerSlot, Peers, Pipeline, Reporter, Steering, Tx};
use crate::sched::{Assignment, CryptoScheduler, LoadMeter, Shared, mesh, waker_of};
use crate::{Lane, Lanes, MAX_LANES, Pools, Ports, Threads, TunnelId, Worker};

/// What the lanes know of a tunnel from the start.
#[derive(Default)]
pub struct TunnelSetup {
    pub mtu: u16,
    pub clamp_mss: bool,
    /// The peers are numbered from zero. [`Lanes::add_peer`] adds more.
    pub peers: usize,
    pub allowed_ips: PrefixTable<PeerId>,
}

/// Each lane and each worker needs a thread. The handle stays with the control thread.
pub struct Engine<P> {
    pub lanes: Vec<Lane<P>>,
    pub workers: Vec<Worker>,
    pub handle: Lanes,
}

impl<P: Ports> Engine<P> {
    /// `io` has an entry for each lane. `control` is woken when the handle has to be polled.
    pub fn new(
        threads: Threads,
        io: Vec<(P, Pools)>,
        tunnels: Vec<TunnelSetup>,
        control: Waker,
    ) -> Self {
        assert!((1..=MAX_LANES).contains(&threads.lanes) && io.len() == threads.lanes);
        let parkers: Vec<_> = (0..threads.workers).map(|_| Parker::new()).collect();
        let wakers = (io.iter().map(|it| it.0.waker())).chain(parkers.iter().map(waker_of));
        let shared = Arc::new(Shared::new(threads, wakers));

        let has_queue = |&lane: &usize| io[lane].0.tx_queues().iter().any(|it| it.lane == lane);
        let receivers = (0..threads.lanes).filter(has_queue).count();
        let mut assignment = Assignment::new(threads, receivers, tunnels.len());
        let peers: Vec<_> = tunnels.iter().map(|tunnel| tunnel.peers).collect();
        let settings = tunnels.into_iter().map(|it| TunnelSettings {
            mtu: it.mtu,
            clamp_mss: it.clamp_mss,
            allowed_ips: Arc::new(it.allowed_ips),
        });
        let flows = SharedFlows::default();
        let tables = Tables::new(settings.collect(), flows.clone());

        // With one extra place for each lane, a lane that has seen room is sure to find some.
        let (report, reports) = channel::bounded(QUEUE_LEN + threads.lanes);
        let rings = mesh(threads.lanes).into_iter().zip(mesh(threads.lanes));
        let mut pipelines = Vec::new();
        for (lane, ((ports, pools), (to_owner, to_queue))) in io.into_iter().zip(rings).enumerate()
        {
            let reporter = Reporter::new(report.clone(), control.clone());
            pipelines.push(Pipeline {
                io: Io::new(ports, pools),
                overload: Default::default(),
                steering: Steering::new(shared.clone(), lane, peers.len(), to_owner),
                peers: Peers::new(shared.clone(), lane, peers.len(), reporter),
                crypto: CryptoScheduler::new(shared.clone(), lane),
                tables: tables.clone(),
                tx: Tx::new(shared.clone(), lane, peers.len(), to_queue),
                taps: Default::default(),
                is_draining: false,
            });
        }
        for (&peers, tunnel) in peers.iter().zip((0..).map(TunnelId)) {
            for _ in 0..peers {
                let slots = PeerSlot::for_lanes(threads, assignment.extend(tunnel).1);
                for (lane, (owner, slot)) in pipelines.iter_mut().zip(slots) {
                    lane.add_peer(tunnel, owner, slot);
                }
            }
        }

        let (retire, retired) = channel::unbounded();
        let lane = |(number, pipeline)| {
            let (queue, messages) = channel::bounded(QUEUE_LEN);
            let receiver = ControlReceiver::new(messages, retire.clone(), control.clone());
            let load = LoadMeter::new(shared.clone(), number);
            (Lane::new(pipeline, receiver, load), queue)
        };
        let (lanes, queues) = pipelines.into_iter().enumerate().map(lane).unzip();
        let worker = |(parker, thread)| Worker::new(shared.clone(), thread, parker);
        Self {
            lanes,
            workers: (parkers.into_iter().zip(threads.lanes..).map(worker)).collect(),
            handle: Lanes::new(shared, queues, (reports, retired), assignment, flows),
        }
    }
}

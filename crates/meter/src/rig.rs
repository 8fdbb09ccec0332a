//! An engine under a workload.

use std::sync::Arc;
use std::task::Waker;
use std::time::{self, Duration};

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_dataplane::geometry::{FRAME_SIZE, RX_RING, umem_frames};
use tightwire_dataplane::{
    BATCH, Engine, Frame, Ingress, Ownership, Pools, RxPacket, Threads, TxQueue, Update,
};
use tightwire_packet::{Transport, ethernet};
use tightwire_protocol::Instant;
use tightwire_protocol::data::{HEADER_LEN, Header, padded_len};
use tightwire_sys::prefer_huge_pages;

use crate::check::Checker;
use crate::network::{HEADERS, MTU, RemotePeer, TTL, local_index, write_outer, write_packet};
use crate::threads::{Burst, Timeline};
use crate::wire::Wire;
use crate::workload::PacketSpec;
use crate::{Direction, Workload};

/// Four receive rings. That is long enough for its start and end, when some threads idle, to
/// weigh little.
pub const BURST: usize = 4 * RX_RING;
/// Time for three of the balancer's plans, on the engine's clock, which runs only during bursts.
const BALANCING: Duration = Duration::from_millis(320);
const OFFLOADED: Ingress = Ingress::PortOffloaded { virtual_nic: false };

/// What became of one burst.
pub struct Outcome {
    pub delivered: usize,
    pub reordered: usize,
    /// The time until the last packet had left.
    pub elapsed: Duration,
    /// By thread.
    pub busy: Vec<Duration>,
    /// From each packet's packet until it left, shortest first. Empty unless the burst was paced.
    pub latencies: Vec<Duration>,
    /// The first lane's rate during the second half of a paced burst's slots. At twice what the
    /// lane can take, its ring is full all that time.
    pub steady_mpps: Option<f64>,
}

impl Outcome {
    pub fn mpps(&self) -> f64 {
        self.delivered as f64 / self.elapsed.as_secs_f64() / 1e6
    }

    /// A thread's time for each packet of the burst.
    pub fn busy_ns(&self, thread: usize) -> f64 {
        self.busy[thread].as_nanos() as f64 / self.delivered as f64
    }
}

/// Nanoseconds for each packet, all on one core.
#[derive(Clone, Copy)]
pub struct Stages {
    /// The lane's stages before the cipher: receiving, classifying and assigning keys.
    pub before: f64,
    /// The cipher, with the outer headers.
    pub batch: f64,
    /// The lane's stages after the cipher: the replay check, forwarding and sending.
    pub after: f64,
}

pub struct Rig {
    workload: Workload,
    engine: Engine<Wire>,
    queues: usize,
    remote_peers: Vec<RemotePeer>,
    /// The packets of the current burst.
    specs: Vec<PacketSpec>,
    /// The packets drawn so far. As TCP's sequence number, this advances in every flow.
    drawn: u32,
    now: Instant,
    random: StdRng,
    cipher: Cipher,
}

impl Rig {
    /// Returns a rig whose caches are warm, and whose peers are on the lanes where they will stay.
    pub fn new(threads: Threads, workload: Workload) -> Result<Self> {
        let queues = workload.queues.unwrap_or(threads.lanes);
        let mut pools = Pools::for_lanes(threads.lanes);
        let umem = pools.add_on_heap(FRAME_SIZE, umem_frames(0, (queues + 1) * BURST, threads));
        let io_of = |(number, pools)| {
            let lane = Threads::sending_queue(number, queues);
            let fill_level = BURST * usize::from(lane == number);
            (Wire::new(TxQueue { lane, umem }, fill_level, BURST), pools)
        };
        let io = pools
            .split(threads.lanes)
            .into_iter()
            .enumerate()
            .map(io_of);
        let (tunnels, control) = (workload.tunnel_setups(), Waker::noop().clone());
        let mut rig = Self {
            engine: Engine::new(threads, io.collect(), tunnels, control),
            queues,
            remote_peers: (0..workload.peers).map(RemotePeer::new).collect(),
            specs: Vec::new(),
            drawn: 0,
            now: Instant::default(),
            random: StdRng::seed_from_u64(1),
            cipher: Cipher::new(),
            workload,
        };
        rig.connect();
        if rig.workload.offloaded.is_some() {
            rig.offload()?;
        }
        let may_move = threads.ownership == Ownership::Balanced && queues > 1;
        let settled = rig.now + BALANCING * u32::from(may_move && rig.workload.peers > 1);
        for _ in 0..4 {
            rig.burst()?;
        }
        while rig.now < settled {
            rig.burst()?;
        }
        Ok(rig)
    }

    /// All packets wait from the start. Fails unless each arrives, intact and in order.
    pub fn burst(&mut self) -> Result<Outcome> {
        let outcome = self.run_burst(None)?;
        let is_whole = (outcome.delivered, outcome.reordered) == (BURST, 0);
        ensure!(
            is_whole,
            "a burst came out late, incomplete or out of order"
        );
        Ok(outcome)
    }

    /// The packets arrive evenly at this rate, in rings of the real size.
    pub fn paced_burst(&mut self, mpps: f64) -> Result<Outcome> {
        self.run_burst(Some(1e-6 / mpps))
    }

    /// Times the stages of a pipeline with one lane, by running them in turn on the calling thread.
    pub fn stages(&mut self) -> Result<Stages> {
        self.offer(None);
        let (lane, worker) = (&mut self.engine.lanes[0], &mut self.engine.workers[0]);
        let mut times = [Duration::ZERO; 3];
        for stage in (0..3).cycle().take(3 * BURST / BATCH) {
            lane.ports_and_pools().0.is_halted = stage > 0;
            let start = time::Instant::now();
            match stage {
                1 => worker.poll(),
                _ => lane.poll(self.now),
            };
            times[stage] += start.elapsed();
        }
        lane.ports_and_pools().0.is_halted = false;
        ensure!(
            self.collect_output()?.0[0].len() == BURST,
            "packets are missing"
        );
        let [before, batch, after] = times.map(|time| time.as_nanos() as f64 / BURST as f64);
        Ok(Stages {
            before,
            batch,
            after,
        })
    }

    fn connect(&mut self) {
        let forwarding_table = Arc::new(self.workload.forwarding_table());
        self.engine
            .handle
            .send(Update::ForwardingTable(forwarding_table));
        for peer in 0..self.workload.peers {
            self.workload.connect(&self.engine.handle, self.now, peer);
            self.settle();
        }
    }

    /// Offloads all flows, and lets the lanes learn the windows of TCP.
    fn offload(&mut self) -> Result<()> {
        let writer = (self.engine.handle).take_flow_writer(
            self.random.random(),
            Waker::noop().clone(),
            prefer_huge_pages,
        );
        let mut writer = writer.context("the flow table has a writer already")?;
        let flows = self.workload.offload(&mut writer)?;
        if self.workload.offloaded != Some(Transport::Tcp) {
            return Ok(());
        }
        for flows in flows.chunks(BATCH) {
            let wire = self.engine.lanes[0].ports_and_pools().0;
            for &(_, tunnel, [original, reply]) in flows {
                // The segments from the far host need no peer, because the tracker comes first.
                for tuple in [original, reply, original] {
                    let mut frame = wire.fill.pop_front().context("the fill ring is empty")?;
                    frame.grow_back(ethernet::HEADER_LEN + self.workload.lengths[0]);
                    write_packet(tuple, TTL, 0, 0, &mut frame);
                    let ingress = OFFLOADED;
                    wire.ring.push_back(RxPacket {
                        frame,
                        tunnel,
                        ingress,
                    });
                }
            }
            self.settle();
        }
        let are_guarded = flows.iter().all(|it| writer.tcp_progress(it.0).is_guarded);
        ensure!(are_guarded, "the lanes do not track every connection");
        Ok(())
    }

    /// Plays the control thread, and polls all threads until they are idle. Keepalives go nowhere.
    fn settle(&mut self) {
        let Engine {
            lanes,
            workers,
            handle,
        } = &mut self.engine;
        while handle.poll_report().is_some() {}
        handle.balance(self.now, |_| Duration::ZERO);
        let mut is_busy = true;
        while is_busy {
            is_busy = (workers.iter_mut()).fold(false, |is_busy, it| it.poll() | is_busy);
            for lane in lanes.iter_mut() {
                is_busy |= lane.poll(self.now);
                let wire = lane.ports_and_pools().0;
                wire.completed.append(&mut wire.sent);
                is_busy |= !wire.is_filled();
            }
        }
    }

    /// `gap` is in seconds.
    fn run_burst(&mut self, gap: Option<f64>) -> Result<Outcome> {
        self.offer(gap);
        let burst = Burst {
            start: self.now,
            packets: BURST,
        };
        let before = self.engine.handle.work();
        let timelines = burst.run(&mut self.engine.lanes, &mut self.engine.workers);
        let ends = timelines.iter().filter_map(|it| Some(it.last()?.1));
        let elapsed = ends.max().unwrap_or_default();
        self.now += elapsed;
        let (numbers, reordered) = self.collect_output()?;
        let work = self.engine.handle.work().into_iter().zip(before);
        let busy = work.map(|(a, b)| (a.own_time - b.own_time) + (a.helping_time - b.helping_time));
        Ok(Outcome {
            delivered: numbers.iter().map(Vec::len).sum(),
            reordered,
            elapsed,
            busy: busy.collect(),
            steady_mpps: gap.and_then(|gap| steady_mpps(gap, &timelines[0])),
            latencies: gap.map_or(Vec::new(), |gap| latencies(gap, &numbers, &timelines)),
        })
    }

    /// Draws a burst, and puts it into the queues.
    fn offer(&mut self, gap: Option<f64>) {
        let workload = &self.workload;
        self.specs = (self.drawn..self.drawn + BURST as u32)
            .map(|sequence| workload.random_packet(&mut self.random, sequence))
            .collect();
        self.drawn += BURST as u32;
        let mut frames = Vec::new();
        for (number, &spec) in self.specs.iter().enumerate() {
            let lane = &mut self.engine.lanes[workload.queue(spec, self.queues)];
            let mut frame =
                (lane.ports_and_pools().0.fill.pop_front()).expect("the fill ring is full");
            // The outer headers of a data message take the place of the inner packet's Ethernet header.
            let is_sealed = workload.direction == Direction::Decrypt;
            let start = usize::from(is_sealed) * (HEADERS + HEADER_LEN - ethernet::HEADER_LEN);
            frame.grow_back(start + ethernet::HEADER_LEN + spec.len);
            workload.write_plain(spec, number, false, &mut frame[start..]);
            frames.push(frame);
        }
        let ingress = match workload.direction {
            Direction::Encrypt if workload.offloaded.is_some() => OFFLOADED,
            Direction::Encrypt => Ingress::PortPlain { virtual_nic: false },
            Direction::Decrypt => {
                self.seal(&mut frames);
                Ingress::PortSealed { device: 0 }
            }
        };
        for (number, (frame, &spec)) in frames.into_iter().zip(&self.specs).enumerate() {
            let lane = &mut self.engine.lanes[self.workload.queue(spec, self.queues)];
            let (wire, tunnel) = (lane.ports_and_pools().0, self.workload.tunnel_of(spec.peer));
            let packet = RxPacket {
                frame,
                tunnel,
                ingress,
            };
            match gap {
                Some(gap) => (wire.scheduled).push_back((self.now + due(gap, number), packet)),
                None => wire.ring.push_back(packet),
            }
        }
    }

    fn seal(&mut self, frames: &mut [Frame]) {
        let mut counters = Vec::new();
        for (frame, spec) in frames.iter_mut().zip(&self.specs) {
            let end = frame.len();
            frame.grow_back(padded_len(spec.len, MTU) - spec.len + TAG_LEN);
            frame[end..].fill(0);
            counters.push(self.remote_peers[spec.peer].next_counter);
            self.remote_peers[spec.peer].next_counter += 1;
        }
        let packets = frames.iter_mut().zip(&self.specs).zip(&counters);
        self.cipher.seal(packets.map(|((frame, spec), &counter)| {
            let key = &self.remote_peers[spec.peer].sealing;
            Job::in_place(key, counter, &mut frame[HEADERS + HEADER_LEN..])
        }));
        for ((frame, spec), counter) in frames.iter_mut().zip(&self.specs).zip(counters) {
            let receiver = local_index(spec.peer);
            write_outer(spec.peer, &Header { receiver, counter }.to_bytes(), frame);
        }
    }

    /// Returns the numbers of the packets that each lane has sent, and how many were overtaken.
    fn collect_output(&mut self) -> Result<(Vec<Vec<usize>>, usize)> {
        let mut checker = Checker::new(&self.workload, &self.specs, &self.remote_peers);
        let mut numbers = Vec::new();
        for lane in &mut self.engine.lanes {
            let wire = lane.ports_and_pools().0;
            numbers.push(checker.check(&mut self.cipher, &mut wire.sent)?);
            wire.completed.append(&mut wire.lost);
        }
        let reordered = checker.reordered;
        self.settle();
        Ok((numbers, reordered))
    }
}

fn due(gap: f64, number: usize) -> Duration {
    Duration::from_secs_f64(gap * number as f64)
}

fn steady_mpps(gap: f64, timeline: &Timeline) -> Option<f64> {
    let after = |number| timeline.iter().find(|(_, at)| *at >= due(gap, number));
    let ((before, start), (sent, end)) = (after(BURST / 2)?, after(BURST)?);
    (end > start).then(|| (sent - before) as f64 / (*end - *start).as_secs_f64() / 1e6)
}

fn latencies(gap: f64, numbers: &[Vec<usize>], timelines: &[Timeline]) -> Vec<Duration> {
    let mut all = Vec::new();
    for (numbers, timeline) in numbers.iter().zip(timelines) {
        for (place, &number) in numbers.iter().enumerate() {
            let (_, left) = timeline[timeline.partition_point(|&(sent, _)| sent <= place)];
            all.push(left.saturating_sub(due(gap, number)));
        }
    }
    all.sort_unstable();
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::IMIX;

    #[test]
    fn every_design_carries_a_burst_of_many_peers_each_way() {
        let designs = [Threads::pipeline(1, 1), Threads::inline(2), Threads::rss(2)];
        for (threads, direction) in designs.into_iter().zip(Direction::BOTH.into_iter().cycle()) {
            let workload = Workload::new(direction, &IMIX)
                .with_tunnels(3)
                .with_peers(7, 100);
            let outcome = Rig::new(threads, workload.with_flows(4))
                .unwrap()
                .burst()
                .unwrap();
            assert_eq!(outcome.delivered, BURST);
            assert!(outcome.busy.iter().all(|busy| !busy.is_zero()));
        }
    }

    #[test]
    fn offloaded_flows_are_translated_each_way() {
        for direction in Direction::BOTH {
            for transport in [Transport::Udp, Transport::Tcp] {
                let workload = Workload::new(direction, &IMIX).with_peers(3, 6);
                let workload = workload.with_flows(200).masqueraded(transport);
                let outcome = Rig::new(Threads::SINGLE, workload).unwrap().burst();
                assert_eq!(outcome.unwrap().delivered, BURST);
            }
        }
    }

    #[test]
    fn a_burst_that_comes_all_at_once_overflows_a_real_ring() {
        let mut rig = Rig::new(Threads::SINGLE, Workload::new(Direction::Decrypt, &[48])).unwrap();
        let outcome = rig.paced_burst(f64::INFINITY).unwrap();
        assert_eq!([outcome.delivered, outcome.latencies.len()], [RX_RING; 2]);
    }
}

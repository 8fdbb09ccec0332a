//! An engine under a workload.

use std::sync::Arc;
use std::task::Waker;
use std::time::{self, Duration};

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_dataplane::geometry::{FRAME_SIZE, RX_RING, umem_frames};
use tightwire_dataplane::{
    BATCH, Engine, Frame, Ingress, Ownership, Pools, RxPacket, Threads, TxQueue, Update,
};
use tightwire_packet::ethernet;
use tightwire_protocol::Instant;
use tightwire_protocol::data::{HEADER_LEN, Header, padded_len};

use crate::check::Checker;
use crate::network::{FarEnd, HEADERS, MTU, TTL, local_index, write_outer};
use crate::threads::{Race, Timeline};
use crate::wire::Wire;
use crate::workload::Draw;
use crate::{Direction, Workload};

/// Four receive rings: enough that start and end, when some threads idle, weigh little.
pub const BURST: usize = 4 * RX_RING;
/// On the engine's clock, which runs only during bursts: three plans for moving peers.
const BALANCING: Duration = Duration::from_millis(320);

/// What became of one burst.
pub struct Outcome {
    pub delivered: usize,
    pub reordered: usize,
    /// Until the last packet had left.
    pub elapsed: Duration,
    /// By thread.
    pub busy: Vec<Duration>,
    /// From each packet's arrival until it left, shortest first. Empty unless it was paced.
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
    /// Receive ring, peer, counter or key.
    pub before: f64,
    /// The cipher, with the outer headers or the next hop.
    pub batch: f64,
    /// Replay window, transmit ring.
    pub after: f64,
}

pub struct Rig {
    workload: Workload,
    engine: Engine<Wire>,
    queues: usize,
    far_ends: Vec<FarEnd>,
    /// Those of the current burst.
    draws: Vec<Draw>,
    now: Instant,
    random: StdRng,
    cipher: Cipher,
}

impl Rig {
    /// Its caches are warm, and its peers on the lanes where they will stay.
    pub fn new(threads: Threads, workload: Workload) -> Result<Self> {
        let queues = workload.queues.unwrap_or(threads.lanes);
        let mut pools = Pools::for_lanes(threads.lanes);
        let umem = pools.add_on_heap(FRAME_SIZE, umem_frames(0, (queues + 1) * BURST, threads));
        let equip = |(number, pools)| {
            let lane = Threads::sending_queue(number, queues);
            let fill_level = BURST * usize::from(lane == number);
            (Wire::new(TxQueue { lane, umem }, fill_level, BURST), pools)
        };
        let equipment = pools
            .split(threads.lanes)
            .into_iter()
            .enumerate()
            .map(equip);
        let (tunnels, control) = (workload.tunnel_setups(), Waker::noop().clone());
        let mut rig = Self {
            engine: Engine::new(threads, equipment.collect(), tunnels, control),
            queues,
            far_ends: (0..workload.peers).map(FarEnd::new).collect(),
            draws: Vec::new(),
            now: Instant::default(),
            random: StdRng::seed_from_u64(1),
            cipher: Cipher::new(),
            workload,
        };
        rig.connect();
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
        let outcome = self.race(None)?;
        let is_whole = (outcome.delivered, outcome.reordered) == (BURST, 0);
        ensure!(
            is_whole,
            "a burst came out late, incomplete or out of order"
        );
        Ok(outcome)
    }

    /// The packets arrive evenly at this rate, in rings of the real size.
    pub fn paced_burst(&mut self, mpps: f64) -> Result<Outcome> {
        self.race(Some(1e-6 / mpps))
    }

    /// For a pipeline of one lane, whose stages then take turns on the calling thread.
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
        ensure!(self.gather()?.0[0].len() == BURST, "packets are missing");
        let [before, batch, after] = times.map(|time| time.as_nanos() as f64 / BURST as f64);
        Ok(Stages {
            before,
            batch,
            after,
        })
    }

    fn connect(&mut self) {
        let next_hops = Arc::new(self.workload.next_hops());
        self.engine.handle.send(Update::ForwardingTable(next_hops));
        for peer in 0..self.workload.peers {
            self.workload.connect(&self.engine.handle, self.now, peer);
            self.settle();
        }
    }

    /// Plays the control thread, and turns everything until it rests. Keepalives go nowhere.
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
                is_busy |= !wire.is_stocked();
            }
        }
    }

    /// `gap` is in seconds.
    fn race(&mut self, gap: Option<f64>) -> Result<Outcome> {
        self.offer(gap);
        let race = Race {
            start: self.now,
            packets: BURST,
        };
        let before = self.engine.handle.work();
        let timelines = race.run(&mut self.engine.lanes, &mut self.engine.workers);
        let ends = timelines.iter().filter_map(|it| Some(it.last()?.1));
        let elapsed = ends.max().unwrap_or_default();
        self.now += elapsed;
        let (numbers, reordered) = self.gather()?;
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
        self.draws = (0..BURST)
            .map(|_| workload.draw(&mut self.random))
            .collect();
        let mut frames = Vec::new();
        for (number, &draw) in self.draws.iter().enumerate() {
            let lane = &mut self.engine.lanes[workload.queue(draw, self.queues)];
            let mut frame = (lane.ports_and_pools().0.fill.pop_front()).expect("it is stocked");
            // The outer headers of a data message take the place of this one's Ethernet header.
            let is_sealed = workload.direction == Direction::Decrypt;
            let start = usize::from(is_sealed) * (HEADERS + HEADER_LEN - ethernet::HEADER_LEN);
            frame.grow_back(start + ethernet::HEADER_LEN + draw.len);
            workload.write_plain(draw, number, TTL, &mut frame[start..]);
            frames.push(frame);
        }
        let ingress = match workload.direction {
            Direction::Encrypt => Ingress::PortPlain { virtual_nic: false },
            Direction::Decrypt => {
                self.seal(&mut frames);
                Ingress::PortSealed { device: 0 }
            }
        };
        for (number, (frame, &draw)) in frames.into_iter().zip(&self.draws).enumerate() {
            let lane = &mut self.engine.lanes[self.workload.queue(draw, self.queues)];
            let (wire, tunnel) = (lane.ports_and_pools().0, self.workload.tunnel_of(draw.peer));
            let arrival = RxPacket {
                frame,
                tunnel,
                ingress,
            };
            match gap {
                Some(gap) => (wire.scheduled).push_back((self.now + due(gap, number), arrival)),
                None => wire.ring.push_back(arrival),
            }
        }
    }

    fn seal(&mut self, frames: &mut [Frame]) {
        let mut counters = Vec::new();
        for (frame, draw) in frames.iter_mut().zip(&self.draws) {
            let end = frame.len();
            frame.grow_back(padded_len(draw.len, MTU) - draw.len + TAG_LEN);
            frame[end..].fill(0);
            counters.push(self.far_ends[draw.peer].next_counter);
            self.far_ends[draw.peer].next_counter += 1;
        }
        let packets = frames.iter_mut().zip(&self.draws).zip(&counters);
        self.cipher.seal(packets.map(|((frame, draw), &counter)| {
            let key = &self.far_ends[draw.peer].sealing;
            Job::in_place(key, counter, &mut frame[HEADERS + HEADER_LEN..])
        }));
        for ((frame, draw), counter) in frames.iter_mut().zip(&self.draws).zip(counters) {
            let receiver = local_index(draw.peer);
            write_outer(draw.peer, &Header { receiver, counter }.to_bytes(), frame);
        }
    }

    /// Returns the numbers of the packets that each lane has sent, and how many were overtaken.
    fn gather(&mut self) -> Result<(Vec<Vec<usize>>, usize)> {
        let mut checker = Checker::new(&self.workload, &self.draws, &self.far_ends);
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
    fn a_burst_that_comes_all_at_once_overflows_a_real_ring() {
        let mut rig = Rig::new(Threads::SINGLE, Workload::new(Direction::Decrypt, &[48])).unwrap();
        let outcome = rig.paced_burst(f64::INFINITY).unwrap();
        assert_eq!([outcome.delivered, outcome.latencies.len()], [RX_RING; 2]);
    }
}

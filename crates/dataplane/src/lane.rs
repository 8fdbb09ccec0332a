//! A lane's loop: poll, spin, sleep.

use std::time::Duration;

use tightwire_protocol::Instant;

use crate::control::ControlReceiver;
use crate::pipeline::{Pipeline, forward};
use crate::sched::{LoadMeter, Occupation, SPIN};
use crate::{Pools, Ports, UmemId};

/// How long a lane sleeps while it waits for a condition that no thread wakes it for.
const RETRY_INTERVAL: Duration = Duration::from_micros(100);

/// A thread's share of the packet path: NIC queues, peers, and the stages between them.
pub struct Lane<P> {
    pipeline: Pipeline<P>,
    control: ControlReceiver,
    load: LoadMeter,
}

/// What ends a lane's sleep, apart from a wake-up by another thread.
#[derive(Clone, Copy)]
pub struct Sleep {
    pub for_packets: bool,
    pub timeout: Option<Duration>,
}

impl<P: Ports> Lane<P> {
    pub(crate) fn new(pipeline: Pipeline<P>, control: ControlReceiver, load: LoadMeter) -> Self {
        Self {
            pipeline,
            control,
            load,
        }
    }

    /// Takes one batch through the stages. Returns whether there was work.
    pub fn poll(&mut self, now: Instant) -> bool {
        let lane = &mut self.pipeline;
        let mut batch = lane.crypto.empty_batch();

        let mut worked = lane.receive(now, &mut batch);
        // Updates come after receiving, so that a session is installed before any packet that
        // answers its handshake is classified.
        worked |= self.control.apply_updates(now, lane);
        lane.translate(&mut batch);
        lane.classify(now, &mut batch);
        lane.overload.shed(now, &mut batch);
        lane.steering.steer(&mut batch);
        lane.admit(now, &mut batch);
        lane.assign_keys(now, &mut batch);
        if batch.has_only_drops() {
            // Such a batch must not take a place in the work queue, least of all during a flood.
            lane.send(now, &mut batch);
            worked = true;
        }
        // This runs the cipher, or hands the batch to a thread that will.
        worked |= lane.crypto.submit(now, batch, &lane.peers);

        while let Some(mut batch) = lane.crypto.next_finished() {
            lane.peers.check_counters(now, &mut batch, &lane.tables);
            forward(&mut batch, &lane.tables, &mut lane.peers);
            lane.send(now, &mut batch);
            // `send` leaves peer-to-peer packets in the batch. A later batch encrypts them.
            if !batch.packets.is_empty() {
                lane.classify(now, &mut batch);
                lane.steering.requeue(&mut batch);
            }
            lane.crypto.recycle(batch);
            worked = true;
        }
        lane.flush(now);
        worked |= self.control.advance_grace_period(now, lane);

        let occupation = if worked {
            Occupation::Own
        } else if lane.crypto.help_another_lane() {
            Occupation::Helping
        } else {
            Occupation::Idle
        };
        self.load.note(now, occupation);
        occupation != Occupation::Idle
    }

    /// Polls until told to stop.
    pub fn run(mut self, clock: impl Fn() -> Instant) {
        let mut idle_since = None;
        while !self.control.is_stopped() {
            let now = clock();
            if self.poll(now) {
                idle_since = None;
            } else if now < *idle_since.get_or_insert(now) + SPIN && self.pipeline.crypto.may_spin()
            {
                std::hint::spin_loop();
            } else if let Some(sleep) = self.fall_asleep(now) {
                self.pipeline
                    .io
                    .ports
                    .wait(sleep.for_packets, sleep.timeout);
                self.wake_up();
            }
        }
    }

    /// Prepares to sleep after a poll without work. Returns `None` if work has come since.
    /// Otherwise the caller waits as [`Sleep`] says, and then calls [`Self::wake_up`].
    pub fn fall_asleep(&mut self, now: Instant) -> Option<Sleep> {
        let lane = &mut self.pipeline;
        // A waiting packet that the lane cannot receive would end every sleep at once.
        let can_receive = lane.may_read_ports() && lane.io.pools[UmemId::KERNEL].has_free();
        let sleep = Sleep {
            for_packets: can_receive && lane.has_room(),
            timeout: [
                (lane.peers.next_report()).map(|due| due.saturating_duration_since(now)),
                (!can_receive || self.control.is_in_grace_period()).then_some(RETRY_INTERVAL),
            ]
            .into_iter()
            .flatten()
            .min(),
        };
        // The sleep may outlast any key's lifetime.
        lane.crypto.forget_keys();
        let has_work = || self.control.has_work() || lane.has_work_from_other_threads();
        lane.crypto.waker().arm_unless(has_work).then_some(sleep)
    }

    /// Whether no thread has woken the lane since [`Self::fall_asleep`].
    pub fn is_asleep(&self) -> bool {
        self.pipeline.crypto.waker().is_armed()
    }

    pub fn wake_up(&mut self) {
        self.pipeline.crypto.waker().disarm();
    }

    /// Lets the caller play the other side of ports in memory.
    pub fn ports_and_pools(&mut self) -> (&mut P, &mut Pools) {
        (&mut self.pipeline.io.ports, &mut self.pipeline.io.pools)
    }
}

//! When a lane turns, spins and sleeps.

use std::time::Duration;

use tightwire_protocol::Instant;

use super::Lane;
use super::sweep::Sweeping;
use crate::{Ports, UmemId};

/// How long a thread without work looks for more before it sleeps: about what a wake-up costs.
pub(crate) const SPIN: Duration = Duration::from_micros(20);
/// How long a lane sleeps while it waits for something that does not ring.
const NAP: Duration = Duration::from_micros(100);

/// What ends a lane's sleep, beside a ring from another thread.
#[derive(Clone, Copy)]
pub struct Sleep {
    pub for_packets: bool,
    pub timeout: Option<Duration>,
}

impl<P: Ports> Lane<P> {
    /// Turns until told to stop.
    pub fn run(mut self, clock: impl Fn() -> Instant) {
        let mut idle_since = None;
        while !self.stopped {
            let now = clock();
            if self.poll(now) {
                idle_since = None;
            } else if now < *idle_since.get_or_insert(now) + SPIN && !self.is_crowded() {
                std::hint::spin_loop();
            } else if let Some(sleep) = self.fall_asleep(now) {
                self.ports.wait(sleep.for_packets, sleep.timeout);
                self.wake_up();
            }
        }
    }

    /// Spinning would then take the core from a thread that has work, such as the packets' sender.
    fn is_crowded(&self) -> bool {
        self.team.boards.is_crowded(self.number)
    }

    /// For a lane whose last turn found nothing. Unless that has changed, the caller waits as it is
    /// told, and then calls [`Self::wake_up`].
    ///
    /// Packets may be waiting, but only for a batch whose worker will ring, or for a nap.
    pub fn fall_asleep(&mut self, now: Instant) -> Option<Sleep> {
        // A packet that cannot be received would end every sleep at once.
        let has_frames = self.pools[UmemId::KERNEL].has_free();
        let for_packets = self.has_room() && self.may_receive() && has_frames;
        let needs_nap = !self.may_receive() || !has_frames || self.sweeping.is_some();
        let deadline = self.reporter.deadline();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now));
        let timeout = timeout.into_iter().chain(needs_nap.then_some(NAP)).min();

        self.crew.forget_keys();
        let doorbell = self.team.boards.doorbell(self.number);
        doorbell.arm_unless(|| self.has_work()).then_some(Sleep {
            for_packets,
            timeout,
        })
    }

    /// Until another thread rings for it.
    pub fn is_asleep(&self) -> bool {
        self.team.boards.doorbell(self.number).is_armed()
    }

    pub fn wake_up(&mut self) {
        self.team.boards.doorbell(self.number).disarm();
    }

    /// All that other threads ring for.
    fn has_work(&self) -> bool {
        self.has_orders()
            || self.crew.can_collect()
            || !self.departures_in.is_empty()
            || self.has_room() && self.may_take_parcels() && !self.parcels_in.is_empty()
            || self.sweeping.as_ref().is_some_and(Sweeping::is_due)
    }
}

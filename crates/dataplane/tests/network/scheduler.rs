//! Turns a gateway's threads and NICs in a seeded order, and checks its frames when all sleep.
//!
//! A thread sleeps as it does in the daemon, until it is rung or gets what it has asked for. So a
//! wake-up that is missing leaves packets stuck.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Duration;

use tightwire_dataplane::Sleep;
use tightwire_protocol::Instant;

use crate::chance::{Chance, micros, millis, seconds};
use crate::config::Config;
use crate::host::{Host, Output};
use crate::tally::Tally;

const NEVER: Duration = Duration::MAX;
/// Each timeout that finds nothing makes the next later, up to this. A lane would otherwise nap
/// 80,000 times while another is stalled.
const MAX_OVERSLEEP: Duration = millis(40);
/// Far more than the longest burst takes.
const MAX_STEPS_WITHOUT_INPUT: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
enum Actor {
    Control,
    Lane(usize),
    /// The NICs and the kernel, as they take one lane's output. Its seat follows that lane's.
    Drain(usize),
    Worker(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Busy,
    /// Its last turn found nothing. Other threads may run before it falls asleep.
    Drowsy,
    Asleep {
        until: Duration,
        for_packets: bool,
    },
}

impl State {
    fn asleep_until(until: Duration) -> State {
        let for_packets = false;
        State::Asleep { until, for_packets }
    }
}

struct Seat {
    actor: Actor,
    state: State,
    oversleep: Duration,
    stalled_until: Duration,
}

impl Seat {
    fn sleep(
        &mut self,
        now: Duration,
        Sleep {
            for_packets,
            timeout,
        }: Sleep,
    ) -> State {
        let until = timeout.map_or(NEVER, |timeout| now + timeout + self.oversleep);
        self.oversleep = (2 * self.oversleep).clamp(micros(10), MAX_OVERSLEEP);
        State::Asleep { until, for_packets }
    }
}

#[derive(Default)]
struct EventFd(AtomicBool);

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Times are the network's, which counts from its beginning.
pub struct Scheduler {
    pub host: Host,
    /// When to call [`Self::step`].
    pub due: Duration,
    /// Until then it is suspended, and nothing reaches it.
    pub deaf_until: Duration,
    /// By site: whether that is no peer, and the lanes have had time to learn it.
    pub has_revoked: Vec<bool>,
    seats: Vec<Seat>,
    bell: Arc<EventFd>,
    started: Duration,
    uptime_at_start: Duration,
    steps_without_input: usize,
}

impl Scheduler {
    pub fn start(
        now: Duration,
        site: usize,
        config: &Config,
        chance: &mut Chance,
        tally: &mut Tally,
    ) -> Scheduler {
        let bell = Arc::<EventFd>::default();
        let host = Host::start(site, config, bell.clone().into(), chance, tally);
        let lanes = (0..host.lanes.len()).flat_map(|it| [Actor::Lane(it), Actor::Drain(it)]);
        let workers = (0..host.workers.len()).map(Actor::Worker);
        let seat = |actor| Seat {
            actor,
            state: State::Busy,
            oversleep: Duration::ZERO,
            stalled_until: now,
        };
        let actors = [Actor::Control].into_iter().chain(lanes).chain(workers);
        Scheduler {
            host,
            due: now,
            deaf_until: now,
            has_revoked: vec![false; config.sites.len()],
            seats: actors.map(seat).collect(),
            bell,
            started: now,
            uptime_at_start: chance.time(millis(1), seconds(100_000_000)),
            steps_without_input: 0,
        }
    }

    /// The gateway's monotonic clock.
    pub fn clock(&self, now: Duration) -> Instant {
        Instant::default() + self.uptime_at_start + (now - self.started)
    }

    /// For whoever has something for the gateway to do.
    pub fn rouse(&mut self, now: Duration) -> &mut Host {
        (self.due, self.steps_without_input) = (self.due.min(now + micros(5)), 0);
        &mut self.host
    }

    /// One thread loses its core, or a NIC pauses.
    pub fn stall(&mut self, until: Duration, chance: &mut Chance) {
        let place = chance.below(self.seats.len());
        self.seats[place].stalled_until = until.max(self.seats[place].stalled_until);
    }

    /// Its threads stop wherever they are, and find that the clock has jumped.
    pub fn suspend(&mut self, until: Duration) {
        self.deaf_until = self.deaf_until.max(until);
        (self.seats.iter_mut()).for_each(|it| it.stalled_until = it.stalled_until.max(until));
    }

    /// A few turns, at one instant.
    pub fn step(
        &mut self,
        (now, wall): (Duration, Duration),
        config: &Config,
        chance: &mut Chance,
        tally: &mut Tally,
        outputs: &mut Vec<Output>,
    ) {
        self.steps_without_input += 1;
        assert!(
            self.steps_without_input < MAX_STEPS_WITHOUT_INPUT,
            "resumption: gateway {} spins",
            self.host.daemon.site
        );
        self.due = now + chance.time(micros(1), micros(30));
        for _ in 0..=chance.below(24) {
            let Some(place) = self.choose(now, chance) else {
                // What it has put out must be judged before `has_revoked` changes.
                if outputs.is_empty() {
                    self.rest(tally);
                }
                return;
            };
            self.seats[place].state = match self.seats[place].actor {
                Actor::Control => self.turn_control((now, wall), config, outputs),
                Actor::Lane(lane) => self.turn_lane(now, place, lane),
                Actor::Worker(worker) => self.turn_worker(place, worker),
                Actor::Drain(lane) => {
                    self.host.drain(lane, outputs);
                    State::asleep_until(NEVER)
                }
            };
        }
    }

    fn turn_control(
        &mut self,
        (now, wall): (Duration, Duration),
        config: &Config,
        outputs: &mut Vec<Output>,
    ) -> State {
        let (clock, daemon) = (self.clock(now), &mut self.host.daemon);
        self.bell.0.store(false, Ordering::Relaxed);
        daemon.protocol.set_wall_clock(clock, wall);
        let due = daemon.round(clock, config);
        outputs.extend(daemon.sent.drain(..).map(Output::Wan));
        let peers = self.has_revoked.iter_mut().zip(&daemon.peers);
        peers.for_each(|(has_revoked, peer)| *has_revoked &= peer.is_none());
        State::asleep_until(due.map_or(NEVER, |due| now + due.saturating_duration_since(clock)))
    }

    fn turn_lane(&mut self, now: Duration, place: usize, lane: usize) -> State {
        let (clock, lane) = (self.clock(now), &mut self.host.lanes[lane]);
        let seat = &mut self.seats[place];
        match seat.state {
            State::Busy => {}
            State::Asleep { .. } => lane.wake_up(),
            State::Drowsy => {
                return lane
                    .fall_asleep(clock)
                    .map_or(State::Busy, |it| seat.sleep(now, it));
            }
        }
        if !lane.poll(clock) {
            return State::Drowsy;
        }
        seat.oversleep = Duration::ZERO;
        self.seats[place + 1].state = State::Busy;
        State::Busy
    }

    fn turn_worker(&mut self, place: usize, worker: usize) -> State {
        let worker = &mut self.host.workers[worker];
        match self.seats[place].state {
            State::Drowsy if worker.fall_asleep() => return State::asleep_until(NEVER),
            State::Asleep { .. } => worker.wake_up(),
            State::Busy | State::Drowsy => {}
        }
        if worker.poll() {
            State::Busy
        } else {
            State::Drowsy
        }
    }

    fn choose(&mut self, now: Duration, chance: &mut Chance) -> Option<usize> {
        let (first, count) = (chance.below(self.seats.len()), self.seats.len());
        (first..count)
            .chain(0..first)
            .find(|&place| self.runs_at(place) <= now)
    }

    /// Unless something wakes it earlier.
    fn runs_at(&mut self, place: usize) -> Duration {
        let (seat, host) = (&self.seats[place], &mut self.host);
        let State::Asleep { until, for_packets } = seat.state else {
            return seat.stalled_until;
        };
        let is_woken = match seat.actor {
            Actor::Control => self.bell.0.load(Ordering::Relaxed) || host.daemon.has_input(),
            Actor::Lane(lane) => {
                !host.lanes[lane].is_asleep() || for_packets && host.ports(lane).has_arrivals()
            }
            Actor::Worker(worker) => !host.workers[worker].is_asleep(),
            Actor::Drain(_) => false,
        };
        (seat.stalled_until).max(if is_woken { Duration::ZERO } else { until })
    }

    fn rest(&mut self, tally: &mut Tally) {
        let engine = (1..self.seats.len()).map(|place| self.runs_at(place));
        let engine = engine.fold(NEVER, Duration::min);
        self.due = engine.min(self.runs_at(0));
        if engine == NEVER {
            self.host.assert_frames_are_home();
            tally.count("counts of all frames");
            let peers = self.has_revoked.iter_mut().zip(&self.host.daemon.peers);
            peers.for_each(|(has_revoked, peer)| *has_revoked = peer.is_none());
        }
    }
}

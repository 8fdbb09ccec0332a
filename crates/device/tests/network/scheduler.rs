//! Runs a gateway's threads and NICs in a seeded order, and checks its frames when all sleep.
//!
//! A thread sleeps as it does in the daemon, until it is woken or gets what it waits for. So a
//! missing wake-up leaves packets stuck.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Duration;

use tightwire_dataplane::Sleep;
use tightwire_protocol::Instant;

use crate::config::Config;
use crate::control::Disk;
use crate::host::{Host, Output};
use crate::random::{Random, micros, millis, seconds};
use crate::tally::Tally;

const NEVER: Duration = Duration::MAX;
/// Each timeout that finds nothing makes the next one later, up to this. A lane would otherwise
/// wake 80,000 times while another is stalled.
const MAX_OVERSLEEP: Duration = millis(40);
/// Far more than the longest burst takes.
const MAX_STEPS_WITHOUT_INPUT: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
enum Actor {
    Control,
    Lane(usize),
    /// The NICs and the kernel, as they take one lane's output. Its task follows that lane's.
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

struct Task {
    actor: Actor,
    state: State,
    oversleep: Duration,
    stalled_until: Duration,
}

impl Task {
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

/// Its times are on the network's clock, which starts at zero.
pub struct Scheduler {
    pub host: Host,
    /// When to call [`Self::step`].
    pub due: Duration,
    /// The gateway is suspended until then, and no packet reaches it.
    pub suspended_until: Duration,
    /// For each site: whether it is not a peer, and the lanes have had time to learn that.
    pub has_revoked: Vec<bool>,
    tasks: Vec<Task>,
    waker: Arc<EventFd>,
    started: Duration,
    uptime_at_start: Duration,
    steps_without_input: usize,
}

impl Scheduler {
    pub fn start(
        (now, wall): (Duration, Duration),
        site: usize,
        config: &Config,
        disk: Disk,
        random: &mut Random,
        tally: &mut Tally,
    ) -> Scheduler {
        let mut scheduler = Scheduler::new(now, site, config, disk, random, tally);
        let clock = scheduler.clock(now);
        scheduler.host.control.start((clock, wall), config);
        scheduler
    }

    /// Another process on the same machine, which is ready to take this one's sessions.
    pub fn successor(
        &self,
        (now, wall): (Duration, Duration),
        config: &Config,
        random: &mut Random,
        tally: &mut Tally,
    ) -> Scheduler {
        let old = &self.host.control;
        let mut new = Scheduler {
            started: self.started,
            uptime_at_start: self.uptime_at_start,
            ..Scheduler::new(now, old.site, config, old.disk.clone(), random, tally)
        };
        (new.host.control).prepare((self.clock(now), wall), config, old, random.secret());
        while new.host.poll_all(self.clock(now)) {}
        new
    }

    /// Takes over what belongs to the machine from the process that has run so far.
    pub fn follow(&mut self, other: &mut Scheduler) {
        self.suspend(other.suspended_until);
        self.due = NEVER;
        let (ours, theirs) = (&mut self.host, &mut other.host);
        ours.let_kernel_refuse(theirs.ports(0).kernel_refuses);
        ours.control.received.append(&mut theirs.control.received);
        ours.control.disk = theirs.control.disk.clone();
    }

    /// Whether no thread is about to run.
    pub fn is_idle(&self, now: Duration) -> bool {
        self.due > now + millis(1)
    }

    fn new(
        now: Duration,
        site: usize,
        config: &Config,
        disk: Disk,
        random: &mut Random,
        tally: &mut Tally,
    ) -> Scheduler {
        let waker = Arc::<EventFd>::default();
        let host = Host::start(site, config, disk, waker.clone().into(), random, tally);
        let lanes = (0..host.lanes.len()).flat_map(|it| [Actor::Lane(it), Actor::Drain(it)]);
        let workers = (0..host.workers.len()).map(Actor::Worker);
        let task = |actor| Task {
            actor,
            state: State::Busy,
            oversleep: Duration::ZERO,
            stalled_until: now,
        };
        let actors = [Actor::Control].into_iter().chain(lanes).chain(workers);
        Scheduler {
            host,
            due: now,
            suspended_until: now,
            has_revoked: vec![false; config.sites.len()],
            tasks: actors.map(task).collect(),
            waker,
            started: now,
            uptime_at_start: random.time(millis(1), seconds(100_000_000)),
            steps_without_input: 0,
        }
    }

    /// The gateway's monotonic clock.
    pub fn clock(&self, now: Duration) -> Instant {
        Instant::default() + self.uptime_at_start + (now - self.started)
    }

    /// Schedules a step, for a caller that has input for the gateway.
    pub fn wake(&mut self, now: Duration) -> &mut Host {
        (self.due, self.steps_without_input) = (self.due.min(now + micros(5)), 0);
        &mut self.host
    }

    /// One thread loses its core, or a NIC pauses.
    pub fn stall(&mut self, until: Duration, random: &mut Random) {
        let index = random.below(self.tasks.len());
        self.tasks[index].stalled_until = until.max(self.tasks[index].stalled_until);
    }

    /// Its threads stop wherever they are, and find that the clock has jumped.
    pub fn suspend(&mut self, until: Duration) {
        self.suspended_until = self.suspended_until.max(until);
        (self.tasks.iter_mut()).for_each(|it| it.stalled_until = it.stalled_until.max(until));
    }

    /// Gives a few actors a turn, all at the same instant.
    pub fn step(
        &mut self,
        (now, wall): (Duration, Duration),
        config: &Config,
        random: &mut Random,
        tally: &mut Tally,
        outputs: &mut Vec<Output>,
    ) {
        self.steps_without_input += 1;
        assert!(
            self.steps_without_input < MAX_STEPS_WITHOUT_INPUT,
            "resumption: gateway {} spins",
            self.host.control.site
        );
        self.due = now + random.time(micros(1), micros(30));
        for _ in 0..=random.below(24) {
            let Some(index) = self.choose(now, random) else {
                // The outputs must be audited before `has_revoked` changes.
                if outputs.is_empty() {
                    self.sleep_all(tally);
                }
                return;
            };
            self.tasks[index].state = match self.tasks[index].actor {
                Actor::Control => self.turn_control((now, wall), config, outputs),
                Actor::Lane(lane) => self.turn_lane(now, index, lane),
                Actor::Worker(worker) => self.turn_worker(index, worker),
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
        let (clock, control) = (self.clock(now), &mut self.host.control);
        self.waker.0.store(false, Ordering::Relaxed);
        let due = control.round((clock, wall), config);
        outputs.extend(control.sent.drain(..).map(Output::Wan));
        let peers = self.has_revoked.iter_mut().zip(&control.peers);
        peers.for_each(|(has_revoked, peer)| *has_revoked &= peer.is_none());
        State::asleep_until(due.map_or(NEVER, |due| now + due.saturating_duration_since(clock)))
    }

    fn turn_lane(&mut self, now: Duration, index: usize, lane: usize) -> State {
        let (clock, lane) = (self.clock(now), &mut self.host.lanes[lane]);
        let task = &mut self.tasks[index];
        match task.state {
            State::Busy => {}
            State::Asleep { .. } => lane.wake_up(),
            State::Drowsy => {
                return lane
                    .fall_asleep(clock)
                    .map_or(State::Busy, |it| task.sleep(now, it));
            }
        }
        if !lane.poll(clock) {
            return State::Drowsy;
        }
        task.oversleep = Duration::ZERO;
        self.tasks[index + 1].state = State::Busy;
        State::Busy
    }

    fn turn_worker(&mut self, index: usize, worker: usize) -> State {
        let worker = &mut self.host.workers[worker];
        match self.tasks[index].state {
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

    fn choose(&mut self, now: Duration, random: &mut Random) -> Option<usize> {
        let (first, count) = (random.below(self.tasks.len()), self.tasks.len());
        (first..count)
            .chain(0..first)
            .find(|&index| self.runs_at(index) <= now)
    }

    /// When the task runs next, unless it is woken earlier.
    fn runs_at(&mut self, index: usize) -> Duration {
        let (task, host) = (&self.tasks[index], &mut self.host);
        let State::Asleep { until, for_packets } = task.state else {
            return task.stalled_until;
        };
        let is_woken = match task.actor {
            Actor::Control => self.waker.0.load(Ordering::Relaxed) || host.control.has_input(),
            Actor::Lane(lane) => {
                !host.lanes[lane].is_asleep() || for_packets && host.ports(lane).has_arrivals()
            }
            Actor::Worker(worker) => !host.workers[worker].is_asleep(),
            Actor::Drain(_) => false,
        };
        (task.stalled_until).max(if is_woken { Duration::ZERO } else { until })
    }

    fn sleep_all(&mut self, tally: &mut Tally) {
        let dataplane = (1..self.tasks.len()).map(|index| self.runs_at(index));
        let dataplane = dataplane.fold(NEVER, Duration::min);
        self.due = dataplane.min(self.runs_at(0));
        if dataplane == NEVER {
            self.host.assert_no_frame_leaked();
            tally.count("counts of all frames");
            let peers = self.has_revoked.iter_mut().zip(&self.host.control.peers);
            peers.for_each(|(has_revoked, peer)| *has_revoked = peer.is_none());
        }
    }
}

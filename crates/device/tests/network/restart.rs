//! `tightwire restart`: the sessions pass from a process to its stand-in, and on to its new program.
//!
//! The steps are those of the daemon. Either process may be killed before any of them.

use std::time::Duration;

use tightwire_dataplane::PendingTransports;
use tightwire_device::handover::{Sessions, decode, encode};

use crate::control::Job;
use crate::random::{micros, millis, seconds};
use crate::scheduler::Scheduler;
use crate::world::{Input, World};

/// How long the daemon waits for its lanes to finish their packets.
const DRAIN_TIMEOUT: Duration = millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The receiver is prepared, and the sender stops reading.
    Pause,
    Detach,
    Export,
    /// The receiver has the bytes.
    Resume,
    /// The receiver has forwarded for a while, and the sender learns that.
    Confirm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    ProcessKilled,
    StandInKilled,
    /// The receiver is of a release that cannot read the sessions.
    Unreadable,
}

/// The mishap strikes before this step of the first or the second handover.
#[derive(Clone, Copy, Debug)]
pub struct Fate {
    mishap: Mishap,
    is_in_second: bool,
    step: Step,
}

pub const UNREADABLE: &str = "sessions that the receiver cannot read";
/// What `tally` counts, by mishap, handover and step.
pub const KILLS: [[[&str; 5]; 2]; 2] = [
    [
        [
            "process killed before its pause",
            "process killed before it detaches",
            "process killed before it exports",
            "process killed before the stand-in resumes",
            "process killed before the stand-in confirms",
        ],
        [
            "process killed before the stand-in's pause",
            "process killed before the stand-in detaches",
            "process killed before the stand-in exports",
            "process killed before it resumes",
            "process killed before it confirms",
        ],
    ],
    [
        [
            "stand-in killed before the process's pause",
            "stand-in killed before the process detaches",
            "stand-in killed before the process exports",
            "stand-in killed before it resumes",
            "stand-in killed before it confirms",
        ],
        [
            "stand-in killed before its pause",
            "stand-in killed before it detaches",
            "stand-in killed before it exports",
            "stand-in killed before the process resumes",
            "stand-in killed before the process confirms",
        ],
    ],
];

/// A restart in progress. The machine's `gateway` is the process whose threads run.
pub struct Restart {
    /// Tells this restart's steps from those of one that a crash has ended.
    began: Duration,
    fate: Option<Fate>,
    is_second: bool,
    /// The receiver until it resumes, and then the sender.
    pub other: Option<Scheduler>,
    /// What waits in the TUN device and the sockets, while nobody reads them.
    pub queued: Option<Vec<Input>>,
    /// Changes of the settings wait until the restart is over.
    pub jobs: Vec<Job>,
    paused_at: Duration,
    detaching: Option<PendingTransports>,
    /// The parts of the sessions in the channel, and what the sender has kept of them.
    sent: Vec<Vec<u8>>,
    kept: Option<Vec<Sessions>>,
}

impl Fate {
    pub fn choose(world: &mut World) -> Fate {
        use Mishap::*;
        use Step::*;
        let mishaps = [
            ProcessKilled,
            ProcessKilled,
            StandInKilled,
            StandInKilled,
            Unreadable,
        ];
        let mishap = world.random.pick(&mishaps);
        let step = world.random.pick(&[Pause, Detach, Export, Resume, Confirm]);
        Fate {
            mishap,
            is_in_second: world.random.one_in(2),
            step: if mishap == Unreadable { Resume } else { step },
        }
    }
}

/// A gateway that is down, or restarting already, is left alone.
pub fn begin(world: &mut World, site: usize, fate: Option<Fate>) {
    let began = world.age();
    let machine = &mut world.machines[site];
    let Some(gateway) = machine
        .gateway
        .as_mut()
        .filter(|_| machine.restart.is_none())
    else {
        return;
    };
    machine.restart = Some(Restart {
        began,
        fate,
        is_second: false,
        other: None,
        queued: None,
        jobs: gateway.host.control.jobs.drain(..).collect(),
        paused_at: began,
        detaching: None,
        sent: Vec::new(),
        kept: None,
    });
    world.note(format_args!("{site} restarts with {fate:?}"));
    prepare(world, site);
}

fn prepare(world: &mut World, site: usize) {
    let receiver = world.prepare_successor(site);
    restart(world, site).other = Some(receiver);
    let delay = world.random.time(micros(50), millis(300));
    schedule(world, site, Step::Pause, delay);
}

fn schedule(world: &mut World, site: usize, step: Step, delay: Duration) {
    let began = restart(world, site).began;
    world.after(delay, move |world| {
        let current = world.machines[site].restart.as_mut();
        let Some(current) = current.filter(|it| it.began == began) else {
            return;
        };
        let is_second = current.is_second;
        match (current.fate).take_if(|it| (it.is_in_second, it.step) == (is_second, step)) {
            Some(fate) => strike(world, site, fate),
            None => take(world, site, step),
        }
    });
}

fn take(world: &mut World, site: usize, step: Step) {
    let (now, pause) = (world.age(), world.random.time(micros(10), millis(20)));
    let machine = &mut world.machines[site];
    let (Some(gateway), Some(restart)) = (&mut machine.gateway, &mut machine.restart) else {
        unreachable!("a crash ends the restart");
    };
    // The wait doubles, since a thread may be stalled for long.
    let retry = micros(200).max(now - restart.paused_at);
    let (next, delay) = match step {
        Step::Pause => {
            (restart.queued, restart.paused_at) = (Some(Vec::new()), now);
            gateway.host.control.suspend();
            (Step::Detach, micros(100))
        }
        // In a doomed restart the lanes get no time, so that keys leave while packets use them.
        Step::Detach
            if !gateway.is_idle(now) && retry < DRAIN_TIMEOUT && restart.fate.is_none() =>
        {
            (Step::Detach, retry)
        }
        Step::Detach => {
            restart.detaching = Some(gateway.wake(now).control.lanes.detach_transports());
            (Step::Export, micros(20))
        }
        Step::Export => match restart.detaching.take_if(|it| it.is_complete()) {
            None => (Step::Export, retry),
            Some(transports) => {
                let clock = gateway.clock(now);
                let mut sessions = gateway.host.control.export(clock, transports);
                restart.sent = sessions.iter().map(encode).collect();
                sessions.iter_mut().for_each(Sessions::forget_keys);
                restart.kept = Some(sessions);
                (Step::Resume, pause)
            }
        },
        Step::Resume => {
            let parts = restart.sent.drain(..).filter_map(|it| decode(&it).ok());
            let sessions: Vec<Sessions> = parts.collect();
            let count: usize = sessions.iter().map(Sessions::count).sum();
            world.tally.add("sessions passed on", count as u64);
            switch(world, site, sessions);
            (Step::Confirm, pause)
        }
        Step::Confirm if restart.is_second => {
            world.tally.count("restarts completed");
            return finish(world, site);
        }
        Step::Confirm => {
            restart.is_second = true;
            let sender = restart.other.take();
            world.end(sender);
            return prepare(world, site);
        }
    };
    schedule(world, site, next, delay);
}

fn strike(world: &mut World, site: usize, fate: Fate) {
    let Fate {
        mishap,
        is_in_second,
        step,
    } = fate;
    if mishap == Mishap::Unreadable {
        world.tally.count(UNREADABLE);
        (restart(world, site).sent.iter_mut()).for_each(|part| part[0] += 1);
        return take(world, site, step);
    }
    (world.tally).count(KILLS[mishap as usize][usize::from(is_in_second)][step as usize]);
    match (mishap, is_in_second, step) {
        // The stand-in dies with its parent.
        (Mishap::ProcessKilled, ..) => {
            world.crash(site);
            let downtime = world.random.time(millis(1), seconds(5));
            return world.after(downtime, move |world| world.start(site));
        }
        (_, false, Step::Pause) => {}
        // The process notices only when it has sent the sessions.
        (_, false, Step::Detach | Step::Export) => {
            let step = Step::Resume;
            restart(world, site).fate = Some(Fate { step, ..fate });
            return take(world, site, fate.step);
        }
        (_, false, Step::Resume) => {
            let kept = restart(world, site).kept.take().unwrap();
            resume(world, site, kept);
        }
        (_, false, Step::Confirm) => {
            let kept = restart(world, site).kept.take().unwrap();
            switch(world, site, kept);
        }
        // What the stand-in has sent stays in the channel, but it may not have sent every part.
        (_, true, Step::Resume) => {
            let parts = world.random.pick(&[1, usize::MAX]);
            restart(world, site).sent.truncate(parts);
            return take(world, site, step);
        }
        (_, true, Step::Confirm) => return take(world, site, step),
        (_, true, Step::Pause | Step::Detach | Step::Export) => {
            switch(world, site, Vec::new());
        }
    }
    finish(world, site);
}

/// The other process takes the running one's place.
fn switch(world: &mut World, site: usize, sessions: Vec<Sessions>) {
    let machine = &mut world.machines[site];
    let running = machine.gateway.as_mut().unwrap();
    let other = machine.restart.as_mut().unwrap().other.as_mut().unwrap();
    std::mem::swap(running, other);
    running.follow(other);
    resume(world, site, sessions);
}

fn resume(world: &mut World, site: usize, sessions: Vec<Sessions>) {
    let (now, machine) = (world.age(), &mut world.machines[site]);
    let gateway = machine.gateway.as_mut().unwrap();
    let time = (gateway.clock(now), machine.epoch + now);
    gateway.wake(now).control.resume(time, sessions);
    for input in restart(world, site).queued.take().into_iter().flatten() {
        world.feed(site, input);
    }
}

fn finish(world: &mut World, site: usize) {
    let machine = &mut world.machines[site];
    let restart = machine.restart.take().unwrap();
    (machine.gateway.as_mut().unwrap().host.control.device).enable_saving();
    world.end(restart.other);
    restart
        .jobs
        .into_iter()
        .for_each(|job| world.ask(site, job));
}

fn restart(world: &mut World, site: usize) -> &mut Restart {
    world.machines[site].restart.as_mut().unwrap()
}

//! The cycle that a network goes through: a storm of faults, the proof that traffic resumes, a
//! calm without faults, and a pause without traffic.

use std::time::Duration;

use tightwire_protocol::limits::{MAX_STAGED_PACKETS, REKEY_TIMEOUT};

use crate::faults::{FAULTS, Fault};
use crate::random::{micros, millis, seconds};
use crate::restart;
use crate::world::World;

const PROBE_INTERVAL: Duration = seconds(3);
/// 15 s of silence, 5 s until an initiation may be repeated, a probe's interval, and jitter.
const RESUMPTION: Duration = seconds(25);
/// A sender that has the wrong address also needs three unanswered initiations to look it up.
const RESUMPTION_BY_NAME: Duration = seconds(42);
/// Simultaneous bursts in a calm. Together they fit into the queue that awaits one handshake.
const TALKERS: usize = 3;

/// The seeds take turns at the first fault, so that even a few of them meet every kind.
pub fn play(world: &mut World, seed: u64, life: Duration) {
    let (name, _, fault) = FAULTS[(seed % FAULTS.len() as u64) as usize];
    let mut first_fault = Some((name, fault));
    let sites = 0..world.machines.len();
    sites.clone().for_each(|site| world.start(site));
    while world.age() < life {
        world.notes.clear();
        storm(world, first_fault.take());
        world.tally.count("storms");
        resume(world);
        calm(world);
        // Half of the storms meet live sessions. The rest meet old ones, or none.
        let (least, most) = world.random.pick(&[(1, 150), (150, 1200)]);
        let pause = world.random.time(seconds(least), seconds(most));
        let pause = pause.min(life.saturating_sub(world.age()));
        (world.tally).add("seconds without packets between storms", pause.as_secs());
        world.run_for(pause);
    }
    sites.for_each(|site| world.crash(site));
}

/// Most faults and traffic meet on one link, and some within microseconds.
fn storm(world: &mut World, mut first_fault: Option<(&'static str, Fault)>) {
    let centre = world.any_site();
    let partner = world.other_site(centre);
    let length = world.random.time(micros(200), seconds(200));
    for _ in 0..=world.random.below(8) {
        let (site, other) = match world.random.below(4) {
            0 => (partner, world.other_site(partner)),
            1 => (partner, centre),
            _ => (centre, partner),
        };
        // This lead time lets a burst reach the far side at the same moment as the fault.
        let lead = 3 * world.wan.latency + millis(1);
        let at = lead + world.random.time(micros(10), length);
        let (name, fault) = first_fault.take().unwrap_or_else(|| choose_fault(world));
        world.after(at, move |world| {
            world.note(format_args!("{name} ({site}, {other})"));
            world.tally.count(name);
            world.tally.count("faults in all");
            fault(world, site, other);
        });
        let trips = world.random.pick(&[1, 1, 2, 3]) * world.wan.latency;
        let just_before = world.random.time(micros(1), micros(300));
        burst(world, at - just_before, site, other);
        burst(world, at - just_before - trips, other, site);
        for most in [millis(1), seconds(1), seconds(100)] {
            let (from, to) = world.random.pick(&[(site, other), (other, site)]);
            let later = world.random.time(most / 1000, most);
            burst(world, at + later, from, to);
        }
    }
    // The extra second lets datagrams from an abandoned address arrive.
    while world.age() < world.healed_at + seconds(1) {
        world.run_until(world.healed_at + seconds(1), |_| false);
    }
    world.note("healed");
}

fn choose_fault(world: &mut World) -> (&'static str, Fault) {
    let mut lot = world.random.below(FAULTS.iter().map(|it| it.1).sum());
    for (name, weight, fault) in FAULTS {
        match lot.checked_sub(weight) {
            Some(rest) => lot = rest,
            None => return (name, fault),
        }
    }
    unreachable!("the lot is below the sum of the weights")
}

fn burst(world: &mut World, delay: Duration, from: usize, to: usize) {
    let most = if world.random.one_in(12) { 500 } else { 16 };
    let (flow, count) = (world.flow(from, to), world.random.scaled(1, most));
    world.after(delay, move |world| world.send(flow, count as usize));
}

/// On every link, one direction must resume with no help from the other. Then the other must.
fn resume(world: &mut World) {
    for one in 0..world.machines.len() {
        for other in 0..one {
            if world.config.next_hop(one, other) == other {
                let (from, to) = world.random.pick(&[(one, other), (other, one)]);
                probe(world, from, to);
                world.run_for(millis(1));
                assert!(
                    knows_address(world, to, from),
                    "roaming: gateway {to} has heard from {from}, but has an old address for it"
                );
                probe(world, to, from);
            }
        }
    }
}

fn knows_address(world: &World, site: usize, peer: usize) -> bool {
    let control = &world.machines[site].gateway.as_ref().unwrap().host.control;
    control.endpoint(peer).map(|it| it.remote()) == Some(world.config.sites[peer].address)
}

fn probe(world: &mut World, from: usize, to: usize) {
    let (limit, kind) = match knows_address(world, from, to) {
        true => (RESUMPTION, "resumptions that took a while"),
        false => (RESUMPTION_BY_NAME, "resumptions from an old address"),
    };
    let (start, first, flow) = (world.age(), world.audit.next_number(), world.flow(from, to));
    for sent in 1.. {
        world.send(flow, 1);
        let has_resumed = |world: &World| world.audit.missing(first..first + sent).count() < sent;
        let end = (world.age() + PROBE_INTERVAL).min(start + limit);
        if world.run_until(end, has_resumed) {
            (world.tally).count(if sent == 1 {
                "resumptions at once"
            } else {
                kind
            });
            return;
        }
        assert!(
            world.age() < start + limit,
            "resumption: nothing has got from gateway {from} to {to} for {limit:?}"
        );
    }
}

/// Without faults no packet may be lost, whatever the age of the keys, and not in a restart either.
fn calm(world: &mut World) {
    world.note("resumed");
    let one = world.any_site();
    let other = world.other_site(one);
    for _ in 0..=world.random.below(6) {
        if world.random.one_in(8) {
            restart_soon(world, one, other);
        }
        let first = world.audit.next_number();
        for talker in 0..=world.random.below(TALKERS) {
            let to = if talker == 2 {
                world.other_site(one)
            } else {
                other
            };
            let (from, to) = world.random.pick(&[(one, to), (to, one)]);
            let count = world
                .random
                .scaled(1, (MAX_STAGED_PACKETS / TALKERS - 1) as u64);
            let flow = world.flow(from, to);
            world.send(flow, count as usize);
        }
        // A handshake may have to wait, before the hub and behind it.
        let (numbers, limit) = (first..world.audit.next_number(), 3 * REKEY_TIMEOUT);
        world.run_for(2 * world.wan.latency + millis(1));
        let missing = |world: &World| world.audit.missing(numbers.clone()).next();
        world.run_until(world.age() + limit, |world| missing(world).is_none());
        if let Some(flow) = missing(world) {
            panic!("loss in a calm: a packet of {flow:?} has not come in {limit:?}");
        }
        (world.tally).add("delivered in a calm, with none lost", numbers.len() as u64);
        let gap = world.random.time(seconds(4), seconds(190));
        world.run_for(gap);
    }
}

/// Begins a restart, and returns when the next packets will meet one of its pauses.
fn restart_soon(world: &mut World, one: usize, other: usize) {
    let site = world.random.pick(&[one, other]);
    restart::begin(world, site, None);
    world.tally.count("restarts in a calm");
    let is_paused = |world: &World| {
        let restart = world.machines[site].restart.as_ref();
        restart.is_some_and(|it| it.queued.is_some())
    };
    let most = world.random.time(micros(50), millis(600));
    world.run_until(world.age() + most, is_paused);
}

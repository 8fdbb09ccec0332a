//! What can go wrong. Each fault ends by itself, and affects one site or one link.

use std::time::Duration;

use tightwire_protocol::limits::{LOAD_THRESHOLD, REKEY_TIMEOUT, REPLAY_WINDOW};
use tightwire_protocol::{PrivateKey, data};

use crate::audit::{Flow, SHORTEST};
use crate::config::{HUB, SPOKES, public_address};
use crate::control::Job;
use crate::random::{micros, millis, seconds};
use crate::restart::{self, Fate};
use crate::wan::Impairment;
use crate::world::{UNIX_TIME_AT_START, World};

pub type Fault = fn(&mut World, usize, usize);

/// Each fault with its weight. Faults that take long to simulate have a lower weight.
pub const FAULTS: [(&str, usize, Fault); 27] = [
    ("fault: loss", 60, loss),
    ("fault: duplication", 60, duplication),
    ("fault: reordering", 60, reordering),
    ("fault: corruption", 30, corruption),
    ("fault: replay", 40, replay),
    ("fault: partition", 50, partition),
    ("fault: roaming", 60, roam),
    ("fault: crash", 30, crash),
    ("fault: restart", 40, |world, site, _| {
        restart::begin(world, site, None)
    }),
    ("fault: restart that goes wrong", 150, doomed_restart),
    ("fault: wall clock jumps", 40, set_wall_clock),
    ("fault: suspend", 40, suspend),
    ("fault: stalled thread or NIC", 80, stall),
    ("fault: kernel refuses writes", 40, refuse_writes),
    ("fault: NICs exchanged", 30, exchange_nics),
    ("fault: peers forced to move", 60, move_peers),
    ("fault: standby and takeover", 20, stand_by),
    ("fault: peers watched", 10, probe_peers),
    ("fault: forged source", 20, forge_source),
    ("fault: handshake flood", 4, flood),
    ("fault: torrent", 1, torrent),
    (
        "fault: reload with a new private key",
        20,
        change_private_key,
    ),
    (
        "fault: reload with a new preshared key",
        20,
        change_preshared_key,
    ),
    ("fault: reload without a peer", 40, omit_peer),
    ("fault: reload that replaces all peers", 40, replace_peers),
    ("fault: reload of allowed IPs", 30, toggle_relay),
    ("fault: reload of keepalives", 20, keep_alive),
];

/// No gateway ever has this address.
const STRANGER: usize = 20;

/// From less than a round trip to more than a key's life.
fn a_while(world: &mut World) -> Duration {
    let least = world.random.pick(&[micros(100), seconds(1)]);
    world.random.time(least, seconds(250))
}

fn impairment(world: &mut World) -> Impairment {
    let time = world.random.time(millis(100), seconds(200));
    Impairment {
        until: world.disturb_for(time),
        one_in: world.random.pick(&[1, 2, 2, 3, 10]),
    }
}

fn loss(world: &mut World, _: usize, _: usize) {
    world.wan.loss = impairment(world);
}

fn duplication(world: &mut World, _: usize, _: usize) {
    (world.wan.duplication, world.wan.longest_delay) = (impairment(world), a_while(world));
}

fn reordering(world: &mut World, _: usize, _: usize) {
    (world.wan.reordering, world.wan.longest_delay) = (impairment(world), a_while(world));
}

fn corruption(world: &mut World, _: usize, _: usize) {
    world.wan.corruption = impairment(world);
}

fn replay(world: &mut World, _: usize, _: usize) {
    let delay = a_while(world);
    replay_after(world, delay);
}

/// Some replays come from another address, and so reach another queue.
fn replay_after(world: &mut World, delay: Duration) {
    let recorded = world.wan.recorded.clone();
    world.after(delay, |world| {
        for mut datagram in recorded {
            if world.random.one_in(4) {
                datagram.from = public_address(STRANGER + world.any_site(), world.config.outer);
            }
            world.tally.count("datagrams replayed");
            world.arrive(datagram);
        }
    });
}

/// Cuts one direction of a link, both, or all links of a site.
fn partition(world: &mut World, site: usize, other: usize) {
    let (time, extent) = (
        world.random.time(seconds(1), seconds(700)),
        world.random.below(3),
    );
    let until = world.disturb_for(time);
    for other in (0..world.machines.len()).filter(|&it| it == other || extent == 2) {
        world.wan.cut_until.insert((site, other), until);
        if extent > 0 {
            world.wan.cut_until.insert((other, site), until);
        }
    }
}

/// There are few addresses, so that a site often gets one that another has left.
fn roam(world: &mut World, site: usize, _: usize) {
    let addresses = (0..6).map(|number| public_address(number, world.config.outer));
    let free: Vec<_> = (addresses.filter(|&it| world.config.site_at(it).is_none())).collect();
    world.config.sites[site].address = world.random.pick(&free);
    if world.random.one_in(2) {
        world.ask(site, Job::LoseAddress);
    }
}

/// What was recorded before comes again afterwards, when a lost replay window would let it through.
fn doomed_restart(world: &mut World, site: usize, _: usize) {
    let fate = Fate::choose(world);
    restart::begin(world, site, Some(fate));
    let delay = world.random.time(millis(1), seconds(1));
    world.after(delay, |world| replay_after(world, seconds(1)));
}

fn crash(world: &mut World, site: usize, other: usize) {
    world.crash(site);
    // A reboot empties /run.
    if world.random.one_in(2) {
        world.machines[site].disk.state = None;
    }
    let (downtime, calls) = (a_while(world), world.random.one_in(2));
    world.after(downtime, move |world| {
        world.start(site);
        if calls {
            world.ask(site, Job::Initiate { site: other });
        }
    });
}

fn set_wall_clock(world: &mut World, site: usize, _: usize) {
    let error = world.random.time(seconds(1), seconds(1_000_000_000));
    let epochs = [UNIX_TIME_AT_START - error, UNIX_TIME_AT_START + error];
    let epoch = world.random.pick(&epochs);
    let is_back = epoch < std::mem::replace(&mut world.machines[site].epoch, epoch);
    (world.tally).count(["clocks set forward", "clocks set back"][usize::from(is_back)]);
}

fn suspend(world: &mut World, site: usize, _: usize) {
    let time = world.random.time(seconds(1), seconds(700));
    let until = world.disturb_for(time);
    if let Some(gateway) = &mut world.machines[site].gateway {
        gateway.suspend(until);
    }
}

fn stall(world: &mut World, site: usize, _: usize) {
    let time = world.random.time(micros(100), seconds(8));
    let until = world.disturb_for(time);
    if let Some(gateway) = &mut world.machines[site].gateway {
        gateway.stall(until, &mut world.random);
    }
}

fn refuse_writes(world: &mut World, site: usize, other: usize) {
    let flow = world.flow(other, site);
    world.send(flow, 3);
    for (delay, refuses) in [(Duration::ZERO, true), (a_while(world), false)] {
        world.after(delay, move |world| {
            if let Some(gateway) = &mut world.machines[site].gateway {
                gateway.host.let_kernel_refuse(refuses);
            }
        });
    }
}

fn exchange_nics(world: &mut World, site: usize, _: usize) {
    world.ask(site, Job::ExchangeNics);
}

fn move_peers(world: &mut World, one: usize, other: usize) {
    for (here, site) in [(one, other), (other, one)].repeat(4) {
        let (delay, lane) = (
            world.random.time(micros(1), millis(200)),
            world.random.below(6),
        );
        world.after(delay, move |world| {
            world.ask(here, Job::MovePeer { site, lane })
        });
    }
}

fn stand_by(world: &mut World, site: usize, _: usize) {
    world.ask(site, Job::StandBy(true));
    let time = a_while(world);
    world.after(time, move |world| world.ask(site, Job::StandBy(false)));
}

/// Probing is no fault in itself, but it makes handshakes far more frequent than other timers do.
fn probe_peers(world: &mut World, site: usize, _: usize) {
    world.ask(site, Job::WatchPeers(true));
    let time = world.random.time(seconds(1), seconds(60));
    world.after(time, move |world| world.ask(site, Job::WatchPeers(false)));
}

/// The hub may speak for the spokes, so it forges nothing.
fn forge_source(world: &mut World, site: usize, _: usize) {
    let from = if site == HUB { SPOKES[0] } else { site };
    let (to, claims) = (world.other_site(from), world.other_site(from));
    let flow = world.flow(from, to);
    // The forged packets must not inherit the verdict of the honest ones around them.
    for claims in [from, claims, from] {
        world.send(Flow { claims, ..flow }, 3);
    }
}

/// Enough load to make the gateway demand cookies, during an honest initiation and its retry.
fn flood(world: &mut World, _: usize, _: usize) {
    let recorded = world.wan.recorded.iter();
    let mut handshakes = recorded.filter(|it| !data::is_data(&it.payload) && it.payload[0] != 3);
    let Some(mut datagram) = handshakes.next().cloned() else {
        return;
    };
    if let Some(site) = world.config.site_at(datagram.to) {
        let caller = world.other_site(site);
        world.ask(caller, Job::Initiate { site });
    }
    datagram.from = public_address(STRANGER, world.config.outer);
    for delay in [Duration::ZERO, REKEY_TIMEOUT] {
        let copies = vec![datagram.clone(); LOAD_THRESHOLD];
        world.after(delay, |world| {
            copies.into_iter().for_each(|it| world.arrive(it))
        });
    }
}

/// Sends more than a replay window under one key, and then replays the first datagrams.
fn torrent(world: &mut World, from: usize, to: usize) {
    const BURST: u64 = 1100;
    let (len, flow) = (SHORTEST, world.flow(from, to));
    world.send(flow, 1);
    for burst in 0..REPLAY_WINDOW / BURST + 3 {
        world.after(seconds(1) + millis(2 * burst), move |world| {
            if burst == 1 {
                replay_after(world, millis(30));
            }
            world.send(Flow { len, ..flow }, BURST as usize);
        });
    }
}

/// Each site reloads after a delay of its own.
fn reload(world: &mut World, sites: impl IntoIterator<Item = usize>) {
    for site in sites {
        let delay = world.random.time(micros(1), seconds(30));
        world.after(delay, move |world| world.ask(site, Job::Reload));
    }
}

fn change_private_key(world: &mut World, site: usize, _: usize) {
    let (key, site) = (
        PrivateKey::from_bytes(world.random.secret()),
        &mut world.config.sites[site],
    );
    (site.public_key, site.key) = (key.public_key(), key);
    reload(world, 0..world.machines.len());
}

fn change_preshared_key(world: &mut World, site: usize, other: usize) {
    (world.config).set_preshared_key(site, other, world.random.secret());
    reload(world, [site, other]);
}

fn omit_peer(world: &mut World, site: usize, other: usize) {
    for (delay, omits) in [(Duration::ZERO, Some(other)), (a_while(world), None)] {
        world.after(delay, move |world| {
            world.config.sites[site].omits = omits;
            world.ask(site, Job::Reload);
        });
    }
}

/// The second replacement may reuse the IDs that the first has freed.
fn replace_peers(world: &mut World, site: usize, _: usize) {
    for delay in [Duration::ZERO, world.random.time(micros(10), seconds(2))] {
        world.after(delay, move |world| world.ask(site, Job::ReplacePeers));
    }
}

fn toggle_relay(world: &mut World, _: usize, _: usize) {
    world.config.is_relayed ^= true;
    reload(world, SPOKES);
}

fn keep_alive(world: &mut World, site: usize, _: usize) {
    let (interval, time) = (
        world.random.pick(&[5, 25]),
        world.random.time(seconds(10), seconds(300)),
    );
    for (delay, keepalive) in [(Duration::ZERO, Some(interval)), (time, None)] {
        world.after(delay, move |world| {
            world.config.sites[site].keepalive = keepalive;
            world.ask(site, Job::Reload);
        });
    }
}

//! The gateways and the WAN on one clock, which jumps from each deadline to the next.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use tightwire_engine_rig::{Family, Packet};

use crate::audit::{Audit, Flow, SHORTEST, describe};
use crate::config::{Config, HUB, MTU, are_spokes};
use crate::control::{Disk, Job};
use crate::host::Output;
use crate::random::{Random, seconds};
use crate::restart::Restart;
use crate::run::History;
use crate::scheduler::Scheduler;
use crate::tally::Tally;
use crate::wan::Wan;

pub const UNIX_TIME_AT_START: Duration = seconds(1_700_000_000);

enum Event {
    Datagram(Packet),
    Callback(Box<dyn FnOnce(&mut World)>),
}

/// A packet for a gateway.
pub enum Input {
    Lan(Packet),
    Tun(Packet),
    Wan(Packet),
}

pub struct Machine {
    pub gateway: Option<Scheduler>,
    pub restart: Option<Restart>,
    /// What its wall clock would have shown at the network's beginning.
    pub epoch: Duration,
    pub disk: Disk,
}

pub struct World {
    pub random: Random,
    pub config: Config,
    /// By site.
    pub machines: Vec<Machine>,
    pub wan: Wan,
    pub audit: Audit,
    pub tally: Tally,
    /// The latest storm's faults, for the report of a failure.
    pub notes: Vec<String>,
    /// When all faults so far will be over, and every late datagram will have come.
    pub healed_at: Duration,
    history: History,
    now: Duration,
    queue: BTreeMap<(Duration, u64), Event>,
    last_event: u64,
}

impl World {
    pub fn new(seed: u64, history: History) -> World {
        let mut random = Random::new(seed);
        let config = Config::new(&mut random);
        let machine = |_| Machine {
            gateway: None,
            restart: None,
            epoch: UNIX_TIME_AT_START,
            disk: Disk::default(),
        };
        World {
            machines: config.sites.iter().map(machine).collect(),
            wan: Wan::new(&mut random),
            random,
            config,
            audit: Audit::default(),
            tally: Tally::default(),
            notes: Vec::new(),
            healed_at: Duration::ZERO,
            history,
            now: Duration::ZERO,
            queue: BTreeMap::new(),
            last_event: 0,
        }
    }

    pub fn age(&self) -> Duration {
        self.now
    }

    pub fn note(&mut self, entry: impl Display) {
        self.print(|| &entry);
        self.notes.push(format!("  {:?}: {entry}", self.now));
    }

    fn print<T: Display>(&self, entry: impl FnOnce() -> T) {
        if self.history == History::Printed {
            println!("{:12.6} {}", self.now.as_secs_f64(), entry());
        }
    }

    /// Returns the end of a fault that lasts so long.
    pub fn disturb_for(&mut self, time: Duration) -> Duration {
        self.healed_at = self.healed_at.max(self.now + time);
        self.now + time
    }

    /// The network does not count as healed before the callback has run.
    pub fn after(&mut self, delay: Duration, callback: impl FnOnce(&mut World) + 'static) {
        self.last_event += 1;
        let at = self.disturb_for(delay);
        (self.queue).insert((at, self.last_event), Event::Callback(Box::new(callback)));
    }

    /// Stops early once `is_done`, and returns whether it was.
    pub fn run_until(&mut self, end: Duration, is_done: impl Fn(&World) -> bool) -> bool {
        while !is_done(self) {
            let due =
                |machine: &Machine| machine.gateway.as_ref().map_or(Duration::MAX, |it| it.due);
            let (due, site) = self.machines.iter().map(due).zip(0..).min().unwrap();
            if let Some(first) = self.queue.first_entry()
                && first.key().0 <= due.min(end)
            {
                self.now = first.key().0;
                match first.remove() {
                    Event::Datagram(datagram) => self.arrive(datagram),
                    Event::Callback(callback) => callback(self),
                }
            } else if due <= end {
                self.now = due;
                self.step(site);
            } else {
                self.now = end;
                return false;
            }
        }
        true
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.now + time, |_| false);
    }

    pub fn start(&mut self, site: usize) {
        let (machine, random) = (&mut self.machines[site], &mut self.random);
        if machine.gateway.is_none() {
            let (time, disk) = ((self.now, machine.epoch + self.now), machine.disk.clone());
            (self.tally).add("starts with a saved state", disk.state.is_some().into());
            let gateway = Scheduler::start(time, site, &self.config, disk, random, &mut self.tally);
            let threads = gateway.host.control.lanes.threads();
            machine.gateway = Some(gateway);
            self.print(|| format!("{site} starts with {threads:?}"));
        }
    }

    pub fn prepare_successor(&mut self, site: usize) -> Scheduler {
        let machine = &self.machines[site];
        let (gateway, time) = (
            machine.gateway.as_ref(),
            (self.now, machine.epoch + self.now),
        );
        (gateway.unwrap()).successor(time, &self.config, &mut self.random, &mut self.tally)
    }

    pub fn crash(&mut self, site: usize) {
        let machine = &mut self.machines[site];
        let (gateway, restart) = (machine.gateway.take(), machine.restart.take());
        (gateway.iter()).for_each(|it| machine.disk = it.host.control.disk.clone());
        self.end(gateway);
        self.end(restart.and_then(|it| it.other));
    }

    pub fn end(&mut self, process: Option<Scheduler>) {
        if let Some(process) = process {
            let clock = process.clock(self.now);
            process.host.crash(clock, &mut self.tally);
        }
    }

    /// A gateway that is down misses the job.
    pub fn ask(&mut self, site: usize, job: Job) {
        let machine = &mut self.machines[site];
        if let Some(restart) = machine.restart.as_mut().filter(|_| job.changes_settings()) {
            restart.jobs.push(job);
        } else if let Some(gateway) = &mut machine.gateway {
            gateway.wake(self.now).control.jobs.push_back(job);
            self.print(|| format!("{site} is asked to {job:?}"));
        }
    }

    pub fn any_site(&mut self) -> usize {
        self.random.below(self.machines.len())
    }

    pub fn other_site(&mut self, site: usize) -> usize {
        let count = self.machines.len();
        (site + 1 + self.random.below(count - 1)) % count
    }

    /// Most flows have short packets, which cost the simulation least.
    pub fn flow(&mut self, from: usize, to: usize) -> Flow {
        let longest = self.random.pick(&[100, 100, 100, 100, 300, MTU]);
        Flow {
            from,
            to,
            claims: from,
            family: self.random.pick(&Family::BOTH),
            port: 1000 + self.random.below(6) as u16,
            len: SHORTEST + self.random.below(longest + 1 - SHORTEST),
        }
    }

    /// Sends from a host on the LAN, or from the gateway itself.
    pub fn send(&mut self, flow: Flow, count: usize) {
        let is_local = self.random.one_in(5);
        let first = self.audit.next_number();
        self.print(|| format!("packets {:?} set out: {flow:?}", first..first + count));
        self.tally.add("packets sent", count as u64);
        for _ in 0..count {
            let packet = self.audit.issue(flow);
            let input = if is_local { Input::Tun } else { Input::Lan };
            self.feed(flow.from, input(packet));
        }
    }

    /// A datagram reaches whoever has its address now.
    pub fn arrive(&mut self, datagram: Packet) {
        let Some(site) = self.config.site_at(datagram.to) else {
            return self.tally.count("datagrams to an address that was left");
        };
        let (from, message) = (datagram.from, &datagram.payload);
        self.print(|| format!("{site} gets from {from}: {}", describe(message)));
        if !self.feed(site, Input::Wan(datagram)) {
            self.tally.count("datagrams to a gateway that is down");
        }
    }

    /// Returns whether the gateway is there to take it.
    pub fn feed(&mut self, site: usize, input: Input) -> bool {
        let machine = &mut self.machines[site];
        let awake = |it: &&mut Scheduler| self.now >= it.suspended_until;
        let Some(gateway) = machine.gateway.as_mut().filter(awake) else {
            return false;
        };
        match (
            machine.restart.as_mut().and_then(|it| it.queued.as_mut()),
            input,
        ) {
            (Some(queued), input) => queued.push(input),
            (None, Input::Lan(packet)) => gateway.wake(self.now).arrive_on_lan(&packet),
            (None, Input::Tun(packet)) => gateway.wake(self.now).arrive_on_tun(&packet),
            (None, Input::Wan(datagram)) => gateway.wake(self.now).arrive_on_wan(datagram),
        }
        true
    }

    fn step(&mut self, site: usize) {
        let (machine, mut outputs) = (&mut self.machines[site], Vec::new());
        let (gateway, wall) = (machine.gateway.as_mut().unwrap(), machine.epoch + self.now);
        let (random, tally) = (&mut self.random, &mut self.tally);
        gateway.step((self.now, wall), &self.config, random, tally, &mut outputs);
        for output in outputs {
            match output {
                Output::Wan(datagram) => self.transmit(site, datagram),
                Output::Lan(packet) => self.deliver(site, packet, false),
                Output::Tun(packet) => self.deliver(site, packet, true),
                Output::Refusal => self.tally.count("packets refused with ICMP"),
            }
        }
    }

    fn transmit(&mut self, site: usize, mut datagram: Packet) {
        let (to, message) = (datagram.to, &datagram.payload);
        self.print(|| format!("{site} sends to {to}: {}", describe(message)));
        self.audit.note_sent(self.now, site, &datagram);
        self.tally.count("datagrams sent");
        datagram.from = self.config.sites[site].address;
        let (ends, earliest) = (
            (site, self.config.site_at(datagram.to)),
            self.now + self.wan.latency,
        );
        let arrive = |delay: Duration, datagram| {
            if !delay.is_zero() {
                self.healed_at = self.healed_at.max(earliest + delay);
            }
            self.last_event += 1;
            (self.queue).insert(
                (earliest + delay, self.last_event),
                Event::Datagram(datagram),
            );
        };
        let (random, tally) = (&mut self.random, &mut self.tally);
        (self.wan).carry(self.now, ends, datagram, random, tally, arrive);
    }

    fn deliver(&mut self, site: usize, packet: Packet, is_from_tun: bool) {
        let (number, flow) = self.audit.identify(&packet);
        self.print(|| format!("{site} delivers packet {number}"));
        let may_be_relayed = are_spokes(flow.from, flow.to);
        if site == HUB && may_be_relayed && is_from_tun {
            // Linux routes it into the tunnel again.
            let ttl = packet.ttl - 1;
            self.feed(site, Input::Tun(Packet { ttl, ..packet }));
            return;
        }
        let gateway = self.machines[site].gateway.as_ref().unwrap();
        self.audit.note_delivered(self.now, site, number);
        assert!(
            may_be_relayed || !gateway.has_revoked[flow.from],
            "wrong side: gateway {site} delivered packet {number} from the removed peer {}",
            flow.from
        );
        self.tally.count(match is_from_tun {
            _ if may_be_relayed && self.config.is_relayed => "delivered while the hub relays",
            true => "delivered to a TUN device",
            false => "delivered to a LAN port",
        });
    }
}

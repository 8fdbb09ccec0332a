//! The gateways and the WAN on one clock, which jumps from each deadline to the next.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use crate::audit::{Audit, Flow, SHORTEST, describe};
use crate::chance::{Chance, seconds};
use crate::config::{Config, HUB, are_spokes};
use crate::daemon::Job;
use crate::host::{Host, Output};
use crate::plan::MTU;
use crate::run::History;
use crate::scheduler::Scheduler;
use crate::tally::Tally;
use crate::wan::Wan;
use crate::wire::{Family, Packet};

pub const UNIX_TIME_AT_START: Duration = seconds(1_700_000_000);

enum Event {
    RxPacket(Packet),
    Deed(Box<dyn FnOnce(&mut World)>),
}

pub struct Machine {
    pub gateway: Option<Scheduler>,
    /// What its wall clock would have shown at the network's beginning.
    pub epoch: Duration,
    /// The latest handshake timestamp, which the daemon keeps on disk.
    clock_mark: Duration,
}

pub struct World {
    pub chance: Chance,
    pub config: Config,
    /// By site.
    pub machines: Vec<Machine>,
    pub wan: Wan,
    pub audit: Audit,
    pub tally: Tally,
    /// The latest storm's faults, for the report of a failure.
    pub diary: Vec<String>,
    /// When all faults so far will be over, and every late datagram will have come.
    pub healed_at: Duration,
    history: History,
    now: Duration,
    agenda: BTreeMap<(Duration, u64), Event>,
    events: u64,
}

impl World {
    pub fn new(seed: u64, history: History) -> World {
        let mut chance = Chance::new(seed);
        let config = Config::new(&mut chance);
        let machine = |_| Machine {
            gateway: None,
            epoch: UNIX_TIME_AT_START,
            clock_mark: Duration::ZERO,
        };
        World {
            machines: config.sites.iter().map(machine).collect(),
            wan: Wan::new(&mut chance),
            chance,
            config,
            audit: Audit::default(),
            tally: Tally::default(),
            diary: Vec::new(),
            healed_at: Duration::ZERO,
            history,
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            events: 0,
        }
    }

    pub fn age(&self) -> Duration {
        self.now
    }

    pub fn note(&mut self, entry: impl Display) {
        self.print(|| &entry);
        self.diary.push(format!("  {:?}: {entry}", self.now));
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

    /// The network does not count as healed before it is done.
    pub fn after(&mut self, delay: Duration, deed: impl FnOnce(&mut World) + 'static) {
        self.events += 1;
        let at = self.disturb_for(delay);
        (self.agenda).insert((at, self.events), Event::Deed(Box::new(deed)));
    }

    /// Stops early once `is_done`, and returns whether it was.
    pub fn run_until(&mut self, end: Duration, is_done: impl Fn(&World) -> bool) -> bool {
        while !is_done(self) {
            let due =
                |machine: &Machine| machine.gateway.as_ref().map_or(Duration::MAX, |it| it.due);
            let (due, site) = self.machines.iter().map(due).zip(0..).min().unwrap();
            if let Some(first) = self.agenda.first_entry()
                && first.key().0 <= due.min(end)
            {
                self.now = first.key().0;
                match first.remove() {
                    Event::RxPacket(datagram) => self.arrive(datagram),
                    Event::Deed(deed) => deed(self),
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
        let (machine, chance) = (&mut self.machines[site], &mut self.chance);
        if machine.gateway.is_none() {
            let mut gateway =
                Scheduler::start(self.now, site, &self.config, chance, &mut self.tally);
            (gateway.host.daemon.protocol).raise_timestamps(machine.clock_mark);
            let threads = gateway.host.daemon.lanes.threads();
            machine.gateway = Some(gateway);
            self.print(|| format!("{site} starts with {threads:?}"));
        }
    }

    pub fn crash(&mut self, site: usize) {
        let machine = &mut self.machines[site];
        if let Some(gateway) = machine.gateway.take() {
            machine.clock_mark = gateway.host.daemon.protocol.latest_timestamp();
            let clock = gateway.clock(self.now);
            gateway.host.crash(clock, &mut self.tally);
        }
    }

    /// A gateway that is down misses it.
    pub fn ask(&mut self, site: usize, job: Job) {
        if let Some(gateway) = &mut self.machines[site].gateway {
            gateway.rouse(self.now).daemon.jobs.push_back(job);
            self.print(|| format!("{site} is asked to {job:?}"));
        }
    }

    pub fn any_site(&mut self) -> usize {
        self.chance.below(self.machines.len())
    }

    pub fn other_site(&mut self, site: usize) -> usize {
        let count = self.machines.len();
        (site + 1 + self.chance.below(count - 1)) % count
    }

    /// Most have short packets, which cost the simulation least.
    pub fn flow(&mut self, from: usize, to: usize) -> Flow {
        let longest = self.chance.pick(&[100, 100, 100, 100, 300, MTU]);
        Flow {
            from,
            to,
            claims: from,
            family: self.chance.pick(&Family::BOTH),
            port: 1000 + self.chance.below(6) as u16,
            len: SHORTEST + self.chance.below(longest + 1 - SHORTEST),
        }
    }

    /// From a host on the LAN, or from the gateway itself.
    pub fn send(&mut self, flow: Flow, count: usize) {
        let is_local = self.chance.one_in(5);
        let first = self.audit.next_number();
        self.print(|| format!("packets {:?} set out: {flow:?}", first..first + count));
        self.tally.add("packets sent", count as u64);
        for _ in 0..count {
            let packet = self.audit.issue(flow);
            match self.listening(flow.from) {
                Some(host) if is_local => host.arrive_on_tun(&packet),
                Some(host) => host.arrive_on_lan(&packet),
                None => {}
            }
        }
    }

    /// A datagram reaches whoever has its address now.
    pub fn arrive(&mut self, datagram: Packet) {
        let Some(site) = self.config.site_at(datagram.to) else {
            return self.tally.count("datagrams to an address that was left");
        };
        let (from, message) = (datagram.from, &datagram.payload);
        self.print(|| format!("{site} gets from {from}: {}", describe(message)));
        match self.listening(site) {
            Some(host) => host.arrive_on_wan(datagram),
            None => self.tally.count("datagrams to a gateway that is down"),
        }
    }

    fn listening(&mut self, site: usize) -> Option<&mut Host> {
        let gateway = self.machines[site].gateway.as_mut()?;
        (self.now >= gateway.deaf_until).then(|| gateway.rouse(self.now))
    }

    fn step(&mut self, site: usize) {
        let (machine, mut outputs) = (&mut self.machines[site], Vec::new());
        let (gateway, wall) = (machine.gateway.as_mut().unwrap(), machine.epoch + self.now);
        let (chance, tally) = (&mut self.chance, &mut self.tally);
        gateway.step((self.now, wall), &self.config, chance, tally, &mut outputs);
        for output in outputs {
            match output {
                Output::Wan(datagram) => self.transmit(site, datagram),
                Output::Lan(packet) => self.deliver(site, &packet, false),
                Output::Tun(packet) => self.deliver(site, &packet, true),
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
            self.events += 1;
            (self.agenda).insert((earliest + delay, self.events), Event::RxPacket(datagram));
        };
        let (chance, tally) = (&mut self.chance, &mut self.tally);
        (self.wan).carry(self.now, ends, datagram, chance, tally, arrive);
    }

    fn deliver(&mut self, site: usize, packet: &Packet, is_from_tun: bool) {
        let (number, flow) = self.audit.identify(packet);
        self.print(|| format!("{site} delivers packet {number}"));
        let may_be_relayed = are_spokes(flow.from, flow.to);
        let gateway = self.machines[site].gateway.as_mut().unwrap();
        if site == HUB && may_be_relayed && is_from_tun {
            // Linux routes it into the tunnel again.
            return (gateway.rouse(self.now)).arrive_on_tun(&packet.after_hops(1));
        }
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

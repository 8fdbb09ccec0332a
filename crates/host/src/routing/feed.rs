//! Follows routes and rules on a thread of its own, so that a million of them hold up nothing.
//!
//! The table never lags for long. What would take long to bring up to date is left out until it
//! is, and its packets take the kernel path.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_route::RouteNetlinkMessage::{
    DelAddress, DelLink, DelRoute, DelRule, NewAddress, NewLink, NewRoute, NewRule,
};
use tightwire_sandbox::threads::watchdog::{Patience, Pulse, UNASKED_BEAT};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, Error, PollSet};

use super::expiry::Expiry;
use super::fib::{Fib, Table, Unsure};
use super::policy::{Policy, all_addresses};
use crate::netlink::{Address, Event, Link, Netlink, Route, RouteFilter, Via};

const GROUPS: [u32; 7] = [
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    // Changes to these delete or alter routes without a word.
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_NEXTHOP,
];
/// Routes to read or flatten before the table is published again. Reading them takes about 0.1 s.
const BUDGET: usize = 65_536;
/// Lets the events of one change gather.
const PAUSE: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_secs(1);
/// Further dumps of IPv6's routes. A route stays unknown only if each of them skips it.
const TOP_UPS: usize = 2;
/// Beyond this many, the news is that everything has changed.
const MAX_CHANGES: usize = 4096;

/// What has happened since it was last taken.
#[derive(Default)]
pub struct News {
    pub table: Option<Table>,
    /// The destinations whose routes may differ.
    pub changed: Vec<IpNet>,
    /// A route or rule of ours may be gone.
    pub may_lack_ours: bool,
}

impl News {
    fn note(&mut self, prefix: IpNet) {
        match self.changed.len() {
            ..MAX_CHANGES => self.changed.push(prefix),
            _ => self.changed = all_addresses(),
        }
    }

    fn note_everything(&mut self) {
        self.changed = all_addresses();
        self.may_lack_ours = true;
    }
}

#[derive(Default)]
struct Mailbox {
    news: Mutex<Option<News>>,
    posted: Condvar,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Option<News>> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The control thread's end. The thread runs as long as the process.
pub struct Feed(Arc<Mailbox>);

impl Feed {
    /// `tunnels` has the names of their devices. Returns once there is news.
    pub fn start(tunnels: Vec<String>, waker: Waker) -> Result<Self, Error> {
        let events = Netlink::open()?;
        events.subscribe(&GROUPS).to("follow routing changes")?;
        let mailbox = Arc::new(Mailbox::default());
        let follower = Follower {
            events,
            requests: Netlink::open()?,
            tunnels,
            fib: Fib::new(Policy::default()),
            expiry: Expiry::default(),
            states: HashMap::new(),
            is_sure: false,
            has_new_rules: false,
            is_replaying: false,
            has_lost_ipv6_routes: false,
            outbox: Outbox {
                draft: News::default(),
                mailbox: Arc::clone(&mailbox),
                waker,
            },
        };
        threads::spawn("routes", Role::PLAIN, || follower.run())?;
        drop(mailbox.posted.wait_while(mailbox.lock(), |it| it.is_none()));
        Ok(Self(mailbox))
    }

    pub fn has_news(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn take_news(&self) -> News {
        self.0.lock().take().unwrap_or_default()
    }
}

struct Outbox {
    draft: News,
    mailbox: Arc<Mailbox>,
    waker: Waker,
}

impl Outbox {
    fn post(&mut self, table: Table) {
        let draft = std::mem::take(&mut self.draft);
        let mut slot = self.mailbox.lock();
        let news = slot.get_or_insert_default();
        draft.changed.into_iter().for_each(|net| news.note(net));
        news.may_lack_ours |= draft.may_lack_ours;
        let _outdated = news.table.replace(table);
        drop(slot);
        self.mailbox.posted.notify_all();
        self.waker.wake_by_ref();
    }
}

struct Follower {
    events: Netlink,
    requests: Netlink,
    tunnels: Vec<String>,
    fib: Fib,
    expiry: Expiry,
    /// By device: whether it is up, and whether it has a carrier.
    states: HashMap<u32, (bool, bool)>,
    /// Whether the events have told all since the last dump.
    is_sure: bool,
    has_new_rules: bool,
    /// The events that wait may be older than the last dump.
    is_replaying: bool,
    has_lost_ipv6_routes: bool,
    outbox: Outbox,
}

impl Follower {
    fn run(mut self) {
        let mut poll = PollSet::default();
        poll.add(&self.events);
        let (mut is_flat, mut failures) = (true, 0u64);
        let pulse = Pulse::start(Patience::LongJobs, Waker::noop().clone());
        loop {
            pulse.beat();
            self.read_events();
            if let Err(error) = self.catch_up().to("read the host's routes") {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!("{}", error.to_line());
                }
                self.is_sure = false;
                self.outbox.post(Table::default());
                thread::sleep(RETRY);
                continue;
            }
            if !is_flat || !self.outbox.draft.changed.is_empty() {
                is_flat = self.fib.flatten(BUDGET);
                self.outbox.post(self.fib.table());
            }
            if is_flat && self.is_sure && !(self.is_replaying || self.has_new_rules) {
                poll.wait(Some(UNASKED_BEAT.min(self.expiry.time_left())));
                thread::sleep(PAUSE);
            }
        }
    }

    fn read_events(&mut self) {
        for _ in 0..BUDGET {
            let outcome = match self.events.event() {
                Ok(event) => self.handle(event),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.is_replaying = false;
                }
                Err(_) => Err(Unsure),
            };
            if outcome.is_err() {
                return self.is_sure = false;
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), Unsure> {
        let has_way = |is_touched: &dyn Fn(&Route) -> bool| self.fib.has_way(is_touched);
        let leads_through = |device| has_way(&|way| way.devices().any(|it| it == device));
        let has_touched_routes = match event {
            Event::Message(NewRoute(route), flags) => {
                return Route::read(route).map_or(Ok(()), |route| self.add(route, flags));
            }
            Event::Message(DelRoute(route), _) => {
                return Route::read(route).map_or(Ok(()), |route| self.remove(route));
            }
            Event::Message(NewRule(_) | DelRule(_), _) => {
                self.has_new_rules = true;
                false
            }
            Event::Message(NewLink(link), _) => {
                let link = Link::from(link);
                let earlier = self.states.insert(link.index, state(&link));
                earlier != Some(state(&link)) && leads_through(link.index)
            }
            Event::Message(DelLink(link), _) => {
                self.states.remove(&link.header.index);
                leads_through(link.header.index)
            }
            // A device's first address revives its members of multipath routes.
            Event::Message(NewAddress(_), _) => has_way(&has_dead_member),
            Event::Message(DelAddress(message), _) => Address::read(message).is_none_or(|gone| {
                let uses_it =
                    |way: &Route| way.via != Via::Local && way.source == Some(gone.net.addr());
                leads_through(gone.device) || has_way(&uses_it)
            }),
            Event::NextHop(id) => has_way(&|way| way.object == Some(id)),
            Event::Message(..) => false,
            Event::Unreadable => true,
        };
        if has_touched_routes {
            Err(Unsure)
        } else {
            Ok(())
        }
    }

    fn add(&mut self, route: Route, flags: u16) -> Result<(), Unsure> {
        self.outbox.draft.note(route.destination);
        // One that replaces a guard deletes it.
        self.outbox.draft.may_lack_ours |= route.metric >= crate::provision::LEAST_GUARD_METRIC;
        self.expiry.note(&route);
        self.fib.add(route, flags)
    }

    fn remove(&mut self, route: Route) -> Result<(), Unsure> {
        self.outbox.draft.note(route.destination);
        self.outbox.draft.may_lack_ours |= route.is_ours;
        self.has_lost_ipv6_routes |= route.destination.addr().is_ipv6();
        self.expiry.forget(&route);
        self.fib.remove(route, self.is_replaying)
    }

    fn catch_up(&mut self) -> io::Result<()> {
        self.is_sure = self.is_sure && !self.expiry.has_changed(&mut self.requests)?;
        if self.is_sure && !self.has_new_rules {
            return Ok(());
        }
        if !self.is_sure {
            self.events.discard_events();
        }
        // Links come first: their dump waits for a change that is under way to finish.
        let links = self.requests.links()?;
        let policy = Policy::new(&self.requests.rules()?, &self.tunnels);
        self.outbox.draft.note_everything();
        self.has_new_rules = false;
        if self.is_sure {
            self.fib.set_policy(policy);
            return Ok(());
        }
        self.states = links.iter().map(|it| (it.index, state(it))).collect();
        self.dump_routes(policy)?;
        self.is_sure = true;
        // An IPv6 dump finds its place again by counting, so a deletion can make it skip a route.
        for _ in 0..TOP_UPS {
            if !self.replay() {
                return Ok(());
            }
            let add = |route| self.fib.insert_if_unknown(route);
            self.requests.for_each_route(RouteFilter::Ipv6, add)?;
        }
        self.replay();
        Ok(())
    }

    /// Follows the events that came during a dump. Returns whether IPv6 lost a route by them.
    fn replay(&mut self) -> bool {
        (self.is_replaying, self.has_lost_ipv6_routes) = (true, false);
        self.read_events();
        self.has_lost_ipv6_routes
    }

    fn dump_routes(&mut self, policy: Policy) -> io::Result<()> {
        let withdrawn = Table {
            routes: Arc::default(),
            ..self.fib.table()
        };
        let (mut withdrawn, mut count) = (Some(withdrawn), 0);
        self.fib = Fib::new(policy);
        self.expiry.forget_all();
        self.requests.for_each_route(RouteFilter::All, |route| {
            self.expiry.note(&route);
            self.fib.insert(route);
            count += 1;
            if let Some(table) = withdrawn.take_if(|_| count == BUDGET) {
                self.outbox.post(table);
                self.outbox.draft.note_everything();
            }
        })?;
        self.fib.compact();
        Ok(())
    }
}

fn state(link: &Link) -> (bool, bool) {
    (link.is_up, link.has_carrier)
}

fn has_dead_member(way: &Route) -> bool {
    matches!(&way.via, Via::Multipath(members) if members.iter().any(|it| !it.is_live))
}

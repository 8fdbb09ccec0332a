//! Follows routes and rules on a thread of its own, so that a million routes delay no handshake.
//!
//! The published table never lags for long. A part that would take long to update is left out until
//! it is ready, and its packets take the kernel path meanwhile.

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
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat, MAX_BEAT_INTERVAL};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, Error, PollSet};

use super::expiry::Expiry;
use super::fib::{Fib, NeedsDump, Table};
use super::policy::{Policy, all_addresses};
use crate::netlink::{
    Address, Event, Events, Link, MIN_GUARD_METRIC, Netlink, Route, RouteFilter, Via,
};

const GROUPS: [u32; 7] = [
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    // Changes in these groups delete or alter routes without a route event.
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_NEXTHOP,
];
/// The routes to read or flatten before the table is published again. Reading takes about 0.1 s.
const BUDGET: usize = 65_536;
/// The wait after an event, so that the events of one change are handled together.
const PAUSE: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_secs(1);
/// The most repeats of the IPv6 dump. A route stays unknown only if every dump skips it.
const EXTRA_IPV6_DUMPS: usize = 2;
/// Beyond this many changed prefixes, an update reports that all addresses have changed.
const MAX_CHANGES: usize = 4096;

/// The changes since the control thread last took an update.
#[derive(Default)]
pub struct RouteUpdate {
    pub table: Option<Table>,
    /// The destinations whose routes may differ.
    pub changed: Vec<IpNet>,
    /// A route or rule of ours may be gone.
    pub may_lack_ours: bool,
}

impl RouteUpdate {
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
    update: Mutex<Option<RouteUpdate>>,
    posted: Condvar,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Option<RouteUpdate>> {
        self.update.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The control thread's handle to the routes thread, which runs as long as the process.
pub struct Feed(Arc<Mailbox>);

impl Feed {
    /// `tunnels` has the names of the tunnels' devices. Returns once the first table is ready.
    pub fn start(tunnels: Vec<String>, waker: Waker) -> Result<Self, Error> {
        let events = Events::of_routing(&GROUPS)?;
        let mailbox = Arc::new(Mailbox::default());
        let monitor = Monitor {
            events,
            requests: Netlink::open()?,
            tunnels,
            fib: Fib::new(Policy::default()),
            expiry: Expiry::default(),
            states: HashMap::new(),
            is_in_sync: false,
            has_new_rules: false,
            is_replaying: false,
            has_lost_ipv6_routes: false,
            publisher: Publisher {
                draft: RouteUpdate::default(),
                mailbox: Arc::clone(&mailbox),
                waker,
            },
        };
        threads::spawn("routes", Role::PLAIN, || monitor.run())?;
        drop(mailbox.posted.wait_while(mailbox.lock(), |it| it.is_none()));
        Ok(Self(mailbox))
    }

    pub fn has_update(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn take_update(&self) -> RouteUpdate {
        self.0.lock().take().unwrap_or_default()
    }
}

struct Publisher {
    draft: RouteUpdate,
    mailbox: Arc<Mailbox>,
    waker: Waker,
}

impl Publisher {
    fn post(&mut self, table: Table) {
        let draft = std::mem::take(&mut self.draft);
        let mut slot = self.mailbox.lock();
        let update = slot.get_or_insert_default();
        draft.changed.into_iter().for_each(|net| update.note(net));
        update.may_lack_ours |= draft.may_lack_ours;
        let _outdated = update.table.replace(table);
        drop(slot);
        self.mailbox.posted.notify_all();
        self.waker.wake_by_ref();
    }
}

struct Monitor {
    events: Events,
    requests: Netlink,
    tunnels: Vec<String>,
    fib: Fib,
    expiry: Expiry,
    /// For each device: whether it is up, and whether it has a carrier.
    states: HashMap<u32, (bool, bool)>,
    /// The events have described every change since the last dump.
    is_in_sync: bool,
    has_new_rules: bool,
    /// The waiting events may be older than the last dump.
    is_replaying: bool,
    has_lost_ipv6_routes: bool,
    publisher: Publisher,
}

impl Monitor {
    fn run(mut self) {
        let mut poll = PollSet::default();
        poll.add(&self.events);
        let mut is_flat = true;
        let heartbeat = Heartbeat::start(HangLimit::LongJobs, Waker::noop().clone());
        loop {
            heartbeat.beat();
            self.read_events();
            if let Err(error) = self.catch_up().to("read the host's routes") {
                tracing::warn!(target: "recurring", "{}", error.to_line());
                self.is_in_sync = false;
                self.publisher.post(Table::default());
                thread::sleep(RETRY);
                continue;
            }
            if !is_flat || !self.publisher.draft.changed.is_empty() {
                is_flat = self.fib.flatten(BUDGET);
                self.publisher.post(self.fib.table());
            }
            if is_flat && self.is_in_sync && !(self.is_replaying || self.has_new_rules) {
                poll.wait(Some(MAX_BEAT_INTERVAL.min(self.expiry.time_left())));
                thread::sleep(PAUSE);
            }
        }
    }

    fn read_events(&mut self) {
        for _ in 0..BUDGET {
            let outcome = match self.events.read() {
                Ok(event) => self.handle(event),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.is_replaying = false;
                }
                Err(_) => Err(NeedsDump),
            };
            if outcome.is_err() {
                return self.is_in_sync = false;
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), NeedsDump> {
        let any_info = |is_touched: &dyn Fn(&Route) -> bool| self.fib.any_info(is_touched);
        let leads_through = |device| any_info(&|info| info.devices().any(|it| it == device));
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
                    || any_info(&|info| contradicts_carrier(info, &link))
            }
            Event::Message(DelLink(link), _) => {
                self.states.remove(&link.header.index);
                leads_through(link.header.index)
            }
            // A device's first address revives its dead next hops in multipath routes.
            Event::Message(NewAddress(_), _) => any_info(&has_dead_member),
            Event::Message(DelAddress(message), _) => Address::read(message).is_none_or(|gone| {
                let uses_it =
                    |info: &Route| info.via != Via::Local && info.source == Some(gone.net.addr());
                leads_through(gone.device) || any_info(&uses_it)
            }),
            Event::NextHop(id) => any_info(&|info| info.object == Some(id)),
            Event::Message(..) => false,
            Event::Unreadable => true,
        };
        (!has_touched_routes).then_some(()).ok_or(NeedsDump)
    }

    fn add(&mut self, route: Route, flags: u16) -> Result<(), NeedsDump> {
        self.publisher.draft.note(route.destination);
        // A route that replaces a guard deletes the guard without a further event. Linux sets
        // NLM_F_EXCL in the event if there was no route with that metric.
        let may_replace = flags & netlink_packet_core::NLM_F_EXCL == 0;
        self.publisher.draft.may_lack_ours |= may_replace && route.metric >= MIN_GUARD_METRIC;
        self.expiry.note(&route);
        self.fib.add(route, flags)
    }

    fn remove(&mut self, route: Route) -> Result<(), NeedsDump> {
        self.publisher.draft.note(route.destination);
        self.publisher.draft.may_lack_ours |= route.is_ours;
        self.has_lost_ipv6_routes |= route.destination.addr().is_ipv6();
        self.expiry.forget(&route);
        self.fib.remove(route, self.is_replaying)
    }

    fn catch_up(&mut self) -> io::Result<()> {
        self.is_in_sync = self.is_in_sync && !self.expiry.has_changed(&mut self.requests)?;
        if self.is_in_sync && !self.has_new_rules {
            return Ok(());
        }
        if !self.is_in_sync {
            self.events.discard();
        }
        // Dump the links first, because that dump waits for a change in progress to finish.
        let links = self.requests.links()?;
        let policy = Policy::new(&self.requests.rules()?, &self.tunnels);
        self.publisher.draft.note_everything();
        self.has_new_rules = false;
        if self.is_in_sync {
            self.fib.set_policy(policy);
            return Ok(());
        }
        self.states = links.iter().map(|it| (it.index, state(it))).collect();
        self.dump_routes(policy)?;
        self.is_in_sync = true;
        // An IPv6 dump resumes by counting entries, so a deletion can make it skip a route.
        for _ in 0..EXTRA_IPV6_DUMPS {
            if !self.replay() {
                return Ok(());
            }
            let add = |route| self.fib.insert_if_unknown(route);
            self.requests.for_each_route(RouteFilter::Ipv6, add)?;
        }
        self.replay();
        Ok(())
    }

    /// Applies the events that came during a dump, and returns whether they deleted an IPv6 route.
    fn replay(&mut self) -> bool {
        (self.is_replaying, self.has_lost_ipv6_routes) = (true, false);
        self.read_events();
        self.has_lost_ipv6_routes
    }

    fn dump_routes(&mut self, policy: Policy) -> io::Result<()> {
        let (mut withdrawn, mut count) = (Some(self.fib.table().withdrawn()), 0);
        self.fib = Fib::new(policy);
        self.expiry.forget_all();
        self.requests.for_each_route(RouteFilter::All, |route| {
            self.expiry.note(&route);
            self.fib.insert(route);
            count += 1;
            if let Some(table) = withdrawn.take_if(|_| count == BUDGET) {
                self.publisher.post(table);
                self.publisher.draft.note_everything();
            }
        })?;
        self.fib.compact();
        Ok(())
    }
}

fn state(link: &Link) -> (bool, bool) {
    (link.is_up, link.has_carrier)
}

/// A route that is added during a short loss of carrier is marked `linkdown`. Linux clears the mark
/// up to a second later, and sends only a link event in which the carrier seems unchanged.
fn contradicts_carrier(info: &Route, link: &Link) -> bool {
    let contradicts = |device, is_live| device == link.index && is_live != link.has_carrier;
    match &info.via {
        &Via::Device { index, .. } => contradicts(index, info.is_live),
        Via::Multipath(members) => members.iter().any(|it| contradicts(it.device, it.is_live)),
        Via::Local | Via::Unreachable | Via::Other => false,
    }
}

fn has_dead_member(info: &Route) -> bool {
    matches!(&info.via, Via::Multipath(members) if members.iter().any(|it| !it.is_live))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::{MAIN_TABLE, Member};

    #[test]
    fn a_link_event_outdates_only_the_next_hops_that_contradict_its_carrier() {
        let routes = |index, is_live| {
            let gateway = None;
            let member = Member {
                device: index,
                gateway,
                weight: 1,
                is_live,
            };
            let route = |via| Route::new(MAIN_TABLE, "192.0.2.0/24".parse().unwrap(), 0, via);
            [
                Route {
                    is_live,
                    ..route(Via::Device { index, gateway })
                },
                route(Via::Multipath(vec![member])),
            ]
        };
        for (device, is_live, has_carrier, expected) in [
            (7, false, true, true),
            (7, true, false, true),
            (7, true, true, false),
            (7, false, false, false),
            (8, false, true, false),
        ] {
            let link = Link {
                index: 7,
                has_carrier,
                ..Link::default()
            };
            for route in routes(device, is_live) {
                assert_eq!(contradicts_carrier(&route, &link), expected, "{route:?}");
            }
        }
    }
}

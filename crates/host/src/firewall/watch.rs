//! The thread that repeats the survey.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use tightwire_sandbox::threads::watchdog::{Patience, Pulse};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, Error, EventFd, PollSet};

use super::events::Events;
use super::survey::Survey;
use super::{FilterHook, Place, obstacle};

/// Legacy iptables, IPVS and BPF links announce no changes, so they are polled at this interval.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While all traffic takes the kernel path, a new rule holds without our help.
const POLL_INTERVAL_WHILE_CLOSED: Duration = Duration::from_millis(500);
/// How long the fast path stays closed after the last rule has gone. Linux stops connection
/// tracking a moment after that rule, and only then forgets the TCP windows. If a reload brought
/// the rules back within that moment, conntrack would drop every connection whose packets it had
/// missed.
const HOLD_DOWN: Duration = Duration::from_secs(2);
/// The pause after a survey of the devices, in multiples of its time. A host with thousands of
/// devices thus spends a tenth of this thread on them.
const DEVICES_PAUSE: u32 = 9;
const XFRMNLGRP_POLICY: u32 = 4;

/// Follows the obstacles in the network namespace of the thread that started it.
pub struct Watch {
    news: Arc<Mutex<Option<Vec<FilterHook>>>>,
    /// Each is dropped after a survey. Dropping this ends the thread.
    requests: mpsc::SyncSender<mpsc::Sender<()>>,
    /// Wakes the thread for a request.
    bell: Arc<EventFd>,
}

impl Watch {
    /// Surveys once before it returns. Then a thread of its own calls `waker` after each survey
    /// whose result differs.
    pub fn start(waker: Waker) -> Result<Self, Error> {
        let bell = EventFd::new()?;
        let mut follower = Follower::new(Arc::clone(&bell))?;
        let mut known = follower.survey(true);
        let (requests, requested) = mpsc::sync_channel(1);
        let news = Arc::new(Mutex::new(Some(known.clone())));
        let outbox = Arc::clone(&news);
        let follow = move || {
            let pulse = Pulse::start(Patience::LongJobs, Waker::noop().clone());
            loop {
                follower.wait();
                let request = match requested.try_recv() {
                    Err(TryRecvError::Disconnected) => return,
                    request => request.ok(),
                };
                pulse.beat();
                let found = follower.survey(request.is_some());
                if found != known {
                    known.clone_from(&found);
                    *outbox.lock().unwrap_or_else(PoisonError::into_inner) = Some(found);
                    waker.wake_by_ref();
                }
            }
        };
        threads::spawn("firewall", Role::of_ports(), follow)?;
        Ok(Self {
            news,
            requests,
            bell,
        })
    }

    /// Returns after a survey that began after the call.
    pub fn catch_up(&self) {
        let (request, done) = mpsc::channel();
        let _ = self.requests.send(request);
        self.bell.ring();
        let _ = done.recv();
    }

    /// The newest result not yet taken, sorted by place. The first call always gives one.
    pub fn take_news(&self) -> Option<Vec<FilterHook>> {
        self.news
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
    }
}

/// Decides when to survey, and what.
struct Follower {
    survey: Survey,
    bell: Arc<EventFd>,
    device_events: Events,
    /// From nftables and IPsec. `None` while there are rules anyway, since a listener makes the
    /// kernel describe every rule of every commit, which slows down large rule sets.
    rule_events: Option<Vec<Events>>,
    on_devices: Vec<FilterHook>,
    devices_due: Instant,
    has_put_off_devices: bool,
    hold_down: HoldDown,
}

impl Follower {
    fn new(bell: Arc<EventFd>) -> Result<Self, Error> {
        let groups = [libc::RTNLGRP_TC, libc::RTNLGRP_LINK];
        Ok(Self {
            device_events: Events::subscribe(NETLINK_ROUTE, &groups)
                .to("subscribe to tc events")?,
            rule_events: Some(subscribe_to_rules()),
            survey: Survey::new()?,
            bell,
            on_devices: Vec::new(),
            devices_due: Instant::now(),
            has_put_off_devices: false,
            hold_down: HoldDown::default(),
        })
    }

    /// Returns when something may have changed.
    fn wait(&self) {
        let mut poll = PollSet::default();
        poll.add(&self.bell);
        self.events().for_each(|events| _ = poll.add(events));
        let mut timeout = match self.rule_events {
            Some(_) => POLL_INTERVAL,
            None => POLL_INTERVAL_WHILE_CLOSED,
        };
        if self.has_put_off_devices {
            timeout = timeout.min(self.devices_due.saturating_duration_since(Instant::now()));
        }
        poll.wait(Some(timeout));
        self.bell.silence();
    }

    fn events(&self) -> impl Iterator<Item = &Events> {
        let rule_events = self.rule_events.iter().flatten();
        rule_events.chain([&self.device_events])
    }

    /// Always surveys netfilter. The devices are surveyed only when their pause is over, or if
    /// `is_urgent`; otherwise their last result is used.
    fn survey(&mut self, is_urgent: bool) -> Vec<FilterHook> {
        let start = Instant::now();
        self.events().for_each(|events| _ = events.take());
        self.has_put_off_devices = !is_urgent && start < self.devices_due;
        if !self.has_put_off_devices {
            self.on_devices = self.survey.devices();
            self.devices_due = Instant::now() + start.elapsed() * DEVICES_PAUSE;
        }
        let mut found = self.survey.netfilter();
        if obstacle::any_everywhere(&found) {
            self.rule_events = None;
        } else {
            // The hold-down covers a change between the survey and a new subscription.
            self.rule_events.get_or_insert_with(subscribe_to_rules);
        }
        self.hold_down.apply(Instant::now(), &mut found);
        found.extend_from_slice(&self.on_devices);
        obstacle::tidy(&mut found);
        found
    }
}

/// A subsystem that is missing, or refuses a listener, is still polled.
fn subscribe_to_rules() -> Vec<Events> {
    let groups = [
        (NETLINK_NETFILTER, libc::NFNLGRP_NFTABLES.cast_unsigned()),
        (NETLINK_XFRM, XFRMNLGRP_POLICY),
    ];
    let subscribe = |(protocol, group)| Events::subscribe(protocol, &[group]).ok();
    groups.into_iter().filter_map(subscribe).collect()
}

/// Keeps the last host-wide obstacles in force for [`HOLD_DOWN`] after they have gone.
#[derive(Default)]
struct HoldDown {
    last: Vec<FilterHook>,
    gone_since: Option<Instant>,
}

impl HoldDown {
    fn apply(&mut self, now: Instant, found: &mut Vec<FilterHook>) {
        if obstacle::any_everywhere(found) {
            let host_wide = found.iter().filter(|it| it.place == Place::Everywhere);
            (self.last, self.gone_since) = (host_wide.cloned().collect(), None);
        } else if now < *self.gone_since.get_or_insert(now) + HOLD_DOWN {
            found.extend_from_slice(&self.last);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_rule_holds_for_two_seconds_after_it_was_last_missed() {
        let (start, mut hold_down) = (Instant::now(), HoldDown::default());
        let rule = vec![FilterHook::everywhere("a rule")];
        let shaper = vec![FilterHook::new(Place::Egress(2), "a shaper")];
        for (millis, found, expected) in [
            (0, &shaper, &shaper),
            (100, &vec![], &vec![]),
            (200, &rule, &rule),
            (5000, &vec![], &rule),
            (6000, &rule, &rule),
            (6500, &vec![], &rule),
            (8499, &vec![], &rule),
            (8500, &vec![], &vec![]),
        ] {
            let mut found = found.clone();
            hold_down.apply(start + Duration::from_millis(millis), &mut found);
            assert_eq!(&found, expected, "at {millis} ms");
        }
    }
}

//! The firewall thread, which scans again whenever something may have changed.

use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_XFRM};
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, Error, EventFd, PollSet};

use super::devices::LinkEvents;
use super::scan::Scanner;
use super::{FilterHook, hook};
use crate::netlink::Events;

/// Legacy iptables and ebtables, IPVS and BPF links announce no changes, so they are polled at this interval.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While all traffic takes the kernel path, Linux applies new rules anyway, so poll slowly.
const POLL_INTERVAL_WHILE_CLOSED: Duration = Duration::from_millis(500);
/// How long the fast path stays closed after the last rule has gone. Linux stops connection
/// tracking a moment after that rule, and only then forgets the TCP windows. If a reload brought
/// the rules back within that moment, conntrack would drop each connection whose packets it missed.
const HOLD_DOWN: Duration = Duration::from_secs(2);
/// The pause after a scan of the devices, in multiples of the scan's duration. A host with
/// thousands of devices thus spends a tenth of this thread's time on them.
const DEVICES_PAUSE: u32 = 9;
const XFRMNLGRP_POLICY: u32 = 4;

/// Follows the hooks in the network namespace of the thread that started it.
pub struct Watch {
    latest: Arc<Mutex<Option<Vec<FilterHook>>>>,
    /// The thread drops each request's sender after a scan. Dropping this channel ends the thread.
    requests: mpsc::SyncSender<mpsc::Sender<()>>,
    /// Wakes the thread for a request.
    eventfd: Arc<EventFd>,
}

impl Watch {
    /// Scans once, and starts a thread that calls `waker` after each scan with a different result.
    pub fn start(waker: Waker) -> Result<Self, Error> {
        let eventfd = EventFd::new()?;
        let mut monitor = Monitor::new(Arc::clone(&eventfd))?;
        let mut known = monitor.scan(true);
        let (requests, requested) = mpsc::sync_channel(1);
        let latest = Arc::new(Mutex::new(Some(known.clone())));
        let published = Arc::clone(&latest);
        let follow = move || {
            let heartbeat = Heartbeat::start(HangLimit::LongJobs, Waker::noop().clone());
            loop {
                monitor.wait();
                let request = match requested.try_recv() {
                    Err(TryRecvError::Disconnected) => return,
                    request => request.ok(),
                };
                heartbeat.beat();
                let found = monitor.scan(request.is_some());
                if found != known {
                    known.clone_from(&found);
                    *published.lock().unwrap_or_else(PoisonError::into_inner) = Some(found);
                    waker.wake_by_ref();
                }
            }
        };
        threads::spawn("firewall", Role::of_ports(), follow)?;
        Ok(Self {
            latest,
            requests,
            eventfd,
        })
    }

    /// Returns after a scan that began after the call.
    pub fn catch_up(&self) {
        let (request, done) = mpsc::channel();
        let _ = self.requests.send(request);
        self.eventfd.notify();
        let _ = done.recv();
    }

    /// Takes the newest result, sorted by place. The first call always returns a result.
    pub fn take_update(&self) -> Option<Vec<FilterHook>> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take()
    }
}

/// Decides when to scan, and what.
struct Monitor {
    scanner: Scanner,
    eventfd: Arc<EventFd>,
    device_events: LinkEvents,
    /// Events of nftables and IPsec. `None` while the fast path is closed, since a listener makes
    /// the kernel describe every rule of every commit, which slows down large rule sets.
    rule_events: Option<Vec<Events>>,
    on_devices: Vec<FilterHook>,
    devices_due: Instant,
    has_deferred_devices: bool,
    offloadable_hold_down: HoldDown,
    closing_hold_down: HoldDown,
}

impl Monitor {
    fn new(eventfd: Arc<EventFd>) -> Result<Self, Error> {
        let device_events = LinkEvents::subscribe().to("subscribe to link events")?;
        Ok(Self {
            rule_events: Some(subscribe_to_rules()),
            scanner: Scanner::new(&device_events)?,
            device_events,
            eventfd,
            on_devices: Vec::new(),
            devices_due: Instant::now(),
            has_deferred_devices: false,
            offloadable_hold_down: HoldDown::default(),
            closing_hold_down: HoldDown::default(),
        })
    }

    /// Returns when something may have changed.
    fn wait(&mut self) {
        // The last scan may have read events from the shared socket, which `poll` would miss.
        if self.device_events.take() {
            return;
        }
        let mut poll = PollSet::default();
        poll.add(&self.eventfd);
        poll.add(&self.device_events);
        (self.rule_events.iter().flatten()).for_each(|events| _ = poll.add(events));
        let mut timeout = match self.rule_events {
            Some(_) => POLL_INTERVAL,
            None => POLL_INTERVAL_WHILE_CLOSED,
        };
        if self.has_deferred_devices {
            timeout = timeout.min(self.devices_due.saturating_duration_since(Instant::now()));
        }
        poll.wait(Some(timeout));
        self.eventfd.clear();
    }

    /// Always scans netfilter. Scans the devices only when their pause is over, or if `is_urgent`.
    fn scan(&mut self, is_urgent: bool) -> Vec<FilterHook> {
        let start = Instant::now();
        self.device_events.take();
        let events = self.rule_events.iter().flatten();
        if events.filter(|it| it.take()).count() > 0 {
            self.scanner.forget_nftables();
        }
        self.has_deferred_devices = !is_urgent && start < self.devices_due;
        if !self.has_deferred_devices {
            self.on_devices = self.scanner.devices();
            self.devices_due = Instant::now() + start.elapsed() * DEVICES_PAUSE;
        }
        let mut found = self.scanner.netfilter();
        if found.iter().any(FilterHook::closes_fast_path) {
            self.rule_events = None;
        } else if self.rule_events.is_none() {
            // A commit's event may have come before the subscription, so the next scan reads nftables
            // again. The hold-down keeps the fast path closed until then.
            self.rule_events = Some(subscribe_to_rules());
            self.scanner.forget_nftables();
        }
        // Rules that allow offload must not shorten the hold-down of a hook that forbids it.
        let now = Instant::now();
        (self.offloadable_hold_down).apply(now, &mut found, |it| it.allows_offload);
        (self.closing_hold_down).apply(now, &mut found, FilterHook::closes_fast_path);
        found.extend_from_slice(&self.on_devices);
        hook::normalize(&mut found);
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

/// Keeps the last host-wide hooks of one kind in force for [`HOLD_DOWN`] after they have gone.
#[derive(Default)]
struct HoldDown {
    last: Vec<FilterHook>,
    gone_since: Option<Instant>,
}

impl HoldDown {
    fn apply(
        &mut self,
        now: Instant,
        found: &mut Vec<FilterHook>,
        is_held: fn(&FilterHook) -> bool,
    ) {
        if found.iter().any(is_held) {
            let held = found.iter().filter(|it| is_held(it));
            (self.last, self.gone_since) = (held.cloned().collect(), None);
        } else if now < *self.gone_since.get_or_insert(now) + HOLD_DOWN {
            found.extend_from_slice(&self.last);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firewall::Place;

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
            let now = start + Duration::from_millis(millis);
            hold_down.apply(now, &mut found, FilterHook::closes_fast_path);
            assert_eq!(&found, expected, "at {millis} ms");
        }
    }
}

//! The offload thread's loop. Changes on the host come first in each round, and a round is short, so
//! that no number of samples or flows delays a new rule.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crossbeam::channel::{Receiver, TryRecvError};
use tightwire_host::conntrack::Deletions;
use tightwire_host::firewall::RuleEvents;
use tightwire_host::routing::{Concerned, RoutingChanges};
use tightwire_io::xdp::{Permits, Sampler};
use tightwire_offload::{Devices, FlowState, Offloader, Summary};
use tightwire_protocol::Instant;
use tightwire_ruleset::RuleSet;
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat};
use tightwire_sys::{EventFd, PollSet, clock};

use super::linux::Linux;
use super::{Job, Mailbox};
use crate::daemon::pacing::{RETRY, RULES_POLL, pause_after};

/// The most time that a round spends on upkeep, and again on samples.
const SLICE: Duration = Duration::from_millis(1);
/// After samples, the ring is left alone for this long, so that a wake-up serves many of them.
const MIN_SAMPLE_PAUSE: Duration = Duration::from_millis(1);
/// Changed routes are collected for this long, since each round of them takes a look at every flow.
const MIN_ROUTING_PAUSE: Duration = Duration::from_millis(10);
/// The most deleted entries to handle in a round.
const DELETION_BUDGET: usize = 256;

/// The sources of changes. They exist only while offload is in use, since each costs the host a little.
struct Subscriptions {
    routing: RoutingChanges,
    /// Without nftables there are no events, and the poll would find it being loaded.
    rules: Option<RuleEvents>,
    deletions: Option<Deletions>,
}

pub(super) struct EventLoop {
    offloader: Offloader,
    linux: Linux,
    sampler: Sampler,
    mailbox: Arc<Mutex<Mailbox>>,
    subscriptions: Option<Subscriptions>,
    /// Devices for which the subscriptions or the taps have failed, and when to try again.
    retry: Option<(Devices, Instant)>,
    offloader_has_rules: bool,
    next_read: Instant,
    next_samples: Instant,
    next_routing: Instant,
    failure: Option<String>,
}

impl EventLoop {
    pub fn new(
        offloader: Offloader,
        permits: Permits,
        sampler: Sampler,
        mailbox: Arc<Mutex<Mailbox>>,
    ) -> Self {
        Self {
            offloader,
            linux: Linux::new(permits),
            sampler,
            mailbox,
            subscriptions: None,
            retry: None,
            offloader_has_rules: false,
            next_read: Instant::default(),
            next_samples: Instant::default(),
            next_routing: Instant::default(),
            failure: None,
        }
    }

    pub fn run(mut self, jobs: &Receiver<Job>, waker: Arc<EventFd>) {
        let heartbeat = Heartbeat::start(HangLimit::LongJobs, Arc::clone(&waker).into());
        loop {
            heartbeat.beat();
            self.follow_devices();
            self.follow_host();
            let end = clock::now() + SLICE;
            let mut has_more = false;
            while !has_more && self.offloader.work(&mut self.linux) {
                has_more = clock::now() >= end;
            }
            self.take_samples();
            self.publish();
            match jobs.try_recv() {
                Ok(job) => job(&mut self),
                Err(TryRecvError::Empty) if has_more => {}
                Err(TryRecvError::Empty) => self.wait(&waker),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    pub fn offloader(&self) -> &Offloader {
        &self.offloader
    }

    pub fn import(&mut self, flows: Vec<FlowState>) {
        self.offloader.import(flows);
    }

    pub fn present_rules(&mut self) -> Result<Arc<RuleSet>, String> {
        self.linux.check_rules();
        self.drop_changed_rules();
        (self.linux.rules().cloned()).map_or_else(|| self.read_rules(), Ok)
    }

    pub fn follow_devices(&mut self) {
        let new = self.mailbox().devices.take();
        let now = clock::now();
        let retried = self.retry.take_if(|it| new.is_some() || now >= it.1);
        let Some(devices) = new.or(retried.map(|it| it.0)) else {
            return;
        };
        // Permits end first, since closing a tap takes a while.
        self.offloader.set_devices(devices.clone(), &mut self.linux);
        self.failure = self.subscribe(&devices).err();
        if self.failure.is_some() {
            self.retry = Some((devices, now + RETRY));
        }
        if self.subscriptions.is_none() {
            self.linux.forget_rules();
            self.drop_changed_rules();
        }
    }

    fn subscribe(&mut self, devices: &Devices) -> Result<(), String> {
        if devices.0.is_empty() {
            self.subscriptions = None;
        } else if self.subscriptions.is_none() {
            self.subscriptions = Some(Subscriptions {
                routing: RoutingChanges::subscribe().map_err(|it| it.to_line())?,
                rules: RuleEvents::subscribe().ok(),
                deletions: Deletions::subscribe(),
            });
            // No sample and no copy of the rules from before the subscriptions may count.
            self.linux.forget_rules();
            self.drop_changed_rules();
            self.offloader.revoke_all(&mut self.linux);
        }
        (self.sampler.tap(devices.0.keys().copied().collect()))
            .map_err(|error| format!("cannot open a packet socket to sample flows: {error}"))
    }

    fn follow_host(&mut self) {
        let Some(subscriptions) = &mut self.subscriptions else {
            return;
        };
        let (offloader, linux) = (&mut self.offloader, &mut self.linux);
        if subscriptions.rules.as_ref().is_some_and(RuleEvents::take) {
            linux.forget_rules();
        } else if offloader.has_flows() && clock::now() >= linux.rules_checked() + RULES_POLL {
            linux.check_rules();
        }
        let start = clock::now();
        if start >= self.next_routing {
            match subscriptions.routing.take() {
                Concerned::Nothing => {}
                Concerned::Everything => offloader.revoke_all(linux),
                Concerned::Within(prefixes) => {
                    offloader.revoke_within(prefixes, linux);
                    self.next_routing = pause_after(start, MIN_ROUTING_PAUSE);
                }
            }
        }
        for _ in 0..DELETION_BUDGET {
            match subscriptions.deletions.as_mut().map(Deletions::read) {
                Some(Ok(Some(tuple))) => offloader.handle_deleted(tuple, linux),
                Some(Ok(None)) => {}
                // A flow gets its permits back only if it still has its entry.
                Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                    offloader.revoke_all(linux)
                }
                _ => break,
            }
        }
        self.drop_changed_rules();
    }

    fn drop_changed_rules(&mut self) {
        if self.linux.rules().is_none() && std::mem::take(&mut self.offloader_has_rules) {
            self.offloader.set_rules(None, &mut self.linux);
        }
    }

    /// Rules are read only for a sample or a client, so an idle gateway ignores their changes.
    fn read_rules(&mut self) -> Result<Arc<RuleSet>, String> {
        let start = clock::now();
        let rules = self.linux.read_rules();
        // Transactions have followed each other too quickly, which is no failure.
        let has_raced = rules
            .as_ref()
            .is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
        let rules = rules.map_err(|error| format!("cannot read the rules: {error}"));
        let failure = rules.clone().err().filter(|_| !has_raced);
        (self.offloader).set_rules(rules.clone().ok(), &mut self.linux);
        self.offloader_has_rules = rules.is_ok();
        self.next_read = pause_after(start, failure.as_ref().map_or(Duration::ZERO, |_| RETRY));
        if self.retry.is_none() && self.subscriptions.is_some() {
            self.failure = failure;
        }
        // New rules may have loaded nftables or conntrack.
        if let Some(Subscriptions {
            rules, deletions, ..
        }) = &mut self.subscriptions
        {
            *rules = rules.take().or_else(|| RuleEvents::subscribe().ok());
            *deletions = deletions.take().or_else(Deletions::subscribe);
        }
        rules
    }

    fn take_samples(&mut self) {
        let start = clock::now();
        if start < self.next_samples {
            return;
        }
        let (is_active, mut has_taken) = (self.subscriptions.is_some(), false);
        while clock::now() < start + SLICE
            && let Some(sample) = self.sampler.next_sample()
        {
            has_taken = true;
            if is_active {
                self.offloader.handle_sample(&sample, &mut self.linux);
                self.drop_changed_rules();
            }
        }
        if has_taken {
            self.next_samples = pause_after(start, MIN_SAMPLE_PAUSE);
            if is_active && !self.offloader_has_rules && start >= self.next_read {
                let _ = self.read_rules();
            }
        }
        let rate = if is_active {
            self.offloader.samples_per_tick()
        } else {
            0
        };
        // After a failure the old rate stays, which costs only time.
        let _ = self.linux.permits.set_samples_per_tick(rate);
    }

    fn publish(&mut self) {
        let unavailable = (self.failure.clone()).or_else(|| self.linux.conntrack_failure.clone());
        let summary = Summary {
            unavailable: unavailable.clone(),
            ..self.offloader.summary()
        };
        let old = std::mem::replace(&mut self.mailbox().summary, summary);
        if let Some(cause) = unavailable.filter(|it| Some(it) != old.unavailable.as_ref()) {
            tracing::warn!(target: "recurring", "flows stay on the kernel path: {cause}");
        }
    }

    fn wait(&mut self, waker: &EventFd) {
        let (mut poll, now) = (PollSet::default(), clock::now());
        let wake_up = poll.add(waker);
        let is_pausing = now < self.next_samples;
        if !is_pausing {
            poll.add(&self.sampler);
        }
        if let Some(it) = &self.subscriptions {
            if now >= self.next_routing {
                poll.add(&it.routing);
            }
            it.rules.iter().for_each(|events| _ = poll.add(events));
            it.deletions.iter().for_each(|events| _ = poll.add(events));
        }
        let polls_rules = self.subscriptions.is_some() && self.offloader.has_flows();
        let deadlines = [
            self.offloader.next_work(),
            is_pausing.then_some(self.next_samples),
            Some(self.next_routing).filter(|&it| now < it),
            polls_rules.then(|| self.linux.rules_checked() + RULES_POLL),
            self.retry.as_ref().map(|it| it.1),
        ];
        let deadline = deadlines.into_iter().flatten().min();
        poll.wait(deadline.map(|it| it.saturating_duration_since(now)));
        if poll.is_ready(wake_up) {
            waker.clear();
        }
    }

    fn mailbox(&self) -> std::sync::MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

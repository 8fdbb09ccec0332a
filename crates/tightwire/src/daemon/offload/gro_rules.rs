//! Tells the lanes whether the rules allow [`UdpGro`], for as long as they have bursts to merge.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use tightwire_host::firewall::RuleEvents;
use tightwire_io::UdpGro;
use tightwire_protocol::Instant;
use tightwire_ruleset::RuleSet;

/// After a burst, the rules are followed for between one and two such periods.
const PERIOD: Duration = Duration::from_secs(5);

pub(super) struct GroRules {
    lanes: Arc<UdpGro>,
    /// The end of the period, while the rules are followed.
    until: Option<Instant>,
    /// Absent while flow offload has its own subscription, and on a host without nftables.
    events: Option<RuleEvents>,
    judged: Weak<RuleSet>,
}

impl GroRules {
    pub fn new(lanes: Arc<UdpGro>, waker: Waker) -> Self {
        lanes.set_judge(waker);
        Self {
            lanes,
            until: None,
            events: None,
            judged: Weak::new(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.until.is_some()
    }

    pub fn events(&self) -> Option<&RuleEvents> {
        self.events.as_ref()
    }

    /// Starts, extends or ends the period. Returns whether rules that were read earlier may be
    /// outdated. If the caller `has_events` of its own, it follows the changes itself.
    pub fn poll(&mut self, now: Instant, has_events: bool) -> bool {
        if self.until.is_none_or(|end| now >= end) {
            self.until = self.lanes.take_bursts().then(|| now + PERIOD);
        }
        if !self.is_active() || has_events {
            self.events = None;
            return false;
        }
        match &self.events {
            Some(events) => events.take(),
            None => {
                self.events = RuleEvents::subscribe().ok();
                self.events.is_some()
            }
        }
    }

    /// `rules` is `None` while the present rules are unknown.
    pub fn judge(&mut self, rules: Option<&Arc<RuleSet>>) {
        let rules = rules.filter(|_| self.is_active());
        let identity = rules.map_or_else(Weak::new, Arc::downgrade);
        if !identity.ptr_eq(&self.judged) {
            (self.lanes).set_rules_allow(rules.is_some_and(|it| it.allows_udp_gro()));
            self.judged = identity;
        }
    }
}

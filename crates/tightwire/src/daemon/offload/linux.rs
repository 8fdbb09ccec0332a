//! Carries out what the offloader asks of the kernel.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tightwire_host::conntrack::Conntrack;
use tightwire_host::firewall::RuleReader;
use tightwire_host::netlink::Backlogs;
use tightwire_host::sysctl;
use tightwire_io::xdp::Permits;
use tightwire_offload::conntrack::{Entry, Timeouts, Update};
use tightwire_offload::{Kernel, XdpPermit};
use tightwire_packet::Tuple;
use tightwire_protocol::Instant;
use tightwire_ruleset::RuleSet;
use tightwire_sys::clock;

/// Linux announces no change of conntrack's sysctls.
const TIMEOUTS_LIFETIME: Duration = Duration::from_millis(500);

pub(super) struct Linux {
    pub permits: Permits,
    conntrack: Conntrack,
    backlogs: Backlogs,
    /// All zero until the sysctls have been read. No tracked flow is offloaded with such time-outs.
    timeouts: Timeouts,
    timeouts_expire: Instant,
    reader: RuleReader,
    /// `None` once the rules are known to have changed.
    rules: Option<Arc<RuleSet>>,
    /// The rules were unchanged at this time.
    rules_checked: Instant,
    /// Why the last request to conntrack failed, if it did.
    pub conntrack_failure: Option<String>,
}

impl Linux {
    pub fn new(permits: Permits) -> Self {
        Self {
            permits,
            conntrack: Conntrack::default(),
            backlogs: Backlogs::default(),
            timeouts: Timeouts::default(),
            timeouts_expire: Instant::default(),
            reader: RuleReader::new(),
            rules: None,
            rules_checked: Instant::default(),
            conntrack_failure: None,
        }
    }

    pub fn rules(&self) -> Option<&Arc<RuleSet>> {
        self.rules.as_ref()
    }

    pub fn rules_checked(&self) -> Instant {
        self.rules_checked
    }

    pub fn read_rules(&mut self) -> io::Result<Arc<RuleSet>> {
        (self.rules, self.rules_checked) = (None, clock::now());
        let rules = Arc::new(self.reader.read()?);
        Ok(Arc::clone(self.rules.insert(rules)))
    }

    /// Drops the rules if they have changed, or if that is unknown.
    pub fn check_rules(&mut self) {
        self.rules_checked = clock::now();
        self.rules
            .take_if(|_| self.reader.has_changed().unwrap_or(true));
    }

    pub fn forget_rules(&mut self) {
        self.rules = None;
    }
}

impl Kernel for Linux {
    fn now(&self) -> Instant {
        clock::now()
    }

    fn rules_held_at(&mut self, time: Instant) -> bool {
        if time > self.rules_checked {
            self.check_rules();
        }
        self.rules.is_some()
    }

    fn has_backlog(&mut self, device: u32) -> bool {
        self.backlogs.has_backlog(device).unwrap_or(true)
    }

    fn entry(&mut self, tuple: Tuple) -> io::Result<Option<Entry>> {
        let entry = self.conntrack.entry(tuple);
        let describe = |error| format!("cannot read conntrack entries: {error}");
        self.conntrack_failure = entry.as_ref().err().map(describe);
        entry
    }

    fn update_entry(&mut self, original: Tuple, update: Update) -> io::Result<()> {
        self.conntrack.update(original, update)
    }

    fn timeouts(&mut self) -> Timeouts {
        let now = clock::now();
        if now >= self.timeouts_expire {
            // The last values stay if the sysctls cannot be read, as when descriptors run out. A
            // refresh with a time-out of zero would delete a live connection's entry.
            self.timeouts = sysctl::conntrack_timeouts().unwrap_or(self.timeouts);
            self.timeouts_expire = now + TIMEOUTS_LIFETIME;
        }
        self.timeouts
    }

    fn permit(&mut self, tuple: Tuple, input: u32, permit: XdpPermit) -> io::Result<()> {
        self.permits.insert(tuple, input, permit)
    }

    // A permit that outlived its reason would skip the firewall. The process ends instead, and with
    // it the XDP program. Neither call allocates, so neither has a cause to fail.
    fn revoke(&mut self, tuple: Tuple, input: u32) {
        (self.permits.remove(tuple, input)).expect("a permit can be removed");
    }

    fn set_epoch(&mut self, epoch: u32) {
        (self.permits.set_epoch(epoch)).expect("the epoch can be changed");
    }
}

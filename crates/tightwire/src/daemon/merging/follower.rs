//! Reads the rules, judges which datagrams may be merged, and notices when that is outdated.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::time::Duration;

use tightwire_host::firewall::{DeviceRules, RuleEvents, RuleReader};
use tightwire_protocol::Instant;
use tightwire_ruleset::MergedUdp;
use tightwire_sandbox::threads::watchdog;
use tightwire_sys::{PollSet, clock};

use crate::daemon::pacing::{RETRY, RULES_POLL, pause_after};

pub(super) struct RuleFollower {
    reader: RuleReader,
    /// Absent on a host without nftables, where the poll would find it being loaded.
    events: Option<RuleEvents>,
    /// Absent until the rules are first read.
    device_rules: Option<DeviceRules>,
    /// Absent from a change until the rules have been read again.
    verdicts: Option<Verdicts>,
    next_check: Instant,
    next_read: Instant,
    /// The rules on devices may have changed, and are scanned at `next_scan`.
    needs_scan: bool,
    next_scan: Instant,
}

#[derive(Default)]
pub(super) struct Verdicts {
    pub allows_decrypted: bool,
    /// By listen port.
    outer: BTreeMap<u16, Outer>,
    /// The rules that `outer` results from, in words.
    objections: Vec<String>,
    /// Why no outer packet may be merged, whatever its port is.
    veto: Option<String>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Outer {
    pub allows_gso: bool,
    pub allows_gro: bool,
}

impl RuleFollower {
    pub fn new() -> Self {
        Self {
            reader: RuleReader::new(),
            events: None,
            device_rules: None,
            verdicts: None,
            next_check: Instant::default(),
            next_read: Instant::default(),
            needs_scan: false,
            next_scan: Instant::default(),
        }
    }

    pub fn verdicts(&self) -> Option<&Verdicts> {
        self.verdicts.as_ref()
    }

    /// Drops the verdicts if the rules or the listen ports have changed.
    pub fn follow_changes(&mut self, ports: &[u16]) {
        let has_event = self.events.as_ref().is_some_and(RuleEvents::take);
        let lacks_port = |it: &Verdicts| ports.iter().any(|port| !it.outer.contains_key(port));
        self.verdicts.take_if(|it| has_event || lacks_port(it));
        let start = clock::now();
        if start >= self.next_check {
            (self.verdicts).take_if(|_| self.reader.has_changed().unwrap_or(true));
            self.next_check = pause_after(start, RULES_POLL);
            self.needs_scan = true;
        }
        self.needs_scan |= (self.device_rules.as_mut()).is_some_and(DeviceRules::take_event);
    }

    /// Returns whether there may be new verdicts.
    pub fn judge_if_due(&mut self, ports: &[u16]) -> bool {
        let start = clock::now();
        if self.verdicts.is_none() && start >= self.next_read {
            let mut pause = Duration::ZERO;
            self.verdicts = match self.read(ports) {
                Ok(verdicts) => Some(verdicts),
                // Transactions have followed each other too quickly, which is no failure.
                Err(error) if error.kind() == ErrorKind::WouldBlock => None,
                Err(error) => {
                    pause = RETRY;
                    Some(Verdicts::of_failure(&error))
                }
            };
            self.next_read = pause_after(start, pause);
        } else if self.verdicts.is_some() && self.needs_scan && start >= self.next_scan {
            let veto = self.find_device_rule();
            (self.verdicts.iter_mut()).for_each(|it| it.veto.clone_from(&veto));
        } else {
            return false;
        }
        true
    }

    /// Adds the sources of changes to `poll`, and returns the longest time to wait.
    pub fn prepare_wait(&self, poll: &mut PollSet) -> Duration {
        self.events.iter().for_each(|events| _ = poll.add(events));
        self.device_rules.iter().for_each(|it| _ = poll.add(it));
        let deadline = match self.verdicts {
            None => self.next_read,
            Some(_) if self.needs_scan => self.next_check.min(self.next_scan),
            Some(_) => self.next_check,
        };
        deadline.saturating_duration_since(clock::now())
    }

    fn read(&mut self, ports: &[u16]) -> io::Result<Verdicts> {
        self.events = self.events.take().or_else(|| RuleEvents::subscribe().ok());
        let rules = self.reader.read()?;
        (self.device_rules.iter_mut()).for_each(DeviceRules::forget_nftables);
        let mut objections = Vec::new();
        let mut allows = |datagrams| {
            watchdog::note_progress();
            let objection = rules.judge_merged(datagrams).err();
            objections.extend(objection.iter().map(ToString::to_string));
            objection.is_none()
        };
        let judge_port = |&port: &u16| {
            let outer = Outer {
                allows_gso: allows(MergedUdp::SentFrom(port)),
                allows_gro: allows(MergedUdp::ArrivingAt(port)),
            };
            (port, outer)
        };
        Ok(Verdicts {
            outer: ports.iter().map(judge_port).collect(),
            objections,
            allows_decrypted: rules.judge_merged(MergedUdp::Decrypted).is_ok(),
            veto: self.find_device_rule(),
        })
    }

    fn find_device_rule(&mut self) -> Option<String> {
        let start = clock::now();
        let scanner = self.device_rules.take().map_or_else(DeviceRules::open, Ok);
        let found = scanner.and_then(|it| self.device_rules.insert(it).find());
        (self.needs_scan, self.next_scan) = (false, pause_after(start, Duration::ZERO));
        match found {
            Ok(hook) => hook.map(|it| format!("{} cannot be judged", it.what)),
            Err(error) => Some(format!("cannot read the devices' rules: {error}")),
        }
    }
}

impl Verdicts {
    fn of_failure(error: &io::Error) -> Self {
        Self {
            objections: vec![format!("cannot read the rules: {error}")],
            ..Self::default()
        }
    }

    pub fn for_port(&self, port: u16) -> Outer {
        let outer = self.outer.get(&port).filter(|_| self.veto.is_none());
        outer.copied().unwrap_or_default()
    }

    /// Why some outer packets may not be merged.
    pub fn causes(&self) -> BTreeSet<String> {
        self.objections.iter().chain(&self.veto).cloned().collect()
    }
}

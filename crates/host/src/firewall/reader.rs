//! Reads the rule set that flows are judged by, and follows its changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::protocols::NETLINK_NETFILTER;
use tightwire_ruleset::RuleSet;

use super::iptables::{self, Snapshot};
use super::nftables::Nftables;
use super::scan::Subsystem;
use crate::netlink::Events;

/// Rules that change during this many reads in a row count as unreadable.
const ATTEMPTS: usize = 4;

/// Reads the rules in the network namespace of the thread that uses it. That takes `CAP_NET_ADMIN`,
/// and for legacy tables `CAP_NET_RAW`.
pub struct RuleReader {
    nftables: Nftables,
    /// The legacy tables of the last `read`. `None` if that failed, or a change has been seen.
    legacy: Option<[Snapshot; 2]>,
}

impl Default for RuleReader {
    fn default() -> Self {
        Self::new()
    }
}

impl RuleReader {
    pub fn new() -> Self {
        Self {
            nftables: Nftables::new(),
            legacy: None,
        }
    }

    /// Returns one consistent snapshot of what the filter chains on IP hooks can reach.
    ///
    /// Fails with `WouldBlock` if the rules keep changing. Also fails beyond 262,144 rules, 16,384
    /// sets, a million set elements, or 16 MiB in a legacy table.
    pub fn read(&mut self) -> io::Result<RuleSet> {
        self.legacy = None;
        self.nftables.has_changed()?;
        for _ in 0..ATTEMPTS {
            self.nftables.wait_for_commit()?;
            let mut rules = RuleSet::default();
            // A transaction can remove a set that is about to be read, so errors wait too.
            let outcome = self.nftables.read_into(&mut rules);
            if !self.nftables.has_changed()? {
                outcome?;
                let legacy = legacy_tables()?;
                legacy.iter().try_for_each(|it| it.add_to(&mut rules))?;
                self.legacy = Some(legacy);
                return Ok(rules);
            }
        }
        Err(io::Error::new(
            io::ErrorKind::WouldBlock,
            "the rules keep changing",
        ))
    }

    /// Whether the rules differ from the last `read`. True before the first, and after a failure.
    pub fn has_changed(&mut self) -> io::Result<bool> {
        if let Some(legacy) = self.legacy.take()
            && !self.nftables.has_changed()?
            && legacy_tables()? == legacy
        {
            self.legacy = Some(legacy);
        }
        Ok(self.legacy.is_none())
    }
}

fn legacy_tables() -> io::Result<[Snapshot; 2]> {
    Ok([iptables::IPV4.snapshot()?, iptables::IPV6.snapshot()?])
}

/// Becomes readable after an nftables transaction. Legacy iptables announces nothing.
pub struct RuleEvents(Events);

impl RuleEvents {
    pub fn subscribe() -> io::Result<Self> {
        let group = libc::NFNLGRP_NFTABLES.cast_unsigned();
        Events::subscribe(NETLINK_NETFILTER, &[group]).map(Self)
    }

    /// Returns whether there has been a transaction since the last call.
    pub fn take(&self) -> bool {
        self.0.take()
    }
}

impl AsFd for RuleEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

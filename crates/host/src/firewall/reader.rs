//! Reads the rule set that flows are judged by, and follows its changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_sys::protocols::NETLINK_NETFILTER;
use tightwire_ruleset::RuleSet;

use crate::netlink::Events;

#[derive(Default)]
pub struct RuleReader {
    _private: (),
}

impl RuleReader {
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns one consistent snapshot of the rules.
    pub fn read(&mut self) -> io::Result<RuleSet> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether the rules differ from the last `read`. True before the first, and after a failure.
    pub fn has_changed(&mut self) -> io::Result<bool> {
        Ok(true)
    }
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

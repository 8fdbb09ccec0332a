//! The limit on each source's handshakes, which applies under load once a cookie has proved the
//! source.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::Instant;
use crate::limits::{MAX_SOURCES, SOURCE_BURST, SOURCE_INTERVAL};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A token bucket for each source, held as the time at which it will be full again.
#[derive(Default)]
pub(super) struct RateLimiter {
    /// A tree, because others choose the keys.
    full_at: BTreeMap<IpAddr, Instant>,
    sweep_at: Option<Instant>,
}

impl RateLimiter {
    pub(super) fn allow(&mut self, now: Instant, address: IpAddr) -> bool {
        self.handle_timeout(now);
        let source = source_of(address);
        if self.full_at.len() == MAX_SOURCES && !self.full_at.contains_key(&source) {
            return false;
        }
        self.sweep_at.get_or_insert(now + SWEEP_INTERVAL);

        let full_at = self.full_at.entry(source).or_default();
        let after_this = now.max(*full_at) + SOURCE_INTERVAL;
        let is_allowed = after_this <= now + SOURCE_INTERVAL * SOURCE_BURST;
        if is_allowed {
            *full_at = after_this;
        }
        is_allowed
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.sweep_at
    }

    /// Forgets full buckets, which say no more than absent ones.
    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.sweep_at.is_some_and(|at| now >= at) {
            self.full_at.retain(|_, full_at| *full_at > now);
            self.sweep_at = (!self.full_at.is_empty()).then(|| now + SWEEP_INTERVAL);
        }
    }
}

/// One IPv6 host commonly has a whole /64.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

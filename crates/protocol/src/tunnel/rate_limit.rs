//! Limits the handshake rate of each source. It applies under load, after the cookie check.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::Instant;
use crate::limits::{MAX_SOURCES, SOURCE_BURST, SOURCE_INTERVAL};

const GC_INTERVAL: Duration = Duration::from_secs(1);

/// A token bucket for each source, held as the time at which it will be full again.
#[derive(Default)]
pub(super) struct RateLimiter {
    /// A tree and not a hash table, because attackers choose the keys.
    full_at: BTreeMap<IpAddr, Instant>,
    gc_at: Option<Instant>,
}

impl RateLimiter {
    pub(super) fn allow(&mut self, now: Instant, address: IpAddr) -> bool {
        self.handle_timeout(now);
        let source = source_of(address);
        if self.full_at.len() == MAX_SOURCES && !self.full_at.contains_key(&source) {
            return false;
        }
        self.gc_at.get_or_insert(now + GC_INTERVAL);

        let full_at = self.full_at.entry(source).or_default();
        let after_this = now.max(*full_at) + SOURCE_INTERVAL;
        let is_allowed = after_this <= now + SOURCE_INTERVAL * SOURCE_BURST;
        if is_allowed {
            *full_at = after_this;
        }
        is_allowed
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.gc_at
    }

    /// Removes full buckets, since an absent bucket counts as full.
    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.gc_at.is_some_and(|at| now >= at) {
            self.full_at.retain(|_, full_at| *full_at > now);
            self.gc_at = (!self.full_at.is_empty()).then(|| now + GC_INTERVAL);
        }
    }
}

/// The key for limits: an IPv4 address, or an IPv6 /64, since one host often has a whole /64.
pub(super) fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn at(millis: u64) -> Instant {
        Instant::default() + Duration::from_millis(millis)
    }

    /// How many of ten handshakes at once pass.
    fn burst(limiter: &mut RateLimiter, millis: u64, source: &str) -> usize {
        let source = source.parse().unwrap();
        (0..10)
            .filter(|_| limiter.allow(at(millis), source))
            .count()
    }

    #[test]
    fn a_source_gets_a_burst_of_5_and_20_a_second() {
        let mut limiter = RateLimiter::default();
        for (millis, passed) in [(0, 5), (49, 0), (50, 1), (150, 2), (9000, 5)] {
            assert_eq!(burst(&mut limiter, millis, "192.0.2.1"), passed);
        }
        let next_3_s = (9001..=12_000).map(|millis| burst(&mut limiter, millis, "192.0.2.1"));
        assert_eq!(next_3_s.sum::<usize>(), 60);
    }

    #[test]
    fn each_ipv4_address_and_ipv6_prefix_has_its_own_allowance() {
        let mut limiter = RateLimiter::default();
        for (source, passed) in [
            ("192.0.2.1", 5),
            ("192.0.2.2", 5),
            ("::ffff:192.0.2.2", 0),
            ("::ffff:192.0.2.3", 5),
            ("2001:db8::1", 5),
            ("2001:db8::8000:0:0:1", 0),
            ("2001:db8:0:1::1", 5),
        ] {
            assert_eq!(burst(&mut limiter, 0, source), passed, "{source}");
        }
    }

    #[test]
    fn a_full_table_refuses_new_sources_until_entries_expire() {
        let mut limiter = RateLimiter::default();
        assert!((0..65_536).all(|n| limiter.allow(at(0), Ipv4Addr::from_bits(n).into())));
        assert_eq!(burst(&mut limiter, 999, "192.0.2.1"), 0);
        assert_eq!(burst(&mut limiter, 999, "0.0.0.1"), 5);
        assert_eq!(burst(&mut limiter, 1000, "192.0.2.1"), 5);

        assert_eq!(limiter.poll_timeout(), Some(at(2000)));
        limiter.handle_timeout(at(2000));
        assert_eq!((limiter.full_at.len(), limiter.poll_timeout()), (0, None));
    }
}

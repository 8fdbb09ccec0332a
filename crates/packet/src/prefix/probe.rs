//! An address to look up, with the range around it that gets the same answers.

use std::net::IpAddr;

/// The range starts out as all addresses of the family, and each lookup narrows it.
#[derive(Clone, Copy)]
pub struct Probe {
    pub(super) address: IpAddr,
    first: u128,
    last: u128,
}

impl Probe {
    #[inline(always)]
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            first: 0,
            last: match address {
                IpAddr::V4(_) => u32::MAX.into(),
                IpAddr::V6(_) => u128::MAX,
            },
        }
    }

    #[inline(always)]
    pub fn is_ipv4(&self) -> bool {
        self.address.is_ipv4()
    }

    /// Whether each lookup so far would have found the same for this address.
    #[inline(always)]
    pub fn covers(&self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(it) => {
                self.is_ipv4() && (self.first as u32..=self.last as u32).contains(&it.to_bits())
            }
            IpAddr::V6(it) => !self.is_ipv4() && (self.first..=self.last).contains(&it.to_bits()),
        }
    }

    #[inline(always)]
    pub(super) fn narrow(&mut self, first: u128, last: u128) {
        (self.first, self.last) = (self.first.max(first), self.last.min(last));
    }
}

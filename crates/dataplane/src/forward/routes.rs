//! The host's routes in shards, so that a change to one of a million copies little.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_packet::{PrefixTable, Probe};

/// Maps each destination to an index in [`ForwardingTable::targets`](crate::ForwardingTable::targets).
pub type Shard = Arc<PrefixTable<u32>>;

#[derive(Default)]
pub struct Routes {
    /// The only shard of IPv6 and of IPv4, if the family has just one. That spares most hosts a search.
    whole: [Option<Shard>; 2],
    parts: PrefixTable<Shard>,
}

impl Routes {
    /// Returns `None` while the routes for the address are unknown.
    #[inline(always)]
    pub fn shard(&self, address: &mut Probe) -> Option<&Shard> {
        match &self.whole[usize::from(address.is_ipv4())] {
            Some(whole) => Some(whole),
            None => self.parts.probe(address),
        }
    }

    #[inline(always)]
    pub(crate) fn shard_of(&self, address: IpAddr) -> Option<&PrefixTable<u32>> {
        self.shard(&mut Probe::new(address)).map(|it| &**it)
    }
}

/// The prefixes must not overlap.
impl FromIterator<(IpNet, Shard)> for Routes {
    fn from_iter<I: IntoIterator<Item = (IpNet, Shard)>>(shards: I) -> Self {
        let mut whole = [None, None];
        let note = |(prefix, shard): &(IpNet, Shard)| {
            if prefix.prefix_len() == 0 {
                whole[usize::from(prefix.addr().is_ipv4())] = Some(Arc::clone(shard));
            }
        };
        let parts = shards.into_iter().inspect(note).collect();
        Self { whole, parts }
    }
}

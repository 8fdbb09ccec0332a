//! The host's routes in shards, so that a change to one of a million copies little.

use std::sync::Arc;

use ipnet::IpNet;
use tightwire_packet::{PrefixTable, Probe};

/// Each destination's place in [`ForwardingTable::targets`](crate::ForwardingTable::targets).
pub type Shard = Arc<PrefixTable<u32>>;

#[derive(Default)]
pub struct Routes {
    /// For IPv6 and for IPv4, if the family has only one. Most hosts are spared a search by that.
    whole: [Option<Shard>; 2],
    parts: PrefixTable<Shard>,
}

impl Routes {
    /// Nothing is known of an address without one.
    #[inline(always)]
    pub fn shard(&self, address: &mut Probe) -> Option<&Shard> {
        match &self.whole[usize::from(address.is_ipv4())] {
            Some(whole) => Some(whole),
            None => self.parts.probe(address),
        }
    }
}

/// The prefixes do not overlap.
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

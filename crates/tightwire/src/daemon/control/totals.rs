//! A tunnel's counters, including what earlier programs have counted before a restart.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tightwire_dataplane::{self as dataplane, DropReason};
use tightwire_device::Device;
use tightwire_offload::SlowReason;
use tightwire_protocol::{KeyBytes, PeerId, PublicKey};

use super::{Router, Tunnel};
use crate::Failure;

/// By the names that users see, so that another release may have more counters or fewer.
type Named = BTreeMap<String, u64>;

/// The number of a peer's packets from outside its allowed IPs, and the last such source.
type Violations = (u64, IpAddr);

/// `P` identifies a peer.
#[derive(Serialize, Deserialize)]
pub struct Totals<P = PeerId> {
    /// On the fast path and on the kernel path: encrypted and decrypted.
    pub packets: [[u64; 2]; 2],
    pub drops: Named,
    pub handshakes: Named,
    /// Why packets were not offloaded.
    pub kernel_packets: Named,
    /// Sorted, if `P` is an ID.
    violations: Vec<(P, Violations)>,
}

impl<P> Default for Totals<P> {
    fn default() -> Self {
        Self {
            packets: Default::default(),
            drops: Named::new(),
            handshakes: Named::new(),
            kernel_packets: Named::new(),
            violations: Vec::new(),
        }
    }
}

impl Totals {
    pub fn of(
        tunnel: &Tunnel,
        counts: &dataplane::Status,
        router: &Router,
    ) -> Result<Self, Failure> {
        let (device, index) = (&tunnel.device, usize::from(tunnel.id().0));
        let (counters, handshakes) = (&counts.tunnels[index], device.protocol().counters());
        let drops = (DropReason::ALL.iter())
            .map(|&cause| (cause.name(), counters.drops(cause)))
            .chain(tunnel.sockets.drops(tunnel.interface.drops(device.name())?))
            .chain(handshakes.drops());
        // Every reason is present even without offload, so that its metric starts at zero.
        let summary = router.offload().map(|it| it.summary()).unwrap_or_default();
        let slow = summary.tunnels.get(index).map(|it| it.kernel_packets);
        let slow =
            (SlowReason::ALL.map(SlowReason::name).into_iter()).zip(slow.unwrap_or_default());

        let mut violations = BTreeMap::from_iter(tunnel.earlier.violations.iter().copied());
        for (&peer, new) in &counts.source_violations[index] {
            let earlier = violations.get(&peer).map_or(0, |it| it.0);
            violations.insert(peer, (earlier + new.packets, new.last_source));
        }
        let owned = |(name, count): (&str, u64)| (name.to_owned(), count);
        let mut totals = Self {
            packets: [counters.fast, counters.kernel].map(|it| [it.encrypted, it.decrypted]),
            drops: drops.map(owned).collect(),
            handshakes: handshakes.totals().map(owned).collect(),
            kernel_packets: slow.map(owned).collect(),
            violations: violations.into_iter().collect(),
        };
        totals.combine(&tunnel.earlier, u64::saturating_add);
        Ok(totals)
    }

    pub fn violations(&self, peer: PeerId) -> Option<Violations> {
        Some(self.violations[self.position(peer)?].1)
    }

    pub fn forget_peer(&mut self, peer: PeerId) {
        self.position(peer).map(|it| self.violations.remove(it));
    }

    pub fn export(self, device: &Device) -> Totals<KeyBytes> {
        self.map_peers(|id| Some(KeyBytes::new(device.peers().get(id)?.public_key.as_bytes())))
    }

    /// What must be added to this program's `own` counts to continue from `exported`. The own counts
    /// need not be zero, since Linux counts an inherited socket's drops from its beginning.
    pub fn import(exported: Totals<KeyBytes>, own: &Self, device: &Device) -> Self {
        let mut totals =
            exported.map_peers(|key| device.peers().id(&PublicKey::from_bytes(key.get())));
        totals.violations.sort_unstable();
        totals.combine(own, u64::saturating_sub);
        totals
    }

    fn position(&self, peer: PeerId) -> Option<usize> {
        self.violations.binary_search_by_key(&peer, |it| it.0).ok()
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        let packets = self.packets.as_flattened_mut().iter_mut();
        for (ours, &theirs) in packets.zip(other.packets.as_flattened()) {
            *ours = operation(*ours, theirs);
        }
        for (ours, theirs) in [
            (&mut self.drops, &other.drops),
            (&mut self.handshakes, &other.handshakes),
            (&mut self.kernel_packets, &other.kernel_packets),
        ] {
            for (name, count) in ours {
                *count = operation(*count, theirs.get(name).copied().unwrap_or(0));
            }
        }
    }
}

impl<P> Totals<P> {
    fn map_peers<Q>(self, convert: impl Fn(P) -> Option<Q>) -> Totals<Q> {
        let violations = self.violations.into_iter();
        let violations = violations.filter_map(|(peer, it)| Some((convert(peer)?, it)));
        Totals {
            packets: self.packets,
            drops: self.drops,
            handshakes: self.handshakes,
            kernel_packets: self.kernel_packets,
            violations: violations.collect(),
        }
    }
}

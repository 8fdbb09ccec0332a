//! One direction of a flow: its key, its translation, its permit and its counters.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use tightwire_packet::FlowKey;
use tightwire_packet::ethernet::Mac;

use super::tcp::TcpState;
use crate::TunnelId;

const SENDER_SHIFT: u32 = 48;

/// Where Linux has been seen to send a direction's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Egress {
    /// Zero for a tunnel.
    device: u32,
    /// A MAC address or a tunnel's number, in 48 bits.
    address: u64,
}

impl Egress {
    #[inline(always)]
    pub fn neighbour(device: u32, [a, b, c, d, e, f]: Mac) -> Self {
        let address = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]);
        Self { device, address }
    }

    #[inline(always)]
    pub fn tunnel(id: TunnelId) -> Self {
        let (device, address) = (0, id.0.into());
        Self { device, address }
    }
}

/// Whose packets a lane's permit is for. The XDP program has the permits for packets from a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// A peer of this tunnel.
    Peer(TunnelId),
    /// The lanes themselves, which send data messages.
    Lanes,
}

impl Sender {
    #[inline(always)]
    fn bits(self) -> u64 {
        match self {
            Self::Peer(tunnel) => tunnel.0.into(),
            Self::Lanes => u16::MAX.into(),
        }
    }
}

/// UDP over IPv4 needs only the first cache line.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Entry {
    /// [`FlowKey::ports`], or zero while the entry is free.
    ports: AtomicU64,
    addresses: AtomicU64,
    new_addresses: AtomicU64,
    new_ports: AtomicU32,
    /// The next entry in the hash chain.
    pub(super) next: AtomicU32,
    /// The permit holds while this equals the table's epoch, which is never zero.
    epoch: AtomicU32,
    egress_device: AtomicU32,
    /// The rest of the [`Egress`], and above it the [`Sender`].
    egress_and_sender: AtomicU64,
    packets: AtomicU64,
    bytes: AtomicU64,

    pub(super) tcp: TcpState,
    /// The further words of IPv6's addresses.
    more_addresses: [AtomicU64; 3],
    more_new_addresses: [AtomicU64; 3],
}

const _: () = assert!(size_of::<Entry>() == 128);

/// What a lane does.
impl Entry {
    #[inline(always)]
    pub(super) fn matches(&self, key: &FlowKey) -> bool {
        let ports = self.ports.load(Acquire);
        let addresses = read_addresses(&self.addresses, &self.more_addresses, key);
        FlowKey { addresses, ports } == *key
    }

    #[inline(always)]
    pub(super) fn has_ports(&self, ports: u64) -> bool {
        self.ports.load(Relaxed) == ports
    }

    /// The key that NAT gives a packet with this entry's `key`. `None` if the entry has been freed
    /// since the lookup, so that a lane which lost its CPU cannot apply another flow's translation.
    #[inline(always)]
    pub fn translation(&self, key: &FlowKey) -> Option<FlowKey> {
        let translated = FlowKey {
            addresses: read_addresses(&self.new_addresses, &self.more_new_addresses, key),
            ports: key.with_ports(self.new_ports.load(Relaxed)),
        };
        fence(Acquire);
        self.matches(key).then_some(translated)
    }

    #[inline(always)]
    pub(super) fn permit(&self, epoch: u32, sender: Sender) -> Option<Egress> {
        let is_current = self.epoch.load(Acquire) == epoch;
        let word = self.egress_and_sender.load(Relaxed);
        (is_current && word >> SENDER_SHIFT == sender.bits()).then(|| Egress {
            device: self.egress_device.load(Relaxed),
            address: word & ((1 << SENDER_SHIFT) - 1),
        })
    }

    /// An atomic addition would cost as much as the lookup. Two lanes seldom count for one
    /// direction, and then lose only a count.
    #[inline(always)]
    pub fn count(&self, packets: usize, bytes: usize) {
        for (counter, more) in [(&self.packets, packets), (&self.bytes, bytes)] {
            counter.store(counter.load(Relaxed) + more as u64, Relaxed);
        }
    }
}

/// What the writer does.
impl Entry {
    pub(super) fn fill(&self, key: &FlowKey, translated: &FlowKey) {
        // A lane that reads any of the new contents must also see that the entry was freed.
        fence(Release);
        write_addresses(&self.addresses, &self.more_addresses, key);
        write_addresses(&self.new_addresses, &self.more_new_addresses, translated);
        self.new_ports.store(translated.ports as u32, Relaxed);
        self.packets.store(0, Relaxed);
        self.bytes.store(0, Relaxed);
        self.ports.store(key.ports, Release);
    }

    pub(super) fn key(&self) -> FlowKey {
        let mut key = FlowKey {
            addresses: [0; 4],
            ports: self.ports.load(Relaxed),
        };
        key.addresses = read_addresses(&self.addresses, &self.more_addresses, &key);
        key
    }

    /// The link to the next entry stays, for lanes that are walking the chain.
    pub(super) fn free(&self) {
        self.revoke();
        self.ports.store(0, Relaxed);
    }

    pub(super) fn grant(&self, epoch: u32, sender: Sender, egress: Egress) {
        self.egress_device.store(egress.device, Relaxed);
        (self.egress_and_sender).store(sender.bits() << SENDER_SHIFT | egress.address, Relaxed);
        self.epoch.store(epoch, Release);
    }

    pub(super) fn revoke(&self) {
        self.epoch.store(0, Relaxed);
    }

    /// Packets and bytes.
    pub(super) fn counters(&self) -> [u64; 2] {
        [&self.packets, &self.bytes].map(|it| it.load(Relaxed))
    }
}

/// Reads as many words as the family of `key` has.
#[inline(always)]
fn read_addresses(first: &AtomicU64, more: &[AtomicU64; 3], key: &FlowKey) -> [u64; 4] {
    let [b, c, d] = match key.is_ipv4() {
        true => [0; 3],
        false => more.each_ref().map(|it| it.load(Relaxed)),
    };
    [first.load(Relaxed), b, c, d]
}

fn write_addresses(first: &AtomicU64, more: &[AtomicU64; 3], key: &FlowKey) {
    for (field, word) in std::iter::once(first).chain(more).zip(key.addresses) {
        field.store(word, Relaxed);
    }
}

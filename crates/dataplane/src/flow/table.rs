//! The hash table of flows, as the lanes see it. Like conntrack's, it has a chain for each bucket,
//! and an entry for each direction.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::task::Waker;

use arrayvec::ArrayVec;
use crossbeam::queue::ArrayQueue;
use tightwire_packet::FlowKey;
use tightwire_packet::tcp::Segment;

use super::huge_page::{HUGE_PAGE, HugePage};
use super::tcp::{self, Check};
use super::{Egress, Entry, FlowId, MAX_FLOWS, Sender};
use crate::BATCH;
use crate::buffer::prefetch;

pub(super) const BUCKETS: usize = 2 * MAX_FLOWS;
/// The table grows by this many entries.
pub(super) const CHUNK: usize = HUGE_PAGE / size_of::<Entry>();
pub(super) const END_OF_CHAIN: u32 = u32::MAX;
/// The writer keeps no longer chain. With a secret hash, one in 10¹⁴ buckets would need more.
pub(super) const MAX_CHAIN: usize = 16;
/// Notices for the writer. If they overflow, it learns of the change at the flow's next check.
pub(super) const MAX_NOTICES: usize = 4096;
/// Fewer flows stay in the cache, so that prefetching would only cost time.
const MIN_FLOWS_TO_PREFETCH: usize = 1024;

/// The table is made for the first flow, so a host without a firewall pays nothing for it.
pub(crate) type SharedFlows = std::sync::Arc<OnceLock<FlowTable>>;

pub(crate) struct FlowTable {
    pub(super) heads: Box<HugePage<AtomicU32, BUCKETS>>,
    /// A flow's original direction has an even index, and its reply direction the next.
    pub(super) chunks: [OnceLock<Box<HugePage<Entry, CHUNK>>>; 2 * MAX_FLOWS / CHUNK],
    pub(super) secret: [u64; 4],
    /// A new epoch ends all permits at once.
    pub(super) epoch: AtomicU32,
    pub(super) len: AtomicUsize,
    /// The flows whose [`TcpProgress`](super::TcpProgress) has changed.
    pub(super) notices: ArrayQueue<FlowId>,
    pub(super) writer: Waker,
}

/// An entry that a lookup has found.
#[derive(Clone, Copy)]
pub(crate) struct Found<'a> {
    pub entry: &'a Entry,
    opposite: &'a Entry,
    index: u32,
}

impl Found<'_> {
    pub(super) fn index(self) -> u32 {
        self.index
    }

    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self {
            entry: self.opposite,
            opposite: self.entry,
            index: self.index ^ 1,
        }
    }
}

impl FlowTable {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    #[inline(always)]
    pub fn find(&self, key: &FlowKey) -> Option<Found<'_>> {
        let mut index = self.head(key).load(Acquire);
        for _ in 0..MAX_CHAIN {
            let found = self.at(index)?;
            if found.entry.matches(key) {
                return Some(found);
            }
            index = found.entry.next.load(Acquire);
        }
        None
    }

    /// Where the direction's packets may go without Linux, if they come from `sender`.
    #[inline(always)]
    pub fn permit(&self, found: Found, sender: Sender) -> Option<Egress> {
        found.entry.permit(self.epoch.load(Relaxed), sender)
    }

    /// Checks a segment against the flow's windows, and follows the connection.
    #[inline(always)]
    pub fn track(&self, found: Found, segment: &Segment) -> Check {
        let (sender, receiver) = (&found.entry.tcp, &found.opposite.tcp);
        if tcp::track_ordinary(sender, receiver, segment) {
            return Check::Ordinary;
        }
        self.track_unusual(found, *segment)
    }

    #[cold]
    fn track_unusual(&self, found: Found, segment: Segment) -> Check {
        let (sender, receiver) = (&found.entry.tcp, &found.opposite.tcp);
        let before = tcp::progress(sender, receiver);
        let check = tcp::track(sender, receiver, &segment);
        if tcp::progress(sender, receiver) != before {
            self.notify(found);
        }
        check
    }

    /// Call this for a segment that conntrack sees, and that [`Self::track`] has not taken for the
    /// connection's end. A liberal entry takes any FIN or RST for that, and the writer must undo it.
    #[inline(always)]
    pub fn note_seen_by_conntrack(&self, found: Found, segment: &Segment) {
        if tcp::note_unverified_end(&found.entry.tcp, &found.opposite.tcp, segment) {
            self.notify(found);
        }
    }

    #[cold]
    fn notify(&self, found: Found) {
        let _ = self.notices.push(FlowId(found.index / 2));
        self.writer.wake_by_ref();
    }

    #[inline(always)]
    pub fn is_large(&self) -> bool {
        self.len.load(Relaxed) >= MIN_FLOWS_TO_PREFETCH
    }

    /// Starts to fetch what lookups of these keys will read. Each step follows a link that the step
    /// before has fetched, so it is taken for all keys before the next begins.
    #[inline(always)]
    pub fn prefetch(&self, keys: impl Iterator<Item = FlowKey>) {
        let mut lookups = ArrayVec::<_, BATCH>::new();
        for key in keys.take(BATCH) {
            let head = self.head(&key);
            prefetch(head);
            lookups.push((head, key.ports, key.is_ipv4() && !key.is_tcp()));
        }
        let fetch = |link: &AtomicU32, has_one_line: bool| {
            let found = self.at(link.load(Acquire))?;
            prefetch(found.entry);
            if !has_one_line {
                prefetch(&found.entry.tcp);
                prefetch(&found.opposite.tcp);
            }
            Some(found.entry)
        };
        let firsts = lookups.iter().map(|it| fetch(it.0, it.2));
        let firsts: ArrayVec<_, BATCH> = firsts.collect();
        for (first, &(_, ports, has_one_line)) in firsts.into_iter().zip(&lookups) {
            if let Some(other) = first.filter(|it| !it.has_ports(ports)) {
                fetch(&other.next, has_one_line);
            }
        }
    }

    /// Senders choose the keys, so the hash is keyed with a secret.
    #[inline(always)]
    pub(super) fn head(&self, key: &FlowKey) -> &AtomicU32 {
        let mix = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let ([a, b, c, d], [s0, s1, s2, s3]) = (key.addresses, self.secret);
        let mut hash = mix(a ^ s0, key.ports ^ s1);
        if !key.is_ipv4() {
            hash = mix(hash ^ d, mix(b ^ s2, c ^ s3) | 1);
        }
        &self.heads[mix(hash, s2 | 1) as usize % BUCKETS]
    }

    /// `None` for [`END_OF_CHAIN`].
    #[inline(always)]
    pub(super) fn at(&self, index: u32) -> Option<Found<'_>> {
        let chunk = self.chunks.get(index as usize / CHUNK)?.get()?;
        let place = index as usize % CHUNK;
        Some(Found {
            entry: &chunk[place],
            opposite: &chunk[place ^ 1],
            index,
        })
    }
}

//! Finds the range that contains an address among many, in about two cache misses.
//!
//! A bound is the first address of a range. A node divides the span of its bounds into about as
//! many equal buckets as it has bounds. Real prefixes lie in clusters, so a bucket with more than a
//! few bounds gets a node of its own.

use std::ops::Range;

/// The most bounds in a bucket without a node.
pub(super) const BUCKET: usize = 4;
/// Marks a bucket that holds the number of a node, instead of the position of its first bound.
const HAS_NODE: u32 = 1 << 31;
/// An index is rebuilt once one in so many bounds has changed. Patching keeps each node's bucket
/// size, so new clusters would otherwise make lookups deeper than in a fresh index.
const REBUILD_RATIO: usize = 64;

pub(super) trait Address: Copy + Ord + Into<u128> + TryFrom<u128> {
    const MAX: Self;
    fn previous(self) -> Option<Self>;
    fn saturating_next(self) -> Self;
    /// The distance from `first` without its lowest `shift` bits. It is zero below `first`.
    fn offset(self, first: Self, shift: u32) -> usize;
    fn distance_bits(self, first: Self) -> u32;
}

/// An IPv6 address. With the alignment of a `u128`, a quarter of each range would be padding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(8))]
pub(super) struct V6(u128);

impl From<u128> for V6 {
    #[inline(always)]
    fn from(bits: u128) -> Self {
        Self(bits)
    }
}

impl From<V6> for u128 {
    #[inline(always)]
    fn from(address: V6) -> Self {
        address.0
    }
}

macro_rules! address {
    ($($address:ty: $integer:ty = $new:expr),*) => {$(
        impl Address for $address {
            const MAX: Self = $new(<$integer>::MAX);

            fn previous(self) -> Option<Self> {
                <$integer>::from(self).checked_sub(1).map($new)
            }

            fn saturating_next(self) -> Self {
                $new(<$integer>::from(self).saturating_add(1))
            }

            #[inline(always)]
            fn offset(self, first: Self, shift: u32) -> usize {
                let distance = <$integer>::from(self).saturating_sub(first.into());
                usize::try_from(distance >> shift).unwrap_or(usize::MAX)
            }

            fn distance_bits(self, first: Self) -> u32 {
                <$integer>::BITS - (<$integer>::from(self) - <$integer>::from(first)).leading_zeros()
            }
        }
    )*};
}
address!(u32: u32 = std::convert::identity, V6: u128 = V6);

#[derive(Clone, Copy)]
struct Node<A> {
    first: A,
    shift: u32,
    /// The position of its first bucket, and how many more follow.
    start: u32,
    further: u32,
}

impl<A: Address> Node<A> {
    /// The outermost buckets also take the addresses beyond the node's span.
    #[inline(always)]
    fn offset(&self, address: A) -> usize {
        (address.offset(self.first, self.shift)).min(self.further as usize)
    }

    fn buckets(&self) -> Range<usize> {
        self.start as usize..(self.start + self.further + 1) as usize
    }

    /// Splits off the entries whose bounds are in the bucket at `offset`.
    fn take_bucket<'a, V>(&self, entries: &mut &'a [(A, V)], offset: usize) -> &'a [(A, V)] {
        let is_inside = |entry: &&(A, V)| self.offset(bound(entry)) == offset;
        let inside;
        (inside, *entries) = entries.split_at(entries.iter().take_while(is_inside).count());
        inside
    }
}

#[derive(Clone)]
pub(super) struct Index<A> {
    /// The root is first.
    nodes: Vec<Node<A>>,
    buckets: Vec<u32>,
    /// About how many bounds have changed since it was built.
    drift: usize,
}

impl<A: Address> Index<A> {
    /// `entries` has the last address of each range but the final one. There are at least two.
    pub fn new<V>(entries: &[(A, V)]) -> Self {
        let (nodes, buckets, drift) = Default::default();
        let mut index = Self {
            nodes,
            buckets,
            drift,
        };
        index.add_node(entries, 0);
        index.nodes.shrink_to_fit();
        index.buckets.shrink_to_fit();
        index
    }

    /// Follows a change of the bounds from `span.0` to `span.1`, after which the table has
    /// `entries`. `counts` are how many bounds were there before, and how many are there now.
    pub fn patch<V>(&mut self, entries: &[(A, V)], span: (A, A), (old, new): (usize, usize)) {
        self.drift += old.max(new);
        if self.drift * REBUILD_RATIO > entries.len() {
            *self = Self::new(entries);
        } else {
            self.patch_node(0, entries, 0, span, new.wrapping_sub(old) as u32);
        }
    }

    /// A position such that the address is in that range, or in one of the next [`BUCKET`].
    #[inline(always)]
    pub fn near(&self, address: A) -> usize {
        let mut bucket = HAS_NODE;
        while bucket >= HAS_NODE {
            let node = &self.nodes[(bucket - HAS_NODE) as usize];
            bucket = self.buckets[node.start as usize + node.offset(address)];
        }
        bucket as usize
    }

    /// The bucket that [`Self::near`] reads first.
    #[inline(always)]
    pub(crate) fn first_bucket(&self, address: A) -> Option<&u32> {
        self.buckets.get(self.nodes.first()?.offset(address))
    }

    /// `position` is that of the first of `entries` in the table. Returns the bucket's value.
    fn add_bucket<V>(&mut self, entries: &[(A, V)], position: usize) -> u32 {
        match entries.len() {
            ..=BUCKET => position as u32,
            _ => self.add_node(entries, position),
        }
    }

    fn add_node<V>(&mut self, mut entries: &[(A, V)], mut position: usize) -> u32 {
        let (first, last) = (bound(&entries[0]), bound(&entries[entries.len() - 1]));
        let shift = (last.distance_bits(first)).saturating_sub(entries.len().ilog2() + 1);
        let node = Node {
            first,
            shift,
            start: self.buckets.len() as u32,
            further: last.offset(first, shift) as u32,
        };
        let number = self.nodes.len() as u32;
        self.nodes.push(node);
        self.buckets.resize(node.buckets().end, 0);
        for (offset, bucket) in node.buckets().enumerate() {
            let inside = node.take_bucket(&mut entries, offset);
            self.buckets[bucket] = self.add_bucket(inside, position);
            position += inside.len();
        }
        HAS_NODE + number
    }

    /// Fills the buckets that `span` touches again, and moves the later ones by `distance`.
    fn patch_node<V>(
        &mut self,
        number: u32,
        entries: &[(A, V)],
        mut position: usize,
        span: (A, A),
        distance: u32,
    ) {
        let node = self.nodes[number as usize];
        let (buckets, first, last) = (node.buckets(), node.offset(span.0), node.offset(span.1));
        let unchanged = entries.partition_point(|it| node.offset(bound(it)) < first);
        let mut entries = &entries[unchanged..];
        position += unchanged;
        for offset in first..=last {
            let (bucket, inside) = (
                buckets.start + offset,
                node.take_bucket(&mut entries, offset),
            );
            match self.buckets[bucket].checked_sub(HAS_NODE) {
                Some(child) if inside.len() > BUCKET => {
                    self.patch_node(child, inside, position, span, distance);
                }
                _ => self.buckets[bucket] = self.add_bucket(inside, position),
            }
            position += inside.len();
        }
        self.move_buckets(buckets.start + last + 1..buckets.end, distance);
    }

    fn move_buckets(&mut self, buckets: Range<usize>, distance: u32) {
        if distance == 0 {
            return;
        }
        // This loop has no branch, so that it is vectorised.
        let mut has_nodes = false;
        for bucket in &mut self.buckets[buckets.clone()] {
            has_nodes |= *bucket >= HAS_NODE;
            *bucket = bucket.wrapping_add(if *bucket < HAS_NODE { distance } else { 0 });
        }
        for bucket in buckets.take_while(|_| has_nodes) {
            if let Some(child) = self.buckets[bucket].checked_sub(HAS_NODE) {
                self.move_buckets(self.nodes[child as usize].buckets(), distance);
            }
        }
    }
}

/// The first address after the entry's range.
fn bound<A: Address, V>((last, _): &(A, V)) -> A {
    last.saturating_next()
}

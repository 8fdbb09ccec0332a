//! Remembers sampled flows until they prove long enough to offload, and refused ones for a while.
//!
//! This is a cache of fixed size that holds only a hash of each tuple. So short connections cost no
//! memory and no system call, however many there are.

use std::hash::{BuildHasher, RandomState};

use tightwire_dataplane::{MAX_FLOWS, TunnelId};
use tightwire_packet::Tuple;
use tightwire_protocol::Instant;

use crate::refusals::RefusalId;

/// A flow is worth its netlink requests once its samples stand for this many packets.
const MIN_PACKETS: u8 = 4;
/// The samples must also span this time, which a whole connection on a LAN often does not.
const MIN_AGE_MS: u32 = 5;
/// With 250,000 flows on the kernel path, a flow's samples lie many seconds apart.
const MAX_AGE_MS: u32 = 30_000;
/// Two busy flows that share a slot would otherwise keep displacing each other.
const PROTECTED_MS: u32 = 100;
/// A refusal may depend on conntrack or on the table's room, which change without notice.
const REFUSAL_MS: u32 = 1000;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The part of the hash that does not select the slot. Zero if the slot is free.
    tag: u32,
    since_ms: u32,
    packets: u8,
    refusal: Option<(Option<u8>, RefusalId)>,
}

pub(crate) enum CandidateState {
    TooShort,
    Ready,
    /// With the flow's tunnel, if that is known.
    Refused(Option<TunnelId>, RefusalId),
}

#[derive(Default)]
pub(crate) struct Candidates {
    /// Empty until the first sample.
    slots: Vec<Slot>,
    hasher: RandomState,
}

impl Candidates {
    /// Records a sample that stands for `weight` packets.
    pub fn note(&mut self, tuple: Tuple, weight: u32, at: Instant) -> CandidateState {
        let (slot, tag) = self.slot(tuple);
        let (now_ms, packets) = (millis(at), weight.try_into().unwrap_or(u8::MAX));
        // Samples from different CPUs may be slightly out of order.
        let age = now_ms
            .wrapping_sub(slot.since_ms)
            .cast_signed()
            .unsigned_abs();
        match slot.refusal {
            _ if slot.tag != tag && slot.tag != 0 && age < PROTECTED_MS => {}
            Some((tunnel, id)) if slot.tag == tag && age < REFUSAL_MS => {
                return CandidateState::Refused(tunnel.map(|it| TunnelId(it.into())), id);
            }
            Some(_) if slot.tag == tag => return CandidateState::Ready,
            None if slot.tag == tag && age < MAX_AGE_MS => {
                slot.packets = slot.packets.saturating_add(packets);
                if slot.packets >= MIN_PACKETS && age >= MIN_AGE_MS {
                    return CandidateState::Ready;
                }
            }
            _ => {
                *slot = Slot {
                    tag,
                    since_ms: now_ms,
                    packets,
                    refusal: None,
                };
            }
        }
        CandidateState::TooShort
    }

    /// Call this or [`Self::forget`] for a flow that was ready.
    pub fn refuse(&mut self, tuple: Tuple, tunnel: Option<TunnelId>, id: RefusalId, at: Instant) {
        let (slot, _) = self.slot(tuple);
        slot.since_ms = millis(at);
        slot.refusal = Some((tunnel.and_then(|it| it.0.try_into().ok()), id));
    }

    pub fn forget(&mut self, tuple: Tuple) {
        *self.slot(tuple).0 = Slot::default();
    }

    pub fn forget_refusals(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.refusal = None);
    }

    /// Returns the tuple's slot, and its tag.
    fn slot(&mut self, tuple: Tuple) -> (&mut Slot, u32) {
        self.slots.resize(MAX_FLOWS, Slot::default());
        let hash = self.hasher.hash_one(tuple);
        (
            &mut self.slots[hash as usize % MAX_FLOWS],
            (hash >> 32) as u32 | 1,
        )
    }
}

fn millis(time: Instant) -> u32 {
    (time.as_nanos() / 1_000_000) as u32
}

//! A peer's keypairs and how they rotate.

use crate::Session;
use crate::session::Role;

type Slot = Option<Box<Session>>;

pub(crate) const SLOTS: usize = 4;

/// We send with `current` and receive with all.
///
/// The fields that every packet touches come last, next to the hot fields of the transport.
#[derive(Default)]
#[repr(C)]
pub(super) struct Keypairs {
    /// Indices of discarded keypairs that the tunnel has yet to hear of.
    pub(super) retired: Vec<u32>,
    /// A keypair that the rotation rules discard while the peer still sends with it. That happens
    /// when both sides initiate at once, after which each sends with a keypair of its own.
    lingering: Slot,
    previous: Slot,
    /// From our response, and not yet confirmed by data from the initiator.
    next: Slot,
    pub(super) current: Slot,
    /// The local index of the keypair that the peer last sent with.
    pub(super) last_heard: Option<u32>,
}

impl Keypairs {
    #[inline]
    pub(super) fn find(&self, index: u32) -> Option<&Session> {
        [&self.current, &self.previous, &self.next, &self.lingering]
            .into_iter()
            .find_map(|slot| slot.as_deref().filter(|pair| pair.local_index == index))
    }

    #[inline]
    pub(super) fn find_mut(&mut self, index: u32) -> Option<&mut Session> {
        self.slots()
            .into_iter()
            .find_map(|slot| slot.as_deref_mut().filter(|pair| pair.local_index == index))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Session> {
        let slots = [&self.current, &self.previous, &self.next, &self.lingering];
        slots.into_iter().filter_map(Option::as_deref)
    }

    #[inline]
    pub(super) fn slots(&mut self) -> [&mut Slot; SLOTS] {
        [
            &mut self.current,
            &mut self.previous,
            &mut self.next,
            &mut self.lingering,
        ]
    }

    #[inline]
    pub(super) fn is_next(&self, index: u32) -> bool {
        (self.next.as_ref()).is_some_and(|pair| pair.local_index == index)
    }

    pub(super) fn install(&mut self, pair: Box<Session>) {
        match pair.role {
            Role::Initiator => {
                let current = self.current.replace(pair);
                let previous = self.previous.take();
                // The peer may be about to use an unconfirmed keypair, so that one has precedence.
                if self.next.is_some() {
                    self.previous = self.next.take();
                    self.discard([previous, current]);
                } else {
                    self.previous = current;
                    self.discard([previous]);
                }
            }
            Role::Responder => {
                let outgoing = [self.previous.take(), self.next.replace(pair)];
                self.discard(outgoing);
            }
        }
        // Confirmation happens on the packet path, which must not allocate.
        self.retired.reserve(SLOTS);
    }

    pub(super) fn confirm_next(&mut self) {
        let current = std::mem::replace(&mut self.current, self.next.take());
        let previous = std::mem::replace(&mut self.previous, current);
        self.discard([previous]);
    }

    pub(super) fn erase(&mut self) {
        self.last_heard = None;
        let outgoing = self.slots().map(Option::take);
        self.discard(outgoing);
    }

    /// Retires `outgoing` and the lingering keypair, except the one that the peer is using.
    fn discard(&mut self, outgoing: impl IntoIterator<Item = Slot>) {
        for pair in [self.lingering.take()]
            .into_iter()
            .chain(outgoing)
            .flatten()
        {
            if Some(pair.local_index) == self.last_heard {
                self.lingering = Some(pair);
            } else {
                self.retired.push(pair.local_index);
            }
        }
    }
}

//! Copies the fragments of a multi-buffer packet into one jumbo frame.

use tightwire_dataplane::geometry::{TAILROOM, XDP_HEADROOM};
use tightwire_dataplane::{Frame, Pool};

#[derive(Default)]
pub(super) struct Gatherer {
    state: State,
    /// The packets that were dropped for lack of a jumbo frame.
    pub lost: u64,
}

#[derive(Default)]
enum State {
    #[default]
    Between,
    Joining(Frame),
    Skipping,
}

impl Gatherer {
    /// Adds a fragment. After the last one, returns the packet with room for padding and the tag.
    #[inline]
    pub fn push(&mut self, pool: &mut Pool, fragment: Frame, has_more: bool) -> Option<Frame> {
        if !has_more && !self.is_within_packet() && fragment.tailroom() >= TAILROOM {
            return Some(fragment);
        }
        self.join(pool, fragment, has_more)
    }

    #[inline]
    pub(crate) fn is_within_packet(&self) -> bool {
        !matches!(self.state, State::Between)
    }

    /// Drops a partial packet when the ring is empty. Linux publishes all fragments at once, so
    /// this is only a precaution: a frame that stayed here could outlive its NIC.
    pub(crate) fn abandon(&mut self, pool: &mut Pool) {
        if let State::Joining(whole) = std::mem::replace(&mut self.state, State::Skipping) {
            pool.put(whole);
        }
    }

    #[inline(never)]
    fn join(&mut self, pool: &mut Pool, fragment: Frame, has_more: bool) -> Option<Frame> {
        let whole = match std::mem::take(&mut self.state) {
            State::Between => pool.take_jumbo(XDP_HEADROOM, 0),
            State::Joining(whole) => Some(whole),
            State::Skipping => None,
        };
        let whole = match whole {
            Some(mut whole) if fragment.len() + TAILROOM <= whole.tailroom() => {
                let len = whole.len();
                whole.grow_back(fragment.len());
                whole[len..].copy_from_slice(&fragment);
                Some(whole)
            }
            dropped => {
                dropped.into_iter().for_each(|frame| pool.put(frame));
                None
            }
        };
        pool.put(fragment);
        if has_more {
            self.state = whole.map_or(State::Skipping, State::Joining);
            return None;
        }
        self.lost += u64::from(whole.is_none());
        whole
    }
}

#[cfg(test)]
mod tests {
    use tightwire_dataplane::geometry::{LARGE_FRAME_SIZE, MAX_JUMBO_FRAME_LEN};
    use tightwire_dataplane::{Pools, UmemId};

    use super::*;

    const ROOM: usize = LARGE_FRAME_SIZE - XDP_HEADROOM;

    /// A socket whose pool has one jumbo frame.
    struct Socket(Gatherer, Pools, UmemId);

    impl Socket {
        fn new() -> Self {
            let mut pools = Pools::default();
            let umem = pools.add_with_jumbo_frames(LARGE_FRAME_SIZE, 1, 1);
            Self(Gatherer::default(), pools, umem)
        }

        fn fragment(&mut self, bytes: &[u8], has_more: bool) -> Option<Frame> {
            let pool = &mut self.1[self.2];
            let mut fragment = pool.take(XDP_HEADROOM, bytes.len()).unwrap();
            fragment.copy_from_slice(bytes);
            self.0.push(pool, fragment, has_more)
        }

        fn packet(&mut self, bytes: &[u8]) -> Option<Frame> {
            let fragments = bytes
                .chunks(ROOM)
                .zip((0..bytes.len().div_ceil(ROOM)).rev());
            fragments.fold(None, |_, (fragment, left)| {
                self.fragment(fragment, left > 0)
            })
        }

        fn assert_passes(&mut self, bytes: &[u8]) {
            let whole = self.packet(bytes).unwrap();
            assert!(*whole == *bytes && whole.tailroom() >= TAILROOM);
            self.1.put(whole);
            assert_eq!(self.1.count().held(), 0);
        }
    }

    fn packet(len: usize) -> Vec<u8> {
        (0..251).cycle().take(len).collect()
    }

    #[test]
    fn every_length_comes_whole_with_room_for_its_tag() {
        let mut socket = Socket::new();
        let edges = [ROOM - TAILROOM, ROOM, 2 * ROOM, MAX_JUMBO_FRAME_LEN - 1];
        for len in edges.into_iter().flat_map(|edge| edge - 1..=edge + 1) {
            socket.assert_passes(&packet(len));
        }
        assert!(socket.packet(&packet(MAX_JUMBO_FRAME_LEN + 1)).is_none());
        socket.assert_passes(&packet(60));
        assert_eq!(socket.0.lost, 1);
    }

    #[test]
    fn without_a_jumbo_frame_only_long_packets_are_lost() {
        let mut socket = Socket::new();
        let first = socket.packet(&packet(9000)).unwrap();
        assert!(socket.packet(&packet(9000)).is_none());
        let short = socket.packet(&packet(1500)).unwrap();
        [first, short].into_iter().for_each(|it| socket.1.put(it));
        socket.assert_passes(&packet(9000));
        assert_eq!(socket.0.lost, 1);
    }

    #[test]
    fn the_rest_of_a_packet_that_was_given_up_is_no_packet() {
        let mut socket = Socket::new();
        assert!(socket.fragment(&packet(ROOM), true).is_none());
        socket.0.abandon(&mut socket.1[socket.2]);
        assert_eq!(socket.1.count().held(), 0);
        assert!(socket.fragment(&packet(100), false).is_none());
        socket.assert_passes(&packet(5000));
        assert_eq!(socket.0.lost, 1);
    }
}

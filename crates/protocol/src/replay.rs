//! The replay window: a ring of bits that slides a word at a time, after RFC 6479.

mod handover;

use crate::limits::REPLAY_WINDOW;

const WORD_BITS: u64 = u64::BITS as u64;
/// One word more than the window, since the newest word is only partly in use.
const WORDS: u64 = REPLAY_WINDOW / WORD_BITS + 1;

/// `highest` comes first, to share a cache line with the fields of the session before it.
#[repr(C)]
pub(crate) struct ReplayWindow {
    highest: u64,
    ring: [u64; WORDS as usize],
}

impl ReplayWindow {
    pub(crate) fn new() -> ReplayWindow {
        ReplayWindow {
            highest: 0,
            ring: [0; _],
        }
    }

    /// Whether `counter` is new and within the window. Marks it as seen.
    #[inline]
    pub(crate) fn accept(&mut self, counter: u64) -> bool {
        let word = counter / WORD_BITS;
        if counter > self.highest {
            let advance = (word - self.highest / WORD_BITS).min(WORDS);
            for behind in 0..advance {
                *self.word(word - behind) = 0;
            }
            self.highest = counter;
        } else if self.highest - counter > REPLAY_WINDOW {
            return false;
        }

        let bit = 1 << (counter % WORD_BITS);
        let word = self.word(word);
        let is_new = *word & bit == 0;
        *word |= bit;
        is_new
    }

    #[inline]
    pub(crate) fn highest(&self) -> u64 {
        self.highest
    }

    /// Whether counter zero was accepted, and is still within the window.
    pub(crate) fn has_first(&self) -> bool {
        self.highest <= REPLAY_WINDOW && self.ring[0] & 1 != 0
    }

    #[inline]
    pub(crate) fn newest_word(&self) -> *const u64 {
        &self.ring[(self.highest / WORD_BITS % WORDS) as usize]
    }

    #[inline]
    fn word(&mut self, number: u64) -> &mut u64 {
        &mut self.ring[(number % WORDS) as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn boundaries() {
        let mut window = ReplayWindow::new();
        for (counter, accepted) in [
            (1, true),
            (0, true),
            (0, false),
            (1, false),
            (63, true),
            (64, true),
            // 2 is at the far edge, and then beyond it.
            (8130, true),
            (2, true),
            (2, false),
            (8132, true),
            (3, false),
            (4, true),
            (64, false),
            // These counters map to the same bits of the ring as 0 and 64.
            (8192, true),
            (64, false),
            (8256, true),
            // A jump past the whole ring leaves no stale bit.
            (8256 + 10 * 8192, true),
            (8192 + 10 * 8192, true),
            (8130 + 10 * 8192, true),
            (1 << 32, true),
            (8131, false),
            (u64::MAX, true),
            (u64::MAX - 8128, true),
            (u64::MAX - 8129, false),
            (0, false),
        ] {
            assert_eq!(window.accept(counter), accepted, "counter {counter}");
        }
    }

    #[test]
    fn the_whole_window_is_usable_wherever_it_ends_in_a_word() {
        for highest in 20_000..20_064 {
            let mut window = ReplayWindow::new();
            assert!((0..10_000).all(|counter| window.accept(counter)));
            let reversed = (highest - 8128..=highest).rev();
            assert!(reversed.clone().all(|counter| window.accept(counter)));
            assert!(!reversed.clone().any(|counter| window.accept(counter)));
            assert!(!window.accept(highest - 8129));
        }
    }

    #[test]
    fn it_agrees_with_a_set_of_all_counters() {
        let mut rng = StdRng::seed_from_u64(1);
        let (mut window, mut seen) = (ReplayWindow::new(), BTreeSet::new());
        for _ in 0..200_000 {
            let highest: u64 = seen.last().copied().unwrap_or(0);
            let counter = match rng.random_range(0..1000) {
                0 => highest + rng.random_range(0..20_000),
                1..200 => highest + rng.random_range(0..70),
                _ => highest.saturating_sub(rng.random_range(0..8400)),
            };
            let expected = counter + 8128 >= highest && seen.insert(counter);
            assert_eq!(window.accept(counter), expected);
        }
    }
}

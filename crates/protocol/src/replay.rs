//! The replay window: a ring of bits that slides a word at a time, after RFC 6479.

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

    /// Whether `counter` is new and recent enough. It will not be new again.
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
    fn word(&mut self, number: u64) -> &mut u64 {
        &mut self.ring[(number % WORDS) as usize]
    }
}

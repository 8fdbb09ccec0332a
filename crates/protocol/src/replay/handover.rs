//! Passes a replay window to the next process. Only the gaps are listed, since most have none.

use std::ops::RangeInclusive;

use super::{ReplayWindow, WORD_BITS, WORDS};
use crate::handover::WindowState;

impl ReplayWindow {
    pub(crate) fn export(&self) -> WindowState {
        let highest = self.highest;
        let gap = |number| {
            let seen = self.ring[(number % WORDS) as usize];
            Some((number, all_up_to(highest, number) & !seen)).filter(|gap| gap.1 != 0)
        };
        let gaps = word_numbers(highest).filter_map(gap).collect();
        WindowState { highest, gaps }
    }

    pub(crate) fn import(&mut self, WindowState { highest, gaps }: WindowState) {
        self.highest = highest;
        for number in word_numbers(highest) {
            *self.word(number) = all_up_to(highest, number);
        }
        for (number, missing) in gaps {
            if word_numbers(highest).contains(&number) {
                *self.word(number) &= !missing;
            }
        }
    }
}

/// The words that the ring holds.
fn word_numbers(highest: u64) -> RangeInclusive<u64> {
    let newest = highest / WORD_BITS;
    newest.saturating_sub(WORDS - 1)..=newest
}

/// One word of a window that has seen every counter up to `highest`.
fn all_up_to(highest: u64, number: u64) -> u64 {
    match number == highest / WORD_BITS {
        true => u64::MAX >> (WORD_BITS - 1 - highest % WORD_BITS),
        false => u64::MAX,
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_window_that_is_passed_on_accepts_what_the_original_would() {
        let mut rng = StdRng::seed_from_u64(1);
        for spread in [1, 3, 100, 9000, 30_000] {
            let (mut original, mut passed) = (ReplayWindow::new(), ReplayWindow::new());
            for step in 0..20_000 {
                if step % 97 == 0 {
                    let state = std::mem::replace(&mut passed, ReplayWindow::new()).export();
                    passed.import(state);
                }
                let counter = step + rng.random_range(0..spread);
                assert_eq!(passed.accept(counter), original.accept(counter));
            }
        }
    }
}

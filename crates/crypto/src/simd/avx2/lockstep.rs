//! ChaCha20 for eight texts with the same number of blocks, each in a lane of its own.
//!
//! From one block to the next, only the block counter and one offset change. That takes a fifth
//! fewer instructions than a list of blocks does.

use std::arch::x86_64::__m256i;

use crate::simd::batch::{BLOCK_LEN, Batch};
use crate::simd::chacha::{self, COLUMNS, DIAGONALS, DOUBLE_ROUNDS, State, Words};
use crate::{MAX_BATCH, prefetch};

pub(super) const GROUP: usize = __m256i::LANES;
/// The word of the state that counts blocks.
const BLOCK_COUNTER: usize = 12;

/// Whether a group can start at this slot. A forged packet has the length zero, and so fits none.
#[inline(always)]
pub(super) fn fits(batch: &Batch, first: usize) -> bool {
    let last_block = |len: &u32| len.wrapping_sub(1) / BLOCK_LEN as u32;
    let Some(lens) = batch.len[first..batch.count].first_chunk::<GROUP>() else {
        return false;
    };
    let differences = lens.iter().map(|it| last_block(it) ^ last_block(&lens[0]));
    lens[0] > 0 && differences.fold(0, |all, it| all | it) == 0
}

/// # Safety
/// A group [`fits`] at `first`, and the batch's buffers are still borrowed.
#[inline(never)]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn apply_keystream(batch: &Batch, first: usize) {
    // The remainder tells the compiler that all slots of the group exist.
    let first = first % MAX_BATCH;
    let lens = &batch.len[first..][..GROUP];
    let end = (lens[0] as usize).next_multiple_of(BLOCK_LEN);
    let are_blocks_whole = lens[GROUP - 1] as usize == end;
    // SAFETY: this function runs only with AVX2. Every text reaches into the block before `end`,
    // and the texts are sorted, so that block is whole in all of them if it is in the last.
    unsafe {
        let one = __m256i::splat(1);
        let mut initial: State<__m256i> = chacha::initial_state(batch, first, None, one);
        // Only the first column has the block counter, so the others' first round is done once.
        let [counting, constant @ ..] = COLUMNS;
        let mut start = initial;
        chacha::quarter_rounds(&mut start, &constant);

        for offset in (0..end).step_by(BLOCK_LEN) {
            // The rounds take about as long as a fetch from memory, so they hide this prefetch.
            for source in &batch.source[first..][..GROUP] {
                prefetch(source.wrapping_add(offset + BLOCK_LEN - 1));
            }
            let mut state = [start];
            state[0][BLOCK_COUNTER] = initial[BLOCK_COUNTER];
            chacha::quarter_rounds(&mut state[0], &[counting]);
            chacha::round(&mut state, DIAGONALS);
            __m256i::double_rounds(&mut state, DOUBLE_ROUNDS - 1);
            chacha::add_state(&mut state[0], &initial);
            initial[BLOCK_COUNTER] = initial[BLOCK_COUNTER].add(one);

            if are_blocks_whole || offset + BLOCK_LEN < end {
                xor_blocks(batch, first, &state[0], offset, true);
            } else {
                xor_blocks(batch, first, &state[0], offset, false);
            }
        }
    }
}

/// Each text has a byte at `offset`, or a block if `are_whole`.
#[inline(always)]
unsafe fn xor_blocks(
    batch: &Batch,
    first: usize,
    state: &State<__m256i>,
    offset: usize,
    are_whole: bool,
) {
    // SAFETY: the caller guarantees AVX2 and the texts.
    unsafe {
        let keystream = __m256i::transpose(state);
        for (lane, slot) in (first..first + GROUP).enumerate() {
            let len = match are_whole {
                true => BLOCK_LEN,
                false => batch.len[slot] as usize - offset,
            };
            let (from, to) = (batch.source[slot], batch.destination[slot]);
            __m256i::xor_block(&keystream, lane, from.add(offset), to.add(offset), len);
        }
    }
}

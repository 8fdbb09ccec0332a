//! ChaCha20 (RFC 8439) with one block in each lane, for any vector width.
//!
//! Everything here is inlined into a back end's kernel, and gets its instruction set from there.
//! The code uses loops and no closures, because a closure would be compiled without that set.

use std::ops::Range;

use super::batch::{BLOCK_LEN, Batch, Block, Column, MAX_LANES};
use crate::prefetch;

/// "expand 32-byte k".
const CONSTANTS: [u32; 4] = [0x6170_7865, 0x3320_646e, 0x7962_2d32, 0x6b20_6574];

pub(super) const DOUBLE_ROUNDS: usize = 10;
pub(super) const COLUMNS: [[usize; 4]; 4] =
    [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]];
pub(super) const DIAGONALS: [[usize; 4]; 4] =
    [[0, 5, 10, 15], [1, 6, 11, 12], [2, 7, 8, 13], [3, 4, 9, 14]];

/// A vector of 32-bit words. Every method needs a CPU with the vector's instruction set.
pub(super) trait Words: Copy {
    const LANES: usize;
    /// The keystream of one lane after the other.
    type Keystream;

    unsafe fn splat(word: u32) -> Self;
    /// Reads `LANES` words.
    unsafe fn load(words: *const u32) -> Self;
    /// Writes `LANES` words.
    unsafe fn store(self, words: *mut u32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn xor_rotate<const BITS: i32>(self, other: Self) -> Self;
    unsafe fn shift_right(self, bits: u32) -> Self;
    /// Lane `i` of the result is lane `indices[i] % LANES`.
    unsafe fn permute(self, indices: Self) -> Self;
    unsafe fn transpose(state: &State<Self>) -> Self::Keystream;
    /// Reads and writes the first `len` bytes, but no more than a block.
    unsafe fn xor_block(
        keystream: &Self::Keystream,
        lane: usize,
        source: *const u8,
        destination: *mut u8,
        len: usize,
    );
    /// `count` is not zero.
    #[inline(always)]
    unsafe fn double_rounds<const STATES: usize>(states: &mut [State<Self>; STATES], count: usize) {
        // SAFETY: the caller guarantees the CPU features.
        unsafe { double_rounds(states, count) }
    }
}

pub(super) type State<W> = [W; 16];

/// Computes block 0 of each packet, its Poly1305 key, on up to `STATES` interleaved states.
///
/// # Safety
/// The CPU has `W`'s instruction set.
#[inline(always)]
pub(super) unsafe fn derive_one_time_keys<W: Words, const STATES: usize>(batch: &mut Batch) {
    let mut slot = 0;
    while slot < batch.count {
        // SAFETY: the caller guarantees the CPU features, and each state starts at a filled slot.
        unsafe {
            if STATES > 1 && batch.count - slot > (STATES - 1) * W::LANES {
                derive_from::<W, STATES>(batch, slot);
                slot += STATES * W::LANES;
            } else {
                derive_from::<W, 1>(batch, slot);
                slot += W::LANES;
            }
        }
    }
}

/// XORs the texts in `slots` with their blocks from 1 on, on up to `STATES` interleaved states. The
/// blocks of all texts form one list, so that no lane idles whatever their lengths are.
///
/// # Safety
/// The CPU has `W`'s instruction set, and the batch's buffers are still borrowed.
#[inline(always)]
pub(super) unsafe fn apply_keystream<W: Words, const STATES: usize>(
    batch: &mut Batch,
    slots: Range<usize>,
) {
    // SAFETY: the caller guarantees the CPU features.
    let total = unsafe { list_blocks::<W>(batch, slots) };
    let mut done = 0;
    while done < total {
        // SAFETY: the caller guarantees CPU and buffers, and each state starts at a listed block.
        unsafe {
            if STATES > 1 && total - done > (STATES - 1) * W::LANES {
                apply_from::<W, STATES>(batch, done, total);
                done += STATES * W::LANES;
            } else {
                apply_from::<W, 1>(batch, done, total);
                done += W::LANES;
            }
        }
    }
}

/// Fills `blocks`, and returns how many there are.
///
/// An empty text gets a block too. So `n` blocks in a row span at most `n` slots, and one vector
/// from a column holds the values for all of them.
#[inline(always)]
unsafe fn list_blocks<W: Words>(batch: &mut Batch, slots: Range<usize>) -> usize {
    let offsets: [u32; MAX_LANES] = std::array::from_fn(|i| (i * BLOCK_LEN) as u32);
    let mut total = 0;
    for (slot, &len) in (slots.start as u32..).zip(&batch.len[slots]) {
        let end = total + (len as usize).div_ceil(BLOCK_LEN).max(1);
        // SAFETY: the caller guarantees the CPU features, and both slices hold a vector.
        unsafe {
            let mut run = W::load(offsets.as_ptr()).add(W::splat(slot));
            // The last store may write excess entries, which the next packet overwrites.
            while total < end {
                run.store(batch.blocks[total..][..W::LANES].as_mut_ptr().cast());
                run = run.add(W::splat((W::LANES * BLOCK_LEN) as u32));
                total += W::LANES;
            }
        }
        total = end;
    }
    total
}

#[inline(always)]
unsafe fn derive_from<W: Words, const STATES: usize>(batch: &mut Batch, first: usize) {
    // SAFETY: a column has room for a vector that starts at any slot.
    unsafe {
        let mut states = [[W::splat(0); 16]; STATES];
        for (i, state) in states.iter_mut().enumerate() {
            *state = initial_state(batch, first + i * W::LANES, None, W::splat(0));
        }
        for (i, state) in block_function(states).iter().enumerate() {
            for (column, word) in batch.one_time_key.iter_mut().zip(state) {
                word.store(column.as_mut_ptr().add(first + i * W::LANES));
            }
        }
    }
}

#[inline(always)]
unsafe fn apply_from<W: Words, const STATES: usize>(batch: &Batch, first: usize, total: usize) {
    let blocks = &batch.blocks[first..][..STATES * W::LANES];
    let listed = &blocks[..blocks.len().min(total - first)];
    // SAFETY: `blocks` has a vector for each state. A listed block starts within its packet's text,
    // or at the start of an empty one, and `xor_block` stops at the text's end.
    unsafe {
        let mut states = [[W::splat(0); 16]; STATES];
        for (state, blocks) in states.iter_mut().zip(blocks.chunks_exact(W::LANES)) {
            let slot = blocks[0].slot();
            let blocks = W::load(blocks.as_ptr().cast());
            let indices = blocks.add(W::splat((slot as u32).wrapping_neg()));
            let number = blocks.shift_right(BLOCK_LEN.ilog2()).add(W::splat(1));
            *state = initial_state(batch, slot, Some(indices), number);
        }
        // The rounds take about as long as a fetch from memory, so they hide this prefetch.
        for &block in listed {
            prefetch(last_byte(batch, block));
        }
        let states = block_function(states);
        for (i, state) in states.iter().enumerate() {
            let keystream = W::transpose(state);
            for (lane, block) in (0..W::LANES).zip(&listed[i * W::LANES..]) {
                let (slot, offset) = (block.slot(), block.offset());
                W::xor_block(
                    &keystream,
                    lane,
                    batch.source[slot].add(offset),
                    batch.destination[slot].add(offset),
                    batch.len[slot] as usize - offset,
                );
            }
        }
    }
}

#[inline(always)]
fn last_byte(batch: &Batch, block: Block) -> *const u8 {
    batch.source[block.slot()].wrapping_add(block.offset() + BLOCK_LEN - 1)
}

/// Lane `i` gets the key and nonce of slot `slot + indices[i]`, or else of slot `slot + i`.
#[inline(always)]
pub(super) unsafe fn initial_state<W: Words>(
    batch: &Batch,
    slot: usize,
    indices: Option<W>,
    block_number: W,
) -> State<W> {
    let mut state = [block_number; 16];
    // SAFETY: the caller guarantees the CPU features and a valid slot.
    unsafe {
        for (word, constant) in state.iter_mut().zip(CONSTANTS) {
            *word = W::splat(constant);
        }
        if batch.has_one_key {
            for (word, column) in state[4..].iter_mut().zip(&batch.key) {
                *word = W::splat(column[0]);
            }
        } else {
            for (word, column) in state[4..].iter_mut().zip(&batch.key) {
                *word = spread(column, slot, indices);
            }
        }
        state[13] = W::splat(batch.nonce_prefix);
        state[14] = spread(&batch.counter[0], slot, indices);
        state[15] = spread(&batch.counter[1], slot, indices);
    }
    state
}

#[inline(always)]
unsafe fn spread<W: Words>(column: &Column<u32>, slot: usize, indices: Option<W>) -> W {
    // SAFETY: a column has room for a vector that starts at any slot.
    unsafe {
        let words = W::load(column.as_ptr().add(slot));
        match indices {
            Some(indices) => words.permute(indices),
            None => words,
        }
    }
}

#[inline(always)]
unsafe fn block_function<W: Words, const STATES: usize>(
    initial: [State<W>; STATES],
) -> [State<W>; STATES] {
    let mut states = initial;
    // SAFETY: the caller guarantees the CPU features.
    unsafe {
        W::double_rounds(&mut states, DOUBLE_ROUNDS);
        for (state, initial) in states.iter_mut().zip(&initial) {
            add_state(state, initial);
        }
    }
    states
}

#[inline(always)]
pub(super) unsafe fn add_state<W: Words>(state: &mut State<W>, initial: &State<W>) {
    for (word, initial) in state.iter_mut().zip(initial) {
        // SAFETY: the caller guarantees the CPU features.
        *word = unsafe { word.add(*initial) };
    }
}

#[inline(always)]
pub(super) unsafe fn double_rounds<W: Words, const STATES: usize>(
    states: &mut [State<W>; STATES],
    count: usize,
) {
    for _ in 0..count {
        // SAFETY: the caller guarantees the CPU features.
        unsafe {
            round(states, COLUMNS);
            round(states, DIAGONALS);
        }
    }
}

#[inline(always)]
pub(super) unsafe fn round<W: Words, const STATES: usize>(
    states: &mut [State<W>; STATES],
    quarters: [[usize; 4]; 4],
) {
    for x in states {
        for quarters in quarters.as_chunks::<2>().0 {
            // SAFETY: the caller guarantees the CPU features.
            unsafe { quarter_rounds(x, quarters) };
        }
    }
}

#[inline(always)]
pub(super) unsafe fn quarter_rounds<W: Words, const N: usize>(
    x: &mut State<W>,
    quarters: &[[usize; 4]; N],
) {
    // SAFETY: the caller guarantees the CPU features.
    unsafe {
        mix::<W, 16, N>(x, quarters, [0, 1, 3]);
        mix::<W, 12, N>(x, quarters, [2, 3, 1]);
        mix::<W, 8, N>(x, quarters, [0, 1, 3]);
        mix::<W, 7, N>(x, quarters, [2, 3, 1]);
    }
}

/// One add-XOR-rotate step of several quarter rounds. They are independent, so the CPU overlaps them.
#[inline(always)]
unsafe fn mix<W: Words, const BITS: i32, const N: usize>(
    x: &mut State<W>,
    quarters: &[[usize; 4]; N],
    [sum, addend, rotated]: [usize; 3],
) {
    for quarter in quarters {
        let (sum, addend, rotated) = (quarter[sum], quarter[addend], quarter[rotated]);
        // SAFETY: the caller guarantees the CPU features.
        unsafe {
            x[sum] = x[sum].add(x[addend]);
            x[rotated] = x[rotated].xor_rotate::<BITS>(x[sum]);
        }
    }
}

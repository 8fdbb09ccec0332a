//! XORs a block of keystream into a text, for instruction sets that cannot mask single bytes.

use super::batch::BLOCK_LEN;

/// # Safety
/// `keystream` has a block. `source` and `destination` have `len` bytes, or a block if that is less.
#[inline(always)]
pub(super) unsafe fn block(
    keystream: *const u8,
    source: *const u8,
    destination: *mut u8,
    len: usize,
) {
    let mut cursor = Cursor {
        keystream,
        source,
        destination,
    };
    // SAFETY: the chunks add up to `len`, or to a block if that is less.
    unsafe {
        if len >= BLOCK_LEN {
            cursor.xor::<32>();
            cursor.xor::<32>();
            return;
        }
        cursor.xor_if_in::<32>(len);
        cursor.xor_if_in::<16>(len);
        if !len.is_multiple_of(16) {
            cursor.xor_if_in::<8>(len);
            cursor.xor_if_in::<4>(len);
            cursor.xor_if_in::<2>(len);
            cursor.xor_if_in::<1>(len);
        }
    }
}

/// Walks through a block in power-of-two chunks.
struct Cursor {
    keystream: *const u8,
    source: *const u8,
    destination: *mut u8,
}

impl Cursor {
    #[inline(always)]
    unsafe fn xor<const LEN: usize>(&mut self) {
        // SAFETY: the caller guarantees `LEN` more bytes behind each pointer.
        unsafe {
            let mut text = self.source.cast::<[u8; LEN]>().read();
            let keystream = self.keystream.cast::<[u8; LEN]>().read();
            for (byte, key) in text.iter_mut().zip(keystream) {
                *byte ^= key;
            }
            self.destination.cast::<[u8; LEN]>().write(text);
            self.keystream = self.keystream.add(LEN);
            self.source = self.source.add(LEN);
            self.destination = self.destination.add(LEN);
        }
    }

    /// Processes a chunk of `LEN` bytes if that bit is set in `len`.
    #[inline(always)]
    unsafe fn xor_if_in<const LEN: usize>(&mut self, len: usize) {
        if len & LEN != 0 {
            // SAFETY: the caller guarantees `len` bytes in all.
            unsafe { self.xor::<LEN>() }
        }
    }
}

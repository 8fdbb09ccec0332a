//! Loads and stores that the verifier accepts.

#![allow(unsafe_code)]

/// Word by word. LLVM would merge neighbours into a misaligned store.
#[inline(always)]
pub fn store<T: Copy, const N: usize>(words: &[T; N], places: &mut [T; N]) {
    for (word, place) in words.iter().zip(places) {
        // SAFETY: the pointer comes from a reference.
        unsafe { core::ptr::write_volatile(place, *word) };
    }
}

/// Makes LLVM forget what it knows of a value, so that it keeps a check that the verifier must see.
#[inline(always)]
pub fn read_again<T: Copy>(value: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(value) }
}

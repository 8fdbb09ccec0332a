//! Volatile loads and stores, which keep LLVM from emitting code that the verifier rejects.

#![allow(unsafe_code)]

/// Copies word by word. LLVM would otherwise merge adjacent stores into a misaligned one.
#[inline(always)]
pub fn store<T: Copy, const N: usize>(words: &[T; N], targets: &mut [T; N]) {
    for (word, target) in words.iter().zip(targets) {
        write_once(target, *word);
    }
}

/// Like the kernel's `WRITE_ONCE`.
#[inline(always)]
pub fn write_once<T: Copy>(target: &mut T, value: T) {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::write_volatile(target, value) };
}

/// Like the kernel's `READ_ONCE`. LLVM forgets what it knew of the value, and so keeps a bounds
/// check that the verifier must see.
#[inline(always)]
pub fn read_once<T: Copy>(value: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(value) }
}

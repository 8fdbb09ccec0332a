//! The CPU's prefetch instruction, for the kernels and for the data plane.

#![allow(unsafe_code)]

/// Asks the CPU to fetch the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 CPU has SSE, and a prefetch neither faults nor yields data.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }
        // Stable Rust has no intrinsic for this instruction, and Miri cannot run assembly.
        all(target_arch = "aarch64", not(miri)) => {
            // SAFETY: a prefetch neither faults nor yields data.
            unsafe {
                std::arch::asm!(
                    "prfm pldl1keep, [{}]",
                    in(reg) address.addr(),
                    options(nomem, nostack, preserves_flags),
                );
            }
        }
        _ => {
            let _ = address;
        }
    }
}

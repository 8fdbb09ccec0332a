//! The checksum loops compiled for AVX2 and AVX-512, and chosen at run time.
#![allow(unsafe_code)]

/// Defines a function that runs `$body` with the widest vectors, or returns `None` without any.
macro_rules! vectorised {
    ($name:ident($($argument:ident: $type:ty),+) = $body:path) => {
        #[inline]
        pub(super) fn $name($($argument: $type),+) -> Option<u64> {
            #[target_feature(enable = "avx512f")]
            fn avx512($($argument: $type),+) -> u64 {
                $body($($argument),+)
            }
            #[target_feature(enable = "avx2")]
            fn avx2($($argument: $type),+) -> u64 {
                $body($($argument),+)
            }
            if is_x86_feature_detected!("avx512f") {
                // SAFETY: the CPU has AVX-512F.
                Some(unsafe { avx512($($argument),+) })
            } else if is_x86_feature_detected!("avx2") {
                // SAFETY: the CPU has AVX2.
                Some(unsafe { avx2($($argument),+) })
            } else {
                None
            }
        }
    };
}

vectorised!(sum(bytes: &[u8]) = super::sum_words);
vectorised!(copy_and_sum(from: &[u8], to: &mut [u8]) = super::copy_and_sum);

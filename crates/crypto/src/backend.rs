//! The back ends, and which of them this CPU can run.

use std::fmt;

use crate::simd::Simd;

/// An implementation of the cipher. All back ends produce the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Backend {
    /// Batches on AVX-512 F, BW, VL and IFMA.
    Avx512,
    /// Batches on AVX-512 F, BW and VL.
    Avx512Bw,
    /// Batches on AVX2.
    Avx2,
    /// Batches of short packets on NEON.
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// aws-lc-rs, packet by packet, on any CPU.
    Portable,
}

impl Backend {
    pub(crate) const ALL: &[Backend] = &[
        Backend::Avx512,
        Backend::Avx512Bw,
        Backend::Avx2,
        #[cfg(target_arch = "aarch64")]
        Backend::Neon,
        Backend::Portable,
    ];

    /// The name that users see.
    pub fn name(self) -> &'static str {
        match self {
            Backend::Avx512 => "avx512",
            Backend::Avx512Bw => "avx512bw",
            Backend::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Backend::Neon => "neon",
            Backend::Portable => "portable",
        }
    }

    /// The fastest back end that this CPU can run.
    pub fn best() -> Backend {
        Backend::available().next().unwrap_or(Backend::Portable)
    }

    /// The back ends that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Backend> {
        Backend::ALL
            .iter()
            .copied()
            .filter(|backend| backend.is_available())
    }

    pub(crate) fn is_available(self) -> bool {
        self == Backend::Portable || Simd::supports(self)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(all(test, not(target_arch = "x86_64")))]
mod tests {
    #[test]
    fn aarch64_gets_neon_and_other_architectures_the_portable_back_end() {
        let is_aarch64 = cfg!(target_arch = "aarch64");
        let expected = if is_aarch64 { "neon" } else { "portable" };
        assert_eq!(super::Backend::best().name(), expected);
    }
}

//! Finds the MTU limit of a NIC whose driver or kernel lacks multi-buffer support.

use std::fmt;

use aya::util::KernelVersion;
use tightwire_dataplane::geometry::JUMBO_CHUNKS;
use tightwire_host::driver::Driver;

use super::Mode;
use crate::xdp::{Features, MULTI_BUFFER_SINCE};

/// Earlier kernels deliver the first fragments of a packet that overflows the receive ring, and
/// also give those frames back to the driver.
const ZERO_COPY_MULTI_BUFFER_SINCE: KernelVersion = KernelVersion::new(7, 0, 0);

/// A limit that a NIC's MTU exceeds. It displays as cause and cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MtuLimit {
    pub max: u32,
    cause: String,
    mode: Mode,
}

/// The multi-buffer support of a NIC's driver and of this kernel.
pub(crate) struct MultiBuffer<'a> {
    driver: &'a Driver,
    features: Features,
    kernel: Option<KernelVersion>,
}

impl<'a> MultiBuffer<'a> {
    pub fn of(driver: &'a Driver, features: Features) -> Self {
        Self {
            driver,
            features,
            kernel: KernelVersion::current().ok(),
        }
    }

    pub(crate) fn is_in_copy_mode(&self) -> bool {
        self.missing_support(Mode::Copy).is_none()
    }

    pub(crate) fn limit_below(&self, mtu: u32, mode: Mode) -> Option<MtuLimit> {
        // No MTU helps a driver that has no XDP at all.
        let may_have_xdp = !self.driver.lacks_xdp(self.features.native);
        let max = self.driver.max_single_buffer_mtu();
        let cause = self
            .missing_support(mode)
            .filter(|_| may_have_xdp && mtu > max)?;
        Some(MtuLimit { max, cause, mode })
    }

    fn missing_support(&self, mode: Mode) -> Option<String> {
        let (name, features) = (&self.driver.name, self.features);
        let is_before = |version| self.kernel.is_none_or(|ours| ours < version);
        let has_xdp_frags = match features.native {
            Some(true) => features.multi_buffer == Some(true),
            _ => self.driver.has_multi_buffer_unannounced(),
        };
        if is_before(MULTI_BUFFER_SINCE) {
            Some("Linux before 6.6.11 has no multi-buffer AF_XDP".into())
        } else if !has_xdp_frags {
            Some(format!("{name} has no multi-buffer XDP"))
        } else if mode == Mode::Copy {
            None
        } else if (features.zero_copy_fragments as usize) < JUMBO_CHUNKS {
            Some(format!("{name} has no multi-buffer zero-copy"))
        } else {
            is_before(ZERO_COPY_MULTI_BUFFER_SINCE)
                .then(|| "Linux before 7.0 corrupts multi-buffer packets in zero-copy mode".into())
        }
    }
}

impl fmt::Display for MtuLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { max, cause, mode } = self;
        let what = match mode {
            Mode::Copy => "XDP",
            Mode::ZeroCopy => "zero-copy",
        };
        write!(f, "{cause}, so {what} needs an MTU up to {max}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: u64 = 0;
    const SINGLE_BUFFER: u64 = 0b1011;
    const MULTI_BUFFER: u64 = 0b10_1011;

    /// Returns the limit's text for copy mode and for zero-copy.
    fn limits(driver: &str, flags: u64, fragments: u32, kernel: [u8; 3], mtu: u32) -> [String; 2] {
        let support = MultiBuffer {
            driver: &Driver::named(driver),
            features: Features::new(Some(flags), fragments),
            kernel: Some(KernelVersion::new(kernel[0], kernel[1], kernel[2].into())),
        };
        let limit = |mode| support.limit_below(mtu, mode).map(|it| it.to_string());
        [Mode::Copy, Mode::ZeroCopy].map(|mode| limit(mode).unwrap_or_default())
    }

    #[test]
    fn kernel_and_driver_must_both_have_multi_buffer() {
        let igb = "igb has no multi-buffer XDP, so XDP needs an MTU up to 3046";
        let mlx5 = "mlx5_core has no multi-buffer zero-copy, so zero-copy needs an MTU up to 3498";
        let cases = [
            ("ice", MULTI_BUFFER, 8, [7, 0, 0], 9000, ["", ""]),
            ("ice", MULTI_BUFFER, 8, [6, 6, 11], 9000, ["", "before 7.0"]),
            (
                "ice",
                MULTI_BUFFER,
                8,
                [6, 6, 10],
                9000,
                ["before 6.6.11"; 2],
            ),
            ("igb", SINGLE_BUFFER, 1, [7, 3, 0], 3046, ["", ""]),
            ("igb", SINGLE_BUFFER, 1, [7, 3, 0], 3047, [igb, "3046"]),
            ("mlx5_core", MULTI_BUFFER, 1, [7, 3, 0], 3499, ["", mlx5]),
            ("veth", NONE, 0, [7, 3, 0], 9000, ["", "zero-copy"]),
            ("ena", NONE, 0, [7, 3, 0], 9001, ["3498"; 2]),
            ("other", SINGLE_BUFFER, 1, [7, 3, 0], 9000, ["3506"; 2]),
            ("e1000", NONE, 0, [7, 3, 0], 9000, ["", ""]),
        ];
        for (driver, flags, fragments, kernel, mtu, expected) in cases {
            let said = limits(driver, flags, fragments, kernel, mtu);
            for (said, expected) in said.iter().zip(expected) {
                let agrees = said.contains(expected) && said.is_empty() == expected.is_empty();
                assert!(agrees, "{driver} on {kernel:?}: {said:?}");
            }
        }
    }
}

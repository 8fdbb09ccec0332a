//! The emulated machine of `cargo xtask vm`, as that command describes it.

use std::env;
use std::sync::LazyLock;

use aya::util::KernelVersion;
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Guest {
    /// Whether the kernel's driver for the usual NICs has zero-copy.
    pub zero_copy: bool,
    /// The best cipher back end that the guest's CPU can run.
    pub cipher: String,
    pub cpus: usize,
    /// CPU `n` is on NUMA node `n % nodes`.
    pub nodes: usize,
    pub(crate) cables: Vec<Cable>,
}

/// Two emulated NICs that lead only to each other.
#[derive(Debug, Deserialize)]
pub(crate) struct Cable {
    pub kind: CableKind,
    /// The number of queues at the gateway's end.
    pub queues: u32,
    /// The MAC of the gateway's end.
    pub port: [u8; 6],
    pub far: [u8; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum CableKind {
    Usual,
    Virtio,
    CopyOnly,
    NoIndirect,
    Slow,
    Vmxnet3,
}

pub fn kernel_is_at_least(major: u8, minor: u8, patch: u16) -> bool {
    KernelVersion::current().unwrap() >= KernelVersion::new(major, minor, patch)
}

/// The factor by which emulation slows programs down, or 1 outside the guest. Tests divide their
/// load by it.
pub fn slowdown() -> u32 {
    Guest::current().map_or(1, |_| 10)
}

impl Guest {
    /// Returns `None` outside the guest.
    pub fn current() -> Option<&'static Self> {
        static GUEST: LazyLock<Option<Guest>> = LazyLock::new(|| {
            let description = env::var("TIGHTWIRE_GUEST").ok()?;
            Some(serde_json::from_str(&description).expect("xtask describes the guest"))
        });
        GUEST.as_ref()
    }
}

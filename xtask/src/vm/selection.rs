//! Which tests run in a guest.
//!
//! `cargo xtask test` runs every test but those of `tests/guest` on the build machine, and each
//! selection without a filter has all of `tests/guest`. So no test can drop out of both.

use std::fmt;

use anyhow::Result;

use crate::test_binary::{TestBinary, ensure_each_matches};

/// The modules of `tests/gateway` that test what differs in the guest: the NICs' drivers with
/// zero-copy, and kernel WireGuard as the peer.
const GATEWAY_MODULES: &str = "control::lifecycle:: firewall::outer:: forwarding::packet_sizes:: \
    forwarding::topologies:: forwarding::ttl_and_ecn:: offload::lifetime:: offload::nat:: \
    offload::tcp:: ports::drop_counters:: ports::link_flaps:: ports::rings:: \
    protocol::clock_skew:: protocol::cookies:: protocol::floods:: protocol::interop:: \
    protocol::sessions:: threads::designs::";

/// The real firewalls need the build machine's /etc, which the guest does not have.
const NOT_IN_THE_GUEST: &str = "--skip offload::real_firewalls::";

/// The packages whose tests use the kernel's networking. The other packages' tests only compute.
const KERNEL_CRATES: [&str; 7] = [
    "host",
    "io",
    "sandbox",
    "sys",
    "testbed",
    "tests",
    "tightwire",
];

/// The texts are arguments for the test binaries, and are split at spaces.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// `tests/guest`, and the [`GATEWAY_MODULES`].
    Default,
    /// Every test whose outcome may depend on the kernel's version, or those of them that match.
    KernelDependent(&'a str),
    /// Any test of the workspace that this filter matches.
    Matching(&'a str),
}

impl Selection<'_> {
    /// Fails if a name in the selection matches no test, as after a renaming.
    pub fn check(self, binaries: &[TestBinary]) -> Result<()> {
        match self {
            Self::Default => ensure_each_matches(binaries, &words(GATEWAY_MODULES)),
            Self::KernelDependent(filter) | Self::Matching(filter) => {
                ensure_each_matches(binaries, &words(filter))
            }
        }
    }

    /// The arguments for this binary, or `None` if it is not to run.
    pub fn arguments_for(self, binary: &TestBinary) -> Option<Vec<String>> {
        let uses_kernel = KERNEL_CRATES
            .iter()
            .any(|it| binary.directory.ends_with(it));
        let arguments = match (self, binary.target.as_str()) {
            (Self::Default, "guest") => "",
            (Self::Default, "gateway") => GATEWAY_MODULES,
            (Self::KernelDependent(filter), _) if uses_kernel => filter,
            (Self::Matching(filter), _) => filter,
            _ => return None,
        };
        Some([words(arguments), words(NOT_IN_THE_GUEST)].concat())
    }
}

/// Formats the selection as arguments of `cargo xtask vm`.
impl fmt::Display for Selection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => Ok(()),
            Self::KernelDependent(filter) => write!(f, "--kernel-tests {filter}"),
            Self::Matching(filter) => f.write_str(filter),
        }
    }
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

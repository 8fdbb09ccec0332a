//! Whether the lanes may merge decrypted datagrams into GSO packets for the TUN device.
//!
//! Linux then routes and filters 64 datagrams for the price of one. But kernel WireGuard does not
//! merge UDP, so a limit or a length match in the firewall would work differently. The control
//! thread says which hooks the host has. If those are netfilter's, the merging thread judges the
//! rules, for as long as the lanes have bursts to merge.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aya::util::KernelVersion;
use tightwire_host::firewall::FilterHook;

/// Older kernels may hand such a packet whole to a UDP tunnel, such as a VXLAN.
const SAFE_SINCE: KernelVersion = KernelVersion::new(6, 9, 0);

/// Which of a flow's consecutive datagrams may be merged.
pub(super) enum Merging {
    All,
    /// The first may open a connection, and so meet NAT rules, which are not judged.
    AllButFirst,
    None,
}

#[derive(Default)]
pub struct UdpGro {
    has_no_hooks: AtomicBool,
    has_only_rules: AtomicBool,
    rules_allow: AtomicBool,
    /// The values of the first two flags while no device is in another namespace.
    of_host: [AtomicBool; 2],
    has_moved_device: AtomicBool,
}

impl UdpGro {
    pub fn set_hooks(&self, hooks: &[FilterHook]) {
        let is_safe = KernelVersion::current().is_ok_and(|now| now >= SAFE_SINCE);
        let are_rules = !hooks.is_empty() && hooks.iter().all(|it| it.allows_offload);
        self.of_host[0].store(is_safe && hooks.is_empty(), Relaxed);
        self.of_host[1].store(is_safe && are_rules, Relaxed);
        self.set_moved_device(self.has_moved_device.load(Relaxed));
    }

    /// Nothing is merged while a tunnel's device is in another namespace, whose rules are unknown.
    pub fn set_moved_device(&self, has_one: bool) {
        self.has_moved_device.store(has_one, Relaxed);
        let [no_hooks, only_rules] = self.of_host.each_ref().map(|it| it.load(Relaxed));
        self.has_no_hooks.store(no_hooks && !has_one, Relaxed);
        self.has_only_rules.store(only_rules && !has_one, Relaxed);
    }

    pub fn set_rules_allow(&self, allow: bool) {
        self.rules_allow.store(allow, Relaxed);
    }

    #[inline]
    pub(super) fn merging(&self) -> Merging {
        if self.has_no_hooks.load(Relaxed) {
            Merging::All
        } else if self.has_only_rules.load(Relaxed) && self.rules_allow.load(Relaxed) {
            Merging::AllButFirst
        } else {
            Merging::None
        }
    }

    /// Whether the rules decide, and not the other hooks.
    pub(super) fn depends_on_rules(&self) -> bool {
        self.has_only_rules.load(Relaxed)
    }
}

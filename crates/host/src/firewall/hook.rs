//! A netfilter, tc, XDP or IPsec hook that a scan has found.

use std::fmt::Display;

use tightwire_ruleset::printable;

/// The most hooks reported for one place. One forces the kernel path, and the rest only explain.
const MAX_PER_PLACE: usize = 16;
/// Follows the name of a subsystem that refused to answer.
pub(super) const UNREADABLE: &str = "that cannot be read";

/// Processing that Linux applies to packets, and that the fast path would skip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterHook {
    pub place: Place,
    pub is_nat: bool,
    /// The hook is conntrack, or has rules that [`RuleReader`](super::RuleReader) can read. So a
    /// flow that Linux has judged may skip it.
    pub allows_offload: bool,
    /// A noun phrase that is safe to print, such as "the tbf qdisc on wan0".
    pub what: String,
}

/// Where a packet passes a hook. The numbers are interface indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Inner and outer packets, in both directions. A rule on any of netfilter's IP hooks counts as
    /// this, because the rule may turn on connection tracking. Conntrack must see all packets of a
    /// flow, and undoes a translation at another hook.
    Everywhere,
    Ingress(u32),
    Egress(u32),
    /// Frames that any bridge hands to this host.
    BridgeInput,
    /// Frames that this host sends through any bridge.
    BridgeOutput,
    /// Frames that any bridge switches. The fast path carries none, so only
    /// [`DeviceRules`](super::DeviceRules) reports this.
    BridgeForward,
}

impl Place {
    /// The place of one of the `NF_BR_*` hooks.
    pub(super) fn of_bridge_hook(hook: u32) -> Self {
        match hook.cast_signed() {
            libc::NF_BR_FORWARD => Self::BridgeForward,
            libc::NF_BR_LOCAL_OUT | libc::NF_BR_POST_ROUTING => Self::BridgeOutput,
            _ => Self::BridgeInput,
        }
    }
}

impl FilterHook {
    /// Escapes `what`, which may contain names that a user has chosen.
    pub(super) fn new(place: Place, what: impl Display) -> Self {
        Self {
            place,
            is_nat: false,
            allows_offload: false,
            what: printable(&what.to_string()),
        }
    }

    /// Whether this entry stands for a whole subsystem that could not be read.
    pub fn is_unreadable(&self) -> bool {
        self.what.contains(UNREADABLE)
    }

    pub(super) fn nat_if(self, is_nat: bool) -> Self {
        Self { is_nat, ..self }
    }

    pub(super) fn allowing_offload_if(self, allows_offload: bool) -> Self {
        Self {
            allows_offload,
            ..self
        }
    }

    /// Whether the hook keeps every packet of every flow on the kernel path.
    pub(super) fn closes_fast_path(&self) -> bool {
        self.place == Place::Everywhere && !self.allows_offload
    }

    /// Netfilter's rules on an IP hook, or conntrack.
    pub(super) fn offloadable(what: impl Display) -> Self {
        Self::everywhere(what).allowing_offload_if(true)
    }

    pub(super) fn everywhere(what: impl Display) -> Self {
        Self::new(Place::Everywhere, what)
    }
}

pub(super) fn any_everywhere(hooks: &[FilterHook]) -> bool {
    hooks.iter().any(|it| it.place == Place::Everywhere)
}

/// Sorts, and drops duplicates and hooks beyond the limit. What forbids offload sorts first, and
/// then NAT, so that neither is dropped.
pub(super) fn normalize(hooks: &mut Vec<FilterHook>) {
    let rank = |it: &FilterHook| (it.place, it.allows_offload, !it.is_nat);
    hooks.sort_by(|a, b| (rank(a), &a.what).cmp(&(rank(b), &b.what)));
    hooks.dedup();
    let places = hooks.chunk_by(|a, b| a.place == b.place);
    *hooks = places
        .flat_map(|place| place.iter().take(MAX_PER_PLACE).cloned())
        .collect();
}

//! A netfilter, tc, XDP or IPsec hook that a scan has found.

use std::fmt::Display;

/// The most hooks reported for one place. One forces the kernel path, and the rest only explain.
const MAX_PER_PLACE: usize = 16;
/// Follows the name of a subsystem that refused to answer.
pub(super) const UNREADABLE: &str = "that cannot be read";

/// Processing that Linux applies to packets, and that the fast path would skip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterHook {
    pub place: Place,
    pub is_nat: bool,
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
}

impl FilterHook {
    /// Escapes `what`, which may contain names that a user has chosen.
    pub(super) fn new(place: Place, what: impl Display) -> Self {
        Self {
            place,
            is_nat: false,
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

    pub(super) fn everywhere(what: impl Display) -> Self {
        Self::new(Place::Everywhere, what)
    }
}

pub(super) fn any_everywhere(hooks: &[FilterHook]) -> bool {
    hooks.iter().any(|it| it.place == Place::Everywhere)
}

/// Sorts, and drops duplicates and hooks beyond the limit. NAT sorts first, so it is never dropped.
pub(super) fn normalize(hooks: &mut Vec<FilterHook>) {
    hooks.sort_by(|a, b| (a.place, !a.is_nat, &a.what).cmp(&(b.place, !b.is_nat, &b.what)));
    hooks.dedup();
    let places = hooks.chunk_by(|a, b| a.place == b.place);
    *hooks = places
        .flat_map(|place| place.iter().take(MAX_PER_PLACE).cloned())
        .collect();
}

fn printable(text: &str) -> String {
    let mut printable = String::new();
    for character in text.chars() {
        match character {
            '"' | '\'' => printable.push(character),
            _ => printable.extend(character.escape_debug()),
        }
    }
    printable
}

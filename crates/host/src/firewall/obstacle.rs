//! What a survey finds.

use std::fmt::Display;

/// Obstacles that are reported for one place. One is enough to close it, and the rest only explain.
const PER_PLACE: usize = 16;
/// Follows the name of a subsystem that refused to answer.
pub(super) const UNREADABLE: &str = "that cannot be read";

/// Something that Linux does to packets, and the fast path would not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterHook {
    pub place: Place,
    pub is_nat: bool,
    /// A noun phrase that is safe to print, such as "the tbf qdisc on wan0".
    pub what: String,
}

/// Where a packet meets an obstacle. The numbers are interface indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Inner and outer packets, in both directions. A rule on any of netfilter's IP hooks is here,
    /// since it may turn on connection tracking, which must see all packets of a flow and undoes a
    /// translation at another hook.
    Everywhere,
    Ingress(u32),
    Egress(u32),
}

impl FilterHook {
    /// `what` may hold any name that a user has chosen.
    pub(super) fn new(place: Place, what: impl Display) -> Self {
        Self {
            place,
            is_nat: false,
            what: printable(&what.to_string()),
        }
    }

    /// It stands for whatever a subsystem might have.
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

pub(super) fn any_everywhere(obstacles: &[FilterHook]) -> bool {
    obstacles.iter().any(|it| it.place == Place::Everywhere)
}

/// Sorts, and drops repeats and what is beyond the limit. NAT comes first, so it is never hidden.
pub(super) fn tidy(obstacles: &mut Vec<FilterHook>) {
    obstacles.sort_by(|a, b| (a.place, !a.is_nat, &a.what).cmp(&(b.place, !b.is_nat, &b.what)));
    obstacles.dedup();
    let places = obstacles.chunk_by(|a, b| a.place == b.place);
    *obstacles = places
        .flat_map(|place| place.iter().take(PER_PLACE).cloned())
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

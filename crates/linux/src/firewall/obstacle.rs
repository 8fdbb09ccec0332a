//! What a survey finds.

use std::fmt::Display;

/// Obstacles that are reported for one place. One is enough to close it, and the rest only explain.
const PER_PLACE: usize = 16;
/// Follows the name of a subsystem that refused to answer.
pub(super) const UNREADABLE: &str = "that cannot be read";

/// Something that Linux does to packets, and the fast path would not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub place: Place,
    pub is_nat: bool,
    /// A noun phrase that is safe to print, such as "the tbf qdisc on wan0".
    pub what: String,
}

/// Where a packet meets an obstacle, in the order of its way. The numbers are interface indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Ingress(u32),
    Prerouting,
    Forward,
    /// Only nat and route chains.
    Output,
    Postrouting,
    Egress(u32),
}

impl Obstacle {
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

    /// No packet gets round these places, whatever its devices are.
    pub(super) fn everywhere(what: impl Display) -> Vec<Self> {
        [
            Place::Prerouting,
            Place::Forward,
            Place::Output,
            Place::Postrouting,
        ]
        .map(|place| Self::new(place, &what))
        .into()
    }
}

impl Place {
    /// The place of an `NF_INET_*` hook that belongs to no device.
    ///
    /// Input and output filters have none. They miss only outer data messages, and since handshakes
    /// always cross them, a block still ends the session.
    pub(super) fn of_hook(hook: u32, can_reroute: bool) -> Option<Self> {
        match hook.cast_signed() {
            libc::NF_INET_PRE_ROUTING => Some(Self::Prerouting),
            libc::NF_INET_FORWARD => Some(Self::Forward),
            libc::NF_INET_LOCAL_OUT if can_reroute => Some(Self::Output),
            libc::NF_INET_POST_ROUTING => Some(Self::Postrouting),
            _ => None,
        }
    }
}

/// Sorts, and drops repeats and what is beyond the limit. NAT comes first, so it is never hidden.
pub(super) fn tidy(obstacles: &mut Vec<Obstacle>) {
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

//! Explicit congestion notification across a tunnel (RFC 6040), as Linux does it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Ecn {
    #[default]
    NotEct = 0,
    Ect1 = 1,
    Ect0 = 2,
    Ce = 3,
}

impl Ecn {
    /// From a TOS or traffic class byte.
    #[inline]
    pub fn from_tos(tos: u8) -> Self {
        match tos & 3 {
            0 => Self::NotEct,
            1 => Self::Ect1,
            2 => Self::Ect0,
            _ => Self::Ce,
        }
    }

    /// The outer header's codepoint, for an inner packet with this codepoint.
    #[inline]
    pub fn encapsulated(self) -> Self {
        match self {
            Self::Ce => Self::Ect0,
            other => other,
        }
    }

    /// The inner packet's new codepoint, given the codepoint of the outer header.
    #[inline]
    pub(crate) fn decapsulated(self, outer: Self) -> Self {
        match (self, outer) {
            (Self::NotEct, _) => Self::NotEct,
            (_, Self::Ce) | (Self::Ect0, Self::Ect1) => outer,
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Ecn::{self, *};

    #[test]
    fn follows_the_tables_of_rfc_6040_without_dropping() {
        let all = [NotEct, Ect0, Ect1, Ce];
        let outward = [NotEct, Ect0, Ect1, Ect0];
        assert_eq!(all.map(Ecn::encapsulated), outward);
        assert_eq!(
            all.map(|inner| all.map(|outer| inner.decapsulated(outer))),
            [
                [NotEct; 4],
                [Ect0, Ect0, Ect1, Ce],
                [Ect1, Ect1, Ect1, Ce],
                [Ce; 4],
            ]
        );
    }
}

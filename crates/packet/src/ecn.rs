//! Explicit congestion notification across a tunnel (RFC 6040), as Linux does it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Ecn {
    #[default]
    NotCapable = 0,
    Capable1 = 1,
    Capable0 = 2,
    Congested = 3,
}

impl Ecn {
    /// From a TOS or traffic class byte.
    #[inline]
    pub fn from_tos(tos: u8) -> Self {
        match tos & 3 {
            0 => Self::NotCapable,
            1 => Self::Capable1,
            2 => Self::Capable0,
            _ => Self::Congested,
        }
    }

    /// The outer header's codepoint, for an inner packet with this codepoint.
    #[inline]
    pub fn encapsulated(self) -> Self {
        match self {
            Self::Congested => Self::Capable0,
            other => other,
        }
    }

    /// The inner packet's new codepoint, given the codepoint of the outer header.
    #[inline]
    pub(crate) fn decapsulated(self, outer: Self) -> Self {
        match (self, outer) {
            (Self::NotCapable, _) => Self::NotCapable,
            (_, Self::Congested) | (Self::Capable0, Self::Capable1) => outer,
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Ecn::{self, *};

    #[test]
    fn follows_the_tables_of_rfc_6040_without_dropping() {
        let all = [NotCapable, Capable0, Capable1, Congested];
        let outward = [NotCapable, Capable0, Capable1, Capable0];
        assert_eq!(all.map(Ecn::encapsulated), outward);
        assert_eq!(
            all.map(|inner| all.map(|outer| inner.decapsulated(outer))),
            [
                [NotCapable; 4],
                [Capable0, Capable0, Capable1, Congested],
                [Capable1, Capable1, Capable1, Congested],
                [Congested; 4],
            ]
        );
    }
}

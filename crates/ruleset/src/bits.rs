//! A value of up to 16 bytes, of which only some bits may be known.

/// The bytes of an nftables register, read as one big-endian number. So numbers compare as the
/// kernel's `memcmp` does, and a field in host order, such as a mark, appears swapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bits {
    /// The known bits. The others are zero.
    pub value: u128,
    /// These bits are the same in all of the flow's packets, but are not known.
    pub unknown: u128,
    /// These bits can differ from packet to packet.
    pub varying: u128,
}

/// Reads the first 16 bytes at most.
pub(crate) fn number(bytes: &[u8]) -> u128 {
    let bytes = bytes.iter().take(16);
    bytes.fold(0, |number, &byte| number << 8 | u128::from(byte))
}

/// The register contents for a number in host order.
pub(crate) fn host(word: u32) -> u128 {
    word.to_be().into()
}

/// The mask of a value of `len` bytes.
pub(crate) fn ones(len: usize) -> u128 {
    shift(u128::MAX, 8 * len.min(16) as i32 - 128)
}

fn shift(number: u128, left: i32) -> u128 {
    let shifted = match left {
        0.. => number.checked_shl(left.unsigned_abs()),
        _ => number.checked_shr(left.unsigned_abs()),
    };
    shifted.unwrap_or(0)
}

impl Bits {
    pub const UNKNOWN: Self = Self::new(0, u128::MAX, 0);
    pub const VARYING: Self = Self::new(0, 0, u128::MAX);

    pub const fn new(value: u128, unknown: u128, varying: u128) -> Self {
        Self {
            value: value & !(unknown | varying),
            unknown: unknown & !varying,
            varying,
        }
    }

    pub const fn known(value: u128) -> Self {
        Self::new(value, 0, 0)
    }

    /// The bits that are not known, for either reason.
    pub fn open(self) -> u128 {
        self.unknown | self.varying
    }

    pub fn exact(self) -> Option<u128> {
        (self.open() == 0).then_some(self.value)
    }

    /// What is known about a value that is either `self` or `other`.
    pub fn join(self, other: Self) -> Self {
        let unknown = self.unknown | other.unknown | (self.value ^ other.value);
        Self::new(self.value, unknown, self.varying | other.varying)
    }

    pub fn masked(self, mask: u128) -> Self {
        self.moved(|bits| bits & mask)
    }

    pub fn xor(self, other: Self) -> Self {
        let (unknown, varying) = (self.unknown | other.unknown, self.varying | other.varying);
        Self::new(self.value ^ other.value, unknown, varying)
    }

    pub fn and(self, other: Self) -> Self {
        let may_be_set = (self.value | self.open()) & (other.value | other.open());
        let (unknown, varying) = (self.unknown | other.unknown, self.varying | other.varying);
        Self::new(self.value & other.value, unknown, varying).masked(may_be_set)
    }

    pub fn or(self, other: Self) -> Self {
        let not = |bits: Self| bits.xor(Self::known(u128::MAX));
        not(not(self).and(not(other)))
    }

    /// A negative count shifts to the right.
    pub fn shifted(self, left: i32) -> Self {
        self.moved(|bits| shift(bits, left))
    }

    /// Reverses the last `len` bytes, and clears the others.
    pub fn swapped(self, len: u8) -> Self {
        self.moved(|bits| shift(bits.swap_bytes(), 8 * i32::from(len) - 128))
    }

    fn moved(self, how: impl Fn(u128) -> u128) -> Self {
        Self {
            value: how(self.value),
            unknown: how(self.unknown),
            varying: how(self.varying),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every value of two bits, with each bit 0, 1 or unknown, and the numbers that it stands for.
    fn all() -> impl Iterator<Item = (Bits, u128)> + Clone {
        (0..16).map(|n| (Bits::new(n & 3, n >> 2, 0), n & 3))
    }

    #[test]
    fn a_known_bit_of_a_result_is_right_for_all_operands() {
        for ((a, x), (b, y)) in all().flat_map(|a| all().map(move |b| (a, b))) {
            let (and, or, xor) = (a.and(b), a.or(b), a.xor(b));
            for (bits, number) in [(and, x & y), (or, x | y), (xor, x ^ y), (a.join(b), y)] {
                assert_eq!(bits.value, number & !bits.open(), "{a:?} {b:?}");
            }
        }
    }

    #[test]
    fn a_known_operand_can_decide_alone() {
        assert_eq!(Bits::VARYING.and(Bits::known(0)).exact(), Some(0));
        let ored = Bits::UNKNOWN.masked(3).or(Bits::known(3));
        assert_eq!(ored.exact(), Some(3));
    }
}

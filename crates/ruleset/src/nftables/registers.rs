//! Tracks what each nftables register holds, so that a test can name its value directly.

use crate::label::Label;
use crate::rule::Value;

const NFT_REG32_COUNT: usize = 16;
/// The most expressions that one value may be computed from.
const MAX_COST: usize = 32;

/// What an expression has left in one or more registers.
#[derive(Clone)]
pub(super) struct Loaded {
    pub value: Value,
    /// From 1 to 16 bytes.
    pub len: u8,
    pub label: Label,
    /// The number of expressions that the value is computed from.
    pub cost: usize,
}

/// Each value is at the first 32-bit register that it occupies.
#[derive(Default)]
pub(super) struct Registers([Option<Loaded>; NFT_REG32_COUNT]);

/// `NFT_REG_1` to `NFT_REG_4` have 16 bytes, and overlay `NFT_REG32_00` and those after it.
fn position(register: u32) -> Option<usize> {
    match register as usize {
        wide @ 1..=4 => Some(4 * (wide - 1)),
        narrow @ 8..24 => Some(narrow - 8),
        _ => None,
    }
}

impl Loaded {
    pub fn new(value: impl Into<Value>, len: u8, label: impl Into<Label>) -> Self {
        Self {
            value: value.into(),
            len,
            label: label.into(),
            cost: 1,
        }
    }

    fn words(&self) -> usize {
        usize::from(self.len).div_ceil(4)
    }

    /// Linux pads a value with zeros to the end of its last register.
    fn resized(&self, len: usize) -> Option<Self> {
        let len = (1..=4 * self.words()).contains(&len).then_some(len as u8)?;
        Some(Self {
            value: self.value.clone().resized(self.len, len),
            len,
            label: self.label.clone(),
            cost: self.cost,
        })
    }
}

impl Registers {
    pub fn store(&mut self, register: u32, new: Loaded) -> Option<()> {
        let start = position(register).filter(|_| new.cost <= MAX_COST)?;
        (1..=16).contains(&new.len).then_some(())?;
        for (at, slot) in self.0.iter_mut().enumerate() {
            slot.take_if(|old| at < start + new.words() && start < at + old.words());
        }
        self.0[start] = Some(new);
        Some(())
    }

    pub fn read(&self, register: u32, len: usize) -> Option<Loaded> {
        self.0[position(register)?].as_ref()?.resized(len)
    }

    /// Reads the fields of a concatenation of `len` bytes.
    pub fn read_fields(&self, register: u32, mut len: usize) -> Option<Vec<Loaded>> {
        let (mut at, mut fields) = (position(register)?, Vec::new());
        while len > 0 {
            let field = self.0.get(at)?.as_ref()?;
            fields.push(field.resized(len.min(field.len.into()))?);
            at += field.words();
            len = len.saturating_sub(4 * field.words());
        }
        Some(fields)
    }
}

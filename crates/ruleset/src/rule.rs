//! The one form that nftables rules and iptables rules are decoded into.

use std::sync::Arc;

use crate::bits::{self, ones};
use crate::label::Label;

/// A position in the rule set's list of chains.
pub(crate) type ChainId = usize;
/// A position in the rule set's list of sets.
pub(crate) type SetId = usize;

#[derive(Debug, Default)]
pub(crate) struct Rule {
    /// A packet goes through these in order, until a test fails or it meets a verdict.
    pub steps: Vec<Step>,
    pub handle: Option<u64>,
    pub comment: Option<Arc<str>>,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub action: Action,
    pub label: Label,
}

#[derive(Debug)]
pub(crate) enum Action {
    Test(Test),
    SetMark(Value),
    SetCtMark(Value),
    NoTrack,
    /// Acts on each packet, as `log` does, but changes nothing that decides a later test.
    Effect,
    /// Rewrites or takes the packet, so that the rest of its way cannot be followed.
    Mangle,
    /// Could do anything.
    Unknown,
    Verdict(Verdict),
    /// Follows a [`Test::Member`] with the same lookup.
    VerdictMap(Lookup),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(ChainId),
    Goto(ChainId),
    Unknown,
}

/// The result of a test, over all packets of a flow that the fast path could carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Truth {
    False,
    True,
    /// The same for all packets.
    Unknown,
    /// Can differ from packet to packet.
    Varying,
    /// The test itself must see each packet, as `limit` must.
    Stateful,
}

#[derive(Debug)]
pub(crate) enum Test {
    /// The value is within these bounds, both included.
    Range(Value, u128, u128),
    Member(Lookup),
    /// The packet has a conntrack entry attached.
    HasEntry,
    /// Reads conntrack's counters, to which both directions add.
    Counters,
    /// Compares the bridge port on which the packet has arrived.
    InputBridgePort,
    Fixed(Truth),
    Not(Box<Test>),
    Any(Vec<Test>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lookup {
    pub set: SetId,
    /// The fields of a concatenation, each with its length in bytes.
    pub key: Vec<(Value, u8)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Value {
    Constant(u128),
    /// Constant for a flow until rules, routes or devices change, but not evaluated.
    Unknown,
    Varying,
    /// Varies within a flow, but not between the segments of one GSO packet.
    VaryingBetweenBursts,
    Field(Field),
    /// An offset and a length in bytes.
    Payload(Header, u16, u8),
    /// `value & mask ^ xor`.
    Masked(Box<Value>, u128, u128),
    /// To the left, or if negative to the right.
    Shifted(Box<Value>, i32),
    /// Has this many bytes, in reverse order.
    Swapped(Box<Value>, u8),
    Combined(Operator, Box<[Value; 2]>),
    /// Some function of these values, such as a hash.
    Derived(Vec<Value>),
    /// Follows a [`Test::Member`] with the same lookup.
    Mapped(Lookup),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operator {
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Header {
    Network,
    Transport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum End {
    Source,
    Destination,
}

/// Each has the bytes that nftables' `meta`, `ct` or `fib` would load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Field {
    NfProto,
    EtherType,
    L4Proto,
    Mark,
    InputIndex,
    OutputIndex,
    InputName,
    OutputName,
    /// An `RTN_*` number.
    DestinationType,
    CtState,
    /// Zero without an entry.
    CtStatus,
    CtDirection,
    CtMark,
    /// Has 16 bytes, of which an IPv4 address takes the first four.
    CtAddress {
        of_reply: bool,
        end: End,
    },
    CtPort {
        of_reply: bool,
        end: End,
    },
}

impl From<bool> for Truth {
    fn from(is_true: bool) -> Self {
        if is_true { Self::True } else { Self::False }
    }
}

impl From<Field> for Value {
    fn from(field: Field) -> Self {
        Self::Field(field)
    }
}

impl Value {
    pub fn address(end: End, is_ipv4: bool) -> Self {
        let (source, len) = if is_ipv4 { (12, 4) } else { (8, 16) };
        Self::Payload(Header::Network, source + end as u16 * len, len as u8)
    }

    pub fn port(end: End) -> Self {
        Self::Payload(Header::Transport, 2 * end as u16, 2)
    }

    pub fn masked(self, mask: u128, xor: u128) -> Self {
        match (mask, &self) {
            (0, _) => Self::Constant(xor),
            (_, &Self::Payload(.., len)) if (mask, xor) == (ones(len.into()), 0) => self,
            _ => Self::Masked(self.into(), mask, xor),
        }
    }

    /// Cuts off the last bytes, or appends zeros.
    pub fn resized(self, from: u8, to: u8) -> Self {
        match self {
            _ if from == to => self,
            Self::Payload(header, offset, _) if to < from => Self::Payload(header, offset, to),
            _ => Self::Shifted(self.into(), 8 * (i32::from(to) - i32::from(from))),
        }
    }

    /// Converts between host order and network order.
    pub fn reordered(self, len: u8) -> Self {
        match cfg!(target_endian = "little") {
            true => Self::Swapped(self.into(), len),
            false => self,
        }
    }

    /// Shifts a 32-bit number in host order.
    pub fn shifted_word(self, left: i32) -> Self {
        match left {
            0 => self,
            _ => (Self::Shifted(self.reordered(4).into(), left).masked(ones(4), 0)).reordered(4),
        }
    }

    pub fn equals(self, number: u128) -> Test {
        Test::Range(self, number, number)
    }

    /// Tests a 32-bit number in host order.
    pub fn has_any_of(self, flags: u32) -> Test {
        (self.masked(bits::host(flags), 0).equals(0)).inverted_if(true)
    }
}

impl Test {
    pub fn inverted_if(self, is_inverted: bool) -> Self {
        match is_inverted {
            true => Self::Not(self.into()),
            false => self,
        }
    }
}

impl Rule {
    pub fn push(&mut self, action: Action, label: impl Into<Label>) {
        let label = label.into();
        self.steps.push(Step { action, label });
    }

    pub fn test(&mut self, test: Test, label: impl Into<Label>) {
        self.push(Action::Test(test), label);
    }
}

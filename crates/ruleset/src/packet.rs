//! Evaluates values and tests for all packets of a flow at once, as one base chain sees them.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use arrayvec::ArrayVec;
use tightwire_packet::tcp::{CWR, ECE, SYN, URG, is_offloadable};
use tightwire_packet::{Transport, Tuple};

use crate::bits::{Bits, host, number, ones};
use crate::rule::{End, Field, Header, Lookup, Operator, Test, Truth, Value};
use crate::rule_set::Hook;
use crate::set::{Data, Set};
use crate::{Conntrack, Device, Flow};

pub(crate) const NFPROTO_IPV4: u8 = 2;
pub(crate) const NFPROTO_IPV6: u8 = 10;
pub(crate) const RTN_LOCAL: u32 = 2;
pub const IPS_SEEN_REPLY: u32 = 1 << 1;
pub const IPS_ASSURED: u32 = 1 << 2;
const IPS_CONFIRMED: u32 = 1 << 3;
pub(crate) const IPS_NAT_MASK: u32 = 3 << 4;
const CT_STATE_INVALID: u32 = 1 << 0;
const CT_STATE_ESTABLISHED: u32 = 1 << 1;
const CT_STATE_RELATED: u32 = 1 << 2;
const CT_STATE_NEW: u32 = 1 << 3;
pub(crate) const CT_STATE_UNTRACKED: u32 = 1 << 6;
/// `NFT_DATA_VALUE_MAXLEN`, and room for one more field.
const KEY_CAPACITY: usize = 64 + 16;

pub(crate) const TCP_FLAGS_OFFSET: u16 = 13;

pub(crate) fn ttl_offset(is_ipv4: bool) -> u16 {
    if is_ipv4 { 8 } else { 7 }
}

/// What rules can change on a packet's way without keeping it from the fast path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Marks {
    pub packet: Bits,
    pub conntrack: Bits,
    /// Whether the packet has met `notrack`. `None` if that is not known.
    pub is_untracked: Option<bool>,
}

/// Which of a flow's packets are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    /// Those that the fast path could carry.
    Carried,
    /// The same, but of a connection that does not exist yet, so that its NAT is a guess.
    Assumed,
    /// The packet that would begin the connection.
    First,
    /// The datagrams of any one GSO packet. Its devices and its conntrack entry are unknown.
    Merged,
}

/// How far a packet has come, and what is known about it there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stage {
    pub hook: Hook,
    pub is_after_conntrack: bool,
    pub is_after_dnat: bool,
    pub is_after_snat: bool,
    pub is_output_known: bool,
    /// The status bits that tell of NAT may be wrong.
    pub is_nat_unknown: bool,
    pub is_first: bool,
    pub is_merged: bool,
}

/// The IP header and the start of the transport header, as the three parts of [`Bits`].
struct Headers {
    value: [u8; Self::LEN],
    unknown: [u8; Self::LEN],
    varying: [u8; Self::LEN],
}

pub(crate) struct Packet<'a> {
    flow: &'a Flow<'a>,
    sets: &'a [Set],
    pub stage: Stage,
    headers: Headers,
    /// The range of `headers` that the current test has read.
    read: (usize, usize),
    pub has_read_ct_mark: bool,
}

impl Headers {
    /// An IPv6 header and a TCP header, and then the longest value.
    const LEN: usize = 40 + 20 + 16;

    /// The fast path carries no fragments, IP options or extension headers.
    fn new(tuple: Tuple, is_first: bool) -> Self {
        let mut headers = Self {
            value: [0; Self::LEN],
            unknown: [0; Self::LEN],
            varying: [0xff; Self::LEN],
        };
        let protocol = tuple.transport as u8;
        let transport = match (tuple.source.ip(), tuple.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                headers.set(0, &[0x45]);
                headers.set(6, &[0, 0]);
                // The reserved bit and DF.
                headers.varying[6] = 0xc0;
                headers.set(9, &[protocol]);
                headers.set_end(12, &source.octets());
                headers.set_end(16, &destination.octets());
                20
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                (headers.value[0], headers.varying[0]) = (0x60, 0x0f);
                headers.set(6, &[protocol]);
                headers.set_end(8, &source.octets());
                headers.set_end(24, &destination.octets());
                40
            }
            _ => return headers,
        };
        headers.set_end(transport, &tuple.source.port().to_be_bytes());
        headers.set_end(transport + 2, &tuple.destination.port().to_be_bytes());
        if tuple.transport == Transport::Tcp {
            let flags = transport + usize::from(TCP_FLAGS_OFFSET);
            (headers.value[flags], headers.varying[flags]) = match is_first {
                true => (SYN, ECE | CWR),
                false => (0, !(SYN | URG)),
            };
        }
        headers
    }

    /// The datagrams of a GSO packet differ only in lengths, IPv4 IDs, checksums and payloads.
    fn merge(&mut self, is_ipv4: bool) {
        let shared: &[Range<usize>] = match is_ipv4 {
            true => &[0..2, 6..10],
            false => &[0..4, 6..8],
        };
        for offset in shared.iter().cloned().flatten() {
            self.unknown[offset] |= std::mem::take(&mut self.varying[offset]);
        }
    }

    /// Sets an address or a port, which is unknown if it is zero.
    fn set_end(&mut self, offset: usize, bytes: &[u8]) {
        self.set(offset, bytes);
        if bytes.iter().all(|&it| it == 0) {
            self.unknown[offset..][..bytes.len()].fill(0xff);
        }
    }

    fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.value[offset..][..bytes.len()].copy_from_slice(bytes);
        self.varying[offset..][..bytes.len()].fill(0);
    }

    fn load(&self, offset: usize, len: u8) -> Option<Bits> {
        let load = |bytes: &[u8]| Some(u128::from_be_bytes(*bytes.get(offset..)?.first_chunk()?));
        let bits = Bits {
            value: load(&self.value)?,
            unknown: load(&self.unknown)?,
            varying: load(&self.varying)?,
        };
        Some(bits.shifted(8 * i32::from(len) - 128))
    }
}

impl<'a> Packet<'a> {
    pub fn new(flow: &'a Flow, sets: &'a [Set], stage: Stage) -> Self {
        let tuple = |is_translated| {
            if is_translated {
                flow.after
            } else {
                flow.before
            }
        };
        let tuple = Tuple {
            transport: flow.before.transport,
            source: tuple(stage.is_after_snat).source,
            destination: tuple(stage.is_after_dnat).destination,
        };
        let mut headers = Headers::new(tuple, stage.is_first);
        if stage.is_merged {
            headers.merge(tuple.source.is_ipv4());
        }
        Self {
            flow,
            sets,
            stage,
            headers,
            read: (0, 0),
            has_read_ct_mark: false,
        }
    }

    fn is_ipv4(&self) -> bool {
        self.flow.before.source.is_ipv4()
    }

    fn offset(&self, header: Header, offset: u16) -> usize {
        let start = match header {
            Header::Network => 0,
            Header::Transport if self.is_ipv4() => 20,
            Header::Transport => 40,
        };
        start + usize::from(offset)
    }

    /// The TCP flags and the TTL take only some values, so a test of either is tried with each.
    pub fn test(&mut self, test: &Test, marks: &Marks) -> Truth {
        self.read = (usize::MAX, 0);
        let truth = self.evaluate(test, marks);
        if truth != Truth::Varying || self.stage.is_first || self.stage.is_merged {
            return truth;
        }
        let read = self.read.0..self.read.1;
        let flags = self.offset(Header::Transport, TCP_FLAGS_OFFSET);
        let ttl = usize::from(ttl_offset(self.is_ipv4()));
        if read.contains(&flags) && self.flow.before.transport == Transport::Tcp {
            self.try_each(
                flags,
                (0..=255).filter(|&it| is_offloadable(it)),
                test,
                marks,
            )
        } else if read.contains(&ttl) {
            let is_forwarded = self.flow.input.is_some() && self.flow.output.is_some();
            let ttls = match self.stage.hook {
                _ if self.flow.output.is_none() => 0..=255,
                _ if !is_forwarded => 1..=255,
                Hook::Prerouting => 2..=255,
                _ => 1..=254,
            };
            self.try_each(ttl, ttls, test, marks)
        } else {
            truth
        }
    }

    fn try_each(
        &mut self,
        offset: usize,
        bytes: impl Iterator<Item = u8>,
        test: &Test,
        marks: &Marks,
    ) -> Truth {
        let varying = self.headers.varying[offset];
        let mut results = bytes.map(|byte| {
            self.headers.set(offset, &[byte]);
            self.evaluate(test, marks)
        });
        let first = results.next().filter(|it| *it <= Truth::True);
        let common = first.filter(|&first| results.all(|it| it == first));
        (self.headers.value[offset], self.headers.varying[offset]) = (0, varying);
        common.unwrap_or(Truth::Varying)
    }

    fn evaluate(&mut self, test: &Test, marks: &Marks) -> Truth {
        match test {
            Test::Range(value, low, high) => is_within(self.load(value, marks), *low, *high),
            Test::Member(lookup) => match self.sets[lookup.set].result_for_any_key() {
                // A set that was not read is constant only for a key that is.
                Some(truth) if self.of_set(truth) != Truth::Unknown => truth,
                _ => (self.find(lookup, marks)).map_or_else(|it| it, |it| it.is_some().into()),
            },
            Test::HasEntry => self.entry(marks).is_some().into(),
            Test::Counters => Truth::Varying,
            Test::InputBridgePort => match self.flow.input.is_some_and(|it| it.is_bridged) {
                true => Truth::Varying,
                false => Truth::Unknown,
            },
            Test::Fixed(truth) => *truth,
            Test::Not(test) => match self.evaluate(test, marks) {
                Truth::True => Truth::False,
                Truth::False => Truth::True,
                undecided => undecided,
            },
            Test::Any(tests) => {
                let mut worst = Truth::False;
                for test in tests {
                    match self.evaluate(test, marks) {
                        Truth::True => return Truth::True,
                        truth => worst = worst.max(truth),
                    }
                }
                worst
            }
        }
    }

    /// Fails with the truth of the lookup if the element is not certain.
    pub fn find(&mut self, lookup: &Lookup, marks: &Marks) -> Result<Option<Data>, Truth> {
        let (mut key, mut open) = (ArrayVec::<u8, KEY_CAPACITY>::new(), None);
        for (value, len) in &lookup.key {
            let len = usize::from(*len).min(16);
            let field = self.load(value, marks).masked(ones(len));
            open = open.max(field.exact().is_none().then(|| undecided(field)));
            let padding = &[0; 3][..len.next_multiple_of(4) - len];
            for bytes in [&field.value.to_be_bytes()[16 - len..], padding] {
                key.try_extend_from_slice(bytes).or(Err(Truth::Varying))?;
            }
        }
        let set = &self.sets[lookup.set];
        key.truncate(set.key_len);
        match (set.find(&key).map_err(|it| self.of_set(it)), open) {
            (found, None) => found,
            (found, Some(open)) => Err(found.err().map_or(open, |it| it.max(open))),
        }
    }

    /// A set whose elements come and go still gives a GSO packet's datagrams one result.
    fn of_set(&self, truth: Truth) -> Truth {
        match truth {
            Truth::Varying if self.stage.is_merged => Truth::Unknown,
            _ => truth,
        }
    }

    pub fn load(&mut self, value: &Value, marks: &Marks) -> Bits {
        match value {
            Value::Constant(number) => Bits::known(*number),
            Value::Unknown => Bits::UNKNOWN,
            Value::VaryingBetweenBursts if self.stage.is_merged => Bits::UNKNOWN,
            Value::Varying | Value::VaryingBetweenBursts => Bits::VARYING,
            Value::Field(field) => self.field(*field, marks),
            Value::Payload(header, offset, len) => {
                let start = self.offset(*header, *offset);
                let end = start + usize::from(*len);
                self.read = (self.read.0.min(start), self.read.1.max(end));
                self.headers.load(start, *len).unwrap_or(Bits::VARYING)
            }
            Value::Masked(value, mask, xor) => {
                (self.load(value, marks).masked(*mask)).xor(Bits::known(*xor))
            }
            Value::Shifted(value, left) => self.load(value, marks).shifted(*left),
            Value::Swapped(value, len) => self.load(value, marks).swapped(*len),
            Value::Combined(operator, values) => {
                let [a, b] = values.each_ref().map(|it| self.load(it, marks));
                match operator {
                    Operator::And => a.and(b),
                    Operator::Or => a.or(b),
                    Operator::Xor => a.xor(b),
                }
            }
            Value::Derived(values) => {
                match values.iter().any(|it| self.load(it, marks).varying != 0) {
                    true => Bits::VARYING,
                    false => Bits::UNKNOWN,
                }
            }
            Value::Mapped(lookup) => match self.find(lookup, marks) {
                Ok(Some(Data::Value(number))) => Bits::known(number),
                Err(Truth::Varying | Truth::Stateful) => Bits::VARYING,
                _ => Bits::UNKNOWN,
            },
        }
    }

    /// After conntrack, the walk has settled whether the packet is untracked.
    fn entry(&self, marks: &Marks) -> Option<Conntrack> {
        let is_attached = self.stage.is_after_conntrack && marks.is_untracked != Some(true);
        self.flow.conntrack.filter(|_| is_attached)
    }

    fn field(&mut self, field: Field, marks: &Marks) -> Bits {
        let (flow, hook) = (self.flow, self.stage.hook);
        // Since Linux 5.5, postrouting sees a forwarded packet's input device too.
        let input = flow.input;
        let output = flow.output.filter(|_| hook != Hook::Prerouting);
        let index = |device: Option<Device>| host(device.map_or(0, |it| it.index));
        let name = |device: Option<Device>| padded(device.map_or("", |it| it.name).as_bytes());
        Bits::known(match field {
            Field::NfProto if self.is_ipv4() => NFPROTO_IPV4.into(),
            Field::NfProto => NFPROTO_IPV6.into(),
            Field::EtherType if self.is_ipv4() => 0x0800,
            Field::EtherType => 0x86dd,
            Field::L4Proto => flow.before.transport as u128,
            Field::Mark => return marks.packet,
            Field::InputIndex | Field::InputName if self.stage.is_merged && input.is_some() => {
                return Bits::UNKNOWN;
            }
            Field::OutputIndex | Field::OutputName if self.stage.is_merged && output.is_some() => {
                return Bits::UNKNOWN;
            }
            Field::InputIndex => index(input),
            Field::InputName => name(input),
            Field::OutputIndex | Field::OutputName if !self.stage.is_output_known => {
                return Bits::UNKNOWN;
            }
            Field::OutputIndex => index(output),
            Field::OutputName => name(output),
            Field::DestinationType => {
                let is_kept = flow.before.destination.ip() == flow.after.destination.ip();
                match flow.output.is_none() && (is_kept || self.stage.is_after_dnat) {
                    true => host(RTN_LOCAL),
                    false => return Bits::UNKNOWN,
                }
            }
            _ => return self.conntrack_field(field, marks),
        })
    }

    fn conntrack_field(&mut self, field: Field, marks: &Marks) -> Bits {
        let Some(entry) = self.entry(marks) else {
            let [invalid, untracked] = [CT_STATE_INVALID, CT_STATE_UNTRACKED].map(host);
            return match (field, marks.is_untracked) {
                (Field::CtState, Some(true)) => Bits::known(untracked),
                (Field::CtState, Some(false)) => Bits::known(invalid),
                (Field::CtState, None) => Bits::new(0, invalid | untracked, 0),
                _ => Bits::known(0),
            };
        };
        if self.stage.is_merged && field != Field::CtMark {
            let valid = CT_STATE_NEW | CT_STATE_ESTABLISHED | CT_STATE_RELATED;
            return match field {
                Field::CtState => Bits::new(0, host(valid), 0),
                _ => Bits::UNKNOWN,
            };
        }
        let status = match (self.stage.is_first, entry.is_reply) {
            (true, _) => entry.status & IPS_NAT_MASK,
            (_, true) => entry.status | IPS_CONFIRMED | IPS_SEEN_REPLY,
            _ => entry.status | IPS_CONFIRMED,
        };
        let socket = |of_reply: bool, end| -> SocketAddr {
            let tuple = match of_reply == entry.is_reply {
                true => self.flow.before,
                false => self.flow.after.inverse(),
            };
            match end {
                End::Source => tuple.source,
                End::Destination => tuple.destination,
            }
        };
        Bits::known(match field {
            Field::CtState if status & IPS_SEEN_REPLY != 0 => host(CT_STATE_ESTABLISHED),
            Field::CtState => host(CT_STATE_NEW),
            // A later packet can make the entry assured.
            Field::CtStatus => {
                let unknown = IPS_NAT_MASK * u32::from(self.stage.is_nat_unknown);
                return Bits::new(host(status), host(unknown), host(IPS_ASSURED & !status));
            }
            Field::CtDirection => entry.is_reply.into(),
            Field::CtMark => {
                self.has_read_ct_mark = true;
                return marks.conntrack;
            }
            Field::CtAddress { of_reply, end } => match socket(of_reply, end).ip() {
                address if address.is_unspecified() => return Bits::UNKNOWN,
                IpAddr::V4(address) => padded(&address.octets()),
                IpAddr::V6(address) => address.to_bits(),
            },
            Field::CtPort { of_reply, end } if socket(of_reply, end).port() != 0 => {
                socket(of_reply, end).port().into()
            }
            _ => return Bits::UNKNOWN,
        })
    }
}

/// Appends zeros to make 16 bytes.
fn padded(bytes: &[u8]) -> u128 {
    let missing = 16_usize.saturating_sub(bytes.len());
    Bits::known(number(bytes)).shifted(8 * missing as i32).value
}

fn undecided(bits: Bits) -> Truth {
    match bits.varying {
        0 => Truth::Unknown,
        _ => Truth::Varying,
    }
}

fn is_within(bits: Bits, low: u128, high: u128) -> Truth {
    let (least, most) = (bits.value, bits.value | bits.open());
    if most < low || high < least || (low == high && low & !bits.open() != least) {
        Truth::False
    } else if low <= least && most <= high {
        Truth::True
    } else {
        undecided(bits)
    }
}

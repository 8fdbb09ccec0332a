//! Decodes the matches and targets of x_tables, which iptables-nft and legacy iptables both use.
//!
//! The offsets are those of the structures in `linux/netfilter/xt_*.h`.

use crate::Family;
use crate::bits::{host, number};
use crate::label::Label;
use crate::packet::{CT_STATE_UNTRACKED, IPS_NAT_MASK, RTN_LOCAL, TCP_FLAGS_OFFSET, ttl_offset};
use crate::rule::End::{Destination, Source};
use crate::rule::{Action, Field, Header, Operator, Rule, Test, Truth, Value, Verdict};

/// Matches and targets that turn on conntrack. `CT` does so too, unless it has `--notrack`.
const NEED_CONNTRACK: [&str; 10] = [
    "conntrack",
    "state",
    "connmark",
    "connbytes",
    "connlimit",
    "connlabel",
    "helper",
    "CONNMARK",
    "CONNSECMARK",
    "SYNPROXY",
];
const XT_CT_NOTRACK: u16 = 1;

/// A match or a target.
pub(crate) struct Extension<'a> {
    pub name: &'a str,
    pub revision: u32,
    pub info: Fields<'a>,
    pub family: Family,
}

/// The bytes of a C structure.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub fn u16(self, offset: usize) -> Option<u16> {
        Some(u16::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub fn u32(self, offset: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub fn bytes(self, offset: usize, len: usize) -> Option<&'a [u8]> {
        self.0.get(offset..)?.get(..len)
    }

    /// Reads bytes as a register would hold them.
    pub fn raw(self, offset: usize, len: usize) -> Option<u128> {
        self.bytes(offset, len).map(number)
    }
}

/// Reads a C string, which need not be UTF-8.
pub(crate) fn text(bytes: &[u8]) -> String {
    let bytes = bytes.split(|&it| it == 0).next().unwrap_or_default();
    String::from_utf8_lossy(bytes).into()
}

impl Extension<'_> {
    pub fn needs_conntrack(&self) -> bool {
        NEED_CONNTRACK.contains(&self.name) || (self.name == "CT" && !self.has_notrack_flag())
    }

    /// For `physdev`. A routed packet fails `--physdev-is-bridged`, whichever port it has come from.
    fn reads_input_port(&self) -> Option<bool> {
        const XT_PHYSDEV_OP_IN: u8 = 1;
        const XT_PHYSDEV_OP_BRIDGED: u8 = 4;
        let (invert, tests) = (self.info.u8(64)?, self.info.u8(65)?);
        Some(tests & XT_PHYSDEV_OP_IN != 0 && tests & !invert & XT_PHYSDEV_OP_BRIDGED == 0)
    }

    fn has_notrack_flag(&self) -> bool {
        self.info.u16(0).is_some_and(|it| it & XT_CT_NOTRACK != 0)
    }

    /// `None` in an `inet` table, where the layout of an address is not known.
    fn is_ipv4(&self) -> Option<bool> {
        (self.family != Family::Inet).then_some(self.family == Family::Ip)
    }

    fn address_len(&self) -> Option<usize> {
        Some(if self.is_ipv4()? { 4 } else { 16 })
    }

    pub fn add_match(&self, rule: &mut Rule) {
        if (self.name, self.revision) == ("comment", 0) {
            rule.comment = Some(text(self.info.0).into());
            return;
        }
        let label = Label::from(format!("-m {}", self.name));
        match self.tests() {
            Some(tests) => (tests.into_iter()).for_each(|test| rule.test(test, label.clone())),
            None => rule.push(Action::Unknown, label),
        }
    }

    pub fn add_target(&self, rule: &mut Rule) {
        let label = Label::from(format!("-j {}", self.name));
        for action in self.actions().unwrap_or_else(|| vec![Action::Unknown]) {
            rule.push(action, label.clone());
        }
    }

    /// The match holds if all of these do.
    fn tests(&self) -> Option<Vec<Test>> {
        let info = self.info;
        let mark = |field: Field| {
            let masked = Value::from(field).masked(info.raw(4, 4)?, 0);
            Some(masked.equals(info.raw(0, 4)?).inverted_if(info.u8(8)? != 0))
        };
        let truth = match (self.name, self.revision) {
            ("tcp", 0) => return self.tcp(),
            ("udp", 0) => return self.ports(info.u8(8)?),
            ("multiport", 1) => return Some(vec![self.multiport()?]),
            ("iprange", 1) => return self.iprange(),
            ("conntrack", 3) => return self.conntrack(),
            ("state", 0) => {
                return Some(vec![Value::from(Field::CtState).has_any_of(info.u32(0)?)]);
            }
            ("mark", 1) => return Some(vec![mark(Field::Mark)?]),
            ("connmark", 1) => return Some(vec![Test::HasEntry, mark(Field::CtMark)?]),
            ("connbytes", 0) => return Some(vec![Test::HasEntry, Test::Counters]),
            ("ttl" | "hl", 0) => return Some(vec![self.ttl()?]),
            ("addrtype", 1) => return Some(vec![self.addrtype()?]),
            // The packets are unicast, which is `PACKET_HOST`.
            ("pkttype", 0) => ((info.u32(0)? == 0) != (info.u32(4)? != 0)).into(),
            // Only a connection that a helper has expected has one, and none is offloaded.
            ("helper", 0) => (info.u32(0)? != 0).into(),
            // These fail without their extension header, even if inverted.
            ("rt" | "frag" | "hbh" | "dst" | "srh" | "ah", 0) if self.family == Family::Ip6 => {
                Truth::False
            }
            ("ipv6header", 0) => self.ipv6header()?.into(),
            ("physdev", 0) if self.reads_input_port()? => return Some(vec![Test::InputBridgePort]),
            ("addrtype" | "rpfilter" | "policy" | "physdev" | "devgroup" | "realm", 0)
            | ("owner", 1)
            | ("cgroup", 0..=2) => Truth::Unknown,
            ("length" | "u32" | "tcpmss", 0) | ("string", 1) => Truth::Varying,
            // These bytes hold the comparisons with an element's packet and byte counters.
            ("set", 3 | 4) if info.bytes(8, 32)?.iter().any(|&it| it != 0) => Truth::Varying,
            ("dscp" | "ecn" | "mac" | "eui64" | "time" | "cpu", 0)
            | ("tos", 1)
            | ("set", 0..=4) => {
                return Some(vec![Value::VaryingBetweenBursts.equals(0)]);
            }
            ("limit" | "hashlimit" | "quota" | "recent" | "statistic" | "nfacct", _)
            | ("connlimit" | "connlabel", _) => Truth::Stateful,
            _ => return None,
        };
        Some(vec![Test::Fixed(truth)])
    }

    /// `xt_tcp` and `xt_udp` begin alike.
    fn ports(&self, inverted: u8) -> Option<Vec<Test>> {
        let mut tests = Vec::new();
        for (end, offset, bit) in [(Source, 0, 1), (Destination, 4, 2)] {
            let (low, high) = (self.info.u16(offset)?, self.info.u16(offset + 2)?);
            if (low, high, inverted & bit) != (0, u16::MAX, 0) {
                let test = Test::Range(Value::port(end), low.into(), high.into());
                tests.push(test.inverted_if(inverted & bit != 0));
            }
        }
        Some(tests)
    }

    fn tcp(&self) -> Option<Vec<Test>> {
        const XT_TCP_INV_FLAGS: u8 = 4;
        let &[option, mask, expected, inverted] = self.info.bytes(8, 4)?.first_chunk()?;
        let flags = Value::Payload(Header::Transport, TCP_FLAGS_OFFSET, 1).masked(mask.into(), 0);
        let mut tests = self.ports(inverted)?;
        tests.push((flags.equals(expected.into())).inverted_if(inverted & XT_TCP_INV_FLAGS != 0));
        tests.extend((option != 0).then_some(Test::Fixed(Truth::Varying)));
        Some(tests)
    }

    fn multiport(&self) -> Option<Test> {
        const XT_MULTI_PORTS: usize = 15;
        let info = self.info;
        let ends: &[_] = match info.u8(0)? {
            0 => &[Source],
            1 => &[Destination],
            2 => &[Source, Destination],
            _ => return None,
        };
        let mut tests = Vec::new();
        let mut places = 0..usize::from(info.u8(1)?).min(XT_MULTI_PORTS);
        while let Some(first) = places.next() {
            let begins_range = info.u8(32 + first)? != 0;
            let last = if begins_range { places.next()? } else { first };
            let (low, high) = (info.u16(2 + 2 * first)?, info.u16(2 + 2 * last)?);
            let test = |&end| Test::Range(Value::port(end), low.into(), high.into());
            tests.extend(ends.iter().map(test));
        }
        Some(Test::Any(tests).inverted_if(info.u8(32 + XT_MULTI_PORTS)? != 0))
    }

    fn iprange(&self) -> Option<Vec<Test>> {
        let (flags, len, mut tests) = (self.info.u8(64)?, self.address_len()?, Vec::new());
        for (end, offset, bit) in [(Source, 0, 1), (Destination, 32, 2)] {
            if flags & bit != 0 {
                let (low, high) = (
                    self.info.raw(offset, len)?,
                    self.info.raw(offset + 16, len)?,
                );
                let test = Test::Range(Value::address(end, self.is_ipv4()?), low, high);
                tests.push(test.inverted_if(flags & bit << 4 != 0));
            }
        }
        Some(tests)
    }

    fn conntrack(&self) -> Option<Vec<Test>> {
        const STATE: u16 = 1 << 0;
        const PROTO: u16 = 1 << 1;
        const FIRST_ADDRESS: u16 = 1 << 2;
        const STATUS: u16 = 1 << 6;
        const EXPIRES: u16 = 1 << 7;
        const FIRST_PORT: u16 = 1 << 8;
        const DIRECTION: u16 = 1 << 12;
        let info = self.info;
        let (used, inverted) = (info.u16(146)?, info.u16(148)?);
        let status = |flags| Value::from(Field::CtStatus).has_any_of(flags);
        let mut of_entry = vec![
            (
                PROTO,
                Value::from(Field::L4Proto).equals(info.u16(136)?.into()),
            ),
            (STATUS, status(info.u16(152)?.into())),
            (EXPIRES, Test::Fixed(Truth::Varying)),
            (DIRECTION, Value::from(Field::CtDirection).equals(0)),
        ];
        for place in 0..4 {
            let (of_reply, end) = (place >= 2, [Source, Destination][place % 2]);
            if used & FIRST_ADDRESS << place != 0 {
                let len = self.address_len()?;
                let (network, mask) = (info.raw(32 * place, len)?, info.raw(32 * place + 16, len)?);
                let address =
                    Value::from(Field::CtAddress { of_reply, end }).resized(16, len as u8);
                let test = address.masked(mask, 0).equals(network & mask);
                of_entry.push((FIRST_ADDRESS << place, test));
            }
            let (low, high) = (info.u16(138 + 2 * place)?, info.u16(154 + 2 * place)?);
            let port = Field::CtPort { of_reply, end }.into();
            of_entry.push((
                FIRST_PORT << place,
                Test::Range(port, low.into(), high.into()),
            ));
        }
        // The match's bits 6 and 7 are the status bits for NAT, and its bit 8 is UNTRACKED.
        let states = u32::from(info.u16(150)?);
        let untracked = CT_STATE_UNTRACKED * (states >> 8 & 1);
        let state = Value::from(Field::CtState).has_any_of(states & 0xf | untracked);
        let state = Test::Any(vec![state, status(states >> 2 & IPS_NAT_MASK)]);
        let mut tests = vec![match used & STATE {
            0 => Test::HasEntry,
            _ => state.inverted_if(inverted & STATE != 0),
        }];
        // Without an entry, the state decides alone.
        for (bit, test) in of_entry.into_iter().filter(|it| used & it.0 != 0) {
            let test = test.inverted_if(inverted & bit != 0);
            tests.push(Test::Any(vec![Test::HasEntry.inverted_if(true), test]));
        }
        Some(tests)
    }

    fn ttl(&self) -> Option<Test> {
        let ttl = Value::Payload(Header::Network, ttl_offset(self.is_ipv4()?), 1);
        let bound = self.info.u8(1)?.into();
        Some(match self.info.u8(0)? {
            0 => ttl.equals(bound),
            1 => ttl.equals(bound).inverted_if(true),
            2 => Test::Range(ttl, bound, u128::MAX).inverted_if(true),
            3 => Test::Range(ttl, 0, bound).inverted_if(true),
            _ => return None,
        })
    }

    /// Decides the plain tests of the destination, which ufw applies to new packets.
    fn addrtype(&self) -> Option<Test> {
        const LOCAL: u16 = 1 << 2;
        const BROADCAST: u16 = 1 << 3;
        const MULTICAST: u16 = 1 << 5;
        const INVERT_DEST: u32 = 2;
        let flags = self.info.u32(4)?;
        let test = match (self.info.u16(0)?, self.info.u16(2)?, flags & !INVERT_DEST) {
            (0, LOCAL, 0) => Value::from(Field::DestinationType).equals(host(RTN_LOCAL)),
            (0, BROADCAST | MULTICAST, 0) => Test::Fixed(Truth::False),
            _ => Test::Fixed(Truth::Unknown),
        };
        Some(test.inverted_if(flags & INVERT_DEST != 0))
    }

    /// The result for a packet that has only an upper-layer header.
    fn ipv6header(&self) -> Option<bool> {
        const MASK_PROTO: u8 = 1;
        let &[wanted, inverted, is_soft] = self.info.0.first_chunk()?;
        Some(match is_soft {
            0 => (wanted == MASK_PROTO) == (inverted == 0),
            _ => (MASK_PROTO ^ wanted ^ inverted) & wanted == 0,
        })
    }

    fn actions(&self) -> Option<Vec<Action>> {
        let action = match (self.name, self.revision) {
            // The fast path sends only finished checksums.
            ("CHECKSUM", 0) => return Some(Vec::new()),
            ("CONNMARK", 1 | 2) => {
                return Some(vec![Action::Test(Test::HasEntry), self.connmark()?]);
            }
            ("MARK", 2) => {
                let (kept, set) = (host(!self.info.u32(4)?), self.info.raw(0, 4)?);
                Action::SetMark(Value::from(Field::Mark).masked(kept, set))
            }
            ("REJECT", 0) => Action::Verdict(Verdict::Drop),
            ("NOTRACK", 0) => Action::NoTrack,
            ("CT", 0..=2) if self.has_notrack_flag() => Action::NoTrack,
            ("LOG" | "NFLOG" | "TRACE" | "AUDIT" | "TEE" | "CLASSIFY" | "SET" | "RATEEST", _)
            | ("DSCP" | "TOS" | "TCPMSS" | "TCPOPTSTRIP" | "SECMARK" | "CONNSECMARK", _) => {
                Action::Effect
            }
            ("TTL" | "HL" | "ECN" | "NFQUEUE" | "TPROXY" | "SYNPROXY" | "SNPT" | "DNPT", _) => {
                Action::Mangle
            }
            _ => return None,
        };
        Some(vec![action])
    }

    fn connmark(&self) -> Option<Action> {
        let info = self.info;
        let (value, ct_mask, packet_mask) = (info.u32(0)?, info.u32(4)?, info.u32(8)?);
        let (mode, left) = match (self.revision, info.u8(12)?) {
            (1, mode) => (mode, 0),
            (_, 0) => (info.u8(14)?, i32::from(info.u8(13)?)),
            _ => (info.u8(14)?, -i32::from(info.u8(13)?)),
        };
        let part = |field: Field, mask: u32| Value::from(field).masked(host(mask), 0);
        let merge = |kept, new: Value| {
            Value::Combined(Operator::Xor, [kept, new.shifted_word(left)].into())
        };
        Some(match mode {
            0 => {
                let mark = Value::from(Field::CtMark).masked(host(!ct_mask), host(value));
                Action::SetCtMark(mark.shifted_word(left))
            }
            1 => Action::SetCtMark(merge(
                part(Field::CtMark, !ct_mask),
                part(Field::Mark, packet_mask),
            )),
            2 => Action::SetMark(merge(
                part(Field::Mark, !packet_mask),
                part(Field::CtMark, ct_mask),
            )),
            _ => return None,
        })
    }
}

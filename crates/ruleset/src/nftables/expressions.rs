//! Decodes the expressions of an nftables rule.
//!
//! The numbers of attributes and keys are from `linux/netfilter/nf_tables.h`. Each function names
//! its expression's attributes in the kernel's order, which counts from 1.

use std::{array, io};

use tightwire_packet::ethernet;

use super::elements::NFT_OBJECT_COUNTER;
use super::registers::{Loaded, Registers};
use super::{Attributes, Loader, comment, expression_name, expressions};
use crate::Family;
use crate::bits::number;
use crate::label::Label;
use crate::packet::{NFPROTO_IPV4, NFPROTO_IPV6};
use crate::rule::{
    Action, End, Field, Header, Lookup, Operator, Rule, SetId, Test, Truth, Value, Verdict,
};
use crate::xt::{Extension, Fields};

const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_OBJREF_SET_NAME: u16 = 4;
const NFT_REG_VERDICT: u32 = 0;
const NEED_CONNTRACK: [&str; 4] = ["ct", "connlimit", "flow_offload", "synproxy"];

/// The attributes of one expression.
#[derive(Clone, Copy)]
struct Attribute<'a>(Attributes<'a>, u16);

impl<'a> Attribute<'a> {
    /// `None` if the expression has more attributes, since a new one may change its meaning.
    fn all<const N: usize>(data: Attributes<'a>) -> Option<[Self; N]> {
        let is_known = data.iter().all(|(kind, _)| usize::from(kind) <= N);
        is_known.then(|| array::from_fn(|index| Self(data, index as u16 + 1)))
    }

    fn get(self) -> Option<Attributes<'a>> {
        self.0.get(self.1)
    }

    fn u32(self) -> Option<u32> {
        self.0.u32(self.1)
    }

    fn len(self) -> Option<usize> {
        Some(self.u32()? as usize)
    }

    fn data(self) -> Option<&'a [u8]> {
        self.0.data(self.1)
    }
}

impl Loader<'_> {
    pub(super) fn rule(&mut self, message: &[u8]) -> io::Result<Rule> {
        let mut decoder = Decoder {
            loader: self,
            registers: Registers::default(),
            rule: Rule {
                steps: Vec::new(),
                handle: Attributes::of_message(message).u64(NFTA_RULE_HANDLE),
                comment: comment(message).map(Into::into),
            },
        };
        let mut has_counter = false;
        for expression in expressions(message) {
            let name = expression_name(expression);
            let data = expression.get(NFTA_EXPR_DATA).unwrap_or_default();
            has_counter |= name == "counter";
            decoder.loader.needs_conntrack |= NEED_CONNTRACK.contains(&name.as_str());
            let set = match name.as_str() {
                "lookup" => data.get(NFTA_LOOKUP_SET),
                "objref" => data.get(NFTA_OBJREF_SET_NAME),
                _ => None,
            };
            let set = set.map(Attributes::as_text);
            let id = (set.as_ref().map(|it| decoder.loader.set_id(it))).transpose()?;
            if decoder.add(&name, data, id.zip(set.as_deref())).is_none() {
                decoder.rule.push(Action::Unknown, name);
            }
        }
        let rule = decoder.rule;
        self.is_like_iptables &= has_counter;
        Ok(rule)
    }
}

struct Decoder<'a, 'b> {
    loader: &'a mut Loader<'b>,
    registers: Registers,
    rule: Rule,
}

impl Decoder<'_, '_> {
    /// Fails if the expression is not understood. `set` is the set that it names.
    fn add(&mut self, name: &str, data: Attributes, set: Option<(SetId, &str)>) -> Option<()> {
        let stateful = || Action::Test(Test::Fixed(Truth::Stateful));
        let (action, label) = match name {
            "counter" => return Some(()),
            "immediate" => return self.immediate(data),
            "payload" => return self.payload(data),
            "exthdr" => return self.exthdr(data),
            "meta" => return self.meta(data),
            "ct" => return self.ct(data),
            "fib" => return self.fib(data),
            "rt" => return self.rt(data),
            "bitwise" => return self.bitwise(data),
            "byteorder" => return self.byteorder(data),
            "hash" => return self.hash(data),
            "numgen" => return self.numgen(data),
            "cmp" => return self.cmp(data),
            "range" => return self.range(data),
            "lookup" => return self.lookup(data, set?),
            "objref" => return self.objref(data, set),
            "match" | "target" => return self.xt(data, name == "match"),
            "reject" => (Action::Verdict(Verdict::Drop), "reject"),
            "notrack" => (Action::NoTrack, "notrack"),
            "limit" => (stateful(), "limit"),
            "quota" => (stateful(), "quota"),
            "connlimit" => (stateful(), "ct count"),
            "dynset" => (stateful(), "add or update @set"),
            "log" => (Action::Effect, "log"),
            "dup" => (Action::Effect, "dup"),
            "flow_offload" => (Action::Effect, "flow add"),
            "queue" => (Action::Mangle, "queue"),
            "tproxy" => (Action::Mangle, "tproxy"),
            "synproxy" => (Action::Mangle, "synproxy"),
            _ => return None,
        };
        self.push(action, label)
    }

    fn push(&mut self, action: Action, label: impl Into<Label>) -> Option<()> {
        // A register that holds a mark would otherwise seem to hold the new one.
        if matches!(action, Action::SetMark(_) | Action::SetCtMark(_)) {
            self.registers = Registers::default();
        }
        self.rule.push(action, label);
        Some(())
    }

    fn read(&self, register: Attribute, len: usize) -> Option<Loaded> {
        self.registers.read(register.u32()?, len)
    }

    fn store(&mut self, register: Attribute, loaded: Loaded) -> Option<()> {
        self.registers.store(register.u32()?, loaded)
    }

    /// Stores a value that the rule ends without, unless `exists` holds.
    fn store_if(&mut self, exists: Test, register: Attribute, loaded: Loaded) -> Option<()> {
        self.rule.test(exists, loaded.label.clone());
        self.store(register, loaded)
    }

    fn immediate(&mut self, data: Attributes) -> Option<()> {
        let [dreg, data] = Attribute::all(data)?;
        if dreg.u32()? == NFT_REG_VERDICT {
            return match self.loader.verdict(data.get()?)? {
                Verdict::Continue => Some(()),
                verdict => self.push(Action::Verdict(verdict), "verdict"),
            };
        }
        let (value, len) = (number(data.data()?), data.data()?.len().try_into().ok()?);
        self.store(dreg, Loaded::new(Value::Constant(value), len, "value"))
    }

    fn payload(&mut self, data: Attributes) -> Option<()> {
        const NFT_PAYLOAD_LL_HEADER: u32 = 0;
        const NFT_PAYLOAD_NETWORK_HEADER: u32 = 1;
        const NFT_PAYLOAD_TRANSPORT_HEADER: u32 = 2;
        let [
            dreg,
            base,
            offset,
            len,
            sreg,
            _csum_type,
            _csum_offset,
            _csum_flags,
        ] = Attribute::all(data)?;
        let (offset, len) = (offset.u32()?.try_into().ok()?, len.u32()?.try_into().ok()?);
        let of = |header| {
            Loaded::new(
                Value::Payload(header, offset, len),
                len,
                Label::Payload(header, offset),
            )
        };
        // A packet that lacks the header, or is too short for the load, ends the rule.
        let end = usize::from(offset) + usize::from(len);
        let may_be_short = Some(Test::Fixed(Truth::Varying));
        let (loaded, is_present) = match base.u32()? {
            NFT_PAYLOAD_LL_HEADER if end <= ethernet::HEADER_LEN => (
                Loaded::new(Value::VaryingBetweenBursts, len, "ether"),
                Some(Value::VaryingBetweenBursts.equals(0)),
            ),
            // Linux reads on beyond the Ethernet header.
            NFT_PAYLOAD_LL_HEADER => (Loaded::new(Value::Varying, len, "ether"), may_be_short),
            NFT_PAYLOAD_NETWORK_HEADER => (of(Header::Network), may_be_short.filter(|_| end > 40)),
            NFT_PAYLOAD_TRANSPORT_HEADER => {
                (of(Header::Transport), may_be_short.filter(|_| end > 20))
            }
            _ => (Loaded::new(Value::Varying, len, "@ih"), may_be_short),
        };
        match (sreg.get(), is_present) {
            (Some(_), _) => self.push(Action::Mangle, loaded.label),
            (None, Some(is_present)) => self.store_if(is_present, dreg, loaded),
            (None, None) => self.store(dreg, loaded),
        }
    }

    fn exthdr(&mut self, data: Attributes) -> Option<()> {
        const NFT_EXTHDR_F_PRESENT: u32 = 1;
        const NFT_EXTHDR_OP_IPV6: u32 = 0;
        const NFT_EXTHDR_OP_TCPOPT: u32 = 1;
        const NFT_EXTHDR_OP_IPV4: u32 = 2;
        /// Hop-by-hop options, routing, fragment, AH, destination options and mobility.
        const IPV6_EXTENSIONS: [u8; 6] = [0, 43, 44, 51, 60, 135];
        let [dreg, kind, _offset, len, flags, op, _sreg] = Attribute::all(data)?;
        let is_tcp = Value::from(Field::L4Proto).equals(libc::IPPROTO_TCP as u128);
        if dreg.get().is_none() {
            self.rule.test(is_tcp, "tcp option");
            return self.push(Action::Effect, "tcp option");
        }
        let (len, kind) = (len.u32()?.try_into().ok()?, kind.get()?.bytes().first()?);
        let only_presence = flags.u32()? & NFT_EXTHDR_F_PRESENT != 0;
        let family = match op.u32()? {
            NFT_EXTHDR_OP_IPV6 if IPV6_EXTENSIONS.contains(kind) => NFPROTO_IPV6,
            NFT_EXTHDR_OP_IPV4 => NFPROTO_IPV4,
            NFT_EXTHDR_OP_TCPOPT => {
                let option = Loaded::new(Value::Varying, len, "tcp option");
                if only_presence {
                    return self.store(dreg, option);
                }
                // A segment without the option ends the rule.
                self.rule.test(is_tcp, "tcp option");
                return self.store_if(Test::Fixed(Truth::Varying), dreg, option);
            }
            _ => return None,
        };
        // The packets have neither IP options nor extension headers.
        let exists = match only_presence {
            true => Value::from(Field::NfProto).equals(family.into()),
            false => Test::Fixed(Truth::False),
        };
        self.store_if(exists, dreg, Loaded::new(Value::Constant(0), len, "exthdr"))
    }

    fn meta(&mut self, data: Attributes) -> Option<()> {
        let [dreg, key, sreg] = Attribute::all(data)?;
        let key = key.u32()?.cast_signed();
        if sreg.get().is_some() {
            return match key {
                libc::NFT_META_MARK => {
                    let mark = self.read(sreg, 4)?.value;
                    self.push(Action::SetMark(mark), "meta mark set")
                }
                libc::NFT_META_PRIORITY => self.push(Action::Effect, "meta priority set"),
                libc::NFT_META_NFTRACE => self.push(Action::Effect, "meta nftrace set"),
                libc::NFT_META_SECMARK => self.push(Action::Effect, "meta secmark set"),
                _ => None,
            };
        }
        let loaded = meta_value(key)?;
        match loaded.value {
            // A packet may lack the device, socket or route.
            Value::Unknown => self.store_if(Test::Fixed(Truth::Unknown), dreg, loaded),
            _ => self.store(dreg, loaded),
        }
    }

    fn ct(&mut self, data: Attributes) -> Option<()> {
        const NFT_CT_ID: i32 = 23;
        let [dreg, key, direction, sreg] = Attribute::all(data)?;
        let key = key.u32()?.cast_signed();
        if sreg.get().is_some() {
            return match key {
                libc::NFT_CT_MARK => {
                    let mark = self.read(sreg, 4)?.value;
                    self.push(Action::SetCtMark(mark), "ct mark set")
                }
                libc::NFT_CT_ZONE => self.push(Action::Unknown, "ct zone set"),
                libc::NFT_CT_LABELS => self.push(Action::Effect, "ct label set"),
                _ => self.push(Action::Effect, "ct … set"),
            };
        }
        if key == libc::NFT_CT_STATE {
            return self.store(dreg, Loaded::new(Field::CtState, 4, "ct state"));
        }
        self.rule.test(Test::HasEntry, "ct");
        let of_reply = direction.get().is_some_and(|it| it.bytes() == [1]);
        let end = match key {
            libc::NFT_CT_SRC | libc::NFT_CT_SRC_IP | libc::NFT_CT_SRC_IP6 => End::Source,
            libc::NFT_CT_PROTO_SRC => End::Source,
            _ => End::Destination,
        };
        let address = |len| {
            let address = Value::from(Field::CtAddress { of_reply, end });
            Loaded::new(address.resized(16, len), len, "ct")
        };
        let is_of = |family: u8| Value::from(Field::NfProto).equals(family.into());
        let counter = |label| Loaded::new(Value::Varying, 8, label);
        let (exists, loaded) = match key {
            libc::NFT_CT_SRC_IP | libc::NFT_CT_DST_IP => (is_of(NFPROTO_IPV4), address(4)),
            libc::NFT_CT_SRC_IP6 | libc::NFT_CT_DST_IP6 => (is_of(NFPROTO_IPV6), address(16)),
            libc::NFT_CT_PKTS => (Test::Counters, counter("ct packets")),
            libc::NFT_CT_BYTES => (Test::Counters, counter("ct bytes")),
            libc::NFT_CT_AVGPKT => (Test::Counters, counter("ct avgpkt")),
            // Only a connection that a helper has expected has one, and none is offloaded.
            libc::NFT_CT_HELPER => (
                Test::Fixed(Truth::False),
                Loaded::new(Value::Unknown, 16, "ct"),
            ),
            _ => {
                let loaded = match key {
                    libc::NFT_CT_DIRECTION => Loaded::new(Field::CtDirection, 1, "ct direction"),
                    libc::NFT_CT_STATUS => Loaded::new(Field::CtStatus, 4, "ct status"),
                    libc::NFT_CT_MARK => Loaded::new(Field::CtMark, 4, "ct mark"),
                    libc::NFT_CT_L3PROTOCOL => Loaded::new(Field::NfProto, 1, "ct l3proto"),
                    libc::NFT_CT_PROTOCOL => Loaded::new(Field::L4Proto, 1, "ct protocol"),
                    libc::NFT_CT_SRC | libc::NFT_CT_DST if self.loader.family == Family::Ip => {
                        address(4)
                    }
                    libc::NFT_CT_SRC | libc::NFT_CT_DST => address(16),
                    libc::NFT_CT_PROTO_SRC | libc::NFT_CT_PROTO_DST => {
                        Loaded::new(Field::CtPort { of_reply, end }, 2, "ct")
                    }
                    NFT_CT_ID => Loaded::new(Value::Unknown, 4, "ct id"),
                    libc::NFT_CT_SECMARK => Loaded::new(Value::Varying, 4, "ct secmark"),
                    libc::NFT_CT_EXPIRATION => Loaded::new(Value::Varying, 4, "ct expiration"),
                    libc::NFT_CT_LABELS => Loaded::new(Value::Varying, 16, "ct label"),
                    libc::NFT_CT_ZONE => Loaded::new(Value::Varying, 2, "ct zone"),
                    _ => return None,
                };
                return self.store(dreg, loaded);
            }
        };
        self.store_if(exists, dreg, loaded)
    }

    fn fib(&mut self, data: Attributes) -> Option<()> {
        const NFT_FIB_RESULT_OIF: u32 = 1;
        const NFT_FIB_RESULT_OIFNAME: u32 = 2;
        const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
        const NFTA_FIB_F_DADDR: u32 = 2;
        let [dreg, result, flags] = Attribute::all(data)?;
        let (value, len) = match (result.u32()?, flags.u32()?) {
            (NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_DADDR) => (Field::DestinationType.into(), 4),
            (NFT_FIB_RESULT_OIF | NFT_FIB_RESULT_ADDRTYPE, _) => (Value::Unknown, 4),
            (NFT_FIB_RESULT_OIFNAME, _) => (Value::Unknown, 16),
            _ => return None,
        };
        self.store(dreg, Loaded::new(value, len, "fib"))
    }

    fn rt(&mut self, data: Attributes) -> Option<()> {
        let [dreg, key] = Attribute::all(data)?;
        // The keys are the class, the next hops of IPv4 and IPv6, the MSS and IPsec. A path's MTU
        // changes without a change of routes.
        let loaded = match key.u32()? {
            0 | 1 => Loaded::new(Value::Unknown, 4, "rt"),
            2 => Loaded::new(Value::Unknown, 16, "rt"),
            3 => Loaded::new(Value::Varying, 2, "rt mtu"),
            4 => Loaded::new(Value::Unknown, 1, "rt"),
            _ => return None,
        };
        self.store_if(Test::Fixed(Truth::Unknown), dreg, loaded)
    }

    fn bitwise(&mut self, data: Attributes) -> Option<()> {
        let [sreg, dreg, len, mask, xor, op, data, sreg2] = Attribute::all(data)?;
        let mut loaded = self.read(sreg, len.len()?)?;
        let (value, len) = (loaded.value, loaded.len);
        loaded.value = match op.u32().unwrap_or(0) {
            0 => value.masked(number(mask.data()?), number(xor.data()?)),
            // The shifts, to the left and to the right, work on 32-bit words in host order.
            op @ (1 | 2) if len <= 4 => {
                let count = i32::from(u8::try_from(Fields(data.data()?).u32(0)?).ok()?);
                let left = if op == 1 { count } else { -count };
                value.resized(len, 4).shifted_word(left).resized(4, len)
            }
            1 | 2 => Value::Derived(vec![value]),
            op @ 3..=5 => {
                let other = self.read(sreg2, len.into())?;
                loaded.cost += other.cost;
                let operator = [Operator::And, Operator::Or, Operator::Xor][op as usize - 3];
                Value::Combined(operator, [value, other.value].into())
            }
            _ => return None,
        };
        loaded.cost += 1;
        self.store(dreg, loaded)
    }

    fn byteorder(&mut self, data: Attributes) -> Option<()> {
        let [sreg, dreg, _op, len, size] = Attribute::all(data)?;
        let mut loaded = self.read(sreg, len.len()?)?;
        loaded.value = match size.len()? == loaded.len.into() {
            true => loaded.value.reordered(loaded.len),
            false => Value::Derived(vec![loaded.value]),
        };
        loaded.cost += 1;
        self.store(dreg, loaded)
    }

    fn hash(&mut self, data: Attributes) -> Option<()> {
        let [sreg, dreg, len, _modulus, _seed, _offset, _kind] = Attribute::all(data)?;
        // `symhash` has no input but the tuple.
        let fields = match sreg.u32() {
            Some(register) => self.registers.read_fields(register, len.len()?)?,
            None => Vec::new(),
        };
        let cost = 1 + fields.iter().map(|it| it.cost).sum::<usize>();
        let hash = Value::Derived(fields.into_iter().map(|it| it.value).collect());
        self.store(
            dreg,
            Loaded {
                cost,
                ..Loaded::new(hash, 4, "jhash")
            },
        )
    }

    fn numgen(&mut self, data: Attributes) -> Option<()> {
        let [dreg, _modulus, _kind, _offset] = Attribute::all(data)?;
        let number = Loaded::new(Value::Varying, 4, "numgen");
        self.store_if(Test::Fixed(Truth::Stateful), dreg, number)
    }

    fn cmp(&mut self, data: Attributes) -> Option<()> {
        let [sreg, op, data] = Attribute::all(data)?;
        let Loaded { value, label, .. } = self.read(sreg, data.data()?.len())?;
        let bound = number(data.data()?);
        let (low, high, is_inverted) = match op.u32()?.cast_signed() {
            libc::NFT_CMP_EQ => (bound, bound, false),
            libc::NFT_CMP_NEQ => (bound, bound, true),
            libc::NFT_CMP_LT => (bound, u128::MAX, true),
            libc::NFT_CMP_LTE => (0, bound, false),
            libc::NFT_CMP_GT => (0, bound, true),
            libc::NFT_CMP_GTE => (bound, u128::MAX, false),
            _ => return None,
        };
        self.push(
            Action::Test(Test::Range(value, low, high).inverted_if(is_inverted)),
            label,
        )
    }

    fn range(&mut self, data: Attributes) -> Option<()> {
        let [sreg, op, from, to] = Attribute::all(data)?;
        let Loaded { value, label, .. } = self.read(sreg, from.data()?.len())?;
        let test = Test::Range(value, number(from.data()?), number(to.data()?));
        let is_inverted = op.u32().filter(|&op| op <= 1)? == 1;
        self.push(Action::Test(test.inverted_if(is_inverted)), label)
    }

    /// Returns the lookup, its label and its cost.
    fn key(&self, sreg: Attribute, (set, name): (SetId, &str)) -> Option<(Lookup, Label, usize)> {
        let fields = self
            .registers
            .read_fields(sreg.u32()?, self.loader.rule_set.sets[set].key_len)?;
        // `nft` shows an anonymous set by its elements.
        let label = match (name.starts_with("__"), &fields[..]) {
            (true, [only]) => only.label.clone(),
            (true, _) => "{ … }".into(),
            (false, _) => format!("@{name}").into(),
        };
        let cost = 1 + fields.iter().map(|it| it.cost).sum::<usize>();
        let key = fields.into_iter().map(|it| (it.value, it.len)).collect();
        Some((Lookup { set, key }, label, cost))
    }

    fn lookup(&mut self, data: Attributes, set: (SetId, &str)) -> Option<()> {
        let [_set, sreg, dreg, _set_id, flags] = Attribute::all(data)?;
        let (lookup, label, cost) = self.key(sreg, set)?;
        let is_inverted = flags.u32().filter(|&flags| flags <= 1)? == 1;
        let mut is_member = Test::Member(lookup.clone()).inverted_if(is_inverted);
        // Linux tries a catch-all element after it has inverted the result, and so may match.
        if is_inverted && self.loader.rule_set.sets[set.0].catch_all.is_some() {
            is_member = Test::Any(vec![is_member, Test::Fixed(Truth::Unknown)]);
        }
        self.rule.test(is_member, label.clone());
        match dreg.u32() {
            None => Some(()),
            Some(NFT_REG_VERDICT) => self.push(Action::VerdictMap(lookup), label),
            Some(_) => {
                let len = self.loader.rule_set.sets[set.0].data_len.try_into().ok()?;
                self.store(
                    dreg,
                    Loaded {
                        cost,
                        ..Loaded::new(Value::Mapped(lookup), len, label)
                    },
                )
            }
        }
    }

    fn objref(&mut self, data: Attributes, set: Option<(SetId, &str)>) -> Option<()> {
        let [kind, _name, sreg, _set_name, _set_id] = Attribute::all(data)?;
        if let Some(set) = set {
            let (lookup, label, _) = self.key(sreg, set)?;
            return self.push(Action::Test(Test::Member(lookup)), label);
        }
        let stateful = Action::Test(Test::Fixed(Truth::Stateful));
        // The `NFT_OBJECT_*` numbers.
        match kind.u32()? {
            NFT_OBJECT_COUNTER => Some(()),
            2 => self.push(stateful, "quota name"),
            3 => self.push(Action::Effect, "ct helper set"),
            4 => self.push(stateful, "limit name"),
            7 => self.push(Action::Effect, "ct timeout set"),
            8 => self.push(Action::Effect, "meta secmark set"),
            _ => None,
        }
    }

    fn xt(&mut self, data: Attributes, is_match: bool) -> Option<()> {
        let [name, revision, info] = Attribute::all(data)?;
        let extension = Extension {
            name: &name.get()?.as_text(),
            revision: revision.u32()?,
            info: Fields(info.get()?.bytes()),
            family: self.loader.family,
        };
        self.loader.needs_conntrack |= extension.needs_conntrack();
        if is_match {
            extension.add_match(&mut self.rule);
        } else {
            extension.add_target(&mut self.rule);
            self.registers = Registers::default();
        }
        Some(())
    }
}

fn meta_value(key: i32) -> Option<Loaded> {
    const NFT_META_SECPATH: i32 = 25;
    const NFT_META_IIFKIND: i32 = 26;
    const NFT_META_OIFKIND: i32 = 27;
    const NFT_META_TIME_NS: i32 = 30;
    const NFT_META_TIME_DAY: i32 = 31;
    const NFT_META_TIME_HOUR: i32 = 32;
    const NFT_META_SDIF: i32 = 33;
    const NFT_META_SDIFNAME: i32 = 34;
    let constant = |value: Value, len| Loaded::new(value, len, "meta");
    let varying = |len, label| Loaded::new(Value::Varying, len, label);
    let by_burst = |len, label| Loaded::new(Value::VaryingBetweenBursts, len, label);
    Some(match key {
        libc::NFT_META_MARK => Loaded::new(Field::Mark, 4, "meta mark"),
        libc::NFT_META_PROTOCOL => constant(Field::EtherType.into(), 2),
        libc::NFT_META_NFPROTO => constant(Field::NfProto.into(), 1),
        libc::NFT_META_L4PROTO => constant(Field::L4Proto.into(), 1),
        libc::NFT_META_IIF => constant(Field::InputIndex.into(), 4),
        libc::NFT_META_OIF => constant(Field::OutputIndex.into(), 4),
        libc::NFT_META_IIFNAME => constant(Field::InputName.into(), 16),
        libc::NFT_META_OIFNAME => constant(Field::OutputName.into(), 16),
        // The packets are unicast, which is `PACKET_HOST`.
        libc::NFT_META_PKTTYPE => constant(Value::Constant(0), 1),
        NFT_META_SECPATH => constant(Value::Unknown, 1),
        libc::NFT_META_IIFTYPE | libc::NFT_META_OIFTYPE => constant(Value::Unknown, 2),
        libc::NFT_META_SKUID | libc::NFT_META_SKGID | libc::NFT_META_CGROUP => {
            constant(Value::Unknown, 4)
        }
        libc::NFT_META_IIFGROUP | libc::NFT_META_OIFGROUP => constant(Value::Unknown, 4),
        libc::NFT_META_RTCLASSID | NFT_META_SDIF => constant(Value::Unknown, 4),
        NFT_META_IIFKIND | NFT_META_OIFKIND | NFT_META_SDIFNAME => constant(Value::Unknown, 16),
        libc::NFT_META_LEN => varying(4, "meta length"),
        libc::NFT_META_PRIORITY => by_burst(4, "meta priority"),
        libc::NFT_META_SECMARK => by_burst(4, "meta secmark"),
        libc::NFT_META_CPU => by_burst(4, "meta cpu"),
        libc::NFT_META_PRANDOM => varying(4, "meta random"),
        NFT_META_TIME_NS => by_burst(8, "meta time"),
        NFT_META_TIME_DAY => by_burst(1, "meta day"),
        NFT_META_TIME_HOUR => by_burst(4, "meta hour"),
        _ => return None,
    })
}

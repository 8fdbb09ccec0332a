//! Fuzz target: the replies about one table.

use netlink_packet_core::{DefaultNla, Emitable};
use tightwire_fuzz::fuzz;

use super::*;
use crate::fuzz_checks::check;

// An input has an attribute for each message, of one of these kinds.
pub(super) const BASE_RULE: u16 = 1;
pub(super) const OTHER_RULE: u16 = 2;
const SET: u16 = 3;
const ELEMENTS: u16 = 4;

pub(super) fn nest(kind: u16, parts: &[&[u8]]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, parts.concat());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

pub(super) fn numbers(numbers: &[(u16, u32)]) -> Vec<u8> {
    let attribute = |&(kind, number): &(u16, u32)| nest(kind, &[&number.to_be_bytes()]);
    numbers.iter().flat_map(attribute).collect()
}

fn data(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nest(kind, &[&nest(1, &[bytes])])
}

fn verdict(code: i32) -> Vec<u8> {
    let code = numbers(&[(1, code.cast_unsigned())]);
    nest(2, &[&nest(2, &[&code, &nest(2, &[b"other"])])])
}

pub(super) fn expression(name: &str, fields: &[(u16, u32)], more: &[u8]) -> Vec<u8> {
    let body = nest(2, &[&numbers(fields), more]);
    nest(1, &[&nest(1, &[name.as_bytes()]), &body])
}

pub(super) fn rule(chain: u16, expressions: &[&[u8]]) -> Vec<u8> {
    nest(
        chain,
        &[&[0; 4], &nest(4, expressions), &nest(7, &[b"\0\x02a\n"])],
    )
}

pub(super) fn decode(input: &[u8]) -> Option<RuleSet> {
    let header = [1, 0, 0, 0];
    let names = [nest(1, &[b"t"]), nest(3, &[b"base"])].concat();
    let chain = [&header, &names[..], &nest(4, &[&numbers(&[(1, 2)])])].concat();
    let (table, chain) = (Table::parse(&chain)?, BaseChain::parse(&chain)?);
    let input = [&header, input].concat();
    let mut source = |request: Request, visit: Visitor| {
        let wanted = match request {
            Request::Rules("base") => BASE_RULE,
            Request::Rules(_) => OTHER_RULE,
            Request::Set(_) => SET,
            Request::Elements(_) => ELEMENTS,
        };
        let mut messages = Attributes::of_message(&input)
            .iter()
            .filter(|it| it.0 == wanted);
        let _ = messages.try_for_each(|it| visit(it.1.bytes()));
        Ok(())
    };
    let mut rules = RuleSet::default();
    rules.add_nftables(&table, &[chain], &mut source).ok()?;
    Some(rules)
}

fn load_source_port() -> Vec<u8> {
    expression("payload", &[(1, 1), (2, 2), (3, 0), (4, 2)], &[])
}

pub(super) fn end_with(code: i32) -> Vec<u8> {
    expression("immediate", &[(1, 0)], &verdict(code))
}

/// A verdict map of source ports, with these `NFT_SET_*` flags.
fn verdict_map(flags: u32) -> Vec<u8> {
    let field = nest(1, &[&numbers(&[(1, 2)])]);
    let fields = nest(9, &[&nest(2, &vec![&field[..]; flags as usize >> 6])]);
    let header = numbers(&[(3, flags), (5, 2), (6, 0xffff_ff00)]);
    let element = |port: u16, code| nest(1, &[&data(1, &port.to_be_bytes()), &verdict(code)]);
    let elements = [element(40000, libc::NFT_JUMP), element(80, libc::NF_ACCEPT)].concat();
    let lookup = expression("lookup", &[(2, 1), (3, 0), (5, 0)], &nest(1, &[b"s"]));
    [
        rule(BASE_RULE, &[&load_source_port(), &lookup]),
        rule(OTHER_RULE, &[&end_with(libc::NF_DROP)]),
        nest(SET, &[&[0; 4], &header, &fields]),
        nest(ELEMENTS, &[&[0; 4], &nest(3, &[&elements])]),
    ]
    .concat()
}

#[test]
fn nftables_replies() {
    let (port, drop) = (load_source_port(), end_with(libc::NF_DROP));
    let compare = expression("cmp", &[(1, 1), (2, 4)], &data(3, &[1, 0]));
    let range = [data(3, &[0, 1]), data(4, &[0xff, 0])].concat();
    let mask = [data(4, &[0xff; 4]), data(5, &[1; 4])].concat();
    let xt = [nest(1, &[b"tcp"]), nest(3, &[&[1; 12]])].concat();
    let ct_mark = expression("ct", &[(1, 1), (2, 3)], &[]);
    let set_ct_mark = expression("ct", &[(2, 3), (4, 1)], &[]);
    let mut samples = Vec::from([0x8, 0xc, 0x8c].map(verdict_map));
    for test in [
        expression("range", &[(1, 1), (2, 0)], &range),
        expression("byteorder", &[(1, 1), (2, 1), (3, 0), (4, 2), (5, 2)], &[]),
        expression("hash", &[(1, 1), (2, 1), (3, 2)], &[]),
        expression("meta", &[(1, 1), (2, 6)], &[]),
        expression("fib", &[(1, 1), (2, 3), (3, 2)], &[]),
        expression("exthdr", &[(1, 1), (2, 0), (4, 2), (5, 1), (6, 0)], &[]),
        expression("match", &[(2, 0)], &xt),
    ] {
        samples.push(rule(BASE_RULE, &[&port, &test, &compare, &drop]));
    }
    for (op, more) in [
        (0, mask),
        (1, data(7, &[1, 0, 0, 0])),
        (5, numbers(&[(8, 1)])),
    ] {
        let bitwise = expression("bitwise", &[(1, 1), (2, 1), (3, 4), (6, op)], &more);
        samples.push(rule(BASE_RULE, &[&ct_mark, &bitwise, &set_ct_mark]));
    }
    fuzz(20_000, &samples, |input| {
        decode(input).is_some_and(|rules| {
            check(&rules);
            rules.rule_count > 0
        })
    });
}

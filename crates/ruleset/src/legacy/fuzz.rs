//! Fuzz target: a copy of a table.

use tightwire_fuzz::{fuzz, take};

use super::*;
use crate::fuzz_checks::check;

pub(super) fn extension(name: &str, revision: u8, data: &[u8]) -> Vec<u8> {
    let len = (EXTENSION_HEADER + data.len()) as u16;
    let mut header = [&len.to_ne_bytes(), name.as_bytes()].concat();
    header.resize(EXTENSION_HEADER - 1, 0);
    [&header, &[revision][..], data].concat()
}

pub(super) fn standard(verdict: i32) -> Vec<u8> {
    extension("", 0, &verdict.to_ne_bytes())
}

fn entry(is_ipv4: bool, matches: &[u8], target: &[u8]) -> Vec<u8> {
    let (offsets, fixed) = layout(is_ipv4);
    let ends = [fixed + matches.len(), fixed + matches.len() + target.len()];
    let mut entry = vec![0; fixed];
    entry[offsets..][..4].copy_from_slice(&ends.map(|it| (it as u16).to_ne_bytes()).concat());
    [&entry, matches, target].concat()
}

/// The family, the table's information and its entries. `FORWARD` jumps to a chain with one rule.
pub(super) fn sample(is_ipv4: bool, matches: &[u8], target: &[u8]) -> Vec<u8> {
    let plain = |target: Vec<u8>| entry(is_ipv4, &[], &target);
    let (policy, head) = (
        plain(standard(ACCEPT)),
        plain(extension("ERROR", 0, b"mine")),
    );
    let jump = plain(standard((2 * policy.len() + head.len()) as i32));
    let mut info = [0; INFO_BYTES / 4];
    (info[0], info[1 + NF_INET_NUMHOOKS + 2]) = (1 << 2, jump.len() as u32);
    let info = info.map(u32::to_ne_bytes).concat();
    let rule = entry(is_ipv4, matches, target);
    let (tail, end) = (
        plain(standard(RETURN)),
        plain(extension("ERROR", 0, b"ERROR")),
    );
    [
        vec![is_ipv4.into()],
        info,
        jump,
        policy,
        head,
        rule,
        tail,
        end,
    ]
    .concat()
}

pub(super) fn decode(mut input: &[u8]) -> (Table, Option<RuleSet>) {
    let ([is_ipv4], info) = (take(&mut input), Info::parse(&take(&mut input)));
    let table = Table::new(is_ipv4 != 0, "filter", info, input.into());
    let mut rules = RuleSet::default();
    let is_decoded = rules.add_legacy(&table).is_ok();
    (table, is_decoded.then_some(rules))
}

#[test]
fn legacy_tables() {
    let mut samples = Vec::new();
    for (name, revision, len) in [
        ("tcp", 0, 12),
        ("multiport", 1, 48),
        ("iprange", 1, 68),
        ("conntrack", 3, 164),
        ("connmark", 1, 12),
        ("addrtype", 1, 8),
        ("ipv6header", 0, 4),
        ("ttl", 0, 2),
        ("comment", 0, 16),
    ] {
        for (is_ipv4, target) in [
            (true, standard(DROP)),
            (false, extension("CONNMARK", 2, &[1; 16])),
        ] {
            samples.push(sample(
                is_ipv4,
                &extension(name, revision, &vec![1; len]),
                &target,
            ));
        }
    }
    fuzz(10_000, &samples, |input| {
        let (table, rules) = decode(input);
        // Even an empty table has the entry that ends it.
        assert!(!table.is_empty() || input.windows(6).any(|it| it == b"ERROR\0"));
        rules.as_ref().inspect(|it| check(it)).is_some()
    });
}

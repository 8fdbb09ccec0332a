//! Fuzz target: a copy of a table.

use tightwire_fuzz::{fuzz, take};

use super::*;

/// The input is a policy's offset, and the rules.
#[test]
fn iptables_rules() {
    let sample = |family: &Family| {
        let target = family.target_offset + 24;
        let mut rule = vec![0; target + VERDICT];
        rule[family.target_offset..][..2].copy_from_slice(&(target as u16).to_ne_bytes());
        let length = (rule.len() + 4) as u16;
        rule[family.target_offset + 2..][..2].copy_from_slice(&length.to_ne_bytes());
        [&[0; 4], &rule[..], &ACCEPT.to_ne_bytes()].concat()
    };
    fuzz(10_000, &[sample(&IPV4), sample(&IPV6)], |mut rules| {
        let offset = u32::from_ne_bytes(take(&mut rules)) as usize;
        let accepts = [IPV4, IPV6].map(|it| it.verdict(rules, offset) == Some(ACCEPT));
        // An unreadable rule must never count as a policy that accepts.
        let says_so = rules.windows(4).any(|it| it == ACCEPT.to_ne_bytes());
        assert!(says_so || accepts == [false; 2]);
        for family in [IPV4, IPV6] {
            // Even an empty table has the entry that ends it.
            let has_end = rules
                .windows(XT_ERROR_TARGET.len())
                .any(|it| it == XT_ERROR_TARGET);
            assert!(has_end || family.has_rule_in_user_chain(rules, 0));
        }
        accepts.contains(&true)
    });
}

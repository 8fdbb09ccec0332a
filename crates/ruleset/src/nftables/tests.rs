//! Replies that the kernel of today does not give, and the limits.

use super::MAX_RULES;
use super::fuzz::*;
use crate::Objection;
use crate::fuzz_checks::flow;

fn reason(input: &[u8]) -> Option<&'static str> {
    match decode(input).unwrap().judge(&flow(true, 1)) {
        Err(Objection::PerPacket { reason, .. }) => Some(reason),
        _ => None,
    }
}

#[test]
fn an_expression_with_a_new_attribute_is_an_objection() {
    let mark = |more: &[u8]| rule(BASE_RULE, &[&expression("meta", &[(1, 1), (2, 3)], more)]);
    assert_eq!(reason(&mark(&[])), None);
    assert!(
        reason(&mark(&numbers(&[(4, 0)])))
            .unwrap()
            .contains("not known")
    );
}

#[test]
fn a_loop_of_chains_ends_the_walk() {
    let again = |chain| rule(chain, &[&end_with(libc::NFT_JUMP)]);
    let input = [again(BASE_RULE), again(OTHER_RULE), again(OTHER_RULE)].concat();
    assert!(reason(&input).unwrap().contains("than can be judged"));
}

#[test]
fn a_walk_visits_a_limited_number_of_rules() {
    let empty_rules = |count| nest(BASE_RULE, &[&[0; 4]]).repeat(count);
    assert_eq!(reason(&empty_rules(100_000)), None);
    assert!(
        reason(&empty_rules(100_001))
            .unwrap()
            .contains("than can be judged")
    );
    assert!(decode(&empty_rules(MAX_RULES + 1)).is_none());
}

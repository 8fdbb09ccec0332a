//! Tables that the tools of today do not make.

use super::ACCEPT;
use super::fuzz::{decode, extension, sample, standard};
use crate::Objection;
use crate::fuzz_checks::flow;

#[test]
fn an_unknown_revision_or_a_short_structure_is_an_objection() {
    let judge = |revision, len| {
        let matches = extension("mark", revision, &vec![0; len]);
        let (_, rules) = decode(&sample(true, &matches, &standard(ACCEPT)));
        rules.unwrap().judge(&flow(true, 1))
    };
    assert_eq!(judge(1, 12), Ok(()));
    for judgement in [judge(2, 12), judge(1, 8)] {
        assert!(matches!(judgement, Err(Objection::PerPacket { .. })));
    }
}

//! The survey without the privileges to read everything.

use rustix::thread::CapabilitySet;
use tightwire_host::firewall::{FilterHook, Place};
use tightwire_tests::firewall::survey::*;

fn busy_host() -> Host {
    let host = Host::new();
    host.run(
        "iptables-nft -P FORWARD DROP
         iptables-legacy -w -P FORWARD DROP
         ip6tables-legacy -w -P FORWARD DROP
         ip xfrm policy add dst 192.0.2.0/24 dir out action block
         tc qdisc add dev wan0 root htb",
    );
    host
}

#[track_caller]
fn assert_everywhere(found: &[FilterHook], subject: &str, reason: &str) {
    let is_meant =
        |found: &&FilterHook| found.what.starts_with(subject) && found.what.contains(reason);
    let places = Vec::from_iter(found.iter().filter(is_meant).map(|found| found.place));
    assert_eq!(places, [Place::Everywhere], "{subject} in {found:#?}");
}

#[test]
fn the_gateways_capabilities_find_all_that_root_does() {
    let host = busy_host();
    let all = host.survey();
    assert_eq!(all.len(), 5, "{all:#?}");
    assert_eq!(host.survey_as(ROOT, ROOT, GATEWAY), all);
    assert_eq!(host.survey_as(NOBODY, ROOT, GATEWAY), all);
    let reader = GATEWAY | CapabilitySet::DAC_READ_SEARCH;
    assert_eq!(host.survey_as(NOBODY, NOBODY, reader), all);
}

#[test]
fn a_user_who_cannot_list_the_legacy_tables_is_told_the_cure() {
    let host = busy_host();
    let found = host.survey_as(NOBODY, NOBODY, GATEWAY);
    assert_everywhere(&found, "iptables-legacy tables", "the group root");
    assert_everywhere(&found, "ip6tables-legacy tables", "the group root");
    for other in host
        .survey()
        .iter()
        .filter(|other| !other.what.contains("legacy"))
    {
        assert!(found.contains(other), "{other:?} in {found:#?}");
    }
}

#[test]
fn what_cannot_be_read_counts_everywhere_and_says_why() {
    let found = busy_host().survey_as(ROOT, ROOT, CapabilitySet::empty());
    for subject in ["nftables", "iptables-legacy", "IPsec", "tcx"] {
        assert_everywhere(&found, subject, "cannot be read (Operation not permitted");
    }
}

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use netlink_packet_core::NLM_F_CREATE;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::netlink::{LOCAL_TABLE, MAIN_TABLE, Member, Rule, Selector};

const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

fn route(table: u32, prefix: &str, index: u32) -> Route {
    let via = Via::Device {
        index,
        gateway: None,
    };
    Route::new(table, prefix.parse().unwrap(), 0, via)
}

fn rule(selector: Selector, table: u32) -> Rule {
    Rule {
        priority: None,
        ipv4: true,
        selector,
        table: Some(table),
        suppress_prefix_len: None,
        protocol: 0,
        has_our_mark: false,
    }
}

/// A router with 192.0.2.1/24 on device 2 and its default route on 3. `rules` follow the first.
fn host(rules: &[Rule]) -> Fib {
    let [local, main] = [LOCAL_TABLE, MAIN_TABLE].map(|table| rule(Selector::All, table));
    let rules = [
        &[local],
        rules,
        &[
            main,
            Rule {
                ipv4: false,
                ..main
            },
        ],
    ]
    .concat();
    let mut fib = Fib::new(Policy::new(&rules, &["tw0".into()]));
    fib.insert(Route::new(
        LOCAL_TABLE,
        "192.0.2.1/32".parse().unwrap(),
        0,
        Via::Local,
    ));
    fib.insert(route(MAIN_TABLE, "192.0.2.0/24", 2));
    fib.insert(route(MAIN_TABLE, "0.0.0.0/0", 3));
    fib
}

/// Returns no device where Linux must decide.
fn devices_in(table: &Table, address: IpAddr) -> Vec<u32> {
    let number = table
        .routes
        .shard(&mut tightwire_packet::Probe::new(address))
        .and_then(|it| it.lookup(address));
    let info = number.and_then(|&it| table.infos.get(it as usize)?.as_ref());
    info.map_or(Vec::new(), |info| info.devices().collect())
}

fn devices(fib: &mut Fib, address: &str) -> Vec<u32> {
    assert!(fib.flatten(usize::MAX));
    devices_in(&fib.table(), address.parse().unwrap())
}

#[test]
fn the_lowest_metric_wins_unless_linux_must_decide() {
    let other = |metric, is_selective, is_conditional| Route {
        metric,
        is_selective,
        is_conditional,
        ..route(MAIN_TABLE, "0.0.0.0/0", 4)
    };
    let cases: [(_, &[u32]); 4] = [
        (other(5, false, false), &[3]),
        (other(5, false, true), &[3]),
        (other(0, false, false), &[]),
        (other(5, true, false), &[]),
    ];
    for (other, expected) in cases {
        let mut fib = host(&[]);
        fib.add(other.clone(), NLM_F_CREATE).unwrap();
        assert_eq!(devices(&mut fib, "203.0.113.1"), expected);
        fib.remove(other, false).unwrap();
        assert_eq!(devices(&mut fib, "203.0.113.1"), [3]);
    }
}

#[test]
fn a_full_tunnel_takes_only_the_default_route() {
    let suppress = Rule {
        suppress_prefix_len: Some(0),
        ..rule(Selector::All, MAIN_TABLE)
    };
    let mut fib = host(&[suppress, rule(Selector::NotMark(51820), 51820)]);
    fib.insert(route(51820, "0.0.0.0/0", 9));
    assert_eq!(devices(&mut fib, "192.0.2.10"), [2]);
    assert_eq!(devices(&mut fib, "203.0.113.1"), [9]);
}

#[test]
fn a_rule_is_followed_or_leaves_its_prefix_to_linux() {
    let half: IpNet = "192.0.2.0/25".parse().unwrap();
    let arriving = |name: &str| Selector::Arriving(name.try_into().unwrap(), half);
    let cases: [(_, &[u32]); 5] = [
        (Selector::NotForwarded, &[2]),
        (Selector::To(half), &[8]),
        (Selector::Within(half), &[]),
        (arriving("tw0"), &[]),
        (arriving("lan0"), &[2]),
    ];
    for (selector, expected) in cases {
        let mut fib = host(&[rule(selector, 7)]);
        fib.insert(route(7, "0.0.0.0/0", 7));
        fib.insert(route(7, "192.0.0.0/8", 8));
        assert_eq!(devices(&mut fib, "192.0.2.10"), expected, "{selector:?}");
        assert_eq!(devices(&mut fib, "192.0.2.200"), [2]);
    }
}

#[test]
fn ipv6_members_come_by_the_whole_route_and_go_by_a_dump() {
    let through = |devices: &[u32]| {
        let member = |&device| Member {
            device,
            gateway: None,
            weight: 1,
            is_live: true,
        };
        let via = Via::Multipath(devices.iter().map(member).collect());
        Route {
            via,
            ..route(MAIN_TABLE, "::/0", 0)
        }
    };
    let mut fib = host(&[]);
    fib.add(route(MAIN_TABLE, "::/0", 2), NEW).unwrap();
    for members in [&[2, 3][..], &[2, 3, 4]] {
        fib.add(through(members), NLM_F_CREATE).unwrap();
        assert_eq!(devices(&mut fib, "2001:db8::1"), members);
    }
    assert_eq!(
        fib.remove(route(MAIN_TABLE, "::/0", 3), true),
        Err(NeedsDump)
    );
}

#[test]
fn events_that_a_dump_has_overtaken_end_where_it_did() {
    let mut fib = host(&[]);
    let through = |device| route(MAIN_TABLE, "192.0.2.0/24", device);
    assert_eq!(fib.remove(through(5), false), Err(NeedsDump));
    fib.remove(through(5), true).unwrap();
    fib.add(through(6), NEW).unwrap();
    fib.add(through(2), NLM_F_REPLACE).unwrap();
    assert_eq!(devices(&mut fib, "192.0.2.10"), [2]);
}

#[test]
fn a_change_leaves_other_shards_as_they_are() {
    let mut fib = host(&[]);
    (0..100).for_each(|n| fib.insert(route(MAIN_TABLE, &format!("10.0.{n}.0/24"), 4)));
    assert!(!fib.flatten(10) && fib.flatten(usize::MAX));
    fib.add(route(MAIN_TABLE, "10.0.7.0/24", 5), NLM_F_REPLACE)
        .unwrap();
    let find = |address: &str| devices_in(&fib.table(), address.parse().unwrap());
    assert_eq!((find("10.0.7.1"), find("10.0.90.1")), (vec![], vec![4]));
    assert_eq!(devices(&mut fib, "10.0.7.1"), [5]);
}

#[test]
fn a_shard_that_keeps_changing_starves_no_other() {
    let mut fib = host(&[]);
    (0..100).for_each(|n| fib.insert(route(MAIN_TABLE, &format!("10.0.{n}.0/24"), 4)));
    for device in 5..200 {
        fib.add(route(MAIN_TABLE, "10.0.99.0/24", device), NLM_F_REPLACE)
            .unwrap();
        fib.flatten(1);
    }
    assert_eq!(devices_in(&fib.table(), "10.0.0.1".parse().unwrap()), [4]);
}

#[test]
fn random_changes_agree_with_a_linear_search() {
    let mut random = StdRng::seed_from_u64(4);
    let address = |random: &mut StdRng| {
        IpAddr::from(Ipv4Addr::from_bits(random.random::<u32>() & 0xc300_0083))
    };
    let rules = [rule(Selector::All, 7), rule(Selector::All, MAIN_TABLE)];
    let (mut fib, mut all) = (Fib::new(Policy::new(&rules, &[])), Vec::<Route>::new());
    for _ in 0..3000 {
        let len = [1, 2, 7, 8, 25, 31, 32, 32][random.random_range(0..8)];
        let prefix = IpNet::new(address(&mut random), len).unwrap().trunc();
        let table = [7, MAIN_TABLE, MAIN_TABLE][random.random_range(0..3)];
        let mut new = route(table, &prefix.to_string(), random.random_range(1..50));
        new.metric = random.random_range(0..2);
        let key = |it: &Route| (it.table, it.destination, it.metric);
        match all
            .iter()
            .position(|it| key(it) == key(&new))
            .map(|at| all.swap_remove(at))
        {
            Some(old) if random.random_ratio(3, 4) => fib.remove(old, false).unwrap(),
            old => {
                fib.add(new.clone(), old.map_or(NEW, |_| NLM_F_REPLACE))
                    .unwrap();
                all.push(new);
            }
        }
        // What is left out must be missing, never wrong.
        let is_whole = fib.flatten(random.random_range(0..40));
        let table = fib.table();
        for address in [(); 8].map(|()| address(&mut random)) {
            let matches = all.iter().filter(|it| it.destination.contains(&address));
            let best = matches
                .min_by_key(|it| (it.table, Reverse(it.destination.prefix_len()), it.metric));
            let found = devices_in(&table, address);
            if is_whole || !found.is_empty() {
                assert_eq!(found, Vec::from_iter(best.and_then(Route::device)));
            }
        }
    }
}

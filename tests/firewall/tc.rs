//! Qdiscs and tc filters.

use tightwire_host::firewall::Place::*;
use tightwire_tests::firewall::survey::*;

const TBF: &str = "tbf rate 10mbit burst 32k latency 10ms";
const FILTER: &str = "u32 match u32 0 0";

#[test]
fn shapers_count_and_plain_queues_do_not() {
    let host = Host::new();
    assert_eq!(host.survey(), []);
    for (qdisc, what) in [
        (TBF, Some("the tbf qdisc on wan0")),
        ("htb", Some("the htb qdisc on wan0")),
        ("pfifo", None),
        ("pfifo_fast", None),
        ("mq", None),
    ] {
        let found = host.survey_after(&format!("tc qdisc add dev wan0 root {qdisc}"));
        let expected = what.map(|what| filter_hook(Egress(host.index("wan0")), what));
        assert_eq!(found, Vec::from_iter(expected), "{qdisc}");
        host.run("tc qdisc del dev wan0 root");
    }
}

#[test]
fn a_shaper_on_one_queue_counts() {
    let host = Host::new();
    let found = host.survey_after(&format!(
        "tc qdisc add dev wan0 root handle 1: mq
         tc qdisc add dev wan0 parent 1:2 {TBF}"
    ));
    assert_eq!(
        found,
        [filter_hook(
            Egress(host.index("wan0")),
            "the tbf qdisc on wan0"
        )]
    );
}

#[test]
fn filters_count_in_their_direction_and_empty_hooks_do_not() {
    let host = Host::new();
    let lan = host.index("lan0");
    for (qdisc, hook, place) in [
        ("ingress", "dev lan0 ingress", Ingress(lan)),
        ("clsact", "dev lan0 ingress", Ingress(lan)),
        ("clsact", "dev lan0 egress", Egress(lan)),
        ("egress_block 7 clsact", "block 7", Egress(lan)),
    ] {
        assert_eq!(
            host.survey_after(&format!("tc qdisc add dev lan0 {qdisc}")),
            []
        );
        let found = host.survey_after(&format!("tc filter add {hook} {FILTER}"));
        assert_eq!(
            found,
            [filter_hook(place, "a tc filter on lan0")],
            "{qdisc}, {hook}"
        );
        host.run("tc qdisc del dev lan0 parent ffff:fff1");
    }
}

#[test]
fn a_shaper_is_followed_through_a_rename_to_its_devices_end() {
    let host = Host::new();
    let (expect, wan) = (host.follow(), Egress(host.index("wan0")));
    host.run(&format!("tc qdisc add dev wan0 root {TBF}"));
    expect(&[filter_hook(wan, "the tbf qdisc on wan0")]);
    host.run("ip link set wan0 down; ip link set wan0 name uplink");
    expect(&[filter_hook(wan, "the tbf qdisc on uplink")]);
    host.run("ip link del uplink");
    expect(&[]);
}

#[test]
fn a_change_behind_more_events_than_the_socket_holds_is_found() {
    let host = Host::new();
    let expect = host.follow();
    host.run(&format!(
        "{{ seq -f 'qdisc replace dev lan0 root handle 1: pfifo limit %g' 3000
            echo qdisc add dev wan0 root {TBF}; }} | tc -batch -"
    ));
    expect(&[filter_hook(
        Egress(host.index("wan0")),
        "the tbf qdisc on wan0",
    )]);
    host.run("tc qdisc del dev wan0 root");
    expect(&[]);
}

//! Which flows are offloaded: those without conntrack too, but none with a helper.

use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Duration;

use tightwire_tests::firewall::{chain, load, run};
use tightwire_tests::network::{Family, Host, WAN};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::*;
use tightwire_tests::rig::Setup;
use tightwire_tests::{Guest, wait_until};

const OPEN: u16 = 5001;
const CLOSED: u16 = 5002;

#[test]
fn flows_under_stateless_rules_are_fast_without_an_entry() {
    let network = Setup::FAST.network();
    let rules = format!("th dport {CLOSED} drop");
    load(
        &network,
        &chain("inet", "routed", "filter hook forward", &rules),
    );
    let gateway = network.start_established();
    for (family, protocol) in Family::BOTH
        .into_iter()
        .flat_map(|it| [(it, Tcp), (it, Udp)])
    {
        let (near, far) = network.hosts(family);
        for (from, to) in [(&near, &far), (&far, &near)] {
            let connection = protocol.connect(from, to);
            wait_for_offload(&gateway, &connection);
            assert!(conntrack::entry(&network, protocol, connection.source).is_none());
        }
        protocol.dial(&far, &near).port(CLOSED).assert_refused();
    }

    // Once a rule uses conntrack, a flow from before must get an entry to go on.
    let (near, far) = network.hosts(Family::V4);
    let connection = Udp.connect(&far, &near);
    wait_for_offload(&gateway, &connection);
    run(
        &network,
        "nft add rule inet test routed ct state invalid drop",
    );
    wait_until("conntrack to see the flow", || {
        connection.request();
        conntrack::entry(&network, Udp, connection.source).is_some()
    });
    wait_for_offload(&gateway, &connection);
}

#[test]
fn untracked_flows_are_fast_beside_tracked_ones() {
    let network = Setup::FAST.stateful_network();
    let untrack =
        format!("th dport {{ {OPEN}, {CLOSED}, 51820 }} notrack; th sport {OPEN} notrack");
    run(
        &network,
        &format!(
            "nft 'table inet test {{
                 chain raw {{ type filter hook prerouting priority raw; {untrack}; }}
                 chain raw_output {{ type filter hook output priority raw; {untrack}; }}
                 chain first {{ th dport != {CLOSED} ct state untracked accept; }}
             }}'"
        ),
    );
    let gateway = network.start_established();
    for (family, protocol) in Family::BOTH
        .into_iter()
        .flat_map(|it| [(it, Tcp), (it, Udp)])
    {
        let (near, far) = network.hosts(family);
        let dial = || protocol.dial(&far, &near);
        for (connection, is_tracked) in [(dial().port(OPEN).open(), false), (dial().open(), true)] {
            wait_for_offload(&gateway, &connection);
            let entry = conntrack::entry(&network, protocol, connection.source);
            assert_eq!(entry.is_some(), is_tracked);
            assert_eq!(
                connection.translated_source != connection.source,
                is_tracked
            );
        }
        dial().port(CLOSED).assert_refused();
    }
}

/// The router has the hosts' addresses too, and gets the flows that a rule marks.
#[test]
fn flows_that_a_mark_routes_elsewhere_keep_going_there() {
    let network = Setup::FAST.stateful_network();
    let marking = format!("th dport {OPEN} meta mark set 7");
    let marking = chain("inet", "marking", "filter hook prerouting", &marking);
    let masquerade = format!("add rule inet test translate meta mark 7 oifname {WAN} masquerade");
    run(&network, &format!("nft '{marking}{masquerade}'"));
    for family in Family::BOTH {
        let router = network.router.host(&network.near, family);
        let (flag, via) = (family.pick("-4", "-6"), router.address);
        run(
            &network,
            &format!(
                "ip {flag} route add default via {via} table 7
                 ip {flag} rule add fwmark 7 lookup 7"
            ),
        );
        for site in [&network.near, &network.far] {
            let address = format!("address add {} dev lo", site.host(family).address);
            router.namespace.ip(&address).unwrap();
        }
    }
    let gateway = network.start_established();
    for (near, far) in Family::BOTH.map(|family| network.hosts(family)) {
        for (from, to) in [(&near, &far), (&far, &near)] {
            let twin = Host {
                namespace: network.router.namespace().clone(),
                address: to.address,
            };
            let marked = Tcp.dial(from, &twin).port(OPEN).open();
            let unmarked = Tcp.connect(from, to);
            for _ in 0..100 {
                marked.exchange();
                unmarked.exchange();
                thread::sleep(Duration::from_millis(1));
            }
            wait_for_offload(&gateway, &unmarked);
            marked.exchange();
        }
    }
}

#[test]
fn a_connection_with_a_helper_is_left_to_linux() {
    let network = Setup::FAST.stateful_network();
    // nftables loads the helper's module, but not the one that translates its commands.
    if Guest::current().is_some() {
        run(&network, "/modprobe nf_nat_ftp");
    }
    run(
        &network,
        r#"nft 'table inet test {
            ct helper files { type "ftp" protocol tcp; }
            chain helpers {
                type filter hook prerouting priority filter
                ct state new tcp dport 21 ct helper set "files"
            }
        }'"#,
    );
    let gateway = network.start_established();
    let (near, far) = network.hosts(Family::V4);
    let ftp = Tcp.dial(&far, &near).port(21).open();
    wait_for_offload(&gateway, &Tcp.connect(&far, &near));
    assert_not_offloaded(&gateway, &ftp);

    // The helper reads only a command that follows the end of a line.
    let with_commas = |address: std::net::IpAddr| address.to_string().replace('.', ",");
    let mut lines = BufReader::new(&ftp.server).lines();
    let mut command = |line: String| {
        ftp.client.send(format!("{line}\r\n").as_bytes()).unwrap();
        lines.next().unwrap().unwrap()
    };
    assert_eq!(command("NOOP".into()), "NOOP");
    let arrived = command(format!("PORT {},20,0", with_commas(far.address)));
    let mask = with_commas(ftp.translated_source.ip());
    assert!(arrived.starts_with(&format!("PORT {mask},")), "{arrived}");
}

//! NAT, drops and shapers take effect. Each is tested alone, so no other rule forces the kernel
//! path.

use std::net::SocketAddr;

use serde_json::Value;
use tightwire_tests::firewall::*;
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::rig::{Setup, wait_for_fast_path};
use tightwire_tests::traffic::transfer;

#[test]
fn dnat_redirects_both_ways_and_is_undone_for_replies() {
    let network = Setup::FAST.network();
    let mut rules = String::new();
    for (family, ip) in Family::BOTH.into_iter().zip(["ip", "ip6"]) {
        for site in [&network.near, &network.far] {
            let (alias, host) = (
                site.lan_address(family, 20).addr(),
                site.host(family).address,
            );
            rules += &format!("{ip} daddr {alias} dnat {ip} to {host}\n");
        }
    }
    load(
        &network,
        &chain("inet", "redirects", "nat hook prerouting", &rules),
    );
    let gateway = network.start();
    wait_for_rules(&gateway, true);

    for family in Family::BOTH {
        for (pipe, site) in [
            (network.outbound(family), &network.far),
            (network.inbound(family), &network.near),
        ] {
            let port = pipe.sink.local_addr().unwrap().port();
            let alias = SocketAddr::new(site.lan_address(family, 20).addr(), port);
            assert_eq!(ask(&pipe, alias), pipe.source.local_addr().unwrap());
        }
    }
}

#[test]
fn masquerading_hides_each_side_from_the_other() {
    let network = Setup::FAST.network();
    load(
        &network,
        &chain(
            "inet",
            "hide",
            "nat hook postrouting",
            "oifname != wan0 meta l4proto 17 masquerade",
        ),
    );
    let gateway = network.start();
    wait_for_rules(&gateway, true);

    for family in Family::BOTH {
        for (pipe, mask) in [
            (
                network.outbound(family),
                network.near.inside(family).address,
            ),
            (
                network.inbound(family),
                network.near.lan_address(family, 1).addr(),
            ),
        ] {
            assert_eq!(ask(&pipe, pipe.sink.local_addr().unwrap()).ip(), mask);
        }
    }
}

/// `script` lets only the admitted port through. It is tried before and after the gateway starts.
/// If offload cannot judge it, a port gives `reason`.
fn assert_blocks(script: &str, reason: Option<&str>) {
    for is_there_at_start in [true, false] {
        let network = Setup::FAST.network();
        if is_there_at_start {
            run(&network, script);
        }
        let gateway = network.start();
        if !is_there_at_start {
            network.warm_up(&gateway);
            run(&network, script);
            match reason {
                Some(reason) => wait_for_reason(&gateway, reason),
                None => wait_for_rules(&gateway, true),
            };
        }
        for family in Family::BOTH {
            let (near, far) = network.hosts(family);
            assert_filtered(&near, &far);
            assert_filtered(&far, &near);
        }
    }
}

#[test]
fn a_forward_chain_drops() {
    let rules = format!("udp sport != {ADMITTED_PORT} drop");
    let script = format!(
        "nft '{}'",
        chain("inet", "guard", "filter hook forward", &rules)
    );
    assert_blocks(&script, None);
}

#[test]
fn a_hubs_forward_chain_filters_between_its_spokes() {
    let mut network = Setup::FAST.network();
    let (gateway, other, _stock) = network.start_hub();
    wait_for_fast_path(&network.far, &other, || gateway.status().unwrap());

    let rules = format!("udp sport != {ADMITTED_PORT} drop");
    load(
        &network,
        &chain("inet", "guard", "filter hook forward", &rules),
    );
    wait_for_rules(&gateway, true);
    for family in Family::BOTH {
        assert_filtered(&network.far.host(family), &other.host(family));
    }
}

#[test]
fn a_legacy_iptables_table_drops() {
    let script = format!(
        "ip6tables-legacy -w -A FORWARD -p udp ! --sport {ADMITTED_PORT} -j DROP
         iptables-legacy -w -A FORWARD -p udp ! --sport {ADMITTED_PORT} -j DROP"
    );
    assert_blocks(&script, None);
}

#[test]
fn an_ipsec_policy_drops() {
    let script = format!(
        "for all in 0.0.0.0/0 ::/0; do
             ip xfrm policy add src $all dst $all proto 17 sport {ADMITTED_PORT} dir fwd priority 1
             ip xfrm policy add src $all dst $all proto 17 dir fwd priority 2 action block
         done"
    );
    assert_blocks(&script, Some("an IPsec (xfrm) policy"));
}

#[test]
fn a_shaper_on_the_wan_holds_back_all_that_leaves() {
    const BYTES: u64 = 512 << 10;
    let network = Setup::FAST.network();
    run(
        &network,
        "tc qdisc add dev wan0 root tbf rate 10mbit burst 2k latency 200ms",
    );
    let gateway = network.start();
    let status = wait_for_reason(&gateway, "the tbf qdisc on wan0");
    assert!(status.port(WAN).unwrap().reason().contains("tbf"));

    let (near, far) = network.hosts(Family::V4);
    let moved = moved_by(&gateway, 10, || {
        assert_eq!(transfer(&near, &far, |sent| sent < BYTES).unwrap(), BYTES);
    });
    assert_eq!(moved.fast.encrypted, 0);
    assert!(moved.fast.decrypted > 0, "{moved:?}");
    let qdiscs: Value =
        serde_json::from_str(&run(&network, "tc -s -j qdisc show dev wan0")).unwrap();
    let count = |name| qdiscs[0][name].as_u64().unwrap();
    assert!(
        count("bytes") > BYTES && count("overlimits") > 0,
        "{qdiscs}"
    );
}

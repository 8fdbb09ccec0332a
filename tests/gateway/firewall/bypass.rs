//! The two settings that skip the firewall.

use std::time::Duration;

use tightwire_tests::checks::assert_fast_exchange;
use tightwire_tests::firewall::*;
use tightwire_tests::network::Family;
use tightwire_tests::offload::{Protocol, wait_for_offload};
use tightwire_tests::rig::Setup;
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Stock, wait_for, wait_for_log};

#[test]
fn a_hub_masquerades_its_clients_while_its_sites_stay_fast() {
    let mut network = Setup::FAST
        .with_dataplane_options(&[BYPASS_BOTH_LANS])
        .network();
    let (client, mut theirs) = network.add_peer(2, Family::V4);
    let servers = Family::BOTH.map(|family| network.router.host(&network.near, family));
    theirs.peers[0].allowed_ips.extend(
        servers
            .iter()
            .map(|server| ipnet::IpNet::from(server.address)),
    );
    let _client = Stock::usual(&client.gateway, &theirs).unwrap();
    let rule = format!("iifname \"{}\" oifname wan0 masquerade", network.ours.name);
    load(
        &network,
        &chain("inet", "clients", "nat hook postrouting", &rule),
    );

    let gateway = network.start();
    network.warm_up(&gateway);
    for (family, server) in Family::BOTH.into_iter().zip(&servers) {
        // Only the near host is in the bypass prefixes. Its packet makes the hub open the session.
        let to_client = Pipe::open(&network.near.host(family), &client.host(family)).unwrap();
        ask(&to_client, to_client.sink.local_addr().unwrap());
        let to_server = Protocol::Udp.connect(&client.host(family), server);
        let seen = to_server.translated_source;
        assert_eq!(seen.ip(), network.near.outside(family).address);
        wait_for_offload(&gateway, &to_server);
    }
    for family in Family::BOTH {
        assert_fast_exchange(&network, &gateway, family);
    }
}

/// Linux drops the first packets, so it has no reason to resolve their next hop.
#[test]
fn listed_traffic_gets_past_a_firewall_that_drops_it() {
    for options in [&[BYPASS_BOTH_LANS], &[r#"firewall = "bypass""#]] {
        let network = Setup::FAST.with_dataplane_options(options).network();
        load(
            &network,
            &chain("inet", "closed", "filter hook forward", "drop"),
        );
        let _gateway = network.start();
        for family in Family::BOTH {
            for pipe in [network.outbound(family), network.inbound(family)] {
                let knock = || {
                    pipe.send(b"knock")?;
                    pipe.receive(Duration::from_millis(20))
                };
                wait_for(&format!("{:?} to be reached", pipe.sink), knock).unwrap();
            }
        }
    }
}

fn has_nat_warning(log: &str) -> bool {
    log.lines()
        .any(|line| line.contains("NAT") && line.to_lowercase().contains("warn"))
}

#[test]
fn a_full_bypass_logs_what_it_skips_at_start_and_warns_of_nat() {
    let network = Setup::FAST
        .with_dataplane_options(&[r#"firewall = "bypass""#])
        .network();
    let chains = [
        chain(
            "inet",
            "redirects",
            "nat hook prerouting",
            "tcp dport 80 redirect",
        ),
        chain("inet", "routed", "filter hook forward", "accept"),
    ];
    load(&network, &chains.concat());
    run(
        &network,
        "tc qdisc add dev wan0 root tbf rate 1mbit burst 9k latency 99ms",
    );
    let gateway = network.start();

    let log = gateway.log();
    for what in [
        "`inet test redirects`",
        "`inet test routed`",
        "the tbf qdisc on wan0",
    ] {
        assert!(log.contains(what), "{what}");
    }
    assert!(has_nat_warning(&log));
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
}

#[test]
fn a_full_bypass_logs_later_rules_and_skips_them() {
    let (network, gateway) = Setup::FAST
        .with_dataplane_options(&[r#"firewall = "bypass""#])
        .connect();
    load(
        &network,
        &chain("inet", "closed", "filter hook forward", "drop"),
    );
    let log = wait_for_log(&gateway, "the nftables chain `inet test closed`");
    assert!(!has_nat_warning(&log));
    network.warm_up(&gateway);

    load(
        &network,
        &chain("inet", "hide", "nat hook postrouting", "masquerade"),
    );
    wait_for_log(&gateway, "the nftables chain `inet test hide`");
    assert!(has_nat_warning(&wait_for_log(&gateway, "NAT")));
}

//! Which packets a rule on each hook gets to see, and which stay fast.

use std::thread;
use std::time::Duration;

use tightwire_tests::firewall::*;
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::offload::NFTABLES_DELAY;
use tightwire_tests::rig::{Network, Setup, wait_for_fast_path, wait_for_status};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, Packets, Status, wait_until};

const ROUNDS: u64 = 20;

/// The four forms in which a datagram and its answer cross the gateway. Their lengths differ.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    PlainOut,
    SealedOut,
    SealedIn,
    PlainIn,
}
use Form::*;

const FORMS: [Form; 4] = [PlainOut, SealedOut, SealedIn, PlainIn];
/// The UDP lengths of 300 and 600 bytes of payload, and of their data messages in both families.
/// Offload may skip a counter alone, so each rule also has a quota, which is never used up.
const COUNT_EACH_FORM: &str = "udp length 308 quota 1000 mbytes counter
    udp length { 376, 392 } quota 1000 mbytes counter
    udp length { 680, 696 } quota 1000 mbytes counter
    udp length 608 quota 1000 mbytes counter";

fn pipes(network: &Network, family: Family) -> [Pipe; 2] {
    [network.outbound(family), network.inbound(family)]
}

fn send_each_form([outbound, inbound]: &[Pipe; 2]) {
    outbound.carry(&[1; 300]).unwrap();
    inbound.carry(&[2; 600]).unwrap();
}

/// Replaces the rules by a chain that counts each form, and waits until the gateway has noticed.
fn count_on(network: &Network, gateway: &Gateway, family: &str, name: &str, hook: &str) {
    load(network, &chain(family, name, hook, COUNT_EACH_FORM));
    if family == "netdev" {
        wait_for_reason(gateway, &format!("the nftables chain `netdev test {name}`"));
        return;
    }
    wait_for_rules(gateway, true);
    wait_for_no_reason(gateway, "nftables");
    // The peer's outer flow may have been offloaded under the rules before.
    let pipes = pipes(network, Family::V6);
    wait_until("the new rules to see a packet", || {
        send_each_form(&pipes);
        counters(network).iter().any(|&it| it > 0)
    });
    thread::sleep(NFTABLES_DELAY);
}

/// Returns the forms that the rules counted, and the gateway's counters. A rule must see all
/// packets of a form, or none, although the flows last long enough to be offloaded.
fn observe(network: &Network, gateway: &Gateway, pipes: &[Pipe; 2]) -> (Vec<Form>, Packets) {
    let before = counters(network);
    let moved = moved_by(gateway, ROUNDS, || {
        for _ in 0..ROUNDS {
            send_each_form(pipes);
            thread::sleep(Duration::from_millis(2));
        }
    });
    let mut seen = Vec::new();
    for ((form, after), before) in FORMS.into_iter().zip(counters(network)).zip(before) {
        if after != before {
            assert_eq!(after - before, ROUNDS, "{form:?}");
            seen.push(form);
        }
    }
    (seen, moved)
}

/// Puts a chain on each hook in turn, while the gateway runs. Each case lists the forms that Linux
/// shows to that hook, and whether outbound and inbound packets stay on the fast path.
fn assert_hooks(
    network: &Network,
    gateway: &Gateway,
    family: &str,
    cases: &[(&str, &[Form], [bool; 2])],
) {
    for (number, &(hook, forms, stays_fast)) in cases.iter().enumerate() {
        count_on(network, gateway, family, &format!("c{number}"), hook);
        for pipes in Family::BOTH.map(|inner| pipes(network, inner)) {
            wait_until(&format!("{hook} to leave {stays_fast:?} fast"), || {
                let (seen, Packets { fast, .. }) = observe(network, gateway, &pipes);
                assert_eq!(seen, forms, "{hook}");
                let is_fast = [fast.encrypted > 0, fast.decrypted > 0];
                assert!((0..2).all(|it| stays_fast[it] || !is_fast[it]), "{hook}");
                is_fast == stays_fast
            });
        }
    }
}

#[test]
fn each_routing_hook_sees_what_linux_would_show_it() {
    let (network, gateway) = Setup::FAST.connect();
    let cases: [(_, &[_], _); _] = [
        (
            "filter hook prerouting",
            &[PlainOut, SealedIn, PlainIn],
            [false, false],
        ),
        ("filter hook forward", &[PlainOut, PlainIn], [false, false]),
        ("filter hook input", &[SealedIn], [true, false]),
        ("filter hook output", &[SealedOut], [false, true]),
        ("route hook output", &[SealedOut], [false, true]),
        (
            "filter hook postrouting",
            &[PlainOut, SealedOut, PlainIn],
            [false, false],
        ),
    ];
    assert_hooks(&network, &gateway, "inet", &cases);
}

#[test]
fn each_device_hook_sees_what_linux_would_show_it() {
    let (network, gateway) = Setup::FAST.connect();
    let [tunnel_in, tunnel_out] = ["ingress", "egress"]
        .map(|hook| format!("filter hook {hook} device \"{}\"", network.ours.name));
    let cases: [(_, &[_], _); _] = [
        (
            "filter hook ingress device lan0",
            &[PlainOut],
            [false, true],
        ),
        (
            "filter hook egress device wan0",
            &[SealedOut],
            [false, true],
        ),
        (
            "filter hook ingress device wan0",
            &[SealedIn],
            [true, false],
        ),
        ("filter hook egress device lan0", &[PlainIn], [true, false]),
        (tunnel_in.as_str(), &[PlainIn], [false, false]),
        (tunnel_out.as_str(), &[PlainOut], [false, false]),
    ];
    assert_hooks(&network, &gateway, "netdev", &cases);
}

#[test]
fn rules_and_shapers_on_other_devices_leave_the_fast_path_alone() {
    let network = Setup::FAST.network();
    let hook = "filter hook ingress device lo";
    load(&network, &chain("netdev", "loopback", hook, "counter"));
    run(
        &network,
        "tc qdisc add dev lo root tbf rate 1mbit burst 99k latency 9ms",
    );
    let gateway = network.start();
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
}

#[test]
fn outer_packets_stay_on_af_xdp_under_a_rule_on_the_tunnels_device() {
    let (network, gateway) = Setup::FAST.connect();
    let hook = format!("filter hook ingress device \"{}\"", network.ours.name);
    load(&network, &chain("netdev", "c", &hook, COUNT_EACH_FORM));
    wait_for_reason(&gateway, "`netdev test c`");
    network.setup.assert_paths(&gateway);

    let received = |status: &Status| status.port(WAN).unwrap().rx_packets.iter().sum::<u64>();
    let before = received(&gateway.status().unwrap());
    let (_, moved) = observe(&network, &gateway, &pipes(&network, Family::V4));
    assert_eq!(moved.fast.total(), 0);
    assert_eq!(counters(&network), [0, 0, 0, ROUNDS]);
    wait_for_status(&gateway, "the WAN port to count the messages", |status| {
        received(status) >= before + ROUNDS
    });
}

#[test]
fn ports_come_back_when_a_policy_goes_and_the_session_lasts() {
    let (network, gateway) = Setup::FAST.connect();
    // Offload cannot judge a policy, so the ports have nothing to do.
    run(
        &network,
        "ip xfrm policy add src 10.8.0.0/16 dst 10.9.0.0/16 dir fwd",
    );
    let what = "an IPsec (xfrm) policy";
    let status = wait_for_reason(&gateway, what);
    for port in [LAN, WAN] {
        assert_eq!(status.port(port).unwrap().path, "kernel");
    }
    assert!(gateway.log().contains(what));
    network.establish();

    run(&network, "ip xfrm policy flush");
    let status = wait_for_no_reason(&gateway, what);
    assert_eq!(status.handshakes.completed, 1);
    network.setup.assert_paths(&gateway);
    wait_for_fast_path(&network.near, &network.far, || gateway.status().unwrap());
}

#[test]
fn bypass_prefixes_hide_their_packets_from_every_hook_and_no_others() {
    let (network, gateway) = Setup::FAST
        .with_dataplane_options(&[r#"bypass_prefixes = ["198.51.100.0/26"]"#])
        .connect();
    // The inner addresses of a message are unknown when it arrives, so it skips prerouting.
    let cases: [(_, _, &[_]); _] = [
        ("netdev", "filter hook ingress device lan0", &[PlainOut]),
        ("netdev", "filter hook egress device lan0", &[PlainIn]),
        ("netdev", "filter hook egress device wan0", &[SealedOut]),
        ("inet", "filter hook prerouting", &[PlainOut, PlainIn]),
        ("inet", "filter hook forward", &[PlainOut, PlainIn]),
        ("inet", "route hook output", &[SealedOut]),
        (
            "inet",
            "filter hook postrouting",
            &[PlainOut, SealedOut, PlainIn],
        ),
    ];
    for (number, (family, hook, forms)) in cases.into_iter().enumerate() {
        count_on(&network, &gateway, family, &format!("c{number}"), hook);
        let (seen, moved) = observe(&network, &gateway, &pipes(&network, Family::V4));
        assert_eq!((seen, moved.kernel.total()), (vec![], 0), "{hook}");
        assert_eq!(
            observe(&network, &gateway, &pipes(&network, Family::V6)).0,
            forms,
            "{hook}"
        );
    }
}

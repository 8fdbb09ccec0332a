//! Plaintext never reaches the WAN, although the gateway has a default route there.

use rustix::process::Signal;
use tightwire_tests::checks::during;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Setup, ip, snapshot};
use tightwire_tests::traffic::UdpFrame;
use tightwire_tests::{LeakDetector, wait_for_no_carrier, wait_until};

#[test]
fn no_plaintext_leaks_after_a_crash_or_stop_until_down() {
    // With this setting, the routes of a device that has lost its process no longer count.
    for ignore_dead_links in ["0", "1"] {
        let network = Setup::FAST.network();
        for family in ["ipv4", "ipv6"] {
            let name = format!("{family}/conf/default/ignore_routes_with_linkdown");
            network
                .near
                .gateway
                .sysctl(&name, ignore_dead_links)
                .unwrap();
        }
        let detector = LeakDetector::new(&network);
        let assert_no_leak = |when: &str| detector.assert_no_leak(&network, when);

        // No guard exists before the first start, so the leaks until then are discarded.
        let mut gateway = during(|| detector.send(), || network.start());
        detector.leaked(&network);
        during(|| detector.send(), || network.establish());
        assert_no_leak("during the first handshake");
        network.warm_up(&gateway);
        assert_no_leak("while running");

        for signal in [Signal::KILL, Signal::TERM] {
            let stop = || {
                gateway.process().stop(signal).unwrap();
                wait_for_no_carrier(&network);
            };
            during(|| detector.send(), stop);
            assert_no_leak(&format!("during and after {signal:?}"));
            let restart = || {
                gateway.restart().unwrap();
                network.establish();
            };
            during(|| detector.send(), restart);
            assert_no_leak(&format!("during the start after {signal:?}"));
        }
        gateway.terminate().unwrap();
        assert_no_leak("after the last stop");

        // Without the guard every flow leaks, which proves that the detector works.
        network.down(&network.ours);
        detector.send();
        // The router's ICMP errors quote the secret too.
        let leaked = detector.leaked(&network);
        let datagrams = leaked.iter().filter_map(|frame| UdpFrame::parse(frame));
        assert_eq!(datagrams.count(), detector.flows());
    }
}

#[test]
fn guards_and_rules_that_another_program_deletes_return_to_their_places() {
    // Our rules go just before the host's first rule, so the second case puts one at priority 0.
    [30_000, 2]
        .into_iter()
        .for_each(assert_guards_and_rules_return);
}

fn assert_guards_and_rules_return(first_priority: u32) {
    let mut network = Setup::FAST.network();
    let everything = Family::BOTH.map(Family::everything);
    network.ours.peers[0].allowed_ips.extend(everything);
    let namespace = &network.near.gateway;
    ip(
        namespace,
        &format!("rule add priority {first_priority} to 192.0.2.98 lookup main"),
    );
    let untouched = snapshot(namespace);
    let gateway = network.start();
    // A rule that came back without its priority would go before this one.
    let exception = "priority 100 to 192.0.2.99 lookup main";
    ip(namespace, &format!("rule add {exception}"));
    let whole = snapshot(namespace);

    for family in ["-4", "-6"] {
        for deletion in [
            "route flush table all type unreachable proto kernel",
            "rule delete table 51820",
            "rule delete table main suppress_prefixlength 0",
        ] {
            ip(namespace, &format!("{family} {deletion}"));
            let what = format!("the repair of `ip {family} {deletion}`");
            wait_until(&what, || snapshot(namespace) == whole);
        }
    }
    assert!(gateway.log().contains("was deleted, and is back"));
    network.establish();

    network.down(&network.ours);
    ip(namespace, &format!("rule delete {exception}"));
    assert_eq!(snapshot(namespace), untouched);
}

#[test]
fn a_route_that_is_deleted_stays_so_and_its_guard_holds() {
    let (network, gateway) = Setup::FAST.connect();
    let detector = LeakDetector::new(&network);
    network.change_tunnel_routes("delete");
    // The gateway answers `show` only after it has processed the route's deletion.
    let before = gateway.status().unwrap();
    detector.assert_no_leak(&network, "after the route is deleted");
    assert_eq!(gateway.status().unwrap().packets, before.packets);
}

#[test]
fn guard_prefixes_hold_what_others_route_into_the_tunnel() {
    let mut network = Setup::FAST.with_options(&["table = \"off\""]).network();
    let mut unguarded = network.start();
    assert!(unguarded.log().contains("`guard_prefixes`"));
    unguarded.terminate().unwrap();
    drop(unguarded);

    let [ipv4, ipv6] = Family::BOTH.map(|family| network.far.lan_address(family, 0));
    let guards = format!("guard_prefixes = [\"{ipv4}\", \"{ipv6}\"]");
    network.ours.options.push(guards);
    let mut gateway = network.start();
    assert!(!gateway.log().contains("`guard_prefixes`"));
    let detector = LeakDetector::new(&network);
    let assert_no_leak = |when: &str| detector.assert_no_leak(&network, when);

    assert_no_leak("before there is a route");
    network.change_tunnel_routes("add");
    network.warm_up(&gateway);
    network.change_tunnel_routes("delete");
    assert_no_leak("after the route is withdrawn");
    gateway.kill().unwrap();
    assert_no_leak("after SIGKILL");
    network.down(&network.ours);
    detector.send();
    assert_ne!(detector.leaked(&network).len(), 0);
}

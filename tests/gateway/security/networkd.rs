//! The leak guard beside the real systemd-networkd, with its default settings.

use std::process::Command;
use std::thread;
use std::time::Duration;

use tightwire_tests::checks::during;
use tightwire_tests::network::{Family, Namespace};
use tightwire_tests::operator::from_debian;
use tightwire_tests::rig::{Network, Setup, ip, snapshot};
use tightwire_tests::{LeakDetector, Process, Tunnel, wait_for};

/// networkd gets a private /etc, /run and /sys, so it sees nothing of the machine's. A read-only
/// /sys keeps it from waiting for udev. It dies with the shell, which is PID 1 of its namespace.
const SCRIPT: &str = r#"set -e
    mount -t tmpfs none /etc; mount -t tmpfs none /run; mount -t sysfs -o ro none /sys
    echo systemd-network:x:998:998::/:/bin/false > /etc/passwd; echo systemd-network:x:998: > /etc/group
    echo 0123456789abcdef0123456789abcdef > /etc/machine-id
    mkdir -p /etc/systemd/network /run/systemd; echo "$2" > /etc/systemd/network/10-test.network
    SYSTEMD_LOG_TARGET=console "$1" & wait"#;

/// Starts networkd for a link of its own, and waits until it has deleted foreign routes and rules.
fn start_networkd(suite: &str, namespace: &Namespace) -> Process {
    const FOREIGN: &str = "192.0.2.77";
    const MANAGED: &str = "192.0.2.78";
    let file = format!(
        "[Match]\nName=managed0\n[Network]\nLinkLocalAddressing=no\n[Route]\nDestination={MANAGED}/32\n"
    );
    ip(namespace, &format!("route add unreachable {FOREIGN}"));
    ip(namespace, &format!("rule add to {FOREIGN} lookup 77"));

    let mut command = Command::new("unshare");
    command.args("--mount --pid --fork --kill-child --mount-proc sh -c".split(' '));
    command.args([SCRIPT, "sh"]);
    command
        .arg(from_debian(suite, "systemd-networkd"))
        .arg(file);
    let mut networkd = namespace.spawn(command).unwrap();
    let mut pause = Duration::from_millis(100);
    let is_done = || {
        pause = pause.mul_f32(1.5);
        networkd.ensure_running()?;
        // Without udev, an older networkd looks for foreign routes only when a link is added.
        ip(namespace, "link add other0 up type veth peer name managed0");
        thread::sleep(pause);
        let host = snapshot(namespace);
        ip(namespace, "link delete other0");
        Ok((host.contains(MANAGED) && !host.contains(FOREIGN)).then_some(()))
    };
    wait_for("networkd", is_done).unwrap_or_else(|it| panic!("{it:#}\n{}", networkd.log()));
    networkd
}

/// The namespace's guard routes, policy rules and multipath routes.
fn guards_and_rules(namespace: &Namespace) -> Vec<String> {
    let is_defence = |line: &&str| {
        ["unreachable", "lookup", "nexthop"]
            .iter()
            .any(|it| line.contains(it))
    };
    let all = snapshot(namespace)
        .replace(" linkdown", "")
        .replace(" dead", "");
    all.lines().filter(is_defence).map(String::from).collect()
}

fn full_tunnel() -> Network {
    let mut network = Setup::ON_VETH.network();
    network.allow_everything();
    network
}

#[test]
fn nothing_leaks_when_networkd_starts_beside_a_running_or_stopped_tunnel() {
    for suite in ["bookworm", "testing"] {
        for network in [Setup::ON_VETH.network(), full_tunnel()] {
            let (namespace, mut gateway) = (&network.near.gateway, network.start());
            network.establish();
            let (detector, before) = (LeakDetector::new(&network), guards_and_rules(namespace));
            let assert_no_leak = |when: &str| {
                drop(during(
                    || detector.send(),
                    || start_networkd(suite, namespace),
                ));
                detector.send();
                assert_eq!(detector.leaked(&network).len(), 0, "{suite}, {when}");
                assert_eq!(guards_and_rules(namespace), before, "{suite}, {when}");
            };
            assert_no_leak("running");
            network.establish();
            let log = gateway.terminate().unwrap().stderr;
            assert!(!log.contains("was deleted"), "{suite}: {log}");
            // Without the device, only the guards hold packets back.
            ip(namespace, &format!("link delete {}", network.ours.name));
            assert_no_leak("stopped");
        }
    }
}

/// Our tunnel and another, which share their routes.
fn multipath_link(network: &Network) -> [Tunnel; 2] {
    let mut first = network.ours.clone();
    first.addresses.clear();
    first.options.push("multipath = true".into());
    let fresh = Tunnel::new(&network.near);
    let second = Tunnel {
        name: fresh.name,
        private_key: fresh.private_key,
        listen_port: first.listen_port + 1,
        ..first.clone()
    };
    [first, second]
}

#[test]
fn networkd_spares_a_multipath_route() {
    let network = Setup::ON_VETH.network();
    let namespace = &network.near.gateway;
    let _gateway = network.start_with(&multipath_link(&network));
    let before = guards_and_rules(namespace);
    assert_eq!(before.iter().filter(|it| it.contains("nexthop")).count(), 8);
    for suite in ["bookworm", "testing"] {
        drop(start_networkd(suite, namespace));
        assert_eq!(guards_and_rules(namespace), before, "{suite}");
    }
}

/// Gives the guards, rules and multipath routes of stopped tunnels protocol 116, as 0.1.0 did.
fn make_like_0_1_0(namespace: &Namespace) {
    for family in Family::BOTH.map(|it| it.pick("-4", "-6")) {
        let routes = ip(
            namespace,
            &format!("{family} -oneline route show table all"),
        );
        let is_ours = |it: &&str| it.starts_with("unreachable") || it.contains("nexthop");
        for route in routes.lines().filter(is_ours) {
            let route = route.replace("proto kernel", "proto 116").replace('\\', "");
            let words = route
                .split_whitespace()
                .filter(|it| !["dead", "linkdown"].contains(it));
            let route = Vec::from_iter(words).join(" ");
            ip(namespace, &format!("{family} route replace {route}"));
        }
        let rules = ip(namespace, &format!("{family} rule"));
        for rule in rules
            .lines()
            .filter(|it| it.contains("51820") || it.contains("suppress"))
        {
            let rule = rule.replace(":\t", " ").replace(" proto 116", "");
            ip(namespace, &format!("{family} rule delete priority {rule}"));
            let rule = rule.replace(" suppress_ifgroup 116116116", "");
            ip(
                namespace,
                &format!("{family} rule add priority {rule} protocol 116"),
            );
        }
    }
}

#[test]
fn up_takes_over_and_down_removes_what_0_1_0_left() {
    let (full, split) = (full_tunnel(), Setup::ON_VETH.network());
    let cases = [
        (&full, vec![full.ours.clone()]),
        (&split, multipath_link(&split).into()),
    ];
    for (network, tunnels) in cases {
        let namespace = &network.near.gateway;
        let untouched = snapshot(namespace);
        let mut gateway = network.start_with(&tunnels);
        let current = guards_and_rules(namespace);
        gateway.terminate().unwrap();
        make_like_0_1_0(namespace);
        assert_ne!(guards_and_rules(namespace), current);

        let detector = LeakDetector::new(network);
        during(|| detector.send(), || gateway.restart().unwrap());
        assert_eq!(detector.leaked(network).len(), 0);
        assert_eq!(guards_and_rules(namespace), current);
        assert!(
            !snapshot(namespace)
                .lines()
                .any(|it| it.contains("proto 116") && !it.contains(" dev twt"))
        );

        gateway.terminate().unwrap();
        make_like_0_1_0(namespace);
        tunnels.iter().for_each(|it| network.down(it));
        assert_eq!(snapshot(namespace), untouched);
    }
}

#[test]
fn the_operators_own_rules_of_wg_quicks_form_stay() {
    let network = Setup::KERNEL.network();
    let namespace = &network.near.gateway;
    for rule in [
        "not fwmark 51820 table 51820",
        "table main suppress_prefixlength 0",
    ] {
        ip(namespace, &format!("rule add {rule} protocol kernel"));
    }
    let rules = ip(namespace, "rule");
    let _gateway = network.start();
    network.reload(&network.ours);
    assert_eq!(ip(namespace, "rule"), rules);
    network.down(&network.ours);
    assert_eq!(ip(namespace, "rule"), rules);
}

//! Starting, stopping, crashing and `down`.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use tightwire_tests::checks::during;
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, ip, snapshot, wait_for_fast_path};
use tightwire_tests::{Dataplane, Gateway, binary, wait_until};

fn has_xdp(network: &Network) -> [bool; 2] {
    [LAN, WAN].map(|name| {
        network
            .near
            .gateway
            .link(name)
            .unwrap()
            .has_xdp_program()
            .unwrap()
    })
}

/// A working gateway, and the state of its namespace before it started.
fn connect_after_snapshot(setup: Setup) -> (Network, Gateway, String) {
    let network = setup.network();
    let before = snapshot(&network.near.gateway);
    let gateway = network.start();
    network.warm_up(&gateway);
    assert_ne!(snapshot(&network.near.gateway), before);
    (network, gateway, before)
}

#[track_caller]
fn assert_nothing_is_left(network: &Network, before: &str) {
    let after = snapshot(&network.near.gateway);
    assert!(after == before, "before:\n{before}\nafter:\n{after}");
    assert!(!network.ours.name.control_socket().exists());
}

#[test]
fn linux_sends_nothing_into_a_new_device_of_its_own_accord() {
    let network = Setup::KERNEL.network();
    let gateway = network.start();
    // Multicast listener reports and router solicitations would come within a second.
    thread::sleep(Duration::from_millis(1500));
    let status = gateway.status().unwrap();
    assert_eq!(status.drops.values().sum::<u64>(), 0, "{:?}", status.drops);
    assert_eq!(status.handshakes.initiations_sent, 0);
}

#[test]
fn sigterm_exits_with_success_and_detaches_xdp() {
    for threading in ["single", "pipeline"] {
        let (network, mut gateway) = Setup::FAST.with_threading(threading).connect();
        assert_eq!(has_xdp(&network), [true; 2]);

        let end = gateway.terminate().unwrap();
        assert_eq!((end.status.code(), end.stdout.as_str()), (Some(0), ""));
        assert!(!end.stderr.contains(&*network.ours.private_key.to_base64()));
        assert_eq!(has_xdp(&network), [false; 2]);
        assert!(!network.ours.name.control_socket().exists());
        let shown = gateway
            .command(&["show", network.ours.name.as_str()])
            .unwrap();
        assert_eq!(shown.status.code(), Some(1));
    }
}

#[test]
fn sigterm_removes_everything_without_the_leak_guard() {
    let setup = Setup::FAST.with_options(&["leak_guard = false"]);
    let (network, mut gateway, before) = connect_after_snapshot(setup);
    gateway.terminate().unwrap().success().unwrap();
    assert_nothing_is_left(&network, &before);
}

#[test]
fn start_after_sigkill_works_at_once_every_time() {
    let _exclusive = exclusive_cpus();
    let (network, mut gateway, before) = connect_after_snapshot(Setup::FAST);
    let background = network.outbound(Family::V6);
    for round in 0..50 {
        // The peer refuses a second initiation within 20 ms, or with an equal timestamp.
        thread::sleep(Duration::from_millis(40));
        let crash_and_start = || {
            // Every other start does not even wait for the old process to end.
            match round % 2 {
                0 => gateway.kill().unwrap(),
                _ => gateway.process().signal(Signal::KILL).unwrap(),
            }
            gateway.restart().unwrap();
        };
        during(|| background.send(b"under way").unwrap(), crash_and_start);
        network.setup.assert_paths(&gateway);
        network.warm_up(&gateway);
    }

    // The restarts have accumulated nothing that a single `down` would miss.
    network.down(&network.ours);
    gateway.process().finish().unwrap().success().unwrap();
    assert_nothing_is_left(&network, &before);
}

#[test]
fn down_ends_a_running_gateway_and_removes_everything() {
    let (network, mut gateway, before) = connect_after_snapshot(Setup::FAST);
    // A running gateway answers from any namespace.
    let command = network
        .far
        .host
        .run(binary(), ["down", network.ours.name.as_str()]);
    command.unwrap().success().unwrap();
    gateway.process().finish().unwrap().success().unwrap();
    assert_nothing_is_left(&network, &before);
}

#[test]
fn down_removes_what_a_stopped_gateway_left() {
    let (network, mut gateway, before) = connect_after_snapshot(Setup::FAST);
    gateway.terminate().unwrap().success().unwrap();
    assert_ne!(snapshot(&network.near.gateway), before);
    network.down(&network.ours);
    assert_nothing_is_left(&network, &before);
}

#[test]
fn down_removes_what_a_killed_gateway_left() {
    let (network, mut gateway, before) = connect_after_snapshot(Setup::FAST);
    gateway.kill().unwrap();
    network.down(&network.ours);
    // The kernel may detach the dead process's XDP programs a moment later.
    wait_until("XDP to go", || has_xdp(&network) == [false; 2]);
    assert_nothing_is_left(&network, &before);
}

#[test]
fn down_of_one_tunnel_leaves_the_other_running() {
    let network = Setup::FAST.network();
    let (second, second_site, _stock) = network.add_second_tunnel();
    let namespace = &network.near.gateway;
    let before = snapshot(namespace);
    let mut gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    network.warm_up(&gateway);

    network.down(&network.ours);
    assert!(gateway.status().is_err());
    assert!(namespace.link(network.ours.name.as_str()).is_err());
    let routes =
        ip(namespace, "-4 route show table all") + &ip(namespace, "-6 route show table all");
    for prefix in network.far.prefixes() {
        assert!(!routes.contains(&prefix.addr().to_string()), "{routes}");
    }
    // The far side still has a session, but nothing opens its packets.
    let closed = network.inbound(Family::V4);
    closed.send(b"too late").unwrap();
    wait_for_fast_path(&network.near, &second_site, || {
        gateway.status_of(&second.name).unwrap()
    });
    assert_eq!(closed.receive(Duration::from_millis(100)).unwrap(), None);

    network.down(&second);
    gateway.process().finish().unwrap().success().unwrap();
    assert_nothing_is_left(&network, &before);
}

#[test]
fn second_start_of_a_running_tunnel_fails_and_does_not_disturb_it() {
    let (network, gateway) = Setup::FAST.connect();
    let running = snapshot(&network.near.gateway);
    let text = network.ours.to_toml() + &Dataplane::AUTO.to_toml();
    let file = network.ours.name.write_config(&text).unwrap();
    let refusal = gateway.command(&["up", file.to_str().unwrap()]).unwrap();
    assert_eq!(refusal.status.code(), Some(1), "{refusal:?}");
    assert_eq!(snapshot(&network.near.gateway), running);
    network.warm_up(&gateway);
}

#[test]
fn bad_file_changes_nothing() {
    let network = Setup::FAST.network();
    let (second, _site, _stock) = network.add_second_tunnel();
    let namespace = &network.near.gateway;
    let first = network.ours.to_toml() + &Dataplane::AUTO.to_toml();
    let first = network.ours.name.write_config(&first).unwrap();
    let before = snapshot(namespace);

    let good = second.to_toml();
    let next_line = good.lines().count() + 1;
    let faults = [
        ("persistent_keepalve = 25", "persistent_keepalive"),
        ("preshared_key = \"c2hvcnQ=\"", "44"),
        ("persistent_keepalive = \"often\"", "persistent_keepalive"),
    ];
    for (fault, explanation) in faults {
        // The fault is in the last line of the last file, so all earlier lines could be applied.
        let last = second
            .name
            .write_config(&format!("{good}{fault}\n"))
            .unwrap();
        let arguments = ["up", first.to_str().unwrap(), last.to_str().unwrap()];
        let refusal = namespace.run(binary(), arguments).unwrap();
        assert_eq!(refusal.status.code(), Some(1), "{refusal:?}");
        let message = refusal.stderr.replace(second.name.as_str(), "");
        assert!(message.contains(&next_line.to_string()), "{refusal:?}");
        assert!(message.contains(explanation), "{refusal:?}");
        assert_nothing_is_left(&network, &before);
    }
}

#[test]
fn down_is_advised_only_for_a_tunnel_of_this_namespace() {
    let network = Setup::KERNEL.network();
    let words = network.write_conf("");
    let _gateway = network.launch(words.clone());
    for (namespace, is_here) in [(&network.near.gateway, true), (&network.far.host, false)] {
        let said = namespace.run(&words[0], &words[1..]).unwrap().stderr;
        assert_eq!(said.contains("tightwire down"), is_here, "{said}");
        assert_eq!(
            said.contains("another network namespace"),
            !is_here,
            "{said}"
        );
    }
}

#[test]
fn a_service_that_starts_straight_after_sigkill_gets_its_ports() {
    let network = Setup::FAST.network();
    let (name, folder) = (network.ours.name.as_str(), tempfile::tempdir().unwrap());
    let etc = folder.path().join("tightwire");
    std::fs::create_dir(&etc).unwrap();
    std::fs::write(etc.join(format!("{name}.toml")), network.ours.to_toml()).unwrap();
    std::fs::write(
        etc.join("dataplane.toml"),
        network.setup.dataplane.to_toml(),
    )
    .unwrap();
    // A private /run keeps this service apart from other tests' services.
    let script = r#"set -e; mount --bind "$0" /etc; mount -t tmpfs none /run
        for round in 1 2 3 4 5; do
            $1 service $2 & new=$!
            until $1 show $2 2>/dev/null; do kill -0 $new; sleep 0.05; done
            kill -9 $new
        done"#;
    let words = [
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        script,
    ];
    let rest = [
        folder.path().to_str().unwrap(),
        binary().to_str().unwrap(),
        name,
    ];
    let end = network
        .near
        .gateway
        .run("unshare", words.iter().chain(&rest))
        .unwrap();
    assert_eq!(
        end.stdout.matches(&format!("port {WAN}")).count(),
        5,
        "{end:?}"
    );
}

/// Routes are added many at a time, and Linux goes on with a batch after an error.
#[test]
fn a_route_in_the_way_of_a_later_batch_is_named_and_the_host_stays_as_it_was() {
    let mut network = Setup::KERNEL.network();
    let prefixes = (0..150).map(|number| format!("10.77.{number}.0/24").parse::<ipnet::IpNet>());
    (network.ours.peers[0].allowed_ips).extend(prefixes.map(Result::unwrap));
    for taken in [100, 103] {
        ip(
            &network.near.gateway,
            &format!("route add 10.77.{taken}.0/24 dev {LAN}"),
        );
    }
    let refusal = network.refusal();
    assert!(refusal.contains("route 10.77.100.0/24 into"), "{refusal}");
}

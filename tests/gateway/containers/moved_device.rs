//! A tunnel's device in another network namespace than its gateway and its UDP sockets.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tightwire_tests::checks::{assert_kernel, assert_streams, assert_streams_on_path, counted};
use tightwire_tests::network::{Family, Host, Namespace};
use tightwire_tests::operator::idle_peer;
use tightwire_tests::restart::{restart, without_loss};
use tightwire_tests::rig::{Network, Setup, ip, run, shell, snapshot};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Gateway, LeakDetector, binary, wait_for_log, wait_until};

use super::files_in_run;

/// The commands that give a container the tunnel's device.
fn hand_over(network: &Network, name: &str, container: &Namespace) -> String {
    let (path, inside) = (
        container.path(),
        format!("nsenter --net={} ip", container.path()),
    );
    let mut script = format!("ip link set {name} netns {path}; {inside} link set {name} up");
    for family in Family::BOTH {
        let (address, all) = (network.near.inside(family).address, family.everything());
        script += &format!("; {inside} address add {address} dev {name}");
        script += &format!("; {inside} route add {all} dev {name}");
    }
    script
}

fn move_device(network: &Network, from: &Namespace, to: &Namespace) {
    shell(from, &hand_over(network, network.ours.name.as_str(), to));
}

/// The container and the far host.
fn hosts(network: &Network, container: &Namespace, family: Family) -> (Host, Host) {
    let inside = Host {
        namespace: container.clone(),
        ..network.near.inside(family)
    };
    (inside, network.far.host(family))
}

fn show(network: &Network) -> Value {
    serde_json::from_str(&network.command("show", "--json").success().unwrap()).unwrap()
}

fn assert_carries(network: &Network, gateway: &Gateway, container: &Namespace) {
    wait_until("the move to be noticed", || {
        show(network)["device_moved"] == true
    });
    for family in Family::BOTH {
        let (inside, far) = hosts(network, container, family);
        Pipe::open(&inside, &far).unwrap().carry(b"hello").unwrap();
        let status = || gateway.status().unwrap();
        assert_kernel(counted(status, || assert_streams(&inside, &far)));
    }
}

fn has_device(namespace: &Namespace, network: &Network) -> bool {
    namespace.link(network.ours.name.as_str()).is_ok()
}

#[test]
fn it_works_through_a_reload_and_a_restart_and_is_fast_again_when_it_returns() {
    let (network, gateway) = Setup::ON_VETH.connect();
    let (home, name) = (&network.near.gateway, &network.ours.name);
    // The device's index is taken in the container, so it returns with another one.
    let container = Namespace::new().unwrap();
    let index = |namespace| {
        ip(namespace, &format!("link show {name}"))
            .split(':')
            .next()
            .unwrap()
            .to_owned()
    };
    let first_index = index(home);
    ip(
        &container,
        &format!("link add taken index {first_index} type bridge"),
    );
    move_device(&network, home, &container);
    assert_carries(&network, &gateway, &container);
    LeakDetector::new(&network).assert_no_leak(&network, "after the move");
    let status = show(&network);
    assert_eq!(status["health"]["healthy"], true, "{status}");

    // A decrypted packet belongs to the container, even if the gateway has a route for it.
    let (to_lan, far) = (network.inbound(Family::V4), network.far.host(Family::V4));
    to_lan.send(b"astray").unwrap();
    let (inside, _) = hosts(&network, &container, Family::V4);
    Pipe::open(&far, &inside).unwrap().carry(b"after").unwrap();
    assert_eq!(to_lan.receive(Duration::from_millis(50)).unwrap(), None);

    let in_container = snapshot(&container);
    let mut edited = network.ours.clone();
    edited.listen_port += 1;
    edited.peers.push(idle_peer("10.77.0.0/16"));
    network.reload(&edited);
    assert!(ip(home, "route").contains("unreachable 10.77.0.0/16"));
    assert_carries(&network, &gateway, &container);
    without_loss(&hosts(&network, &container, Family::V4), 500, || {
        restart(&gateway)
    });
    assert!(!has_device(home, &network));
    assert_eq!(snapshot(&container), in_container);
    ip(&container, &format!("link set {name} mtu 1300"));
    wait_until("the new MTU", || show(&network)["mtu"] == 1300);

    ip(
        &container,
        &format!("link set {name} netns {}", home.path()),
    );
    ip(home, &format!("link set {name} mtu 1420 up"));
    assert_ne!(index(home), first_index);
    wait_for_log(&gateway, "has its routes again");
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
}

#[test]
fn it_is_followed_under_a_new_name_into_a_third_namespace_and_ends_with_that() {
    let network = Setup::FAST.network();
    let (home, name) = (&network.near.gateway, &network.ours.name);
    run(
        home,
        "iptables -w -A OUTPUT -m conntrack --ctstate INVALID -j DROP",
    );
    let before = snapshot(home);
    let mut gateway = network.start();
    let (first, second) = (Namespace::new().unwrap(), Namespace::new().unwrap());
    move_device(&network, home, &first);
    assert_carries(&network, &gateway, &first);
    ip(&first, &format!("link set {name} down"));
    ip(&first, &format!("link set {name} name eth0"));
    shell(&first, &hand_over(&network, "eth0", &second));
    drop(first);
    run(&second, &format!("wg set {name} fwmark 7"));
    assert_carries(&network, &gateway, &second);

    drop(second);
    gateway.process().finish().unwrap().success().unwrap();
    LeakDetector::new(&network).assert_no_leak(&network, "after the namespace's end");
    network.down(&network.ours);
    assert_eq!((snapshot(home), files_in_run(name)), (before, vec![]));
}

#[test]
fn a_hook_that_moves_it_runs_again_after_a_crash_and_a_stop_deletes_it() {
    let (mut network, container) = (Setup::KERNEL.network(), Namespace::new().unwrap());
    network.allow_everything();
    let (home, name) = (&network.near.gateway, &network.ours.name);
    let (before, empty) = (snapshot(home), snapshot(&container));
    let hooks = format!(
        "SaveConfig = true\nPostUp = {}",
        hand_over(&network, "%i", &container)
    );
    let words = network.write_conf(&hooks);
    let mut gateway = network.launch(words.clone());
    assert_carries(&network, &gateway, &container);

    // The guards of a full tunnel cut its first namespace off, until the file says otherwise.
    let outside = format!("route get {}", network.far.outside(Family::V4).address);
    let warnings = gateway.status().unwrap().warnings.concat();
    assert!(warnings.contains("set `table` to off") && home.ip(&outside).is_err());
    network.write_conf(&format!("Table = off\n{hooks}"));
    network.command("reload", "").success().unwrap();
    assert_eq!(snapshot(home), before);
    assert_carries(&network, &gateway, &container);

    gateway.kill().unwrap();
    assert!(ip(&container, "route").contains(name.as_str()));
    gateway.restart().unwrap();
    assert_carries(&network, &gateway, &container);

    network.down(&network.ours);
    gateway.process().finish().unwrap().success().unwrap();
    assert_eq!((snapshot(home), snapshot(&container)), (before, empty));
    assert_eq!(files_in_run(name), [""; 0]);
    let saved = fs::read_to_string(&words[2]).unwrap();
    assert!(
        saved.contains(&network.ours.addresses[0].to_string()),
        "{saved}"
    );
}

#[test]
fn a_start_replaces_a_device_left_elsewhere_only_if_nothing_can_leak_there() {
    let (network, container) = (Setup::KERNEL.network(), Namespace::new().unwrap());
    let (home, name) = (&network.near.gateway, &network.ours.name);
    let mut gateway = network.start();
    // The stop follows at once, so the gateway may not have noticed the move.
    move_device(&network, home, &container);
    gateway.terminate().unwrap().success().unwrap();
    assert!(has_device(&container, &network));
    gateway.restart().unwrap();
    assert!(has_device(home, &network) && !has_device(&container, &network));

    // With a hook, a stop would delete a device that had not been moved.
    let mut with_hook = network.ours.clone();
    with_hook.options.push("post_up = [\"true\"]".into());
    network.reload(&with_hook);
    ip(&container, "link add eth0 up type bridge");
    for signal in [Signal::KILL, Signal::TERM] {
        move_device(&network, home, &container);
        assert_carries(&network, &gateway, &container);
        gateway.process().stop(signal).unwrap();
        let refusal = gateway.restart().unwrap_err().to_string();
        assert!(refusal.contains("could leave through eth0"), "{refusal}");
        assert!(has_device(&container, &network) && !has_device(home, &network));
        network.down(&network.ours);
        assert!(!has_device(&container, &network));
        assert_eq!(files_in_run(name), [""; 0]);
        gateway.restart().unwrap();
    }
}

#[test]
fn a_failed_start_deletes_the_device_that_its_hook_has_moved() {
    let (network, container) = (Setup::KERNEL.network(), Namespace::new().unwrap());
    let hook = format!("PostUp = ip link set %i netns {}; false", container.path());
    let end = network.run_command(&network.write_conf(&hook));
    assert!(end.stderr.contains("PostUp hook 1"), "{end:?}");
    assert!(!has_device(&container, &network));
}

#[test]
fn net_admin_is_enough_to_follow_it() {
    let (network, container) = (Setup::KERNEL.network(), Namespace::new().unwrap());
    let mut words = network.write_conf("");
    let only_net_admin = [
        "setpriv",
        "--bounding-set=-all,+net_admin",
        "--inh-caps=-all",
    ];
    words.splice(0..0, only_net_admin.map(Into::into));
    let gateway = network.launch(words);
    move_device(&network, &network.near.gateway, &container);
    assert_carries(&network, &gateway, &container);
    let down = container.run(binary(), ["down", network.ours.name.as_str()]);
    down.unwrap().success().unwrap();
    assert!(!has_device(&container, &network));
}

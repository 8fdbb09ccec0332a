//! The calls that Kilo and Liqo make on a userspace WireGuard, through the real wgctrl. The
//! controllers themselves do not run. Also the duties of a container's first process.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tightwire_tests::checks::{assert_fast, assert_streams, counted};
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::restart::{children, restart};
use tightwire_tests::rig::{Network, Setup, ip, run, snapshot, wait_for_fast_path};
use tightwire_tests::{Process, Status, binary, wait_until};

/// Returns as soon as the device exists, which is all that a controller waits for.
fn start(network: &Network, line: &str) -> Process {
    let mut command = Command::new(binary());
    command.args(line.split(' '));
    let mut process = network.near.gateway.spawn(command).unwrap();
    wait_until("the device", || {
        process.ensure_running().unwrap();
        network
            .near
            .gateway
            .link(network.ours.name.as_str())
            .is_ok()
    });
    process
}

/// Replaces all settings in one request, and reads them back. Kilo repeats the request, which ends
/// all sessions, for as long as the two differ.
fn configure(network: &Network, prefixes: &[String]) {
    let (ours, peer) = (&network.ours, &network.ours.peers[0]);
    let (name, endpoint) = (&ours.name, peer.endpoint.unwrap());
    let probe = |words: String| run(&network.near.gateway, &format!("wgctrl-probe {words}"));
    let key = ours.private_key.to_base64();
    let (peer_key, list) = (peer.public_key, prefixes.join(" "));
    probe(format!(
        "replace {name} {} 51820 {peer_key} {endpoint} {list}",
        *key
    ));
    let device: Value = serde_json::from_str(&probe(format!("get {name}"))).unwrap();
    assert_eq!(
        device["public_key"],
        ours.private_key.public_key().to_base64()
    );
    assert_eq!(
        (
            &device["listen_port"],
            device["peers"].as_array().unwrap().len()
        ),
        (&json!(51820), 1)
    );
    assert_eq!(device["peers"][0]["endpoint"], endpoint.to_string());
    let allowed: Vec<String> =
        serde_json::from_value(device["peers"][0]["allowed_ips"].clone()).unwrap();
    assert!(
        allowed.len() == prefixes.len() && prefixes.iter().all(|it| allowed.contains(it)),
        "{allowed:?}"
    );
}

#[test]
fn as_kilos_sidecar_it_is_fast_and_its_device_outlives_a_crash() {
    let network = Setup::FAST.network();
    let (node, name) = (&network.near.gateway, &network.ours.name);
    let (before, line) = (snapshot(node), format!("device {name} --ports {LAN},{WAN}"));
    let prefixes = Vec::from_iter(network.far.prefixes().iter().map(ToString::to_string));
    let mut sidecar = start(&network, &line);
    configure(&network, &prefixes);
    // Kilo keeps the device down until its node leads, and routes through the peer's address.
    ip(node, &format!("link set {name} down mtu 1400"));
    ip(node, &format!("link set {name} up"));
    for family in Family::BOTH {
        let (own, theirs) = (network.near.inside(family), network.far.inside(family));
        ip(node, &format!("address add {} dev {name}", own.address));
        let pods = network.far.lan_address(family, 0);
        ip(
            node,
            &format!("route add {pods} via {} dev {name} onlink", theirs.address),
        );
    }
    let assert_fast_path = || {
        wait_until("readiness", || {
            network.command("health", "").status.success()
        });
        let show = || network.command("show", "--json").success().unwrap();
        let status = || serde_json::from_str::<Status>(&show()).unwrap();
        network.establish();
        wait_for_fast_path(&network.near, &network.far, status);
        let (near, far) = network.hosts(Family::V4);
        assert_fast(counted(status, || assert_streams(&near, &far)));
    };
    assert_fast_path();
    network.command("restart", "").success().unwrap();
    assert_fast_path();
    assert!(
        sidecar.log().contains("restarted as version"),
        "{}",
        sidecar.log()
    );

    // Kilo looks up the device's index only once.
    let index_and_mtu = || {
        let links: Value =
            serde_json::from_str(&ip(node, &format!("-json link show {name}"))).unwrap();
        (links[0]["ifindex"].clone(), links[0]["mtu"].clone())
    };
    let first = index_and_mtu();
    sidecar.stop(Signal::KILL).unwrap();
    let mut sidecar = start(&network, &line);
    wait_until("the new sidecar", || {
        network.command("health", "").status.success()
    });
    configure(&network, &prefixes);
    assert_eq!(index_and_mtu(), first);
    assert_fast_path();
    sidecar.stop(Signal::TERM).unwrap().success().unwrap();
    assert_eq!(snapshot(node), before);
    assert!(!name.uapi_socket().exists());
}

#[test]
fn in_place_of_liqos_wireguard_go_it_answers_at_once_and_leaves_no_device() {
    let network = Setup::KERNEL.network();
    let (pod, name) = (&network.near.gateway, &network.ours.name);
    let mut process = start(&network, &format!("-f {name}"));
    assert!(name.uapi_socket().exists());
    configure(&network, &["0.0.0.0/0".into(), "::/0".into()]);
    network.change_tunnel_routes("add");
    network.establish();
    wait_until("readiness", || {
        network.command("health", "").status.success()
    });
    network.command("restart", "").success().unwrap();
    network.establish();

    // Liqo would not start the program again for a device that exists.
    process.stop(Signal::KILL).unwrap();
    wait_until("the device to go", || pod.link(name.as_str()).is_err());
}

#[test]
fn as_liqos_sidecar_a_file_without_a_key_gives_the_address_and_keeps_the_settings() {
    let network = Setup::KERNEL.network();
    let conf = network.conf("[Interface]\nTable = off\nMTU = 1340\nAddress = 169.254.18.2/30\n");
    let line = format!("up {}", conf.display());
    let mut sidecar = start(&network, &line);
    configure(&network, &["0.0.0.0/0".into(), "::/0".into()]);
    network.change_tunnel_routes("add");
    network.establish();
    sidecar.stop(Signal::KILL).unwrap();
    let _sidecar = start(&network, &line);
    wait_until("readiness", || {
        network.command("health", "").status.success()
    });
    network.establish();
}

#[test]
fn as_the_first_process_it_reaps_what_hooks_leave_behind_also_after_a_restart() {
    let network = Setup::KERNEL.network();
    let flag = network.ours.name.write_file("flag", "").unwrap();
    let hook = format!(
        "PostUp = while [ -e {} ]; do sleep 0.05; done &",
        flag.display()
    );
    let mut words = network.write_conf(&hook);
    words.splice(
        0..0,
        ["unshare", "--pid", "--mount-proc", "--kill-child"].map(Into::into),
    );
    let gateway = network.launch(words);
    let [first] = children(gateway.id())[..] else {
        panic!("`unshare` has one child")
    };
    restart(&gateway);
    assert_eq!(children(first as u32).len(), 1);
    std::fs::remove_file(flag).unwrap();
    wait_until("the orphan to be reaped", || {
        children(first as u32).is_empty()
    });
}

//! wg-quick's files under Tightwire, and Tightwire under wg-quick.

use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tightwire_testbed::network::{Family, LAN, WAN};
use tightwire_testbed::traffic::Pipe;
use tightwire_testbed::{Process, Status, wait_for};

use crate::operator::{shadow_program, stranger};
use crate::rig::{Network, Setup, binary, ip, run, snapshot, wait_for_fast_path};
use crate::traffic::assert_streams_on_path;

/// Starts `wg-quick up`, with Tightwire as its userspace implementation, on the setup's ports.
/// Those go into /etc/tightwire/SETTINGS.toml. Only one process can use `dataplane.toml`.
fn spawn_wg_quick(network: &Network, folder: &Path, conf: &Path, settings: &str) -> Process {
    let refuse = r#"case "$*" in *"type wireguard") exit 2;; esac; PATH=/usr/sbin:/usr/bin:/sbin:/bin exec ip "$@""#;
    let path = shadow_program(folder, "ip", refuse);
    // wg-quick looks for programs beside itself first. Its own /etc has the ports. `cat` ends only if
    // the gateway has let go of the pipe, and all processes end with this one.
    let script = r#"set -e; mount -t tmpfs none /sys/module; cp "$(command -v wg-quick)" "$3"
        mkdir "$3/tightwire"; echo "$2" > "$3/tightwire/$4.toml"; mount --bind "$3" /etc
        "$3/wg-quick" up "$1" 2>&1 | cat; echo finished; exec sleep 600"#;
    let mut command = Command::new("unshare");
    command.args([
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        script,
        "sh",
    ]);
    command
        .arg(conf)
        .arg(network.setup.dataplane.to_toml())
        .arg(folder)
        .arg(settings);
    command
        .env("PATH", path)
        .env("WG_QUICK_USERSPACE_IMPLEMENTATION", binary());
    network.near.gateway.spawn(command).unwrap()
}

fn wait_for_wg_quick(up: &mut Process) {
    wait_for("wg-quick", || {
        up.ensure_running()
            .map(|()| up.log().contains("finished").then_some(()))
    })
    .unwrap();
}

#[test]
fn no_packet_skips_the_nat_that_an_up_hook_adds() {
    for is_under_wg_quick in [true, false] {
        let (network, folder) = (Setup::FAST.network(), tempfile::tempdir().unwrap());
        let [waiting, go] = ["waiting", "go"].map(|name| folder.path().join(name));
        // Linux announces no change of a legacy table.
        let words = network.write_conf(&format!(
            "PostUp = touch {}; until [ -e {} ]; do sleep 0.01; done
             PostUp = iptables-legacy -w -t nat -A POSTROUTING -o %i -j MASQUERADE",
            waiting.display(),
            go.display()
        ));
        let while_the_hook_waits = || {
            wait_for("the hook", || Ok(waiting.exists().then_some(()))).unwrap();
            (0..20).for_each(|_| network.greet());
            std::fs::write(&go, "").unwrap();
        };
        let _running = thread::scope(|scope| {
            scope.spawn(while_the_hook_waits);
            if !is_under_wg_quick {
                return (Some(network.launch(words)), None);
            }
            let mut up = spawn_wg_quick(
                &network,
                folder.path(),
                words[2].as_ref(),
                network.ours.name.as_str(),
            );
            wait_for_wg_quick(&mut up);
            (None, Some(up))
        });
        let pipe = network.outbound(Family::V4);
        pipe.send(b"translated").unwrap();
        let (_, source) = pipe.sink.recv_from(&mut [0; 16]).unwrap();
        assert_eq!(source.ip(), network.near.inside(Family::V4).address);
        let shown = network.command("show", "--json").success().unwrap();
        let status: Status = serde_json::from_str(&shown).unwrap();
        assert_eq!((status.ports.len(), status.packets.fast.total()), (2, 0));
    }
}

#[test]
fn wg_quick_runs_tightwire_where_the_kernel_lacks_wireguard() {
    let mut network = Setup::FAST.network();
    network.ours.peers[0]
        .allowed_ips
        .retain(|it| it.addr().is_ipv6());
    network.ours.peers[0]
        .allowed_ips
        .push(Family::V4.everything());
    let (namespace, folder) = (&network.near.gateway, tempfile::tempdir().unwrap());
    let (before, conf) = (
        snapshot(namespace),
        network.conf(&network.ours.to_wg_quick("")),
    );
    let mut up = spawn_wg_quick(&network, folder.path(), &conf, "dataplane");
    wait_for_wg_quick(&mut up);

    let shown = || {
        network
            .command("show", "--json")
            .success()
            .unwrap_or_else(|it| panic!("{it}\n{}", up.log()))
    };
    let status = || serde_json::from_str::<Status>(&shown()).unwrap();
    assert_eq!(
        (status().ports.len(), &*network.wg("show", "fwmark")),
        (2, "0xca6c\n")
    );
    // wg-quick's rules for a full tunnel track connections.
    let names_them = || {
        Ok(status().ports[0]
            .reason()
            .contains("wg-quick-")
            .then_some(()))
    };
    wait_for("a port to name wg-quick's rules", names_them).unwrap();
    network.greet();
    run(namespace, "nft flush ruleset");
    wait_for_fast_path(&network.near, &network.far, status);
    assert!(network.command("reload", "").stderr.contains("wg syncconf"));

    run(namespace, &format!("wg-quick down {}", conf.display()));
    let name = &network.ours.name;
    wait_for("the gateway to end", || {
        Ok((!name.control_socket().exists()).then_some(()))
    })
    .unwrap();
    assert!(!name.uapi_socket().exists());
    assert_eq!(snapshot(namespace), before);
}

#[test]
fn a_full_tunnel_from_a_conf_is_fast_on_automatic_ports_and_shields_its_addresses() {
    let mut network = Setup::FAST.network();
    network.allow_everything();
    // XDP cannot follow the rules past it.
    ip(&network.near.gateway, "-6 route del default");
    let mut words = network.write_conf("");
    words.splice(3.., ["--ports".into(), "auto".into()]);
    let mut gateway = network.launch(words);
    let ports = gateway.status().unwrap().ports;
    assert_eq!(Vec::from_iter(ports.iter().map(|it| &*it.name)), [LAN, WAN]);
    network.warm_up(&gateway);
    for family in Family::BOTH {
        assert_streams_on_path(&network, &gateway, family);
        let inside = network.near.inside(family);
        Pipe::open(&network.far.host(family), &inside)
            .unwrap()
            .carry(b"through")
            .unwrap();
        let probe = Pipe::open(&network.near.host(family), &inside).unwrap();
        probe.send(b"around").unwrap();
        assert_eq!(probe.receive(Duration::from_millis(200)).unwrap(), None);
    }
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(run(&network.near.gateway, "nft list tables"), "");
}

#[test]
fn an_equal_prefix_is_reported_with_both_peers_and_the_longest_of_nested_ones_wins() {
    let mut network = Setup::FAST.network();
    let lan = network.far.lan_address(Family::V4, 0);
    let (loser, wide) = (stranger(&lan.to_string()), stranger("198.51.0.0/16"));
    network.ours.peers.splice(0..0, [loser.clone(), wide]);
    let mut gateway = network.launch(network.write_conf(""));
    network.warm_up(&gateway);
    let log = gateway.process().log();
    let names_both = |line: &str| {
        line.contains(&loser.public_key.to_base64()) && line.contains(&network.far_key())
    };
    assert!(log.lines().any(names_both), "{log}");
    assert!(gateway.status().unwrap().peers[0].allowed_ips.is_empty());
}

#[test]
fn doctor_finds_the_sites_own_network_among_the_allowed_ips() {
    let mut network = Setup::KERNEL.network();
    network.ours.peers.push(stranger(
        &network.near.lan_address(Family::V4, 0).to_string(),
    ));
    let conf = network.conf(&network.ours.to_wg_quick(""));
    let report = network
        .near
        .gateway
        .run(binary(), ["doctor", conf.to_str().unwrap()])
        .unwrap();
    assert!(
        report.status.code() == Some(1) && report.stdout.contains("this site's own network"),
        "{report:?}"
    );
}

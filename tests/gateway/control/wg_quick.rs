//! wg-quick's files under Tightwire, and Tightwire under wg-quick.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::{Family, LAN, Nic, Veth, WAN};
use tightwire_tests::operator::{from_debian, idle_peer, mock_program, recording_hooks};
use tightwire_tests::rig::{Network, Setup, run, snapshot, wait_for_fast_path};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{
    LeakDetector, Process, Status, binary, run_time_limit, wait_for, wait_for_no_carrier,
    wait_until, wait_up_to,
};

/// A stand-in for `ip` on a kernel that lacks WireGuard.
const IP_WITHOUT_WIREGUARD: &str = r#"case "$*" in *"type wireguard") exit 2;; esac; PATH=/usr/sbin:/usr/bin:/sbin:/bin exec ip "$@""#;

/// Starts `wg-quick up` with Tightwire as its userspace implementation. The setup's ports go into
/// /etc/tightwire/SETTINGS.toml, because only one process can use `dataplane.toml`.
fn spawn_wg_quick(network: &Network, folder: &Path, conf: &Path, settings: &str) -> Process {
    let path = mock_program(folder, "ip", IP_WITHOUT_WIREGUARD);
    // wg-quick looks for programs in its own directory first. A private /etc holds the ports. `cat`
    // exits only if the gateway has closed the pipe. Killing `unshare` kills all the processes.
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
            wait_until("the hook", || waiting.exists());
            (0..20).for_each(|_| network.establish());
            fs::write(&go, "").unwrap();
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
    network.allow_all_ipv4();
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
    wait_until("wg-quick's rules to be noticed", || status().offload.active);
    network.establish();
    run(namespace, "nft flush ruleset");
    wait_for_fast_path(&network.near, &network.far, status);
    assert!(network.command("reload", "").stderr.contains("wg syncconf"));

    let peer = |line: &str| {
        let (name, conf) = (&network.ours.name, conf.display());
        let line = format!("peer {line} --file {conf}").replace("NAME", name.as_str());
        namespace.run(binary(), line.split(' ')).unwrap()
    };
    let added = peer("add NAME a --address 10.77.0.2 --preshared-key --endpoint hub.example");
    assert!(
        added.stderr.contains("10.77.0.2/32 has no route"),
        "{added:?}"
    );
    peer(&format!("remove NAME {}", network.far_key()))
        .success()
        .unwrap();
    let left = network.wg("show", "dump");
    assert!(
        left.contains("10.77.0.2/32") && !left.contains(&network.far_key()),
        "{left}"
    );
    let preshared_key = added
        .stdout
        .lines()
        .find_map(|it| it.strip_prefix("PresharedKey = "));
    assert!(left.contains(preshared_key.unwrap()));
    // wg-quick removes its rules only while a peer has a default route.
    network.wg(
        "set",
        &format!("peer {} allowed-ips 0.0.0.0/0", network.far_key()),
    );

    run(namespace, &format!("wg-quick down {}", conf.display()));
    let name = &network.ours.name;
    wait_until("the gateway to end", || !name.control_socket().exists());
    assert!(!name.uapi_socket().exists());
    assert_eq!(snapshot(namespace), before);
}

#[test]
fn a_full_tunnel_from_a_conf_is_fast_on_automatic_ports_and_shields_its_addresses() {
    let mut network = Setup::FAST.network();
    network.allow_everything();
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
    let (loser, wide) = (idle_peer(&lan.to_string()), idle_peer("198.51.0.0/16"));
    network.ours.peers.splice(0..0, [loser.clone(), wide]);
    let gateway = network.launch(network.write_conf(""));
    network.warm_up(&gateway);
    let log = gateway.log();
    let names_both = |line: &str| {
        line.contains(&loser.public_key.to_base64()) && line.contains(&network.far_key())
    };
    assert!(log.lines().any(names_both), "{log}");
    assert!(gateway.status().unwrap().peers[0].allowed_ips.is_empty());
}

#[test]
fn doctor_finds_the_sites_own_network_among_the_allowed_ips() {
    let mut network = Setup::KERNEL.network();
    network.ours.peers.push(idle_peer(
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

/// Runs a script with the newest `wg` and `wg-quick` first in `PATH`, and `$conf` set. wg-quick
/// falls back to `implementation`. /etc holds only Debian's interface order for resolvconf, and a
/// mock `resolvconf` records its calls in `$notes`. Dropping the result kills what the script
/// started.
fn with_newest_tools(
    network: &Network,
    folder: &Path,
    implementation: &Path,
    script: &str,
) -> Process {
    mock_program(folder, "ip", IP_WITHOUT_WIREGUARD);
    let path = mock_program(
        folder,
        "resolvectl",
        r#"{ echo "resolvconf $*"; cat; } >> "$notes""#,
    );
    symlink("resolvectl", folder.join("resolvconf")).unwrap();
    fs::create_dir(folder.join("resolvconf.d")).unwrap();
    fs::write(folder.join("resolvconf.d/interface-order"), "tun*\n").unwrap();
    let script = format!(
        r#"set -e; mount -t tmpfs none /sys/module; mount -t tmpfs none /etc; cp -r "$0/resolvconf.d" /etc/resolvconf
        {script}
        echo finished; exec sleep 600"#
    );
    let tools = from_debian("testing", "wg-quick").with_file_name("");
    let mut command = Command::new("unshare");
    command.args("--mount --pid --fork --kill-child --mount-proc bash -c".split(' '));
    command.arg(script).arg(folder);
    command.env("PATH", format!("{}:{path}", tools.display()));
    command.env(
        "conf",
        network
            .ours
            .name
            .write_file("x", "")
            .unwrap()
            .with_extension("conf"),
    );
    command.env("notes", folder.join("notes"));
    command.env("WG_QUICK_USERSPACE_IMPLEMENTATION", implementation);
    let mut process = network.near.gateway.spawn(command).unwrap();
    let has_finished = || {
        process.ensure_running()?;
        Ok(process.log().contains("finished").then_some(()))
    };
    wait_up_to(run_time_limit(), "the script", has_finished)
        .unwrap_or_else(|it| panic!("{it:#}\n{}", process.log()));
    process
}

/// Each line exercises a change in wg-quick since Debian 12, or records the tunnel's state. No
/// prefix has a `-`, which Debian's wireguard-go refuses. wireguard-go's link-local route is
/// ignored.
const NEWEST_CONF: &str = r#"[Interface]
Address = 100.99.0.1/24, fd99::1/64
ListenPort = 4000
DNS = 192.0.2.53, corp.example
PreUp = wg set %i private-key <(echo OWN_KEY) listen-port 3000 fwmark 77
PreUp = wg set %i peer FIRST_KEY allowed-ips 10.1.0.0/16,10.2.0.0/16 persistent-keepalive 900
PreUp = wg set %i peer SECOND_KEY allowed-ips 10.3.0.0/16 preshared-key <(echo OWN_KEY)
PreUp = echo 2 > /proc/sys/net/ipv4/conf/%i/rp_filter; echo 9 > /proc/sys/net/ipv6/conf/%i/hop_limit
PreUp = { echo "PreUp #1 ${#INTERFACE}"; ip -oneline link show %i up; wg show %i public-key; wg show %i allowed-ips | sort; } >> $notes # a comment
PostUp = { echo PostUp; cat /proc/sys/net/ipv4/conf/%i/rp_filter /proc/sys/net/ipv6/conf/%i/hop_limit; } >> $notes
PostUp = ip link show %i | grep -o 'mtu [0-9]*' >> $notes
PostUp = for it in public-key listen-port fwmark allowed-ips endpoints preshared-keys persistent-keepalive; do wg show %i $it | sort; done >> $notes
PostUp = { ip route show table all dev %i type unicast | grep -v ^fe80 | sed -E 's/ (proto|scope) [^ ]+//g'; ip rule | sed -E 's/ (suppress_ifgroup|proto) .*//'; } | sort >> $notes
PostUp = wg set %i peer FIRST_KEY allowed-ips +10.7.0.0/16; wg show %i allowed-ips | sort >> $notes
PostUp = wg syncconf %i <(wg-quick strip $conf); wg show %i preshared-keys | sort >> $notes
PreDown = echo 'PreDown #' >> $notes
PostDown = ip link show %i 2>/dev/null || echo PostDown >> $notes

[Peer]
PublicKey = SECOND_KEY
Endpoint = NARROW:9
AllowedIPs = 10.2.0.0/16, 0.0.0.0/0

[Peer]
PublicKey = THIRD_KEY
Endpoint = WIDE:9
AllowedIPs = +10.4.0.0/16
"#;

#[test]
fn a_conf_has_the_same_effects_as_under_the_newest_wg_quick() {
    let network = Setup::KERNEL.on(Nic::Veth(Veth::WIRE)).network();
    let (near, far) = (
        network.near.host(Family::V4).address,
        network.far.outside(Family::V4).address,
    );
    network.set_lan_mtu(1400);
    let mut text = NEWEST_CONF.replace("OWN_KEY", &network.ours.private_key.to_base64());
    for key in ["FIRST_KEY", "SECOND_KEY", "THIRD_KEY"] {
        text = text.replace(key, &idle_peer("::/0").public_key.to_base64());
    }
    network.conf(
        &text
            .replace("NARROW", &near.to_string())
            .replace("WIDE", &far.to_string()),
    );

    let (program, name) = (binary().display(), &network.ours.name);
    let ours = format!(
        "{program} up $conf & until {program} show {name} >/dev/null 2>&1; do kill -0 $!; sleep 0.05; done
         {program} down {name}; wait $!"
    );
    let [ours, theirs] = [&ours, "wg-quick up $conf; wg-quick down $conf"].map(|script| {
        let folder = tempfile::tempdir().unwrap();
        let _process =
            with_newest_tools(&network, folder.path(), Path::new("wireguard-go"), script);
        fs::read_to_string(folder.path().join("notes")).unwrap()
    });
    assert!(
        theirs.contains("mtu 1320") && theirs.ends_with("PostDown\n"),
        "{theirs}"
    );
    assert!(ours == theirs, "ours:\n{ours}\nwg-quick's:\n{theirs}");
}

#[test]
fn wg_quick_down_runs_the_hooks_once_and_the_tunnel_stays_down() {
    let mut network = Setup::KERNEL.network();
    network.allow_everything();
    let (namespace, (hooks, notes)) = (&network.near.gateway, recording_hooks(&network));
    let before = snapshot(namespace);
    // This hook fails if it runs twice.
    let hooks = hooks + "PostUp = ip rule add lookup 99\nPostDown = ip rule delete lookup 99\n";
    for (suite, table) in [("bookworm", "auto"), ("testing", "auto"), ("testing", "77")] {
        let words = network.write_conf(&format!("Table = {table}\n{hooks}"));
        let (conf, mut gateway) = (words[2].clone(), network.launch(words));
        assert_eq!(notes(), "PreUp+ PostUp+ ");
        let down = namespace.run(from_debian(suite, "wg-quick"), ["down".into(), conf]);
        down.unwrap().success().unwrap();
        gateway.process().finish().unwrap().success().unwrap();
        assert_eq!(notes(), "PreDown+ PostDown- ");
        assert_eq!(snapshot(namespace), before);
    }
}

#[test]
fn nothing_leaks_when_the_gateway_crashes_under_wg_quick() {
    let network = Setup::KERNEL.network();
    let (before, folder) = (
        snapshot(&network.near.gateway),
        tempfile::tempdir().unwrap(),
    );
    network.conf(&network.ours.to_wg_quick(""));
    let process = with_newest_tools(&network, folder.path(), binary(), "wg-quick up $conf");
    network.establish();
    let detector = LeakDetector::new(&network);
    drop(process);
    wait_for_no_carrier(&network);
    detector.assert_no_leak(&network, "after the crash");
    network.down(&network.ours);
    assert_eq!(snapshot(&network.near.gateway), before);
}

#[test]
fn a_conf_without_routes_is_told_that_nothing_is_guarded() {
    let network = Setup::KERNEL.network();
    let gateway = network.launch(network.write_conf("Table = off"));
    assert!(gateway.log().contains("guards nothing"));
}

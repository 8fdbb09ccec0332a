//! `tightwire restart`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tightwire_tests::checks::{assert_all_on_path, assert_streams_on_path};
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::offload::Protocol::{Tcp, Udp};
use tightwire_tests::offload::{Connection, conntrack, flow_of, wait_for_offload};
use tightwire_tests::operator::{idle_peer, mock_program, recording_hooks};
use tightwire_tests::restart::{Installation, children, restart, without_loss};
use tightwire_tests::rig::{
    DATA, Initiator, Network, Setup, exclusive_cpus, ip, message_type, snapshot, wait_for_status,
};
use tightwire_tests::{Gateway, Status, binary, wait_for, wait_for_log, wait_until};

const PER_SECOND: u32 = 2000;

fn handshake_messages(status: &Status) -> u64 {
    status.handshakes.initiations_sent + status.handshakes.initiations_received
}

/// Restarts under traffic in both directions, and uses the connections after each restart.
fn assert_unnoticed(network: &Network, gateway: &Gateway, restarts: usize, open: &[Connection]) {
    let before = gateway.status().unwrap();
    let flows = without_loss(&network.hosts(Family::V4), PER_SECOND, || {
        for _ in 0..restarts {
            restart(gateway);
            open.iter().for_each(Connection::exchange);
        }
    });
    let sent: u64 = flows.iter().map(|it| it.tally.delivered).sum();
    let after = wait_for_status(gateway, "every packet to be counted", |status| {
        let moved = status.packets.since(before.packets);
        moved.fast.total() + moved.kernel.total() >= sent
    });
    assert_eq!(handshake_messages(&after), handshake_messages(&before));
    assert_eq!(after.drops_since(&before), [].into());
    assert!(after.peers[0].rx_bytes - before.peers[0].rx_bytes > 64 * flows[1].tally.delivered);
}

fn restarts_on_the_fast_path(count: usize) {
    let (network, gateway) = Setup::FAST.connect();
    let open_files = || {
        fs::read_dir(format!("/proc/{}/fd", gateway.id()))
            .unwrap()
            .count()
    };
    let before = open_files();
    assert_unnoticed(&network, &gateway, count, &[]);
    assert!(children(gateway.id()).is_empty());
    wait_until("no descriptor to be left over", || open_files() <= before);
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
}

fn restarts_behind_masquerade(count: usize) {
    let (network, gateway) = Setup::FAST.connect_stateful();
    let (near, far) = network.hosts(Family::V4);
    let connections = [Tcp.connect(&far, &near), Udp.connect(&near, &far)];
    let entry = || {
        conntrack::entry(&network, Tcp, connections[0].source)
            .unwrap()
            .id
    };
    let (flows, id) = (
        connections
            .each_ref()
            .map(|it| wait_for_offload(&gateway, it)),
        entry(),
    );
    restart(&gateway);
    // The flows are back before they have sent another packet.
    for (connection, old) in connections.iter().zip(flows) {
        let new = wait_for("the flow", || Ok(flow_of(&gateway, connection))).unwrap();
        assert!(new.original.packets >= old.original.packets, "{new:?}");
    }
    assert_unnoticed(&network, &gateway, count, &connections);
    connections
        .iter()
        .for_each(|it| _ = wait_for_offload(&gateway, it));
    assert_eq!(entry(), id);
}

#[test]
fn restarts_lose_no_packet_and_need_no_handshake() {
    let _exclusive = exclusive_cpus();
    restarts_on_the_fast_path(5);
    restarts_behind_masquerade(5);
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn fifty_restarts_lose_no_packet_and_need_no_handshake() {
    restarts_on_the_fast_path(50);
    restarts_behind_masquerade(50);
}

#[test]
fn a_message_from_before_a_restart_is_still_a_replay_in_every_design() {
    for threading in ["pipeline", "rss"] {
        let (network, gateway) = Setup::FAST.with_threading(threading).connect();
        let (tap, pipe) = (network.wan_tap(), network.inbound(Family::V4));
        pipe.carry(b"once").unwrap();
        let ours = network.near.outside(Family::V4).address;
        let message = tap.find(|it| it.destination.ip() == ours && message_type(it) == Some(DATA));
        assert_unnoticed(&network, &gateway, 1, &[]);
        tap.inject(&message.unwrap()).unwrap();
        wait_for_status(&gateway, "the replay", |it| it.drops["replay"] == 1);
    }
}

#[test]
fn the_host_the_changes_through_wg_and_the_xdp_links_stay_and_no_hook_runs() {
    let mut network = Setup::FAST.initiated_by(Initiator::Stock).network();
    network.allow_all_ipv4();
    let revoked = idle_peer("2001:db8:77::/48");
    network.ours.peers.push(revoked.clone());
    let (hooks, ran) = recording_hooks(&network);
    let mut gateway = network.launch(network.write_conf(&hooks));
    network.warm_up(&gateway);
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let (revoked, added) = (revoked.public_key, idle_peer("::/0").public_key);
    let peer = format!("peer {added} allowed-ips 10.2.0.0/16 endpoint 203.0.113.200:9");
    network.wg(
        "set",
        &format!("listen-port 40000 peer {revoked} remove {peer}"),
    );
    ip(namespace, &format!("link set {name} mtu 1400"));
    network.outbound(Family::V4).carry(b"new port").unwrap();

    let links = || {
        let infos = fs::read_dir(format!("/proc/{}/fdinfo", gateway.id())).unwrap();
        let infos = infos.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok());
        let id = |info: String| {
            let (_, rest) = info.split_once("link_type:\txdp\nlink_id:")?;
            Some(rest.lines().next()?.to_owned())
        };
        let ids = BTreeSet::from_iter(infos.filter_map(id));
        assert_eq!(ids.len(), 2);
        ids
    };
    // The program's number in `ip link` is the one thing that changes.
    let host = || {
        let lines = snapshot(namespace);
        let words = lines.split(' ').filter(|it| !it.starts_with("xdp"));
        let handshakes = network.wg("show", "latest-handshakes");
        words.collect::<String>() + &network.wg("showconf", "") + &handshakes
    };
    let process =
        || ["cmdline", "comm"].map(|it| fs::read(format!("/proc/{}/{it}", gateway.id())).unwrap());
    let (before, status, _) = (
        (host(), links(), process()),
        gateway.status().unwrap(),
        ran(),
    );
    restart(&gateway);
    assert_eq!((host(), links(), process()), before);
    let after = gateway.status().unwrap();
    for port in [LAN, WAN] {
        let received = |status: &Status| status.port(port).unwrap().rx_packets.iter().sum::<u64>();
        assert!(received(&after) >= received(&status) && received(&status) > 0);
    }
    assert_eq!(ran(), "");
    network.warm_up(&gateway);

    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(ran(), "PreDown+ PostDown- ");
    assert!(!name.control_socket().exists() && !name.uapi_socket().exists());
}

fn start_installed(network: &Network, installation: &Installation) -> Gateway {
    let text = network.ours.to_toml() + &network.setup.dataplane.to_toml();
    let file = network.ours.name.write_config(&text).unwrap();
    let gateway = network.launch(vec![installation.path().into(), "up".into(), file.into()]);
    network.warm_up(&gateway);
    gateway
}

#[test]
fn a_bad_program_or_file_leaves_the_old_program_running() {
    let (network, installation) = (Setup::FAST.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    let refusal = |cause: &str| {
        let refusal = network.command("restart", "");
        assert!(
            refusal.status.code() == Some(1) && refusal.stderr.contains(cause),
            "{refusal:?}"
        );
    };
    let _taken = (network.near.gateway).enter(|| Ok(std::net::UdpSocket::bind("0.0.0.0:7777")?));
    without_loss(&network.hosts(Family::V4), PER_SECOND, || {
        installation.install(Path::new("/bin/false"));
        refusal("has ended without taking over (exit status: 1)");
        installation.install(Path::new("/nonexistent"));
        refusal("No such file");
        installation.install(binary());
        let (good, name) = (network.ours.to_toml(), &network.ours.name);
        let lan = network.near.lan_address(Family::V4, 0).to_string();
        let far = network.far.lan_address(Family::V4, 0).to_string();
        for (text, cause) in [
            (format!("{good}colour = 1"), "colour"),
            (
                format!("{good}[dataplane]\nports = ['absent']"),
                "no device named absent",
            ),
            (
                format!("{good}[metrics]\nlisten = '192.0.2.222:9586'"),
                "serve metrics",
            ),
            (
                good.replace("listen_port = 51820", "listen_port = 7777"),
                "UDP port 7777",
            ),
            (good.replace(&far, &lan), "the route in the way"),
            ("[dataplane]".into(), "no file has a tunnel named"),
        ] {
            name.write_config(&text).unwrap();
            refusal(cause);
        }
    });
    assert!(!gateway.log().contains("restarted as"));
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    network.wg("set", "fwmark 5");
    assert_streams_on_path(&network, &gateway, Family::V4);
}

#[test]
fn the_installed_program_takes_over_and_applies_the_edits_of_the_file() {
    let (network, installation) = (Setup::FAST.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    let folder = tempfile::tempdir().unwrap();
    let script = format!("export RELEASE=next; exec {} \"$@\"", binary().display());
    mock_program(folder.path(), "next", &script);
    installation.install(&folder.path().join("next"));
    let mut next = network.ours.clone();
    next.listen_port = 40000;
    next.peers.push(idle_peer("10.77.0.0/16"));
    network.rewrite(&next);
    restart(&gateway);

    let environment = fs::read_to_string(format!("/proc/{}/environ", gateway.id())).unwrap();
    assert!(environment.contains("RELEASE=next"));
    let routes = ip(&network.near.gateway, "route show 10.77.0.0/16");
    assert!(
        routes.contains(next.name.as_str()) && routes.contains("unreachable"),
        "{routes}"
    );
    network.warm_up(&gateway);
    let status = gateway.status().unwrap();
    assert_eq!(
        (
            status.listen_port,
            status.peers.len(),
            status.handshakes.completed
        ),
        (40000, 2, 1)
    );
}

#[test]
fn a_stand_in_that_dies_with_the_sessions_costs_one_handshake() {
    let setup = Setup::FAST.initiated_by(Initiator::Stock);
    let (network, installation) = (setup.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    // This program says that it is prepared, and ends when the sessions begin to arrive.
    let folder = tempfile::tempdir().unwrap();
    let script = r#"printf '\013\0\0\0\0\0\0\0{"Ok":null}' >&0; head -c 1 >/dev/null"#;
    mock_program(folder.path(), "dying", script);
    installation.install(&folder.path().join("dying"));
    let refusal = network.command("restart", "");
    assert!(
        refusal.stderr.contains("has not taken the sessions"),
        "{refusal:?}"
    );
    wait_for_status(&gateway, "a handshake", |it| it.handshakes.completed == 2);
    network.warm_up(&gateway);

    // This one holds up the process's new program until the test has killed the real stand-in.
    let [first, go] = ["first", "go"].map(|it| folder.path().join(it));
    let script = format!(
        "mkdir {} 2>/dev/null || {{ echo waiting >&2; until [ -e {} ]; do sleep 0.01; done; }}\nexec {} \"$@\"",
        first.display(),
        go.display(),
        binary().display()
    );
    mock_program(folder.path(), "slow", &script);
    installation.install(&folder.path().join("slow"));
    let restarted = thread::scope(|scope| {
        let restarted = scope.spawn(|| network.command("restart", ""));
        wait_for_log(&gateway, "waiting");
        network
            .outbound(Family::V4)
            .carry(b"by the stand-in")
            .unwrap();
        let is_stand_in =
            |id: &i32| fs::read(format!("/proc/{id}/comm")).is_ok_and(|it| it == b"stand-in\n");
        let stand_in = children(gateway.id())
            .into_iter()
            .find(is_stand_in)
            .unwrap();
        kill_process(Pid::from_raw(stand_in).unwrap(), Signal::KILL).unwrap();
        fs::write(go, "").unwrap();
        restarted.join().unwrap()
    });
    assert!(
        restarted.stderr.contains("as after a crash"),
        "{restarted:?}"
    );
    wait_for_status(&gateway, "a handshake", |it| it.handshakes.completed == 1);
    network.warm_up(&gateway);
}

#[test]
fn a_signal_during_a_restart_is_not_lost() {
    let (network, installation) = (Setup::KERNEL.network(), Installation::of(binary()));
    let mut gateway = start_installed(&network, &installation);
    // Only the process's new program has the process's ID. dash would unblock the signal.
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "#!/usr/bin/perl\nkill 'TERM', $$ if $$ == {}; exec '{}', @ARGV",
        gateway.id(),
        binary().display()
    );
    mock_program(folder.path(), "signalled", "");
    fs::write(folder.path().join("signalled"), script).unwrap();
    installation.install(&folder.path().join("signalled"));
    restart(&gateway);
    let log = gateway.process().finish().unwrap();
    assert!(
        log.status.success() && log.stderr.contains("has stopped"),
        "{log:?}"
    );
}

#[test]
fn clients_are_served_throughout_and_no_change_through_wg_is_lost() {
    let (network, gateway) = Setup::FAST.connect();
    let added = thread::scope(|scope| {
        let restarts = scope.spawn(|| (0..3).for_each(|_| restart(&gateway)));
        let mut added = 0;
        while !restarts.is_finished() {
            network.wg("set", &format!("peer {}", idle_peer("::/0").public_key));
            gateway.status().unwrap();
            added += 1;
        }
        added
    });
    assert_eq!(gateway.status().unwrap().peers.len(), 1 + added);
}

#[test]
fn a_containers_first_process_restarts_with_few_capabilities() {
    let network = Setup::FAST.network();
    let held = "-all,+net_admin,+net_raw,+ipc_lock,+perfmon,+bpf";
    let line = format!(
        "unshare --pid --fork --kill-child --mount-proc setpriv --no-new-privs --bounding-set={held}"
    );
    let words = line
        .split(' ')
        .map(OsString::from)
        .chain(network.write_conf(""));
    let gateway = network.launch(words.collect());
    network.warm_up(&gateway);
    let [first] = children(gateway.id())[..] else {
        panic!("unshare has one child");
    };
    let privileges = || {
        let status = fs::read_to_string(format!("/proc/{first}/status")).unwrap();
        let is_kept = |line: &&str| {
            ["Cap", "Seccomp", "NSpid"]
                .iter()
                .any(|it| line.starts_with(it))
        };
        status.lines().filter(is_kept).collect::<String>()
    };
    let before = privileges();
    assert_unnoticed(&network, &gateway, 2, &[]);
    assert_eq!(privileges(), before);
    network.warm_up(&gateway);
    assert_all_on_path(network.setup, &gateway, 1, || {
        network.outbound(Family::V4).carry(b"fast").unwrap();
    });
}

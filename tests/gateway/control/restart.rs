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
use tightwire_tests::restart::{
    Installation, Sender, children, restart, without_loss, without_loss_from,
};
use tightwire_tests::rig::{
    DATA, Initiator, Network, Setup, exclusive_cpus, ip, message_type, run, snapshot,
    wait_for_status,
};
use tightwire_tests::{Dataplane, Gateway, Status, binary, wait_for, wait_for_log, wait_until};

const PER_SECOND: u32 = 2000;

/// A number of restarts, and who sends meanwhile.
type Series = (usize, Sender);

fn handshake_messages(status: &Status) -> u64 {
    status.handshakes.initiations_sent + status.handshakes.initiations_received
}

/// Restarts under traffic in both directions, and uses the connections after each restart.
fn assert_unnoticed(
    network: &Network,
    gateway: &Gateway,
    (restarts, sender): Series,
    open: &[Connection],
) {
    let before = gateway.status().unwrap();
    let flows = without_loss_from(sender, &network.hosts(Family::V4), PER_SECOND, || {
        for _ in 0..restarts {
            restart(gateway);
            open.iter().for_each(Connection::exchange);
        }
    });
    if sender == Sender::OpenLoop {
        let least = u64::from(PER_SECOND) * 99 / 100;
        assert!(flows.iter().all(|it| it.per_second >= least), "{flows:?}");
    }
    let sent: u64 = flows.iter().map(|it| it.tally.delivered).sum();
    let after = wait_for_status(gateway, "every packet to be counted", |status| {
        let moved = status.packets.since(before.packets);
        moved.fast.total() + moved.kernel.total() >= sent
    });
    assert_eq!(handshake_messages(&after), handshake_messages(&before));
    assert_eq!(after.drops_since(&before), [].into());
    assert!(after.peers[0].rx_bytes - before.peers[0].rx_bytes > 64 * flows[1].tally.delivered);
}

fn open_files(gateway: &Gateway) -> usize {
    let folder = format!("/proc/{}/fd", gateway.id());
    fs::read_dir(folder).unwrap().count()
}

fn restarts_on_the_fast_path(series: Series) {
    let (network, gateway) = Setup::ON_VETH.connect();
    let before = open_files(&gateway);
    assert_unnoticed(&network, &gateway, series, &[]);
    assert!(children(gateway.id()).is_empty());
    wait_until("no descriptor to be left over", || {
        open_files(&gateway) <= before
    });
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
}

fn restarts_behind_masquerade(series: Series) {
    let (network, gateway) = Setup::ON_VETH.connect_stateful();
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
    assert_unnoticed(&network, &gateway, series, &connections);
    connections
        .iter()
        .for_each(|it| _ = wait_for_offload(&gateway, it));
    assert_eq!(entry(), id);
}

#[test]
fn restarts_lose_no_packet_and_need_no_handshake() {
    let _exclusive = exclusive_cpus();
    restarts_on_the_fast_path((5, Sender::Windowed));
    restarts_behind_masquerade((5, Sender::Windowed));
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn fifty_restarts_lose_no_packet_and_need_no_handshake() {
    restarts_on_the_fast_path((50, Sender::OpenLoop));
    restarts_behind_masquerade((50, Sender::OpenLoop));
}

#[test]
fn a_message_from_before_a_restart_is_still_a_replay_in_every_design() {
    for threading in ["pipeline", "rss"] {
        let (network, gateway) = Setup::ON_VETH.with_threading(threading).connect();
        let (tap, pipe) = (network.wan_tap(), network.inbound(Family::V4));
        pipe.carry(b"once").unwrap();
        let ours = network.near.outside(Family::V4).address;
        let message = tap.find(|it| it.destination.ip() == ours && message_type(it) == Some(DATA));
        assert_unnoticed(&network, &gateway, (1, Sender::Windowed), &[]);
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

/// Installs a shell script, in which `$REAL` is the program under test.
fn install_script(installation: &Installation, folder: &Path, script: &str) {
    mock_program(
        folder,
        "script",
        &format!("REAL={}\n{script}", binary().display()),
    );
    installation.install(&folder.join("script"));
}

#[test]
fn a_new_program_that_fails_or_crashes_after_its_check_ends_no_tunnel() {
    let setup = Setup::ON_VETH.with_threading("single");
    let (network, installation) = (setup.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    let folder = tempfile::tempdir().unwrap();
    // The stand-in has another ID than the process, and so it starts well.
    let restart_with = |in_process: &str, words: [&str; 2]| {
        let script = format!(
            "[ $$ = {} ] && {{ {in_process}; }}\nexec $REAL \"$@\"",
            gateway.id()
        );
        install_script(&installation, folder.path(), &script);
        without_loss(&network.hosts(Family::V4), PER_SECOND, || {
            let failed = network.command("restart", "");
            let names_all = words.iter().all(|it| failed.stderr.contains(it));
            assert!(failed.status.code() == Some(1) && names_all, "{failed:?}");
        });
        let status = gateway.status().unwrap();
        assert_eq!((status.lanes, status.handshakes.completed), (1, 1));
        assert!(children(gateway.id()).is_empty());
        assert_eq!(network.wg("show", "peers").trim(), network.far_key());
        status
    };

    // The signal stays pending until the program is ready for a crash.
    let crash = "sigprocmask(SIG_BLOCK, POSIX::SigSet->new(SIGSEGV)); kill SIGSEGV, $$; exec @ARGV";
    restart_with(
        &format!("exec perl -MPOSIX -e '{crash}' $REAL \"$@\""),
        ["has crashed", "the old program goes on with the old"],
    );
    network.warm_up(&gateway);

    // A start with one lane needs under 16 spare descriptors, and this one over 40. So it fails after it
    // has bound the ports.
    let many = Dataplane {
        threading: "inline",
        options: &["lanes = 32"],
        ..Dataplane::AUTO
    };
    let text = network.ours.to_toml() + &many.to_toml();
    network.ours.name.write_config(&text).unwrap();
    restart_with(
        &format!("ulimit -S -n {}", open_files(&gateway) + 28),
        ["open files", "the old program goes on with the old"],
    );
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
    network.rewrite(&network.ours);

    // The old program inherits this variable and fails too, and then the new one is run again.
    let status = restart_with(
        r#"ulimit -S -n 1024; [ "$TIGHTWIRE_HANG_SECONDS" ] && unset TIGHTWIRE_HANG_SECONDS \
            || export TIGHTWIRE_HANG_SECONDS=0"#,
        [
            "is no number",
            "the new program goes on with one lane and no ports",
        ],
    );
    assert!(status.ports.is_empty());
    network.command("reload", "").success().unwrap();
    network.setup.assert_paths(&gateway);
}

#[test]
fn the_process_runs_the_program_and_the_files_that_the_stand_in_has_checked() {
    let (network, installation) = (Setup::KERNEL.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("key");
    let secret = network.ours.private_key.to_base64();
    fs::write(&key, &*secret).unwrap();
    let text = network.ours.to_toml().replace(
        &format!("private_key = \"{}\"", *secret),
        &format!("private_key_file = \"{}\"", key.display()),
    );
    assert!(text.contains("private_key_file"));
    let file = network.ours.name.write_config(&text).unwrap();
    let script = format!(
        "ln -sf /bin/false {}; [ $$ = {} ] && rm {} && echo broken > {}\nexec $REAL \"$@\"",
        installation.path().display(),
        gateway.id(),
        key.display(),
        file.display()
    );
    install_script(&installation, folder.path(), &script);
    restart(&gateway);
    assert!(!key.exists());
    network.establish();
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
}

#[test]
fn a_restart_moves_a_route_from_one_tunnel_to_another() {
    let mut network = Setup::KERNEL.network();
    let (mut second, _site, _stock) = network.add_second_tunnel();
    second.peers.push(idle_peer("10.77.0.0/16"));
    let gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    network.ours.peers.extend(second.peers.pop());
    network.rewrite(&network.ours);
    second.name.write_config(&second.to_toml()).unwrap();
    restart(&gateway);
    let routes = ip(&network.near.gateway, "route show 10.77.0.0/16");
    assert!(routes.contains(network.ours.name.as_str()), "{routes}");
    assert_eq!(routes.matches("unreachable").count(), 1, "{routes}");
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
fn a_reload_during_a_restart_waits_for_the_new_program() {
    let (network, installation) = (Setup::KERNEL.network(), Installation::of(binary()));
    let gateway = start_installed(&network, &installation);
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let wait = format!(
        "echo waiting >&2; until [ -e {} ]; do sleep 0.01; done",
        go.display()
    );
    install_script(
        &installation,
        folder.path(),
        &format!("{wait}; exec $REAL \"$@\""),
    );
    thread::scope(|scope| {
        scope.spawn(|| restart(&gateway));
        wait_for_log(&gateway, "waiting");
        let reload = scope.spawn(|| network.command("reload", ""));
        // The listener is listed with its path, and so are the connections of both commands.
        let accepted = || {
            let sockets = run(&network.near.gateway, "cat /proc/self/net/unix");
            let path = network.ours.name.control_socket();
            sockets.matches(path.to_str().unwrap()).count() >= 3
        };
        wait_until("the reload's connection", accepted);
        fs::write(&go, "").unwrap();
        reload.join().unwrap().success().unwrap();
    });
    let log = gateway.log();
    assert!(
        log.find("restarted as").unwrap() < log.find("is reloaded").unwrap(),
        "{log}"
    );
}

#[test]
fn a_containers_first_process_restarts_with_few_capabilities() {
    let network = Setup::ON_VETH.network();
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
    assert_unnoticed(&network, &gateway, (2, Sender::Windowed), &[]);
    assert_eq!(privileges(), before);
    network.warm_up(&gateway);
    assert_all_on_path(network.setup, &gateway, 1, || {
        network.outbound(Family::V4).carry(b"fast").unwrap();
    });
}

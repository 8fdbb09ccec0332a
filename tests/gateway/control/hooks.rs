//! Hooks, `DNS` and `SaveConfig`.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use tightwire_tests::firewall::assert_nothing_arrives;
use tightwire_tests::network::Family;
use tightwire_tests::offload::{Protocol, wait_for_offload};
use tightwire_tests::operator::{idle_peer, mock_program, recording_hooks, with_environment};
use tightwire_tests::rig::{Network, Setup, ip, run, snapshot, wait_for_snapshot};
use tightwire_tests::{Gateway, LeakDetector, binary, wait_until};

const RULES: &str = "PostUp = iptables-nft -A INPUT -i %i -j ACCEPT; ip route add 10.9.0.0/16 dev %i\n\
                     PostDown = iptables-nft -D INPUT -i %i -j ACCEPT\n";

fn rules(network: &Network) -> usize {
    run(&network.near.gateway, "iptables-nft -S INPUT")
        .matches("-A INPUT")
        .count()
}

#[test]
fn hooks_run_once_across_crashes_and_a_clean_stop_removes_everything() {
    let network = Setup::FAST.network();
    let (before, (hooks, notes)) = (snapshot(&network.near.gateway), recording_hooks(&network));
    let mut gateway = network.launch(network.write_conf(&(hooks.clone() + RULES)));
    assert_eq!((&*notes(), rules(&network)), ("PreUp+ PostUp+ ", 1));
    let (near, far) = network.hosts(Family::V4);
    wait_for_offload(&gateway, &Protocol::Tcp.connect(&near, &far));

    gateway.kill().unwrap();
    assert!(ip(&network.near.gateway, "route").contains("unreachable"));
    gateway.restart().unwrap();
    assert_eq!((&*notes(), rules(&network)), ("", 1));

    // If the hooks have changed, the old down hooks run first.
    gateway.kill().unwrap();
    network.write_conf(&(hooks + RULES + "PostUp = true"));
    gateway.restart().unwrap();
    assert_eq!(
        (&*notes(), rules(&network)),
        ("PreDown+ PostDown- PreUp+ PostUp+ ", 1)
    );

    gateway.terminate().unwrap().success().unwrap();
    assert_eq!((&*notes(), rules(&network)), ("PreDown+ PostDown- ", 0));
    assert_eq!(snapshot(&network.near.gateway), before);

    gateway.restart().unwrap();
    gateway.kill().unwrap();
    network.down(&network.ours);
    assert_eq!(
        (&*notes(), rules(&network)),
        ("PreUp+ PostUp+ PreDown+ PostDown- ", 0)
    );
    assert_eq!(snapshot(&network.near.gateway), before);
}

#[test]
fn imported_hooks_and_table_work_and_the_guard_outlasts_a_stop() {
    let network = Setup::KERNEL.network();
    let conf = network.conf(
        &network
            .ours
            .to_wg_quick(&format!("Table = 77\nFwMark = 0x10\n{RULES}")),
    );
    let toml = run(
        &network.near.gateway,
        &format!("{} import {}", binary().display(), conf.display()),
    );
    let toml = network.ours.name.write_config(&toml).unwrap();
    let mut gateway = network.launch(vec![binary().into(), "up".into(), toml.into()]);
    for _ in 0..2 {
        assert_eq!(
            (rules(&network), &*network.wg("show", "fwmark")),
            (1, "0x10\n")
        );
        ip(&network.near.gateway, "rule add table 77");
        assert!(
            ip(&network.near.gateway, "route show table 77").contains(network.ours.name.as_str())
        );
        gateway.terminate().unwrap().success().unwrap();
        assert_eq!(rules(&network), 0);
        assert!(ip(&network.near.gateway, "route show table 77").contains("unreachable"));
        gateway.restart().unwrap();
    }
}

#[test]
fn a_hook_can_set_the_key_and_use_the_tunnel_and_inherits_no_descriptor() {
    let network = Setup::FAST.network();
    let secret = network.ours.private_key.to_base64();
    let key = network.ours.name.write_file("key", &secret).unwrap();
    let far = network.far.inside(Family::V4).address;
    let more = format!(
        "PostUp = wg set %i private-key {}\nPostUp = ping -c 1 -W 10 {far}; {} show %i >/dev/null\n\
         PostUp = ! ls -l /proc/self/fd | grep -E 'socket|bpf|tun'",
        key.display(),
        binary().display()
    );
    let words = network.write_conf(&more);
    network.conf(
        &network
            .ours
            .to_wg_quick(&more)
            .replace(&format!("PrivateKey = {}", *secret), ""),
    );
    let mut gateway = network.launch(words);
    network.command("reload", "").success().unwrap();
    network.warm_up(&gateway);
    gateway.kill().unwrap();
    gateway.restart().unwrap();
    assert_eq!(network.wg("show", "private-key").trim_end(), *secret);
}

#[test]
fn a_failing_up_hook_fails_the_start_and_is_not_quoted() {
    let network = Setup::FAST.network();
    let (before, (hooks, notes)) = (snapshot(&network.near.gateway), recording_hooks(&network));
    for (key, noted) in [("PreUp", "PreUp+ "), ("PostUp", "PreUp+ PostUp+ ")] {
        let words = network.write_conf(&format!("{hooks}{key} = false hunter2 | true; true"));
        let end = network.run_command(&words);
        assert_eq!(end.status.code(), Some(1));
        assert!(
            end.stderr.contains(&format!("{key} hook 2 of")) && !end.stderr.contains("hunter2")
        );
        assert_eq!(notes(), noted);
        wait_for_snapshot(&network.near.gateway, &before);
    }
}

#[test]
fn no_hook_runs_beside_another_programs_device_and_sigterm_ends_one_that_hangs() {
    let network = Setup::KERNEL.network();
    let (namespace, name, (hooks, notes)) = (
        &network.near.gateway,
        &network.ours.name,
        recording_hooks(&network),
    );
    let words = network.write_conf(&(hooks + "PostUp = exec sleep 100"));
    ip(namespace, &format!("link add {name} type bridge"));
    assert!(network.run_command(&words).stderr.contains("wg-quick down"));
    assert_eq!(notes(), "");

    ip(namespace, &format!("link del {name}"));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let mut process = namespace.spawn(command).unwrap();
    wait_until("the hook", || process.log().contains("PostUp hook 2"));
    assert!(
        network
            .command("show", "")
            .stderr
            .contains("still starting")
    );
    assert_eq!(process.stop(Signal::TERM).unwrap().status.code(), Some(1));
    assert!(namespace.link(name.as_str()).is_err());
}

#[test]
fn resolvconf_is_told_what_wg_quick_tells_it() {
    let (network, folder) = (Setup::KERNEL.network(), tempfile::tempdir().unwrap());
    let calls = folder.path().join("calls");
    let path = mock_program(
        folder.path(),
        "resolvconf",
        &format!("{{ echo \"$*\"; cat; }} >> {}", calls.display()),
    );
    let words = network.write_conf("DNS = 192.0.2.53, corp.example, 2001:db8::53");
    let mut gateway = network.launch(with_environment(&[&format!("PATH={path}")], words));
    network.write_conf("DNS = 192.0.2.54");
    network.command("reload", "").success().unwrap();
    gateway.terminate().unwrap().success().unwrap();
    // Debian's resolvconf wants a prefix before the interface name.
    let calls = fs::read_to_string(calls).unwrap().replace("tun.", "");
    let expected = "-a NAME -m 0 -x\nnameserver 192.0.2.53\nnameserver 2001:db8::53\nsearch corp.example\n\
                    -a NAME -m 0 -x\nnameserver 192.0.2.54\n-d NAME -f\n";
    assert_eq!(calls, expected.replace("NAME", network.ours.name.as_str()));
}

#[test]
fn save_config_keeps_what_wg_and_ip_have_changed() {
    let network = Setup::KERNEL.network();
    let words = network.write_conf(&format!("SaveConfig = true\n{RULES}"));
    let (conf, mut gateway) = (words[2].clone(), network.launch(words));
    network.wg(
        "set",
        &format!(
            "peer {} allowed-ips 10.2.0.0/16",
            idle_peer("::/0").public_key
        ),
    );
    ip(
        &network.near.gateway,
        &format!("address add 100.99.0.1/32 dev {}", network.ours.name),
    );
    let before = network.wg("showconf", "");
    gateway.terminate().unwrap().success().unwrap();

    let saved = fs::read_to_string(conf).unwrap();
    assert!(
        saved.contains("100.99.0.1/32") && saved.contains("SaveConfig = true"),
        "{saved}"
    );
    gateway.restart().unwrap();
    assert_eq!((network.wg("showconf", ""), rules(&network)), (before, 1));
}

#[test]
fn hooks_are_undone_and_run_again_where_their_work_may_be_incomplete() {
    let mut network = Setup::KERNEL.network();
    let secret = tightwire_protocol::PresharedKey::generate(&mut rand::rng()).to_base64();
    let key = network.ours.name.write_file("psk", &secret).unwrap();
    let (slow, peer) = (key.with_extension("slow"), network.far_key());
    let more = format!(
        "PostUp = iptables-nft -A INPUT -j ACCEPT; wg set %i peer {peer} preshared-key {}\n\
         PreDown = iptables-nft -D INPUT -j ACCEPT\nPreDown = ! rm {} || exec sleep 20",
        key.display(),
        slow.display()
    );
    let mut gateway = network.launch(network.write_conf(&more));

    // The gateway is killed during a down hook.
    fs::write(&slow, "").unwrap();
    gateway.process().signal(Signal::TERM).unwrap();
    wait_until("the slow hook", || !slow.exists());
    gateway.kill().unwrap();
    gateway.restart().unwrap();
    assert_eq!(rules(&network), 1);

    // After a crash, the operator edits a peer that a hook has changed.
    gateway.kill().unwrap();
    network.ours.peers[0].allowed_ips.pop();
    network.write_conf(&more);
    gateway.restart().unwrap();
    assert!(network.wg("show", "preshared-keys").contains(&*secret) && rules(&network) == 1);

    fs::write(&slow, "").unwrap();
    gateway.process().signal(Signal::TERM).unwrap();
    wait_until("the slow hook", || !slow.exists());
    assert!(gateway.terminate().unwrap().stderr.contains("SIGKILL"));
}

#[test]
fn starts_that_keep_failing_pile_up_no_rules() {
    let network = Setup::KERNEL.network();
    let words = network.write_conf(&format!("{RULES}PostUp = false"));
    for _ in 0..3 {
        assert!(network.run_command(&words).success().is_err());
        assert_eq!(rules(&network), 1);
    }
    network.down(&network.ours);
    assert_eq!(rules(&network), 0);
}

#[test]
fn what_save_config_has_not_saved_outlasts_down_and_a_failed_start() {
    let network = Setup::KERNEL.network();
    let words = network.write_conf("SaveConfig = true");
    let (added, mut gateway) = (idle_peer("::/0").public_key, network.launch(words.clone()));
    network.wg("set", &format!("peer {added}"));
    gateway.kill().unwrap();
    assert!(
        network
            .command("down", "")
            .stderr
            .contains("without saving")
    );

    network.write_conf("SaveConfig = true\nPreUp = false");
    assert!(network.run_command(&words).success().is_err());
    network.write_conf("SaveConfig = true");
    gateway.restart().unwrap();
    gateway.terminate().unwrap().success().unwrap();
    assert!(
        fs::read_to_string(&words[2])
            .unwrap()
            .contains(&added.to_base64())
    );
}

#[test]
fn a_hooks_rule_holds_on_the_fast_path_once_the_tunnel_is_ready() {
    let network = Setup::FAST.network();
    let gateway =
        network.launch(network.write_conf("PostUp = iptables-nft -A FORWARD -o %i -j DROP"));
    assert!(gateway.status().unwrap().offload.active);
    assert_nothing_arrives(&network.outbound(Family::V4));
}

#[test]
fn what_pre_up_sets_through_wg_outlasts_a_reload_and_a_crash() {
    let network = Setup::KERNEL.network();
    let (secret, (hooks, notes)) = (
        network.ours.private_key.to_base64(),
        recording_hooks(&network),
    );
    let key = network.ours.name.write_file("key", &secret).unwrap();
    let more = format!(
        "{hooks}PreUp = wg set %i private-key {} fwmark 7 peer {} allowed-ips 10.2.0.0/16 endpoint 192.0.2.9:9",
        key.display(),
        idle_peer("::/0").public_key
    );
    let words = network.write_conf(&more);
    let keyless = network
        .ours
        .to_wg_quick(&more)
        .replace(&format!("PrivateKey = {}", *secret), "");
    network.conf(&keyless);
    let mut gateway = network.launch(words);
    network.establish();
    let state =
        || network.wg("showconf", "") + &ip(&network.near.gateway, "route show 10.2.0.0/16");
    let before = state();
    assert!(
        before.contains("FwMark = 0x7") && before.contains("10.2.0.0/16 dev"),
        "{before}"
    );
    assert!(!gateway.log().contains("no PrivateKey"));

    for _ in 0..2 {
        network.command("reload", "").success().unwrap();
        assert_eq!(state(), before);
        gateway.kill().unwrap();
        gateway.restart().unwrap();
        assert_eq!(state(), before);
    }
    assert_eq!(notes(), "PreUp+ PostUp+ ");
}

#[test]
fn deleting_the_device_of_a_conf_lifts_neither_its_guard_nor_its_kill_switch() {
    let network = Setup::KERNEL.network();
    let (namespace, (hooks, notes)) = (&network.near.gateway, recording_hooks(&network));
    let before = snapshot(namespace);
    let mut gateway = network.launch(network.write_conf(&(hooks + RULES)));
    let detector = LeakDetector::new(&network);
    let delete = |gateway: &mut Gateway| {
        notes();
        ip(namespace, &format!("link delete {}", network.ours.name));
        gateway.process().finish().unwrap().success().unwrap();
        detector.assert_no_leak(&network, "after the device is deleted");
        assert_eq!((&*notes(), rules(&network)), ("", 1));
    };
    delete(&mut gateway);
    gateway.restart().unwrap();
    assert_eq!(
        (&*notes(), rules(&network)),
        ("PreDown- PostDown- PreUp+ PostUp+ ", 1)
    );
    delete(&mut gateway);
    network.down(&network.ours);
    assert_eq!((&*notes(), rules(&network)), ("PreDown- PostDown- ", 0));
    assert_eq!(snapshot(namespace), before);
}

#[test]
fn down_removes_unread_and_half_written_records() {
    let network = Setup::KERNEL.network();
    let copies = ["state-unread", "state-new", "hooks-unread", "hooks-new"];
    let copies = copies.map(|it| network.ours.name.control_socket().with_extension(it));
    for is_running in [true, false] {
        let mut gateway = network.start();
        if !is_running {
            gateway.kill().unwrap();
        }
        copies
            .iter()
            .for_each(|it| fs::write(it, "secret").unwrap());
        network.down(&network.ours);
        assert_eq!(copies.iter().find(|it| it.exists()), None);
    }
}

//! One tunnel name in two network namespaces that share /run.

use std::fs;

use tightwire_tests::network::Namespace;
use tightwire_tests::operator::{idle_peer, recording_hooks};
use tightwire_tests::rig::{Setup, ip, run, snapshot};
use tightwire_tests::{Gateway, binary};

use super::files_in_run;

#[test]
fn commands_from_another_namespace_are_refused_if_it_has_a_device_of_that_name() {
    let (network, mut gateway) = Setup::KERNEL.connect();
    let (other, name) = (Namespace::new().unwrap(), &network.ours.name);
    let run = |namespace: &Namespace, line: &str| {
        let line = line.replace("NAME", name.as_str());
        match line.strip_prefix("wg ") {
            Some(words) => namespace.run("wg", words.split(' ')).unwrap(),
            None => namespace.run(binary(), line.split(' ')).unwrap(),
        }
    };
    let assert_refused = |namespace, line: &str| {
        let end = run(namespace, line);
        let cause = match line.starts_with("wg ") {
            true => "Unable to",
            false => "runs in another network namespace",
        };
        assert!(
            !end.status.success() && end.stderr.contains(cause),
            "{line}: {end:?}"
        );
    };
    // A reload or a restart would apply this edit.
    let mut edited = network.ours.clone();
    edited.peers.push(idle_peer("10.77.0.0/16"));
    network.rewrite(&edited);
    let file = network.conf("").with_extension("toml");
    let settings = || {
        (
            network.wg("showconf", ""),
            fs::read_to_string(&file).unwrap(),
        )
    };
    let before = settings();

    let only_inside = [
        "restart NAME",
        "health NAME",
        "peer add NAME guest",
        &format!("peer remove NAME {}", network.far_key()),
    ];
    let reads = [
        "show NAME",
        "flows NAME",
        "peer list NAME",
        "wg showconf NAME",
    ];
    let changes = ["wg set NAME fwmark 9", "reload NAME", "down NAME"];
    only_inside
        .iter()
        .for_each(|line| assert_refused(&other, line));
    let (key, path) = (network.far_key(), file.display());
    assert_refused(&other, &format!("peer remove NAME {key} --file {path}"));
    for line in reads {
        run(&other, line).success().unwrap();
    }
    ip(&other, &format!("link add {name} type bridge"));
    for line in only_inside.iter().chain(&reads).chain(&changes) {
        assert_refused(&other, line);
    }
    gateway.process().ensure_running().unwrap();
    assert_eq!(settings(), before);

    // Once the device has left, its name is free for the kernel's WireGuard.
    let (home, container) = (&network.near.gateway, Namespace::new().unwrap());
    ip(home, &format!("link set {name} netns {}", container.path()));
    ip(home, &format!("link add {name} type bridge"));
    assert_refused(home, "wg set NAME listen-port 7");
    for line in ["wg set NAME listen-port 7", "health NAME"] {
        run(&container, line).success().unwrap();
    }
    assert_eq!(gateway.status().unwrap().listen_port, 7);

    // Where the name has no other meaning, it means this tunnel.
    ip(&other, &format!("link del {name}"));
    for line in changes {
        run(&other, line).success().unwrap();
    }
    gateway.process().finish().unwrap().success().unwrap();
}

#[test]
fn each_namespace_keeps_what_its_crash_has_left() {
    let network = Setup::KERNEL.network();
    let (home, name) = (&network.near.gateway, &network.ours.name);
    let (hooks, ran) = recording_hooks(&network);
    let (words, before) = (network.write_conf(&hooks), snapshot(home));
    let mut ours = network.launch(words.clone());
    let added = idle_peer("::/0").public_key.to_base64();
    network.wg("set", &format!("peer {added}"));
    ours.kill().unwrap();
    assert_eq!(ran(), "PreUp+ PostUp+ ");

    // Neither `down` nor a whole run in the other namespace disturbs that.
    let other = Namespace::new().unwrap();
    let start_other = || {
        let words = words.clone();
        let up = move || {
            let mut command = std::process::Command::new(&words[0]);
            command.args(&words[1..]);
            command
        };
        Gateway::launch(binary(), &other, vec![name.clone()], up).unwrap()
    };
    let down_other = || {
        other
            .run(binary(), ["down", name.as_str()])
            .unwrap()
            .success()
            .unwrap()
    };
    down_other();
    let mut theirs = start_other();
    assert!(!run(&other, &format!("wg show {name} peers")).contains(&added));
    down_other();
    theirs.process().finish().unwrap();
    assert_eq!(ran(), "PreUp+ PostUp+ PreDown+ PostDown- ");
    ours.restart().unwrap();
    assert_eq!(ran(), "");
    assert!(network.wg("show", "peers").contains(&added));

    // `down` cleans up here while the other namespace's tunnel runs.
    ours.kill().unwrap();
    let mut theirs = start_other();
    ran();
    ip(home, &format!("link del {name}"));
    assert!(!network.command("reload", "").status.success());
    network.down(&network.ours);
    assert_eq!(
        (ran(), snapshot(home)),
        ("PreDown- PostDown- ".into(), before)
    );
    theirs.process().ensure_running().unwrap();
    down_other();
    theirs.process().finish().unwrap();
    assert_eq!(files_in_run(name), [""; 0]);
}

//! Upgrades from release 0.1.0, which is commit 9d58223.
//!
//! That release has written the files in `released/`, for `wg0.toml` there, and has printed `dump`
//! and `check.json`. The keys in them serve nothing else.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::process::Signal;
use serde_json::Value;
use tightwire_tests::checks::assert_streams_on_path;
use tightwire_tests::network::Family;
use tightwire_tests::operator::{idle_peer, recording_hooks};
use tightwire_tests::restart::{Installation, restart, without_loss};
use tightwire_tests::rig::{Initiator, Setup, wait_for_status};
use tightwire_tests::{binary, in_repository, wait_until};

fn stored(name: &str) -> PathBuf {
    in_repository("tests/gateway/control/released").join(name)
}

/// Whether `new` has every field of `old`, with the same value.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| contains(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn its_configuration_and_stored_files_open_whole() {
    let network = Setup::FAST.network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    let read = |file| {
        fs::read_to_string(stored(file))
            .unwrap()
            .replace("wg0", name.as_str())
    };
    let file = name.write_config(&read("wg0.toml")).unwrap();
    let check = namespace.run(binary(), ["check", "--json", file.to_str().unwrap()]);
    let [new, old] = [check.unwrap().success().unwrap(), read("check.json")]
        .map(|it| serde_json::from_str::<Value>(&it).unwrap());
    assert!(contains(&new, &old), "{new:#}");

    // The hooks' record names the network namespace, which differs for each run.
    let words = vec![binary().into(), "up".into(), file.into()];
    let mut gateway = network.launch(words);
    gateway.kill().unwrap();
    let in_run = |extension| name.control_socket().with_extension(extension);
    let own: Value = serde_json::from_slice(&fs::read(in_run("hooks")).unwrap()).unwrap();
    let mut hooks: Value = serde_json::from_str(&read("wg0.hooks")).unwrap();
    hooks["namespace"] = own["namespace"].clone();
    fs::write(in_run("hooks"), hooks.to_string()).unwrap();
    fs::write(in_run("state"), read("wg0.state")).unwrap();
    let clock = Path::new("/var/lib/tightwire").join(format!("{name}.clock"));
    fs::write(clock, read("wg0.clock")).unwrap();
    let notes = name.write_file("notes", "").unwrap();

    gateway.restart().unwrap();
    let log = gateway.log();
    assert!(!log.contains("cannot use"), "{log}");
    assert!(log.contains("the clock is"), "{log}");
    // The columns of the handshake and the traffic are left out.
    let settings = |dump: String| {
        let columns = |line: &str| {
            let columns = line
                .split('\t')
                .enumerate()
                .filter(|it| !(4..7).contains(&it.0));
            columns.map(|it| it.1).collect::<Vec<_>>().join(" ")
        };
        dump.lines().map(columns).collect::<Vec<_>>()
    };
    assert_eq!(settings(network.wg("show", "dump")), settings(read("dump")));
    wait_for_status(&gateway, "the active peer to be called", |it| {
        it.peers[0].tx_bytes > 0
    });
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(fs::read_to_string(notes).unwrap(), "pre_down\npost_down\n");
}

#[test]
#[ignore = "`cargo xtask upgrade` builds the release, and runs this"]
fn a_running_release_is_upgraded() {
    let released = env::var_os("TIGHTWIRE_RELEASED").expect("run `cargo xtask upgrade`");
    let network = Setup::FAST.initiated_by(Initiator::Stock).network();
    let installation = Installation::of(Path::new(&released));
    let (hooks, ran) = recording_hooks(&network);
    let mut words = network.write_conf(&format!("SaveConfig = true\n{hooks}"));
    let file = words[2].clone();
    words[0] = installation.path().into();
    let mut gateway = network.launch(words);
    network.establish();
    network.command("reload", "").success().unwrap();
    let added = idle_peer("::/0").public_key.to_base64();
    network.wg("set", &format!("peer {added}"));
    let state = network.ours.name.control_socket().with_extension("state");
    wait_until("a saved handshake", || {
        fs::read_to_string(&state).unwrap().contains("is_active")
    });
    let (before, _) = (network.wg("showconf", ""), ran());

    installation.install(binary());
    let refusal = network.command("restart", "");
    assert!(refusal.stderr.contains("systemctl restart"), "{refusal:?}");
    network.establish();

    // This is how the new unit file restarts the old program, which has no handler for the signal.
    gateway.process().stop(Signal::USR1).unwrap();
    let guards = (network.near.gateway).run("ip", ["route", "show", "type", "unreachable"]);
    assert!(!guards.unwrap().stdout.is_empty());
    gateway.restart().unwrap();
    wait_for_status(&gateway, "a handshake", |it| it.handshakes.completed == 1);
    assert_eq!((network.wg("showconf", ""), ran()), (before, String::new()));
    network.warm_up(&gateway);
    without_loss(&network.hosts(Family::V4), 2000, || restart(&gateway));

    // The release cannot take over again, and the gateway goes on.
    installation.install(Path::new(&released));
    assert_eq!(network.command("restart", "").status.code(), Some(1));
    network.warm_up(&gateway);
    assert_streams_on_path(&network, &gateway, Family::V4);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(ran(), "PreDown+ PostDown- ");
    assert!(fs::read_to_string(file).unwrap().contains(&added));
}

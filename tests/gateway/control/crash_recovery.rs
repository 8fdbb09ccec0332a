//! The state that a gateway restores after a crash or a stop.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::process::Signal;
use tightwire_tests::network::Family;
use tightwire_tests::operator::{idle_peer, recording_hooks};
use tightwire_tests::rig::{
    Initiator, Network, Setup, snapshot, wait_for_snapshot, wait_for_status,
};
use tightwire_tests::{wait_for, wait_until};

fn state_file(network: &Network) -> PathBuf {
    network.ours.name.control_socket().with_extension("state")
}

#[test]
fn peers_and_endpoints_are_restored_and_active_peers_get_a_handshake() {
    let setup = Setup::FAST.initiated_by(Initiator::Stock);
    let mut network = setup.network();
    let (revoked, added) = (
        idle_peer("10.1.0.0/16"),
        idle_peer("10.2.0.0/16").public_key,
    );
    network.ours.peers.push(revoked.clone());
    let mut gateway = network.start();
    network.warm_up(&gateway);
    let revoked = revoked.public_key;
    let idle = "endpoint 203.0.113.200:9";
    network.wg(
        "set",
        &format!("peer {revoked} remove peer {added} allowed-ips 10.2.0.0/16 {idle}"),
    );
    let before = network.wg("showconf", "");
    assert_eq!(
        fs::metadata(state_file(&network))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    let is_saved = || {
        Ok(fs::read_to_string(state_file(&network))?
            .contains("is_active")
            .then_some(()))
    };
    wait_for("the handshake to be saved", is_saved).unwrap();

    gateway.kill().unwrap();
    gateway.restart().unwrap();
    assert_eq!(network.wg("showconf", ""), before);
    // The gateway initiates by itself: no packet is waiting, and the far side keeps its old
    // session.
    let status = wait_for_status(&gateway, "a handshake", |it| it.handshakes.completed == 1);
    assert_eq!(status.handshakes.initiations_sent, 1);
    network.outbound(Family::V4).carry(b"back again").unwrap();

    gateway.terminate().unwrap().success().unwrap();
    gateway.restart().unwrap();
    assert_eq!(
        network.wg("show", "peers"),
        format!("{}\n{revoked}\n", network.far_key())
    );
}

#[test]
fn after_a_stop_active_peers_are_called_at_their_last_endpoints_until_down() {
    for kind in ["plain", "saved", "added by a hook"] {
        let mut network = Setup::KERNEL.initiated_by(Initiator::Stock).network();
        let peers = (network.ours.name).write_file("peers", &network.ours.to_wg_conf());
        let more = match kind {
            "saved" => "SaveConfig = true".into(),
            "added by a hook" => {
                network.ours.peers.clear();
                let (peers, lan) = (peers.unwrap(), network.far.lan_address(Family::V4, 0));
                format!(
                    "PostUp = wg addconf %i {}; ip route add {lan} dev %i",
                    peers.display()
                )
            }
            _ => String::new(),
        };
        let mut gateway = network.launch(network.write_conf(&more));
        network.inbound(Family::V4).carry(b"hello").unwrap();
        gateway.terminate().unwrap().success().unwrap();
        gateway.restart().unwrap();
        let status = wait_for_status(&gateway, kind, |it| it.handshakes.completed == 1);
        assert_eq!(status.handshakes.initiations_sent, 1, "{kind}");
        network.outbound(Family::V4).carry(b"back again").unwrap();

        gateway.terminate().unwrap().success().unwrap();
        network.down(&network.ours);
        assert!(!state_file(&network).exists(), "{kind}");
    }
}

#[test]
fn a_conf_keeps_its_guard_when_systemd_restarts_its_unit() {
    let mut network = Setup::KERNEL.network();
    network.allow_all_ipv4();
    let before = snapshot(&network.near.gateway);
    let (hooks, ran) = recording_hooks(&network);
    let mut gateway = network.launch(network.write_conf(&hooks));
    // The units have `RestartKillSignal=SIGUSR1`.
    gateway
        .process()
        .stop(Signal::USR1)
        .unwrap()
        .success()
        .unwrap();
    let route = (network.near.gateway).run("ip", ["route", "get", "192.0.2.222"]);
    assert!(route.unwrap().stderr.contains("No route to host"));
    gateway.restart().unwrap();
    network.establish();
    gateway.terminate().unwrap().success().unwrap();
    assert_eq!(ran(), "PreUp+ PostUp+ PreDown+ PostDown- ".repeat(2));
    wait_for_snapshot(&network.near.gateway, &before);
}

#[test]
fn a_damaged_state_does_not_keep_the_tunnel_down_and_down_removes_the_state() {
    let network = Setup::KERNEL.network();
    let mut gateway = network.start();
    gateway.kill().unwrap();
    fs::write(state_file(&network), "{\"version\":1,").unwrap();
    gateway.restart().unwrap();
    network.establish();
    assert!(gateway.log().contains("state-unread"));

    wait_until("a new state", || state_file(&network).exists());
    gateway.kill().unwrap();
    network.down(&network.ours);
    assert!(!state_file(&network).exists() && !network.ours.name.uapi_socket().exists());
}

#[test]
fn a_start_that_fails_at_one_tunnel_leaves_anothers_state() {
    let mut network = Setup::KERNEL.network();
    network.ours.peers[0].endpoint = None;
    let (mut first, _site, _stock) = network.add_second_tunnel();
    let mut gateway = network.start_with(&[first.clone(), network.ours.clone()]);
    gateway.kill().unwrap();
    assert!(state_file(&network).exists());
    first.options.push("pre_up = [\"false\"]".into());
    first.name.write_config(&first.to_toml()).unwrap();
    assert!(gateway.restart().is_err());
    assert!(state_file(&network).exists());
}

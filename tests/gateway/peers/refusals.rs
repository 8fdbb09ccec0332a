//! Each reason why stock WireGuard cannot connect, in the log, in `show` and in `doctor`.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use tightwire_protocol::{self as protocol, Action, Instant, PeerConfig, PeerId, PresharedKey};
use tightwire_tests::network::{Family, Site};
use tightwire_tests::operator::new_key;
use tightwire_tests::rig::{Network, Setup, run, wait_for_status};
use tightwire_tests::{Stock, Tunnel, wait_for_log};

use super::{assert_has_line, show, tightwire};

fn our_endpoint(network: &Network) -> SocketAddr {
    (
        network.near.outside(Family::V4).address,
        network.ours.listen_port,
    )
        .into()
}

/// Sends an initiation with this tunnel's key, from a clock that is a day ahead.
fn call_tomorrow(network: &Network, site: &Site, theirs: &Tunnel) {
    let (now, id) = (Instant::from_nanos(1 << 40), PeerId(0));
    let mut tunnel = protocol::Tunnel::new(theirs.private_key.clone(), rand::random());
    let today = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    tunnel.set_wall_clock(now, today + Duration::from_secs(86_400));
    let config = PeerConfig {
        public_key: network.ours.private_key.public_key(),
        preshared_key: None,
        endpoint: Some(our_endpoint(network)),
        persistent_keepalive: None,
    };
    tunnel.add_peer(now, id, config).unwrap();
    tunnel.initiate(now, id);
    let socket = site.outside(Family::V4).udp_socket().unwrap();
    while let Some(action) = tunnel.poll_action() {
        if let Action::Send { message, .. } = action {
            socket.send_to(&message, our_endpoint(network)).unwrap();
        }
    }
}

#[test]
fn each_caller_that_cannot_connect_gets_its_own_cause_until_it_is_mended() {
    let mut network = Setup::KERNEL.network();
    let mut callers = [2, 3, 4, 5].map(|number| network.add_peer(number, Family::V4));
    network.ours.peers[1..]
        .iter_mut()
        .for_each(|it| it.endpoint = None);
    let preshared_key = PresharedKey::generate(&mut rand::rng());
    callers[0].1.private_key = new_key();
    callers[1].1.peers[0].public_key = new_key().public_key();
    callers[2].1.peers[0].preshared_key = Some(preshared_key.clone());
    network.ours.peers[0].preshared_key = Some(preshared_key.clone());
    let gateway = network.start();
    call_tomorrow(&network, &callers[3].0, &callers[3].1);
    wait_for_status(&gateway, "tomorrow's call", |it| {
        it.handshakes.responses_sent == 1
    });

    let _running = callers.each_mut().map(|(site, theirs)| {
        theirs.peers[0].endpoint = Some(our_endpoint(&network));
        let stock = Stock::usual(&site.gateway, theirs).unwrap();
        let (name, key) = (&theirs.name, theirs.peers[0].public_key);
        run(
            &site.gateway,
            &format!("wg set {name} peer {key} persistent-keepalive 25"),
        );
        stock
    });
    let pinged = network.command("ping", &network.far_key());
    assert_eq!(pinged.status.code(), Some(1));
    assert!(
        pinged.stderr.contains("the preshared keys differ"),
        "{pinged:?}"
    );
    let log = wait_for_log(&gateway, "ignores our responses");

    let (status, shown) = (show(&network), network.command("show", "").stdout);
    let doctor = tightwire(&network, &["doctor"]).stdout;
    let listed = status["refused_handshakes"].as_array().unwrap();
    let sites = callers.iter().map(|(site, theirs)| (site, theirs));
    let causes = [
        ("unknown_key", "its public key is unknown"),
        ("wrong_key_for_us", "a wrong public key for us"),
        ("unconfirmed", "the preshared keys differ or"),
        ("old_timestamp", "its clock was set back"),
        ("wrong_preshared_key", "the preshared keys differ"),
    ];
    assert_eq!(listed.len(), causes.len(), "{shown}");
    for ((site, theirs), (cause, words)) in
        sites.chain([(&network.far, &network.theirs)]).zip(causes)
    {
        let from = format!(
            "{}:{}",
            site.outside(Family::V4).address,
            theirs.listen_port
        );
        let key =
            (cause != "wrong_key_for_us").then(|| theirs.private_key.public_key().to_base64());
        let entry = listed.iter().find(|it| it["from"] == from).unwrap();
        assert_eq!(
            (entry["cause"].as_str(), entry["public_key"].as_str()),
            (Some(cause), key.as_deref())
        );
        for text in [&log, &shown, &doctor] {
            assert_has_line(text, &[&from, words, key.as_deref().unwrap_or("")]);
            assert!(!text.contains(&*preshared_key.to_base64()));
        }
        assert_eq!(log.matches(&from).count(), 1, "{log}");
    }
    assert!(
        !doctor.contains("does not answer") && !doctor.contains("never shaken"),
        "{doctor}"
    );
    assert_has_line(&shown, &["status: degraded: handshakes fail with 3 peers"]);

    network.wg(
        "set",
        &format!("peer {} preshared-key /dev/null", network.far_key()),
    );
    network
        .command("ping", &format!("{} --count 1", network.far_key()))
        .success()
        .unwrap();
    assert!(!show(&network).to_string().contains("wrong_preshared_key"));
}

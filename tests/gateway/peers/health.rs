//! Silence, loss and round-trip time with stock WireGuard at the far end, and the health probes.

use std::thread;
use std::time::Duration;

use tightwire_tests::network::Family;
use tightwire_tests::rig::Setup;
use tightwire_tests::{TIMEOUT, wait_for_log, wait_until, wait_up_to};

use super::{assert_has_line, drop_in_router, json, show, tightwire};

#[test]
fn a_peer_that_stops_answering_is_reported_once_and_so_is_its_return() {
    let (network, gateway) = Setup::FAST.connect();
    let (key, pipe) = (network.far_key(), network.outbound(Family::V4));
    let health = |flags| network.command("health", flags).status.code().unwrap();
    let probe = || network.command("ping", &format!("{key} --count 1"));
    let shown = network.command("show", "").stdout;
    assert_eq!(shown.lines().nth(1), Some("  status: healthy"), "{shown}");
    assert_eq!([health(""), health("--peers")], [0, 0]);

    // The probe spares us the 15 s after which the traffic alone would start a handshake.
    drop_in_router(&network, "meta l4proto udp");
    let unanswered = probe();
    assert_eq!(unanswered.status.code(), Some(1));
    assert_has_line(&unanswered.stdout, &["0 of 1 answered, 100% loss"]);
    wait_up_to(2 * TIMEOUT, "the log", || {
        pipe.send(b"anyone there?")?;
        Ok(gateway.log().find("does not answer"))
    })
    .unwrap();
    let silent = format!("peer {key} does not answer");
    assert_has_line(
        &network.command("show", "").stdout,
        &["status: degraded", &silent],
    );
    let shown = network.command("show", &format!("--peer {key}")).stdout;
    assert_has_line(&shown, &["does not answer: for"]);
    assert_has_line(
        &tightwire(&network, &["doctor"]).stdout,
        &[&key, "does not answer"],
    );
    assert_eq!([health(""), health("--peers")], [0, 1]);

    drop_in_router(&network, "meta l4proto sctp");
    probe().success().unwrap();
    let log = wait_for_log(&gateway, "answers again");
    let counts = [&silent, "answers again"].map(|words| log.matches(words).count());
    assert_eq!(counts, [1, 1], "{log}");
    assert_eq!(show(&network)["health"]["healthy"], true);
    assert_eq!(health("--peers"), 0);
}

#[test]
fn the_reported_loss_is_within_three_points() {
    for (setup, percent) in [(Setup::FAST, 10), (Setup::FAST, 30), (Setup::KERNEL, 30)] {
        let (network, _gateway) = setup.connect();
        let peer = || show(&network)["peers"][0].take();
        assert_eq!(peer()["loss"]["recent_percent"], 0.0);
        assert!(peer()["rtt_ms"].as_f64().unwrap() > 0.0);

        // Each hundred packets lose a burst, and not every n-th, which a sampler could miss.
        drop_in_router(
            &network,
            &format!("iifname site1 numgen inc mod 100 < {percent}"),
        );
        let pipe = network.inbound(Family::V4);
        wait_until("2000 packets", || {
            for _ in 0..20 {
                (0..20).for_each(|_| pipe.send(b"counted").unwrap());
                thread::sleep(Duration::from_millis(2));
            }
            peer()["loss"]["expected"].as_u64() >= Some(2000)
        });
        let reported = peer()["loss"]["recent_percent"].as_f64().unwrap();
        assert!(
            (reported - f64::from(percent)).abs() < 3.0,
            "{reported}% for {percent}%"
        );
        let shown = network.command("show", "").stdout;
        assert_has_line(&shown, &["status: degraded", "% of the packets from peer"]);
        assert_has_line(&shown, &["  loss: ", "% of its packets"]);
    }
}

#[test]
fn show_finds_one_peer_by_its_key_or_an_address_behind_it() {
    let mut network = Setup::KERNEL.network();
    let (_site, _theirs) = network.add_peer(2, Family::V4);
    let _gateway = network.start();
    for wanted in [
        network.far_key(),
        network.far.host(Family::V6).address.to_string(),
    ] {
        let status = json(network.command("show", &format!("--peer {wanted} --json")));
        assert_eq!(status["peers"].as_array().unwrap().len(), 1);
        assert_eq!(status["peers"][0]["public_key"], network.far_key());
        assert_eq!(status["health"]["peers"], 2);
    }
    let unknown = network.command("show", "--peer nobody");
    assert_eq!((unknown.status.code(), &*unknown.stdout), (Some(1), ""));
    let why = ["why not fast: no NIC is accelerated"];
    assert_has_line(&network.command("show", "").stdout, &why);
}

#[test]
fn a_gateway_is_alive_during_its_up_hook_and_ready_after_it() {
    let setup = Setup::KERNEL.with_dataplane_options(&["[metrics]", "listen = \"127.0.0.1:9586\""]);
    let network = setup.network();
    let (name, notes) = (
        &network.ours.name,
        network.ours.name.write_file("notes", "").unwrap(),
    );
    let probes = format!(
        "for it in healthz readyz; do exec 3<>/dev/tcp/127.0.0.1/9586; \
         printf 'GET /%s HTTP/1.0\\n\\n' $it >&3; head -c 12 <&3 | tail -c 4; done; \
         {} health {name} >/dev/null 2>&1 && echo ' 0' || echo \" $?\"",
        tightwire_tests::binary().display()
    );
    let hook = format!("PostUp = ({probes}) > {}", notes.display());
    let mut gateway = network.launch(network.write_conf(&hook));
    assert_eq!(std::fs::read_to_string(notes).unwrap(), " 200 503 1\n");
    let probe = || {
        network
            .near
            .gateway
            .run("bash", ["-c", &probes])
            .unwrap()
            .stdout
    };
    wait_until("readiness", || probe() == " 200 200 0\n");
    gateway.terminate().unwrap();
    assert_eq!(network.command("health", "").status.code(), Some(1));
}

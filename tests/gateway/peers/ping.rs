//! `ping` against stock WireGuard.

use std::thread;

use serde_json::Value;
use tightwire_tests::checks::STREAM;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Initiator, Setup};

use super::{assert_has_line, drop_in_router, json};

#[test]
fn ping_finds_the_mtu_of_a_black_hole() {
    let (network, _gateway) = Setup::FAST.connect();
    let ping = |family, flags| {
        let address = network.far.host(family).address;
        network.command("ping", &format!("{address} --count 1 {flags}"))
    };
    let whole = json(ping(Family::V6, "--json"));
    assert_eq!(
        (&whole["largest_packet"], &whole["suggested_mtu"]),
        (&1420.into(), &Value::Null)
    );

    // That leaves 1340 bytes inside the tunnel, and WireGuard pads to a multiple of 16.
    drop_in_router(&network, "meta length > 1400");
    let text = ping(Family::V4, "").success().unwrap();
    assert_has_line(&text, &["set: mtu = 1328 "]);
}

#[test]
fn a_gateway_without_an_address_in_the_tunnel_tests_the_size_from_its_lan() {
    let mut network = Setup::KERNEL.network();
    network.ours.addresses.clear();
    let _gateway = network.start();
    let address = network.far.host(Family::V4).address;
    let found = json(network.command("ping", &format!("{address} --count 1 --json")));
    assert_eq!(found["largest_packet"], 1420, "{found}");
}

#[test]
fn ping_counts_its_lost_probes_and_costs_the_traffic_no_packet() {
    let (network, _gateway) = Setup::FAST.connect();
    drop_in_router(
        &network,
        "iifname site0 udp length 156 numgen inc mod 4 == 1",
    );
    let (near, far) = network.hosts(Family::V4);
    let found = thread::scope(|scope| {
        let arguments = format!("{} --json", network.far_key());
        let network = &network;
        let ping = scope.spawn(move || network.command("ping", &arguments));
        let tally = STREAM.run(&near, &far, |_| !ping.is_finished()).unwrap();
        assert_eq!(tally.lost, 0);
        json(ping.join().unwrap())
    });
    // A busy machine may make a further answer too late.
    let answered = found["answered"].as_u64().unwrap();
    assert!(found["sent"] == 4 && (1..=3).contains(&answered), "{found}");
    assert_eq!(found["loss_percent"], 25.0 * (4 - answered) as f64);
    assert!(found["rtt_ms"]["min"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_peer_that_cannot_be_called_is_an_error_with_its_cure() {
    let network = Setup::KERNEL.initiated_by(Initiator::Stock).network();
    let _gateway = network.start();
    for (peer, words) in [
        (&*network.far_key(), "has no endpoint"),
        ("nobody", "peer list"),
    ] {
        let pinged = network.command("ping", peer);
        assert_eq!(pinged.status.code(), Some(1));
        assert!(pinged.stderr.contains(words), "{pinged:?}");
    }
}

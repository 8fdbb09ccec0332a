//! Sessions that outlast their keys and their endpoints.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tightwire_protocol::PresharedKey;
use tightwire_tests::checks::{STREAM, assert_fast, assert_fast_exchange};
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::rig::{Initiator, Setup, exclusive_cpus, wait_for_status};
use tightwire_tests::{Gateway, wait_up_to};

const REKEY_AFTER_TIME: Duration = Duration::from_secs(120);
/// Before this time the streams send slowly, to spare the machine. After it they run at full rate.
const FULL_LOAD_FROM: Duration = Duration::from_secs(112);
const LOAD_AFTER_REKEY: Duration = Duration::from_secs(2);

/// The test waits for the real rekey timer, so all cases run at once.
#[test]
fn rekey_under_load_loses_nothing() {
    let _exclusive = exclusive_cpus();
    thread::scope(|scope| {
        for initiator in [Initiator::Tightwire, Initiator::Stock] {
            for threading in ["auto", "pipeline", "rss"] {
                let setup = Setup::FAST.initiated_by(initiator);
                scope.spawn(move || rekey(setup.with_threading(threading)));
            }
        }
    });
}

fn rekey(setup: Setup) {
    let start = Instant::now();
    let (network, gateway) = setup.connect();
    let before = gateway.status().unwrap();
    let first_handshake = before.peers[0].latest_handshake;
    assert_ne!(first_handshake, 0);

    let done = AtomicBool::new(false);
    let more = |_| {
        if start.elapsed() < FULL_LOAD_FROM {
            thread::sleep(Duration::from_millis(10));
        }
        !done.load(Ordering::Relaxed)
    };
    let (near, far) = network.hosts(Family::V4);
    let (rekeyed, outbound, inbound) = thread::scope(|scope| {
        let outbound = scope.spawn(|| STREAM.run(&near, &far, more));
        let inbound = scope.spawn(|| STREAM.run(&far, &near, more));
        thread::sleep(REKEY_AFTER_TIME.saturating_sub(start.elapsed()));
        let rekeyed = wait_up_to(Duration::from_secs(45), "the rekey", || {
            Ok((gateway.status()?.peers[0].latest_handshake > first_handshake).then_some(()))
        });
        thread::sleep(LOAD_AFTER_REKEY);
        done.store(true, Ordering::Relaxed);
        (
            rekeyed,
            outbound.join().unwrap().unwrap(),
            inbound.join().unwrap().unwrap(),
        )
    });
    rekeyed.unwrap();
    assert_eq!((outbound.lost, inbound.lost), (0, 0), "{setup:?}");
    // Inbound order is not checked: after a handshake, wireguard-go sends from two threads at once.
    assert_eq!(outbound.reordered, 0, "{setup:?}");

    let after = gateway.status().unwrap();
    assert!(after.peers[0].latest_handshake - first_handshake >= REKEY_AFTER_TIME.as_secs() - 1);
    assert_eq!(after.handshakes.completed, 2);
    // The side that began the session is the one that renews it.
    assert_eq!(
        after.handshakes.responses_received > 0,
        setup.initiator == Initiator::Tightwire
    );
    assert_eq!(
        after.handshakes.responses_sent > 0,
        setup.initiator == Initiator::Stock
    );
    assert_eq!(after.drops_since(&before), [].into());
    assert_fast(after.packets.since(before.packets));
}

fn assert_endpoint_becomes(gateway: &Gateway, endpoint: SocketAddr) {
    let what = format!("the endpoint to become {endpoint}");
    wait_for_status(gateway, &what, |status| {
        status.peers[0].endpoint == Some(endpoint)
    });
}

#[test]
fn peer_roams_to_a_new_address_and_port_without_a_handshake() {
    for outer in Family::BOTH {
        let (mut network, gateway) = Setup::FAST.over(outer).connect();
        let far = &network.far;
        let (host, port) = (20, 40_000);
        far.gateway
            .link(WAN)
            .unwrap()
            .remove_address(far.wan_address(outer, 2))
            .unwrap();
        far.address_wan(outer, host).unwrap();
        network.theirs.listen_port = port;
        network.stock.apply(&network.theirs).unwrap();

        network.inbound(Family::V4).carry(b"moved").unwrap();
        assert_endpoint_becomes(&gateway, (far.wan_address(outer, host).addr(), port).into());
        network.warm_up(&gateway);
        assert_fast_exchange(&network, &gateway, Family::V4);
        assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    }
}

#[test]
fn peer_roams_from_ipv4_to_ipv6() {
    for setup in Setup::BOTH_PATHS {
        let (mut network, gateway) = setup.connect();
        network.theirs.peers[0] = network.ours.as_peer(&network.near, Some(Family::V6));
        network.stock.apply(&network.theirs).unwrap();

        network.inbound(Family::V4).carry(b"moved").unwrap();
        let endpoint = (
            network.far.outside(Family::V6).address,
            network.theirs.listen_port,
        )
            .into();
        assert_endpoint_becomes(&gateway, endpoint);
        let tap = network.wan_tap();
        network.warm_up(&gateway);
        tap.find(|frame| frame.destination == endpoint).unwrap();
        assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    }
}

#[test]
fn different_preshared_keys_give_no_session() {
    let mut network = Setup::FAST.with_preshared_key().network();
    network.ours.peers[0].preshared_key = Some(PresharedKey::generate(&mut rand::rng()));
    let gateway = network.start();
    let (pipe, tap) = (network.outbound(Family::V4), network.wan_tap());
    pipe.send(b"must wait").unwrap();

    // The peer responds, but the gateway can only try again.
    tap.find(|frame| frame.payload.len() == 92).unwrap();
    let status = wait_for_status(&gateway, "a second initiation", |status| {
        status.handshakes.initiations_sent > 1
    });
    assert_eq!(
        (
            status.handshakes.completed,
            status.peers[0].latest_handshake
        ),
        (0, 0)
    );
    assert_eq!(pipe.receive(Duration::from_millis(10)).unwrap(), None);
}

//! The protocol's timers against the kernel's, in real time. The protocol crate tests the exact
//! bounds. These tests show that the timers see the fast path's traffic.

use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::checks::assert_all_on_path;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{INITIATION, Network, Setup, exclusive_cpus, message_type};
use tightwire_tests::traffic::{Pipe, UdpFrame};
use tightwire_tests::{Gateway, TIMEOUT, wait_up_to};

use crate::guest;

const MINUTE: Duration = Duration::from_secs(60);
/// The time from the first unanswered packet to a new handshake.
const SILENCE: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(250);

/// Each case has its own tunnel, since in sequence they would reach the rekey at 120 s.
#[test]
fn handshakes_start_only_when_the_peer_falls_silent() {
    guest();
    let cases: [fn(&Network, &Gateway); 3] = [idle, sending_until_silence, receiving];
    thread::scope(|scope| {
        for case in cases {
            scope.spawn(move || {
                // Three starts at once would take an emulated machine too long.
                let exclusive = exclusive_cpus();
                let (network, gateway) = Setup::FAST.connect();
                drop(exclusive);
                case(&network, &gateway);
            });
        }
    });
}

/// Neither side starts a handshake during `traffic`.
fn assert_no_handshake(gateway: &Gateway, traffic: impl FnOnce()) {
    let initiations = || {
        let handshakes = gateway.status().unwrap().handshakes;
        (handshakes.initiations_sent, handshakes.initiations_received)
    };
    let before = initiations();
    traffic();
    assert_eq!(initiations(), before);
}

fn assert_minute_without_handshake(network: &Network, gateway: &Gateway, pipe: &Pipe) {
    let traffic = || {
        let start = Instant::now();
        while start.elapsed() < MINUTE {
            pipe.carry(b"one way").unwrap();
            thread::sleep(PAUSE);
        }
    };
    assert_no_handshake(gateway, || {
        assert_all_on_path(network.setup, gateway, 1, traffic)
    });
}

fn idle(network: &Network, gateway: &Gateway) {
    assert_no_handshake(gateway, || {
        thread::sleep(MINUTE);
        let pipe = network.outbound(Family::V4);
        assert_all_on_path(network.setup, gateway, 1, || pipe.carry(b"lone").unwrap());
        // Only the peer's keepalive answers it.
        thread::sleep(SILENCE + Duration::from_secs(3));
    });
}

/// Only our keepalives keep the peer from starting a handshake.
fn receiving(network: &Network, gateway: &Gateway) {
    assert_minute_without_handshake(network, gateway, &network.inbound(Family::V4));
}

fn sending_until_silence(network: &Network, gateway: &Gateway) {
    let pipe = network.outbound(Family::V4);
    assert_minute_without_handshake(network, gateway, &pipe);

    // This packet answers all earlier packets, so the next is the first unanswered one.
    network.inbound(Family::V4).carry(b"last words").unwrap();
    network.drop_from_far_side();
    let (wan, start) = (network.wan_tap(), Instant::now());
    wait_up_to(SILENCE + TIMEOUT, "an initiation", || {
        pipe.carry(b"unanswered")?;
        let frames = wan.drain()?;
        let mut frames = frames.iter().filter_map(|frame| UdpFrame::parse(frame));
        Ok(frames.find(|frame| message_type(frame) == Some(INITIATION)))
    })
    .unwrap();
    // A slow machine can only delay the handshake. The lane's clock may lag a little.
    let waited = start.elapsed();
    println!("the handshake began after {waited:?}");
    assert!(waited > SILENCE - Duration::from_secs(1));
}

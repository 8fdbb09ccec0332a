//! Ping, UDP and TCP in both directions and both inner families, on the fast path.
//!
//! The cases cover every pair of values of the five settings, and all of the combinations of
//! threading, queues and outer family.

use tightwire_tests::checks::assert_fast_exchange;
use tightwire_tests::network::Family::{self, V4, V6};
use tightwire_tests::network::{LAN, Nic, WAN};
use tightwire_tests::rig::Initiator::{self, Stock, Tightwire};
use tightwire_tests::rig::Setup;

const WITH_PSK: bool = true;
const WITHOUT_PSK: bool = false;

fn carries_traffic(
    threading: &'static str,
    queues: u32,
    outer: Family,
    initiator: Initiator,
    preshared_key: bool,
) {
    let (network, gateway) = Setup {
        outer,
        initiator,
        preshared_key,
        ..Setup::FAST
    }
    .on(Nic::Usual { queues })
    .with_threading(threading)
    .connect();
    for inner in Family::BOTH {
        assert_fast_exchange(&network, &gateway, inner);
    }

    let status = gateway.status().unwrap();
    assert_eq!(status.threading, threading);
    let handshakes = status.handshakes;
    assert_eq!(handshakes.completed, 1);
    let roles = (
        handshakes.responses_received > 0,
        handshakes.responses_sent > 0,
    );
    assert_eq!(roles, (initiator == Tightwire, initiator == Stock));
    let endpoint = (
        network.far.outside(outer).address,
        network.theirs.listen_port,
    );
    assert_eq!(status.peers[0].endpoint, Some(endpoint.into()));

    for name in [LAN, WAN] {
        let port = status.port(name).unwrap();
        assert_eq!(port.rx_packets.len(), queues as usize);
    }
    // 64 flows of 90 datagrams leave a queue idle once in 25 million runs. The WAN has one flow.
    let received = &status.port(LAN).unwrap().rx_packets;
    assert!(
        received.iter().all(|&packets| packets >= 90),
        "{received:?}"
    );
}

#[test]
fn single_thread_initiates_over_ipv4() {
    carries_traffic("single", 1, V4, Tightwire, WITHOUT_PSK);
}

#[test]
fn single_thread_responds_over_ipv6_with_a_preshared_key() {
    carries_traffic("single", 1, V6, Stock, WITH_PSK);
}

#[test]
fn single_thread_on_four_queues_responds_over_ipv4() {
    carries_traffic("single", 4, V4, Stock, WITHOUT_PSK);
}

#[test]
fn single_thread_on_four_queues_initiates_over_ipv6_with_a_preshared_key() {
    carries_traffic("single", 4, V6, Tightwire, WITH_PSK);
}

#[test]
fn pipeline_responds_over_ipv4_with_a_preshared_key() {
    carries_traffic("pipeline", 1, V4, Stock, WITH_PSK);
}

#[test]
fn pipeline_initiates_over_ipv6() {
    carries_traffic("pipeline", 1, V6, Tightwire, WITHOUT_PSK);
}

#[test]
fn pipeline_on_four_queues_initiates_over_ipv4_with_a_preshared_key() {
    carries_traffic("pipeline", 4, V4, Tightwire, WITH_PSK);
}

#[test]
fn pipeline_on_four_queues_responds_over_ipv6() {
    carries_traffic("pipeline", 4, V6, Stock, WITHOUT_PSK);
}

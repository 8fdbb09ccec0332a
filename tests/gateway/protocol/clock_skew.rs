//! A clock that is set back, for one process alone, with libfaketime.

use std::thread;
use std::time::Duration;

use tightwire_tests::network::Family;
use tightwire_tests::operator::with_environment;
use tightwire_tests::rig::{Network, Setup, ip, wait_for_status};
use tightwire_tests::{Dataplane, Gateway, TunnelName, binary};

const YESTERDAY: &[&str] = &[
    "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1",
    "FAKETIME=-1d",
    "FAKETIME_DONT_FAKE_MONOTONIC=1",
    "FAKETIME_DISABLE_SHM=1",
];

fn start_yesterday(network: &Network) -> Gateway {
    // A peer refuses a second initiation within 20 ms.
    thread::sleep(Duration::from_millis(40));
    network.launch(with_environment(YESTERDAY, network.write_conf("")))
}

#[test]
fn a_gateway_whose_clock_was_set_back_is_still_accepted() {
    let (network, mut gateway) = Setup::KERNEL.connect();
    let today = gateway.status().unwrap().peers[0].latest_handshake;
    network.down(&network.ours);
    gateway.process().finish().unwrap();

    for _ in 0..2 {
        let mut gateway = start_yesterday(&network);
        network.establish();
        let status = gateway.status().unwrap();
        assert!(
            status.peers[0].latest_handshake < today - 80_000,
            "is libfaketime installed?"
        );
        assert_eq!(status.handshakes.initiations_sent, 1);
        assert!(
            gateway
                .terminate()
                .unwrap()
                .stderr
                .contains("behind its last handshake")
        );
    }
}

#[test]
fn an_initiator_whose_clock_was_set_back_is_refused_and_counted() {
    let mut network = Setup::KERNEL.network();
    network.far_wg("set", "listen-port 1");
    let mut theirs = network.theirs.clone();
    delete_far_device(&network);
    theirs.name = TunnelName::unique();
    let responder = Gateway::start(binary(), &network.far.gateway, &[theirs], Dataplane::KERNEL);
    let (responder, mut first) = (responder.unwrap(), network.launch(network.write_conf("")));
    network.establish();
    first.terminate().unwrap();

    // Under another name, the gateway has no record of its earlier timestamps.
    network.ours.name = TunnelName::unique();
    let _second = start_yesterday(&network);
    network.outbound(Family::V4).send(b"hello").unwrap();
    let status = wait_for_status(&responder, "a refusal", |it| it.drops["old_timestamp"] > 0);
    assert_eq!(status.handshakes.responses_sent, 1);
}

fn delete_far_device(network: &Network) {
    ip(
        &network.far.gateway,
        &format!("link del {}", network.theirs.name),
    );
}

//! The gateway picks the best path and cipher for the guest's kernel and CPUs, and reports them.

use std::thread;

use tightwire_tests::checks::{STREAM, assert_fast, assert_fast_exchange, assert_stream, counted};
use tightwire_tests::network::{Family, LAN, Nic};
use tightwire_tests::overload::assert_recovers;
use tightwire_tests::rig::Setup;
use tightwire_tests::traffic::Stream;

use crate::guest;

#[test]
fn the_best_path_and_cipher_are_used_and_named() {
    let (network, gateway) = Setup::FAST.connect();
    let status = gateway.status().unwrap();
    assert_eq!(status.crypto, guest().cipher);
    let lan = status.port(LAN).unwrap();
    match guest().zero_copy {
        true => assert_eq!(lan.reason, None),
        false => assert!(lan.reason().ends_with(" has no zero-copy"), "{lan:?}"),
    }

    let path = Nic::USUAL.best_path();
    let shown = gateway.command(&["show", &status.name]).unwrap().stdout;
    for text in [&shown, &gateway.log()] {
        assert!(text.contains(&format!("port {LAN}: {path}")), "{text}");
    }
    assert!(shown.contains(&format!("cipher: {}", guest().cipher)));
    assert_fast_exchange(&network, &gateway, Family::V4);
}

#[test]
fn a_pipeline_on_every_spare_cpu_keeps_order_and_loses_nothing() {
    let setup = Setup::FAST.on(Nic::Usual { queues: 4 });
    let (network, gateway) = setup.with_threading("pipeline").connect();
    let workers = guest().cpus.saturating_sub(2).max(1);
    assert_eq!(gateway.status().unwrap().workers, workers);

    let before = gateway.status().unwrap();
    // One flow each way reveals any reordering, and the window keeps several batches in flight.
    let stream = Stream {
        flows: 1,
        window: 100,
        ..STREAM
    };
    let (near, far) = network.hosts(Family::V4);
    assert_fast(counted(
        || gateway.status().unwrap(),
        || {
            thread::scope(|scope| {
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let stream = &stream;
                    scope.spawn(move || (0..4).for_each(|_| assert_stream(stream, from, to)));
                }
            });
        },
    ));
    let after = gateway.status().unwrap();
    assert_eq!(after.drops_since(&before), [].into());
    let working = after.threads.iter().filter(|it| it.batches_helped > 0);
    assert!(working.count() >= workers.min(2), "{:?}", after.threads);
    assert_recovers(&network, &gateway);
}

//! `tightwire restart` on zero-copy NICs, against the kernel's WireGuard.

use std::thread;
use std::time::Duration;

use tightwire_tests::checks::assert_fast_exchange;
use tightwire_tests::network::Family;
use tightwire_tests::offload::Protocol::Tcp;
use tightwire_tests::restart::restart;
use tightwire_tests::rig::Setup;
use tightwire_tests::traffic::Pipe;

/// A NIC drops what arrives while its queue is bound or released, so a probe may be lost.
const PROBE_INTERVAL: Duration = Duration::from_millis(50);

#[test]
fn tcp_survives_restarts_and_no_gap_exceeds_a_second() {
    let (network, gateway) = Setup::FAST.connect();
    let (near, far) = network.hosts(Family::V4);
    let connection = Tcp.connect(&near, &far);
    let pipes = [network.outbound(Family::V4), network.inbound(Family::V4)];
    let gaps = thread::scope(|scope| {
        let restarts = &scope.spawn(|| (0..2).for_each(|_| restart(&gateway)));
        // Counting lost probes leaves out the times in which the whole guest had no CPU.
        let longest_gap = |pipe: &Pipe| {
            let (mut missed, mut most) = (0, 0);
            while !restarts.is_finished() {
                pipe.send(b"probe").unwrap();
                thread::sleep(PROBE_INTERVAL);
                missed += 1;
                while pipe.receive(Duration::from_micros(1)).unwrap().is_some() {
                    missed = 0;
                }
                most = most.max(missed);
            }
            PROBE_INTERVAL * (most + 1)
        };
        thread::scope(|scope| {
            let probes = pipes
                .each_ref()
                .map(|pipe| scope.spawn(move || longest_gap(pipe)));
            while !restarts.is_finished() {
                connection.exchange();
                thread::sleep(PROBE_INTERVAL);
            }
            probes.map(|it| it.join().unwrap())
        })
    });
    println!("longest gaps: {gaps:?}");
    assert!(
        gaps.iter().all(|&it| it <= Duration::from_secs(1)),
        "{gaps:?}"
    );
    connection.transfer(1 << 20);
    assert_eq!(gateway.status().unwrap().handshakes.completed, 1);
    network.setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);
}

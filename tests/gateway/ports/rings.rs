//! Wake-ups, full rings and restarts. In zero-copy mode the host depends on our rings too.

use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::overload::{assert_recovers, during_flood, socket_counter, while_stopped};
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, threads, wait_for_status};
use tightwire_tests::{Gateway, wait_until};

/// The flood may crowd out a request on the wire, so this asks until three are answered.
fn assert_host_answers_ping(network: &Network, port: &str) {
    let asker = match port {
        LAN => network.near.host(Family::V4),
        _ => network.router.host(&network.near, Family::V4),
    };
    let gateway = network.near.outside(Family::V4).address.to_string();
    let arguments = ["-n", "-c", "3", "-i", "0.05", "-w", "15", &gateway];
    let ping = asker.namespace.run("ping", arguments).unwrap();
    ping.success().unwrap();
}

fn wait_until_asleep(gateway: &Gateway) {
    wait_until("every thread to sleep", || {
        let all = threads(gateway.id());
        all.iter().all(|it| it.contains("(sleeping)"))
    });
}

#[test]
fn a_lone_packet_after_idling_waits_for_nothing() {
    const ROUNDS: u64 = 9;
    /// The next timer would hide a missed wake-up, and timers are a second apart.
    const BEFORE_ANY_TIMER: Duration = Duration::from_millis(100);

    for threading in ["single", "pipeline"] {
        let (network, gateway) = Setup::FAST.with_threading(threading).connect();
        let before = gateway.status().unwrap().packets;
        for pipe in [network.outbound(Family::V4), network.inbound(Family::V4)] {
            let is_prompt = |_: &u64| {
                thread::sleep(Duration::from_millis(50));
                wait_until_asleep(&gateway);
                let sent = Instant::now();
                pipe.carry(b"all alone").unwrap();
                sent.elapsed() < BEFORE_ANY_TIMER
            };
            // A busy machine may delay a few rounds.
            assert!((0..ROUNDS).filter(is_prompt).count() as u64 > ROUNDS / 2);
        }
        wait_for_status(&gateway, "all to have taken the fast path", |status| {
            let fast = status.packets.since(before).fast;
            (fast.encrypted, fast.decrypted) == (ROUNDS, ROUNDS)
        });
    }
}

#[test]
fn the_host_answers_on_a_flooded_port_and_the_gateway_recovers() {
    let _exclusive = exclusive_cpus();
    for (port, threading) in [(LAN, "single"), (WAN, "pipeline")] {
        let (network, mut gateway) = Setup::FAST.with_threading(threading).connect();
        during_flood(&network, port, || {
            // A flood is sure to fill the ring only while the lane is stopped.
            while_stopped(&mut gateway, |gateway| {
                wait_until("the receive ring to overflow", || {
                    socket_counter(gateway, |it| it.rx_ring_full) > 1000
                });
                assert_host_answers_ping(&network, port);
            });
            assert_host_answers_ping(&network, port);
        });
        assert_recovers(&network, &gateway);
        let status = gateway.status().unwrap();
        assert!(status.port(port).unwrap().rx_overflows[0] > 1000);
    }
}

#[test]
fn the_gateway_stops_and_restarts_under_a_flood() {
    let _exclusive = exclusive_cpus();
    let (network, mut gateway) = Setup::FAST.connect();
    during_flood(&network, LAN, || {
        for is_clean in [true, false, true, false] {
            wait_for_status(&gateway, "the flood to take the fast path", |status| {
                status.packets.fast.encrypted > 1000
            });
            match is_clean {
                true => drop(gateway.terminate().unwrap().success().unwrap()),
                false => gateway.kill().unwrap(),
            }
            // The driver is back on buffers of its own.
            assert_host_answers_ping(&network, LAN);
            gateway.restart().unwrap();
            network.setup.assert_paths(&gateway);
        }
    });
    assert_recovers(&network, &gateway);
}

#[test]
fn a_port_that_goes_down_under_traffic_loses_no_frames() {
    let _exclusive = exclusive_cpus();
    let (network, gateway) = Setup::FAST.connect();
    let (outbound, inbound) = (network.outbound(Family::V4), network.inbound(Family::V4));
    for _ in 0..3 {
        thread::scope(|scope| {
            let going_down = scope.spawn(|| network.set_lan("down"));
            while !going_down.is_finished() {
                // The near host may have lost its carrier.
                let _ = outbound.send(b"under way");
                inbound.send(b"under way").unwrap();
            }
        });
        network.set_lan("up");
    }
    assert_recovers(&network, &gateway);
}

#[test]
fn a_port_that_is_down_at_the_start_gets_its_best_path() {
    let network = Setup::FAST.network();
    network.set_lan("down");
    let gateway = network.start();
    network.set_lan("up");
    network.setup.assert_paths(&gateway);
    assert_recovers(&network, &gateway);
}

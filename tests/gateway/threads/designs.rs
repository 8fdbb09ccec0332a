//! The threading designs, on several queues and lanes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use tightwire_tests::checks::{DATAGRAMS, STREAM, assert_all_on_path, assert_stream};
use tightwire_tests::network::{Family, Nic, WAN};
use tightwire_tests::overload::{assert_recovers, while_stopped};
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, wait_for_status};
use tightwire_tests::traffic::{IpPacket, Stream};
use tightwire_tests::{Gateway, Relay, Status, TIMEOUT, ThreadStatus, machine, wait_for};

/// Connects on four queues. With eight CPUs, four further lanes run without a queue.
fn connect(threading: &'static str) -> (Network, Gateway) {
    let has_eight = machine::cpus().unwrap().len() >= 8;
    let mut setup = Setup::FAST.on(Nic::Usual { queues: 4 });
    setup.dataplane.options = match threading {
        "single" => &[],
        "pipeline" => &["lanes = 2"],
        "auto" | "inline" if has_eight => &["lanes = 8"],
        _ => &["lanes = 4"],
    };
    setup.with_threading(threading).connect()
}

/// The increase of a counter, for each thread.
fn rise(after: &Status, before: &Status, count: fn(&ThreadStatus) -> u64) -> Vec<u64> {
    let pairs = after.threads.iter().zip(&before.threads);
    pairs.map(|(now, then)| count(now) - count(then)).collect()
}

/// Many flows go each way without loss or overtaking. Returns the counters on the wire, and the
/// packets of each thread.
fn send_many_flows(threading: &'static str) -> (Vec<u64>, Vec<u64>) {
    /// The position of a data message's counter, from the start of the UDP header.
    const COUNTER: std::ops::Range<usize> = 16..24;
    let (network, gateway) = connect(threading);
    let (wan, ours) = (network.wan_tap(), network.near.outside(Family::V4).address);
    let (near, far) = network.hosts(Family::V4);
    let stream = Stream {
        flows: 256,
        window: 64,
        lengths: 8..=200,
    };
    let counter = |packet: IpPacket| {
        let is_ours = packet.source() == ours && packet.protocol() == IpPacket::UDP;
        is_ours.then(|| u64::from_le_bytes(packet.payload()[COUNTER].try_into().unwrap()))
    };
    let (before, mut counters) = (gateway.status().unwrap(), Vec::new());
    assert_all_on_path(network.setup, &gateway, 2 * DATAGRAMS, || {
        assert_stream(&stream, &near, &far);
        counters = wan.gather(DATAGRAMS as usize, counter).unwrap();
        assert_stream(&stream, &far, &near);
    });
    let after = gateway.status().unwrap();
    assert_eq!(after.threading, threading);
    assert_eq!(after.drops_since(&before), [].into());
    let received = &after.ports[0].rx_packets;
    assert!(received.iter().all(|&it| it >= 20), "{received:?}");
    assert_recovers(&network, &gateway);
    (counters, rise(&after, &before, |thread| thread.packets))
}

fn assert_in_order_from_one_lane(threading: &'static str) {
    let (counters, packets) = send_many_flows(threading);
    assert_eq!(counters.windows(2).find(|pair| pair[0] >= pair[1]), None);
    if threading != "auto" {
        assert!(packets[0] >= 2 * DATAGRAMS && packets[1..].iter().all(|&it| it == 0));
    }
}

#[test]
fn single_keeps_the_order_of_flows_and_counters() {
    assert_in_order_from_one_lane("single");
}

#[test]
fn a_pipeline_of_two_lanes_keeps_the_order_of_flows_and_counters() {
    assert_in_order_from_one_lane("pipeline");
}

#[test]
fn inline_keeps_the_order_of_flows_and_counters() {
    assert_in_order_from_one_lane("inline");
}

#[test]
fn auto_keeps_the_order_of_flows_and_counters() {
    assert_in_order_from_one_lane("auto");
}

#[test]
fn rss_seals_on_every_lane_and_keeps_the_order_of_flows_and_within_the_window() {
    let (mut counters, packets) = send_many_flows("rss");
    assert!(packets.iter().all(|&it| it >= 20), "{packets:?}");
    let mut highest = 0;
    for &counter in &counters {
        highest = counter.max(highest);
        assert!(highest - counter < 4096);
    }
    counters.sort();
    assert_eq!(counters.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn auto_migrates_a_peer_to_its_queue_without_loss_or_reordering() {
    let (network, gateway) = connect("auto");
    let (near, far) = network.hosts(Family::V4);
    let before = gateway.status().unwrap();
    // Each stream has a new port, and so most likely another queue.
    let stream = Stream { flows: 1, ..STREAM };
    let moves = || gateway.status().unwrap().peer_moves - before.peer_moves;
    let streams = (0..1000).take_while(|_| moves() < 3).inspect(|_| {
        assert_all_on_path(network.setup, &gateway, DATAGRAMS, || {
            assert_stream(&stream, &near, &far);
        });
    });
    assert!(streams.count() < 1000);
    assert_eq!(gateway.status().unwrap().drops_since(&before), [].into());
}

#[test]
fn a_tunnel_on_one_queue_is_decrypted_by_several_threads() {
    /// The burst fits into a receive ring.
    const BURST: usize = 30 * STREAM.window;
    for threading in ["auto", "pipeline"] {
        let (network, mut gateway) = connect(threading);
        let relay = Relay::new(&network);
        let flows = [(); STREAM.window].map(|()| network.inbound(Family::V4));
        let before = gateway.status().unwrap();
        let burst_is_shared = |_: &usize| {
            let window = |_| {
                flows.iter().for_each(|it| it.send(&[7; 1300]).unwrap());
                relay.take(STREAM.window)
            };
            let sealed: Vec<_> = (0..BURST / STREAM.window).flat_map(window).collect();
            let opened = gateway.status().unwrap().packets.fast.decrypted + BURST as u64;
            while_stopped(&mut gateway, |_| {
                sealed.iter().for_each(|it| relay.pass(it))
            });
            let after = wait_for_status(&gateway, "the burst to be opened", |status| {
                status.packets.fast.decrypted >= opened
            });
            rise(&after, &before, |it| it.batches_helped)
                .iter()
                .sum::<u64>()
                > 0
        };
        // On a busy machine the lane may be done before a helper gets a core.
        assert!((0..50).find(burst_is_shared).is_some(), "{threading}");
        let [then, now] =
            [before, gateway.status().unwrap()].map(|it| it.port(WAN).unwrap().clone());
        let queues = now.rx_packets.iter().zip(&then.rx_packets);
        assert_eq!(
            queues.filter(|(now, then)| now > then).count(),
            1,
            "{now:?}"
        );
    }
}

#[test]
fn auto_moves_a_peer_off_a_core_that_another_process_has_taken() {
    let _exclusive = exclusive_cpus();
    let cpus = machine::cpus().unwrap();
    let pinned: &str = format!("cpus = {:?}", &cpus[..2]).leak();
    let mut setup = Setup::FAST;
    setup.dataplane.options = vec![pinned].leak();
    let (network, gateway) = setup.connect();
    let (near, far) = network.hosts(Family::V4);
    let lane = || gateway.status().unwrap().peers[0].lane.unwrap();
    let (first, is_done) = (lane(), AtomicBool::new(false));
    let core = network.near.gateway.confined_to(cpus[first]);
    let hog = || {
        let start = Instant::now();
        while !is_done.load(Relaxed) && start.elapsed() < TIMEOUT {
            std::hint::spin_loop();
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| core.enter(hog)));
        let moved = wait_for("the peer to move", || {
            assert_all_on_path(setup, &gateway, DATAGRAMS, || {
                assert_stream(&STREAM, &near, &far)
            });
            Ok((lane() != first).then_some(()))
        });
        is_done.store(true, Relaxed);
        moved.unwrap();
    });
}

//! Under a flood of invalid messages, memory stays bounded, tunnels forward and new peers connect.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tightwire_tests::network::Family;
use tightwire_tests::overload::{get_through, repeat_during};
use tightwire_tests::rig::{Setup, exclusive_cpus};
use tightwire_tests::traffic::Flood;
use tightwire_tests::{Crowd, Guest, Junk, Status, machine, slowdown, wait_up_to};

/// A handshake retry takes five seconds, and a cookie costs one retry.
const LIMIT: Duration = Duration::from_secs(90);
/// More than the handshake queue takes from one source, and more than a receive ring holds.
const BURST: u64 = 3000;
/// The pause after a burst, as a multiple of the burst's duration. The pause lets an unoptimised
/// gateway keep up on any machine.
const PAUSE: u32 = 6;
/// A gateway that kept this many messages would grow by 15 MB or more.
const MESSAGES: u64 = 100_000;
/// This allows for the handshake queue, and for serving `show`.
const MOST_GROWTH: u64 = 5 << 20;
const VICTIM: usize = 0;

/// The pause after a burst that took the time `burst`.
fn pause(junk: Junk, burst: Duration) -> Duration {
    match (junk, Guest::current()) {
        // An emulated gateway needs seconds for a burst's cookies, and is under load meanwhile.
        (Junk::ForgedSources, Some(_)) => Duration::from_secs(4),
        // The load state lasts a second.
        _ => (burst * PAUSE).min(Duration::from_millis(500)),
    }
}

fn during(junk: Junk, mut flood: Flood, work: impl FnOnce()) {
    let send_burst = |is_over: &AtomicBool| {
        let (start, mut sent) = (Instant::now(), 0);
        while sent < BURST && !is_over.load(Relaxed) {
            sent += flood.step().unwrap();
        }
        thread::sleep(pause(junk, start.elapsed()));
    };
    repeat_during(send_burst, work);
}

fn assert_withstands(setup: Setup, kinds: &[Junk]) {
    let _exclusive = exclusive_cpus();
    let mut network = setup.network();
    let (router, near) = (&network.router, &network.near);
    let mut crowd = Crowd::new(1 + kinds.len(), router, near, &network.ours).unwrap();
    network.ours.peers.extend(crowd.peers(false));
    let gateway = network.start();
    setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_eq!(crowd.call(VICTIM..1, 1, LIMIT).unwrap().arrived, 1);
    let messages = MESSAGES / u64::from(slowdown());

    for (&junk, new_peer) in kinds.iter().zip(1..) {
        println!("{junk}");
        let before = gateway.status().unwrap();
        let memory = machine::own_memory(gateway.id()).unwrap();
        let wait_long = |what, is_enough: &dyn Fn(&Status) -> bool| {
            wait_up_to(
                LIMIT,
                what,
                || Ok(Some(gateway.status()?).filter(is_enough)),
            )
            .unwrap()
        };
        during(junk, crowd.flood(junk, VICTIM).unwrap(), || {
            let has_begun =
                |status: &Status| status.drops[junk.cause()] > before.drops[junk.cause()];
            wait_long("the flood to begin", &has_begun);
            let attendance = crowd.call(new_peer..new_peer + 1, 1, LIMIT).unwrap();
            assert_eq!(attendance.arrived, 1, "{attendance:?}");
            if let Junk::ForgedSources = junk {
                // Without a cookie, the new peer would have connected while there was no load.
                assert!(attendance.cookies > 0, "{attendance:?}");
            }
            let during = wait_long("the flood to be counted", &|status| {
                status.drops_since(&before).values().sum::<u64>() >= messages
            });
            get_through(&network.outbound(Family::V4));
            get_through(&network.inbound(Family::V4));
            if !setup.dataplane.ports.is_empty() {
                wait_long("both packets on the fast path", &|status| {
                    let moved = status.packets.since(during.packets).fast;
                    moved.encrypted > 0 && moved.decrypted > 0
                });
            }
            let grown = machine::own_memory(gateway.id())
                .unwrap()
                .saturating_sub(memory);
            assert!(grown < MOST_GROWTH, "{grown} bytes");
        });

        let after = gateway.status().unwrap();
        assert_eq!(after.handshakes.completed, before.handshakes.completed + 1);
        // The victim is the second peer, and has not roamed to the flood's source.
        assert_eq!(after.peers[1].endpoint, before.peers[1].endpoint);
    }
}

const WITHOUT_LOAD: [Junk; 4] = [
    Junk::BadTags,
    Junk::UnknownIndices,
    Junk::Replays,
    Junk::BadMac1,
];

#[test]
fn the_fast_path_withstands_bad_tags_unknown_indices_replays_and_bad_mac1() {
    assert_withstands(Setup::FAST, &WITHOUT_LOAD);
}

#[test]
fn the_kernel_path_withstands_bad_tags() {
    assert_withstands(Setup::KERNEL, &[Junk::BadTags]);
}

#[test]
fn a_gateway_withstands_initiations_with_a_valid_mac1() {
    assert_withstands(Setup::FAST, &[Junk::ForgedSources]);
}

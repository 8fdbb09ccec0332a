//! Packets that the WAN delays or repeats.

use tightwire_tests::checks::{STREAM, assert_all_on_path};
use tightwire_tests::network::Family;
use tightwire_tests::rig::Setup;
use tightwire_tests::{Relay, TIMEOUT};

#[test]
fn packet_that_is_4000_places_late_arrives_and_a_duplicate_does_not() {
    const PLACES: usize = 4000;
    for setup in [
        Setup::FAST,
        Setup::FAST.with_threading("pipeline"),
        Setup::FAST.with_threading("rss"),
        Setup::KERNEL,
    ] {
        let (network, gateway) = setup.connect();
        let (relay, pipe) = (Relay::new(&network), network.inbound(Family::V4));
        let seal = |payload: &[u8], count| {
            (0..count).for_each(|_| pipe.send(payload).unwrap());
            relay.take(count)
        };
        let assert_arrives = |packet, payload: &[u8]| {
            relay.pass(packet);
            assert_eq!(pipe.receive(TIMEOUT).unwrap().as_deref(), Some(payload));
        };
        let late = seal(b"late", 1);
        let windows = (0..PLACES / STREAM.window).map(|_| seal(b"punctual", STREAM.window));
        let punctual: Vec<_> = windows.flatten().collect();
        let last = seal(b"last", 1);

        let before = gateway.status().unwrap();
        assert_all_on_path(setup, &gateway, PLACES as u64 + 2, || {
            for packet in &punctual {
                assert_arrives(packet, b"punctual");
            }
            relay.pass(&punctual[1]);
            assert_arrives(&late[0], b"late");
            relay.pass(&late[0]);
            assert_arrives(&last[0], b"last");
        });
        let after = gateway.status().unwrap();
        assert_eq!(after.drops_since(&before), [("replay", 2)].into());
    }
}

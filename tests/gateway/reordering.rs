//! Packets that the WAN delays or repeats, and the order in which ours leave.

use tightwire_testbed::PATIENCE;
use tightwire_testbed::network::{Family, LAN, Nic};
use tightwire_testbed::traffic::{IpPacket, Stream};

use crate::relay::Relay;
use crate::rig::Setup;
use crate::traffic::{DATAGRAMS, STREAM, assert_all_on_path, assert_stream};

#[test]
fn packet_that_is_4000_places_late_arrives_and_a_duplicate_does_not() {
    const PLACES: usize = 4000;
    for setup in [
        Setup::FAST,
        Setup::FAST.with_threading("pipeline"),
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
            assert_eq!(pipe.receive(PATIENCE).unwrap().as_deref(), Some(payload));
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

#[test]
fn flows_from_every_queue_leave_in_the_order_of_their_counters() {
    /// In the UDP header and the data message.
    const COUNTER: std::ops::Range<usize> = 16..24;
    for threading in ["single", "pipeline"] {
        let setup = Setup::FAST.on(Nic::Usual { queues: 4 });
        let (network, gateway) = setup.with_threading(threading).connect();
        let (wan, ours) = (network.wan_tap(), network.near.outside(Family::V4).address);
        let (near, far) = network.hosts(Family::V4);
        let stream = Stream {
            flows: 128,
            window: 64,
            lengths: 8..=200,
        };
        assert_all_on_path(setup, &gateway, DATAGRAMS, || {
            assert_stream(&stream, &near, &far)
        });

        let counter = |packet: IpPacket| {
            let is_ours = packet.source() == ours && packet.protocol() == IpPacket::UDP;
            is_ours.then(|| u64::from_le_bytes(packet.payload()[COUNTER].try_into().unwrap()))
        };
        let counters = wan.gather(DATAGRAMS as usize, counter).unwrap();
        let step_back = counters.windows(2).find(|pair| pair[0] >= pair[1]);
        assert_eq!(step_back, None);
        let status = gateway.status().unwrap();
        let received = &status.port(LAN).unwrap().rx_packets;
        assert!(
            received.iter().all(|&packets| packets >= 20),
            "{received:?}"
        );
    }
}

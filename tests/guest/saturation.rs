//! Rings that only a real driver can fill or empty.

use std::time::Duration;

use tightwire_testbed::network::{Family, LAN, Nic};
use tightwire_testbed::{Dataplane, Gateway, Status};

use crate::guest;
use crate::pressure::{
    BURST, assert_recovers, assert_recovers_with_ring, burst, socket_counter, while_frozen,
};
use crate::rig::{Setup, wait_for_status};

fn times_found_empty(gateway: &Gateway) -> u64 {
    socket_counter(gateway, |kernel| kernel.rx_fill_ring_empty_descs)
}

#[test]
fn the_largest_nic_ring_never_empties_the_fill_ring() {
    guest();
    let network = Setup::FAST.network();
    let lan = network.near.gateway.link(LAN).unwrap();
    let ring = lan.set_receive_ring(u32::MAX).unwrap();
    lan.wait_until_usable().unwrap();
    let mut gateway = network.start();
    network.warm_up(&gateway);

    let before = times_found_empty(&gateway);
    while_frozen(&mut gateway, |_| drop(burst(&network, b"one of many")));
    assert_eq!(times_found_empty(&gateway), before);
    assert_recovers_with_ring(&network, &gateway, ring);
}

/// The frames were counted for the ring that the NIC had at the start.
#[test]
fn the_gateway_recovers_from_an_empty_fill_ring() {
    let (network, mut gateway) = Setup::FAST.connect();
    let lan = network.near.gateway.link(LAN).unwrap();
    let ring = lan.set_receive_ring(u32::MAX).unwrap();
    lan.wait_until_usable().unwrap();

    let before = times_found_empty(&gateway);
    while_frozen(&mut gateway, |_| drop(burst(&network, b"one of many")));
    // In copy mode the NIC has buffers of its own.
    assert_eq!(times_found_empty(&gateway) > before, guest().zero_copy);
    assert_recovers_with_ring(&network, &gateway, ring);
}

#[test]
fn a_full_transmit_ring_drops_and_counts_and_then_drains_unaided() {
    for dataplane in [Dataplane::AUTO, Dataplane::COPY] {
        let (network, gateway) = Setup {
            wan: Nic::Slow,
            dataplane,
            ..Setup::FAST
        }
        .connect();
        let before = gateway.status().unwrap();
        let mut pipes = Vec::new();
        let refused = |status: &Status| status.drops["tx_ring_full"];
        while refused(&gateway.status().unwrap()) == 0 {
            assert!(pipes.len() < 3, "the wire keeps up");
            pipes.push(burst(&network, &[7; 700]));
        }

        // Nothing wakes the lane now: it must come back by itself for what the driver has not taken.
        let mut arrived = 0;
        for pipe in &pipes {
            while let Some(payload) = pipe.receive(Duration::from_secs(2)).unwrap() {
                assert_eq!(payload, [7; 700]);
                arrived += 1;
            }
        }
        wait_for_status(&gateway, "every packet to be counted", |status| {
            let sent = status.packets.since(before.packets).fast.encrypted;
            let overflows: u64 = status.port(LAN).unwrap().rx_overflows.iter().sum();
            sent == arrived && sent + refused(status) + overflows == pipes.len() as u64 * BURST
        });
        network.outbound(Family::V4).carry(b"room again").unwrap();
        assert_recovers(&network, &gateway);
    }
}

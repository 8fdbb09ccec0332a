//! Rings that only a real driver can fill or empty.

use std::fs;
use std::time::Duration;

use tightwire_tests::network::{Family, LAN, Nic};
use tightwire_tests::overload::{
    BURST, assert_recovers, burst, get_through, socket_counter, while_stopped,
};
use tightwire_tests::rig::{Network, Setup, wait_for_status};
use tightwire_tests::{Dataplane, Gateway, Status};

use crate::guest;

fn times_found_empty(gateway: &Gateway) -> u64 {
    socket_counter(gateway, |kernel| kernel.rx_fill_ring_empty_descs)
}

fn set_lan_ring(network: &Network, descriptors: u32) {
    let lan = network.near.gateway.link(LAN).unwrap();
    lan.set_receive_ring(descriptors).unwrap();
    lan.wait_until_usable().unwrap();
}

/// Lost frames could hide in a large NIC ring, so frames are counted with the usual ring size.
fn assert_recovers_from_largest_ring(network: &Network, gateway: &Gateway) {
    get_through(&network.outbound(Family::V4));
    set_lan_ring(network, Nic::RING);
    // The kernel keeps the frames of the old ring, and uses them up before any others.
    burst(network, b"one of many");
    assert_recovers(network, gateway);
}

#[test]
fn the_largest_nic_ring_never_empties_the_fill_ring() {
    guest();
    let network = Setup::FAST.network();
    set_lan_ring(&network, u32::MAX);
    let mut gateway = network.start();
    network.warm_up(&gateway);

    let before = times_found_empty(&gateway);
    while_stopped(&mut gateway, |_| drop(burst(&network, b"one of many")));
    assert_eq!(times_found_empty(&gateway), before);
    assert_recovers_from_largest_ring(&network, &gateway);
}

/// The frame pool was sized for the ring that the NIC had at the start.
#[test]
fn the_gateway_recovers_from_an_empty_fill_ring() {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let series = release
        .split('.')
        .map_while(|number| number.parse::<u32>().ok());
    assert!(
        !guest().zero_copy || series.ge([7, 3]),
        "this needs Linux 7.3: an older virtio_net may corrupt memory when a bound ring grows"
    );
    let (network, mut gateway) = Setup::FAST.connect();
    set_lan_ring(&network, u32::MAX);

    let before = times_found_empty(&gateway);
    while_stopped(&mut gateway, |_| drop(burst(&network, b"one of many")));
    // In copy mode the NIC has buffers of its own.
    assert_eq!(times_found_empty(&gateway) > before, guest().zero_copy);
    assert_recovers_from_largest_ring(&network, &gateway);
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

        // Nothing wakes the lane now, so it must retry by itself what the driver has not taken.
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

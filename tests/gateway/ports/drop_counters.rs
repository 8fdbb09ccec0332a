//! Packets that are lost outside a lane are counted too.

use tightwire_tests::Status;
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::overload::{BURST, burst, while_stopped};
use tightwire_tests::rig::{DATA, Setup, wait_for_status};

#[test]
fn every_packet_of_a_burst_from_the_lan_is_sent_or_counted() {
    for setup in Setup::BOTH_PATHS {
        let (network, mut gateway) = setup.connect();
        let before = gateway.status().unwrap();
        while_stopped(&mut gateway, |_| drop(burst(&network, b"one of many")));
        let lost = |status: &Status| match status.port(LAN) {
            Ok(port) => port.rx_overflows.iter().sum(),
            Err(_) => status.drops["tun_queue_full"],
        };
        let after = wait_for_status(&gateway, "every packet to be counted", |status| {
            let moved = status.packets.since(before.packets);
            moved.fast.encrypted + moved.kernel.encrypted + lost(status) == BURST
        });
        assert!(lost(&after) > 0, "{after:?}");
    }
}

#[test]
fn datagrams_that_overflow_the_socket_are_counted() {
    let (network, mut gateway) = Setup::KERNEL.connect();
    let router = network.router.host(&network.near, Family::V4);
    let socket = router.udp_socket().unwrap();
    let ours = network.near.outside(Family::V4).address;
    let mut message = [0; 1400];
    message[..4].copy_from_slice(&DATA.to_le_bytes());
    let count = 10_000;
    while_stopped(&mut gateway, |_| {
        for _ in 0..count {
            let to = (ours, network.ours.listen_port);
            socket.send_to(&message, to).unwrap();
        }
    });
    let after = wait_for_status(&gateway, "the overflow to be counted", |status| {
        status.drops["udp_queue_full"] > 0
    });
    assert!(after.drops["udp_queue_full"] < count, "{after:?}");
}

#[test]
fn frames_that_the_link_drops_are_counted_and_hold_up_no_others() {
    let (network, mut gateway) = Setup::ON_VETH.connect();
    let far_end = network.router.link(&network.near).unwrap();
    far_end.set_mtu(1280).unwrap();
    let pipe = network.outbound(Family::V4);
    // The gateway is stopped so that the packets reach the transmit ring together.
    while_stopped(&mut gateway, |_| {
        (0..5).for_each(|_| pipe.send(&[0; 1350]).unwrap());
    });
    pipe.carry(b"short enough").unwrap();
    assert_eq!(gateway.status().unwrap().port(WAN).unwrap().tx_drops, 5);
}

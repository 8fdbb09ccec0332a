//! Packets that are lost outside the lane still have their counter.

use std::fs;

use rustix::process::Signal;
use tightwire_testbed::network::{Family, LAN, Nic, Veth, WAN};
use tightwire_testbed::traffic::Pipe;
use tightwire_testbed::{Gateway, Status, wait_for};

use crate::rig::{DATA, Setup, wait_for_status};

/// More than the TUN device or a receive ring holds.
const BURST: u64 = 3000;

/// Runs `traffic` while the gateway takes no packets.
fn while_frozen(gateway: &mut Gateway, traffic: impl FnOnce()) {
    let process = gateway.process();
    process.signal(Signal::STOP).unwrap();
    wait_for("every thread to stop", || {
        for thread in fs::read_dir(format!("/proc/{}/task", process.id()))? {
            let status = fs::read_to_string(thread?.path().join("status"));
            if status.is_ok_and(|status| !status.contains("(stopped)")) {
                return Ok(None);
            }
        }
        Ok(Some(()))
    })
    .unwrap();
    traffic();
    process.signal(Signal::CONT).unwrap();
}

#[test]
fn every_packet_of_a_burst_from_the_lan_is_sent_or_counted() {
    for setup in Setup::BOTH_PATHS {
        let (network, mut gateway) = setup.connect();
        let (pipe, before) = (network.outbound(Family::V4), gateway.status().unwrap());
        let to_gateway = Pipe::open(
            &network.near.host(Family::V4),
            &network.near.outside(Family::V4),
        )
        .unwrap();
        while_frozen(&mut gateway, || {
            for number in 0..BURST {
                pipe.send(b"one of many").unwrap();
                // Keeps the link's own queue from overflowing.
                if number % 64 == 0 {
                    to_gateway.carry(b"marker").unwrap();
                }
            }
        });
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
    while_frozen(&mut gateway, || {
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
    let (network, gateway) = Setup::FAST.on(Nic::Veth(Veth::WIRE)).connect();
    let far_end = network.router.link(&network.near).unwrap();
    far_end.set_mtu(1280).unwrap();
    let pipe = network.outbound(Family::V4);
    (0..5).for_each(|_| pipe.send(&[0; 1350]).unwrap());
    pipe.carry(b"short enough").unwrap();
    assert_eq!(gateway.status().unwrap().port(WAN).unwrap().tx_drops, 5);
}

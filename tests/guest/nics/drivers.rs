//! The drivers' limits on MTU, queues and zero-copy.

use std::collections::BTreeSet;
use std::time::Duration;

use tightwire_tests::checks::{assert_fast_exchange, assert_ping, exchange};
use tightwire_tests::icmp::assert_too_big;
use tightwire_tests::jumbo::{
    JUMBO, JUMBO_TUNNEL, assert_long_streams, enable_jumbo, has_multi_buffer, wait_for_fast_packets,
};
use tightwire_tests::network::{Family, LAN, Nic, WAN};
use tightwire_tests::overload::{
    assert_recovers, burst, get_through, socket_counter, while_stopped,
};
use tightwire_tests::rig::{Network, Setup, run, set_link, wait_for_port, wait_for_status};
use tightwire_tests::traffic::{Pipe, pattern};
use tightwire_tests::{Dataplane, Gateway, kernel_is_at_least, wait_for, wait_for_log};

use crate::guest;

fn assert_host_takes_full_frames(network: &Network, mtu: u32) {
    let (host, gateway) = (
        network.near.host(Family::V4),
        network.near.outside(Family::V4),
    );
    let payload = (mtu - 28).to_string();
    assert_ping(
        &host,
        &gateway,
        &["-M", "do", "-s", &payload, "-p", "c0ffee"],
    );
}

fn assert_path(gateway: &Gateway, name: &str, path: &str, reason: &str) {
    let status = gateway.status().unwrap();
    let port = status.port(name).unwrap();
    assert_eq!(port.path, path, "{port:?}");
    assert!(port.reason().contains(reason), "{port:?}");
}

#[test]
fn every_mtu_that_xdp_allows_keeps_the_best_path() {
    guest();
    // The first two are on either side of a small frame's capacity. The last is igb's limit.
    for mtu in [1743, 1744, 3046] {
        let network = Setup::FAST.network();
        network.set_lan_mtu(mtu);
        let gateway = network.start();
        network.setup.assert_paths(&gateway);
        network.warm_up(&gateway);
        assert_host_takes_full_frames(&network, mtu);
        for family in Family::BOTH {
            assert_too_big(&network, family, mtu as usize);
        }
    }
}

/// virtio-net has multi-buffer XDP only in copy mode, and while `rx-gro-hw` is on, the kernel path
/// is preferred to copy mode. igb has no multi-buffer XDP.
#[test]
fn a_jumbo_mtu_steps_down_and_names_the_limit() {
    guest();
    let network = Setup::FAST.network();
    network.set_lan_mtu(JUMBO);
    let gateway = network.start();
    let is_igb = run(&network.near.gateway, &format!("ethtool -i {LAN}")).contains("driver: igb");
    let (path, reason) = match (has_multi_buffer(), is_igb, guest().zero_copy) {
        (false, ..) => ("kernel", "Linux before 6.6"),
        (_, true, _) => (
            "kernel",
            "no multi-buffer XDP, so XDP needs an MTU up to 3046",
        ),
        (.., true) => (
            "kernel",
            "no multi-buffer zero-copy, so zero-copy needs an MTU up to 3506",
        ),
        _ => ("copy", "zero-copy"),
    };
    assert_path(&gateway, LAN, path, reason);
    assert_path(&gateway, WAN, Nic::USUAL.best_path(), "");
    network.establish();
    assert_host_takes_full_frames(&network, JUMBO);
    for family in Family::BOTH {
        assert_too_big(&network, family, 8000);
    }
    network.set_lan_mtu(1500);
    wait_for_port(&gateway, LAN, |port| port.path == Nic::USUAL.best_path());
    assert_recovers(&network, &gateway);
}

#[test]
fn virtio_carries_jumbo_frames_and_a_full_transmit_ring_refuses_them_whole() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::Slow,
        ..Setup::FAST
    };
    let network = setup.network();
    enable_jumbo(&network);
    let gateway = network.start();
    if !has_multi_buffer() {
        return assert_path(&gateway, WAN, "kernel", "Linux before 6.6");
    }
    wait_for_fast_packets(&network, &gateway, JUMBO_TUNNEL);

    let pipe = network.outbound(Family::V4);
    let full = wait_for("the transmit ring to fill", || {
        (0..64).try_for_each(|_| pipe.send(pattern(0, 8800)))?;
        let status = gateway.status()?;
        Ok((status.drops.get("tx_ring_full") > Some(&0)).then_some(status))
    });
    // The counter counts packets, and each packet takes three descriptors.
    assert!(full.unwrap().frames.sending <= 1024 / 3 + 2);
    while let Some(arrived) = pipe.receive(Duration::from_secs(1)).unwrap() {
        assert!(arrived == pattern(0, 8800));
    }
    let idle = wait_for_status(&gateway, "the frames to return to the pool", |status| {
        (status.frames.processing, status.frames.sending) == (0, 0)
    });
    let frames = idle.frames;
    assert_eq!(
        frames.free + frames.receiving + frames.with_drivers,
        frames.total
    );
    assert_eq!(socket_counter(&gateway, |it| Some(it.tx_invalid_descs)), 0);
}

#[test]
fn virtio_leaves_zero_copy_when_its_mtu_grows_to_a_jumbo_one() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::CopyOnly,
        ..Setup::FAST.with_options(&["mtu = 8920"])
    };
    let (network, gateway) = setup.connect();
    // An older virtio-net accepts the MTU, although the attached program lacks multi-buffer
    // support.
    enable_jumbo(&network);
    if !has_multi_buffer() {
        wait_for_port(&gateway, LAN, |port| {
            port.reason().contains("Linux before 6.6")
        });
        return assert_host_takes_full_frames(&network, JUMBO);
    }
    wait_for_fast_packets(&network, &gateway, JUMBO_TUNNEL);
    let (near, far) = network.hosts(Family::V6);
    assert_long_streams(setup, &gateway, &near, &far);
}

/// Before Linux 6.3, the gateway lowers the NIC's MTU to detach XDP. Linux lowers each VLAN's too.
#[test]
fn virtio_and_its_vlans_keep_a_jumbo_mtu_that_was_set_under_xdp() {
    let (network, mut gateway) = Setup {
        lan: Some(Nic::Virtio),
        ..Setup::FAST
    }
    .connect();
    let namespace = &network.near.gateway;
    let stack = [(LAN, JUMBO), ("outer", JUMBO - 4), ("inner", JUMBO - 8)];
    while_stopped(&mut gateway, |_| {
        network.set_lan_mtu(JUMBO);
        for ((lower, _), (name, mtu)) in stack.iter().zip(&stack[1..]) {
            let command = format!("ip link add {name} link {lower} mtu {mtu} type vlan id 10");
            run(namespace, &command);
        }
    });
    wait_for_log(&gateway, "being bound");
    wait_for_port(&gateway, LAN, |port| !port.reason().contains("being bound"));
    let was_lowered = gateway.log().contains("gets an MTU of 4064");
    assert_eq!(was_lowered, !kernel_is_at_least(6, 3, 0));
    assert_host_takes_full_frames(&network, JUMBO);

    gateway.terminate().unwrap();
    for (name, mtu) in stack {
        assert_eq!(namespace.link(name).unwrap().mtu().unwrap(), mtu, "{name}");
    }
    assert_host_takes_full_frames(&network, JUMBO);
}

#[test]
fn an_mtu_that_outgrows_the_frames_gets_larger_ones() {
    // igb would refuse the change.
    let (network, gateway) = Setup {
        lan: Some(Nic::Virtio),
        wan: Nic::CopyOnly,
        ..Setup::FAST
    }
    .connect();
    network.set_lan_mtu(3000);
    wait_for_log(&gateway, "being bound");
    wait_for_port(&gateway, LAN, |port| port.path == Nic::Virtio.best_path());
    network.setup.assert_paths(&gateway);
    assert_host_takes_full_frames(&network, 3000);
}

/// virtio-net adds a queue for each CPU when a program is attached.
#[test]
fn queues_that_come_with_the_program_are_served() {
    guest();
    let network = Setup::FAST.on(Nic::Usual { queues: 4 }).network();
    let lan = network.near.gateway.link(LAN).unwrap();
    lan.set_channels(2).unwrap();
    // The added queues rule out zero-copy, and with this offload the port would be left to Linux.
    lan.set_features(&[("rx-gro-hw", false)]).unwrap();
    lan.wait_until_usable().unwrap();
    let mut gateway = network.start();
    // After zero-copy on such queues, this would crash the kernel.
    gateway.terminate().unwrap();
    gateway.restart().unwrap();
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);

    let status = gateway.status().unwrap();
    if lan.channels().unwrap() > 2 {
        assert_eq!(status.port(LAN).unwrap().path, "copy");
    }
    let received = &status.port(LAN).unwrap().rx_packets;
    assert_eq!(received.len(), lan.channels().unwrap() as usize);
    assert!(received.iter().all(|&packets| packets > 0), "{received:?}");
}

/// The neighbour sends GSO packets and partial checksums, as another guest on the hypervisor would.
#[test]
fn virtio_takes_traffic_from_a_neighbour_with_offloads() {
    let setup = Setup {
        lan: Some(Nic::Virtio),
        ..Setup::FAST
    };
    let network = setup.network();
    let (lan, merges) = (network.near.gateway.link(LAN).unwrap(), guest().zero_copy);
    lan.set_features(&[("rx-gro-hw", merges)]).unwrap();
    let gateway = network.start();
    setup.assert_paths(&gateway);
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);
    exchange(
        &network.near.host(Family::V6),
        &network.near.outside(Family::V6),
    );
}

#[test]
fn virtio_without_indirect_descriptors_copies() {
    let setup = Setup {
        lan: Some(Nic::NoIndirect),
        ..Setup::FAST
    };
    let network = setup.network();
    let gateway = network.start();
    // A driver that has no zero-copy at all may say that first.
    let reason = match guest().zero_copy {
        true => "indirect descriptors",
        false => "zero-copy",
    };
    assert_path(&gateway, LAN, "copy", reason);
    network.warm_up(&gateway);
}

/// The ethtool commands that turn the WAN's transmit NAPI off and on.
type NapiSwitch = [&'static str; 2];
const ALL_QUEUES: NapiSwitch = ["ethtool -C wan0 tx-frames 0", "ethtool -C wan0 tx-frames 1"];
const SECOND_QUEUE: NapiSwitch = [
    "ethtool -Q wan0 queue_mask 0x2 --coalesce tx-frames 0",
    "ethtool -Q wan0 --coalesce tx-frames 1",
];

/// Turns transmit NAPI on again when it is dropped, since the NIC outlives the test.
struct NapiOff<'a>(&'a Network, NapiSwitch);

impl<'a> NapiOff<'a> {
    fn on_wan(network: &'a Network, switch: NapiSwitch) -> Self {
        let off = Self(network, switch);
        off.change(switch[0]);
        off
    }

    fn change(&self, command: &str) {
        let near = &self.0.near;
        set_link(&near.gateway, WAN, "down");
        run(&near.gateway, command);
        set_link(&near.gateway, WAN, "up");
        let wan = near.gateway.link(WAN).unwrap();
        wan.wait_until_usable().unwrap();
        for family in Family::BOTH {
            let router = near.wan_address(family, 1).addr();
            wan.add_route(family.everything(), Some(router)).unwrap();
        }
    }
}

impl Drop for NapiOff<'_> {
    fn drop(&mut self) {
        self.change(self.1[1]);
    }
}

#[test]
fn virtio_is_left_to_linux_if_any_queue_lacks_transmit_napi() {
    let setup = Setup {
        wan: Nic::CopyOnly,
        ..Setup::FAST
    };
    let network = setup.network();
    // The kernels that are too old for zero-copy may lack a setting for each queue.
    let second_queue = guest().zero_copy.then_some(SECOND_QUEUE);
    for switch in [ALL_QUEUES].into_iter().chain(second_queue) {
        let off = NapiOff::on_wan(&network, switch);
        let mut gateway = network.start();
        assert_path(&gateway, WAN, "kernel", switch[1]);
        network.establish();
        drop(off);
        wait_for_port(&gateway, WAN, |port| port.path == "copy");
        gateway.terminate().unwrap();
    }
}

/// The wire is slow, so the hypervisor reads each frame long after the driver has taken it.
#[test]
fn no_frame_is_reused_early_when_transmit_napi_is_turned_off_under_the_gateway() {
    const SECRET: &[u8] = b"not for the wire";
    let setup = Setup {
        wan: Nic::Slow,
        dataplane: Dataplane::COPY,
        ..Setup::FAST
    };
    let (network, mut gateway) = setup.connect();
    let (wire, payload) = (network.wan_tap(), SECRET.repeat(80));
    // The host's own packets are sealed into the frames that were freed last.
    let own = Pipe::open(
        &network.near.inside(Family::V4),
        &network.far.host(Family::V4),
    )
    .unwrap();
    let send_many = || (0..300).for_each(|_| own.send(&payload).unwrap());
    let mut off = None;
    // The lane then has packets to send before the control thread has seen the change.
    while_stopped(&mut gateway, |_| {
        off = Some(NapiOff::on_wan(&network, ALL_QUEUES));
        send_many();
    });
    get_through(&network.outbound(Family::V4));
    send_many();
    burst(&network, &payload);
    get_through(&network.outbound(Family::V4));
    let mut frames = wire.drain().unwrap();
    frames.retain(|frame| frame.len() > payload.len());
    let has_secret = |frame: &&Vec<u8>| frame.windows(SECRET.len()).any(|it| it == SECRET);
    assert_eq!(frames.iter().filter(has_secret).count(), 0);
    assert!(frames.len() > 100, "{} frames", frames.len());
    // A frame that is reused too early is read twice, with its later contents.
    assert_eq!(BTreeSet::from_iter(&frames).len(), frames.len());
    let port = wait_for_port(&gateway, WAN, |port| port.reason().contains("tx-frames 1"));
    assert_eq!(port.path, "kernel");

    drop(off);
    wait_for_port(&gateway, WAN, |port| port.path == "copy");
    assert_recovers(&network, &gateway);
}

/// Frames are held back after the link was down, but only until transmit NAPI is found to be on.
#[test]
fn virtio_in_copy_mode_sends_again_after_its_link_was_down() {
    let setup = Setup {
        lan: Some(Nic::CopyOnly),
        ..Setup::FAST
    };
    let (network, gateway) = setup.connect();
    network.set_lan("down");
    network.set_lan("up");
    assert_recovers(&network, &gateway);
}

/// Linux has no transmit queue for the receive queues that virtio-net adds.
#[test]
fn lanes_on_queues_that_come_with_the_program_send_on_the_others() {
    guest();
    let mut setup = Setup::FAST.on(Nic::Usual { queues: 4 });
    setup.dataplane = Dataplane {
        threading: "rss",
        options: &["lanes = 4"],
        ..Dataplane::COPY
    };
    let network = setup.network();
    for name in [LAN, WAN] {
        let port = network.near.gateway.link(name).unwrap();
        port.set_channels(2).unwrap();
        port.wait_until_usable().unwrap();
    }
    let gateway = network.start();
    network.warm_up(&gateway);
    for _ in 0..32 {
        let flow = network.outbound(Family::V4);
        flow.carry(b"one of many flows").unwrap();
    }
    let status = gateway.status().unwrap();
    assert!(status.packets.fast.encrypted >= 32, "{status:?}");
}

#[test]
fn vmxnet3_keeps_its_lro_and_is_accelerated_without_it_also_after_a_reset() {
    let setup = Setup {
        lan: Some(Nic::Vmxnet3),
        ..Setup::FAST
    };
    let network = setup.network();
    let ethtool = |words| run(&network.near.gateway, &format!("ethtool {words}"));
    ethtool("-K lan0 lro on");
    let gateway = network.start();
    // The guest's kernels that lack multi-buffer AF_XDP also lack XDP on vmxnet3.
    if !has_multi_buffer() {
        assert_path(&gateway, LAN, "kernel", "has no XDP");
        return network.establish();
    }
    assert_path(&gateway, LAN, "kernel", "`ethtool -K lan0 lro off`");
    assert!(ethtool("-k lan0").contains("large-receive-offload: on"));

    ethtool("-K lan0 lro off");
    wait_for_port(&gateway, LAN, |port| port.path == "copy");
    assert_recovers(&network, &gateway);
    // When the MTU changes, the driver detaches the program without an event.
    network.set_lan_mtu(1600);
    assert_recovers(&network, &gateway);
}

//! Overloads a gateway, and checks that it recovers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::xdp_statistics;
use rustix::net::xdp::XdpStatistics;
use rustix::process::Signal;

use crate::checks::assert_streams_on_path;
use crate::network::{Family, LAN, Link, Nic};
use crate::rig::{DATA, Network, threads, wait_for_status};
use crate::traffic::{Flood, Pipe, UdpFrame};
use crate::{Frames, Gateway, wait_for, wait_until};

/// More than the TUN device or a receive ring holds.
pub const BURST: u64 = 3000;
/// The frames that each queue has for receiving at least, less the batch that a refill waits for.
const FEWEST_RECEIVING: usize = 2048 - 64;

/// Runs `traffic` while the gateway is stopped by SIGSTOP.
pub fn while_stopped(gateway: &mut Gateway, traffic: impl FnOnce(&Gateway)) {
    gateway.process().signal(Signal::STOP).unwrap();
    wait_until("every thread to stop", || {
        let all = threads(gateway.id());
        all.iter().all(|it| it.contains("(stopped)"))
    });
    traffic(gateway);
    gateway.process().signal(Signal::CONT).unwrap();
}

/// Sends [`BURST`] packets into the tunnel, paced by markers to the gateway's host on the same
/// port. It therefore fails if that host stops receiving.
pub fn burst(network: &Network, payload: &[u8]) -> Pipe {
    let pipe = network.outbound(Family::V4);
    let near = &network.near;
    let to_gateway = Pipe::open(&near.host(Family::V4), &near.outside(Family::V4)).unwrap();
    for number in 0..BURST {
        pipe.send(payload).unwrap();
        if number % 64 == 0 {
            to_gateway.carry(b"marker").unwrap();
        }
    }
    pipe
}

/// Runs `work` while frames for the fast path arrive on `port` as fast as a core can send them.
pub fn during_flood(network: &Network, port: &str, work: impl FnOnce()) {
    let (link, frame) = flood_frame(network, port);
    let mut flood = Flood::new(&link, &frame).unwrap();
    let send = |_: &AtomicBool| _ = flood.run(Duration::from_millis(50)).unwrap();
    repeat_during(send, work);
}

/// Calls `repeated` on another thread until `work` has returned or panicked, which sets the flag.
pub fn repeat_during(mut repeated: impl FnMut(&AtomicBool) + Send, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                repeated(&is_over);
            }
        });
        let _stop = Stop(&is_over);
        work();
    });
}

/// On the LAN, a packet for the far host. On the WAN, a data message of an unknown session.
pub fn flood_frame(network: &Network, port: &str) -> (Link, UdpFrame) {
    let (near, family) = (&network.near, Family::V4);
    let (link, from, to) = match port {
        LAN => (
            near.host_link.clone(),
            near.host(family),
            network.far.host(family),
        ),
        _ => {
            let router = &network.router;
            (
                router.link(near).unwrap(),
                router.host(near, family),
                near.outside(family),
            )
        }
    };
    let frame = UdpFrame {
        destination_mac: near.gateway.link(port).unwrap().mac().unwrap(),
        source_mac: link.mac().unwrap(),
        source: (from.address, 4444).into(),
        destination: (to.address, network.ours.listen_port).into(),
        ttl: 64,
        payload: [&DATA.to_le_bytes()[..], &[0; 60]].concat(),
    };
    (link, frame)
}

/// The sum of one of the kernel's own counters over the gateway's sockets.
pub fn socket_counter(gateway: &Gateway, pick: impl Fn(XdpStatistics) -> Option<u64>) -> u64 {
    let sockets = gateway.xdp_sockets().unwrap();
    let read = |socket| pick(xdp_statistics(socket).unwrap()).unwrap();
    sockets.into_iter().map(read).sum()
}

/// Sends until a packet gets through. The queues on its path have then drained.
pub fn get_through(pipe: &Pipe) {
    get_through_with(pipe, b"anyone there?");
}

pub fn get_through_with(pipe: &Pipe, payload: &[u8]) {
    wait_for("a packet to get through", || {
        pipe.send(payload)?;
        pipe.receive(Duration::from_millis(100))
    })
    .unwrap();
}

/// The fast path carries traffic without loss again, and every frame is where it belongs.
pub fn assert_recovers(network: &Network, gateway: &Gateway) {
    get_through(&network.outbound(Family::V4));
    get_through(&network.inbound(Family::V4));
    network.warm_up(gateway);
    // Each stream goes round the rings more than once.
    assert_streams_on_path(network, gateway, Family::V4);

    let status = wait_for_status(gateway, "the frames to return to the pool", |status| {
        (status.frames.processing, status.frames.sending) == (0, 0)
    });
    let Frames {
        total,
        free,
        receiving,
        with_drivers,
        ..
    } = status.frames;
    assert_eq!(free + receiving + with_drivers, total);
    let queues = |paths: &[&str]| -> usize {
        let ports = status
            .ports
            .iter()
            .filter(|port| paths.contains(&&*port.path));
        ports.map(|port| port.queues as usize).sum()
    };
    // A frame that a driver has leaked would still count in `with_drivers`.
    assert!(
        with_drivers <= queues(&["zero-copy"]) * Nic::RING as usize,
        "{status:?}"
    );
    let fewest = queues(&["zero-copy", "copy"]) * FEWEST_RECEIVING;
    assert!(receiving + with_drivers >= fewest, "{status:?}");
}

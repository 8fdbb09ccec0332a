//! Gathers a tunnel's status from the lanes, the ports and its device.

use std::collections::BTreeMap;

use tightwire_crypto::Backend;
use tightwire_dataplane::{self as dataplane, Lanes, TunnelId};
use tightwire_io::FastPath;

use super::lane_threads::thread_name;
use super::peer_status::PeerView;
use super::totals::Totals;
use super::{Router, Shared, Tunnel};
use crate::Failure;
use crate::api::health::Health;
use crate::api::status::{
    Directions, FramePool, Frames, Interrupt, Liveness, Offload, Packets, PeerFilter, Port,
    SlowRule, Status, Thread,
};
use crate::daemon::layout::Layout;
use crate::daemon::safeguards;

pub fn status(
    tunnel: &Tunnel,
    filter: &PeerFilter,
    counts: &dataplane::Status,
    Shared { lanes, router, .. }: &Shared,
    layout: &Layout,
) -> Result<Status, Failure> {
    let (device, identity) = (&tunnel.device, tunnel.device.identity());
    let totals = Totals::of(tunnel, counts, router)?;
    let [fast, kernel] = totals.packets.map(|[encrypted, decrypted]| Directions {
        encrypted,
        decrypted,
    });
    let peers = PeerView::new(device);
    // An empty path, as of a tunnel without a file, has no absolute form.
    let file = std::path::absolute(&device.file().settings.file).ok();
    let mut status = Status {
        name: device.name().into(),
        health: None,
        file: file.and_then(|path| path.into_os_string().into_string().ok()),
        public_key: device.protocol().public_key().map(|key| key.to_base64()),
        listen_port: identity.listen_port,
        fwmark: identity.mark,
        mtu: tunnel.interface.mtu,
        multipath: device.is_alive().map(|is_alive| match is_alive {
            true => Liveness::Alive,
            false => Liveness::Dead,
        }),
        standby: device.is_standby(),
        device_moved: tunnel.interface.is_moved(),
        warnings: safeguards::missing()
            .chain(crate::log::output::loss())
            .chain(device.saving_failure().map(String::from))
            .chain(tunnel.guard_warning())
            .collect(),
        missing_routes: Vec::new(),
        missing_addresses: Vec::new(),
        threading: layout.threading().to_string(),
        lanes: lanes.threads().lanes,
        workers: lanes.threads().workers,
        threads: threads(lanes, layout).collect(),
        peer_moves: lanes.moves(),
        busy_poll: layout.busy_poll,
        interrupts: interrupts(router.fast_path()).collect(),
        frame_pools: frame_pools(router.fast_path()).collect(),
        crypto: Backend::best().name().into(),
        ports: ports(router.fast_path(), counts).collect(),
        frames: frames(counts),
        packets: Packets { fast, kernel },
        refused_handshakes: peers.refused_handshakes(),
        peers: peers.list(filter, &totals, lanes),
        offload: offload(router, identity.id, totals.kernel_packets),
        handshakes: totals.handshakes,
        drops: totals.drops,
    };
    status.health = Some(Health::of(&status, peers.counts(), peers.unix.as_secs()));
    Ok(status)
}

fn offload(router: &Router, id: TunnelId, kernel_packets: BTreeMap<String, u64>) -> Offload {
    let summary = router.offload().map(|it| it.summary()).unwrap_or_default();
    let mut tunnels = summary.tunnels.into_iter();
    let tunnel = tunnels.nth(id.0.into()).unwrap_or_default();
    let rules = tunnel.objections.iter().filter_map(|(objection, packets)| {
        Some(SlowRule {
            rule: objection.to_string(),
            packets: *packets,
            location: objection.rule()?.into(),
        })
    });
    // A host without rules misses nothing.
    let unavailable = (summary.unavailable).filter(|_| !router.offload_devices().0.is_empty());
    Offload {
        active: summary.is_active && unavailable.is_none(),
        unavailable,
        flows: summary.flows,
        limit: summary.limit,
        kernel_packets,
        rules: rules.collect(),
    }
}

fn ports(fast_path: &FastPath, lanes: &dataplane::Status) -> impl Iterator<Item = Port> {
    fast_path.ports().iter().map(|status| {
        let queues = fast_path.counters(status, &lanes.queues);
        Port {
            name: status.name.clone(),
            path: status.mode.map_or("kernel".into(), |mode| mode.to_string()),
            reason: status.reason.clone(),
            kernel_path_chosen: status.prefers_kernel_path,
            queues: status.queues,
            rx_packets: queues.iter().map(|queue| queue.received).collect(),
            rx_overflows: queues.iter().map(|queue| queue.overflowed).collect(),
            tx_drops: queues.iter().map(|queue| queue.dropped).sum(),
        }
    })
}

fn frames(lanes: &dataplane::Status) -> Frames {
    let queues = || lanes.queues.iter();
    Frames {
        total: lanes.frames.total,
        free: lanes.frames.free(),
        receiving: queues().map(|queue| queue.receiving).sum(),
        with_drivers: queues().map(|queue| queue.with_driver).sum(),
        processing: lanes.frames.held(),
        sending: queues().map(|queue| queue.sending).sum(),
    }
}

fn interrupts(fast_path: &FastPath) -> impl Iterator<Item = Interrupt> {
    fast_path.interrupts().map(|it| Interrupt {
        nic: it.nic.clone(),
        queue: it.queue,
        irq: it.irq,
        cpu: it.cpu,
    })
}

fn frame_pools(fast_path: &FastPath) -> impl Iterator<Item = FramePool> {
    fast_path.frame_pools().map(|pool| FramePool {
        bytes: pool.bytes,
        huge_pages: pool.huge_pages,
        node: pool.node,
    })
}

fn threads(lanes: &Lanes, layout: &Layout) -> impl Iterator<Item = Thread> {
    (lanes.work().into_iter().enumerate()).map(|(index, work)| Thread {
        name: thread_name(lanes.threads(), index),
        cpus: layout.placement.cpus_of(index).clone(),
        busy_seconds: (work.own_time + work.helping_time).as_secs_f64(),
        packets: work.packets,
        handed_over: work.handed_over,
        batches_helped: work.batches_helped,
    })
}

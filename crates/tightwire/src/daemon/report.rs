//! Gathers a tunnel's status from the lane, the ports and the protocol.

use std::collections::HashMap;

use tightwire_crypto::Backend;
use tightwire_engine::{self as engine, Cause, Stray};
use tightwire_linux::FastPath;
use tightwire_protocol::PeerId;

use super::router::Router;
use super::threads::Layout;
use super::tunnel::Tunnel;
use crate::Failure;
use crate::status::{Directions, Frames, Packets, Peer, Port, Status};

pub fn status(
    tunnel: &Tunnel,
    lane: &engine::Status,
    router: &Router,
    layout: &Layout,
) -> Result<Status, Failure> {
    let place = usize::from(tunnel.identity.id.0);
    let counters = &lane.tunnels[place];
    let handshakes = tunnel.protocol.counters();
    let drops = (Cause::ALL.iter())
        .map(|&cause| (cause.name(), counters.drops(cause)))
        .chain(tunnel.overflows.read(&tunnel.name, &tunnel.sockets)?)
        .chain(handshakes.drops())
        .chain([("handshake_send_failed", tunnel.send_failures)]);
    let owned = |(name, count): (&str, u64)| (name.to_owned(), count);
    let directions = |counts: engine::Directions| Directions {
        encrypted: counts.encrypted,
        decrypted: counts.decrypted,
    };
    Ok(Status {
        name: tunnel.name.clone(),
        public_key: tunnel.protocol.public_key().to_base64(),
        listen_port: tunnel.identity.listen_port,
        fwmark: tunnel.identity.mark,
        mtu: tunnel.mtu,
        threading: layout.threading().to_string(),
        workers: layout.workers,
        crypto: Backend::best().name().into(),
        ports: ports(router.fast_path(), lane).collect(),
        frames: Some(frames(lane)),
        packets: Packets {
            fast: directions(counters.fast),
            kernel: directions(counters.kernel),
        },
        handshakes: handshakes.totals().map(owned).collect(),
        drops: drops.map(owned).collect(),
        peers: peers(tunnel, &lane.strays[place]).collect(),
    })
}

fn ports(fast_path: &FastPath, lane: &engine::Status) -> impl Iterator<Item = Port> {
    fast_path.ports().iter().map(|status| {
        let queues = fast_path.counters(status, &lane.queues);
        Port {
            name: status.name.clone(),
            path: status.mode.map_or("kernel".into(), |mode| mode.to_string()),
            reason: status.reason.clone(),
            queues: status.queues,
            rx_packets: queues.iter().map(|queue| queue.received).collect(),
            rx_overflows: queues.iter().map(|queue| queue.overflowed).collect(),
            tx_drops: queues.iter().map(|queue| queue.dropped).sum(),
        }
    })
}

fn frames(lane: &engine::Status) -> Frames {
    let queues = || lane.queues.iter();
    Frames {
        total: lane.frames.total,
        free: lane.frames.free,
        receiving: queues().map(|queue| queue.receiving).sum(),
        with_drivers: queues().map(|queue| queue.with_driver).sum(),
        processing: lane.frames.held,
        sending: queues().map(|queue| queue.sending).sum(),
    }
}

fn peers(tunnel: &Tunnel, strays: &[Stray]) -> impl Iterator<Item = Peer> {
    let strays: HashMap<_, _> = strays.iter().map(|stray| (stray.peer, stray)).collect();
    let labels = tunnel.peers.iter().zip((0..).map(PeerId));
    labels.filter_map(move |(label, id)| {
        let state = tunnel.protocol.peer_status(id)?;
        Some(Peer {
            name: label.name.clone(),
            public_key: label.public_key.to_base64(),
            endpoint: state.endpoint.map(|endpoint| endpoint.remote()),
            allowed_ips: label.allowed_ips.clone(),
            latest_handshake: state.latest_handshake.map_or(0, |at| at.as_secs()),
            rx_bytes: state.rx_bytes,
            tx_bytes: state.tx_bytes,
            persistent_keepalive: label.persistent_keepalive,
            source_not_allowed: strays.get(&id).map_or(0, |stray| stray.packets),
            last_refused_source: strays.get(&id).map(|stray| stray.last_source),
        })
    })
}

//! The peers' part of a tunnel's status: their counters, their health and their refused handshakes.

use std::cmp::Reverse;
use std::time::Duration;

use tightwire_dataplane::{Lanes, Ownership, PeerRef};
use tightwire_device::{Device, Diagnosis};
use tightwire_protocol::limits::REJECT_AFTER_TIME;
use tightwire_protocol::{self as protocol, Instant, PeerHealth, PeerId};
use tightwire_sys::clock;

use super::totals::Totals;
use crate::api::health::PeerCounts;
use crate::api::status::{Loss, Peer, PeerFilter, RefusedHandshake, is_host};

/// A device's peers at one reading of both clocks.
pub struct PeerView<'a> {
    device: &'a Device,
    now: Instant,
    pub unix: Duration,
}

impl<'a> PeerView<'a> {
    pub fn new(device: &'a Device) -> Self {
        let (now, unix) = (clock::now(), clock::wall());
        Self { device, now, unix }
    }

    pub(super) fn list(&self, filter: &PeerFilter, totals: &Totals, lanes: &Lanes) -> Vec<Peer> {
        let (device, tunnel) = (self.device, self.device.identity().id);
        let has_owners = lanes.threads().ownership != Ownership::Shared;
        let status = |id| {
            let (peer, health) = (device.peers().get(id)?, self.health(id));
            let state = device.protocol().peer_status(id)?;
            let first = || peer.prefixes().find(is_host).or(peer.prefixes().next());
            Some(Peer {
                name: device.file().peer_name(&peer.public_key),
                public_key: peer.public_key.to_base64(),
                endpoint: state.endpoint.map(|endpoint| endpoint.remote()),
                allowed_ips: match filter {
                    PeerFilter::Brief | PeerFilter::Counted => Vec::from_iter(first()),
                    _ => peer.prefixes().collect(),
                },
                latest_handshake: state.latest_handshake.map_or(0, |at| at.as_secs()),
                rx_bytes: state.rx_bytes,
                tx_bytes: state.tx_bytes,
                persistent_keepalive: peer.keepalive,
                lane: (lanes.owner(PeerRef { tunnel, peer: id })).filter(|_| has_owners),
                source_not_allowed: totals.violations(id).map_or(0, |it| it.0),
                last_refused_source: totals.violations(id).map(|it| it.1),
                silent_since: health.silent_since.map(|at| self.unix_time(at)),
                rtt_ms: health.round_trip.map(|it| milliseconds(it.time)),
                loss: loss(&health),
            })
        };
        self.select(filter).into_iter().filter_map(status).collect()
    }

    pub fn counts(&self) -> PeerCounts {
        let (protocol, mut counts) = (self.device.protocol(), PeerCounts::default());
        let oldest_session = self.unix.saturating_sub(REJECT_AFTER_TIME);
        for (id, _) in self.device.peers().iter() {
            let handshake = protocol.peer_status(id).and_then(|it| it.latest_handshake);
            let health = self.health(id);
            let is_silent = health.silent_since.is_some();
            counts.peers += 1;
            counts.connected_peers += usize::from(handshake > Some(oldest_session) && !is_silent);
            counts.silent_peers += usize::from(is_silent);
            counts.lossy_peers += usize::from(is_lossy(&health));
        }
        counts
    }

    pub fn refused_handshakes(&self) -> Vec<RefusedHandshake> {
        let mut all = Vec::from_iter(self.device.protocol().refused_handshakes(self.now));
        all.sort_by_key(|it| Reverse(it.latest));
        let mut all = Vec::from_iter(all.into_iter().map(|it| self.refusal(it)));
        // Anyone can send an initiation without a key, so those are the least worth reading.
        all.sort_by_key(|it| (!it.is_peer, it.public_key.is_none()));
        all
    }

    pub fn refusal(&self, refused: protocol::RefusedHandshake) -> RefusedHandshake {
        let (Diagnosis { name, cause, cure }, key) = (refused.fault.into(), refused.public_key);
        RefusedHandshake {
            cause: name.into(),
            reason: cause.into(),
            cure: cure.into(),
            from: refused.from,
            public_key: key.map(|key| key.to_base64()),
            is_peer: key.is_some_and(|key| self.device.peers().id(&key).is_some()),
            name: key.and_then(|key| self.device.file().peer_name(&key)),
            count: refused.count,
            latest: self.unix_time(refused.latest),
        }
    }

    fn select(&self, filter: &PeerFilter) -> Vec<PeerId> {
        let peers = self.device.peers();
        match filter {
            PeerFilter::All | PeerFilter::Brief => peers.iter().map(|(id, _)| id).collect(),
            PeerFilter::Counted => {
                let status = |id| self.device.protocol().peer_status(id);
                let is_counted =
                    |id: &_| status(*id).is_some_and(|it| it.rx_bytes + it.tx_bytes > 0);
                peers.iter().map(|(id, _)| id).filter(is_counted).collect()
            }
            PeerFilter::Failing => {
                let fails = |it: PeerHealth| it.silent_since.is_some() || is_lossy(&it);
                let active = self.device.protocol().active_peers();
                active.filter(|&id| fails(self.health(id))).collect()
            }
            PeerFilter::Matching(text) => {
                let by_key = text.parse().ok().and_then(|key| peers.id(&key));
                let named = self.device.file().peers_named(text);
                let mut found = Vec::from_iter(named.filter_map(|key| peers.id(&key)));
                if by_key.is_some() || found.is_empty() {
                    let by_address = || Some(peers.find(text.parse().ok()?)?.1);
                    found = Vec::from_iter(by_key.or_else(by_address));
                }
                found
            }
        }
    }

    fn health(&self, id: PeerId) -> PeerHealth {
        (self.device.protocol().peer_health(self.now, id)).unwrap_or_default()
    }

    fn unix_time(&self, past: Instant) -> u64 {
        (self
            .unix
            .saturating_sub(self.now.saturating_duration_since(past)))
        .as_secs()
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn loss(health: &PeerHealth) -> Option<Loss> {
    let (total, recent) = (health.messages, health.recent_messages);
    let mut loss = (total.received > 0).then_some(Loss {
        expected: total.expected,
        received: total.received,
        recent_expected: recent.expected,
        recent_lost: recent.expected.saturating_sub(recent.received),
        recent_percent: None,
    })?;
    loss.recent_percent = loss
        .recent_share()
        .map(|it| (it * 10_000.0).round() / 100.0);
    Some(loss)
}

fn is_lossy(health: &PeerHealth) -> bool {
    loss(health).is_some_and(|loss| loss.is_high())
}

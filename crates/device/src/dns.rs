//! When to resolve an endpoint's host name, and whether to use the answer.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tightwire_config::Endpoint;
use tightwire_protocol::{Instant, PeerId, PeerStatus, PublicKey};

use crate::{Peer, Peers};

const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub struct NameQuery {
    pub peer: PublicKey,
    pub host: String,
    pub port: u16,
}

pub struct NameAnswer {
    pub query: NameQuery,
    /// In order of preference.
    pub addresses: io::Result<Vec<SocketAddr>>,
}

/// The progress of resolving one peer's host name.
pub(crate) struct Resolution {
    stage: Stage,
    last_outcome: Outcome,
    /// From the last lookup that succeeded.
    addresses: Vec<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Due(Instant),
    Queried,
    Idle,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    NotTried,
    Resolved,
    Failed { backoff: Duration },
}

impl Resolution {
    pub fn resolves_to(&self, address: SocketAddr) -> bool {
        self.addresses.contains(&address)
    }
}

#[derive(Default)]
pub(crate) struct Dns {
    /// An entry whose peer or host name is gone is skipped when it is due.
    schedule: BTreeSet<(Instant, PeerId)>,
    /// The time of the current round.
    pub now: Instant,
}

impl Dns {
    /// Starts resolving the host name that the peer has just been given.
    pub fn start(&mut self, now: Instant, id: PeerId, peer: &mut Peer) {
        let resolution = peer.resolution.insert(Box::new(Resolution {
            stage: Stage::Idle,
            last_outcome: Outcome::NotTried,
            addresses: Vec::new(),
        }));
        self.enter(id, resolution, Stage::Due(now));
    }

    /// An earlier process has resolved the peer's name, so it is not resolved until the peer is lost.
    pub fn adopt(&mut self, id: PeerId, peer: &mut Peer, address: SocketAddr) {
        if let Some(resolution) = &mut peer.resolution {
            (resolution.addresses, resolution.last_outcome) = (vec![address], Outcome::Resolved);
            self.enter(id, resolution, Stage::Idle);
        }
    }

    /// The peer does not answer, so its name may have a new address. The lookup queues behind
    /// those that are due already, so that many lost peers cannot starve the others.
    pub fn handle_lost(&mut self, id: PeerId, peer: &mut Peer) {
        if let Some(resolution) = &mut peer.resolution
            && resolution.stage != Stage::Queried
        {
            self.enter(id, resolution, Stage::Due(self.now));
        }
    }

    pub fn poll_query(&mut self, now: Instant, peers: &mut Peers) -> Option<NameQuery> {
        while let Some(&(due, id)) = self.schedule.first().filter(|(due, _)| *due <= now) {
            self.schedule.pop_first();
            if let Some(peer) = peers.get_mut(id)
                && let Some(Endpoint::Name { host, port }) = peer.endpoint.clone()
                && let Some(resolution) = &mut peer.resolution
                && resolution.stage == Stage::Due(due)
            {
                resolution.stage = Stage::Queried;
                let peer = peer.public_key;
                return Some(NameQuery { peer, host, port });
            }
        }
        None
    }

    /// Lookups that are overdue do not count: they wait for the resolver to have room.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let mut later = self.schedule.range((now, PeerId(u32::MAX))..);
        later.next().map(|&(due, _)| due)
    }

    /// Returns the address to move the peer to. A peer that answers moves only for a new name.
    pub fn handle_answer(
        &mut self,
        now: Instant,
        id: PeerId,
        peer: &mut Peer,
        status: PeerStatus,
        answer: NameAnswer,
    ) -> Option<SocketAddr> {
        let NameQuery { host, port, .. } = answer.query;
        let name = Endpoint::Name {
            host: host.clone(),
            port,
        };
        let is_current = peer.endpoint == Some(name);
        let resolution = peer.resolution.as_mut().filter(|_| is_current)?;
        let addresses = match answer.addresses {
            Ok(addresses) => addresses,
            Err(error) => {
                let backoff = match resolution.last_outcome {
                    Outcome::Failed { backoff } => MAX_BACKOFF.min(2 * backoff),
                    Outcome::NotTried | Outcome::Resolved => {
                        tracing::warn!("cannot resolve {host}, and will keep trying: {error}");
                        MIN_BACKOFF
                    }
                };
                resolution.last_outcome = Outcome::Failed { backoff };
                self.enter(id, resolution, Stage::Due(now + backoff));
                return None;
            }
        };
        let is_new = resolution.last_outcome == Outcome::NotTried;
        let current = status.endpoint.map(|it| it.remote());
        let chosen = match addresses.iter().position(|&it| Some(it) == current) {
            // A lost peer is tried at each of its addresses in turn.
            Some(index) if status.is_lost => addresses.iter().cycle().nth(index + 1),
            None if status.is_lost || is_new || current.is_none() => addresses.first(),
            _ => None,
        };
        let chosen = chosen.copied().filter(|&it| Some(it) != current);
        (resolution.addresses, resolution.last_outcome) = (addresses, Outcome::Resolved);
        self.enter(id, resolution, Stage::Idle);
        chosen
    }

    fn enter(&mut self, id: PeerId, resolution: &mut Resolution, stage: Stage) {
        if let Stage::Due(due) = std::mem::replace(&mut resolution.stage, stage) {
            self.schedule.remove(&(due, id));
        }
        if let Stage::Due(due) = stage {
            self.schedule.insert((due, id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: PeerId = PeerId(0);
    const NOW: Instant = Instant::from_nanos(0);

    fn at(number: u8) -> SocketAddr {
        ([192, 0, 2, number], 9).into()
    }

    fn named(host: &str) -> (Dns, Peers) {
        let (mut dns, mut peers) = (Dns::default(), Peers::default());
        peers.insert(ID, PublicKey::from_bytes([1; 32]));
        let (peer, host) = (peers.get_mut(ID).unwrap(), host.into());
        peer.endpoint = Some(Endpoint::Name { host, port: 9 });
        dns.start(NOW, ID, peer);
        (dns, peers)
    }

    /// Answers a query for "gw". An empty `found` stands for a failed lookup.
    fn answer(
        (dns, peers): &mut (Dns, Peers),
        current: Option<u8>,
        is_lost: bool,
        found: &[u8],
    ) -> Option<SocketAddr> {
        let status = PeerStatus {
            endpoint: current.map(|number| tightwire_protocol::Endpoint::new(at(number), None)),
            latest_handshake: None,
            rx_bytes: 0,
            tx_bytes: 0,
            is_lost,
        };
        let peer = peers.get_mut(ID).unwrap();
        let query = NameQuery {
            peer: peer.public_key,
            host: "gw".into(),
            port: 9,
        };
        let addresses = match found {
            [] => Err(io::ErrorKind::NotFound.into()),
            _ => Ok(found.iter().copied().map(at).collect()),
        };
        dns.handle_answer(NOW, ID, peer, status, NameAnswer { query, addresses })
    }

    #[test]
    fn a_peer_that_answers_is_moved_only_by_a_new_name() {
        let names = &mut named("gw");
        assert_eq!(answer(names, Some(7), false, &[1]), Some(at(1)));
        assert_eq!(answer(names, Some(7), false, &[1]), None);
        assert_eq!(answer(names, Some(7), true, &[1]), Some(at(1)));
        assert_eq!(answer(&mut named("other"), None, true, &[1]), None);
    }

    #[test]
    fn a_peer_that_called_while_its_name_was_missing_stays() {
        let names = &mut named("gw");
        assert_eq!(answer(names, None, false, &[]), None);
        assert_eq!(names.0.schedule.len(), 1);
        assert_eq!(answer(names, Some(7), false, &[1]), None);
        assert!(names.0.schedule.is_empty());
    }

    #[test]
    fn a_lost_peer_is_sought_at_each_of_its_addresses() {
        let names = &mut named("gw");
        assert_eq!(answer(names, Some(1), true, &[1, 2]), Some(at(2)));
        assert_eq!(answer(names, Some(2), true, &[1, 2]), Some(at(1)));
    }
}

//! When to resolve an endpoint's name, and whether to go by the answer.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use tightwire_dataplane::TunnelId;
use tightwire_protocol::{Instant, PeerId, PeerStatus, PublicKey};

use crate::daemon::resolver::{Answer, Question, Resolver};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Names {
    names: HashMap<PeerId, Name>,
    schedule: BTreeSet<(Instant, PeerId)>,
}

struct Name {
    peer: PublicKey,
    host: String,
    port: u16,
    /// From the last answer that had any.
    addresses: Vec<SocketAddr>,
    stage: Stage,
    /// Before the next attempt, if this one fails. Zero for a name that was just set.
    pause: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Due(Instant),
    Asked,
    Settled,
}

impl Names {
    pub fn set(&mut self, now: Instant, id: PeerId, peer: PublicKey, host: String, port: u16) {
        self.remove(id);
        let name = Name {
            peer,
            host,
            port,
            addresses: Vec::new(),
            stage: Stage::Settled,
            pause: Duration::ZERO,
        };
        self.names.insert(id, name);
        self.enter(id, Stage::Due(now));
    }

    pub fn remove(&mut self, id: PeerId) {
        self.enter(id, Stage::Settled);
        self.names.remove(&id);
    }

    pub fn leads_to(&self, id: PeerId, address: SocketAddr) -> bool {
        (self.names.get(&id)).is_some_and(|name| name.addresses.contains(&address))
    }

    pub fn note_lost(&mut self, now: Instant, id: PeerId) {
        if self
            .names
            .get(&id)
            .is_some_and(|name| name.stage != Stage::Asked)
        {
            self.enter(id, Stage::Due(now));
        }
    }

    /// Returns when to call it again.
    pub fn ask(
        &mut self,
        now: Instant,
        tunnel: TunnelId,
        resolver: &mut Resolver,
    ) -> Option<Instant> {
        while let Some(&(due, id)) = self.schedule.first() {
            if due > now {
                return Some(due);
            }
            let Name {
                peer, host, port, ..
            } = &self.names[&id];
            let (peer, host, port) = (*peer, host.clone(), *port);
            if !resolver.ask(Question {
                tunnel,
                peer,
                host,
                port,
            }) {
                return Some(now + FIRST_RETRY);
            }
            self.enter(id, Stage::Asked);
        }
        None
    }

    /// Where to move the peer, if anywhere. One that answers stays, unless it has a new name.
    pub fn weigh(
        &mut self,
        now: Instant,
        id: PeerId,
        status: PeerStatus,
        answer: Answer,
    ) -> Option<SocketAddr> {
        let (name, Question { host, port, .. }) = (self.names.get_mut(&id)?, answer.question);
        if (&name.host, name.port) != (&host, port) {
            return None;
        }
        let (is_new, present) = (name.pause.is_zero(), status.endpoint.map(|it| it.remote()));
        let addresses = match answer.addresses {
            Ok(addresses) => addresses,
            Err(error) => {
                if name.pause <= FIRST_RETRY {
                    tracing::warn!("cannot resolve {host}, and will keep trying: {error}");
                }
                name.pause = (name.pause * 2).clamp(2 * FIRST_RETRY, SLOWEST_RETRY);
                let due = now + name.pause;
                self.enter(id, Stage::Due(due));
                return None;
            }
        };
        let place = addresses.iter().position(|&it| Some(it) == present);
        let chosen = match place {
            // Each of several addresses gets its turn.
            Some(place) if status.is_lost => addresses.iter().cycle().nth(place + 1),
            None if status.is_lost || is_new || present.is_none() => addresses.first(),
            _ => None,
        };
        let chosen = chosen.copied().filter(|&it| Some(it) != present);
        (name.addresses, name.pause) = (addresses, FIRST_RETRY);
        self.enter(id, Stage::Settled);
        chosen
    }

    fn enter(&mut self, id: PeerId, stage: Stage) {
        let Some(name) = self.names.get_mut(&id) else {
            return;
        };
        if let Stage::Due(due) = std::mem::replace(&mut name.stage, stage) {
            self.schedule.remove(&(due, id));
        }
        if let Stage::Due(due) = stage {
            self.schedule.insert((due, id));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use tightwire_protocol::Endpoint;

    use super::*;

    const ID: PeerId = PeerId(0);

    fn at(number: u8) -> SocketAddr {
        ([192, 0, 2, number], 9).into()
    }

    fn named(host: &str) -> Names {
        let mut names = Names::default();
        names.set(
            Instant::default(),
            ID,
            PublicKey::from_bytes([1; 32]),
            host.into(),
            9,
        );
        names
    }

    /// No addresses stand for a failure.
    fn weigh(
        names: &mut Names,
        present: Option<u8>,
        is_lost: bool,
        found: &[u8],
    ) -> Option<SocketAddr> {
        let status = PeerStatus {
            endpoint: present.map(|number| Endpoint::new(at(number), None)),
            latest_handshake: None,
            rx_bytes: 0,
            tx_bytes: 0,
            is_lost,
        };
        let question = Question {
            tunnel: TunnelId(0),
            peer: PublicKey::from_bytes([1; 32]),
            host: "gw".into(),
            port: 9,
        };
        let addresses = match found {
            [] => Err(ErrorKind::NotFound.into()),
            _ => Ok(found.iter().copied().map(at).collect()),
        };
        names.weigh(
            Instant::default(),
            ID,
            status,
            Answer {
                question,
                addresses,
            },
        )
    }

    #[test]
    fn a_peer_that_answers_is_moved_only_by_a_new_name() {
        let names = &mut named("gw");
        assert_eq!(weigh(names, Some(7), false, &[1]), Some(at(1)));
        assert_eq!(weigh(names, Some(7), false, &[1]), None);
        assert_eq!(weigh(names, Some(7), true, &[1]), Some(at(1)));
        assert_eq!(weigh(&mut named("other"), None, true, &[1]), None);
    }

    #[test]
    fn a_peer_that_called_while_its_name_was_missing_stays() {
        let names = &mut named("gw");
        assert_eq!(weigh(names, None, false, &[]), None);
        assert_eq!(names.schedule.len(), 1);
        assert_eq!(weigh(names, Some(7), false, &[1]), None);
        assert!(names.schedule.is_empty());
    }

    #[test]
    fn a_lost_peer_is_sought_at_each_of_its_addresses() {
        let names = &mut named("gw");
        assert_eq!(weigh(names, Some(1), true, &[1, 2]), Some(at(2)));
        assert_eq!(weigh(names, Some(2), true, &[1, 2]), Some(at(1)));
    }
}

//! The control half of the protocol.

mod counters;
mod lobby;
mod peer;
mod queue;
mod rate_limit;
mod shared;
mod timers;
mod watch;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use self::counters::HandshakeCounters;
use self::counters::{Cause, Total};
use self::peer::Peer;
use self::queue::{HandshakeQueue, Waiting};
use self::rate_limit::RateLimiter;
use self::shared::Shared;
use crate::cookie::CookieChecker;
use crate::keys::KeyExchange;
use crate::limits::{COOKIES_PER_HANDSHAKE, INITIATION_BURST};
use crate::message::{CookieReply, Initiation, Kind, Response};
use crate::noise::Claim;
use crate::timestamp::WallClock;
use crate::{
    Activity, Command, Endpoint, Event, Instant, Message, PeerId, PresharedKey, PrivateKey,
    PublicKey, Sources,
};

#[derive(Clone, Debug)]
pub struct PeerConfig {
    pub public_key: PublicKey,
    pub preshared_key: Option<PresharedKey>,
    pub endpoint: Option<SocketAddr>,
    /// Zero turns it off too.
    pub persistent_keepalive: Option<Duration>,
}

/// Why a peer cannot be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeerError {
    #[error("{0} is this tunnel's own public key; give the public key of the other side")]
    OwnKey(PublicKey),
    #[error("two peers have the public key {0}; merge them, or give each a key of its own")]
    DuplicateKey(PublicKey),
    #[error("two peers have the number {}; give each a number of its own", .0.0)]
    DuplicateId(PeerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerStatus {
    pub endpoint: Option<Endpoint>,
    /// When the last handshake completed, in Unix time.
    pub latest_handshake: Option<Duration>,
    /// Bytes of whole messages, with initiations and responses but without cookie replies.
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    /// Nothing has come from it since an [`Action::Lost`].
    pub is_lost: bool,
}

/// What the caller must do for a [`Tunnel`], in the order given.
#[derive(Debug)]
pub enum Action {
    /// Send a UDP datagram, with `tos` as its IPv4 TOS or IPv6 traffic class.
    Send {
        to: Endpoint,
        message: Message,
        tos: u8,
    },
    /// Hand a command to the peer's transport. An install precedes the sending of its response,
    /// and must take effect before the peer's answer to that response is looked up.
    Command { peer: PeerId, command: Command },
    /// The tunnel's copy of the endpoint has changed. It also follows every [`Event::Roamed`],
    /// with the endpoint on which the two halves settle.
    EndpointChanged { peer: PeerId, endpoint: Endpoint },
    /// Several initiations have gone unanswered, so the peer may be elsewhere. It repeats while
    /// they do.
    Lost { peer: PeerId },
}

/// One private key and its peers: handshakes, cookies, rate limits, indices and timers.
///
/// Each round, call [`set_wall_clock`](Self::set_wall_clock), pass in what the transports have
/// reported, then datagrams and the timeout, and drain [`poll_action`](Self::poll_action). Calls
/// that name an unknown peer do nothing.
pub struct Tunnel {
    shared: Shared,
    /// Boxed, so that a growing table leaves no copies of secrets behind.
    peers: FxHashMap<PeerId, Box<Peer>>,
    by_public_key: FxHashMap<PublicKey, PeerId>,
    /// Each peer's next deadline.
    schedule: BTreeSet<(Instant, PeerId)>,
    queue: HandshakeQueue,
    cookies: CookieChecker,
    rate_limiter: RateLimiter,
}

impl Tunnel {
    /// `seed` must be secret and unpredictable: every ephemeral key comes from it.
    pub fn new(private_key: PrivateKey, seed: [u8; 32]) -> Tunnel {
        let shared = Shared::new(&private_key, seed);
        Tunnel {
            cookies: CookieChecker::new(&shared.local.public_key),
            shared,
            peers: FxHashMap::default(),
            by_public_key: FxHashMap::default(),
            schedule: BTreeSet::new(),
            queue: HandshakeQueue::default(),
            rate_limiter: RateLimiter::default(),
        }
    }

    /// It makes and answers no handshake until it gets one.
    pub fn without_key(seed: [u8; 32]) -> Tunnel {
        // Only until the random generator exists.
        let mut tunnel = Tunnel::new(PrivateKey::from_bytes([0; 32]), seed);
        tunnel.set_private_key(Instant::default(), None);
        tunnel
    }

    pub fn public_key(&self) -> Option<PublicKey> {
        self.shared.key().map(|key| key.public_key)
    }

    /// Ends all sessions. The caller first removes a peer that has this key.
    pub fn set_private_key(&mut self, now: Instant, key: Option<&PrivateKey>) {
        self.shared.has_key = key.is_some();
        self.shared.local = key.map_or_else(|| self.shared.ephemeral(), KeyExchange::new);
        self.cookies = CookieChecker::new(&self.shared.local.public_key);
        self.with_each_peer(|peer, shared| peer.adopt_identity(now, shared));
    }

    /// A standby has no sessions, and sends and answers nothing. When that ends, it takes over from
    /// another machine with the same key: it calls every peer that has an endpoint.
    pub fn set_standby(&mut self, now: Instant, is_standby: bool) {
        if std::mem::replace(&mut self.shared.is_standby, is_standby) == is_standby {
            return;
        }
        if is_standby {
            self.queue.clear();
            self.with_each_peer(|peer, shared| peer.adopt_identity(now, shared));
        } else {
            self.with_each_peer(|peer, shared| peer.take_over(now, shared));
        }
    }

    /// A peer that calls another of our addresses is still answered from that.
    pub fn set_sources(&mut self, sources: Sources) {
        if std::mem::replace(&mut self.shared.sources, sources) != sources {
            self.with_each_peer(Peer::replace_source);
        }
    }

    /// Whether to probe all peers, for [`has_live_peer`](Self::has_live_peer).
    pub fn watch_peers(&mut self, now: Instant, is_on: bool) {
        if std::mem::replace(&mut self.shared.watches_peers, is_on) != is_on {
            self.with_each_peer(|peer, shared| peer.follow_watching(now, shared));
        }
    }

    /// Whether a watched peer answers.
    pub fn has_live_peer(&self) -> bool {
        self.peers.values().any(|peer| peer.is_alive())
    }

    /// The Unix time in the latest initiation.
    pub fn latest_timestamp(&self) -> Duration {
        self.shared.latest_timestamp
    }

    /// Peers that are added from now on get only later timestamps, whatever the clock says.
    pub fn raise_timestamps(&mut self, unix: Duration) {
        self.shared.latest_timestamp = self.shared.latest_timestamp.max(unix);
    }

    /// Says that `now` is `unix` after the Unix epoch. Only the timestamps in initiations and the
    /// reported handshake times depend on it, and the former never go backwards.
    pub fn set_wall_clock(&mut self, now: Instant, unix: Duration) {
        self.shared.wall_clock = WallClock { read_at: now, unix };
    }

    /// A persistent keepalive starts as soon as the peer has an endpoint.
    pub fn add_peer(
        &mut self,
        now: Instant,
        id: PeerId,
        config: PeerConfig,
    ) -> Result<(), PeerError> {
        let public_key = config.public_key;
        if Some(public_key) == self.public_key() {
            return Err(PeerError::OwnKey(public_key));
        }
        if self.by_public_key.contains_key(&public_key) {
            return Err(PeerError::DuplicateKey(public_key));
        }
        if self.peers.contains_key(&id) {
            return Err(PeerError::DuplicateId(id));
        }
        let peer = Box::new(Peer::new(now, id, config, &mut self.shared));
        (self.schedule).extend(peer.next_deadline().map(|at| (at, id)));
        self.queue.lobby.follow_peer(None, peer.endpoint());
        self.by_public_key.insert(public_key, id);
        self.peers.insert(id, peer);
        Ok(())
    }

    /// Returns the indices of its pairs. The caller performs earlier actions first, and then has the
    /// transport [forget](Command::Forget) the peer.
    pub fn remove_peer(&mut self, id: PeerId) -> Vec<u32> {
        let Some(mut peer) = self.peers.remove(&id) else {
            return Vec::new();
        };
        self.by_public_key.remove(&peer.remote.public_key);
        self.queue.lobby.follow_peer(peer.endpoint(), None);
        if let Some(deadline) = peer.next_deadline() {
            self.schedule.remove(&(deadline, id));
        }
        peer.forget(&mut self.shared)
    }

    /// Starts a handshake, although no packet waits for one.
    pub fn call(&mut self, now: Instant, id: PeerId) {
        self.with_peer(id, |peer, shared| peer.want_handshake(now, shared));
    }

    /// Turning it on sends one at once.
    pub fn set_keepalive(&mut self, now: Instant, id: PeerId, interval: Option<Duration>) {
        self.with_peer(id, |peer, _| peer.set_keepalive(now, interval));
    }

    /// Sets where the peer is, and starts a handshake that was waiting for that.
    pub fn set_endpoint(&mut self, now: Instant, id: PeerId, remote: SocketAddr) {
        self.with_peer(id, |peer, shared| peer.set_endpoint(now, remote, shared));
    }

    /// Takes effect with the next handshake. The pairs in use stay valid.
    pub fn set_preshared_key(&mut self, id: PeerId, key: Option<PresharedKey>) {
        self.with_peer(id, |peer, _| peer.remote.preshared_key = key);
    }

    /// The local address that the peer reached has disappeared, or no longer fits the route. The peer
    /// is told at once, since its next packet for that address would bring it back.
    pub fn forget_source(&mut self, id: PeerId) {
        self.with_peer(id, Peer::replace_source);
    }

    /// Takes any datagram that is not data. This does no X25519: initiations and responses with a
    /// valid mac1 wait for [`process_handshakes`](Self::process_handshakes).
    pub fn handle_datagram(&mut self, now: Instant, from: Endpoint, message: &[u8]) {
        if let Err(cause) = self.admit(now, from, message) {
            self.shared.counters.count_drop(cause);
        }
    }

    /// Works off up to `budget` waiting messages, and under load answers
    /// [several times as many](COOKIES_PER_HANDSHAKE) with cookies. Returns whether more wait.
    pub fn process_handshakes(&mut self, now: Instant, budget: usize) -> bool {
        if self.queue.is_under_load(now) {
            for _ in 0..budget.saturating_mul(COOKIES_PER_HANDSHAKE) {
                let Some(waiting) = self.queue.lobby.pop() else {
                    break;
                };
                if let Err(cause) = self.demand_cookie(now, waiting) {
                    self.shared.counters.count_drop(cause);
                }
            }
        }
        for _ in 0..budget {
            let Some(waiting) = self.queue.pop(now) else {
                break;
            };
            if let Err(cause) = self.process(now, &waiting) {
                self.shared.counters.count_drop(cause);
            }
        }
        self.queue.shrink(now);
        !self.queue.is_empty()
    }

    pub fn handle_event(&mut self, now: Instant, peer: PeerId, event: Event) {
        self.with_peer(peer, |peer, shared| peer.handle_event(now, event, shared));
    }

    pub fn handle_activity(&mut self, peer: PeerId, activity: Activity) {
        self.with_peer(peer, |peer, shared| peer.handle_activity(&activity, shared));
    }

    /// Runs the timers that are due. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.rate_limiter.handle_timeout(now);
        self.shared.initiations_left = INITIATION_BURST;
        while self.shared.initiations_left > 0
            && let Some((_, id)) = self.shared.callers.pop_front()
        {
            self.with_peer(id, |peer, shared| peer.take_turn(now, shared));
        }
        while let Some(&(deadline, id)) = self.schedule.first()
            && deadline <= now
        {
            self.with_peer(id, |peer, shared| peer.handle_timeout(now, shared));
        }
    }

    /// When [`handle_timeout`](Self::handle_timeout) is due. Any input may change it.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let peers = self.schedule.first().map(|&(deadline, _)| deadline);
        let sweep = self.rate_limiter.poll_timeout();
        let callers = self.shared.callers.front().map(|&(since, _)| since);
        [peers, sweep, callers].into_iter().flatten().min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.shared.actions.pop_front()
    }

    pub fn peer_status(&self, id: PeerId) -> Option<PeerStatus> {
        self.peers.get(&id).map(|peer| peer.status())
    }

    pub fn counters(&self) -> &HandshakeCounters {
        &self.shared.counters
    }

    fn admit(&mut self, now: Instant, from: Endpoint, bytes: &[u8]) -> Result<(), Cause> {
        let (kind, message) = Message::parse(bytes).ok_or(Cause::Malformed)?;
        if self.shared.is_standby {
            return Err(Cause::Standby);
        }
        // It is cheap, and must get through when the queue is full.
        if kind == Kind::CookieReply {
            let reply = CookieReply::read(&message);
            return self
                .with_owner(reply.receiver, |peer, shared| {
                    peer.handle_cookie_reply(now, &reply, shared)
                })
                .ok_or(Cause::BadCookieReply)?;
        }
        let rng = &mut self.shared.rng;
        let is_proven = self.queue.is_under_load(now)
            && (self.cookies).has_valid_mac2(now, from.remote(), &message, rng);
        // Before mac1, since a flood must be read as fast as it comes: Linux would drop blindly.
        let seat = (!is_proven).then(|| self.queue.find_seat(from, self.peers.len()));
        let seat = seat.map(|it| it.ok_or(Cause::QueueFull)).transpose()?;
        if !self.cookies.has_valid_mac1(&message) {
            return Err(Cause::BadMac1);
        }
        let waiting = Waiting {
            kind,
            from,
            message,
            since: now,
        };
        let Some(seat) = seat else {
            return self.admit_proven(now, waiting);
        };
        self.queue.lobby.push(seat, waiting);
        Ok(())
    }

    fn process(&mut self, now: Instant, waiting: &Waiting) -> Result<(), Cause> {
        let (from, message) = (waiting.from, &waiting.message);
        if waiting.is_stale(now) {
            return Err(Cause::QueueFull);
        }
        if waiting.kind == Kind::Initiation {
            let initiation = Initiation::read(message);
            let claim = Claim::open(&self.shared.local, &initiation).ok_or(Cause::BadInitiation)?;
            let id = self.by_public_key.get(&claim.public_key);
            self.with_peer(*id.ok_or(Cause::UnknownPeer)?, |peer, shared| {
                peer.handle_initiation(now, from, claim, &initiation, shared)
            })
            .ok_or(Cause::UnknownPeer)?
        } else {
            let response = Response::read(message);
            self.with_owner(response.receiver, |peer, shared| {
                peer.handle_response(now, from, &response, shared)
            })
            .ok_or(Cause::UnexpectedResponse)?
        }
    }

    /// Sends a cookie, unless the message came with one before the load began.
    fn demand_cookie(&mut self, now: Instant, waiting: Waiting) -> Result<(), Cause> {
        if waiting.is_stale(now) {
            return Err(Cause::QueueFull);
        }
        let (from, rng) = (waiting.from, &mut self.shared.rng);
        let Err(reply) = (self.cookies).check_mac2(now, from.remote(), &waiting.message, rng)
        else {
            return self.admit_proven(now, waiting);
        };
        self.shared.actions.push_back(Action::Send {
            to: from,
            message: reply.write(),
            tos: 0,
        });
        self.shared.counters.count(Total::CookiesSent);
        Err(Cause::CookieRequired)
    }

    /// The cookie comes first, so that forged sources cannot use up a real one's allowance.
    fn admit_proven(&mut self, now: Instant, waiting: Waiting) -> Result<(), Cause> {
        if !self.rate_limiter.allow(now, waiting.from.remote().ip()) {
            return Err(Cause::RateLimited);
        }
        self.queue.push_proven(waiting, self.peers.len())
    }

    /// Every change to a peer goes through here, which keeps the schedule and the lobby true.
    fn with_peer<T>(
        &mut self,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Shared) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(&id)?;
        let (before, was_at) = (peer.next_deadline(), peer.endpoint());
        let result = change(peer, &mut self.shared);
        self.queue.lobby.follow_peer(was_at, peer.endpoint());
        let after = peer.next_deadline();
        if before != after {
            if let Some(deadline) = before {
                self.schedule.remove(&(deadline, id));
            }
            self.schedule.extend(after.map(|deadline| (deadline, id)));
        }
        Some(result)
    }

    fn with_each_peer(&mut self, change: impl Fn(&mut Peer, &mut Shared)) {
        let mut ids: Vec<_> = self.peers.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.with_peer(id, &change);
        }
    }

    fn with_owner<T>(
        &mut self,
        index: u32,
        change: impl FnOnce(&mut Peer, &mut Shared) -> T,
    ) -> Option<T> {
        self.with_peer(*self.shared.indices.get(&index)?, change)
    }
}

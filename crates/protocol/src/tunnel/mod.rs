//! The control half of the protocol: handshakes and timers for all peers of one private key.

mod counters;
mod handover;
mod handshake_queue;
mod liveness;
mod loss;
mod monitor;
mod peer;
mod rate_limit;
mod refusals;
mod shared;
mod timers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use self::counters::HandshakeCounters;
use self::counters::{Cause, Total};
use self::handshake_queue::{HandshakeQueue, Queued};
pub use self::loss::MessageCounts;
pub use self::monitor::{Notice, PeerHealth, RoundTrip};
use self::peer::Peer;
use self::rate_limit::RateLimiter;
pub use self::refusals::{HandshakeFault, RefusedHandshake};
use self::shared::Shared;
use crate::cookie::CookieChecker;
use crate::keys::KeyExchange;
use crate::limits::{COOKIES_PER_HANDSHAKE, INITIATION_BURST};
use crate::message::{CookieReply, Initiation, Kind, Response};
use crate::noise::Identified;
use crate::timestamp::WallClock;
use crate::{
    Activity, Command, Endpoint, Event, Instant, Message, PeerId, PresharedKey, PrivateKey,
    PublicKey, SourceAddresses,
};

#[derive(Clone, Debug)]
pub struct PeerConfig {
    pub public_key: PublicKey,
    pub preshared_key: Option<PresharedKey>,
    pub endpoint: Option<SocketAddr>,
    /// `None` and zero both turn the keepalive off.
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

/// Why a peer cannot be probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeError {
    UnknownPeer,
    NoEndpoint,
    /// The tunnel has no private key, or the peer's public key has low order.
    NoKey,
    Standby,
    /// Try again after [`MIN_PROBE_SPACING`](crate::limits::MIN_PROBE_SPACING).
    TooSoon,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerStatus {
    pub endpoint: Option<Endpoint>,
    /// When the last handshake completed, in Unix time.
    pub latest_handshake: Option<Duration>,
    /// Bytes of whole messages, with initiations and responses but without cookie replies.
    pub rx_bytes: u64,
    pub tx_bytes: u64,
    /// No message has come from the peer since an [`Action::Lost`].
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
    /// Pass a command to the peer's transport. An install comes before the sending of its response,
    /// and must take effect before the peer's first data message is looked up.
    Command { peer: PeerId, command: Command },
    /// The tunnel's copy of the endpoint has changed. This action also follows every
    /// [`Event::Roamed`], with the endpoint that both halves will agree on.
    EndpointChanged { peer: PeerId, endpoint: Endpoint },
    /// Several initiations went unanswered, so the peer may have moved. Repeats until it answers.
    Lost { peer: PeerId },
}

/// One private key and its peers: handshakes, cookies, rate limits, indices and timers.
///
/// In each iteration of the event loop, call [`set_wall_clock`](Self::set_wall_clock). Then pass in
/// the transports' reports, the datagrams and the timeout, and drain
/// [`poll_action`](Self::poll_action). Calls that name an unknown peer do nothing.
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

    /// A tunnel that neither starts nor answers handshakes until it is given a private key.
    pub fn without_key(seed: [u8; 32]) -> Tunnel {
        // The all-zero key is a placeholder, which the next line replaces with a random one.
        let mut tunnel = Tunnel::new(PrivateKey::from_bytes([0; 32]), seed);
        tunnel.set_private_key(Instant::default(), None);
        tunnel
    }

    pub fn public_key(&self) -> Option<PublicKey> {
        self.shared.key().map(|key| key.public_key)
    }

    /// Ends all sessions. The caller must first remove any peer that has the matching public key.
    pub fn set_private_key(&mut self, now: Instant, key: Option<&PrivateKey>) {
        self.shared.has_key = key.is_some();
        self.shared.local = key.map_or_else(|| self.shared.ephemeral(), KeyExchange::new);
        self.cookies = CookieChecker::new(&self.shared.local.public_key);
        self.with_each_peer(|peer, shared| peer.reset_sessions(now, shared));
    }

    /// A tunnel on standby has no sessions, and sends and answers nothing. On leaving standby, it
    /// takes over from another machine with the same key, and initiates to every known endpoint.
    pub fn set_standby(&mut self, now: Instant, is_standby: bool) {
        if std::mem::replace(&mut self.shared.is_standby, is_standby) == is_standby {
            return;
        }
        if is_standby {
            self.queue.clear();
            self.with_each_peer(|peer, shared| peer.reset_sessions(now, shared));
        } else {
            self.with_each_peer(|peer, shared| peer.take_over(now, shared));
        }
    }

    /// A peer that sends to another of our addresses is still answered from that address.
    pub fn set_sources(&mut self, sources: SourceAddresses) {
        if std::mem::replace(&mut self.shared.sources, sources) != sources {
            self.with_each_peer(Peer::replace_source);
        }
    }

    /// Turns liveness probes for all peers on or off. See [`has_live_peer`](Self::has_live_peer).
    pub fn probe_peers(&mut self, now: Instant, is_on: bool) {
        if std::mem::replace(&mut self.shared.probes_peers, is_on) != is_on {
            self.with_each_peer(|peer, shared| peer.update_probing(now, shared));
        }
    }

    /// Whether any peer answers its liveness probes.
    pub fn has_live_peer(&self) -> bool {
        self.peers.values().any(|peer| peer.is_alive())
    }

    /// The greatest timestamp that we have put in an initiation, in Unix time.
    pub fn latest_timestamp(&self) -> Duration {
        self.shared.latest_timestamp
    }

    /// Makes initiations to peers that are added later carry timestamps after `unix`.
    pub fn raise_timestamps(&mut self, unix: Duration) {
        self.shared.latest_timestamp = self.shared.latest_timestamp.max(unix);
    }

    /// Sets the Unix time of `now`. It affects only the reported handshake times and the timestamps
    /// in initiations, which never go backwards.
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
        self.queue.track_endpoint(None, peer.endpoint());
        self.shared.monitor.forget(id, &public_key);
        self.by_public_key.insert(public_key, id);
        self.peers.insert(id, peer);
        Ok(())
    }

    /// Returns the local indices of the peer's keypairs. The caller first performs pending actions,
    /// and then sends [`Command::Forget`] to the transport.
    pub fn remove_peer(&mut self, id: PeerId) -> Vec<u32> {
        let Some(mut peer) = self.peers.remove(&id) else {
            return Vec::new();
        };
        self.by_public_key.remove(&peer.remote.public_key);
        self.queue.track_endpoint(peer.endpoint(), None);
        if let Some(deadline) = peer.next_deadline() {
            self.schedule.remove(&(deadline, id));
        }
        peer.forget(&mut self.shared)
    }

    /// Starts a handshake, although no packet waits for one.
    pub fn initiate(&mut self, now: Instant, id: PeerId) {
        self.with_peer(id, |peer, shared| peer.want_handshake(now, shared));
    }

    /// Sends an initiation now, whatever the rekey timeout, and returns when it was sent. Every
    /// WireGuard answers an initiation, and [`PeerHealth::round_trip`] then has the time.
    pub fn probe(&mut self, now: Instant, id: PeerId) -> Result<Instant, ProbeError> {
        let sent = self.with_peer(id, |peer, shared| peer.probe(now, shared));
        sent.ok_or(ProbeError::UnknownPeer)?
    }

    /// Sets the persistent keepalive. Turning it on sends a keepalive at once.
    pub fn set_keepalive(&mut self, now: Instant, id: PeerId, interval: Option<Duration>) {
        self.with_peer(id, |peer, _| peer.set_keepalive(now, interval));
    }

    /// Sets the peer's endpoint, and starts any handshake that was waiting for an endpoint.
    pub fn set_endpoint(&mut self, now: Instant, id: PeerId, remote: SocketAddr) {
        self.with_peer(id, |peer, shared| peer.set_endpoint(now, remote, shared));
    }

    /// Takes effect with the next handshake. The keypairs in use stay valid.
    pub fn set_preshared_key(&mut self, id: PeerId, key: Option<PresharedKey>) {
        self.with_peer(id, |peer, _| peer.remote.preshared_key = key);
    }

    /// Clears the sticky source address, after it has disappeared or stopped fitting the route. The
    /// peer gets a keepalive at once, since its next packet would otherwise restore the old
    /// address.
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

    /// Processes up to `budget` queued messages. Under load, also answers [several times as
    /// many](COOKIES_PER_HANDSHAKE) with cookies. Returns whether any remain.
    pub fn process_handshakes(&mut self, now: Instant, budget: usize) -> bool {
        if self.queue.is_under_load(now) {
            for _ in 0..budget.saturating_mul(COOKIES_PER_HANDSHAKE) {
                let Some(queued) = self.queue.pop_unverified() else {
                    break;
                };
                if let Err(cause) = self.demand_cookie(now, queued) {
                    self.shared.counters.count_drop(cause);
                }
            }
        }
        for _ in 0..budget {
            let Some(queued) = self.queue.pop(now) else {
                break;
            };
            if let Err(cause) = self.process(now, &queued) {
                self.shared.counters.count_drop(cause);
            }
        }
        self.queue.shrink(now);
        self.queue.len() > 0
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
        if !self.shared.is_suspended {
            self.shared.initiations_left = INITIATION_BURST;
        }
        while self.shared.initiations_left > 0
            && let Some((_, id)) = self.shared.deferred.pop_front()
        {
            self.with_peer(id, |peer, shared| peer.initiate_deferred(now, shared));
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
        let gc = self.rate_limiter.poll_timeout();
        let deferred = self.shared.deferred.front().map(|&(since, _)| since);
        [peers, gc, deferred].into_iter().flatten().min()
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        if self.shared.actions.is_empty() {
            // An action's unused bytes may hold remains of a key from the stack.
            self.shared.actions.shrink_to_fit();
        }
        self.shared.actions.pop_front()
    }

    pub fn peer_status(&self, id: PeerId) -> Option<PeerStatus> {
        self.peers.get(&id).map(|peer| peer.status())
    }

    /// Returns `None` for an idle peer, which has no keys and is not being called.
    pub fn peer_health(&self, now: Instant, id: PeerId) -> Option<PeerHealth> {
        let mut health = self.shared.monitor.health(now, id)?;
        let is_called = || self.peers.get(&id).is_some_and(|peer| peer.is_called());
        health.silent_since = health.silent_since.filter(|_| is_called());
        Some(health)
    }

    /// The peers that have a [`peer_health`](Self::peer_health), in no particular order.
    pub fn active_peers(&self) -> impl Iterator<Item = PeerId> {
        self.shared.monitor.peers()
    }

    /// The callers that were refused lately, and have completed no handshake since.
    pub fn refused_handshakes(&self, now: Instant) -> impl Iterator<Item = RefusedHandshake> {
        self.shared.monitor.refusals.recent(now)
    }

    /// The next event for the log. Drain this in each iteration of the event loop.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.shared.monitor.poll_notice()
    }

    pub fn counters(&self) -> &HandshakeCounters {
        &self.shared.counters
    }

    fn admit(&mut self, now: Instant, from: Endpoint, bytes: &[u8]) -> Result<(), Cause> {
        let (kind, message) = Message::parse(bytes).ok_or(Cause::Malformed)?;
        if self.shared.is_standby {
            return Err(Cause::Standby);
        }
        // A cookie reply is not queued: it is cheap, and must get through when the queue is full.
        if kind == Kind::CookieReply {
            let reply = CookieReply::read(&message);
            return self
                .with_index_owner(reply.receiver, |peer, shared| {
                    peer.handle_cookie_reply(now, &reply, shared)
                })
                .ok_or(Cause::BadCookieReply)?;
        }
        let rng = &mut self.shared.rng;
        let is_verified = self.queue.is_under_load(now)
            && (self.cookies).has_valid_mac2(now, from.remote(), &message, rng);
        // A full queue is detected before the costlier mac1 check, so that we read a flood as fast
        // as it arrives. Otherwise the socket would overflow and drop peers' messages too.
        let class = match is_verified {
            true => None,
            false => Some(self.queue.classify(from, self.peers.len())?),
        };
        if !self.cookies.has_valid_mac1(&message) {
            if kind == Kind::Initiation {
                self.refuse(now, HandshakeFault::WrongKeyForUs, from, None);
            }
            return Err(Cause::BadMac1);
        }
        let queued = Queued {
            kind,
            from,
            message,
            since: now,
        };
        let Some(class) = class else {
            return self.admit_verified(now, queued);
        };
        self.queue.push_unverified(class, queued);
        Ok(())
    }

    fn process(&mut self, now: Instant, queued: &Queued) -> Result<(), Cause> {
        let (from, message) = (queued.from, &queued.message);
        if queued.is_stale(now) {
            return Err(Cause::QueueFull);
        }
        if queued.kind == Kind::Initiation {
            let initiation = Initiation::read(message);
            let Some(sender) = Identified::open(&self.shared.local, &initiation) else {
                self.refuse(now, HandshakeFault::Undecryptable, from, None);
                return Err(Cause::BadInitiation);
            };
            let Some(&id) = self.by_public_key.get(&sender.public_key) else {
                self.refuse(
                    now,
                    HandshakeFault::UnknownKey,
                    from,
                    Some(sender.public_key),
                );
                return Err(Cause::UnknownPeer);
            };
            self.with_peer(id, |peer, shared| {
                peer.handle_initiation(now, from, sender, &initiation, shared)
            })
            .ok_or(Cause::UnknownPeer)?
        } else {
            let response = Response::read(message);
            self.with_index_owner(response.receiver, |peer, shared| {
                peer.handle_response(now, queued.since, from, &response, shared)
            })
            .ok_or(Cause::UnexpectedResponse)?
        }
    }

    fn refuse(
        &mut self,
        now: Instant,
        fault: HandshakeFault,
        from: Endpoint,
        key: Option<PublicKey>,
    ) {
        (self.shared.monitor.refusals).record(now, fault, from.remote(), key);
    }

    /// Sends a cookie reply, unless the message has a valid cookie and was queued before the load.
    fn demand_cookie(&mut self, now: Instant, queued: Queued) -> Result<(), Cause> {
        if queued.is_stale(now) {
            return Err(Cause::QueueFull);
        }
        let (from, rng) = (queued.from, &mut self.shared.rng);
        let Err(reply) = (self.cookies).check_mac2(now, from.remote(), &queued.message, rng) else {
            return self.admit_verified(now, queued);
        };
        self.shared.actions.push_back(Action::Send {
            to: from,
            message: reply.write(),
            tos: 0,
        });
        self.shared.counters.count(Total::CookiesSent);
        Err(Cause::CookieRequired)
    }

    /// The rate limit applies after the cookie check, so forged sources cannot use up real tokens.
    fn admit_verified(&mut self, now: Instant, queued: Queued) -> Result<(), Cause> {
        if !self.rate_limiter.allow(now, queued.from.remote().ip()) {
            return Err(Cause::RateLimited);
        }
        self.queue.push_verified(queued, self.peers.len())
    }

    /// Every change to a peer goes through here, to keep `schedule` and `queue` up to date.
    fn with_peer<T>(
        &mut self,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Shared) -> T,
    ) -> Option<T> {
        let peer = self.peers.get_mut(&id)?;
        let (before, old_endpoint) = (peer.next_deadline(), peer.endpoint());
        let result = change(peer, &mut self.shared);
        self.queue.track_endpoint(old_endpoint, peer.endpoint());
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

    fn with_index_owner<T>(
        &mut self,
        index: u32,
        change: impl FnOnce(&mut Peer, &mut Shared) -> T,
    ) -> Option<T> {
        self.with_peer(*self.shared.indices.get(&index)?, change)
    }
}

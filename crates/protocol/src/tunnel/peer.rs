//! The tunnel's state for one peer: its handshakes, its endpoint and the actions of its timers.

mod handover;

use std::net::SocketAddr;
use std::time::Duration;

use super::counters::{Cause, Total};
use super::liveness::Liveness;
use super::shared::Shared;
use super::timers::{Expiry, Timers};
use super::{Action, HandshakeFault, PeerConfig, PeerStatus, ProbeError};
use crate::cookie::CookieGenerator;
use crate::endpoint::DatedEndpoint;
use crate::limits::{
    DEAD_TIMEOUT, MAX_INITIATIONS, MIN_INITIATION_INTERVAL, MIN_PROBE_SPACING, QUICK_TIMEOUT,
    REKEY_TIMEOUT, TAKEOVER_CLOCK_OFFSETS,
};
use crate::message::{CookieReply, Initiation, Response};
use crate::noise::{Identified, Initiator, Remote};
use crate::session::Role;
use crate::timestamp::{Timestamp, TimestampSource};
use crate::{Activity, Command, Endpoint, Event, Instant, Message, PeerId, Session};

/// DSCP AF41, as Linux marks initiations and responses.
const HANDSHAKE_TOS: u8 = 0x88;

/// Consecutive unanswered initiations after which a peer counts as lost. Together they take longer
/// than a reachable peer's keepalive timeout.
const LOST_AFTER: u32 = 3;

/// Our initiation that awaits its response.
struct Outstanding {
    index: u32,
    initiator: Initiator,
}

pub(super) struct Peer {
    id: PeerId,
    pub(super) remote: Remote,
    endpoint: DatedEndpoint,
    cookies: CookieGenerator,
    timers: Timers,
    liveness: Option<Box<Liveness>>,

    /// Initiations sent since the last request for a handshake. `None` if no handshake is wanted.
    attempts: Option<u32>,
    /// Only a probe wants the handshake, so a peer that does not answer it is merely idle.
    is_probing: bool,
    /// The peer is in [`Shared::deferred`].
    is_deferred: bool,
    outstanding: Option<Box<Outstanding>>,
    /// Initiations sent since the last message from the peer.
    unanswered: u32,
    timestamps: TimestampSource,
    /// The entries of [`TAKEOVER_CLOCK_OFFSETS`] that are still to be tried.
    clock_offsets: &'static [Duration],
    greatest_timestamp: Timestamp,
    next_initiation_accepted_at: Instant,

    /// The local indices of the keypairs that are not yet retired.
    indices: Vec<u32>,
    installs: u64,
    /// The value of `installs` after the last handshake that we initiated.
    installs_when_initiated: u64,

    latest_handshake: Option<Duration>,
    rx_bytes: u64,
    tx_bytes: u64,
}

impl Peer {
    pub(super) fn new(now: Instant, id: PeerId, config: PeerConfig, shared: &mut Shared) -> Peer {
        let mut peer = Peer {
            id,
            remote: Remote::new(&shared.local, config.public_key, config.preshared_key),
            endpoint: DatedEndpoint::default(),
            cookies: CookieGenerator::default(),
            timers: Timers::new(config.persistent_keepalive),
            liveness: None,
            attempts: None,
            is_probing: false,
            is_deferred: false,
            outstanding: None,
            unanswered: 0,
            // The peer may have been removed and added again, and remember our earlier timestamps.
            timestamps: TimestampSource::after(shared.latest_timestamp),
            clock_offsets: &[],
            greatest_timestamp: Timestamp::default(),
            next_initiation_accepted_at: Instant::default(),
            indices: Vec::new(),
            installs: 0,
            installs_when_initiated: 0,
            latest_handshake: None,
            rx_bytes: 0,
            tx_bytes: 0,
        };
        if !shared.has_key {
            peer.remote.set_local(None);
        }
        peer.update_probing(now, shared);
        if let Some(remote) = config.endpoint {
            peer.set_endpoint(now, remote, shared);
        }
        peer
    }

    pub(super) fn endpoint(&self) -> Option<Endpoint> {
        self.endpoint.endpoint
    }

    pub(super) fn status(&self) -> PeerStatus {
        PeerStatus {
            endpoint: self.endpoint.endpoint,
            latest_handshake: self.latest_handshake,
            rx_bytes: self.rx_bytes,
            tx_bytes: self.tx_bytes,
            is_lost: self.unanswered >= LOST_AFTER,
        }
    }

    /// Whether we have traffic for the peer that needs a handshake, or will have by its keepalive.
    pub(super) fn is_called(&self) -> bool {
        self.needs_handshake() || self.timers.has_persistent_keepalive()
    }

    /// Whether a handshake is wanted, and not merely by a probe of an idle peer.
    fn needs_handshake(&self) -> bool {
        self.attempts.is_some() && (!self.is_probing || self.timers.has_unanswered_data())
    }

    /// Frees the peer's indices, and returns those of its keypairs.
    pub(super) fn forget(&mut self, shared: &mut Shared) -> Vec<u32> {
        shared.monitor.forget(self.id, &self.remote.public_key);
        self.drop_outstanding(shared);
        self.indices
            .iter()
            .for_each(|it| _ = shared.indices.remove(it));
        std::mem::take(&mut self.indices)
    }

    pub(super) fn reset_sessions(&mut self, now: Instant, shared: &mut Shared) {
        self.remote.set_local(shared.key());
        self.drop_outstanding(shared);
        self.timers.on_sessions_reset();
        shared.monitor.forget(self.id, &self.remote.public_key);
        shared.command(self.id, Command::EraseKeys);
        self.reset_liveness(now);
        if self.attempts.is_some() {
            self.want_handshake(now, shared);
        }
    }

    /// Initiates at once. The peer's session is with the other machine, and its own new-handshake
    /// timer would take 15 s.
    pub(super) fn take_over(&mut self, now: Instant, shared: &mut Shared) {
        if self.endpoint.endpoint.is_some() {
            self.clock_offsets = &TAKEOVER_CLOCK_OFFSETS;
            self.forget_source(shared);
            self.want_handshake(now, shared);
        }
    }

    pub(super) fn update_probing(&mut self, now: Instant, shared: &mut Shared) {
        // A peer with a working session starts out alive, so traffic flows during the first probe.
        let has_session = !self.indices.is_empty() && self.unanswered == 0;
        self.liveness = (shared.probes_peers).then(|| Box::new(Liveness::new(now, has_session)));
    }

    /// The peer counts as dead until it answers the probe that is due now.
    fn reset_liveness(&mut self, now: Instant) {
        if let Some(liveness) = &mut self.liveness {
            **liveness = Liveness::new(now, false);
        }
    }

    pub(super) fn is_alive(&self) -> bool {
        self.liveness
            .as_ref()
            .is_some_and(|liveness| liveness.is_alive)
    }

    pub(super) fn set_keepalive(&mut self, now: Instant, interval: Option<Duration>) {
        if self.timers.set_persistent_interval(interval) && self.endpoint.endpoint.is_some() {
            self.timers.start_persistent(now);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let probe = self
            .liveness
            .as_ref()
            .and_then(|liveness| liveness.next_probe);
        self.timers.next_deadline().into_iter().chain(probe).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) {
        while let Some(expiry) = self.timers.poll_expired(now) {
            match expiry {
                Expiry::RetransmitHandshake => self.retry(now, shared),
                Expiry::NewHandshake => {
                    self.forget_source(shared);
                    self.want_handshake(now, shared);
                }
                Expiry::ZeroKeyMaterial => {
                    self.drop_outstanding(shared);
                    shared.monitor.on_keys_erased(self.id);
                    shared.command(self.id, Command::EraseKeys);
                }
                Expiry::Keepalive { since } => {
                    let command = Command::SendKeepalive {
                        unless_sent_after: since,
                    };
                    shared.command(self.id, command);
                }
                Expiry::PersistentKeepalive { last_traffic } => {
                    let command = Command::SendPersistentKeepalive {
                        unless_active_after: last_traffic,
                    };
                    shared.command(self.id, command);
                }
            }
        }
        if let Some(liveness) = &mut self.liveness
            && liveness.next_probe.take_if(|at| *at <= now).is_some()
            && self.is_reachable(shared)
        {
            self.want_handshake(now, shared);
        }
    }

    pub(super) fn handle_event(&mut self, now: Instant, event: Event, shared: &mut Shared) {
        match event {
            Event::WantHandshake { installs } => {
                if installs >= self.installs_when_initiated {
                    self.want_handshake(now, shared);
                }
            }
            Event::Confirmed { at, is_prompt } => {
                if is_prompt {
                    shared.monitor.on_prompt_confirmation(at, self.id);
                }
                self.complete(at, shared);
            }
            Event::Roamed { endpoint, learnt } => {
                if learnt > self.endpoint.learnt {
                    self.endpoint.adopt(endpoint, learnt);
                }
                // Announced even if our copy is unchanged, since the transport's copy differed.
                self.announce_endpoint(shared);
            }
            Event::Retired(index) => {
                shared.indices.remove(&index);
                self.indices.retain(|&it| it != index);
            }
        }
    }

    pub(super) fn handle_activity(&mut self, activity: &Activity, shared: &mut Shared) {
        self.rx_bytes += activity.rx_bytes();
        self.tx_bytes += activity.tx_bytes();
        if activity.rx_bytes() > 0 {
            self.unanswered = 0;
        }
        if let Some(liveness) = &mut self.liveness {
            liveness.on_activity(activity);
        }
        self.timers.on_activity(activity, &mut shared.rng);
        shared.monitor.on_activity(self.id, activity);
    }
}

// The endpoint.
impl Peer {
    pub(super) fn set_endpoint(&mut self, now: Instant, remote: SocketAddr, shared: &mut Shared) {
        let known = self.endpoint.endpoint;
        // Setting the same remote address again keeps the sticky source address.
        let endpoint = known
            .filter(|known| known.remote() == remote)
            .unwrap_or(shared.sources.endpoint(remote));
        self.learn_endpoint(now, endpoint, shared);
        if known.is_none() {
            self.reset_liveness(now);
            self.timers.start_persistent(now);
            self.handle_timeout(now, shared);
        }
        if self.attempts.is_some() && self.outstanding.is_none() {
            self.initiate(now, shared);
        }
    }

    /// Clears the source address of a silent peer, before an initiation is sent to it.
    fn forget_source(&mut self, shared: &mut Shared) {
        self.clear_source(false, shared);
    }

    /// Clears the source address and tells the peer, which may still be sending to it.
    pub(super) fn replace_source(&mut self, shared: &mut Shared) {
        self.clear_source(true, shared);
    }

    /// Keeps `learnt` unchanged, so that a roam that the transport has not reported yet still wins.
    fn clear_source(&mut self, tell_peer: bool, shared: &mut Shared) {
        if let Some(endpoint) = &mut self.endpoint.endpoint
            && endpoint.local() != shared.sources.towards(endpoint.remote())
        {
            *endpoint = shared.sources.endpoint(endpoint.remote());
            self.sync_endpoint(tell_peer, shared);
            self.announce_endpoint(shared);
        }
    }

    /// The transport is told even of an unchanged endpoint, since its own copy may have changed.
    fn learn_endpoint(&mut self, now: Instant, endpoint: Endpoint, shared: &mut Shared) {
        let is_new = self.endpoint.endpoint != Some(endpoint);
        self.endpoint.learn(now, endpoint);
        self.sync_endpoint(false, shared);
        if is_new {
            self.announce_endpoint(shared);
        }
    }

    fn sync_endpoint(&self, tell_peer: bool, shared: &mut Shared) {
        if let Some(endpoint) = self.endpoint.endpoint {
            let learnt = self.endpoint.learnt;
            let command = Command::SetEndpoint {
                endpoint,
                learnt,
                tell_peer,
            };
            shared.command(self.id, command);
        }
    }

    fn announce_endpoint(&self, shared: &mut Shared) {
        if let Some(endpoint) = self.endpoint.endpoint {
            let peer = self.id;
            (shared.actions).push_back(Action::EndpointChanged { peer, endpoint });
        }
    }
}

// The handshake.
impl Peer {
    pub(super) fn want_handshake(&mut self, now: Instant, shared: &mut Shared) {
        (self.attempts, self.is_probing) = (Some(0), false);
        // With an initiation outstanding, the timer is running and will retransmit.
        if self.outstanding.is_none() {
            self.initiate(now, shared);
        }
    }

    /// An unanswered probe is retransmitted like any initiation, since the peer may have replaced
    /// the keypair that we send with.
    pub(super) fn probe(
        &mut self,
        now: Instant,
        shared: &mut Shared,
    ) -> Result<Instant, ProbeError> {
        if shared.is_standby {
            return Err(ProbeError::Standby);
        }
        self.endpoint.endpoint.ok_or(ProbeError::NoEndpoint)?;
        if (shared.monitor.initiated_at(self.id)).is_some_and(|at| now < at + MIN_PROBE_SPACING) {
            return Err(ProbeError::TooSoon);
        }
        self.drop_outstanding(shared);
        self.send_initiation(now, shared).ok_or(ProbeError::NoKey)?;
        self.is_probing |= self.attempts.is_none();
        self.attempts = Some(1);
        self.timers.handshake = Some(now + self.timeout() + shared.jitter());
        Ok(now)
    }

    pub(super) fn initiate_deferred(&mut self, now: Instant, shared: &mut Shared) {
        let was_deferred = std::mem::take(&mut self.is_deferred);
        if was_deferred && self.attempts.is_some() && self.outstanding.is_none() {
            self.initiate(now, shared);
        }
    }

    /// Sends an initiation, unless the rekey timeout or the tunnel's burst limit postpones it.
    fn initiate(&mut self, now: Instant, shared: &mut Shared) {
        if let Some(last) = self.timers.last_handshake_sent()
            && now < last + self.timeout()
        {
            self.timers.handshake = Some(last + self.timeout() + shared.jitter());
        } else if shared.initiations_left == 0 && self.is_reachable(shared) {
            self.timers.handshake = None;
            if !std::mem::replace(&mut self.is_deferred, true) {
                shared.deferred.push_back((now, self.id));
            }
        } else if self.send_initiation(now, shared).is_some() {
            self.attempts = self.attempts.map(|attempts| attempts + 1);
            self.timers.handshake = Some(now + self.timeout() + shared.jitter());
        } else {
            // The peer is unreachable. Staged packets wait as long as they would for a silent peer.
            self.timers.handshake = Some(now + REKEY_TIMEOUT * MAX_INITIATIONS);
        }
    }

    /// The time from one initiation to the next.
    fn timeout(&self) -> Duration {
        match &self.liveness {
            _ if !self.clock_offsets.is_empty() => QUICK_TIMEOUT,
            Some(liveness) if liveness.is_alive => QUICK_TIMEOUT,
            Some(_) => DEAD_TIMEOUT,
            None => REKEY_TIMEOUT,
        }
    }

    fn is_reachable(&self, shared: &Shared) -> bool {
        self.endpoint.endpoint.is_some() && self.remote.can_agree() && !shared.is_standby
    }

    fn send_initiation(&mut self, now: Instant, shared: &mut Shared) -> Option<()> {
        let to = self.endpoint.endpoint.filter(|_| !shared.is_standby)?;
        shared.initiations_left = shared.initiations_left.saturating_sub(1);
        let (ephemeral, index) = (shared.ephemeral(), shared.unused_index());
        let offset = self
            .clock_offsets
            .split_off_first()
            .copied()
            .unwrap_or_default();
        let unix = shared.wall_clock.unix_at(now).saturating_add(offset);
        let timestamp = self.timestamps.issue(unix);
        shared.latest_timestamp = shared.latest_timestamp.max(self.timestamps.last());
        let (initiator, initiation) =
            Initiator::start(&shared.local, &self.remote, ephemeral, index, timestamp)?;

        shared.indices.insert(index, self.id);
        self.outstanding = Some(Box::new(Outstanding { index, initiator }));
        self.send(now, to, initiation.write(), shared);
        shared.counters.count(Total::InitiationsSent);
        shared.monitor.on_initiation_sent(now, self.id);
        Some(())
    }

    /// Handles the expiry of the handshake timer: retransmits, or gives up.
    fn retry(&mut self, now: Instant, shared: &mut Shared) {
        let went_unanswered = self.drop_outstanding(shared);
        if went_unanswered && self.needs_handshake() {
            self.unanswered = self.unanswered.saturating_add(1);
            if let Some(liveness) = &mut self.liveness {
                liveness.on_initiation_unanswered(self.unanswered);
            }
            if self.unanswered.is_multiple_of(LOST_AFTER) {
                shared.actions.push_back(Action::Lost { peer: self.id });
                shared.monitor.on_lost(now, self.id);
            }
        }
        match self.attempts {
            // The peer's own handshake has completed meanwhile.
            None => {}
            Some(attempts) if attempts < MAX_INITIATIONS && self.is_reachable(shared) => {
                if went_unanswered {
                    self.forget_source(shared);
                }
                self.initiate(now, shared);
            }
            Some(_) => {
                self.attempts = None;
                self.timers.on_giving_up(now);
                self.reset_liveness(now);
                shared.command(self.id, Command::DropStaged);
                shared.counters.count(Total::Abandoned);
            }
        }
    }

    /// Returns whether an initiation was outstanding.
    fn drop_outstanding(&mut self, shared: &mut Shared) -> bool {
        let Some(outstanding) = &self.outstanding else {
            return false;
        };
        shared.indices.remove(&outstanding.index);
        // Dropped in place, so that the wiping reaches the secrets and not a copy of them.
        self.outstanding = None;
        true
    }

    pub(super) fn handle_initiation(
        &mut self,
        now: Instant,
        from: Endpoint,
        sender: Identified,
        initiation: &Initiation,
        shared: &mut Shared,
    ) -> Result<(), Cause> {
        let (key, refusals) = (self.remote.public_key, &mut shared.monitor.refusals);
        let Some((responder, timestamp)) = sender.verify(&self.remote, initiation) else {
            // Anyone can claim the peer's key, so the message is not blamed on the peer.
            refusals.record(now, HandshakeFault::Undecryptable, from.remote(), None);
            return Err(Cause::BadInitiation);
        };
        if timestamp <= self.greatest_timestamp {
            // An equal timestamp is a duplicate of the initiation that we have answered.
            if timestamp < self.greatest_timestamp {
                refusals.record(now, HandshakeFault::OldTimestamp, from.remote(), Some(key));
            }
            return Err(Cause::OldTimestamp);
        }
        if now < self.next_initiation_accepted_at {
            return Err(Cause::InitiationFlood);
        }
        let (ephemeral, index) = (shared.ephemeral(), shared.unused_index());
        let (keys, response) = responder
            .respond(&self.remote, initiation, ephemeral, index)
            .ok_or(Cause::BadInitiation)?;

        self.greatest_timestamp = timestamp;
        self.next_initiation_accepted_at = now + MIN_INITIATION_INTERVAL;
        self.note_received(now, from, Initiation::LEN, shared);
        shared.counters.count(Total::InitiationsReceived);

        shared.indices.insert(index, self.id);
        let session = Session::new(now, Role::Responder, &keys, index, initiation.sender);
        self.install(now, session, shared);
        self.send(now, from, response.write(), shared);
        shared.counters.count(Total::ResponsesSent);
        (shared.monitor).on_response_sent(now, self.id, key, from.remote());
        Ok(())
    }

    pub(super) fn handle_response(
        &mut self,
        now: Instant,
        arrived_at: Instant,
        from: Endpoint,
        response: &Response,
        shared: &mut Shared,
    ) -> Result<(), Cause> {
        let index = response.receiver;
        let outstanding = (self.outstanding.as_ref())
            .filter(|outstanding| outstanding.index == index)
            .ok_or(Cause::UnexpectedResponse)?;
        let Some(keys) = (outstanding.initiator).finish(&shared.local, &self.remote, response)
        else {
            let (fault, key) = (HandshakeFault::WrongPresharedKey, self.remote.public_key);
            (shared.monitor.refusals).record(now, fault, from.remote(), Some(key));
            return Err(Cause::BadResponse);
        };

        // The index stays in the table, since the keypair inherits it.
        self.outstanding = None;
        self.note_received(now, from, Response::LEN, shared);
        shared.counters.count(Total::ResponsesReceived);
        shared.monitor.on_response_accepted(arrived_at, self.id);

        let session = Session::new(now, Role::Initiator, &keys, index, response.sender);
        self.install(now, session, shared);
        self.installs_when_initiated = self.installs;
        self.complete(now, shared);
        Ok(())
    }

    /// Anyone who saw our message can forge a cookie reply, so it changes no timer or endpoint.
    pub(super) fn handle_cookie_reply(
        &mut self,
        now: Instant,
        reply: &CookieReply,
        shared: &mut Shared,
    ) -> Result<(), Cause> {
        (self.cookies)
            .store(now, &self.remote.public_key, reply)
            .ok_or(Cause::BadCookieReply)?;
        shared.counters.count(Total::CookiesReceived);
        Ok(())
    }

    fn install(&mut self, now: Instant, session: Box<Session>, shared: &mut Shared) {
        self.installs += 1;
        self.indices.push(session.local_index());
        self.timers.on_keys_derived(now);
        shared.monitor.on_install(self.id, session.local_index());
        shared.command(self.id, Command::Install(session));
    }

    fn complete(&mut self, at: Instant, shared: &mut Shared) {
        (self.attempts, self.clock_offsets) = (None, &[]);
        if let Some(liveness) = &mut self.liveness {
            liveness.on_handshake_completed(at + shared.jitter());
        }
        // If our initiation crossed the peer's, it may still be answered until its timer expires.
        if self.outstanding.is_none() {
            self.timers.handshake = None;
        }
        self.latest_handshake = Some(shared.wall_clock.unix_at(at));
        shared.counters.count(Total::Completed);
        let address = self.endpoint.endpoint.map(|it| it.remote());
        (shared.monitor).on_completed(self.id, &self.remote.public_key, address);
    }

    fn note_received(&mut self, now: Instant, from: Endpoint, len: usize, shared: &mut Shared) {
        self.rx_bytes += len as u64;
        self.unanswered = 0;
        self.timers.on_handshake_received(now);
        self.learn_endpoint(now, from, shared);
    }

    fn send(&mut self, now: Instant, to: Endpoint, mut message: Message, shared: &mut Shared) {
        (self.cookies).add_macs(now, &self.remote.public_key, &mut message);
        self.tx_bytes += message.len() as u64;
        self.timers.on_handshake_sent(now);
        let tos = HANDSHAKE_TOS;
        shared.actions.push_back(Action::Send { to, message, tos });
    }
}

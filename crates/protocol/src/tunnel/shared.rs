//! The tunnel's state that all its peers share.

use std::collections::VecDeque;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use rustc_hash::FxHashMap;

use super::monitor::Monitor;
use super::{Action, HandshakeCounters};
use crate::keys::KeyExchange;
use crate::limits::{INITIATION_BURST, MAX_JITTER};
use crate::session::SpareKeypairs;
use crate::timestamp::WallClock;
use crate::{Command, Instant, PeerId, PrivateKey, SourceAddresses};

pub(super) struct Shared {
    /// The private key. If none is configured, a random key, so that no message passes mac1.
    pub(super) local: KeyExchange,
    pub(super) has_key: bool,
    pub(super) is_standby: bool,
    /// Another process has the sessions, so all initiations are deferred.
    pub(super) is_suspended: bool,
    pub(super) spare_keypairs: SpareKeypairs,
    pub(super) probes_peers: bool,
    pub(super) sources: SourceAddresses,
    pub(super) rng: StdRng,
    pub(super) wall_clock: WallClock,
    /// The greatest timestamp sent to any peer, in Unix time.
    pub(super) latest_timestamp: Duration,
    /// The peer for each local index, of an outstanding initiation or of a keypair not yet retired.
    pub(super) indices: FxHashMap<u32, PeerId>,
    /// Initiations that may still be sent before the next `handle_timeout`.
    pub(super) initiations_left: u32,
    /// The peers whose initiation the burst limit has deferred, each with the time of deferral.
    pub(super) deferred: VecDeque<(Instant, PeerId)>,
    pub(super) actions: VecDeque<Action>,
    pub(super) counters: HandshakeCounters,
    pub(super) monitor: Monitor,
}

impl Shared {
    pub(super) fn new(private_key: &PrivateKey, seed: [u8; 32]) -> Shared {
        Shared {
            local: KeyExchange::new(private_key),
            has_key: true,
            is_standby: false,
            is_suspended: false,
            spare_keypairs: SpareKeypairs::default(),
            probes_peers: false,
            sources: SourceAddresses::default(),
            rng: StdRng::from_seed(seed),
            wall_clock: WallClock::default(),
            latest_timestamp: Duration::ZERO,
            indices: FxHashMap::default(),
            initiations_left: INITIATION_BURST,
            deferred: VecDeque::new(),
            actions: VecDeque::new(),
            counters: HandshakeCounters::default(),
            monitor: Monitor::default(),
        }
    }

    pub(super) fn key(&self) -> Option<&KeyExchange> {
        self.has_key.then_some(&self.local)
    }

    pub(super) fn command(&mut self, peer: PeerId, command: Command) {
        self.actions.push_back(Action::Command { peer, command });
    }

    pub(super) fn ephemeral(&mut self) -> KeyExchange {
        let key = PrivateKey::generate(&mut self.rng);
        // The generator is a stream cipher, which can be rewound. It is reseeded so that a later
        // dump of our memory cannot reproduce past ephemeral keys.
        self.rng = StdRng::from_rng(&mut self.rng);
        KeyExchange::new(&key)
    }

    /// Indices are random, so that an observer cannot link two sessions.
    pub(super) fn unused_index(&mut self) -> u32 {
        loop {
            let index = self.rng.next_u32();
            if !self.indices.contains_key(&index) {
                return index;
            }
        }
    }

    pub(super) fn jitter(&mut self) -> Duration {
        self.rng.random_range(Duration::ZERO..=MAX_JITTER)
    }
}

//! The keypair that one handshake yields, with its counters.

use std::fmt;
use std::hint::black_box;
use std::sync::Arc;

use tightwire_crypto::Key;

use crate::Instant;
use crate::handover::{KeyBytes, KeypairState};
use crate::limits::{
    INITIATOR_SEND_TIME, REJECT_AFTER_MESSAGES, REJECT_AFTER_TIME, REKEY_AFTER_MESSAGES,
    REKEY_AFTER_TIME, REKEY_AFTER_TIME_RECEIVING,
};
use crate::noise::TransportKeys;
use crate::replay::ReplayWindow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Initiator,
    Responder,
}

/// A keypair. The tunnel makes it, so that a transport never allocates one.
///
/// Its ages are turned into deadlines here, and what every packet reads fills the first cache
/// line.
#[repr(C, align(64))]
pub struct Session {
    pub(crate) send_key: Arc<Key>,
    pub(crate) send_counter: u64,
    /// From then on, sending calls for a handshake.
    rekey_sending_at: Instant,
    pub(crate) remote_index: u32,
    pub(crate) local_index: u32,
    pub(crate) receive_key: Arc<Key>,
    pub(crate) expires: Instant,
    /// From then on, receiving calls for a handshake.
    pub(crate) rekey_receiving_at: Instant,
    pub(crate) window: ReplayWindow,
    send_until: Instant,
    pub(crate) role: Role,
}

impl Session {
    pub(crate) fn new(
        now: Instant,
        role: Role,
        keys: &TransportKeys,
        local_index: u32,
        remote_index: u32,
    ) -> Box<Session> {
        Box::new(Session::unboxed(now, role, keys, local_index, remote_index))
    }

    fn unboxed(
        now: Instant,
        role: Role,
        keys: &TransportKeys,
        local_index: u32,
        remote_index: u32,
    ) -> Session {
        let expires = now + REJECT_AFTER_TIME;
        // Only the initiator rekeys by age, so that the two do not both start at once.
        let (rekey_sending_at, rekey_receiving_at, send_until) = match role {
            Role::Initiator => (
                now + REKEY_AFTER_TIME,
                now + REKEY_AFTER_TIME_RECEIVING,
                now + INITIATOR_SEND_TIME,
            ),
            Role::Responder => (expires, Instant::MAX, expires),
        };
        Session {
            send_key: Arc::new(Key::new(&keys.send)),
            send_counter: 0,
            rekey_sending_at,
            remote_index,
            local_index,
            receive_key: Arc::new(Key::new(&keys.receive)),
            expires,
            rekey_receiving_at,
            window: ReplayWindow::new(),
            send_until,
            role,
        }
    }

    /// A keypair with these keys for sending and receiving, for measurements that skip the handshake.
    pub fn agreed(
        now: Instant,
        [send, receive]: [[u8; 32]; 2],
        local_index: u32,
        remote_index: u32,
    ) -> Box<Session> {
        let (send, receive) = (send.into(), receive.into());
        Session::new(
            now,
            Role::Initiator,
            &TransportKeys { send, receive },
            local_index,
            remote_index,
        )
    }

    /// The receiver index in the data messages that the peer sends with this keypair.
    #[inline]
    pub fn local_index(&self) -> u32 {
        self.local_index
    }

    #[inline]
    pub fn send_key(&self) -> &Key {
        &self.send_key
    }

    /// The addresses of the send key, the receive key and the replay window's newest word, for
    /// prefetching.
    #[inline]
    pub fn addresses(&self) -> [*const u8; 3] {
        let [send, receive] = [&self.send_key, &self.receive_key].map(Arc::as_ptr);
        [
            send.cast(),
            receive.cast(),
            self.window.newest_word().cast(),
        ]
    }

    /// Whether the keypair can send, and needs no successor yet.
    #[inline]
    pub(crate) fn is_fresh(&self, now: Instant) -> bool {
        now < self.rekey_sending_at && self.send_counter < REKEY_AFTER_MESSAGES
    }

    pub(crate) fn can_send(&self, now: Instant, messages: usize) -> bool {
        let counters_left = REJECT_AFTER_MESSAGES.saturating_sub(self.send_counter);
        now < self.send_until && messages as u64 <= counters_left
    }
}

impl Session {
    /// Reads the cache lines that a restart will touch first.
    pub(crate) fn prefetch(&self) {
        let keys = [&self.send_key, &self.receive_key];
        black_box(keys.map(|it| (Arc::strong_count(it), it.as_bytes()[31])));
        black_box((self.window.highest(), self.role));
    }
}

/// The memory of keypairs that no transport has, during a restart.
///
/// Allocating and freeing the keypairs took a third of the pause. So the new process allocates before
/// the pause, and the old one frees after it. A keypair in here is never used again, only overwritten.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "the boxes themselves are handed out")]
pub(crate) struct SpareKeypairs(Vec<Box<Session>>);

impl SpareKeypairs {
    pub(crate) fn allocate(count: usize) -> SpareKeypairs {
        let blank = |_| Session::agreed(Instant::default(), [[0; 32]; 2], 0, 0);
        SpareKeypairs((0..count).map(blank).collect())
    }

    /// For the next `count` imports.
    pub(crate) fn prefetch(&self, count: usize) {
        self.0.iter().rev().take(count).for_each(|it| it.prefetch());
    }

    pub(crate) fn export(&mut self, session: Box<Session>) -> Box<KeypairState> {
        let state = Box::new(KeypairState {
            is_initiator: session.role == Role::Initiator,
            expires: session.expires,
            local_index: session.local_index,
            remote_index: session.remote_index,
            send_key: KeyBytes::new(session.send_key.as_bytes()),
            send_counter: session.send_counter,
            receive_key: KeyBytes::new(session.receive_key.as_bytes()),
            window: session.window.export(),
        });
        self.0.push(session);
        state
    }

    pub(crate) fn import(&mut self, state: KeypairState) -> Box<Session> {
        let lifetime = REJECT_AFTER_TIME.as_nanos() as u64;
        let born = Instant::from_nanos(state.expires.as_nanos().saturating_sub(lifetime));
        let role = match state.is_initiator {
            true => Role::Initiator,
            false => Role::Responder,
        };
        let keys = TransportKeys {
            send: state.send_key.get().into(),
            receive: state.receive_key.get().into(),
        };
        let mut session =
            Session::unboxed(born, role, &keys, state.local_index, state.remote_index);
        session.send_counter = state.send_counter;
        session.window.import(state.window);
        let Some(mut spare) = self.0.pop() else {
            return Box::new(session);
        };
        *spare = session;
        spare
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("role", &self.role)
            .field("local_index", &self.local_index)
            .field("remote_index", &self.remote_index)
            .finish_non_exhaustive()
    }
}

//! The Noise IKpsk2 handshake. Comments name the tokens of its pattern:
//!
//! ```text
//! -> e, es, s, ss, {timestamp}
//! <- e, ee, se, psk, {}
//! ```
//!
//! No step changes its inputs, so a message that fails leaves no trace. `None` means a wrong tag
//! or an all-zero X25519 result.

use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce};
use zeroize::Zeroizing;

use crate::keys::KeyExchange;
use crate::message::{Initiation, Response};
use crate::primitives::{self, Secret, hash, kdf};
use crate::timestamp::Timestamp;
use crate::{PresharedKey, PublicKey};

const CONSTRUCTION: &[u8] = b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s";
const IDENTIFIER: &[u8] = b"WireGuard v1 zx2c4 Jason@zx2c4.com";

/// The peer's static keys, which are known before a handshake.
pub(crate) struct Remote {
    pub(crate) public_key: PublicKey,
    pub(crate) preshared_key: Option<PresharedKey>,
    /// The precomputed `ss` result. It is `None` for a low-order key, or while we have no private
    /// key, and every handshake then fails.
    static_static: Option<Secret>,
}

impl Remote {
    pub(crate) fn new(
        local: &KeyExchange,
        public_key: PublicKey,
        preshared_key: Option<PresharedKey>,
    ) -> Remote {
        Remote {
            public_key,
            preshared_key,
            static_static: local.agree(&public_key),
        }
    }

    pub(crate) fn set_local(&mut self, local: Option<&KeyExchange>) {
        self.static_static = local.and_then(|local| local.agree(&self.public_key));
    }

    pub(crate) fn can_agree(&self) -> bool {
        self.static_static.is_some()
    }
}

/// The outcome of a handshake.
pub(crate) struct TransportKeys {
    pub(crate) send: Secret,
    pub(crate) receive: Secret,
}

/// The initiator's state while it waits for the response.
pub(crate) struct Initiator {
    state: SymmetricState,
    ephemeral: KeyExchange,
}

impl Initiator {
    pub(crate) fn start(
        local: &KeyExchange,
        remote: &Remote,
        ephemeral: KeyExchange,
        sender: u32,
        timestamp: Timestamp,
    ) -> Option<(Initiator, Initiation)> {
        let mut state = SymmetricState::new(&remote.public_key);
        // e
        state.mix_ephemeral(&ephemeral.public_key);
        // es, s
        let key = state.mix_key(&ephemeral.agree(&remote.public_key)?);
        let encrypted_static = state.seal(&key, local.public_key.as_bytes());
        // ss, {timestamp}
        let key = state.mix_key(remote.static_static.as_ref()?);
        let encrypted_timestamp = state.seal(&key, &timestamp.0);

        let initiation = Initiation {
            sender,
            ephemeral: ephemeral.public_key,
            encrypted_static,
            encrypted_timestamp,
        };
        Some((Initiator { state, ephemeral }, initiation))
    }

    pub(crate) fn finish(
        &self,
        local: &KeyExchange,
        remote: &Remote,
        response: &Response,
    ) -> Option<TransportKeys> {
        let mut state = self.state.clone();
        // e
        state.mix_ephemeral(&response.ephemeral);
        // ee, se
        state.mix_chain(&*self.ephemeral.agree(&response.ephemeral)?);
        state.mix_chain(&*local.agree(&response.ephemeral)?);
        // psk, {}
        let key = state.mix_preshared_key(remote.preshared_key.as_ref());
        let [] = state.open(&key, &response.encrypted_nothing)?;

        let [send, receive] = state.split();
        Some(TransportKeys { send, receive })
    }
}

/// An initiation whose static key is decrypted, so its peer can be looked up. The sender is not
/// authenticated until [`verify`](Self::verify) succeeds.
pub(crate) struct Identified {
    state: SymmetricState,
    pub(crate) public_key: PublicKey,
}

impl Identified {
    pub(crate) fn open(local: &KeyExchange, initiation: &Initiation) -> Option<Identified> {
        let mut state = SymmetricState::new(&local.public_key);
        // e
        state.mix_ephemeral(&initiation.ephemeral);
        // es, s
        let key = state.mix_key(&local.agree(&initiation.ephemeral)?);
        let public_key = PublicKey::from_bytes(state.open(&key, &initiation.encrypted_static)?);
        Some(Identified { state, public_key })
    }

    pub(crate) fn verify(
        self,
        remote: &Remote,
        initiation: &Initiation,
    ) -> Option<(Responder, Timestamp)> {
        let mut state = self.state;
        // ss, {timestamp}
        let key = state.mix_key(remote.static_static.as_ref()?);
        let timestamp = Timestamp(state.open(&key, &initiation.encrypted_timestamp)?);
        Some((Responder { state }, timestamp))
    }
}

/// The responder's state after an authentic initiation.
pub(crate) struct Responder {
    state: SymmetricState,
}

impl Responder {
    pub(crate) fn respond(
        self,
        remote: &Remote,
        initiation: &Initiation,
        ephemeral: KeyExchange,
        sender: u32,
    ) -> Option<(TransportKeys, Response)> {
        let mut state = self.state;
        // e
        state.mix_ephemeral(&ephemeral.public_key);
        // ee, se
        state.mix_chain(&*ephemeral.agree(&initiation.ephemeral)?);
        state.mix_chain(&*ephemeral.agree(&remote.public_key)?);
        // psk, {}
        let key = state.mix_preshared_key(remote.preshared_key.as_ref());
        let response = Response {
            sender,
            receiver: initiation.sender,
            ephemeral: ephemeral.public_key,
            encrypted_nothing: state.seal(&key, &[]),
        };

        let [receive, send] = state.split();
        Some((TransportKeys { send, receive }, response))
    }
}

#[derive(Clone)]
struct SymmetricState {
    chaining_key: Secret,
    hash: Secret,
}

impl SymmetricState {
    fn new(responder: &PublicKey) -> SymmetricState {
        let start = Zeroizing::new(hash(&[CONSTRUCTION]));
        let mut state = SymmetricState {
            chaining_key: start.clone(),
            hash: start,
        };
        state.mix_hash(IDENTIFIER);
        state.mix_hash(responder.as_bytes());
        state
    }

    fn mix_hash(&mut self, input: &[u8]) {
        *self.hash = hash(&[&*self.hash, input]);
    }

    fn mix_chain(&mut self, input: &[u8; 32]) {
        [self.chaining_key] = kdf(&self.chaining_key, input);
    }

    fn mix_ephemeral(&mut self, ephemeral: &PublicKey) {
        self.mix_hash(ephemeral.as_bytes());
        self.mix_chain(ephemeral.as_bytes());
    }

    /// Returns the cipher for the next field.
    fn mix_key(&mut self, shared: &Secret) -> ChaCha20Poly1305 {
        let [chaining_key, key] = kdf(&self.chaining_key, &**shared);
        self.chaining_key = chaining_key;
        ChaCha20Poly1305::new((&*key).into())
    }

    /// Returns the cipher for the next field.
    fn mix_preshared_key(&mut self, preshared_key: Option<&PresharedKey>) -> ChaCha20Poly1305 {
        let input = preshared_key.map_or(&[0; 32], PresharedKey::as_bytes);
        let [chaining_key, for_hash, key] = kdf(&self.chaining_key, input);
        self.chaining_key = chaining_key;
        self.mix_hash(&*for_hash);
        ChaCha20Poly1305::new((&*key).into())
    }

    /// The nonce is zero, since each key encrypts only one field.
    fn seal<const TEXT: usize, const SEALED: usize>(
        &mut self,
        key: &ChaCha20Poly1305,
        text: &[u8; TEXT],
    ) -> [u8; SEALED] {
        let sealed = primitives::seal(key, &Nonce::default(), &*self.hash, text);
        self.mix_hash(&sealed);
        sealed
    }

    fn open<const TEXT: usize, const SEALED: usize>(
        &mut self,
        key: &ChaCha20Poly1305,
        sealed: &[u8; SEALED],
    ) -> Option<[u8; TEXT]> {
        let text = primitives::open(key, &Nonce::default(), &*self.hash, sealed)?;
        self.mix_hash(sealed);
        Some(text)
    }

    /// The initiator's sending key, then the responder's.
    fn split(self) -> [Secret; 2] {
        kdf(&self.chaining_key, &[])
    }
}

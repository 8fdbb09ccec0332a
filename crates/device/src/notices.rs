//! Logs refused handshakes and silent peers, and has the words for each cause.

use std::fmt;

use tightwire_protocol::{HandshakeFault, Instant, Notice, PeerId, PublicKey, RefusedHandshake};

use crate::Device;

/// A handshake fault as the operator reads it.
pub struct Diagnosis {
    /// The key in the status, which users rely on.
    pub name: &'static str,
    pub cause: &'static str,
    pub cure: &'static str,
}

impl From<HandshakeFault> for Diagnosis {
    fn from(fault: HandshakeFault) -> Self {
        let (name, cause, cure) = match fault {
            HandshakeFault::WrongKeyForUs => (
                "wrong_key_for_us",
                "it has a wrong public key for us",
                "give it the public key that `tightwire show` prints",
            ),
            HandshakeFault::UnknownKey => (
                "unknown_key",
                "its public key is unknown",
                "add a peer with that key, or correct the key of its peer",
            ),
            HandshakeFault::WrongPresharedKey => (
                "wrong_preshared_key",
                "the preshared keys differ",
                "give both ends the same preshared key, or none",
            ),
            HandshakeFault::Unconfirmed => (
                "unconfirmed",
                "it ignores our responses, so the preshared keys differ or the responses are lost",
                "compare the preshared keys, and then check the route and the firewalls back to it",
            ),
            HandshakeFault::OldTimestamp => (
                "old_timestamp",
                "its clock was set back, or its message is a replay",
                "correct its clock; if that clock was ahead before, remove the peer and add it again",
            ),
            HandshakeFault::Undecryptable => (
                "undecryptable",
                "its message is damaged or forged",
                "ignore it, unless a peer at that address cannot connect",
            ),
        };
        Self { name, cause, cure }
    }
}

impl Device {
    pub(crate) fn log_notice(&self, now: Instant, notice: Notice) {
        match notice {
            Notice::Refused(refused) => self.log_refusal(refused),
            Notice::Silent(id) => _ = self.log_silence(now, id),
            Notice::Back(id) => {
                if let Some(peer) = self.peers.get(id) {
                    let peer = self.title(&peer.public_key);
                    tracing::info!("{}: peer {peer} answers again", self.name());
                }
            }
        }
    }

    fn log_refusal(&self, refused: RefusedHandshake) {
        let Diagnosis { cause, cure, .. } = refused.fault.into();
        // Under a flood the log leaves most lines out, and then does not format them.
        let line = fmt::from_fn(|f| {
            write!(
                f,
                "{}: a handshake fails with {}",
                self.name(),
                refused.from
            )?;
            if let Some(key) = &refused.public_key {
                write!(f, ", key {}", self.title(key))?;
            }
            write!(f, ": {cause}; {cure}")
        });
        // The log limits each call site by itself. Anyone can cause the first two kinds, and
        // anyone with our public key the third, so those must not use up the lines of the rest.
        match refused.fault {
            HandshakeFault::WrongKeyForUs => tracing::warn!(target: "recurring", "{line}"),
            HandshakeFault::Undecryptable => tracing::warn!(target: "recurring", "{line}"),
            HandshakeFault::UnknownKey => tracing::warn!(target: "recurring", "{line}"),
            _ => tracing::warn!(target: "recurring", "{line}"),
        }
    }

    fn log_silence(&self, now: Instant, id: PeerId) -> Option<()> {
        let key = self.peers.get(id)?.public_key;
        let endpoint = self.protocol().peer_status(id)?.endpoint?.remote();
        // A peer with another preshared key does answer, and its refusal is in the log.
        let mut refused = self.protocol().refused_handshakes(now);
        if !refused.any(|it| it.public_key == Some(key)) {
            tracing::warn!(
                "{}: peer {} does not answer at {endpoint}, although there is traffic for it",
                self.name(),
                self.title(&key)
            );
        }
        Some(())
    }

    fn title(&self, key: &PublicKey) -> String {
        match self.file().peer_name(key) {
            Some(name) => format!("{key} ({name})"),
            None => key.to_base64(),
        }
    }
}

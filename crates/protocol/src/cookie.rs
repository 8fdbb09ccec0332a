//! mac1 and mac2, which end every initiation and response, and the cookies that key mac2.
//!
//! mac1 proves that the sender knows our public key, and mac2 that it owns its source address.

use std::net::{IpAddr, SocketAddr};

use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use rand::CryptoRng;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::keys::random_secret;
use crate::limits::{COOKIE_LIFETIME, COOKIE_SECRET_MAX_AGE};
use crate::message::{CookieReply, Message};
use crate::primitives::{Mac, Secret, hash, mac, open, seal};
use crate::{Instant, PublicKey};

fn mac1_key(recipient: &PublicKey) -> [u8; 32] {
    hash(&[b"mac1----", recipient.as_bytes()])
}

fn cookie_cipher(replier: &PublicKey) -> XChaCha20Poly1305 {
    XChaCha20Poly1305::new(&hash(&[b"cookie--", replier.as_bytes()]).into())
}

fn verifies(key: &[u8], (covered, claimed): (&[u8], Mac)) -> bool {
    mac(key, &[covered]).ct_eq(&claimed).into()
}

/// Checks the MACs of the messages that we receive, and issues cookies.
pub(crate) struct CookieChecker {
    mac1_key: [u8; 32],
    cipher: XChaCha20Poly1305,
    secret: Secret,
    secret_expires: Instant,
}

impl CookieChecker {
    pub(crate) fn new(local: &PublicKey) -> CookieChecker {
        CookieChecker {
            mac1_key: mac1_key(local),
            cipher: cookie_cipher(local),
            // The secret starts out expired, so its first use generates a random one.
            secret: Secret::default(),
            secret_expires: Instant::default(),
        }
    }

    pub(crate) fn has_valid_mac1(&self, message: &Message) -> bool {
        verifies(&self.mac1_key, message.mac1())
    }

    pub(crate) fn has_valid_mac2(
        &mut self,
        now: Instant,
        from: SocketAddr,
        message: &Message,
        rng: &mut impl CryptoRng,
    ) -> bool {
        verifies(&self.cookie(now, from, rng), message.mac2())
    }

    /// If mac2 is not valid, the error is the cookie reply to send.
    pub(crate) fn check_mac2(
        &mut self,
        now: Instant,
        from: SocketAddr,
        message: &Message,
        rng: &mut impl CryptoRng,
    ) -> Result<(), CookieReply> {
        let cookie = self.cookie(now, from, rng);
        if verifies(&cookie, message.mac2()) {
            return Ok(());
        }

        let mut nonce = [0; 24];
        rng.fill_bytes(&mut nonce);
        let (_, mac1) = message.mac1();
        Err(CookieReply {
            receiver: message.sender(),
            nonce,
            encrypted_cookie: seal(&self.cipher, &nonce.into(), &mac1, &cookie),
        })
    }

    fn cookie(&mut self, now: Instant, from: SocketAddr, rng: &mut impl CryptoRng) -> Mac {
        if now >= self.secret_expires {
            self.secret = random_secret(rng);
            self.secret_expires = now + COOKIE_SECRET_MAX_AGE;
        }
        let port = from.port().to_be_bytes();
        match from.ip() {
            IpAddr::V4(address) => mac(&*self.secret, &[&address.octets(), &port]),
            IpAddr::V6(address) => mac(&*self.secret, &[&address.octets(), &port]),
        }
    }
}

/// Adds the MACs to the messages that we send to one peer, and keeps that peer's cookie.
#[derive(Default)]
pub(crate) struct CookieGenerator {
    cookie: Zeroizing<Mac>,
    cookie_expires: Instant,
    /// The mac1 of our last message. A cookie reply authenticates it as associated data.
    last_mac1: Option<Mac>,
}

impl CookieGenerator {
    pub(crate) fn add_macs(&mut self, now: Instant, peer: &PublicKey, message: &mut Message) {
        let mac1 = mac(&mac1_key(peer), &[message]);
        message.push(&mac1);
        self.last_mac1 = Some(mac1);

        let mac2 = if now < self.cookie_expires {
            mac(&*self.cookie, &[message])
        } else {
            Mac::default()
        };
        message.push(&mac2);
    }

    /// Returns `None` unless `reply` is the first answer to our last message.
    pub(crate) fn store(
        &mut self,
        now: Instant,
        peer: &PublicKey,
        reply: &CookieReply,
    ) -> Option<()> {
        let cipher = cookie_cipher(peer);
        let mac1 = self.last_mac1?;
        *self.cookie = open(&cipher, &reply.nonce.into(), &mac1, &reply.encrypted_cookie)?;
        self.cookie_expires = now + COOKIE_LIFETIME;
        self.last_mac1 = None;
        Some(())
    }
}

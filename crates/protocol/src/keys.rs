//! The keys that users handle, and their base64 form.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::agreement;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rand::CryptoRng;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

const BASE64_LEN: usize = 44;

/// Why a text is not a key. The text may be a secret, so no variant holds any of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("a key is 44 characters of base64, but this has {0}")]
    Length(usize),
    #[error("a key is base64 (A-Z, a-z, 0-9, + and /), but character {0} is none of those")]
    Character(usize),
    #[error("a key is 32 bytes of base64 ending in one `=`, but this ends wrongly")]
    Ending,
}

fn decode(text: &str) -> Result<Zeroizing<[u8; 32]>, KeyError> {
    let len = text.chars().count();
    if len != BASE64_LEN {
        return Err(KeyError::Length(len));
    }
    // The decoder wants room for 33 bytes until it has seen the padding.
    let mut buffer = Zeroizing::new([0; 33]);
    if STANDARD.decode_slice(text, &mut *buffer) != Ok(32) {
        let is_foreign = |c: char| !c.is_ascii_alphanumeric() && c != '+' && c != '/';
        let position = text.trim_end_matches('=').chars().position(is_foreign);
        return Err(position.map_or(KeyError::Ending, |i| KeyError::Character(i + 1)));
    }
    let mut key = Zeroizing::new([0; 32]);
    key.copy_from_slice(&buffer[..32]);
    Ok(key)
}

/// An X25519 public key, which identifies a peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub const fn from_bytes(bytes: [u8; 32]) -> PublicKey {
        PublicKey(bytes)
    }

    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn to_base64(&self) -> String {
        STANDARD.encode(self.0)
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<PublicKey, KeyError> {
        decode(text).map(|bytes| PublicKey(*bytes))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.to_base64())
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PublicKey({self})")
    }
}

/// Declares 32 secret bytes: wiped on drop, compared in constant time and hidden from `Debug`.
macro_rules! secret_key {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name(Zeroizing<[u8; 32]>);

        impl $name {
            pub fn from_bytes(bytes: [u8; 32]) -> $name {
                $name(Zeroizing::new(bytes))
            }

            pub fn as_bytes(&self) -> &[u8; 32] {
                &self.0
            }

            /// The secret as text, which is wiped on drop too.
            pub fn to_base64(&self) -> Zeroizing<String> {
                Zeroizing::new(STANDARD.encode(self.as_bytes()))
            }
        }

        impl FromStr for $name {
            type Err = KeyError;

            fn from_str(text: &str) -> Result<$name, KeyError> {
                decode(text).map($name)
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &$name) -> bool {
                self.0.ct_eq(other.as_bytes()).into()
            }
        }

        impl Eq for $name {}

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(concat!(stringify!($name), "(hidden)"))
            }
        }
    };
}

secret_key! {
    /// An X25519 private key.
    PrivateKey
}

secret_key! {
    /// A symmetric key that two peers mix into their handshakes.
    PresharedKey
}

impl PrivateKey {
    /// A random key, clamped as `wg genkey` clamps it.
    pub fn generate(rng: &mut (impl CryptoRng + ?Sized)) -> PrivateKey {
        PrivateKey(random_secret(rng)).clamped()
    }

    /// Clamps the key as X25519 does, which is also the form that `wg` shows.
    pub fn clamped(mut self) -> PrivateKey {
        self.0[0] &= 0b1111_1000;
        self.0[31] = self.0[31] & 0b0111_1111 | 0b0100_0000;
        self
    }

    pub fn public_key(&self) -> PublicKey {
        KeyExchange::new(self).public_key
    }
}

impl PresharedKey {
    pub fn generate(rng: &mut (impl CryptoRng + ?Sized)) -> PresharedKey {
        PresharedKey(random_secret(rng))
    }
}

pub(crate) fn random_secret(rng: &mut (impl CryptoRng + ?Sized)) -> Zeroizing<[u8; 32]> {
    let mut bytes = Zeroizing::new([0; 32]);
    rng.fill_bytes(&mut *bytes);
    bytes
}

/// A private key loaded into the X25519 library, which wipes its copy when it frees it.
pub(crate) struct KeyExchange {
    private_key: agreement::PrivateKey,
    pub(crate) public_key: PublicKey,
}

impl KeyExchange {
    pub(crate) fn new(key: &PrivateKey) -> KeyExchange {
        let private_key =
            agreement::PrivateKey::from_private_key(&agreement::X25519, key.as_bytes())
                .expect("any 32 bytes are an X25519 key");
        let public_key = private_key
            .compute_public_key()
            .ok()
            .and_then(|key| key.as_ref().try_into().ok())
            .expect("an X25519 key has a public key of 32 bytes");
        KeyExchange {
            private_key,
            public_key: PublicKey(public_key),
        }
    }

    /// The shared secret, or `None` for the all-zero result that a low-order point yields.
    pub(crate) fn agree(&self, remote: &PublicKey) -> Option<Zeroizing<[u8; 32]>> {
        let remote = agreement::UnparsedPublicKey::new(&agreement::X25519, remote.as_bytes());
        agreement::agree(&self.private_key, remote, (), |secret| {
            secret.try_into().map(Zeroizing::new).map_err(drop)
        })
        .ok()
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    /// Alice's keys in RFC 7748, section 6.1. The private key is not clamped.
    const PRIVATE: &str = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=";
    const PUBLIC: &str = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=";

    #[test]
    fn a_private_key_yields_its_public_key() {
        let key: PrivateKey = PRIVATE.parse().unwrap();
        assert_eq!(*key.to_base64(), PRIVATE);
        assert_eq!(key.public_key().to_string(), PUBLIC);
        assert_eq!(PUBLIC.parse(), Ok(key.public_key()));
    }

    #[test]
    fn generated_keys_are_clamped() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..100 {
            let bytes = *PrivateKey::generate(&mut rng).as_bytes();
            assert_eq!((bytes[0] & 7, bytes[31] >> 6), (0, 1));
        }
    }

    #[test]
    fn a_bad_text_gets_its_cause() {
        for (text, error) in [
            (String::new(), KeyError::Length(0)),
            (PUBLIC.replace('=', ""), KeyError::Length(43)),
            (format!("{PUBLIC}\n"), KeyError::Length(45)),
            (PUBLIC.replace('/', "_"), KeyError::Character(24)),
            (PUBLIC.replacen('h', "é", 1), KeyError::Character(1)),
            (PUBLIC.replace('=', "A"), KeyError::Ending),
            (PUBLIC.replace("mo=", "g=="), KeyError::Ending),
            (PUBLIC.replace("o=", "p="), KeyError::Ending),
        ] {
            assert_eq!(text.parse::<PublicKey>(), Err(error), "{text}");
        }
    }

    #[test]
    fn debug_output_hides_secrets() {
        let keys = (
            PRIVATE.parse::<PrivateKey>(),
            PRIVATE.parse::<PresharedKey>(),
        );
        let expected = "(Ok(PrivateKey(hidden)), Ok(PresharedKey(hidden)))";
        assert_eq!(format!("{keys:?}"), expected);
    }

    /// A handshake with such an ephemeral key fails anyway, so only this test covers the check.
    #[test]
    fn a_low_order_point_yields_no_secret() {
        let ours = KeyExchange::new(&PRIVATE.parse().unwrap());
        let order_8 = "4Ot6fDtBuK4WVuP68Z/EatoJjeucMrH9hmIFFl9JuAA=";
        assert!(ours.agree(&order_8.parse().unwrap()).is_none());
        assert!(ours.agree(&PublicKey([0; 32])).is_none());
        assert!(ours.agree(&ours.public_key).is_some());
    }
}

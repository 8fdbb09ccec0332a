//! A transport key, in the forms that the back ends read.

use std::fmt;

use aws_lc_rs::aead::{CHACHA20_POLY1305, LessSafeKey, UnboundKey};
use zeroize::Zeroizing;

/// A ChaCha20-Poly1305 key. It is wiped on drop.
#[repr(C)]
pub struct Key {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub(crate) bytes: Zeroizing<[u8; 32]>,
    /// Made here because it allocates. The library wipes its copy when it frees it.
    pub(crate) library: LessSafeKey,
}

impl Key {
    /// Allocates, so it belongs with the handshake and not on the packet path.
    pub fn new(bytes: &[u8; 32]) -> Key {
        let key = UnboundKey::new(&CHACHA20_POLY1305, bytes).expect("any 32 bytes are a key");
        Key {
            bytes: Zeroizing::new(*bytes),
            library: LessSafeKey::new(key),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

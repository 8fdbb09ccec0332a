//! The cipher's input for one packet.

use crate::Key;

/// One message to seal or open: a key, a WireGuard counter and the bytes.
pub struct Job<'a> {
    pub(crate) key: &'a Key,
    pub(crate) counter: u64,
    /// `None` if the destination is also the source.
    pub(crate) source: Option<&'a [u8]>,
    pub(crate) destination: &'a mut [u8],
}

impl<'a> Job<'a> {
    /// `message` is the text followed by [`TAG_LEN`](crate::TAG_LEN) bytes for the tag, which
    /// sealing writes and opening reads.
    #[inline]
    pub fn in_place(key: &'a Key, counter: u64, message: &'a mut [u8]) -> Self {
        Job {
            key,
            counter,
            source: None,
            destination: message,
        }
    }

    /// The sealed side is [`TAG_LEN`](crate::TAG_LEN) bytes longer than the plain side: that is
    /// `destination` when sealing, and `source` when opening.
    #[inline]
    pub fn copying(
        key: &'a Key,
        counter: u64,
        source: &'a [u8],
        destination: &'a mut [u8],
    ) -> Self {
        Job {
            key,
            counter,
            source: Some(source),
            destination,
        }
    }
}

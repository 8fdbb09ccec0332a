//! The layout of a data message: type 4, receiver, counter, ciphertext and tag.

/// Bytes before the ciphertext.
pub const HEADER_LEN: usize = 16;
/// Bytes that a message has beyond its padded plaintext. A keepalive has no others.
pub const OVERHEAD: usize = HEADER_LEN + tightwire_crypto::TAG_LEN;

/// The three reserved bytes are part of the type, so that nonzero ones fail.
const TYPE: [u8; 4] = [4, 0, 0, 0];
const PADDING_MULTIPLE: usize = 16;

/// What precedes the ciphertext.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The index that the receiver chose for the keypair.
    pub receiver: u32,
    pub counter: u64,
}

impl Header {
    /// `None` unless `message` is of type 4 and has room for a tag.
    #[inline]
    pub fn parse(message: &[u8]) -> Option<Header> {
        let shortest: &[u8; OVERHEAD] = message.first_chunk()?;
        let (receiver, rest) = shortest.strip_prefix(&TYPE)?.split_first_chunk()?;
        Some(Header {
            receiver: u32::from_le_bytes(*receiver),
            counter: u64::from_le_bytes(*rest.first_chunk()?),
        })
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        bytes[..4].copy_from_slice(&TYPE);
        bytes[4..8].copy_from_slice(&self.receiver.to_le_bytes());
        bytes[8..].copy_from_slice(&self.counter.to_le_bytes());
        bytes
    }
}

/// Whether `message` claims to be data, however short it is.
#[inline]
pub fn is_data(message: &[u8]) -> bool {
    message.first_chunk() == Some(&TYPE)
}

/// The length to which a packet is padded with zeros: a multiple of 16, but padding never takes
/// it beyond `mtu`.
#[inline]
pub fn padded_len(len: usize, mtu: usize) -> usize {
    ((len + PADDING_MULTIPLE - 1) & !(PADDING_MULTIPLE - 1))
        .min(mtu)
        .max(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_reaches_a_multiple_of_16_or_the_mtu() {
        for (len, mtu, padded) in [
            (0, 1420, 0),
            (1, 1420, 16),
            (16, 1420, 16),
            (17, 1420, 32),
            (1408, 1420, 1408),
            (1409, 1420, 1420),
            (1420, 1420, 1420),
            (1421, 1420, 1421),
            (1409, 1424, 1424),
            (20, 0, 20),
        ] {
            assert_eq!(padded_len(len, mtu), padded, "{len} bytes, MTU {mtu}");
        }
    }

    #[test]
    fn a_header_is_little_endian_and_needs_room_for_a_tag() {
        let header = Header {
            receiver: 0x0403_0201,
            counter: 0x0c0b_0a09_0807_0605,
        };
        let bytes = [4, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12];
        assert_eq!(header.to_bytes(), bytes);

        let message = [bytes, [0; 16]].concat();
        assert_eq!(Header::parse(&message), Some(header));
        for len in 0..32 {
            assert_eq!(Header::parse(&message[..len]), None);
            assert_eq!(is_data(&message[..len]), len >= 4);
        }
        for byte in 0..4 {
            let mut message = message.clone();
            message[byte] ^= 1;
            assert!(Header::parse(&message).is_none() && !is_data(&message));
        }
    }
}

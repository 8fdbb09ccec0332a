//! Ethernet II headers, with at most one 802.1Q tag.

pub const HEADER_LEN: usize = 14;
pub const TAG_LEN: usize = 4;
pub const MAX_LEN: usize = HEADER_LEN + TAG_LEN;

const ETHER_TYPE: usize = 12;
const VLAN: [u8; 2] = [0x81, 0x00];

pub type Mac = [u8; 6];

/// The length of the header that `frame` starts with.
#[inline(always)]
pub fn header_len(frame: &[u8]) -> usize {
    if frame.get(ETHER_TYPE..HEADER_LEN) == Some(&VLAN) {
        MAX_LEN
    } else {
        HEADER_LEN
    }
}

/// The header for frames to one neighbour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    bytes: [u8; MAX_LEN],
    is_tagged: bool,
}

impl Header {
    /// For frames that carry IPv4, or else IPv6.
    pub fn new(source: Mac, destination: Mac, ipv4: bool) -> Self {
        let ether_type: u16 = if ipv4 { 0x0800 } else { 0x86dd };
        let mut bytes = [0; MAX_LEN];
        bytes[..6].copy_from_slice(&destination);
        bytes[6..ETHER_TYPE].copy_from_slice(&source);
        bytes[ETHER_TYPE..HEADER_LEN].copy_from_slice(&ether_type.to_be_bytes());
        let is_tagged = false;
        Self { bytes, is_tagged }
    }

    pub fn in_vlan(mut self, vlan: Option<u16>) -> Self {
        if let Some(id) = vlan {
            let ether_type = self.size() - 2;
            self.bytes
                .copy_within(ether_type..ether_type + 2, MAX_LEN - 2);
            self.bytes[ETHER_TYPE..HEADER_LEN].copy_from_slice(&VLAN);
            self.bytes[HEADER_LEN..HEADER_LEN + 2].copy_from_slice(&id.to_be_bytes());
            self.is_tagged = true;
        }
        self
    }

    #[inline(always)]
    pub fn destination(&self) -> Mac {
        std::array::from_fn(|index| self.bytes[index])
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        if self.is_tagged { MAX_LEN } else { HEADER_LEN }
    }

    /// Writes the header into the start of `frame`, and returns the rest. Panics if it does not fit.
    #[inline(always)]
    pub fn write<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        // A copy of constant length needs no call.
        let mut copy = |len: usize| frame[..len].copy_from_slice(&self.bytes[..len]);
        match self.is_tagged {
            true => copy(MAX_LEN),
            false => copy(HEADER_LEN),
        }
        &mut frame[self.size()..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_goes_between_the_addresses_and_the_type() {
        let cases: [(_, &[u8]); 2] = [
            (None, &[0x86, 0xdd]),
            (Some(0x123), &[0x81, 0, 0x01, 0x23, 0x86, 0xdd]),
        ];
        for (vlan, end) in cases {
            let header = Header::new([2; 6], [4; 6], false).in_vlan(vlan);
            let mut frame = vec![0; header.size()];
            assert!(header.write(&mut frame).is_empty());
            assert_eq!(frame, [&[4; 6], &[2; 6], end].concat());
            assert_eq!(header_len(&frame), frame.len());
        }
    }
}

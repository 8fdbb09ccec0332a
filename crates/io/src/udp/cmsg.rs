//! A datagram's control messages: its local address, its TOS byte, and the GSO or GRO segment size.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

/// Control messages are aligned like this, and so is their header's length.
const ALIGN: usize = size_of::<usize>();
const HEADER_LEN: usize = size_of::<libc::cmsghdr>();
/// Room for `IPV6_PKTINFO`, `IPV6_TCLASS` and the segment size.
pub(crate) const CONTROL_LEN: usize = 3 * HEADER_LEN + 40;

#[derive(Default)]
pub struct Received {
    pub local: Option<IpAddr>,
    pub device: u32,
    pub tos: u8,
    /// The segment size of a GRO batch. It is never zero.
    pub datagram_len: Option<usize>,
}

impl Received {
    pub fn read(mut bytes: &[u8]) -> Self {
        let mut details = Self::default();
        while let Some((len, rest)) = bytes.split_first_chunk::<ALIGN>()
            && let len = usize::from_ne_bytes(*len)
            && let ([level, kind, ..], _) = rest.as_chunks()
            && let Some(data) = bytes.get(HEADER_LEN..len)
        {
            let [level, kind] = [*level, *kind].map(c_int::from_ne_bytes);
            match (level, kind, data) {
                // `ipi_spec_dst`, the second field, is our own address even for a broadcast.
                (libc::SOL_IP, libc::IP_PKTINFO, &[w, x, y, z, a, b, c, d, ..]) => {
                    details.device = u32::from_ne_bytes([w, x, y, z]);
                    details.local = Some([a, b, c, d].into());
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO, &[.., w, x, y, z]) => {
                    details.device = u32::from_ne_bytes([w, x, y, z]);
                    let address = data.first_chunk::<16>().map(|&bytes| IpAddr::from(bytes));
                    details.local = address.filter(|address| !address.is_multicast());
                }
                (libc::SOL_IP, libc::IP_TOS, &[byte]) => details.tos = byte,
                (libc::SOL_IPV6, libc::IPV6_TCLASS, &[a, b, c, d]) => {
                    details.tos = c_int::from_ne_bytes([a, b, c, d]) as u8;
                }
                (libc::SOL_UDP, libc::UDP_GRO, &[a, b, c, d]) => {
                    details.datagram_len =
                        Some(u32::from_ne_bytes([a, b, c, d]) as usize).filter(|&len| len > 0);
                }
                _ => {}
            }
            bytes = bytes.get(len.next_multiple_of(ALIGN)..).unwrap_or_default();
        }
        details
    }
}

/// Control messages in the kernel's layout: length, level, type and data.
pub struct Control {
    bytes: [u8; CONTROL_LEN],
    len: usize,
}

impl Control {
    pub fn new(to: SocketAddr, source: Option<IpAddr>, tos: u8) -> Self {
        let mut control = Self {
            bytes: [0; CONTROL_LEN],
            len: 0,
        };
        // The interface index stays zero, so that routing chooses the device.
        match source {
            Some(IpAddr::V4(source)) => {
                let info = [[0; 4], source.octets(), [0; 4]];
                control.push(libc::SOL_IP, libc::IP_PKTINFO, info.as_flattened());
            }
            Some(IpAddr::V6(source)) => {
                let mut info = [0; size_of::<libc::in6_pktinfo>()];
                info[..16].copy_from_slice(&source.octets());
                control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, &info);
            }
            None => {}
        }
        if tos != 0 {
            let (level, kind) = match to {
                SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_TOS),
                SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_TCLASS),
            };
            control.push(level, kind, &c_int::from(tos).to_ne_bytes());
        }
        control
    }

    pub(crate) fn set_segment_size(&mut self, datagram_len: u16) {
        let size = datagram_len.to_ne_bytes();
        self.push(libc::SOL_UDP, libc::UDP_SEGMENT, &size);
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let len = (HEADER_LEN + data.len()).to_ne_bytes();
        for part in [&len[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data] {
            self.bytes[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(ALIGN);
    }
}

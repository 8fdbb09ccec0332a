//! What travels with a datagram: its local address, its TOS byte, and how a train is cut.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

/// Control messages are aligned like this, and so is their header's length.
const ALIGN: usize = size_of::<usize>();
const HEADER_LEN: usize = size_of::<libc::cmsghdr>();
/// Room for IPv6's packet information, the traffic class and a train's datagram length.
pub(crate) const CONTROL_LEN: usize = 3 * HEADER_LEN + 40;

#[derive(Default)]
pub struct Details {
    pub local: Option<IpAddr>,
    pub device: u32,
    pub tos: u8,
    /// Only a train has one. It is never zero.
    pub datagram_len: Option<usize>,
}

impl Details {
    pub fn read(mut bytes: &[u8]) -> Self {
        let mut details = Self::default();
        while let Some((len, rest)) = bytes.split_first_chunk::<ALIGN>()
            && let len = usize::from_ne_bytes(*len)
            && let ([level, kind, ..], _) = rest.as_chunks()
            && let Some(data) = bytes.get(HEADER_LEN..len)
        {
            match (
                c_int::from_ne_bytes(*level),
                c_int::from_ne_bytes(*kind),
                data,
            ) {
                // The second of its three fields is our own address even if the datagram was broadcast.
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
        // Interface indices stay zero, which leaves the device to routing.
        match source {
            Some(IpAddr::V4(source)) => {
                control.push(
                    libc::SOL_IP,
                    libc::IP_PKTINFO,
                    [[0; 4], source.octets(), [0; 4]].as_flattened(),
                );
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

    pub(crate) fn cut_into(&mut self, datagram_len: u16) {
        self.push(
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            &datagram_len.to_ne_bytes(),
        );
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

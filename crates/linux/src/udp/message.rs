//! One datagram, with its local address and TOS byte.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use socket2::{MsgHdr, SockAddr, Socket};
use tightwire_protocol::Endpoint;

use crate::error::check;

/// Control messages are aligned like this, and so is their header's length.
const ALIGN: usize = size_of::<usize>();
const HEADER_LEN: usize = size_of::<libc::cmsghdr>();
/// Room for IPv6's packet information and traffic class.
const CONTROL_LEN: usize = 2 * HEADER_LEN + 32;

pub struct Received {
    pub len: usize,
    pub from: Endpoint,
    pub tos: u8,
}

/// Cuts off a datagram that is longer than `buffer`.
pub fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<Received> {
    let mut control = [0u8; CONTROL_LEN];
    let mut data = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    // SAFETY: a `msghdr` may be all zeros. Its pointers are to live buffers of the lengths given,
    // and the kernel reports how much of the address it has filled in.
    let ((len, control_len), remote) = unsafe {
        SockAddr::try_init(|address, address_len| {
            let mut header: libc::msghdr = mem::zeroed();
            (header.msg_name, header.msg_namelen) = (address.cast(), *address_len);
            (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
            header.msg_control = control.as_mut_ptr().cast();
            header.msg_controllen = CONTROL_LEN as _;
            let len = check(libc::recvmsg(socket.as_raw_fd(), &mut header, 0))?;
            *address_len = header.msg_namelen;
            Ok((len as usize, header.msg_controllen as _))
        })
    }?;
    let (local, device, tos) = read_control(&control[..CONTROL_LEN.min(control_len)]);
    let remote = remote.as_socket().ok_or(ErrorKind::InvalidData)?;
    let from = Endpoint::new(remote, local).arriving_on(device);
    Ok(Received { len, from, tos })
}

pub fn send(
    socket: &Socket,
    to: SocketAddr,
    source: Option<IpAddr>,
    tos: u8,
    message: &[u8],
) -> io::Result<()> {
    let mut control = Control::default();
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
    let (to, buffers) = (to.into(), [IoSlice::new(message)]);
    let header = MsgHdr::new()
        .with_addr(&to)
        .with_buffers(&buffers)
        .with_control(&control.bytes[..control.len]);
    socket.sendmsg(&header, 0).map(drop)
}

/// The local address, the device and the TOS byte.
fn read_control(mut bytes: &[u8]) -> (Option<IpAddr>, u32, u8) {
    let (mut local, mut device, mut tos) = (None, 0, 0);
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
                device = u32::from_ne_bytes([w, x, y, z]);
                local = Some([a, b, c, d].into());
            }
            (libc::SOL_IPV6, libc::IPV6_PKTINFO, &[.., w, x, y, z]) => {
                device = u32::from_ne_bytes([w, x, y, z]);
                let address = data.first_chunk::<16>().map(|&bytes| IpAddr::from(bytes));
                local = address.filter(|address| !address.is_multicast());
            }
            (libc::SOL_IP, libc::IP_TOS, &[byte]) => tos = byte,
            (libc::SOL_IPV6, libc::IPV6_TCLASS, &[a, b, c, d]) => {
                tos = c_int::from_ne_bytes([a, b, c, d]) as u8;
            }
            _ => {}
        }
        bytes = bytes.get(len.next_multiple_of(ALIGN)..).unwrap_or_default();
    }
    (local, device, tos)
}

/// Control messages in the kernel's layout: length, level, type and data.
struct Control {
    bytes: [u8; CONTROL_LEN],
    len: usize,
}

impl Default for Control {
    fn default() -> Self {
        Self {
            bytes: [0; CONTROL_LEN],
            len: 0,
        }
    }
}

impl Control {
    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let len = (HEADER_LEN + data.len()).to_ne_bytes();
        for part in [&len[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), data] {
            self.bytes[self.len..][..part.len()].copy_from_slice(part);
            self.len += part.len();
        }
        self.len = self.len.next_multiple_of(ALIGN);
    }
}

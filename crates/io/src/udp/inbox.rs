//! Receives many datagrams in one call, also those that Linux has merged into trains.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{array, io, mem, ptr};

use arrayvec::ArrayVec;
use socket2::{SockAddr, SockAddrStorage, Socket};
use tightwire_protocol::Endpoint;
use tightwire_sys::error::check;

use super::message::{CONTROL_LEN, Details};

/// Datagrams or trains in one call.
const SLOTS: usize = 16;
/// Neither is ever longer. Pages that none reaches take no memory.
const SLOT_LEN: usize = 1 << 16;

pub struct Datagram<'a> {
    pub bytes: &'a [u8],
    pub from: Endpoint,
    pub tos: u8,
}

pub struct Inbox {
    buffer: Box<[u8]>,
    /// The next is last.
    trains: ArrayVec<Train, SLOTS>,
}

struct Train {
    /// What is left of it.
    bytes: Range<usize>,
    datagram_len: usize,
    from: Endpoint,
    tos: u8,
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            buffer: vec![0; SLOTS * SLOT_LEN].into(),
            trains: ArrayVec::new(),
        }
    }
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    /// Replaces what it has. Returns whether the socket may have more.
    pub fn fill(&mut self, socket: &Socket) -> io::Result<bool> {
        let mut controls = [[0u8; CONTROL_LEN]; SLOTS];
        let mut addresses: [_; SLOTS] = array::from_fn(|_| SockAddrStorage::zeroed());
        let start = self.buffer.as_mut_ptr();
        let mut slots: [_; SLOTS] = array::from_fn(|slot| libc::iovec {
            iov_base: start.wrapping_add(slot * SLOT_LEN).cast(),
            iov_len: SLOT_LEN,
        });
        // SAFETY: an `mmsghdr` may be all zeros.
        let mut headers: [libc::mmsghdr; SLOTS] = unsafe { mem::zeroed() };
        let parts = addresses.iter_mut().zip(&mut slots).zip(&mut controls);
        for (header, ((address, slot), control)) in headers.iter_mut().zip(parts) {
            let header = &mut header.msg_hdr;
            (header.msg_namelen, header.msg_name) =
                (address.size_of(), ptr::from_mut(address).cast());
            (header.msg_iov, header.msg_iovlen) = (slot, 1);
            (header.msg_control, header.msg_controllen) =
                (control.as_mut_ptr().cast(), CONTROL_LEN as _);
        }
        let (fd, all) = (socket.as_raw_fd(), headers.as_mut_ptr());
        self.trains.clear();
        // SAFETY: each header points to live buffers of the lengths that it gives.
        let count = check(unsafe { libc::recvmmsg(fd, all, SLOTS as _, 0, ptr::null_mut()) })?;

        for (slot, address) in addresses.into_iter().enumerate().take(count as usize).rev() {
            let (header, len) = (&headers[slot].msg_hdr, headers[slot].msg_len as usize);
            // SAFETY: the kernel has filled in that much of the address.
            let remote = unsafe { SockAddr::new(address, header.msg_namelen) }.as_socket();
            let details =
                Details::read(&controls[slot][..CONTROL_LEN.min(header.msg_controllen as _)]);
            self.trains.extend(remote.map(|remote| Train {
                bytes: slot * SLOT_LEN..slot * SLOT_LEN + len,
                datagram_len: details.datagram_len.unwrap_or(len),
                from: Endpoint::new(remote, details.local).arriving_on(details.device),
                tos: details.tos,
            }));
        }
        Ok(count as usize == SLOTS)
    }

    pub fn pop(&mut self) -> Option<Datagram<'_>> {
        let train = self.trains.last_mut()?;
        let (start, from, tos) = (train.bytes.start, train.from, train.tos);
        train.bytes.start = train.bytes.end.min(start + train.datagram_len);
        let bytes = &self.buffer[start..train.bytes.start];
        if train.bytes.is_empty() {
            self.trains.pop();
        }
        Some(Datagram { bytes, from, tos })
    }
}

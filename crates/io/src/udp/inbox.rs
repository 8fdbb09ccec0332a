//! Receives many datagrams with one `recvmmsg`, and splits the batches that GRO has merged.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{array, io, mem, ptr};

use arrayvec::ArrayVec;
use memchr::memmem;
use socket2::{SockAddr, SockAddrStorage, Socket};
use tightwire_protocol::{Endpoint, data};
use tightwire_sys::error::check;

use super::cmsg::{CONTROL_LEN, Received};

/// The most datagrams or GRO batches in one call.
const SLOTS: usize = 16;
/// No datagram or GRO batch is longer. Pages that are never written take no memory.
const SLOT_LEN: usize = 1 << 16;
const TYPE_AND_INDEX_LEN: usize = 8;

pub struct Datagram<'a> {
    pub bytes: &'a [u8],
    pub from: Endpoint,
    pub tos: u8,
}

pub struct Inbox {
    buffer: Box<[u8]>,
    /// In reverse order, so that the next batch is popped from the end.
    batches: ArrayVec<GroBatch, SLOTS>,
}

struct GroBatch {
    /// The part of the buffer that has not been returned yet.
    bytes: Range<usize>,
    datagram_len: usize,
    from: Endpoint,
    tos: u8,
}

impl Default for Inbox {
    fn default() -> Self {
        Self {
            buffer: vec![0; SLOTS * SLOT_LEN].into(),
            batches: ArrayVec::new(),
        }
    }
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Replaces the contents with new datagrams, and returns whether the socket may have more.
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
        self.batches.clear();
        // SAFETY: each header points to live buffers of the lengths that it gives.
        let count = check(unsafe { libc::recvmmsg(fd, all, SLOTS as _, 0, ptr::null_mut()) })?;

        for (slot, address) in addresses.into_iter().enumerate().take(count as usize).rev() {
            let (header, len) = (&headers[slot].msg_hdr, headers[slot].msg_len as usize);
            // SAFETY: the kernel has written `msg_namelen` bytes of the address.
            let remote = unsafe { SockAddr::new(address, header.msg_namelen) }.as_socket();
            let details =
                Received::read(&controls[slot][..CONTROL_LEN.min(header.msg_controllen as _)]);
            self.batches.extend(remote.map(|remote| GroBatch {
                bytes: slot * SLOT_LEN..slot * SLOT_LEN + len,
                datagram_len: details.datagram_len.unwrap_or(len),
                from: Endpoint::new(remote, details.local).arriving_on(details.device),
                tos: details.tos,
            }));
        }
        Ok(count as usize == SLOTS)
    }

    /// How many datagrams have yet to be popped, not counting empty ones.
    pub fn datagrams(&self) -> usize {
        let count = |it: &GroBatch| it.bytes.len().div_ceil(it.datagram_len.max(1));
        self.batches.iter().map(count).sum()
    }

    /// Splits batches of data messages whose segment size Linux has not reported. Each message of a
    /// batch starts with the same type and index.
    pub(super) fn find_message_lengths(&mut self) {
        for batch in (self.batches.iter_mut()).filter(|it| it.datagram_len == it.bytes.len()) {
            let bytes = &self.buffer[batch.bytes.clone()];
            if data::is_data(bytes)
                && let Some(rest) = bytes.get(data::OVERHEAD..)
                && let Some(offset) = memmem::find(rest, &bytes[..TYPE_AND_INDEX_LEN])
            {
                batch.datagram_len = data::OVERHEAD + offset;
            }
        }
    }

    pub fn pop(&mut self) -> Option<Datagram<'_>> {
        let batch = self.batches.last_mut()?;
        let (start, from, tos) = (batch.bytes.start, batch.from, batch.tos);
        batch.bytes.start = batch.bytes.end.min(start + batch.datagram_len);
        let bytes = &self.buffer[start..batch.bytes.start];
        if batch.bytes.is_empty() {
            self.batches.pop();
        }
        Some(Datagram { bytes, from, tos })
    }
}

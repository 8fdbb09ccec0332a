//! Sends many datagrams with one `sendmmsg`, and those for one endpoint as GSO batches.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use socket2::{SockAddr, Socket};
use tightwire_dataplane::BATCH;
use tightwire_protocol::Endpoint;

use super::Sockets;
use super::cmsg::Control;

/// A batch of full-sized messages, or the longest one.
const CAPACITY: usize = 96 << 10;
/// `UDP_MAX_SEGMENTS` in Linux 6.1.
const UDP_MAX_SEGMENTS: usize = 64;
/// With its UDP and IPv4 headers, a GSO batch must fit into one IP packet.
const MAX_GSO_LEN: usize = u16::MAX as usize - 28;

pub struct Outbox {
    bytes: Vec<u8>,
    batches: ArrayVec<GsoBatch, BATCH>,
}

/// Datagrams of one length for one endpoint. Only the last datagram may be shorter.
struct GsoBatch {
    to: Endpoint,
    tos: u8,
    bytes: Range<usize>,
    datagram_len: usize,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY),
            batches: ArrayVec::new(),
        }
    }
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn has_room(&self, message: &[u8]) -> bool {
        !self.batches.is_full() && self.bytes.len() + message.len() <= CAPACITY
    }

    /// Panics without [room](Self::has_room), or for an empty message.
    pub fn push(&mut self, sockets: &Sockets, to: &Endpoint, tos: u8, message: &[u8]) {
        assert!(!message.is_empty());
        let start = self.bytes.len();
        self.bytes.extend_from_slice(message);
        match self.batches.last_mut() {
            Some(last) if sockets.sends_gso() && last.takes(to, tos, message.len()) => {
                last.bytes.end = self.bytes.len();
            }
            _ => self.batches.push(GsoBatch {
                to: *to,
                tos,
                bytes: start..self.bytes.len(),
                datagram_len: message.len(),
            }),
        }
    }

    /// Returns how many datagrams Linux has refused.
    pub fn send(&mut self, sockets: &Sockets) -> usize {
        let mut refused = 0;
        let is_ipv4 = |batch: &GsoBatch| batch.to.remote().is_ipv4();
        for mut batches in self.batches.chunk_by(|a, b| is_ipv4(a) == is_ipv4(b)) {
            while let Some(first) = batches.first() {
                let socket = sockets.socket_for(&first.to).ok();
                let sent = socket.map_or(0, |socket| self.send_some(socket, batches));
                if sent == 0 {
                    // Single datagrams may still succeed, as fragments or from another address.
                    let datagrams = self.bytes[first.bytes.clone()].chunks(first.datagram_len);
                    refused += datagrams
                        .filter(|it| sockets.send(&first.to, first.tos, it).is_err())
                        .count();
                }
                batches = &batches[sent.max(1)..];
            }
        }
        self.batches.clear();
        self.bytes.clear();
        refused
    }

    /// Returns how many batches from the front Linux has accepted.
    fn send_some(&self, socket: &Socket, batches: &[GsoBatch]) -> usize {
        let prepare = |batch: &GsoBatch| {
            let (to, bytes) = (batch.to.remote(), &self.bytes[batch.bytes.clone()]);
            let mut control = Control::new(to, batch.to.local(), batch.tos);
            if bytes.len() > batch.datagram_len {
                control.set_segment_size(batch.datagram_len as u16);
            }
            let (iov_base, iov_len) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
            let data = libc::iovec { iov_base, iov_len };
            (SockAddr::from(to), control, data)
        };
        let parts: ArrayVec<_, BATCH> = batches.iter().map(prepare).collect();
        let header = |(to, control, data): &(SockAddr, Control, libc::iovec)| {
            // SAFETY: an `mmsghdr` may be all zeros.
            let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
            let (inner, control) = (&mut header.msg_hdr, control.bytes());
            (inner.msg_name, inner.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
            (inner.msg_iov, inner.msg_iovlen) = (std::ptr::from_ref(data).cast_mut(), 1);
            (inner.msg_control, inner.msg_controllen) =
                (control.as_ptr().cast_mut().cast(), control.len() as _);
            header
        };
        let mut headers: ArrayVec<_, BATCH> = parts.iter().map(header).collect();
        let (fd, count) = (socket.as_raw_fd(), headers.len());
        // SAFETY: the headers point into `parts` and `self`, which the kernel only reads.
        let sent = unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), count as _, 0) };
        sent.max(0) as usize
    }
}

impl GsoBatch {
    fn takes(&self, to: &Endpoint, tos: u8, len: usize) -> bool {
        let present = self.bytes.len();
        (self.tos, &self.to) == (tos, to)
            && len <= self.datagram_len
            && present.is_multiple_of(self.datagram_len)
            && present < UDP_MAX_SEGMENTS * self.datagram_len
            && present + len <= MAX_GSO_LEN
    }
}

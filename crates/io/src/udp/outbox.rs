//! Sends many datagrams with one `sendmmsg`, and those for one endpoint as GSO batches.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::mem;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use socket2::{SockAddr, Socket};
use tightwire_dataplane::BATCH;
use tightwire_protocol::Endpoint;
use tightwire_sys::error::check;

use super::cmsg::Control;
use super::{Sockets, is_filtered};

/// `UDP_MAX_SEGMENTS` in Linux 6.1.
const UDP_MAX_SEGMENTS: usize = 64;
const _: () = assert!(BATCH <= UDP_MAX_SEGMENTS);
/// With its UDP and IPv4 headers, a GSO batch must fit into one IP packet.
const MAX_GSO_LEN: usize = u16::MAX as usize - 28;

/// Holds up to [`BATCH`] messages.
pub struct Outbox<M> {
    messages: ArrayVec<M, BATCH>,
    batches: ArrayVec<GsoBatch, BATCH>,
}

/// Datagrams of one length for one endpoint. Only the last datagram may be shorter.
struct GsoBatch {
    to: Endpoint,
    tos: u8,
    messages: Range<usize>,
    len: usize,
    datagram_len: usize,
}

impl<M> Default for Outbox<M> {
    fn default() -> Self {
        Self {
            messages: ArrayVec::new(),
            batches: ArrayVec::new(),
        }
    }
}

impl<M: Deref<Target = [u8]>> Outbox<M> {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.messages.is_full()
    }

    /// Panics if the outbox is full, or for an empty message.
    #[inline]
    pub fn push(&mut self, sockets: &Sockets, to: &Endpoint, tos: u8, message: M) {
        let (index, len) = (self.messages.len(), message.len());
        assert!(len > 0);
        self.messages.push(message);
        match self.batches.last_mut() {
            Some(last) if sockets.sends_gso() && last.takes(to, tos, len) => {
                (last.messages.end, last.len) = (index + 1, last.len + len);
            }
            _ => self.batches.push(GsoBatch {
                to: *to,
                tos,
                messages: index..index + 1,
                len,
                datagram_len: len,
            }),
        }
    }

    /// Returns how many datagrams Linux has refused. [`Self::drain`] must follow.
    pub fn send(&self, sockets: &Sockets) -> usize {
        let parts: ArrayVec<_, BATCH> = self.messages.iter().map(|it| IoSlice::new(it)).collect();
        let send_singly = |batch: &GsoBatch| {
            (parts[batch.messages.clone()].iter())
                .filter(|it| sockets.send(&batch.to, batch.tos, it).is_err())
                .count()
        };
        // `sendmmsg` hides the error of any message but its first, so the loop below sends a failed
        // message again. That would give a second chance to a message that a limit has dropped.
        if !sockets.rules_allow_gso() {
            return self.batches.iter().map(send_singly).sum();
        }
        let mut refused = 0;
        let is_ipv4 = |batch: &GsoBatch| batch.to.remote().is_ipv4();
        for mut batches in self.batches.chunk_by(|a, b| is_ipv4(a) == is_ipv4(b)) {
            while let Some(first) = batches.first() {
                let socket = sockets.socket_for(&first.to);
                let sent = socket.and_then(|socket| send_some(socket, batches, &parts));
                refused += match &sent {
                    Ok(_) => 0,
                    Err(error) if is_filtered(error) => first.messages.len(),
                    // Single datagrams may still succeed, as fragments or from another address.
                    Err(_) => send_singly(first),
                };
                batches = &batches[sent.unwrap_or(1).max(1)..];
            }
        }
        refused
    }

    pub fn drain(&mut self) -> impl Iterator<Item = M> {
        self.batches.clear();
        self.messages.drain(..)
    }
}

/// Returns how many batches from the front Linux has accepted.
fn send_some(socket: &Socket, batches: &[GsoBatch], messages: &[IoSlice]) -> io::Result<usize> {
    let prepare = |batch: &GsoBatch| {
        let (to, messages) = (batch.to.remote(), &messages[batch.messages.clone()]);
        let mut control = Control::new(to, batch.to.local(), batch.tos);
        if messages.len() > 1 {
            control.set_segment_size(batch.datagram_len as u16);
        }
        (SockAddr::from(to), control, messages)
    };
    let mut parts = ArrayVec::<_, BATCH>::new();
    parts.extend(batches.iter().map(prepare));
    let header = |(to, control, messages): &(SockAddr, Control, &[IoSlice])| {
        // SAFETY: an `mmsghdr` may be all zeros.
        let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
        let (inner, control) = (&mut header.msg_hdr, control.bytes());
        (inner.msg_name, inner.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        // An `IoSlice` has the layout of an `iovec`.
        (inner.msg_iov, inner.msg_iovlen) =
            (messages.as_ptr().cast_mut().cast(), messages.len() as _);
        (inner.msg_control, inner.msg_controllen) =
            (control.as_ptr().cast_mut().cast(), control.len() as _);
        header
    };
    let mut headers = ArrayVec::<_, BATCH>::new();
    headers.extend(parts.iter().map(header));
    let (fd, count) = (socket.as_raw_fd(), headers.len());
    // SAFETY: the headers point into `parts` and `messages`, which the kernel only reads.
    let sent = unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), count as _, 0) };
    Ok(check(sent)? as usize)
}

impl GsoBatch {
    #[inline]
    fn takes(&self, to: &Endpoint, tos: u8, len: usize) -> bool {
        (self.tos, &self.to) == (tos, to)
            && len <= self.datagram_len
            && self.len == self.messages.len() * self.datagram_len
            && self.len + len <= MAX_GSO_LEN
    }
}

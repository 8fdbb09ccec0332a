//! Sends many datagrams in one call, and those for one endpoint as trains that Linux cuts up late.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::os::fd::AsRawFd;

use arrayvec::ArrayVec;
use socket2::{SockAddr, Socket};
use tightwire_dataplane::BATCH;
use tightwire_protocol::Endpoint;

use super::Sockets;
use super::message::Control;

/// A batch of full-sized messages, or the longest one.
const CAPACITY: usize = 96 << 10;
/// Linux 6.1's limit.
const MAX_DATAGRAMS: usize = 64;
/// With its UDP and IPv4 headers, a train must fit an IP packet.
const MAX_TRAIN_LEN: usize = u16::MAX as usize - 28;

pub struct Outbox {
    bytes: Vec<u8>,
    trains: ArrayVec<Train, BATCH>,
}

/// Datagrams of one length, but for a shorter last one.
struct Train {
    to: Endpoint,
    tos: u8,
    bytes: Range<usize>,
    datagram_len: usize,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            bytes: Vec::with_capacity(CAPACITY),
            trains: ArrayVec::new(),
        }
    }
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    pub fn has_room(&self, message: &[u8]) -> bool {
        !self.trains.is_full() && self.bytes.len() + message.len() <= CAPACITY
    }

    /// Panics without [room](Self::has_room), or for an empty message.
    pub fn push(&mut self, sockets: &Sockets, to: &Endpoint, tos: u8, message: &[u8]) {
        assert!(!message.is_empty());
        let start = self.bytes.len();
        self.bytes.extend_from_slice(message);
        match self.trains.last_mut() {
            Some(last) if sockets.sends_trains() && last.takes(to, tos, message.len()) => {
                last.bytes.end = self.bytes.len();
            }
            _ => self.trains.push(Train {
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
        let is_ipv4 = |train: &Train| train.to.remote().is_ipv4();
        for mut trains in self.trains.chunk_by(|a, b| is_ipv4(a) == is_ipv4(b)) {
            while let Some(first) = trains.first() {
                let socket = sockets.socket_for(&first.to).ok();
                let sent = socket.map_or(0, |socket| self.send_some(socket, trains));
                if sent == 0 {
                    // One by one they may go: in fragments, or from another source address.
                    let datagrams = self.bytes[first.bytes.clone()].chunks(first.datagram_len);
                    refused += datagrams
                        .filter(|it| sockets.send(&first.to, first.tos, it).is_err())
                        .count();
                }
                trains = &trains[sent.max(1)..];
            }
        }
        self.trains.clear();
        self.bytes.clear();
        refused
    }

    /// Returns how many of the first have gone.
    fn send_some(&self, socket: &Socket, trains: &[Train]) -> usize {
        let prepare = |train: &Train| {
            let (to, bytes) = (train.to.remote(), &self.bytes[train.bytes.clone()]);
            let mut control = Control::new(to, train.to.local(), train.tos);
            if bytes.len() > train.datagram_len {
                control.cut_into(train.datagram_len as u16);
            }
            let (iov_base, iov_len) = (bytes.as_ptr().cast_mut().cast(), bytes.len());
            (
                SockAddr::from(to),
                control,
                libc::iovec { iov_base, iov_len },
            )
        };
        let parts: ArrayVec<_, BATCH> = trains.iter().map(prepare).collect();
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
        // SAFETY: the headers point into `parts` and `self`, which the kernel only reads.
        let sent = unsafe {
            libc::sendmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                headers.len() as _,
                0,
            )
        };
        sent.max(0) as usize
    }
}

impl Train {
    fn takes(&self, to: &Endpoint, tos: u8, len: usize) -> bool {
        let present = self.bytes.len();
        (self.tos, &self.to) == (tos, to)
            && len <= self.datagram_len
            && present.is_multiple_of(self.datagram_len)
            && present < MAX_DATAGRAMS * self.datagram_len
            && present + len <= MAX_TRAIN_LEN
    }
}

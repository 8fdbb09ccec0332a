//! Queues datagrams that reached the wrong thread. Linux steers a GRO batch by its first datagram.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrayvec::ArrayVec;
use tightwire_protocol::Endpoint;
use tightwire_sys::EventFd;

use super::Datagram;

const CAPACITY: usize = 256;
/// The length of a handshake initiation. A legitimate missteered datagram is no longer, because it
/// is a handshake message or follows one in a GRO batch.
const MAX_LEN: usize = 148;

/// The queue's descriptor is readable while the queue is not empty.
pub struct MissteeredQueue {
    queue: Mutex<VecDeque<Missteered>>,
    eventfd: Arc<EventFd>,
    lost: AtomicU64,
}

pub struct Missteered(ArrayVec<u8, MAX_LEN>, Endpoint, u8);

impl Missteered {
    pub fn datagram(&self) -> Datagram<'_> {
        let Self(bytes, from, tos) = self;
        Datagram {
            bytes,
            from: *from,
            tos: *tos,
        }
    }
}

impl MissteeredQueue {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            queue: Mutex::new(VecDeque::with_capacity(CAPACITY)),
            eventfd: EventFd::new().map_err(io::Error::other)?,
            lost: AtomicU64::new(0),
        }))
    }

    pub fn push(&self, datagram: &Datagram) {
        let mut queue = self.lock();
        match datagram.bytes.try_into() {
            Ok(bytes) if queue.len() < CAPACITY => {
                queue.push_back(Missteered(bytes, datagram.from, datagram.tos));
                if queue.len() == 1 {
                    self.eventfd.notify();
                }
            }
            _ => _ = self.lost.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn pop(&self) -> Option<Missteered> {
        let mut queue = self.lock();
        let datagram = queue.pop_front()?;
        if queue.is_empty() {
            self.eventfd.clear();
        }
        Some(datagram)
    }

    pub(super) fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Missteered>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for MissteeredQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

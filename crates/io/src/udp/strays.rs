//! Datagrams that came to the wrong thread. Linux steers a whole train by its first datagram.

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
/// An initiation's. No honest stray is longer: it is a handshake message, or follows one.
const MAX_LEN: usize = 148;

/// It is readable while it has any.
pub struct Strays {
    queue: Mutex<VecDeque<Stray>>,
    bell: Arc<EventFd>,
    lost: AtomicU64,
}

pub struct Stray(ArrayVec<u8, MAX_LEN>, Endpoint, u8);

impl Stray {
    pub fn datagram(&self) -> Datagram<'_> {
        let Self(bytes, from, tos) = self;
        Datagram {
            bytes,
            from: *from,
            tos: *tos,
        }
    }
}

impl Strays {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            queue: Mutex::new(VecDeque::with_capacity(CAPACITY)),
            bell: EventFd::new().map_err(io::Error::other)?,
            lost: AtomicU64::new(0),
        }))
    }

    pub fn push(&self, datagram: &Datagram) {
        let mut queue = self.lock();
        match datagram.bytes.try_into() {
            Ok(bytes) if queue.len() < CAPACITY => {
                queue.push_back(Stray(bytes, datagram.from, datagram.tos));
                if queue.len() == 1 {
                    self.bell.ring();
                }
            }
            _ => _ = self.lost.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn pop(&self) -> Option<Stray> {
        let mut queue = self.lock();
        let stray = queue.pop_front()?;
        if queue.is_empty() {
            self.bell.silence();
        }
        Some(stray)
    }

    pub(super) fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Stray>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Strays {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

//! The accept loop of the control socket, the UAPI socket and the metrics server.
//!
//! Each client gets a thread, so a stalled client blocks no other. At the limit on clients, old
//! ones are evicted to make room for a new one.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Error, PollSet};

use super::gate::{Gate, Pass};

/// No client is evicted before it has been connected for this long.
const GRACE: Duration = Duration::from_millis(500);
/// The pause while there is no room or no descriptor for another client.
const BACK_OFF: Duration = Duration::from_millis(5);

/// It makes way for a client when descriptors have run out, so that the client learns the cause.
static SPARE: Mutex<Option<OwnedFd>> = Mutex::new(None);

pub struct Acceptor {
    pub thread_name: &'static str,
    pub client_thread_name: &'static str,
    /// Further clients wait in the socket's backlog.
    pub max_clients: usize,
    pub eviction: Eviction,
    pub gate: &'static Gate,
}

pub enum Eviction {
    /// Reads no more from any old client. A request that has arrived still gets its answer.
    StopReadingAll,
    /// Disconnects the oldest client that is not busy, or the oldest of all if all are busy.
    DisconnectOne,
}

/// A client counts against the limit until its connection is dropped.
pub struct Connection<S> {
    pub stream: S,
    pub accepted_at: Instant,
    is_busy: AtomicBool,
    pass: Mutex<Option<Pass>>,
}

impl<S> Connection<S> {
    pub fn new(stream: S, pass: Option<Pass>) -> Arc<Self> {
        Arc::new(Self {
            stream,
            accepted_at: Instant::now(),
            is_busy: AtomicBool::new(false),
            pass: Mutex::new(pass),
        })
    }

    /// A restart does not wait for this client once the pass is dropped.
    pub fn take_pass(&self) -> Option<Pass> {
        self.pass.lock().ok()?.take()
    }

    /// Marks the client as busy while its answer is being prepared or sent.
    pub fn set_busy(&self, is_busy: bool) {
        self.is_busy.store(is_busy, Relaxed);
    }
}

impl Acceptor {
    /// Starts a thread that accepts clients for `handle`, until the listener is shut down.
    pub fn spawn<S: AsFd + From<OwnedFd> + Send + Sync + 'static>(
        self,
        listener: impl AsFd + Send + 'static,
        handle: impl Fn(Arc<Connection<S>>) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let (name, handle, mut clients) = (self.thread_name, Arc::new(handle), Vec::new());
        let run = move || {
            while let Some((stream, pass)) = accept(&listener, self.gate) {
                self.make_room(&mut clients);
                let connection = Connection::new(S::from(stream), Some(pass));
                clients.push(Arc::downgrade(&connection));
                let handle = Arc::clone(&handle);
                let serve = move || handle(connection);
                if let Err(error) = threads::spawn_inheriting(self.client_thread_name, serve) {
                    tracing::warn!("cannot serve a client: {}", error.to_line());
                }
            }
        };
        threads::spawn(name, Role::PLAIN, run).map(drop)
    }

    /// Returns once there is room for another client. `clients` has the oldest first.
    fn make_room<S: AsFd>(&self, clients: &mut Vec<Weak<Connection<S>>>) {
        loop {
            clients.retain(|client| client.strong_count() > 0);
            if clients.len() < self.max_clients {
                return;
            }
            let evict = |client: Arc<Connection<S>>, how| {
                if client.accepted_at.elapsed() >= GRACE {
                    let _ = shutdown(&client.stream, how);
                }
            };
            let all = clients.iter().filter_map(Weak::upgrade);
            match self.eviction {
                Eviction::StopReadingAll => all.for_each(|client| evict(client, Shutdown::Read)),
                Eviction::DisconnectOne => {
                    if let Some(client) = all.min_by_key(|client| client.is_busy.load(Relaxed)) {
                        evict(client, Shutdown::Both);
                    }
                }
            }
            thread::sleep(BACK_OFF);
        }
    }
}

/// Waits for the next client. Returns `None` once the listener has been shut down.
fn accept(listener: &impl AsFd, gate: &'static Gate) -> Option<(OwnedFd, Pass)> {
    let mut poll = PollSet::default();
    let entry = poll.add(listener);
    loop {
        // A thread that waited in `accept` would take a client although the gate has closed.
        poll.wait(None);
        if !poll.is_ready(entry) {
            continue;
        }
        let pass = gate.enter();
        match retry_on_intr(|| accept_with(listener, SocketFlags::CLOEXEC)) {
            Ok(stream) => {
                keep_spare_descriptor();
                return Some((stream, pass));
            }
            Err(Errno::INVAL) => return None,
            Err(Errno::MFILE) if spare().take().is_some() => {}
            Err(os) => {
                let error = Error::system("accept a client", &os.into());
                tracing::warn!(target: "recurring", "{}", error.to_line());
                thread::sleep(BACK_OFF);
            }
        }
    }
}

/// The earlier this is first called, the lower the limit under which the descriptor is of use.
pub fn keep_spare_descriptor() {
    let mut spare = spare();
    *spare = (spare.take()).or_else(|| eventfd(0, EventfdFlags::CLOEXEC).ok());
}

fn spare() -> MutexGuard<'static, Option<OwnedFd>> {
    SPARE.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Resolves endpoints' host names on a pool of threads, since `getaddrinfo` blocks.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_config::{Endpoint, Tunnel};
use tightwire_dataplane::TunnelId;
use tightwire_device::{NameAnswer, NameQuery};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::EventFd;

const MAX_THREADS: usize = 8;
/// The queries that can be queued, and the answers. Further queries wait in their devices.
const CAPACITY: usize = 4096;
/// How long start-up waits for answers. A full tunnel's routes may hide the name server afterwards.
const START_TIMEOUT: Duration = Duration::from_secs(3);

type Queue<T> = (Sender<(TunnelId, T)>, Receiver<(TunnelId, T)>);

pub struct Resolver {
    queries: Queue<NameQuery>,
    answers: Queue<NameAnswer>,
    waker: Arc<EventFd>,
    threads: usize,
}

impl Resolver {
    /// `waker` is signalled for each answer.
    pub fn new(waker: Arc<EventFd>) -> Self {
        Self {
            queries: channel::bounded(CAPACITY),
            answers: channel::bounded(CAPACITY),
            waker,
            threads: 0,
        }
    }

    pub fn has_room(&mut self) -> bool {
        // The queue may be full because no thread could be started so far.
        if self.queries.0.is_full() {
            self.add_thread();
        }
        !self.queries.0.is_full()
    }

    /// Returns whether there was room for the query.
    pub fn resolve(&mut self, tunnel: TunnelId, query: NameQuery) -> bool {
        self.add_thread();
        self.queries.0.try_send((tunnel, query)).is_ok()
    }

    pub fn poll(&self) -> Option<(TunnelId, NameAnswer)> {
        self.answers.1.try_recv().ok()
    }

    /// Returns once every host name in the files has been tried, or after `START_TIMEOUT`.
    pub fn resolve_all<'a>(
        &mut self,
        files: impl Iterator<Item = (TunnelId, &'a Tunnel)>,
    ) -> Vec<(TunnelId, NameAnswer)> {
        let mut queued = 0;
        for (tunnel, file) in files {
            for entry in &file.peers {
                if let Some(Endpoint::Name { host, port }) = entry.endpoint.clone() {
                    let peer = entry.public_key;
                    queued += usize::from(self.resolve(tunnel, NameQuery { peer, host, port }));
                }
            }
        }
        let deadline = Instant::now() + START_TIMEOUT;
        let next = || self.answers.1.recv_deadline(deadline).ok();
        std::iter::from_fn(next).take(queued).collect()
    }

    fn add_thread(&mut self) {
        if self.threads == MAX_THREADS {
            return;
        }
        let (queries, answers) = (self.queries.1.clone(), self.answers.0.clone());
        let waker = Arc::clone(&self.waker);
        let work = move || {
            for (tunnel, query) in queries {
                let addresses = (&*query.host, query.port).to_socket_addrs();
                let addresses = addresses.map(Vec::from_iter);
                let _ = answers.send((tunnel, NameAnswer { query, addresses }));
                waker.notify();
            }
        };
        match threads::spawn("resolver", Role::PLAIN, work) {
            Ok(_) => self.threads += 1,
            Err(error) => tracing::warn!("{}", error.to_line()),
        }
    }
}

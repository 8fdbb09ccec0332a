//! Turns endpoints' host names into addresses, on threads that may block.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_config::{Endpoint, Tunnel};
use tightwire_dataplane::TunnelId;
use tightwire_protocol::PublicKey;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::EventFd;

const THREADS: usize = 8;
/// Questions that can wait, and answers. A further question is asked again later.
const CAPACITY: usize = 4096;
/// How long start-up waits for answers: a full tunnel's routes may hide the name server afterwards.
const FIRST_WAIT: Duration = Duration::from_secs(3);

pub struct Question {
    pub tunnel: TunnelId,
    pub peer: PublicKey,
    pub host: String,
    pub port: u16,
}

pub struct Answer {
    pub question: Question,
    /// The C library puts the one that suits this host best first.
    pub addresses: io::Result<Vec<SocketAddr>>,
}

pub struct Resolver {
    questions: (Sender<Question>, Receiver<Question>),
    answers: (Sender<Answer>, Receiver<Answer>),
    bell: Arc<EventFd>,
    threads: usize,
}

impl Resolver {
    /// Each answer rings the bell.
    pub fn new(bell: Arc<EventFd>) -> Self {
        Self {
            questions: channel::bounded(CAPACITY),
            answers: channel::bounded(CAPACITY),
            bell,
            threads: 0,
        }
    }

    /// Returns whether there was room.
    pub fn ask(&mut self, question: Question) -> bool {
        if self.threads < THREADS {
            let (questions, answers) = (self.questions.1.clone(), self.answers.0.clone());
            let bell = Arc::clone(&self.bell);
            let work = move || {
                for question in questions {
                    let addresses = (&*question.host, question.port).to_socket_addrs();
                    let addresses = addresses.map(Vec::from_iter);
                    let _ = answers.send(Answer {
                        question,
                        addresses,
                    });
                    bell.ring();
                }
            };
            let spawned = threads::spawn("resolver", Role::PLAIN, work);
            let spawned = spawned.inspect_err(|error| tracing::warn!("{}", error.to_line()));
            self.threads += usize::from(spawned.is_ok());
        }
        self.questions.0.try_send(question).is_ok()
    }

    pub fn poll(&self) -> Option<Answer> {
        self.answers.1.try_recv().ok()
    }

    /// Returns once every name has been tried, or after three seconds.
    pub fn resolve_all<'a>(&mut self, tunnels: impl Iterator<Item = &'a Tunnel>) -> Vec<Answer> {
        let mut asked = 0;
        for (file, tunnel) in tunnels.zip((0..).map(TunnelId)) {
            for entry in &file.peers {
                if let Some(Endpoint::Name { host, port }) = entry.endpoint.clone() {
                    let peer = entry.public_key;
                    asked += usize::from(self.ask(Question {
                        tunnel,
                        peer,
                        host,
                        port,
                    }));
                }
            }
        }
        let deadline = Instant::now() + FIRST_WAIT;
        let next = || self.answers.1.recv_deadline(deadline).ok();
        std::iter::from_fn(next).take(asked).collect()
    }
}

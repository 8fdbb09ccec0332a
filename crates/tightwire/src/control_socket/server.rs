//! The daemon's end. Each client has a thread, so one that stalls holds up no other.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, Builder};
use std::time::Duration;

use serde::Serialize;

use super::{Claim, Verb};
use crate::Failure;

/// Clients of one tunnel at a time. Further ones wait in the socket's backlog.
const MAX_CLIENTS: usize = 32;
/// How long a client may stay silent, or leave its answer unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: u64 = 64;
/// The pause while there is no room or descriptor for another client.
const BACK_OFF: Duration = Duration::from_millis(20);

/// A client that waits for its answer.
pub struct Caller(UnixStream);

impl Caller {
    pub fn answer<T: Serialize>(self, result: Result<T, Failure>) {
        // Fails only if the client has gone or stalls, and that is its own affair.
        let mut writer = BufWriter::new(self.0);
        if serde_json::to_writer(&mut writer, &result).is_ok() {
            let _ = writer.flush();
        }
    }

    fn read_verb(&self) -> io::Result<Option<Verb>> {
        self.0.set_read_timeout(Some(CLIENT_TIMEOUT))?;
        self.0.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        let mut line = String::new();
        BufReader::new((&self.0).take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
        Ok(Verb::ALL.into_iter().find(|verb| verb.line() == line))
    }
}

/// Calls `handle` for each request, until the claim is dropped.
pub fn serve(
    claim: &Claim,
    handle: impl Fn(Verb, Caller) + Send + Sync + 'static,
) -> io::Result<()> {
    let listener = claim.listener.try_clone()?;
    let acceptor = Builder::new().name("socket".into());
    acceptor
        .spawn(move || accept(&listener, &Arc::new(handle)))
        .map(drop)
}

fn accept(listener: &UnixListener, handle: &Arc<impl Fn(Verb, Caller) + Send + Sync + 'static>) {
    loop {
        // Each client's thread holds one reference.
        while Arc::strong_count(handle) > MAX_CLIENTS {
            thread::sleep(BACK_OFF);
        }
        let caller = match listener.accept() {
            Ok((stream, _)) => Caller(stream),
            // The claim has shut the socket down.
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(_) => {
                thread::sleep(BACK_OFF);
                continue;
            }
        };
        let handle = Arc::clone(handle);
        let spawned = Builder::new().spawn(move || match caller.read_verb() {
            Ok(Some(verb)) => handle(verb, caller),
            _ => caller.answer::<()>(Err(Failure::new(
                "the gateway does not know this request",
                "use the same version of tightwire as the running gateway",
            ))),
        });
        if let Err(error) = spawned {
            tracing::warn!("cannot serve a command: {error}");
        }
    }
}

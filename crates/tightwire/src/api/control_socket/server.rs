//! The daemon's end. Each client has a thread, so one that stalls holds up no other.

use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Context, Error};

use super::{Claim, Verb};
use crate::Failure;

/// Clients of one socket at a time. Further ones wait in its backlog.
const MAX_CLIENTS: usize = 64;
/// How long a client may go on with its requests while others wait for room.
const GRACE: Duration = Duration::from_millis(500);
/// How long a client may leave its answer unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: u64 = 16 << 10;
/// The pause while there is no room or descriptor for another client.
const BACK_OFF: Duration = Duration::from_millis(5);

/// A client that waits for its answer.
pub struct Caller(Arc<UnixStream>);

impl Caller {
    pub fn stream(&self) -> &UnixStream {
        &self.0
    }

    pub fn answer<T: Serialize>(&self, result: Result<T, Failure>) {
        // Fails only if the client has gone or stalls, and that is its own affair.
        let mut writer = BufWriter::new(self.stream());
        if serde_json::to_writer(&mut writer, &result).is_ok() {
            let _ = writeln!(writer).and_then(|()| writer.flush());
        }
    }

    pub fn read_verb(&self) -> Result<Verb, Failure> {
        let mut line = String::new();
        let _ = BufReader::new(self.stream().take(MAX_REQUEST_BYTES)).read_line(&mut line);
        Verb::parse(&line).ok_or_else(|| {
            Failure::new(
                "the gateway does not know this request",
                "use the same version of tightwire as the running gateway",
            )
        })
    }
}

/// Calls `handle` for each client, until the claim is dropped.
pub fn serve(claim: &Claim, handle: impl Fn(Caller) + Send + Sync + 'static) -> Result<(), Error> {
    let listener = claim.listener.try_clone().to("serve a socket")?;
    let serve = move || accept(&listener, &Arc::new(handle));
    threads::spawn("socket", Role::PLAIN, serve).map(drop)
}

fn accept(listener: &UnixListener, handle: &Arc<impl Fn(Caller) + Send + Sync + 'static>) {
    let (mut clients, mut is_failing) = (Vec::new(), false);
    loop {
        let stream = match listener.accept() {
            Ok((stream, _)) => Arc::new(stream),
            // The claim has shut the socket down.
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(os) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("{}", Error::system("take a command", &os).to_line());
                }
                thread::sleep(BACK_OFF);
                continue;
            }
        };
        is_failing = false;
        make_room(&mut clients);
        clients.push((Instant::now(), Arc::downgrade(&stream)));
        let handle = Arc::clone(handle);
        let timed = stream.set_write_timeout(Some(WRITE_TIMEOUT));
        // The C library keeps the stack for another thread, and `wg` sends and gets keys.
        let serve = move || secrets::without_traces(|| handle(Caller(stream)));
        let spawned =
            (timed.to("set a timeout")).and_then(|()| threads::spawn_alike("client", serve));
        if let Err(error) = spawned {
            tracing::warn!("cannot serve a command: {}", error.to_line());
        }
    }
}

/// Hears no more from those that have been here for long. One that has asked still gets its answer.
fn make_room(clients: &mut Vec<(Instant, Weak<UnixStream>)>) {
    loop {
        clients.retain(|(_, stream)| stream.strong_count() > 0);
        if clients.len() < MAX_CLIENTS {
            return;
        }
        let old = clients.iter().filter(|(since, _)| since.elapsed() >= GRACE);
        for stream in old.filter_map(|(_, stream)| stream.upgrade()) {
            let _ = stream.shutdown(Shutdown::Read);
        }
        thread::sleep(BACK_OFF);
    }
}

//! The server side of the control socket and of the UAPI socket.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tightwire_sandbox::secrets;
use tightwire_sys::{Context, Error};

use super::{Claim, Request, UNKNOWN_REQUEST};
use crate::Failure;
use crate::api::acceptor::{Acceptor, Connection, Eviction};
use crate::api::gate::Pass;

const MAX_CLIENTS: usize = 64;
/// How long a client may leave its answer unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: u64 = 16 << 10;

/// A client that waits for its answer.
pub struct Client(Arc<Connection<UnixStream>>);

impl Client {
    /// A client that an earlier program has accepted.
    pub fn inherit(socket: OwnedFd) -> Self {
        Self(Connection::new(socket.into(), None))
    }

    pub fn stream(&self) -> &UnixStream {
        &self.0.stream
    }

    /// See [`Connection::take_pass`].
    pub fn take_pass(&self) -> Option<Pass> {
        self.0.take_pass()
    }

    pub fn answer<T: Serialize>(&self, result: Result<T, Failure>) {
        // Errors are ignored: they only mean that the client has gone or stalled.
        let mut writer = BufWriter::with_capacity(64 << 10, self.stream());
        if serde_json::to_writer(&mut writer, &result).is_ok() {
            let _ = writeln!(writer).and_then(|()| writer.flush());
        }
    }

    pub fn read_request(&self) -> Result<Request, Failure> {
        let mut line = String::new();
        let _ = BufReader::new(self.stream().take(MAX_REQUEST_BYTES)).read_line(&mut line);
        Request::parse(&line).ok_or_else(|| {
            Failure::new(
                UNKNOWN_REQUEST,
                "use the same version of tightwire as the running gateway",
            )
        })
    }
}

/// Calls `handle` for each client, until the claim is dropped.
pub fn serve(claim: &Claim, handle: impl Fn(Client) + Send + Sync + 'static) -> Result<(), Error> {
    let listener = claim.listener.try_clone().to("serve a socket")?;
    let acceptor = Acceptor {
        thread_name: "socket",
        client_thread_name: "client",
        max_clients: MAX_CLIENTS,
        eviction: Eviction::StopReadingAll,
        gate: claim.gate(),
    };
    acceptor.spawn(listener, move |connection| {
        let client = Client(connection);
        match client.stream().set_write_timeout(Some(WRITE_TIMEOUT)) {
            // `wg` sends and receives keys, and the C library reuses a thread's stack.
            Ok(()) => secrets::with_stack_wipe(|| handle(client)),
            Err(os) => tracing::warn!("cannot serve a client: {os}"),
        }
    })
}

//! The socket between a process and its stand-in. Each passes the sessions to the other once:
//!
//! 1. The receiver reports that it is prepared, or why it is not.
//! 2. The sender sends the sessions in several messages, and then an empty one.
//! 3. The receiver reports that it forwards, perhaps with a warning.
//!
//! A message is its length in eight bytes, and then its content. Later releases must speak this too.

use std::io::{self, ErrorKind, Read, Write};
use std::iter;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use tightwire_sys::{Context, PollSet, sockopt};

use crate::Failure;

/// How long traffic waits for a process that has been stopped, or hangs.
const PATIENCE: Duration = Duration::from_secs(5);
/// The sessions of about 10,000 peers.
const BUFFER_BYTES: i32 = 4 << 20;
/// More than one part of the sessions takes, even with all staged packets.
const MAX_BYTES: u64 = 256 << 20;

/// A warning, or why the receiver has failed.
type Report = Result<Option<String>, Failure>;

#[derive(Clone)]
pub struct Channel(Arc<UnixStream>);

impl Channel {
    /// Also returns the other end.
    pub fn new() -> Result<(Self, OwnedFd), Failure> {
        let (ours, theirs) = UnixStream::pair().to("make a socket for the new program")?;
        // With the default size, the two processes would take turns on one CPU.
        let _ = [&ours, &theirs].map(|it| sockopt::set_buffers(it, BUFFER_BYTES));
        Ok((Self(Arc::new(ours)), theirs.into()))
    }

    /// Whether a message has begun to arrive, or the other process has ended.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let mut poll = PollSet::default();
        let entry = poll.add(self);
        poll.wait(timeout);
        poll.is_ready(entry)
    }

    /// An error shows at the next read.
    pub fn report(&self, report: Report) {
        let _ = self.send(&serde_json::to_vec(&report).unwrap_or_default());
    }

    pub fn read_report(&self, timeout: Duration) -> io::Result<Report> {
        Ok(serde_json::from_slice(&self.receive(timeout)?)?)
    }

    pub fn send_sessions(&self, part: &[u8]) -> Result<(), Failure> {
        self.send(part).map_err(not_taken)
    }

    /// Says that all sessions are sent, and waits for step 3.
    pub fn finish_sessions(&self) -> Report {
        let report = self.send(&[]).and_then(|()| self.read_report(PATIENCE));
        report.map_err(not_taken)?
    }

    /// The receiver's steps 1 and 2. The first part may take `timeout`.
    pub fn ask_for_sessions(
        &self,
        mut timeout: Duration,
    ) -> impl Iterator<Item = Result<Vec<u8>, String>> {
        self.report(Ok(None));
        let parts = iter::repeat_with(move || {
            let part = self.receive(std::mem::replace(&mut timeout, PATIENCE));
            part.map_err(|os| explain(&os))
        });
        parts.take_while(|it| !it.as_ref().is_ok_and(Vec::is_empty))
    }

    fn send(&self, message: &[u8]) -> io::Result<()> {
        let mut stream = &*self.0;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(&(message.len() as u64).to_le_bytes())?;
        stream.write_all(message)
    }

    fn receive(&self, timeout: Duration) -> io::Result<Vec<u8>> {
        let (mut stream, mut length) = (&*self.0, [0; 8]);
        stream.set_read_timeout(Some(timeout))?;
        stream.read_exact(&mut length)?;
        let length = Some(u64::from_le_bytes(length)).filter(|&it| it <= MAX_BYTES);
        let mut message = vec![0; length.ok_or(ErrorKind::InvalidData)? as usize];
        stream.read_exact(&mut message).map(|()| message)
    }
}

fn not_taken(os: io::Error) -> Failure {
    let why = explain(&os);
    Failure::new(
        format_args!("the new program has not taken the sessions: {why}"),
        "the old program goes on, and calls the peers again; the log may say more",
    )
}

fn explain(os: &io::Error) -> String {
    match os.kind() {
        ErrorKind::WouldBlock => "the other process does not answer".into(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            "the other process has ended".into()
        }
        _ => os.to_string(),
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(Arc::new(socket.into()))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

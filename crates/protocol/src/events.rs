//! The commands, events and activity reports between a tunnel and its transports.

use crate::data::OVERHEAD;
use crate::time::Stamp;
use crate::{Endpoint, Instant, Resumption, Session};

/// From the [`Tunnel`](crate::Tunnel) to a peer's [`Transport`](crate::Transport).
#[derive(Debug)]
pub enum Command {
    /// Installs a keypair. Its index returns in one [`Event::Retired`], unless `Forget` is first.
    Install(Box<Session>),
    /// Gives a transport without keypairs those of an earlier process. Their indices return as for
    /// `Install`.
    Resume(Box<Resumption>),
    /// Ignored if the transport has roamed since `learnt`.
    SetEndpoint {
        endpoint: Endpoint,
        learnt: Instant,
        /// Sends a keepalive, if there is a key, before another packet can change the endpoint.
        tell_peer: bool,
    },
    /// Acknowledges received data. The transport decides whether that is still needed, since it may
    /// have sent traffic that it has not reported yet.
    SendKeepalive {
        unless_sent_after: Instant,
    },
    /// Like `SendKeepalive`, but traffic in either direction cancels it. With `None`, any past
    /// traffic does.
    SendPersistentKeepalive {
        unless_active_after: Option<Instant>,
    },
    /// Drops the staged packets, because the handshake was given up.
    DropStaged,
    EraseKeys,
    /// The peer was removed. The transport resets itself, and reports no more events for that peer.
    Forget,
}

/// From a [`Transport`](crate::Transport) to the [`Tunnel`](crate::Tunnel). Events of one kind
/// merge until they are polled, except `Retired`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// No keypair is usable, or a rekey is due. `installs` counts the installs seen so far, so the
    /// tunnel can tell whether a new keypair is already in flight.
    WantHandshake { installs: u64 },
    /// The peer has sent data with the keypair from our response, which completes that handshake.
    Confirmed {
        at: Instant,
        /// The peer's first message with that keypair has arrived, so `at` ends a round trip.
        is_prompt: bool,
    },
    /// An authentic data message came from another endpoint.
    Roamed { endpoint: Endpoint, learnt: Instant },
    /// The keypair with this local index was discarded.
    Retired(u32),
}

/// The number and total size of some data messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    pub messages: usize,
    /// Bytes of padded plaintext. A keepalive has none.
    pub bytes: usize,
}

impl Volume {
    #[inline]
    pub fn add(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len;
    }
}

/// The volume of a single message.
impl From<usize> for Volume {
    #[inline]
    fn from(bytes: usize) -> Volume {
        Volume { messages: 1, bytes }
    }
}

/// A summary of a peer's data messages since the last summary.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
    pub(crate) arrivals: Option<Arrivals>,
}

/// The received messages of an [`Activity`], from which the tunnel computes the loss.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrivals {
    pub(crate) messages: u32,
    /// The local index of the keypair that the last message used.
    pub(crate) index: u32,
    /// The highest counter that this keypair has accepted.
    pub(crate) highest_counter: u64,
}

impl Activity {
    /// Bytes of whole messages sent.
    pub fn tx_bytes(&self) -> u64 {
        self.sent.bytes
    }

    /// Bytes of whole messages received.
    pub fn rx_bytes(&self) -> u64 {
        self.received.bytes
    }
}

/// The traffic that a transport gathers for its next [`Activity`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unreported {
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
}

impl Unreported {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.received.is_empty()
    }

    #[inline]
    pub(crate) fn note_sent(&mut self, now: Instant, volume: Volume) {
        self.sent.note(now, volume);
        self.received.first_unanswered = Stamp::NEVER;
    }

    #[inline]
    pub(crate) fn note_received(&mut self, now: Instant, volume: Volume) {
        self.received.note(now, volume);
        self.sent.first_unanswered = Stamp::NEVER;
    }

    /// Returns the summary and starts the next.
    #[inline]
    pub(crate) fn take(&mut self, arrivals: Option<Arrivals>) -> Activity {
        Activity {
            sent: self.sent.take(),
            received: self.received.take(),
            arrivals,
        }
    }
}

/// One direction of an [`Activity`]. As in the timers' rules, "data" excludes keepalives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) bytes: u64,
    /// When the last message passed, even if an earlier summary covered it.
    pub(crate) last: Stamp,
    pub(crate) last_data: Stamp,
    /// When the first data passed that no traffic in the other direction has followed. The
    /// keepalive and new-handshake timers run from this time.
    pub(crate) first_unanswered: Stamp,
}

impl Traffic {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline]
    fn note(&mut self, now: Instant, volume: Volume) {
        let now = Stamp::at(now);
        self.bytes += (volume.bytes + volume.messages * OVERHEAD) as u64;
        self.last = now;
        if volume.bytes != 0 {
            self.last_data = now;
            if self.first_unanswered == Stamp::NEVER {
                self.first_unanswered = now;
            }
        }
    }

    #[inline]
    fn take(&mut self) -> Traffic {
        let next = Traffic {
            last: self.last,
            ..Traffic::default()
        };
        std::mem::replace(self, next)
    }
}

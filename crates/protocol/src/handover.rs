//! What the two halves tell each other.

use crate::data::OVERHEAD;
use crate::time::Stamp;
use crate::{Endpoint, Instant, Session};

/// From the [`Tunnel`](crate::Tunnel) to a peer's [`Transport`](crate::Transport).
#[derive(Debug)]
pub enum Command {
    /// A new keypair. Unless the peer is forgotten, its index comes back in one [`Event::Retired`].
    Install(Box<Session>),
    /// Ignored if the transport has roamed since `learnt`.
    SetEndpoint {
        endpoint: Endpoint,
        learnt: Instant,
        /// Sends a keepalive, if there is a key, before another packet can change the endpoint.
        tell_peer: bool,
    },
    /// Acknowledges received data. The transport has the last word, since it may know of traffic
    /// that the tunnel has yet to hear of.
    SendKeepalive {
        unless_sent_after: Instant,
    },
    /// As `SendKeepalive`, but traffic in either direction makes it needless. `None` stands for
    /// any traffic at all.
    SendPersistentKeepalive {
        unless_active_after: Option<Instant>,
    },
    /// The peer does not answer.
    DropStaged,
    EraseKeys,
    /// The peer is gone. The transport is as new, and reports nothing more of the old one.
    Forget,
}

/// From a [`Transport`](crate::Transport) to the [`Tunnel`](crate::Tunnel). Events of one kind
/// merge until they are polled, except `Retired`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// There is no usable pair, or it needs a successor. The number of installs seen lets the
    /// tunnel tell whether that successor is already on its way.
    WantHandshake { installs: u64 },
    /// The peer has used the pair from our response, which completes that handshake.
    Confirmed { at: Instant },
    /// Authentic data came by another way.
    Roamed { endpoint: Endpoint, learnt: Instant },
    /// The pair with this local index is gone.
    Retired(u32),
}

/// Some data messages together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    pub messages: usize,
    /// Of padded plaintext. A keepalive has none.
    pub bytes: usize,
}

impl Volume {
    #[inline]
    pub fn add(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len;
    }
}

/// One message with so many bytes.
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
    pub(crate) fn take(&mut self) -> Activity {
        Activity {
            sent: self.sent.take(),
            received: self.received.take(),
        }
    }
}

/// One direction of an [`Activity`]. As in the timers' rules, "data" excludes keepalives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) bytes: u64,
    /// The last message, even if an earlier summary covered it.
    pub(crate) last: Stamp,
    pub(crate) last_data: Stamp,
    /// The first data after which nothing went the other way. It is what starts a timer.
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

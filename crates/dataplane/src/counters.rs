//! What became of a tunnel's packets.

use tightwire_protocol::Refusal;

use crate::KernelDrops;

macro_rules! causes {
    ($($(#[$doc:meta])* $cause:ident => $name:literal,)*) => {
        /// Why a lane dropped a packet.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$doc])* $cause,)*
        }

        impl DropReason {
            pub const ALL: &[Self] = &[$(Self::$cause,)*];

            /// The counter's name, which users rely on.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$cause => $name,)*
                }
            }
        }
    };
}

causes! {
    /// A data message too short for its header and tag.
    Truncated => "truncated",
    /// A data message for a session that we do not have.
    UnknownIndex => "unknown_index",
    ExpiredKey => "expired_key",
    BadTag => "bad_tag",
    /// Seen before, or too far behind to tell.
    Replay => "replay",
    /// Plaintext that is not a whole IP packet.
    MalformedInner => "malformed_inner",
    /// The inner source is not among the sending peer's allowed IPs.
    SourceNotAllowed => "source_not_allowed",
    /// The destination is among no peer's allowed IPs.
    NoPeer => "no_peer",
    NoEndpoint => "no_endpoint",
    /// The route to the peer's endpoint leads into the tunnel itself.
    RoutingLoop => "routing_loop",
    /// Waited for a handshake, and was pushed out or given up on.
    NoSession => "no_session",
    /// No room for padding and tag.
    Oversized => "oversized",
    /// Its peer floods a lane that other peers need too.
    Overload => "overload",
    /// Too many wait for another lane, or for their peer to finish moving.
    LaneQueueFull => "lane_queue_full",
    /// Under `rss`: other lanes have sent so many later counters that the peer might refuse it.
    Late => "late",
    TransmitRingFull => "tx_ring_full",
    TunWriteFailed => "tun_write_failed",
    UdpSendFailed => "udp_send_failed",
}

impl From<Refusal> for DropReason {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::UnknownIndex => Self::UnknownIndex,
            Refusal::Expired => Self::ExpiredKey,
            Refusal::Replay => Self::Replay,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directions {
    pub encrypted: u64,
    pub decrypted: u64,
}

/// Keepalives are not counted as packets.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// Packets that both arrived and left through a port.
    pub fast: Directions,
    /// Packets that crossed the TUN or the UDP socket, or waited for a handshake.
    pub kernel: Directions,
    drops: [u64; DropReason::ALL.len()],
}

impl Counters {
    pub fn drops(&self, cause: DropReason) -> u64 {
        self.drops[cause as usize]
    }

    #[inline]
    pub(crate) fn count_drops(&mut self, cause: DropReason, packets: usize) {
        self.drops[cause as usize] += packets as u64;
    }

    #[inline(always)]
    pub(crate) fn count(&mut self, tally: Tally) {
        match tally {
            Tally::FastEncrypted => self.fast.encrypted += 1,
            Tally::FastDecrypted => self.fast.decrypted += 1,
            Tally::KernelEncrypted => self.kernel.encrypted += 1,
            Tally::KernelDecrypted => self.kernel.decrypted += 1,
            Tally::Keepalive => {}
        }
    }

    /// They were counted as sent within the same turn.
    #[cold]
    pub(crate) fn take_back(&mut self, refused: &KernelDrops) {
        self.kernel.encrypted -= refused.sealed as u64;
        self.kernel.decrypted -= refused.opened as u64;
        self.count_drops(DropReason::UdpSendFailed, refused.sealed);
        self.count_drops(DropReason::TunWriteFailed, refused.opened);
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (sum, more) in [
            (&mut self.fast, other.fast),
            (&mut self.kernel, other.kernel),
        ] {
            sum.encrypted += more.encrypted;
            sum.decrypted += more.decrypted;
        }
        (self.drops.iter_mut().zip(other.drops)).for_each(|(sum, more)| *sum += more);
    }
}

/// What a packet counts as once it has been sent.
#[derive(Clone, Copy)]
pub(crate) enum Tally {
    FastEncrypted,
    FastDecrypted,
    KernelEncrypted,
    KernelDecrypted,
    Keepalive,
}

//! A conntrack entry, as ctnetlink shows it and can change it.

use std::time::Duration;

use tightwire_dataplane::TcpSide;
use tightwire_packet::Tuple;
pub use tightwire_ruleset::{IPS_ASSURED, IPS_SEEN_REPLY};

// From `linux/netfilter/nf_conntrack_common.h`.
pub const IPS_EXPECTED: u32 = 1;
const IPS_SEQ_ADJUST: u32 = 1 << 6;
const IPS_DYING: u32 = 1 << 9;
const IPS_FIXED_TIMEOUT: u32 = 1 << 10;
const IPS_NAT_CLASH: u32 = 1 << 12;
const IPS_HELPER: u32 = 1 << 13;
const IPS_OFFLOAD: u32 = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Tells this entry from an earlier one with the same tuples.
    pub id: u32,
    /// The original and the reply direction.
    pub tuples: [Tuple; 2],
    pub status: u32,
    pub mark: u32,
    /// The time until the entry expires.
    pub timeout: Duration,
    /// The entry has a helper, a zone, a sequence adjustment or a SYN proxy.
    pub has_extension: bool,
    pub tcp: Option<Tcp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcp {
    pub state: TcpState,
    pub sides: [TcpSide; 2],
}

/// Numbered like `enum tcp_conntrack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum TcpState {
    /// Any state before the handshake is complete.
    Opening = 1,
    Established = 3,
    FinWait,
    CloseWait,
    LastAck,
    TimeWait,
    Close,
}

impl TcpState {
    pub fn from_number(number: u8) -> Self {
        use TcpState::*;
        let mut all = [Established, FinWait, CloseWait, LastAck, TimeWait, Close].into_iter();
        all.find(|&it| it as u8 == number).unwrap_or(Opening)
    }

    /// Whether at least one side may still send data.
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Established | Self::FinWait | Self::CloseWait)
    }
}

impl Entry {
    /// Whether conntrack does nothing for the flow's packets but track and translate them.
    pub fn is_plain(&self) -> bool {
        const SPECIAL: u32 = IPS_EXPECTED
            | IPS_SEQ_ADJUST
            | IPS_DYING
            | IPS_FIXED_TIMEOUT
            | IPS_NAT_CLASH
            | IPS_HELPER
            | IPS_OFFLOAD;
        self.status & SPECIAL == 0 && !self.has_extension
    }
}

/// A change to an entry. What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Update {
    pub timeout: Option<Duration>,
    pub status: Option<u32>,
    /// With the sides that have closed, by direction.
    pub tcp_state: Option<(TcpState, [bool; 2])>,
    /// Stops conntrack's checks of TCP's windows and resets, since it misses the offloaded segments.
    /// Otherwise it would refuse the connection when it gets it back, even after our crash.
    pub makes_liberal: bool,
}

/// The `nf_conntrack_*_timeout*` sysctls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub udp: Duration,
    pub udp_stream: Duration,
    pub syn_sent: Duration,
    pub established: Duration,
    pub fin_wait: Duration,
    pub close_wait: Duration,
    pub time_wait: Duration,
    pub close: Duration,
}

impl Timeouts {
    pub(crate) fn of_tcp(&self, state: TcpState) -> Duration {
        match state {
            TcpState::Opening => self.syn_sent,
            TcpState::Established => self.established,
            TcpState::FinWait => self.fin_wait,
            TcpState::CloseWait => self.close_wait,
            TcpState::LastAck | TcpState::TimeWait => self.time_wait,
            TcpState::Close => self.close,
        }
    }
}

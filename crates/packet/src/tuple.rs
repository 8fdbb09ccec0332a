//! The addresses, ports and protocol that name one direction of a flow.

use std::net::SocketAddr;

use crate::ip::protocol;

/// The protocols whose flows can be offloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Transport {
    Tcp = protocol::TCP,
    Udp = protocol::UDP,
}

impl Transport {
    #[inline(always)]
    pub fn from_number(number: u8) -> Option<Self> {
        match number {
            protocol::TCP => Some(Self::Tcp),
            protocol::UDP => Some(Self::Udp),
            _ => None,
        }
    }
}

/// As conntrack's tuple. Both addresses are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tuple {
    pub transport: Transport,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Tuple {
    /// The tuple of an answer.
    #[must_use]
    pub fn inverse(self) -> Self {
        Self {
            transport: self.transport,
            source: self.destination,
            destination: self.source,
        }
    }
}

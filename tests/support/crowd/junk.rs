//! Floods of invalid messages, from a sender who knows the gateway's public key and sees its
//! traffic.

use std::fmt;
use std::net::Ipv4Addr;

use anyhow::Result;

use super::Crowd;
use super::member::Member;
use crate::Tunnel;
use crate::traffic::{Flood, pattern};

const FIRST_SOURCE: u32 = Ipv4Addr::new(100, 64, 0, 0).to_bits();
const FORGED_SOURCES: u32 = 1 << 16;
const INDICES: u32 = 1024;
const IP_AND_UDP: usize = 28;
const MAC1: usize = 116;
const MAC2: usize = 132;
const DISCARD_PORT: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Junk {
    /// `BadTags`, `UnknownIndices` and `Replays` are full-sized data messages.
    BadTags,
    UnknownIndices,
    Replays,
    BadMac1,
    /// Initiations with a valid mac1, from one address.
    Initiations,
    /// Initiations with a valid mac1 and a wrong mac2, from 65,536 addresses.
    ForgedSources,
}

impl Junk {
    pub const ALL: [Self; 6] = [
        Self::BadTags,
        Self::UnknownIndices,
        Self::Replays,
        Self::BadMac1,
        Self::Initiations,
        Self::ForgedSources,
    ];

    /// The drop counter that this flood increments.
    pub fn cause(self) -> &'static str {
        match self {
            Self::BadTags => "bad_tag",
            Self::UnknownIndices => "unknown_index",
            Self::Replays => "replay",
            Self::BadMac1 => "bad_mac1",
            Self::Initiations | Self::ForgedSources => "cookie_required",
        }
    }
}

impl Crowd {
    /// A flood for the gateway's WAN port. Data messages imitate `victim`, a peer that has arrived.
    pub fn flood(&mut self, junk: Junk, victim: usize) -> Result<Flood> {
        (self.link.namespace()).ip("route replace blackhole 100.64.0.0/16")?;
        let to = (self.sink_address.ip(), DISCARD_PORT).into();
        let payload = pattern(0, Tunnel::MTU - IP_AND_UDP);
        let mut message = match junk {
            Junk::BadTags | Junk::UnknownIndices | Junk::Replays => {
                self.sealed_frame(victim, to, payload)?.payload
            }
            _ => Member::new(self.gateway_key).call(self.gateway),
        };
        let mut variants = 1;
        match junk {
            Junk::BadTags => message[Tunnel::MTU] ^= 1,
            Junk::UnknownIndices => variants = INDICES,
            Junk::Replays => self.send(victim, &message)?,
            Junk::BadMac1 => message[MAC1] ^= 1,
            Junk::Initiations => {}
            Junk::ForgedSources => (message[MAC2], variants) = (1, FORGED_SOURCES),
        }
        let frame = |variant: u32| {
            let (mut message, mut source) = (message.clone(), FIRST_SOURCE);
            if junk == Junk::UnknownIndices {
                let index = message[4..8].iter_mut().zip((variant + 1).to_le_bytes());
                index.for_each(|(byte, change)| *byte ^= change);
            } else {
                source += variant;
            }
            let source = (Ipv4Addr::from_bits(source), DISCARD_PORT).into();
            self.frame(source, self.gateway.remote(), message)
        };
        Flood::cycling(&self.link, &Vec::from_iter((0..variants).map(frame)))
    }
}

impl fmt::Display for Junk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BadTags => "bad tags",
            Self::UnknownIndices => "unknown indices",
            Self::Replays => "replays",
            Self::BadMac1 => "bad mac1",
            Self::Initiations => "initiations",
            Self::ForgedSources => "forged sources",
        })
    }
}

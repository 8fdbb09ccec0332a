//! The capture protocol: the filter that `capture` sends, and the records that it gets back.
//!
//! Records follow the usual answer. Each is a header and an IP packet. A record without a packet is
//! a heartbeat, sent several times a second so that each side notices when the other has gone.

mod filter;
#[cfg(test)]
mod fuzz;

use std::io::{self, Read, Write};
use std::time::Duration;

pub use filter::Filter;

#[derive(Debug, Default, PartialEq)]
pub struct Record {
    /// Unix time.
    pub at: Duration,
    /// The packets so far that matched the filter, but found the capture queue full.
    pub missed: u64,
    pub is_encrypted: bool,
    pub is_inbound: bool,
    /// The packet was dropped because its source is outside the peer's allowed IPs.
    pub is_source_not_allowed: bool,
    pub packet: Vec<u8>,
}

impl Record {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let words = [self.at.as_nanos() as u64, self.missed];
        out.write_all(words.map(u64::to_le_bytes).as_flattened())?;
        out.write_all(
            &[
                self.is_encrypted,
                self.is_inbound,
                self.is_source_not_allowed,
            ]
            .map(u8::from),
        )?;
        // No frame exceeds 64 KiB.
        out.write_all(&(self.packet.len() as u16).to_le_bytes())?;
        out.write_all(&self.packet)
    }

    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let at = Duration::from_nanos(u64::from_le_bytes(take(input)?));
        let missed = u64::from_le_bytes(take(input)?);
        let [is_encrypted, is_inbound, is_source_not_allowed] = take(input)?.map(|byte| byte != 0);
        let mut packet = vec![0; u16::from_le_bytes(take(input)?).into()];
        input.read_exact(&mut packet)?;
        Ok(Self {
            at,
            missed,
            is_encrypted,
            is_inbound,
            is_source_not_allowed,
            packet,
        })
    }
}

fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

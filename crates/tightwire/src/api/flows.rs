//! An offloaded flow, as `flows` reports it. The field names are JSON keys that users rely on.
//!
//! The gateway answers the request with the number of flows, and then sends a line of JSON for each.
//! So neither side holds the whole text, which is over 100 MB for a full table.

use std::io::{self, BufRead, BufWriter, ErrorKind, Write};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

const BUFFER_BYTES: usize = 64 << 10;

/// `Text` is `&str` in the gateway, which copies no names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow<Text = Box<str>> {
    pub tunnel: Text,
    pub protocol: Protocol,
    /// The flow consists of a peer's encrypted packets.
    pub outer: bool,
    pub original: Direction<Text>,
    pub reply: Direction<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Direction<Text = Box<str>> {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    /// `None` stands for the tunnel's UDP socket.
    pub input: Option<Text>,
    pub output: Option<Text>,
    pub fast: bool,
    /// Why the direction is not fast, as a key of the status's `kernel_packets`.
    pub reason: Option<Text>,
    /// This and `bytes` count only what was offloaded.
    pub packets: u64,
    pub bytes: u64,
}

pub fn write<Text: Serialize>(
    out: impl Write,
    flows: impl IntoIterator<Item = Flow<Text>>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
    for flow in flows {
        serde_json::to_writer(&mut out, &flow)?;
        out.write_all(b"\n")?;
    }
    out.flush()
}

/// Fails unless all `count` flows arrive.
pub fn read(mut input: impl BufRead, count: usize) -> io::Result<Vec<Flow>> {
    let mut line = String::new();
    let next = |_| {
        line.clear();
        match input.read_line(&mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_str(&line)?),
        }
    };
    (0..count).map(next).collect()
}

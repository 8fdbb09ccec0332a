//! Writes the answer to a UAPI `get`.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use tightwire_config as config;
use tightwire_protocol::PrivateKey;

pub struct Device {
    pub private_key: Option<PrivateKey>,
    pub listen_port: u16,
    pub mark: Option<u32>,
    pub peers: Vec<Peer>,
}

pub struct Peer {
    pub settings: config::Peer,
    /// The current endpoint, which differs from the configured one after roaming.
    pub endpoint: Option<SocketAddr>,
    /// Unix time, or zero for never.
    pub latest_handshake: Duration,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

struct Hex<'a>(&'a [u8; 32]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Device {
    pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(key) = &self.private_key {
            writeln!(out, "private_key={}", Hex(key.as_bytes()))?;
        }
        writeln!(out, "listen_port={}", self.listen_port)?;
        if let Some(mark) = self.mark {
            writeln!(out, "fwmark={mark}")?;
        }
        self.peers.iter().try_for_each(|peer| peer.write(out))
    }
}

impl Peer {
    /// A peer that has exchanged no packet yet.
    pub fn idle(settings: config::Peer) -> Self {
        Self {
            endpoint: settings.address(),
            settings,
            latest_handshake: Duration::ZERO,
            rx_bytes: 0,
            tx_bytes: 0,
        }
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (settings, handshake) = (&self.settings, self.latest_handshake);
        writeln!(out, "public_key={}", Hex(settings.public_key.as_bytes()))?;
        if let Some(key) = &settings.preshared_key {
            writeln!(out, "preshared_key={}", Hex(key.as_bytes()))?;
        }
        writeln!(out, "protocol_version=1")?;
        if let Some(endpoint) = self.endpoint {
            writeln!(out, "endpoint={endpoint}")?;
        }
        writeln!(out, "last_handshake_time_sec={}", handshake.as_secs())?;
        writeln!(out, "last_handshake_time_nsec={}", handshake.subsec_nanos())?;
        writeln!(out, "tx_bytes={}", self.tx_bytes)?;
        writeln!(out, "rx_bytes={}", self.rx_bytes)?;
        let keepalive = settings.persistent_keepalive.unwrap_or(0);
        writeln!(out, "persistent_keepalive_interval={keepalive}")?;
        (settings.allowed_ips.iter()).try_for_each(|net| writeln!(out, "allowed_ip={net}"))
    }
}

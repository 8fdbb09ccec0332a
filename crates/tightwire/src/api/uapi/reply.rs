//! Writes the answer to a UAPI `get`.

use std::fmt::{self, Display};
use std::io::{self, Write};

use tightwire_device::{PeerSnapshot, Snapshot};

pub(super) struct Hex<'a>(pub &'a [u8; 32]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

pub(super) fn write(device: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    if let Some(key) = &device.private_key {
        writeln!(out, "private_key={}", Hex(key.as_bytes()))?;
    }
    writeln!(out, "listen_port={}", device.listen_port)?;
    if let Some(mark) = device.mark {
        writeln!(out, "fwmark={mark}")?;
    }
    device
        .peers
        .iter()
        .try_for_each(|peer| write_peer(peer, out))
}

fn write_peer(peer: &PeerSnapshot, out: &mut impl Write) -> io::Result<()> {
    let (settings, handshake) = (&peer.settings, peer.latest_handshake);
    writeln!(out, "public_key={}", Hex(settings.public_key.as_bytes()))?;
    if let Some(key) = &settings.preshared_key {
        writeln!(out, "preshared_key={}", Hex(key.as_bytes()))?;
    }
    writeln!(out, "protocol_version=1")?;
    if let Some(endpoint) = peer.endpoint {
        writeln!(out, "endpoint={endpoint}")?;
    }
    writeln!(out, "last_handshake_time_sec={}", handshake.as_secs())?;
    writeln!(out, "last_handshake_time_nsec={}", handshake.subsec_nanos())?;
    writeln!(out, "tx_bytes={}", peer.tx_bytes)?;
    writeln!(out, "rx_bytes={}", peer.rx_bytes)?;
    let keepalive = settings.persistent_keepalive.unwrap_or(0);
    writeln!(out, "persistent_keepalive_interval={keepalive}")?;
    (settings.allowed_ips.iter()).try_for_each(|net| writeln!(out, "allowed_ip={net}"))
}

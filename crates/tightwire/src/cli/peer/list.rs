//! `peer list`: a line for each peer.

use tightwire_config::Overrides;
use tightwire_sys::clock;

use super::{Tunnel, unstarted};
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{Peer, Status};
use crate::cli::{columns, terminal};
use crate::text::{ago, escape, milliseconds, percentage, size};

const HEADINGS: [&str; 8] = [
    "peer",
    "addresses",
    "endpoint",
    "handshake",
    "received",
    "sent",
    "loss",
    "rtt",
];
const NUMERIC: [&str; 4] = ["received", "sent", "loss", "rtt"];
/// `show` and the JSON have a peer's further prefixes.
const SHOWN_ADDRESSES: usize = 2;

pub fn run(tunnel: &Tunnel, json: bool) -> Result<(), Failure> {
    let peers = fetch(tunnel)?;
    if json {
        return terminal::print_json(&peers);
    }
    let now = clock::wall().as_secs();
    let rows = || peers.iter().map(move |peer| row(peer, now));
    terminal::print_long(|out| columns::write(out, HEADINGS, &NUMERIC, rows))
}

/// The running peers, or else those of the file.
fn fetch(tunnel: &Tunnel) -> Result<Vec<Peer>, Failure> {
    if tunnel.file.is_none()
        && let Some(status) = control_socket::ask::<Status>(&tunnel.name, Request::Peek)?
    {
        return Ok(status.peers);
    }
    let path = tunnel.path()?;
    let config = tightwire_config::load(std::slice::from_ref(&path), &Overrides::default())?;
    terminal::remark(format_args!(
        "these are the peers in {}",
        escape(&path.to_string_lossy())
    ));
    Ok(config
        .tunnels
        .iter()
        .flat_map(|it| &it.peers)
        .map(unstarted)
        .collect())
}

fn row(peer: &Peer, now: u64) -> [String; HEADINGS.len()] {
    let mut addresses = Vec::from_iter(peer.addresses().take(SHOWN_ADDRESSES)).join(",");
    if peer.allowed_ips.len() > SHOWN_ADDRESSES {
        addresses += &format!(",+{}", peer.allowed_ips.len() - SHOWN_ADDRESSES);
    }
    let silence = peer.silent_since.map_or("", |_| ", silent");
    let loss = peer.loss.filter(|it| it.recent_expected > 0);
    [
        Some(escape(peer.title())),
        Some(addresses).filter(|it| !it.is_empty()),
        peer.endpoint.map(|it| it.to_string()),
        Some(ago(peer.latest_handshake, now) + silence),
        Some(size(peer.rx_bytes)),
        Some(size(peer.tx_bytes)),
        loss.map(|it| percentage(it.recent_lost, it.recent_expected)),
        peer.rtt_ms.map(milliseconds),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".into()))
}

//! A peer's paragraph in `show`.

use std::fmt::{self, Display};

use crate::api::status::{Peer, RefusedHandshake};
use crate::text::{ago, duration, escape, list, milliseconds, percentage, size};

pub struct ShownPeer<'a> {
    pub peer: &'a Peer,
    pub refusal: Option<&'a RefusedHandshake>,
    /// Unix time.
    pub now: u64,
}

impl Display for ShownPeer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, refusal, now } = *self;
        write_peer_heading(f, &peer.public_key, peer.name.as_deref())?;
        if let Some(refusal) = refusal {
            let (reason, when) = (&refusal.reason, ago(refusal.latest, now));
            writeln!(f, "  failed handshake: {when}: {reason}")?;
        } else if let Some(since) = peer.silent_since {
            let time = duration(now.saturating_sub(since));
            writeln!(
                f,
                "  does not answer: for {time}, although there is traffic for it"
            )?;
        }
        if let Some(endpoint) = peer.endpoint {
            writeln!(f, "  endpoint: {endpoint}")?;
        }
        writeln!(f, "  allowed ips: {}", list(&peer.allowed_ips))?;
        writeln!(f, "  latest handshake: {}", ago(peer.latest_handshake, now))?;
        let (received, sent) = (size(peer.rx_bytes), size(peer.tx_bytes));
        writeln!(f, "  transfer: {received} received, {sent} sent")?;
        if let Some(time) = peer.rtt_ms {
            writeln!(f, "  round trip: {}", milliseconds(time))?;
        }
        if let Some(loss) = peer.loss.filter(|it| it.recent_expected > 0) {
            let (lost, all) = (loss.recent_lost, loss.recent_expected);
            let share = percentage(lost, all);
            writeln!(
                f,
                "  loss: {share} of its packets in the last minute ({lost} of {all})"
            )?;
        }
        if let Some(seconds) = peer.persistent_keepalive {
            writeln!(f, "  persistent keepalive: every {seconds} s")?;
        }
        if let Some(source) = peer.last_refused_source {
            let count = peer.source_not_allowed;
            writeln!(
                f,
                "  refused for their source: {count}, the last from {source}; \
                 if that is this peer's, add it to `allowed_ips`"
            )?;
        }
        Ok(())
    }
}

pub fn write_peer_heading(f: &mut fmt::Formatter, key: &str, name: Option<&str>) -> fmt::Result {
    match name {
        Some(name) => writeln!(f, "peer: {key} ({})", escape(name)),
        None => writeln!(f, "peer: {key}"),
    }
}

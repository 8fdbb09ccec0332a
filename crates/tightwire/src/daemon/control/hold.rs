//! Holds a tunnel's traffic while its hooks take their firewall rules down and put them up again.

use std::time::Duration;

use tightwire_dataplane::TunnelId;
use tightwire_protocol::Instant;
use tightwire_sys::clock;

use super::{Control, find};

/// A `PostUp` hook may be waiting for the tunnel, as it may at a start.
const MAX_HOLD: Duration = Duration::from_secs(10);

pub(super) struct Hold {
    tunnel: TunnelId,
    until: Instant,
}

impl Control {
    /// The ports serve all tunnels, so the others take the kernel path meanwhile.
    pub fn hold_traffic(&mut self, id: TunnelId) {
        (self.monitor).close_ports(&mut self.tunnels, &mut self.shared);
        if let Some(tunnel) = find(&mut self.tunnels, id) {
            tunnel.sockets.set_paused(true, id, &self.shared);
        }
        let until = clock::now() + MAX_HOLD;
        self.hold = Some(Hold { tunnel: id, until });
    }

    pub fn release_traffic(&mut self) {
        let Some(hold) = self.hold.take() else {
            return;
        };
        if let Some(tunnel) = find(&mut self.tunnels, hold.tunnel) {
            // The waiting packets have passed netfilter while the rules were absent.
            tunnel.sockets.discard_waiting();
            tunnel.sockets.set_paused(false, hold.tunnel, &self.shared);
        }
        self.open_ports();
    }

    pub(super) fn release_overdue_traffic(&mut self) {
        if self
            .hold
            .as_ref()
            .is_some_and(|it| clock::now() >= it.until)
        {
            let seconds = MAX_HOLD.as_secs();
            tracing::warn!(
                "the hooks still run after {seconds} s, so traffic flows again meanwhile"
            );
            self.release_traffic();
        }
    }
}

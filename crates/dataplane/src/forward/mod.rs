//! Where a packet goes, and whether it may stay on the fast path.
//!
//! The control thread builds immutable tables from what Linux tells it. `verdict.rs` has every
//! decision that is made with them, for the lanes and for `explain` alike.

mod routes;
mod table;
mod verdict;

use std::mem;
use std::sync::Arc;

use tightwire_packet::PrefixTable;
use tightwire_protocol::PeerId;

pub use routes::{Routes, Shard};
pub use table::{
    Forwarding, ForwardingTable, Multipath, NeighbourUse, NextHop, Path, PeerPath, PortRoute,
    Target,
};
pub use verdict::{Fallback, Forwarder, Verdict};

use crate::TunnelId;
use crate::flow::{FlowTable, SharedFlows};

/// The default is that of a removed tunnel, which allows nothing.
#[derive(Clone, Default)]
pub(crate) struct TunnelSettings {
    pub mtu: u16,
    pub clamp_mss: bool,
    pub allowed_ips: Arc<PrefixTable<PeerId>>,
}

/// A lane's references to the current tables. The setters return the old table, so that the
/// control thread can free it.
#[derive(Clone)]
pub(crate) struct Tables {
    forwarding: Arc<ForwardingTable>,
    tunnels: Vec<TunnelSettings>,
    has_large_allowed_ips: bool,
    flows: SharedFlows,
}

impl Tables {
    pub fn new(tunnels: Vec<TunnelSettings>, flows: SharedFlows) -> Self {
        Self {
            flows,
            forwarding: Arc::default(),
            has_large_allowed_ips: any_is_large(&tunnels),
            tunnels,
        }
    }

    #[inline(always)]
    pub fn forwarding(&self) -> &ForwardingTable {
        &self.forwarding
    }

    /// `None` until the first flow has been offloaded.
    #[inline(always)]
    pub fn flows(&self) -> Option<&FlowTable> {
        self.flows.get()
    }

    #[inline(always)]
    pub fn tunnel(&self, tunnel: TunnelId) -> &TunnelSettings {
        &self.tunnels[usize::from(tunnel.0)]
    }

    /// Whether any tunnel has so many allowed IPs that a batch gains by prefetching them.
    #[inline(always)]
    pub fn has_large_allowed_ips(&self) -> bool {
        self.has_large_allowed_ips
    }

    #[must_use]
    pub fn set_forwarding(&mut self, table: Arc<ForwardingTable>) -> Arc<ForwardingTable> {
        mem::replace(&mut self.forwarding, table)
    }

    #[must_use]
    pub fn edit_tunnel(
        &mut self,
        tunnel: TunnelId,
        edit: impl FnOnce(&mut TunnelSettings),
    ) -> TunnelSettings {
        let old = self.tunnel(tunnel).clone();
        edit(&mut self.tunnels[usize::from(tunnel.0)]);
        self.has_large_allowed_ips = any_is_large(&self.tunnels);
        old
    }
}

fn any_is_large(tunnels: &[TunnelSettings]) -> bool {
    tunnels.iter().any(|it| it.allowed_ips.is_large())
}

//! Tells the fast path which netfilter and tc hooks to respect, or warns of those that it skips.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;

use tightwire_config::Dataplane;
use tightwire_host::firewall::{FilterHook, Place, Watch};
use tightwire_io::{FastPath, UdpGro};
use tightwire_sys::Error;

use crate::text::list;

pub struct Firewall {
    /// Absent without ports, because Linux then sees every packet.
    watch: Option<Watch>,
    pub udp_gro: Arc<UdpGro>,
    is_bypassed: bool,
    /// The hooks that `firewall = "bypass"` ignores.
    skipped: Vec<FilterHook>,
    /// The hooks that have been warned of, each with whether it does NAT.
    warned_of: BTreeSet<(String, bool)>,
}

impl Firewall {
    pub fn watch(dataplane: &Dataplane, waker: Waker) -> Result<Self, Error> {
        let watch = (!dataplane.ports.is_empty()).then(|| Watch::start(waker));
        Ok(Self {
            watch: watch.transpose()?,
            udp_gro: Arc::default(),
            is_bypassed: dataplane.bypass_firewall,
            skipped: Vec::new(),
            warned_of: BTreeSet::new(),
        })
    }

    pub fn is_bypassed(&self) -> bool {
        self.is_bypassed
    }

    pub fn catch_up(&self) {
        self.watch.iter().for_each(Watch::catch_up);
    }

    /// Returns whether the firewall has changed.
    pub fn poll(&mut self, fast_path: &mut FastPath) -> bool {
        let Some(hooks) = self.watch.as_ref().and_then(Watch::take_update) else {
            return false;
        };
        self.udp_gro.set_hooks(&hooks);
        if self.is_bypassed {
            self.skipped = hooks;
        } else {
            fast_path.filters.hooks = hooks;
        }
        true
    }

    /// Warns of hooks that are newly skipped. `is_on_fast_path` takes an interface index, and
    /// `has_bridge` tells whether the fast path crosses a bridge.
    pub fn warn_of_skipped(&mut self, is_on_fast_path: impl Fn(u32) -> bool, has_bridge: bool) {
        let relevant = self.skipped.iter().filter(|it| match it.place {
            Place::Ingress(ifindex) | Place::Egress(ifindex) => is_on_fast_path(ifindex),
            Place::BridgeInput | Place::BridgeOutput => has_bridge,
            Place::BridgeForward => false,
            Place::Everywhere => true,
        });
        let relevant: BTreeSet<_> = relevant.map(|it| (it.what.clone(), it.is_nat)).collect();
        let new = || relevant.difference(&self.warned_of);
        if new().next().is_some() {
            tracing::warn!(
                "with firewall = \"bypass\" the fast path skips {}",
                list(new().map(|(what, _)| what))
            );
        }
        let nat: Vec<_> = new()
            .filter_map(|(what, is_nat)| is_nat.then_some(what))
            .collect();
        if !nat.is_empty() {
            tracing::warn!(
                "NAT IS SKIPPED: the fast path forwards packets untranslated past {}, and that breaks \
                 their connections; use firewall = \"respect\"",
                list(nat)
            );
        }
        self.warned_of = relevant;
    }
}

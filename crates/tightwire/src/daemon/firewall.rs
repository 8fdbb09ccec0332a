//! Follows the host's firewall, to respect it or to say what is skipped.

use std::collections::BTreeSet;
use std::task::Waker;

use tightwire_config::Dataplane;
use tightwire_host::firewall::{FilterHook, Place, Watch};
use tightwire_io::FastPath;
use tightwire_sys::Error;

use crate::cli::terminal::list;

pub struct Firewall {
    /// Without ports, Linux sees every packet anyway.
    watch: Option<Watch>,
    is_bypassed: bool,
    /// Empty unless it is bypassed.
    skipped: Vec<FilterHook>,
    /// What the last warning named, each with whether it is NAT.
    told: BTreeSet<(String, bool)>,
}

impl Firewall {
    pub fn watch(dataplane: &Dataplane, waker: Waker) -> Result<Self, Error> {
        let watch = (!dataplane.ports.is_empty()).then(|| Watch::start(waker));
        Ok(Self {
            watch: watch.transpose()?,
            is_bypassed: dataplane.bypass_firewall,
            skipped: Vec::new(),
            told: BTreeSet::new(),
        })
    }

    pub fn catch_up(&self) {
        self.watch.iter().for_each(Watch::catch_up);
    }

    /// Returns whether anything has changed.
    pub fn take_news(&mut self, fast_path: &mut FastPath) -> bool {
        let Some(obstacles) = self.watch.as_ref().and_then(Watch::take_news) else {
            return false;
        };
        if self.is_bypassed {
            self.skipped = obstacles;
        } else {
            fast_path.filters.obstacles = obstacles;
        }
        true
    }

    /// Warns of what is newly skipped. `is_passed` tells the devices on the fast path's way.
    pub fn warn_of_skipped(&mut self, is_passed: impl Fn(u32) -> bool) {
        let met = self.skipped.iter().filter(|it| match it.place {
            Place::Ingress(device) | Place::Egress(device) => is_passed(device),
            Place::Everywhere => true,
        });
        let met: BTreeSet<_> = met.map(|it| (it.what.clone(), it.is_nat)).collect();
        let new = || met.difference(&self.told);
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
        self.told = met;
    }
}

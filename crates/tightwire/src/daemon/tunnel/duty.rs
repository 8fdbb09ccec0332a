//! Whether a tunnel is to carry traffic: as a member of a multipath link while its peer answers,
//! and as one of several machines while it has the floating address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use tightwire_host::provision;
use tightwire_protocol::Sources;
use tightwire_sys::clock;

use super::Tunnel;
use crate::api::status::Liveness;

pub struct Duty {
    has_carrier: bool,
    /// `None` until the host's addresses are known.
    is_standby: Option<bool>,
}

impl Duty {
    /// A member starts without a carrier.
    pub fn new(is_multipath: bool) -> Self {
        Self {
            has_carrier: !is_multipath,
            is_standby: None,
        }
    }
}

impl Tunnel {
    pub fn is_standby(&self) -> bool {
        self.duty.is_standby == Some(true)
    }

    /// Only a member of a multipath link knows.
    pub fn liveness(&self) -> Option<Liveness> {
        self.is_multipath().then_some(match self.duty.has_carrier {
            true => Liveness::Alive,
            false => Liveness::Dead,
        })
    }

    /// `local` has the host's usable addresses.
    pub fn follow_addresses(&mut self, local: &BTreeSet<IpAddr>) {
        let (name, sources) = (&self.name, &self.file.settings.source_addresses);
        let absent = sources.iter().find(|address| !local.contains(address));
        self.protocol.set_standby(clock::now(), absent.is_some());
        match (self.duty.is_standby.replace(absent.is_some()), absent) {
            (None | Some(false), Some(address)) => {
                tracing::info!("{name} stands by, and is silent until this host has {address}");
            }
            (Some(true), None) => tracing::info!("{name} takes over, and calls its peers"),
            _ => {}
        }
    }

    /// To be called before the file's peers are applied, so that a standby never calls them.
    pub(super) fn follow_duties(&mut self, local: &BTreeSet<IpAddr>) {
        let sources = Sources::new(&self.file.settings.source_addresses);
        self.descriptors.keep_source(sources != Sources::default());
        self.routes.pin(sources);
        self.protocol.set_sources(sources);
        if self.duty.is_standby.is_some() {
            self.follow_addresses(local);
        } else if !self.file.settings.source_addresses.is_empty() {
            self.protocol.set_standby(clock::now(), true);
        }
        self.protocol.watch_peers(clock::now(), self.is_multipath());
    }

    pub(super) fn follow_liveness(&mut self) {
        let is_alive = !self.is_multipath() || self.protocol.has_live_peer();
        if self.duty.has_carrier == is_alive {
            return;
        }
        let name = &self.name;
        match provision::set_carrier(name, self.identity.device, is_alive) {
            Err(error) => return tracing::warn!("{}", error.to_line()),
            Ok(()) if is_alive => tracing::info!("{name} is alive, and takes its share of flows"),
            Ok(()) if self.is_standby() => {}
            Ok(()) => tracing::warn!("{name} is dead, and takes no flows until its peer answers"),
        }
        self.duty.has_carrier = is_alive;
    }
}

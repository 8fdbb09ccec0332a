//! Whether a tunnel should carry traffic: as a multipath member while its peer answers, and as one
//! of an active/standby pair while the host has the floating address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use tightwire_config as config;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The host's addresses are not known yet.
    Unknown,
    Active,
    Standby,
}

pub struct Failover {
    role: Role,
    host_addresses: Option<Arc<BTreeSet<IpAddr>>>,
    has_carrier: bool,
}

impl Failover {
    /// A multipath member starts without a carrier.
    pub fn new(file: &config::Tunnel) -> Self {
        Self {
            role: Role::Unknown,
            host_addresses: None,
            has_carrier: !file.multipath,
        }
    }

    pub fn is_standby(&self) -> bool {
        self.role == Role::Standby
    }

    pub fn has_carrier(&self) -> bool {
        self.has_carrier
    }

    /// The carrier is as an earlier process has left it.
    pub fn adopt_carrier(&mut self, has_carrier: bool) {
        self.has_carrier = has_carrier;
    }

    pub fn set_host_addresses(&mut self, addresses: Arc<BTreeSet<IpAddr>>) {
        self.host_addresses = Some(addresses);
    }

    /// Returns whether the tunnel must be silent, because the host may lack a source address.
    pub fn update_role(&mut self, file: &config::Tunnel) -> bool {
        let (name, sources) = (&file.name, &file.source_addresses);
        let Some(addresses) = &self.host_addresses else {
            return !sources.is_empty();
        };
        let missing = sources.iter().find(|source| !addresses.contains(source));
        match (self.role, missing) {
            (Role::Unknown | Role::Active, Some(address)) => {
                tracing::info!("{name} stands by, and is silent until this host has {address}");
            }
            (Role::Standby, None) => tracing::info!("{name} takes over, and calls its peers"),
            _ => {}
        }
        self.role = missing.map_or(Role::Active, |_| Role::Standby);
        self.is_standby()
    }

    pub fn handle_carrier(&mut self, name: &str, has_carrier: bool) {
        self.has_carrier = has_carrier;
        if has_carrier {
            tracing::info!("{name} is alive, and takes its share of flows");
        } else if !self.is_standby() {
            tracing::warn!("{name} is dead, and takes no flows until its peer answers");
        }
    }
}

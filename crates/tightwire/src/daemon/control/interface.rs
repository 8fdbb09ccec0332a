//! A tunnel's network interface with its addresses, routes, rules and leak guards: sets them up,
//! changes them, and restores what Linux or another program removes.

use std::net::SocketAddr;
use std::sync::Arc;

use tightwire_config::{self as config, Format};
use tightwire_dataplane::TunnelId;
use tightwire_device::{Device, NameAnswer};
use tightwire_host::Tun;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision::{self, Installed, LeakProtection, Plan};
use tightwire_io::udp::Listener;
use tightwire_sys::Error;

use crate::daemon::supervisor::{ManagedTunnel, WgQuickDown};

pub struct Interface {
    pub index: u32,
    pub mtu: u16,
    /// Someone has deleted the interface, and the supervisor has been told.
    pub is_deleted: bool,
    /// The peers' endpoints at the start, from whose routes the MTU was chosen.
    first_endpoints: Vec<SocketAddr>,
    /// What an earlier program has set up, until the host follows the file that was edited since.
    outdated_plan: Option<Plan>,
    leak_protection: LeakProtection,
    wg_quick_down: Arc<WgQuickDown>,
}

impl Interface {
    pub fn create(
        managed: &ManagedTunnel,
        listener: &Listener,
        answers: &[(TunnelId, NameAnswer)],
    ) -> Result<(Self, Tun), Error> {
        let (file, mut netlink) = (&managed.file, Netlink::open()?);
        let answers = answers.iter().filter(|(id, _)| *id == managed.id);
        let resolved = answers.filter_map(|(_, it)| it.addresses.as_ref().ok()?.first().copied());
        let endpoints = file.peers.iter().filter_map(config::Peer::address);
        let plan = plan(file, listener.port, endpoints.chain(resolved).collect());
        let created = provision::apply(&mut netlink, &plan, listener.lane.readers())?;
        let interface = Self {
            index: created.index,
            mtu: created.mtu,
            is_deleted: false,
            leak_protection: LeakProtection::of(&mut netlink, &plan)?,
            first_endpoints: plan.endpoints,
            outdated_plan: None,
            wg_quick_down: Arc::clone(&managed.wg_quick_down),
        };
        Ok((interface, created.tun))
    }

    /// Takes over the interface that an earlier program has set up by the `old` plan. It changes
    /// nothing on the host.
    pub fn inherit(managed: &ManagedTunnel, index: u32, mtu: u16, old: Plan) -> Self {
        let leak_protection = Netlink::open().and_then(|mut it| LeakProtection::of(&mut it, &old));
        let is_current = old == plan(&managed.file, old.listen_port, old.endpoints.clone());
        Self {
            index,
            mtu,
            is_deleted: false,
            first_endpoints: old.endpoints.clone(),
            outdated_plan: (!is_current).then_some(old),
            leak_protection: leak_protection.inspect_err(warn).unwrap_or_default(),
            wg_quick_down: Arc::clone(&managed.wg_quick_down),
        }
    }

    pub fn is_outdated(&self) -> bool {
        self.outdated_plan.is_some()
    }

    /// What is set up on the host. It is computed on demand, because it repeats every prefix.
    pub fn plan(&self, device: &Device) -> Plan {
        let (file, listen_port) = (&device.file().settings, device.identity().listen_port);
        match self.outdated_plan.clone() {
            Some(old) => Plan { listen_port, ..old },
            None => plan(file, listen_port, self.first_endpoints.clone()),
        }
    }

    /// Changes the host from the device's file to `file`, or fails and leaves it as it was. Even
    /// with an unchanged file, this restores what the host has lost, unless `is_one_peer`.
    pub fn change(
        &mut self,
        device: &Device,
        tun: &Tun,
        file: &config::Tunnel,
        new_port: Option<u16>,
        is_one_peer: bool,
    ) -> Result<(), Error> {
        let old = self.plan(device);
        let new = plan(
            file,
            new_port.unwrap_or(old.listen_port),
            old.endpoints.clone(),
        );
        if is_one_peer && provision::change_routes(self.index, &old, &new) {
            return Ok(());
        }
        provision::change(tun, self.index, &old, &new)?;
        self.outdated_plan = None;
        let leak_protection =
            Netlink::open().and_then(|mut netlink| LeakProtection::of(&mut netlink, &new));
        self.leak_protection = leak_protection.inspect_err(warn).unwrap_or_default();
        Ok(())
    }

    /// Adds the interface's addresses, routes and rules again. Returns whether that worked.
    pub fn restore_routes(&self, device: &Device) -> bool {
        let connect =
            |mut netlink| provision::connect(&mut netlink, &self.plan(device), self.index);
        Netlink::open().and_then(connect).inspect_err(warn).is_ok()
    }

    /// Adds the leak guards and rules that are not `present`. Returns whether all are there now.
    pub fn restore_leak_protection(
        &self,
        device: &Device,
        netlink: &mut Netlink,
        present: &Installed,
    ) -> bool {
        // `wg-quick down` deletes a tunnel's rules until they stay away, so the repair must wait.
        if self.wg_quick_down.is_running() {
            return false;
        }
        let restored = self
            .leak_protection
            .restore(netlink, &self.plan(device), present);
        if let Ok(true) = restored {
            tracing::warn!(target: "recurring",
                "{}: a leak guard or routing rule was deleted, and is back; stop the program that \
                 deletes them, since packets can leak until each repair",
                device.name()
            );
        }
        restored.inspect_err(warn).is_ok()
    }
}

/// `endpoints` serve only to choose the MTU.
pub fn plan(file: &config::Tunnel, listen_port: u16, endpoints: Vec<SocketAddr>) -> Plan {
    let routes: Vec<_> = file.routes().collect();
    let full_tunnel = (routes.iter()).filter(|(_, prefix)| file.table.is_full_tunnel(*prefix));
    Plan {
        name: file.name.clone(),
        addresses: file.addresses.clone(),
        mtu: file.mtu,
        endpoints,
        listen_port,
        mark: file.mark(),
        full_tunnel: full_tunnel.copied().collect(),
        routes,
        leak_guard: file.leak_guard,
        guard_prefixes: file.guard_prefixes.clone(),
        multipath: file.multipath,
        shields_addresses: file.format == Format::WgQuick,
    }
}

fn warn(error: &Error) {
    tracing::warn!("{}", error.to_line());
}

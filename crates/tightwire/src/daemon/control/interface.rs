//! A tunnel's network interface with its addresses, routes, rules and leak guards: sets them up,
//! changes them, and restores what Linux or another program removes. An interface that is moved to
//! another namespace loses its addresses and routes, and only the guards and rules here are kept up.

use std::net::SocketAddr;
use std::sync::Arc;

use tightwire_config::{self as config, Format};
use tightwire_dataplane::TunnelId;
use tightwire_device::{Device, NameAnswer, has_file};
use tightwire_host::Tun;
use tightwire_host::netlink::{Link, Netlink};
use tightwire_host::provision::{self, Installed, LeakProtection, MovedDevice, Plan};
use tightwire_io::udp::Listener;
use tightwire_sys::{Context, Error};

use crate::daemon::supervisor::{ManagedTunnel, WgQuickDown};

/// No interface has this index.
pub const NO_INDEX: u32 = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Here,
    /// The interface is in another namespace. It has no place while Linux does not say where.
    Moved(Option<MovedDevice>),
    Deleted {
        is_reported: bool,
    },
}

pub struct Interface {
    /// [`NO_INDEX`] once the interface has been moved.
    pub index: u32,
    pub mtu: u16,
    pub presence: Presence,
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
        let mut plan = plan(file, listener.port, endpoints.chain(resolved).collect());
        // A controller has set the MTU of a device that has outlived a crash, and may not do so again.
        if !has_file(file) {
            plan.mtu = Link::named(&file.name).and_then(|it| it.mtu.try_into().ok());
        }
        let created = provision::apply(&mut netlink, &plan, listener.lane.readers())?;
        let interface = Self {
            index: created.index,
            mtu: created.mtu,
            presence: Presence::Here,
            leak_protection: LeakProtection::of(&mut netlink, &plan)?,
            first_endpoints: plan.endpoints,
            outdated_plan: None,
            wg_quick_down: Arc::clone(&managed.wg_quick_down),
        };
        Ok((interface, created.tun))
    }

    /// Takes over the interface that an earlier program has set up by the `old` plan. It changes
    /// nothing on the host.
    pub fn inherit(
        managed: &ManagedTunnel,
        (index, moved): (u32, Option<MovedDevice>),
        mtu: u16,
        old: Plan,
    ) -> Self {
        let mut interface = Self {
            index,
            mtu,
            presence: match index {
                NO_INDEX => Presence::Moved(moved),
                _ => Presence::Here,
            },
            first_endpoints: old.endpoints.clone(),
            outdated_plan: None,
            leak_protection: LeakProtection::default(),
            wg_quick_down: Arc::clone(&managed.wg_quick_down),
        };
        interface.note_leak_protection(&old);
        let is_current = old == interface.plan_of(&managed.file, old.listen_port);
        interface.outdated_plan = (!is_current).then_some(old);
        interface
    }

    pub fn is_moved(&self) -> bool {
        matches!(self.presence, Presence::Moved(_))
    }

    pub fn moved_device(&self) -> Option<MovedDevice> {
        match self.presence {
            Presence::Moved(device) => device,
            _ => None,
        }
    }

    /// The packets that Linux has dropped because the lanes did not read them in time.
    pub fn drops(&self, name: &str) -> Result<u64, Error> {
        let mut netlink = Netlink::open()?;
        let link = match self.presence {
            Presence::Here => netlink.link_named(name),
            Presence::Moved(Some(device)) => device.link(&mut netlink),
            _ => Ok(None),
        };
        let link = link.to(format_args!("read the counters of {name}"))?;
        Ok(link.map_or(0, |link| link.tx_dropped))
    }

    pub fn is_outdated(&self) -> bool {
        self.outdated_plan.is_some()
    }

    /// What is set up on the host. It is computed on demand, because it repeats every prefix.
    pub fn plan(&self, device: &Device) -> Plan {
        let (file, listen_port) = (&device.file().settings, device.identity().listen_port);
        match self.outdated_plan.clone() {
            Some(old) => Plan { listen_port, ..old },
            None => self.plan_of(file, listen_port),
        }
    }

    fn plan_of(&self, file: &config::Tunnel, listen_port: u16) -> Plan {
        let mut plan = plan(file, listen_port, self.first_endpoints.clone());
        // A full tunnel's table has neither a route nor a guard then, and so needs no rules.
        if self.is_moved() && !plan.leak_guard {
            plan.full_tunnel.clear();
        }
        plan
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
        let new = self.plan_of(file, new_port.unwrap_or(old.listen_port));
        if self.is_moved() {
            provision::change_guards(tun, &old, &new)?;
        } else if is_one_peer && provision::change_routes(self.index, &old, &new) {
            return Ok(());
        } else {
            provision::change(tun, self.index, &old, &new)?;
        }
        self.outdated_plan = None;
        self.note_leak_protection(&new);
        Ok(())
    }

    fn note_leak_protection(&mut self, plan: &Plan) {
        let installed = Netlink::open().and_then(|mut it| LeakProtection::of(&mut it, plan));
        self.leak_protection = installed.inspect_err(warn).unwrap_or_default();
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

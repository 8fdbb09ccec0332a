//! The control thread's side of the ports: which path each has, and the XDP program's maps.

mod setup;

use std::collections::BTreeSet;
use std::net::IpAddr;

use tightwire_engine::geometry::MAX_FRAME_LEN;
use tightwire_engine::{ArenaId, PortId, TunnelId};
use tightwire_packet::ethernet;

use crate::netlink::Link;
use crate::routing::{Exit, Limits, View};
use crate::xdp::{Attachment, PortSettings, Program, RpFilter, XdpError};
use crate::xsk::Shape;
use crate::{Mode, sysctl};

/// Dropping it leaves all traffic to Linux.
pub struct FastPath {
    /// Absent if no port has sockets.
    program: Option<Program>,
    ports: Vec<Port>,
}

struct Port {
    status: PortStatus,
    device: u32,
    sockets: Option<Sockets>,
}

struct Sockets {
    _attachment: Attachment,
    id: PortId,
    shape: Shape,
    /// Why the mode is not the best one.
    reason: Option<String>,
    /// The one that it transmits from.
    arena: ArenaId,
    /// What the program has been told.
    settings: Option<PortSettings>,
}

#[derive(Clone, Debug)]
pub struct PortStatus {
    pub name: String,
    /// `None` is the kernel path.
    pub mode: Option<Mode>,
    /// Why it has no better path.
    pub reason: Option<String>,
    pub queues: u32,
    /// Names its queues in the lane's counters.
    pub id: Option<PortId>,
}

impl FastPath {
    /// In the order of the configuration.
    pub fn ports(&self) -> impl Iterator<Item = &PortStatus> {
        self.ports.iter().map(|port| &port.status)
    }

    pub fn add_tunnel(&mut self, id: TunnelId, device: u32, port: u16) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|program| program.add_tunnel(id.0, device, port))
    }

    pub fn remove_tunnel(&mut self, device: u32, port: u16) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|program| program.remove_tunnel(device, port))
    }

    pub fn follow_addresses(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|program| program.set_local_addresses(addresses))
    }

    /// Tells the program what has changed about the ports, and returns those that can send. A port
    /// takes no frames before the first call.
    pub fn follow_ports(&mut self, view: &View) -> Vec<Exit> {
        let Some(program) = &mut self.program else {
            return Vec::new();
        };
        self.ports
            .iter_mut()
            .filter_map(|port| port.follow(program, view))
            .collect()
    }
}

impl Port {
    fn follow(&mut self, program: &mut Program, view: &View) -> Option<Exit> {
        let sockets = self.sockets.as_mut()?;
        let link = view.link(self.device);
        let exit = match link {
            Some(link) => sockets.follow(program, view, link),
            None => Err("the device is gone; restart once it is back".into()),
        };
        let (mode, reason) = match &exit {
            Ok(_) if link.is_some_and(|link| !sockets.shape.holds(link.mtu)) => {
                let reason = "its MTU has outgrown the frames, so long packets are lost; restart";
                (Some(sockets.shape.mode), Some(reason.into()))
            }
            Ok(_) => (Some(sockets.shape.mode), sockets.reason.clone()),
            Err(reason) => {
                if sockets.settings.is_some() && program.remove_port(self.device).is_ok() {
                    sockets.settings = None;
                }
                (None, Some(reason.clone()))
            }
        };
        let has_changed = (mode, &reason) != (self.status.mode, &self.status.reason);
        (self.status.mode, self.status.reason) = (mode, reason);
        if has_changed {
            self.status.log();
        }
        exit.ok().flatten()
    }
}

impl Sockets {
    /// Gives no exit while the link is down, and a reason if the port must take the kernel path.
    fn follow(
        &mut self,
        program: &mut Program,
        view: &View,
        link: &Link,
    ) -> Result<Option<Exit>, String> {
        let mac = suitable_mac(link, &view.links)?;
        let mut own = view
            .addresses
            .iter()
            .filter(|address| address.device == link.index);
        let has_ipv4 = own.any(|address| address.net.addr().is_ipv4());
        let settings = PortSettings {
            slot: self.id.0.into(),
            mac,
            // ice spreads a frame above the MTU over two of ours, and only the first has a tag.
            max_frame: MAX_FRAME_LEN.min(link.mtu as usize + ethernet::HEADER_LEN) as u16,
            rp_filter: match sysctl::rp_filter(&link.name) {
                // Linux is strict on a device without an address.
                RpFilter::Loose if !has_ipv4 => RpFilter::Strict,
                filter => filter,
            },
        };
        if self.settings != Some(settings) {
            program
                .set_port(link.index, settings)
                .map_err(|error| error.to_string())?;
            self.settings = Some(settings);
        }
        let limits = |mtu: u32, ttl| Limits {
            mtu: mtu.try_into().unwrap_or(u16::MAX),
            ttl,
        };
        let ipv6_mtu = sysctl::ipv6_mtu(&link.name).unwrap_or(link.mtu);
        Ok(link.is_up.then(|| Exit {
            device: link.index,
            port: self.id,
            arena: self.arena,
            mac,
            ipv4: limits(link.mtu, sysctl::default_ttl()),
            ipv6: limits(ipv6_mtu, sysctl::hop_limit(&link.name)),
        }))
    }
}

impl PortStatus {
    fn log(&self) {
        let Self { name, queues, .. } = self;
        let reason = self
            .reason
            .as_ref()
            .map_or(String::new(), |why| format!(" ({why})"));
        match self.mode {
            Some(mode) => tracing::info!("port {name}: {mode} mode, queues: {queues}{reason}"),
            None => tracing::warn!("port {name}: kernel path{reason}"),
        }
    }
}

/// The port's MAC, or why frames that have it may be meant for another device.
fn suitable_mac(link: &Link, all: &[Link]) -> Result<[u8; 6], String> {
    if link.master.is_some() {
        return Err(
            "it belongs to a bridge, bond or VRF, which the fast path does not serve".into(),
        );
    }
    if all
        .iter()
        .any(|upper| upper.shares_mac_of == Some(link.index))
    {
        return Err(
            "it carries a VLAN or ipvlan device, which the fast path does not serve".into(),
        );
    }
    link.mac
        .ok_or_else(|| "it is not an Ethernet device".into())
}

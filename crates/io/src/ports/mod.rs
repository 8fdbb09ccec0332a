//! Works out what each port can accelerate: which frames XDP takes, which devices a lane can send
//! on, and why other traffic takes the kernel path.

pub(crate) mod ambiguity;
mod filters;
mod stack;

use std::collections::{BTreeMap, BTreeSet};

use tightwire_host::netlink::{Address, ForeignUppers, Link, LinkKind};
use tightwire_host::routing::{EgressDevice, EgressDevices, Limits, View};
use tightwire_host::{ethtool, sysctl};
use tightwire_offload::{self as offload, Role};
use tightwire_packet::ethernet;

use crate::Mode;
use crate::binding::BoundNic;
use crate::xdp::{InterfaceSettings, Interfaces, Plain, RpFilter};
pub use filters::Filters;
pub(crate) use stack::{Port, nics_beneath};
use stack::{Stack, vlans_on};

const SENDS_GSO: &str = "batches leave by GSO, which is faster on veth";
const NO_CARRIER: &str = "the link has no carrier, so it passes no packets";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortStatus {
    pub name: String,
    /// `None` is the kernel path.
    pub mode: Option<Mode>,
    /// Why the port has no better path, for all packets or for some.
    pub reason: Option<String>,
    /// The port takes the kernel path because that is faster.
    pub prefers_kernel_path: bool,
    /// The number of receive queues on all the port's NICs.
    pub queues: u32,
    pub nics: Vec<String>,
}

impl PortStatus {
    pub(crate) fn log(&self) {
        let Self { name, queues, .. } = self;
        let reason = (self.reason.as_ref()).map_or(String::new(), |why| format!(" ({why})"));
        match self.mode {
            Some(mode) => tracing::info!("port {name}: {mode} mode, queues: {queues}{reason}"),
            None if self.prefers_kernel_path => tracing::info!("port {name}: kernel path{reason}"),
            None => tracing::warn!("port {name}: kernel path{reason}"),
        }
    }
}

/// Collects the paths of the ports that are added to it.
pub struct PortPaths<'a> {
    view: &'a View,
    foreign: &'a ForeignUppers,
    bound: &'a [BoundNic],
    filters: &'a Filters,
    pub interfaces: Interfaces,
    pub egress_devices: EgressDevices,
    /// The devices on which flows may be offloaded.
    pub offload_devices: BTreeMap<u32, offload::Device>,
    /// The devices that the fast path's packets pass.
    pub layers: BTreeSet<u32>,
}

impl<'a> PortPaths<'a> {
    pub fn new(
        view: &'a View,
        foreign: &'a ForeignUppers,
        bound: &'a [BoundNic],
        filters: &'a Filters,
    ) -> Self {
        let (interfaces, egress_devices, offload_devices, layers) = Default::default();
        Self {
            view,
            foreign,
            bound,
            filters,
            interfaces,
            egress_devices,
            offload_devices,
            layers,
        }
    }

    /// `tunnels` has the interface index of each tunnel.
    pub(crate) fn add_port(&mut self, name: &str, tunnels: &[u32]) -> PortStatus {
        let port = Port::find(&self.view.links, name);
        let mut reasons = Vec::from_iter(port.refusal.clone());
        let mut modes = Vec::new();
        for nic in &port.nics {
            let bound = self.bound(nic);
            let sockets = bound.and_then(BoundNic::working_sockets);
            modes.extend(sockets.map(|it| it.settings.mode));
            let reason = match bound {
                Some(bound) => stall(bound).or_else(|| bound.reason.clone()),
                None if nic.is_up => Some("the NIC's queues are being bound".into()),
                None => Some("the link is down".into()),
            };
            let hidden_tags = self.hides_tags(&port.stacks[0], nic);
            let gso = bound.filter(|it| it.sends_gso && it.stalled_queue().is_none());
            let no_carrier = (bound.is_some() && !nic.has_carrier).then(|| NO_CARRIER.into());
            let notes = [
                no_carrier,
                reason,
                gso.map(|_| SENDS_GSO.into()),
                hidden_tags,
            ];
            reasons.extend(
                notes
                    .into_iter()
                    .flatten()
                    .map(|why| match nic.name == name {
                        true => why,
                        false => format!("{}: {why}", nic.name.escape_debug()),
                    }),
            );
        }
        if !modes.is_empty() {
            let shared = |stack: &Stack| ambiguity::shared_mac(self.foreign, stack.device);
            reasons.extend(port.stacks.iter().find_map(shared));
            reasons.extend(self.filters.reason(&port.stacks, tunnels));
        }
        for stack in &port.stacks {
            self.add_interfaces(stack, &port.nics);
            self.add_egress_device(stack);
            self.add_offload_device(stack);
            self.layers.extend(stack.layers());
        }

        let is_blocked = port.stacks.iter().all(|stack| self.filters.block(stack));
        let mode = modes.into_iter().max_by_key(|&mode| mode == Mode::Copy);
        let is_left = |nic: &&Link| self.bound(nic).is_some_and(|it| it.prefers_kernel_path);
        let prefers_kernel_path = !port.nics.is_empty() && port.nics.iter().all(is_left);
        let nics = port.nics.iter().map(|nic| nic.name.clone());
        let mut nics: Vec<_> = nics.collect();
        if nics.is_empty() {
            nics.push(name.into());
        }
        PortStatus {
            name: name.into(),
            mode: mode.filter(|_| !is_blocked),
            reason: Some(reasons.join("; ")).filter(|all| !all.is_empty()),
            prefers_kernel_path,
            queues: nics.iter().map(|nic| ethtool::queues(nic).receive).sum(),
            nics,
        }
    }

    fn bound(&self, nic: &Link) -> Option<&'a BoundNic> {
        self.bound.iter().find(|it| it.plan.device == nic.index)
    }

    fn hides_tags(&self, stack: &Stack, nic: &Link) -> Option<String> {
        let driver = &self.bound(nic).filter(|it| it.sockets.is_some())?.driver;
        ambiguity::hidden_tags(&self.view.links, self.foreign, stack, nic, driver)
            .map(|it| it.reason)
    }

    fn add_interfaces(&mut self, stack: &Stack, nics: &[&Link]) {
        let is_the_ports = |nic: &&Link| nics.iter().any(|it| it.index == nic.index);
        for nic in stack.active_nics().filter(is_the_ports) {
            let sockets = self.bound(nic).and_then(BoundNic::working_sockets);
            let Some((sockets, mac)) = sockets.zip(stack.device.mac) else {
                continue;
            };
            let may_hide_tags = stack.vlan.is_none() && self.hides_tags(stack, nic).is_some();
            let vlans = vlans_on(&self.view.links, stack.base);
            let is_filtered = self.filters.sees_ingress(stack)
                || may_hide_tags && self.filters.sees_ingress_on(vlans);
            let is_shared = ambiguity::shared_mac(self.foreign, stack.device).is_some();
            let header = ethernet::HEADER_LEN + stack.vlan.map_or(0, |_| ethernet::TAG_LEN);
            let settings = InterfaceSettings {
                nic_index: sockets.id.0,
                device: if may_hide_tags { 0 } else { stack.device.index },
                mac,
                is_virtual: self.bound(nic).is_some_and(|it| it.driver.is_virtual()),
                // ice splits a frame above the MTU over two UMEM frames, of which one is tagged.
                max_frame: sockets
                    .settings
                    .longest_frame()
                    .min(nic.mtu as usize + header) as u16,
                rp_filter: self.rp_filter(stack.device),
                plain: match (may_hide_tags || is_shared, is_filtered) {
                    (true, _) => Plain::None,
                    // This spares the program a route lookup for each packet.
                    (_, true) if self.filters.prefixes().is_empty() => Plain::None,
                    (_, true) => Plain::Bypassing,
                    _ => Plain::All,
                },
                forwards_ipv6: sysctl::forwards_ipv6(&stack.device.name),
                // Whether a message may skip the firewall is known only after decryption.
                takes_sealed: !is_filtered || !self.filters.prefixes().is_empty(),
                // A permit is for one input device, and with stripped VLAN tags XDP cannot tell that.
                offloads: !may_hide_tags && self.filters.let_ingress_offload(stack),
            };
            self.interfaces.insert((nic.index, stack.vlan), settings);
        }
    }

    /// Call this after the stack's interfaces and its egress device have been added.
    fn add_offload_device(&mut self, stack: &Stack) {
        let Link { index, name, .. } = stack.device;
        let mut interfaces = stack
            .active_nics()
            .filter_map(|nic| self.interfaces.get(&(nic.index, stack.vlan)));
        let takes_messages = interfaces.any(|it| it.offloads);
        let sends =
            self.egress_devices.contains_key(index) && self.filters.let_egress_offload(stack);
        let role = Role::Port {
            takes_plaintext: takes_messages
                && ambiguity::shared_mac(self.foreign, stack.device).is_none(),
            takes_messages,
            sends,
        };
        if takes_messages || sends {
            let name = name.clone();
            self.offload_devices
                .insert(*index, offload::Device { name, role });
        }
    }

    fn rp_filter(&self, device: &Link) -> RpFilter {
        let mut addresses = self.view.addresses.iter();
        let has_ipv4 = |it: &Address| it.device == device.index && it.net.addr().is_ipv4();
        match sysctl::rp_filter(&device.name) {
            // Linux is strict on a device without an address.
            RpFilter::Loose if !addresses.any(has_ipv4) => RpFilter::Strict,
            filter => filter,
        }
    }

    /// A lane sends on a bond only if all active members have sockets, or some would idle.
    fn add_egress_device(&mut self, stack: &Stack) {
        // Without a carrier, frames would wait in a zero-copy ring and count as sent.
        let nics = stack.active_nics().filter(|nic| nic.has_carrier);
        let sockets = nics.map(|nic| self.bound(nic)?.working_sockets());
        let ports: Option<Vec<_>> = sockets.map(|it| Some(it?.id)).collect();
        let Link { name, mtu, mac, .. } = stack.device;
        let Some((ports, mac)) = ports.filter(|all| !all.is_empty()).zip(*mac) else {
            return;
        };
        let limits = |mtu: u32, ttl| Limits {
            mtu: mtu.try_into().unwrap_or(u16::MAX),
            ttl,
        };
        let egress = EgressDevice {
            ports,
            by_ports: matches!(stack.base.kind, LinkKind::Bond { by_ports: true, .. }),
            vlan: stack.vlan,
            mac,
            ipv4: limits(*mtu, sysctl::default_ttl()),
            ipv6: limits(
                sysctl::ipv6_mtu(name).unwrap_or(*mtu),
                sysctl::hop_limit(name),
            ),
            is_filtered: self.filters.sees_egress(stack),
        };
        self.egress_devices.insert(stack.device.index, egress);
    }
}

fn stall(nic: &BoundNic) -> Option<String> {
    Some(format!(
        "the transmit ring of queue {} has stopped draining, so packets take the kernel path until \
         it moves again; look at `dmesg` and at the other end of the link",
        nic.stalled_queue()?
    ))
}

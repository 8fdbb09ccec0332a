//! Works out what each port can do now: which frames to take, where to send, and why no more.

mod ambiguity;
mod forecast;

use std::collections::{BTreeMap, BTreeSet};

use tightwire_host::netlink::{Elsewhere, Link, LinkKind};
use tightwire_host::routing::{Exit, Exits, Limits, View};
use tightwire_host::{ethtool, sysctl};
use tightwire_packet::ethernet;

use super::bind::Bound;
use super::stack::{Port, Stack, vlans_on};
use super::{Filters, PortStatus};
use crate::Mode;
use crate::xdp::{InterfaceSettings, Plain, RpFilter};

const TRAINS: &str = "runs of packets leave by GSO, which is faster there";
const NO_CARRIER: &str = "it has no carrier, so it passes no packets";

/// By NIC and VLAN.
pub type Interfaces = BTreeMap<(u32, Option<u16>), InterfaceSettings>;

pub struct Survey<'a> {
    view: &'a View,
    elsewhere: &'a Elsewhere,
    bound: &'a [Bound],
    filters: &'a Filters,
    pub interfaces: Interfaces,
    pub exits: Exits,
    /// All devices on the fast path's way.
    pub layers: BTreeSet<u32>,
}

impl<'a> Survey<'a> {
    pub fn new(
        view: &'a View,
        elsewhere: &'a Elsewhere,
        bound: &'a [Bound],
        filters: &'a Filters,
    ) -> Self {
        let (interfaces, exits, layers) = Default::default();
        Self {
            view,
            elsewhere,
            bound,
            filters,
            interfaces,
            exits,
            layers,
        }
    }

    /// `tunnels` has their devices.
    pub(crate) fn add_port(&mut self, name: &str, tunnels: &[u32]) -> PortStatus {
        let port = Port::find(&self.view.links, name);
        let mut reasons = Vec::from_iter(port.refusal.clone());
        let mut modes = Vec::new();
        for nic in &port.nics {
            let bound = self.bound(nic);
            modes.extend(
                bound
                    .and_then(Bound::working_sockets)
                    .map(|it| it.shape.mode),
            );
            let reason = match bound {
                Some(bound) => stall(bound).or_else(|| bound.reason.clone()),
                None if nic.is_up => Some("its queues are being bound".into()),
                None => Some("it is down".into()),
            };
            let hidden_tags = self.hides_tags(&port.stacks[0], nic);
            let trains = bound
                .filter(|it| it.sends_trains && it.stalled_queue().is_none())
                .map(|_| TRAINS.into());
            let no_carrier = (bound.is_some() && !nic.has_carrier).then(|| NO_CARRIER.into());
            let told = [no_carrier, reason, trains, hidden_tags]
                .into_iter()
                .flatten();
            reasons.extend(told.map(|why| {
                if nic.name == name {
                    why
                } else {
                    format!("{}: {why}", nic.name.escape_debug())
                }
            }));
        }
        if !modes.is_empty() {
            let shared = |stack: &Stack| ambiguity::shared_mac(self.elsewhere, stack.device);
            reasons.extend(port.stacks.iter().find_map(shared));
            reasons.extend(self.filters.reason(&port.stacks, tunnels));
        }
        for stack in &port.stacks {
            self.add_interfaces(stack, &port.nics);
            self.add_exit(stack);
            self.layers.extend(stack.layers());
        }

        let is_blocked = port.stacks.iter().all(|stack| self.filters.block(stack));
        let mode = modes.into_iter().max_by_key(|&mode| mode == Mode::Copy);
        let is_left = |nic: &&Link| self.bound(nic).is_some_and(|it| it.is_left_to_linux);
        let is_left_to_linux = !port.nics.is_empty() && port.nics.iter().all(is_left);
        let nics = port.nics.iter().map(|nic| nic.name.clone());
        let mut nics: Vec<_> = nics.collect();
        if nics.is_empty() {
            nics.push(name.into());
        }
        PortStatus {
            name: name.into(),
            mode: mode.filter(|_| !is_blocked),
            reason: Some(reasons.join("; ")).filter(|all| !all.is_empty()),
            is_left_to_linux,
            queues: nics.iter().map(|nic| ethtool::receive_queues(nic)).sum(),
            nics,
        }
    }

    fn bound(&self, nic: &Link) -> Option<&'a Bound> {
        self.bound.iter().find(|it| it.plan.device == nic.index)
    }

    fn hides_tags(&self, stack: &Stack, nic: &Link) -> Option<String> {
        let driver = &self.bound(nic).filter(|it| it.sockets.is_some())?.driver;
        ambiguity::hidden_tags(&self.view.links, self.elsewhere, stack, nic, driver)
            .map(|it| it.reason)
    }

    fn add_interfaces(&mut self, stack: &Stack, nics: &[&Link]) {
        let is_the_ports = |nic: &&Link| nics.iter().any(|it| it.index == nic.index);
        for nic in stack.active_nics().filter(is_the_ports) {
            let sockets = self.bound(nic).and_then(Bound::working_sockets);
            let Some((sockets, mac)) = sockets.zip(stack.device.mac) else {
                continue;
            };
            let is_unsure = stack.vlan.is_none() && self.hides_tags(stack, nic).is_some();
            let is_watched = self.filters.watch_arriving(stack)
                || is_unsure
                    && self
                        .filters
                        .watch_arriving_on(vlans_on(&self.view.links, stack.base));
            let is_shared = ambiguity::shared_mac(self.elsewhere, stack.device).is_some();
            let header = ethernet::HEADER_LEN + stack.vlan.map_or(0, |_| ethernet::TAG_LEN);
            let settings = InterfaceSettings {
                slot: sockets.id.0,
                device: if is_unsure { 0 } else { stack.device.index },
                mac,
                is_virtual: self.bound(nic).is_some_and(|it| it.driver.is_virtual()),
                // ice spreads a frame above the MTU over two of ours, and only the first has a tag.
                max_frame: sockets.shape.longest_frame().min(nic.mtu as usize + header) as u16,
                rp_filter: self.rp_filter(stack.device),
                plain: match (is_unsure || is_shared, is_watched) {
                    (true, _) => Plain::None,
                    // This spares the program a route lookup for each packet.
                    (_, true) if self.filters.prefixes().is_empty() => Plain::None,
                    (_, true) => Plain::Bypassing,
                    _ => Plain::All,
                },
                forwards_ipv6: sysctl::forwards_ipv6(&stack.device.name),
                // Whether a message may skip the firewall shows only once it is open.
                takes_sealed: !is_watched || !self.filters.prefixes().is_empty(),
            };
            self.interfaces.insert((nic.index, stack.vlan), settings);
        }
    }

    fn rp_filter(&self, device: &Link) -> RpFilter {
        let mut own = self
            .view
            .addresses
            .iter()
            .filter(|it| it.device == device.index);
        match sysctl::rp_filter(&device.name) {
            // Linux is strict on a device without an address.
            RpFilter::Loose if !own.any(|it| it.net.addr().is_ipv4()) => RpFilter::Strict,
            filter => filter,
        }
    }

    /// A bond is none unless all its active members have sockets: the others would idle.
    fn add_exit(&mut self, stack: &Stack) {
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
        let exit = Exit {
            ports,
            by_ports: matches!(stack.base.kind, LinkKind::Bond { by_ports: true, .. }),
            vlan: stack.vlan,
            mac,
            ipv4: limits(*mtu, sysctl::default_ttl()),
            ipv6: limits(
                sysctl::ipv6_mtu(name).unwrap_or(*mtu),
                sysctl::hop_limit(name),
            ),
            is_filtered: self.filters.watch_leaving(stack),
        };
        self.exits.insert(stack.device.index, exit);
    }
}

fn stall(nic: &Bound) -> Option<String> {
    Some(format!(
        "the transmit ring of queue {} has stopped draining, so packets take the kernel path until \
         it moves again; look at `dmesg` and at the other end of the link",
        nic.stalled_queue()?
    ))
}

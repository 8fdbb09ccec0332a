//! Decides which packets the firewall must see. Any hook on a packet's path counts. If all of them
//! allow offload, the packet's flow may yet skip them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;
use tightwire_host::firewall::{FilterHook, Place};
use tightwire_host::netlink::Link;
use tightwire_packet::PrefixTable;

use super::reasons::first_few;
use super::stack::{Port, Stack};

pub struct Filters {
    /// The hooks that the fast path must not skip.
    pub hooks: Vec<FilterHook>,
    /// If this is false, the hooks are ignored and their list stays empty.
    are_respected: bool,
    prefixes: Vec<IpNet>,
    bypass: Arc<PrefixTable<()>>,
}

impl Filters {
    /// A packet between two of `prefixes` may skip every hook.
    pub fn new(are_respected: bool, prefixes: Vec<IpNet>) -> Self {
        Self {
            hooks: Vec::new(),
            are_respected,
            bypass: Arc::new(prefixes.iter().map(|&net| (net, ())).collect()),
            prefixes,
        }
    }

    pub fn bypass(&self) -> Arc<PrefixTable<()>> {
        Arc::clone(&self.bypass)
    }

    /// Whether a hook sees the packets that are forwarded into or out of this tunnel's device.
    pub fn sees_tunnel(&self, device: u32) -> bool {
        self.any(|place| is_on_tunnel(place, device))
    }

    /// Whether the host has rules or conntrack, and no host-wide hook that offload cannot judge.
    pub fn allow_offload(&self) -> bool {
        self.hooks.iter().any(|it| it.allows_offload)
            && !self.any_opaque(|place| place == Place::Everywhere)
    }

    pub fn let_tunnel_offload(&self, device: u32) -> bool {
        self.allow_offload() && !self.any_opaque(|place| is_on_tunnel(place, device))
    }

    pub(super) fn let_ingress_offload(&self, stack: &Stack) -> bool {
        self.allow_offload() && !self.any_opaque(|place| is_on_ingress(place, stack))
    }

    pub(super) fn let_egress_offload(&self, stack: &Stack) -> bool {
        self.allow_offload() && !self.any_opaque(|place| is_on_egress(place, stack))
    }

    pub(crate) fn are_never_skipped(&self) -> bool {
        self.are_respected && self.prefixes.is_empty()
    }

    pub(crate) fn prefixes(&self) -> &[IpNet] {
        &self.prefixes
    }

    pub(super) fn sees_ingress(&self, stack: &Stack) -> bool {
        self.any(|place| is_on_ingress(place, stack))
    }

    pub(super) fn sees_ingress_on<'a>(&self, mut links: impl Iterator<Item = &'a Link>) -> bool {
        links.any(|link| self.any(|place| place == Place::Ingress(link.index)))
    }

    pub(super) fn sees_egress(&self, stack: &Stack) -> bool {
        self.any(|place| is_on_egress(place, stack))
    }

    /// Whether a hook is met only by the frames that a bridge sends to this stack's member.
    pub(super) fn sees_member_egress(&self, stack: &Stack) -> bool {
        self.any(|place| stack.lower_layers().any(|it| place == Place::Egress(it)))
    }

    /// Whether the hooks leave the fast path no packet in either direction on this device.
    pub(super) fn block(&self, stack: &Stack) -> bool {
        self.prefixes.is_empty()
            && (self.sees_ingress(stack) && !self.let_ingress_offload(stack))
            && (self.sees_egress(stack) && !self.let_egress_offload(stack))
    }

    /// Returns the hooks that the named ports' packets pass. `tunnels` has the tunnels' devices.
    pub fn met_by(
        &self,
        links: &BTreeMap<u32, Link>,
        ports: &[String],
        tunnels: &[u32],
    ) -> Vec<&FilterHook> {
        let stacks = ports.iter().flat_map(|name| Port::find(links, name).stacks);
        self.met(&Vec::from_iter(stacks), tunnels)
    }

    fn met(&self, stacks: &[Stack], tunnels: &[u32]) -> Vec<&FilterHook> {
        let is_met = |it: &&FilterHook| {
            is_on_port(it.place, stacks) || tunnels.iter().any(|&at| is_on_tunnel(it.place, at))
        };
        self.hooks.iter().filter(is_met).collect()
    }

    /// Names the hooks that force some of a port's packets onto the kernel path.
    pub(super) fn reason(&self, stacks: &[Stack], tunnels: &[u32]) -> Option<String> {
        let met = self.met(stacks, tunnels).into_iter();
        let met = met.filter(|it| !(it.allows_offload && self.allow_offload()));
        let mut met: Vec<_> = met.map(|it| &*it.what).collect();
        met.sort_unstable();
        met.dedup();
        if met.is_empty() {
            return None;
        }
        let names = first_few(&met);
        let on_port = self.any_opaque(|place| is_on_port(place, stacks));
        let packets = if on_port { "packets" } else { "inner packets" };
        let which = match self.prefixes.is_empty() {
            true => "",
            false => " outside `bypass_prefixes`",
        };
        Some(format!(
            "{packets}{which} take the kernel path because of {names}"
        ))
    }

    /// Whether a hook is met whose effect on a flow cannot be judged.
    fn any_opaque(&self, is_met: impl Fn(Place) -> bool) -> bool {
        (self.hooks.iter()).any(|hook| !hook.allows_offload && is_met(hook.place))
    }

    fn any(&self, is_met: impl Fn(Place) -> bool) -> bool {
        self.hooks.iter().any(|hook| is_met(hook.place))
    }
}

fn is_on_tunnel(place: Place, tunnel: u32) -> bool {
    match place {
        Place::Everywhere => true,
        Place::Ingress(device) | Place::Egress(device) => device == tunnel,
        Place::BridgeInput | Place::BridgeOutput | Place::BridgeForward => false,
    }
}

fn is_on_port(place: Place, stacks: &[Stack]) -> bool {
    (stacks.iter()).any(|stack| is_on_ingress(place, stack) || is_on_egress(place, stack))
}

fn is_on_ingress(place: Place, stack: &Stack) -> bool {
    match place {
        Place::Everywhere => true,
        Place::Ingress(device) => stack.layers().any(|it| it == device),
        Place::BridgeInput => stack.bridged.is_some(),
        Place::Egress(_) | Place::BridgeOutput | Place::BridgeForward => false,
    }
}

fn is_on_egress(place: Place, stack: &Stack) -> bool {
    match place {
        Place::Everywhere => true,
        Place::Egress(device) => stack.layers().any(|it| it == device),
        Place::BridgeOutput => stack.bridged.is_some(),
        Place::Ingress(_) | Place::BridgeInput | Place::BridgeForward => false,
    }
}

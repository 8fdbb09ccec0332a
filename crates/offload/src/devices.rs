//! The devices between which flows may be offloaded, and a sample's path among them.

use std::collections::BTreeMap;

use tightwire_dataplane::{Egress, Sender, TunnelId};
use tightwire_packet::ethernet::Mac;

use crate::{Sample, SlowReason};

/// By interface index. Empty if the host has no use for offload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices(pub BTreeMap<u32, Device>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    pub role: Role,
    /// The device is a bridge, or a VLAN on one.
    pub is_bridged: bool,
}

/// A flag is false if the lanes lack the device, or if a hook that cannot be judged is in the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Tunnel {
        id: TunnelId,
        listen_port: u16,
        /// The fwmark of its UDP sockets.
        mark: u32,
        forwards: bool,
    },
    /// A port, or a VLAN, bond or bridge above it.
    Port {
        takes_plaintext: bool,
        takes_messages: bool,
        sends: bool,
    },
}

/// The way that one direction of a flow takes through the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub input: Option<u32>,
    pub output: Option<u32>,
    pub mac: Mac,
    pub dscp: u8,
}

impl Path {
    pub fn is_outer(&self) -> bool {
        self.input.is_none() || self.output.is_none()
    }

    /// The likely path of the answers.
    pub fn reversed(&self) -> Self {
        Self {
            input: self.output,
            output: self.input,
            ..*self
        }
    }
}

/// Who checks a direction's permit.
pub(crate) enum Gate {
    /// The XDP program, on this input device.
    Xdp(u32),
    Lanes(Sender, Egress),
}

impl Devices {
    pub(crate) fn path(&self, sample: &Sample) -> Result<Path, SlowReason> {
        let role = |index: Option<u32>| index.map(|it| self.role(it));
        let (is_allowed, is_from_port, is_to_port) = match (role(sample.input), role(sample.output))
        {
            (None, Some(Some(Role::Tunnel { .. }))) => return Err(SlowReason::Local),
            (None, Some(Some(Role::Port { sends, .. }))) => (sends, false, true),
            (Some(Some(Role::Port { takes_messages, .. })), None) => (takes_messages, false, false),
            (Some(Some(from)), Some(Some(to))) => {
                let is_port = |role| matches!(role, Role::Port { .. });
                let is_allowed = from.passes_in() && to.passes_out();
                (
                    is_allowed && !(is_port(from) && is_port(to)),
                    is_port(from),
                    is_port(to),
                )
            }
            _ => (false, false, false),
        };
        is_allowed.then_some(()).ok_or(SlowReason::Device)?;
        Ok(Path {
            input: sample.input,
            output: sample.output,
            mac: if is_to_port {
                sample.mac
            } else {
                Mac::default()
            },
            // Only XDP skips the route lookup, so only its permits depend on the DSCP.
            dscp: if is_from_port { sample.dscp } else { 0 },
        })
    }

    /// `path` is one that [`Self::path`] has returned.
    pub(crate) fn gate(&self, path: &Path) -> Gate {
        let sender = match (path.input, self.tunnel(path.input)) {
            (_, Some(id)) => Sender::Peer(id),
            (Some(port), None) => return Gate::Xdp(port),
            (None, None) => Sender::Lanes,
        };
        let neighbour = Egress::neighbour(path.output.unwrap_or_default(), path.mac);
        Gate::Lanes(
            sender,
            self.tunnel(path.output).map_or(neighbour, Egress::tunnel),
        )
    }

    pub(crate) fn tunnel(&self, index: Option<u32>) -> Option<TunnelId> {
        match self.role(index?)? {
            Role::Tunnel { id, .. } => Some(id),
            Role::Port { .. } => None,
        }
    }

    /// The index of the device of the tunnel that listens on `port`.
    pub(crate) fn listener(&self, port: u16) -> Option<u32> {
        let listens =
            |role| matches!(role, Role::Tunnel { listen_port, .. } if listen_port == port);
        Some(*self.0.iter().find(|it| listens(it.1.role))?.0)
    }

    pub(crate) fn mark(&self, tunnel: u32) -> u32 {
        match self.role(tunnel) {
            Some(Role::Tunnel { mark, .. }) => mark,
            _ => 0,
        }
    }

    pub(crate) fn for_rules(&self, index: Option<u32>) -> Option<tightwire_ruleset::Device<'_>> {
        let device = self.0.get(&index?);
        Some(tightwire_ruleset::Device {
            index: index?,
            name: device.map_or("", |it| &it.name),
            is_bridged: device.is_some_and(|it| it.is_bridged),
        })
    }

    pub fn role(&self, index: u32) -> Option<Role> {
        self.0.get(&index).map(|it| it.role)
    }
}

impl Role {
    /// Whether plaintext that arrives on the device may be offloaded.
    pub fn passes_in(self) -> bool {
        match self {
            Self::Tunnel { forwards, .. } => forwards,
            Self::Port {
                takes_plaintext, ..
            } => takes_plaintext,
        }
    }

    /// Whether packets that leave by the device may be offloaded.
    pub fn passes_out(self) -> bool {
        match self {
            Self::Tunnel { forwards, .. } => forwards,
            Self::Port { sends, .. } => sends,
        }
    }
}

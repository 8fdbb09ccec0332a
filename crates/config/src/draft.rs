//! A parser's output for one file: well-formed values, not yet checked against each other.

use std::hash::Hash;
use std::net::IpAddr;

use ipnet::IpNet;
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::memory::Budget;
use crate::source::{Place, Source};
use crate::{
    Cpus, Dns, Endpoint, Error, Format, Hooks, Interrupts, Metrics, Table, Threading, XdpMode,
};

/// A value and where it was written.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a, T> {
    pub(crate) value: T,
    pub(crate) place: Place<'a>,
}

impl<'a> Place<'a> {
    pub(crate) fn holding<T>(self, value: T) -> Placed<'a, T> {
        Placed { value, place: self }
    }
}

pub(crate) type List<'a, T> = Vec<Placed<'a, T>>;

pub(crate) fn add_item<'a, T: Eq + Hash>(
    list: &mut List<'a, T>,
    item: Placed<'a, T>,
    budget: &Budget,
) -> Result<(), Error> {
    budget.grow_set(list, |it| &it.value)?;
    list.push(item);
    Ok(())
}

pub(crate) struct Draft<'a> {
    pub(crate) tunnel: Option<TunnelDraft<'a>>,
    pub(crate) dataplane: Option<Placed<'a, DataplaneDraft<'a>>>,
    pub(crate) metrics: Option<Placed<'a, Metrics>>,
}

pub(crate) struct TunnelDraft<'a> {
    pub(crate) source: &'a Source,
    /// The place of the `[interface]` header.
    pub(crate) place: Place<'a>,
    pub(crate) name: Option<Placed<'a, String>>,
    pub(crate) private_key: Option<PrivateKey>,
    pub(crate) listen_port: Option<Placed<'a, u16>>,
    pub(crate) addresses: List<'a, IpNet>,
    pub(crate) mtu: Option<Placed<'a, u16>>,
    pub(crate) table: Table,
    pub(crate) fwmark: Option<Placed<'a, u32>>,
    pub(crate) leak_guard: bool,
    pub(crate) guard_prefixes: List<'a, IpNet>,
    pub(crate) clamp_mss: bool,
    pub(crate) multipath: Option<Placed<'a, bool>>,
    pub(crate) source_addresses: List<'a, IpAddr>,
    pub(crate) hooks: Hooks,
    pub(crate) dns: Dns,
    pub(crate) save_config: bool,
    pub(crate) peers: Vec<PeerDraft<'a>>,
}

impl TunnelDraft<'_> {
    pub(crate) fn is_multipath(&self) -> bool {
        self.multipath.is_some_and(|it| it.value)
    }

    pub(crate) fn prefix_count(&self) -> usize {
        self.peers.iter().map(|peer| peer.allowed_ips.len()).sum()
    }

    /// Picks the wording that suits this file's format.
    pub(crate) fn wording(&self, toml: &'static str, wg_quick: &'static str) -> &'static str {
        match self.source.format() {
            Format::Toml => toml,
            Format::WgQuick => wg_quick,
        }
    }
}

pub(crate) struct PeerDraft<'a> {
    pub(crate) name: Option<Placed<'a, String>>,
    pub(crate) public_key: Placed<'a, PublicKey>,
    pub(crate) preshared_key: Option<PresharedKey>,
    pub(crate) endpoint: Option<Placed<'a, Endpoint>>,
    pub(crate) allowed_ips: List<'a, IpNet>,
    pub(crate) persistent_keepalive: Option<u16>,
}

#[derive(Default)]
pub(crate) struct DataplaneDraft<'a> {
    /// May contain `auto`.
    pub(crate) ports: List<'a, String>,
    pub(crate) threading: Threading,
    pub(crate) lanes: Option<Placed<'a, usize>>,
    pub(crate) cpus: Option<Placed<'a, Cpus>>,
    pub(crate) busy_poll: bool,
    pub(crate) interrupts: Option<Placed<'a, Interrupts>>,
    pub(crate) xdp: Option<Placed<'a, XdpMode>>,
    pub(crate) bypass_firewall: bool,
    pub(crate) bypass_prefixes: List<'a, IpNet>,
}

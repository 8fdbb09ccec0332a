//! The NICs that a gateway can be tested on: veth anywhere, and emulated ones in a guest.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use netlink_packet_route::RouteNetlinkMessage::SetLink;
use netlink_packet_route::link::LinkAttribute;
use tightwire_host::netlink::Netlink;

use super::{Cabling, Link, Namespace, Veth, link_message};
use crate::guest::{Cable, CableKind};
use crate::{Guest, wait_for};

/// The gateway's end of a cable.
#[derive(Clone, Copy, Debug)]
pub enum Nic {
    /// The guest's emulated model, or a veth outside the guest.
    Usual {
        queues: u32,
    },
    Veth(Veth),
    /// A virtio-net whose far end has the default offloads. It and the NICs below need a guest.
    Virtio,
    /// A virtio-net with two queues and without zero-copy.
    CopyOnly,
    /// A virtio-net without indirect descriptors.
    NoIndirect,
    /// A virtio-net whose link transmits only 4 Mbit/s.
    Slow,
    /// VMware's NIC. Its driver decides on the number of queues.
    Vmxnet3,
}

impl Nic {
    pub const USUAL: Self = Self::Usual { queues: 1 };
    /// The descriptors that an emulated NIC's receive queues start with.
    pub const RING: u32 = 256;

    /// A veth without offloads.
    pub const fn veth(queues: u32) -> Self {
        Self::Veth(Veth {
            queues,
            ..Veth::WIRE
        })
    }

    pub fn queues(self) -> u32 {
        match self {
            Self::Usual { queues } | Self::Veth(Veth { queues, .. }) => queues,
            Self::CopyOnly => 2,
            Self::Virtio | Self::NoIndirect | Self::Slow | Self::Vmxnet3 => 1,
        }
    }

    /// The path that `show` should report for this NIC.
    pub fn best_path(self) -> &'static str {
        let is_able = matches!(self, Self::Usual { .. } | Self::Virtio | Self::Slow);
        match is_able && Guest::current().is_some_and(|guest| guest.zero_copy) {
            true => "zero-copy",
            false => "copy",
        }
    }
}

impl Cabling for Nic {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        let kind = match *self {
            Self::Veth(veth) => return veth.connect(ends),
            Self::Usual { queues } if Guest::current().is_none() => {
                return Self::veth(queues).connect(ends);
            }
            Self::Usual { .. } => CableKind::Usual,
            Self::Virtio => CableKind::Virtio,
            Self::CopyOnly => CableKind::CopyOnly,
            Self::NoIndirect => CableKind::NoIndirect,
            Self::Slow => CableKind::Slow,
            Self::Vmxnet3 => CableKind::Vmxnet3,
        };
        let guest = Guest::current().context("this NIC needs a guest; use `cargo xtask vm`")?;
        let suits = |cable: &&Cable| (cable.kind, cable.queues) == (kind, self.queues());
        let cables: Vec<_> = guest.cables.iter().filter(suits).collect();
        wait_for(&format!("a free cable for {self:?}"), || {
            take(&cables, ends)
        })?;

        let [far, port] = ends.map(|(namespace, name)| namespace.link(name));
        let links = [far?, port?];
        // A driver starts with no more queues than there are CPUs. vmxnet3 cannot change them.
        if kind != CableKind::Vmxnet3 {
            links[1].set_channels(self.queues())?;
        }
        links[1].set_receive_ring(Self::RING)?;
        // With this offload, a virtio-net that lacks or loses zero-copy is left to Linux. It is set
        // either way, since an earlier test may have changed it.
        let merges = kind == CableKind::Usual && self.best_path() == "zero-copy";
        links[1].set_features(&[("rx-gro-hw", merges)])?;
        if self.queues() > 1 {
            spread_udp_by_port(&links[1])?;
        }
        links.iter().try_for_each(Link::set_up)?;
        links.iter().try_for_each(Link::wait_until_usable)?;
        Ok(links)
    }
}

/// igb hashes only the addresses by default. virtio-net refuses this, but its tap hashes ports.
fn spread_udp_by_port(link: &Link) -> Result<()> {
    ["udp4", "udp6"].into_iter().try_for_each(|flow| {
        let arguments = ["-N", &link.name, "rx-flow-hash", flow, "sdfn"];
        link.namespace.run("ethtool", arguments).map(drop)
    })
}

/// Moves the ends of a free cable into their namespaces. When a namespace ends, Linux returns its
/// NICs to the guest's initial namespace, which frees the cable.
fn take(cables: &[&Cable], ends: [(&Namespace, &str); 2]) -> Result<Option<()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let mut netlink = Netlink::open()?;
    let links = netlink.links()?;
    let index = |mac| Some(links.iter().find(|link| link.mac == Some(mac))?.index);
    let both = |cable: &&Cable| Some([index(cable.far)?, index(cable.port)?]);
    let Some(indices) = cables.iter().find_map(both) else {
        return Ok(None);
    };
    for (index, (namespace, name)) in indices.into_iter().zip(ends) {
        let mut change = link_message([
            LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
            LinkAttribute::IfName(name.into()),
            // An earlier test may have changed the MTU.
            LinkAttribute::Mtu(1500),
        ]);
        change.header.index = index;
        (netlink.request(SetLink(change), 0))
            .with_context(|| format!("cannot move the NIC that is to be {name}"))?;
    }
    Ok(Some(()))
}

/// Moves a NIC from the caller's namespace into `namespace`. Linux returns a physical NIC when that
/// namespace ends. Only an unused NIC is taken, so that a typing error cuts nobody off.
pub fn borrow_nic(namespace: &Namespace, name: &str) -> Result<Link> {
    let mut netlink = Netlink::open()?;
    let nic = netlink.link_named(name)?;
    let nic = nic.with_context(|| format!("there is no NIC {name}; `ip link` lists them"))?;
    let has_address = netlink.addresses()?.iter().any(|it| it.device == nic.index);
    ensure!(
        !nic.is_up && !has_address && nic.master.is_none(),
        "{name} may be in use; if it is not, take it down, out of any bridge or bond, \
             and remove its addresses"
    );
    let mut change = link_message([LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd())]);
    change.header.index = nic.index;
    (netlink.request(SetLink(change), 0))
        .with_context(|| format!("cannot move {name} into a namespace"))?;
    namespace.link(&nic.name)
}

/// Makes a busy receive queue wait for `pause` between NAPI polls. Zero turns this off.
pub fn defer_receiving(link: &Link, pause: Duration) -> Result<()> {
    // Only a sysfs that is mounted from within the namespace shows its devices.
    let script = r#"mount -t sysfs sysfs /sys && cd "/sys/class/net/$0" &&
                        echo $1 >gro_flush_timeout && echo $2 >napi_defer_hard_irqs"#;
    let values = [pause.as_nanos(), (!pause.is_zero()).into()].map(|it| it.to_string());
    let arguments = [
        "--mount", "sh", "-c", script, &link.name, &values[0], &values[1],
    ];
    let outcome = link.namespace.run("unshare", arguments)?.success();
    (outcome.map(drop)).with_context(|| format!("cannot defer receiving on {}", link.name))
}

//! Lowers a virtio_net's MTU for the moment that detaching its XDP program takes.
//!
//! Before Linux 6.3, virtio_net accepts a jumbo MTU while it has a program, but refuses to detach
//! the program at that MTU. Linux then shows no program, while the driver goes on running it and
//! drops every jumbo frame, even after the gateway has stopped.

use aya::util::KernelVersion;
use tightwire_sys::{Context, Error};

use super::{Driver, VIRTIO};
use crate::netlink::{Link, Netlink};

/// The largest MTU that `virtnet_xdp_set` accepts with pages of 4 KiB.
const DETACH_MTU: u32 = 4064;
const FIXED_SINCE: KernelVersion = KernelVersion::new(6, 3, 0);

/// Restores the MTUs when it is dropped.
#[must_use = "dropping this value restores the MTU"]
pub struct LoweredMtu {
    nic: Link,
    /// The jumbo devices that are stacked on others, lowest first. Linux lowers the MTU of a VLAN
    /// or macvlan along with the NIC's, but does not raise it again.
    stacked: Vec<Link>,
}

impl LoweredMtu {
    /// Returns `None` if the device can detach its program as it is.
    pub fn for_detaching(device: u32) -> Option<Self> {
        if KernelVersion::current().is_ok_and(|ours| ours >= FIXED_SINCE) {
            return None;
        }
        let warn = |error: &Error| tracing::warn!("while detaching XDP: {}", error.to_line());
        Self::lower(device).inspect_err(warn).ok()?
    }

    fn lower(device: u32) -> Result<Option<Self>, Error> {
        let mut netlink = Netlink::open()?;
        let is_affected = |nic: &Link| {
            nic.has_xdp_program && nic.mtu > DETACH_MTU && Driver::of(&nic.name).name == VIRTIO
        };
        let nic = netlink.link_at(device).to("read the NIC's MTU")?;
        let Some(nic) = nic.filter(is_affected) else {
            return Ok(None);
        };
        let mut stacked = netlink.links().to("list the devices")?;
        stacked.retain(|link| link.lower.is_some() && link.mtu > DETACH_MTU);
        stacked.sort_by_key(|link| link.index);
        tracing::info!(
            "{} gets an MTU of {DETACH_MTU} for a moment, since {VIRTIO} before Linux 6.3 cannot \
             detach XDP at {}",
            nic.name,
            nic.mtu
        );
        (netlink.set_mtu(device, DETACH_MTU)).to("lower the NIC's MTU")?;
        Ok(Some(Self { nic, stacked }))
    }
}

impl Drop for LoweredMtu {
    fn drop(&mut self) {
        for link @ Link { name, mtu, .. } in [&self.nic].into_iter().chain(&self.stacked) {
            if let Err(error) = restore(link) {
                tracing::warn!(
                    "{name} needs its MTU set to {mtu} again: {}",
                    error.to_line()
                );
            }
        }
    }
}

/// Leaves the device alone if someone else has changed its MTU in the meantime.
fn restore(before: &Link) -> Result<(), Error> {
    let mut netlink = Netlink::open()?;
    match netlink.link_at(before.index).to("read the MTU")? {
        Some(now) if now.mtu == DETACH_MTU => netlink
            .set_mtu(before.index, before.mtu)
            .to("restore the MTU"),
        _ => Ok(()),
    }
}

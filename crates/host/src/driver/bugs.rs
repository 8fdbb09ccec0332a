//! Driver bugs that rule out AF_XDP or zero-copy. Each check returns the cause and the cure.

use std::fs;

use aya::util::KernelVersion;
use tightwire_dataplane::geometry::FRAME_SIZE;
use tightwire_packet::ethernet;

use super::{Driver, VETH, VIRTIO, VMXNET3};
use crate::ethtool;
use crate::netlink::Link;

const VIRTIO_RING_F_INDIRECT_DESC: usize = 28;
const XDP_PACKET_HEADROOM: usize = 256;

impl Driver {
    /// Why AF_XDP would bind, but do harm in either mode.
    pub fn bug(&self, device: &str) -> Option<String> {
        match &*self.name {
            VIRTIO if ethtool::min_tx_frames(device).is_none_or(|it| it == 0) => {
                // `ethtool -C` does nothing if the first queue already has the value.
                let command = match ethtool::tx_frames(device) {
                    Some(1..) => format!("ethtool -Q {device} --coalesce"),
                    _ => format!("ethtool -C {device}"),
                };
                Some(format!(
                    "without transmit NAPI, {VIRTIO} hands frames back before they are sent; it \
                     needs `{command} tx-frames 1`, which it accepts only while the link is down"
                ))
            }
            VMXNET3 => vmxnet3_bug(KernelVersion::current().ok()),
            _ => None,
        }
    }

    /// Why zero-copy would not work. `is_announced` is `None` before Linux 6.3, where no driver
    /// announces its features. `ring` has the current and the maximum size of the receive rings.
    pub fn zero_copy_obstacle(
        &self,
        device: &str,
        is_announced: Option<bool>,
        ring: (u32, u32),
        has_gained_queues: bool,
    ) -> Option<String> {
        // virtio_net and gve got zero-copy only after Linux 6.3, and veth has none.
        if !is_announced.unwrap_or(!matches!(&*self.name, VETH | VIRTIO | "gve")) {
            return Some(self.no_zero_copy());
        }
        let kernel = KernelVersion::current().ok();
        match &*self.name {
            // The added queues go with the program, and the driver then never frees their frames.
            VIRTIO if has_gained_queues => Some(format!(
                "{VIRTIO} would crash after zero-copy on the queues that it has added for XDP; \
                 before starting, give it all that `ethtool -l {device}` shows, with `ethtool -L`"
            )),
            VIRTIO => {
                (self.virtio_descriptor_bug()).or_else(|| virtio_ring_bug(device, ring, kernel))
            }
            "i40e" => i40e_bug(device, ring.0, kernel),
            "gve" => gve_bug(Link::named(device)?.max_mtu),
            _ => None,
        }
    }

    fn virtio_descriptor_bug(&self) -> Option<String> {
        // A frame that is freed early is sent with its next contents, which may be plaintext.
        (!self.has_virtio_feature(VIRTIO_RING_F_INDIRECT_DESC)).then(|| {
            format!(
                "{VIRTIO} frees frames too early in zero-copy mode without indirect descriptors, \
                 and /sys/bus/virtio shows none; turn them on in the hypervisor"
            )
        })
    }

    /// Reads `/sys/bus`, since `/sys/class/net` may show another network namespace.
    fn has_virtio_feature(&self, bit: usize) -> bool {
        let devices = fs::read_dir("/sys/bus/virtio/devices")
            .into_iter()
            .flatten();
        let mut paths = devices.filter_map(|entry| entry.ok()?.path().canonicalize().ok());
        let ours = paths.find(|it| {
            it.parent()
                .is_some_and(|it| it.ends_with(&self.bus_address))
        });
        let features = ours.and_then(|path| fs::read(path.join("features")).ok());
        features.is_some_and(|digits| digits.get(bit) == Some(&b'1'))
    }
}

/// In Linux 6.1, i40e wraps its ring index with a mask. 6.12 is the first version known not to.
pub(super) fn i40e_bug(device: &str, ring: u32, kernel: Option<KernelVersion>) -> Option<String> {
    let is_fixed = kernel.is_some_and(|version| version >= KernelVersion::new(6, 12, 0));
    (!is_fixed && !ring.is_power_of_two()).then(|| {
        format!(
            "on this kernel, i40e's zero-copy needs a receive ring that is a power of two; \
             run `ethtool -G {device} rx 2048`"
        )
    })
}

/// virtio_net sizes an array for the receive ring when a socket is bound. Before Linux 7.3 it
/// writes past that array after `ethtool -G` enlarges the ring. A full-size ring cannot grow.
pub(super) fn virtio_ring_bug(
    device: &str,
    (ring, max): (u32, u32),
    kernel: Option<KernelVersion>,
) -> Option<String> {
    let is_fixed = kernel.is_some_and(|version| version >= KernelVersion::new(7, 3, 0));
    (!is_fixed && ring < max).then(|| {
        format!(
            "before Linux 7.3, {VIRTIO} corrupts memory if its receive ring grows in zero-copy \
             mode; before starting, run `ethtool -G {device} rx {max}`"
        )
    })
}

/// CVE-2025-37799: the program gets the buffer's length for the packet's. The fast path would take
/// only tiny frames, and all others would reach Linux with stale memory at their end.
pub(super) fn vmxnet3_bug(kernel: Option<KernelVersion>) -> Option<String> {
    let is_fixed = kernel.is_some_and(|ours| {
        let is_in = |minor, patch| {
            (KernelVersion::new(6, minor, patch)..KernelVersion::new(6, minor + 1, 0))
                .contains(&ours)
        };
        is_in(6, 89) || is_in(12, 26) || ours >= KernelVersion::new(6, 14, 5)
    });
    (!is_fixed).then(|| {
        format!(
            "this kernel's {VMXNET3} has no XDP, or gives it wrong lengths; the fix is in Linux \
             6.6.89, 6.12.26 and 6.14.5"
        )
    })
}

/// gve compares a frame's room with the device's maximum MTU, not with the current MTU.
pub(super) fn gve_bug(max_mtu: u32) -> Option<String> {
    (XDP_PACKET_HEADROOM + ethernet::HEADER_LEN + max_mtu as usize > FRAME_SIZE).then(|| {
        format!("gve has no zero-copy on a device whose MTU could be as large as {max_mtu}")
    })
}

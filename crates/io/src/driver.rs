//! What each NIC driver needs, as its source has it in Linux 6.1, 6.12 and 7.3.

mod needs;
#[cfg(test)]
mod tests;

use std::fs;

use aya::util::KernelVersion;
use tightwire_dataplane::geometry::FRAME_SIZE;
use tightwire_packet::ethernet;

use crate::xdp::XdpError;
pub(crate) use needs::Needs;
use tightwire_host::ethtool::{self, Queues};
use tightwire_host::netlink::Link;

const VETH: &str = "veth";
const VIRTIO: &str = "virtio_net";
const VMXNET3: &str = "vmxnet3";
/// `VIRTIO_RING_F_INDIRECT_DESC`.
const VIRTIO_INDIRECT_DESCRIPTORS: usize = 28;
const XDP_PACKET_HEADROOM: usize = 256;

/// Why `xdp = "auto"` leaves a device that [carries super-packets](Driver::carries_super_packets)
/// to Linux.
pub(crate) const OFFLOADS_BEAT_COPY_MODE: &str = "its offloads make the kernel path faster than copy mode \
                                           for bulk traffic; for short packets, set xdp = \"copy\"";

/// The driver of one port.
pub struct Driver {
    name: String,
    version: String,
    /// Where the device sits on its bus.
    bus_address: String,
}

impl Driver {
    pub fn of(device: &str) -> Self {
        match ethtool::driver(device) {
            Some((name, bus_address)) => Self {
                name,
                version: ethtool::driver_version(device).unwrap_or_default(),
                bus_address,
            },
            None => Self::named("the driver"),
        }
    }

    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            version: String::new(),
            bus_address: String::new(),
        }
    }

    #[cfg(test)]
    pub(crate) fn in_version(self, version: &str) -> Self {
        let version = version.into();
        Self { version, ..self }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// `None` for a driver whose source has not been read.
    pub(crate) fn needs(&self) -> Option<Needs> {
        Needs::of(&self.name, &self.version)
    }

    /// Whether no setting would give it native XDP. `native` is what it announces, which some
    /// known drivers do only once they have what they need.
    pub(crate) fn lacks_xdp(&self, native: Option<bool>) -> bool {
        self.needs().is_none() && !native.unwrap_or(self.name != "iavf")
    }

    /// For XDP without multi-buffer.
    pub(crate) fn most_mtu_in_one_piece(&self) -> u32 {
        self.needs().map_or(needs::USUAL_MTU, |it| it.most_mtu)
    }

    /// How many of the NIC's queues, counted from the first, an AF_XDP socket can send on. Linux
    /// accepts a socket on any receive queue, but leaves its frames in the ring without an error
    /// if there is no transmit queue of that number. `own` were the receive queues before attaching.
    pub(crate) fn sending_queues(&self, queues: Queues, own: u32) -> u32 {
        let transmit = match (&*self.name, queues.transmit) {
            // virtio_net reports the queues that it adds for XDP as pairs, but Linux cannot send on them.
            (VIRTIO, _) => own,
            (_, Some(transmit)) => transmit,
            ("sfc", None) => queues.receive,
            (_, None) => 1,
        };
        transmit.clamp(1, queues.receive)
    }

    /// In copy mode it sends from our frames, where every other driver gets a copy. It is the only
    /// one with `IFF_TX_SKB_NO_LINEAR`.
    pub(crate) fn sends_copy_mode_in_place(&self) -> bool {
        self.name == VIRTIO
    }

    /// It drops its XDP program in every reset, as for a new MTU or when it is set down, while Linux
    /// still shows the program as attached.
    pub(crate) fn forgets_program_on_reset(&self) -> bool {
        self.name == VMXNET3
    }

    /// It has that, but announces nothing while one of its other needs is not met.
    pub(crate) fn has_multi_buffer_unannounced(&self) -> bool {
        matches!(&*self.name, VETH | "mlx5_core")
    }

    /// Senders behind it may leave their checksums unfinished. virtio_net is not among these: under
    /// XDP it has the hypervisor finish them.
    pub(crate) fn is_virtual(&self) -> bool {
        matches!(&*self.name, "veth" | "netkit" | "tun" | "vif")
    }

    /// The other end decides whether a frame has its VLAN tag in it, where XDP can see it.
    pub(crate) fn may_hide_vlan_tags(&self) -> bool {
        matches!(&*self.name, "veth" | "netkit")
    }

    /// Its zero-copy needs frames of one page. ena refuses any others. igb, igc and ixgbe's 82599
    /// round a frame's room down to whole KiB, and a packet that exceeds the rest is dropped, or
    /// comes in pieces that each pass for a frame.
    pub(crate) fn needs_large_frames(&self) -> bool {
        matches!(&*self.name, "ena" | "igb" | "igc" | "ixgbe")
    }

    /// With need-wakeup, it stops receiving while our ring is full, and so holds up ARP, SSH and
    /// handshakes too. ixgbe then also keeps a frame that the kernel has taken back. igb has the
    /// same code, which only a slip in Linux 7.3 keeps from running.
    pub(crate) fn stalls_under_need_wakeup(&self) -> bool {
        matches!(&*self.name, "ice" | "i40e" | "igb" | "ixgbe")
    }

    /// Polling a receive queue always sends its socket's frames too. virtio_net has a NAPI instance
    /// for each direction, and igb and igc may.
    pub(crate) fn sends_while_receiving(&self) -> bool {
        matches!(&*self.name, "ice" | "i40e" | "ixgbe" | "mlx5_core")
    }

    /// Whether Linux moves super-packets over the device. XDP would have them cut up, and in copy
    /// mode their frames cost more than the kernel path does.
    pub(crate) fn carries_super_packets(&self, device: &str) -> bool {
        let signs: &[&str] = match &*self.name {
            VETH => &["tx-tcp-segmentation", "tx-udp-segmentation"],
            VIRTIO => &["rx-gro-hw"],
            _ => return false,
        };
        let active = ethtool::active_offloads(device).unwrap_or_default();
        active.iter().any(|it| signs.contains(&&**it))
    }

    /// It never has zero-copy, and each frame that AF_XDP sends runs the other end's whole stack.
    pub fn is_veth(&self) -> bool {
        self.name == VETH
    }

    pub fn no_zero_copy(&self) -> String {
        format!("{} has no zero-copy", self.name)
    }

    /// Why the program must not be attached to the NIC as it is now, with the cure.
    pub(crate) fn refusal(&self, device: &str) -> Option<String> {
        self.flaw(device).or_else(|| {
            self.needs().filter(|it| it.has_offloads())?;
            self.offload_in_the_way(device, &ethtool::active_offloads(device).ok()?)
        })
    }

    fn offload_in_the_way(&self, device: &str, active: &[String]) -> Option<String> {
        let offload = self.needs()?.offloads_among(active).next()?;
        Some(format!(
            "{} has no XDP while {offload} is on; run `ethtool -K {device} {offload} off`",
            self.name
        ))
    }

    /// Why AF_XDP would bind, but do harm in either mode.
    pub(crate) fn flaw(&self, device: &str) -> Option<String> {
        match &*self.name {
            VIRTIO if ethtool::least_transmit_frames(device).is_none_or(|it| it == 0) => {
                // `ethtool -C` does nothing if the first queue already has the value.
                let command = match ethtool::transmit_frames(device) {
                    Some(1..) => format!("ethtool -Q {device} --coalesce"),
                    _ => format!("ethtool -C {device}"),
                };
                Some(format!(
                    "without transmit NAPI, {VIRTIO} hands frames back before they are sent; it \
                     needs `{command} tx-frames 1`, which it accepts only while the link is down"
                ))
            }
            VMXNET3 => vmxnet3_flaw(KernelVersion::current().ok()),
            _ => None,
        }
    }

    /// Why zero-copy would not work, although the driver announces it. `ring` has the size of the
    /// NIC's receive rings, now and at most.
    pub(crate) fn zero_copy_flaw(
        &self,
        device: &str,
        ring: (u32, u32),
        has_gained_queues: bool,
    ) -> Option<String> {
        let kernel = KernelVersion::current().ok();
        match &*self.name {
            // They go with the program, and the driver then refuses to let go of their frames.
            VIRTIO if has_gained_queues => Some(format!(
                "{VIRTIO} would crash after zero-copy on the queues that it has added for XDP; \
                 before starting, give it all that `ethtool -l {device}` shows, with `ethtool -L`"
            )),
            VIRTIO => (self.virtio_flaw()).or_else(|| virtio_ring_flaw(device, ring, kernel)),
            "i40e" => i40e_flaw(device, ring.0, kernel),
            "gve" => gve_flaw(Link::named(device)?.max_mtu),
            _ => None,
        }
    }

    fn virtio_flaw(&self) -> Option<String> {
        // A frame that is freed early leaves with whatever comes into it next, plaintext too.
        (!self.has_virtio_feature(VIRTIO_INDIRECT_DESCRIPTORS)).then(|| {
            format!(
                "{VIRTIO} frees frames too early in zero-copy mode without indirect descriptors, \
                 and /sys/bus/virtio shows none; turn them on in the hypervisor"
            )
        })
    }

    /// What to try when a zero-copy bind meets EINVAL.
    pub(crate) fn zero_copy_cure(&self) -> Option<&'static str> {
        match &*self.name {
            VIRTIO => Some("the hypervisor must offer the device with iommu_platform=on"),
            "ena" => Some("ena has it only where pages have 4 KiB"),
            "ice" => Some("use combined channels only (`ethtool -L`)"),
            _ => None,
        }
    }

    /// A BPF link brings back a bare error number, and drivers do not agree on what each means.
    /// `native` is what the driver announces.
    pub(crate) fn explain_attach(
        &self,
        error: &XdpError,
        mtu: u32,
        native: Option<bool>,
        has_multi_buffer: bool,
    ) -> String {
        let (name, most) = (&self.name, self.most_mtu_in_one_piece());
        let (os, needs) = match (error.driver_refusal(), self.needs()) {
            (Some(_), _) if self.lacks_xdp(native) => return format!("{name} has no native XDP"),
            (Some(os), Some(needs)) => (os, needs),
            _ => return error.to_string(),
        };
        let mtu = match self.is_veth() {
            true => (!has_multi_buffer).then(|| format!("a peer with an MTU up to {most}")),
            false => (mtu > most).then(|| format!("an MTU up to {most}")),
        };
        let all = Vec::from_iter(mtu.into_iter().chain(needs.suspects().map(String::from)));
        match all.is_empty() {
            true => format!("{name} refused XDP: {os}; `dmesg` may say why"),
            false => format!("{name} refused XDP: {os}; it needs {}", all.join(", and ")),
        }
    }

    /// Asked of the bus, since `/sys/class/net` may be another network namespace's.
    fn has_virtio_feature(&self, bit: usize) -> bool {
        let devices = fs::read_dir("/sys/bus/virtio/devices")
            .into_iter()
            .flatten();
        let ours = devices
            .filter_map(|entry| entry.ok()?.path().canonicalize().ok())
            .find(|path| {
                path.parent()
                    .is_some_and(|it| it.ends_with(&self.bus_address))
            });
        let features = ours.and_then(|path| fs::read(path.join("features")).ok());
        features.is_some_and(|digits| digits.get(bit) == Some(&b'1'))
    }
}

/// In Linux 6.1 it masks its ring's index. 6.12 is the first that is known not to.
fn i40e_flaw(device: &str, ring: u32, kernel: Option<KernelVersion>) -> Option<String> {
    let is_mended = kernel.is_some_and(|version| version >= KernelVersion::new(6, 12, 0));
    (!is_mended && !ring.is_power_of_two()).then(|| {
        format!(
            "on this kernel, i40e's zero-copy needs a receive ring that is a power of two; \
             run `ethtool -G {device} rx 2048`"
        )
    })
}

/// The driver sizes an array for the receive ring when a socket is bound. Before Linux 7.3 it writes
/// past that array once `ethtool -G` has enlarged the ring, which a ring of the largest size rules out.
fn virtio_ring_flaw(
    device: &str,
    (ring, most): (u32, u32),
    kernel: Option<KernelVersion>,
) -> Option<String> {
    let is_mended = kernel.is_some_and(|version| version >= KernelVersion::new(7, 3, 0));
    (!is_mended && ring < most).then(|| {
        format!(
            "before Linux 7.3, {VIRTIO} corrupts memory if its receive ring grows in zero-copy \
             mode; before starting, run `ethtool -G {device} rx {most}`"
        )
    })
}

/// CVE-2025-37799: the program gets the buffer's length for the packet's. The fast path would take
/// only tiny frames, and all others would reach Linux with stale memory at their end.
fn vmxnet3_flaw(kernel: Option<KernelVersion>) -> Option<String> {
    let is_mended = kernel.is_some_and(|ours| {
        let is_in = |minor, patch| {
            (KernelVersion::new(6, minor, patch)..KernelVersion::new(6, minor + 1, 0))
                .contains(&ours)
        };
        is_in(6, 89) || is_in(12, 26) || ours >= KernelVersion::new(6, 14, 5)
    });
    (!is_mended).then(|| {
        format!(
            "this kernel's {VMXNET3} has no XDP, or gives it wrong lengths; the fix is in Linux \
             6.6.89, 6.12.26 and 6.14.5"
        )
    })
}

/// gve compares a frame's room with the device's largest MTU, and not with its present one.
fn gve_flaw(max_mtu: u32) -> Option<String> {
    (XDP_PACKET_HEADROOM + ethernet::HEADER_LEN + max_mtu as usize > FRAME_SIZE).then(|| {
        format!("gve has no zero-copy on a device whose MTU could be as large as {max_mtu}")
    })
}

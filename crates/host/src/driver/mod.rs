//! How each NIC driver behaves under XDP, according to its source in Linux 6.1, 6.12 and 7.3.

mod bugs;
mod lowered_mtu;
mod requirements;
#[cfg(test)]
mod tests;

use std::io;

use crate::ethtool::{self, Queues};
pub use lowered_mtu::LoweredMtu;
pub use requirements::Requirements;

const VETH: &str = "veth";
const VIRTIO: &str = "virtio_net";
const VMXNET3: &str = "vmxnet3";

/// Why `xdp = "auto"` may choose the kernel path. See [`Driver::passes_gso_packets`].
pub const OFFLOADS_BEAT_COPY_MODE: &str = "the NIC's offloads make the kernel path faster than \
    copy mode for bulk traffic; for short packets, set xdp = \"copy\"";

/// The driver of one NIC.
#[derive(Default)]
pub struct Driver {
    pub name: String,
    /// Most drivers in Linux give the kernel's release.
    pub(crate) version: String,
    pub(crate) bus_address: String,
}

impl Driver {
    pub fn of(device: &str) -> Self {
        ethtool::driver(device).unwrap_or_else(|| Self::named("the driver"))
    }

    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Returns `None` for a driver that is not in the table.
    pub fn requirements(&self) -> Option<Requirements> {
        Requirements::of(&self.name, &self.version)
    }

    /// Whether no setting would give the driver native XDP. `native` is what the driver announces,
    /// which some known drivers do only once their requirements are met.
    pub fn lacks_xdp(&self, native: Option<bool>) -> bool {
        self.requirements().is_none() && !native.unwrap_or(self.name != "iavf")
    }

    /// The largest MTU for XDP without multi-buffer.
    pub fn max_single_buffer_mtu(&self) -> u32 {
        self.requirements()
            .map_or(requirements::USUAL_MTU, |it| it.max_mtu)
    }

    /// How many queues, counted from the first, an AF_XDP socket can send on. Linux accepts a
    /// socket on any receive queue, but silently leaves its frames in the ring if there is no
    /// transmit queue of that number. `own` is the number of receive queues before attaching.
    pub fn sending_queues(&self, queues: Queues, own: u32) -> u32 {
        let transmit = match (&*self.name, queues.transmit) {
            // virtio_net lists the queues that it adds for XDP, but Linux cannot send on them.
            (VIRTIO, _) => own,
            (_, Some(transmit)) => transmit,
            ("sfc", None) => queues.receive,
            (_, None) => 1,
        };
        transmit.clamp(1, queues.receive)
    }

    /// Whether the driver sends straight from the UMEM in copy mode. Only virtio_net does, because
    /// only it has `IFF_TX_SKB_NO_LINEAR`.
    pub fn sends_copy_mode_in_place(&self) -> bool {
        self.name == VIRTIO
    }

    /// Whether the driver drops its XDP program in every reset, such as for a new MTU or a link
    /// going down, while Linux still shows the program as attached.
    pub fn forgets_program_on_reset(&self) -> bool {
        self.name == VMXNET3
    }

    /// Whether the driver has multi-buffer XDP, but hides it while a requirement is unmet.
    pub fn has_multi_buffer_unannounced(&self) -> bool {
        matches!(&*self.name, VETH | "mlx5_core")
    }

    /// Whether senders behind the NIC may leave their checksums unfinished. virtio_net does not
    /// count, because under XDP it has the hypervisor finish them.
    pub fn is_virtual(&self) -> bool {
        matches!(&*self.name, "veth" | "netkit" | "tun" | "vif")
    }

    /// Whether the peer device decides if a VLAN tag is inside the frame, where XDP can see it.
    pub fn may_hide_vlan_tags(&self) -> bool {
        matches!(&*self.name, "veth" | "netkit")
    }

    /// Whether zero-copy needs frames of one page. ena refuses other sizes. igb, igc and ixgbe's
    /// 82599 round a frame's room down to whole KiB. They drop a longer packet, or deliver it in
    /// fragments that each look like a whole frame.
    pub fn needs_large_frames(&self) -> bool {
        matches!(&*self.name, "ena" | "igb" | "igc" | "ixgbe")
    }

    /// Whether `XDP_USE_NEED_WAKEUP` makes the driver stop receiving while our ring is full, which
    /// holds up ARP, SSH and handshakes too. ixgbe then also keeps a frame that the kernel has
    /// taken back. igb has the same code, which only an accident in Linux 7.3 keeps from running.
    pub fn stalls_under_need_wakeup(&self) -> bool {
        matches!(&*self.name, "ice" | "i40e" | "igb" | "ixgbe")
    }

    /// Whether polling a receive queue always sends its socket's frames too. virtio_net has a NAPI
    /// instance for each direction, and igb and igc may have.
    pub fn sends_while_receiving(&self) -> bool {
        matches!(&*self.name, "ice" | "i40e" | "ixgbe" | "mlx5_core")
    }

    /// Whether Linux passes GSO packets over the device. XDP would force their segmentation, and in
    /// copy mode the segments cost more than the kernel path does.
    pub fn passes_gso_packets(&self, device: &str) -> bool {
        let gso_features: &[&str] = match &*self.name {
            VETH => &["tx-tcp-segmentation", "tx-udp-segmentation"],
            VIRTIO => &["rx-gro-hw"],
            _ => return false,
        };
        let active = ethtool::active_offloads(device).unwrap_or_default();
        active.iter().any(|it| gso_features.contains(&&**it))
    }

    /// A veth has no zero-copy, and each frame that AF_XDP sends runs the peer's whole stack.
    pub fn is_veth(&self) -> bool {
        self.name == VETH
    }

    pub fn no_zero_copy(&self) -> String {
        format!("{} has no zero-copy", self.name)
    }

    /// Why the XDP program must not be attached to the NIC in its present state, and the cure.
    pub fn refusal(&self, device: &str) -> Option<String> {
        self.bug(device).or_else(|| {
            self.requirements().filter(|it| it.has_offloads())?;
            self.blocking_offload(device, &ethtool::active_offloads(device).ok()?)
        })
    }

    fn blocking_offload(&self, device: &str, active: &[String]) -> Option<String> {
        let offload = self.requirements()?.offloads_among(active).next()?;
        Some(format!(
            "{} has no XDP while {offload} is on; run `ethtool -K {device} {offload} off`",
            self.name
        ))
    }

    /// What to try when a zero-copy bind fails with `EINVAL`.
    pub fn zero_copy_cure(&self) -> Option<&'static str> {
        match &*self.name {
            VIRTIO => Some("the hypervisor must offer the device with iommu_platform=on"),
            "ena" => Some("ena has it only where pages have 4 KiB"),
            "ice" => Some("use combined channels only (`ethtool -L`)"),
            _ => None,
        }
    }

    /// Explains why a known driver refused the XDP program. A BPF link returns only an error
    /// number, and drivers disagree on what each means. `native` is what the driver announces.
    pub fn explain_attach(
        &self,
        os: &io::Error,
        mtu: u32,
        native: Option<bool>,
        has_multi_buffer: bool,
    ) -> Option<String> {
        let (name, max) = (&self.name, self.max_single_buffer_mtu());
        if self.lacks_xdp(native) {
            return Some(format!("{name} has no native XDP"));
        }
        let suspects = self.requirements()?.suspects().map(String::from);
        let mtu = match self.is_veth() {
            true => (!has_multi_buffer).then(|| format!("a peer with an MTU up to {max}")),
            false => (mtu > max).then(|| format!("an MTU up to {max}")),
        };
        let all = Vec::from_iter(mtu.into_iter().chain(suspects));
        Some(match all.is_empty() {
            true => format!("{name} refused XDP: {os}; `dmesg` may say why"),
            false => format!("{name} refused XDP: {os}; it needs {}", all.join(", and ")),
        })
    }
}

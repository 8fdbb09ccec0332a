//! The table of what each driver requires for XDP. The gateway and `doctor` both read it.

/// The MTU whose frame fits one 4 KiB page beside XDP's headroom and tailroom.
pub(super) const USUAL_MTU: u32 = 3506;

#[derive(Clone, Copy)]
pub struct Requirements {
    /// The largest MTU without multi-buffer XDP.
    pub(super) max_mtu: u32,
    /// Offloads that must be off, named as `ethtool -K` takes them.
    offloads: &'static [&'static str],
    /// The driver keeps the other half of its channels for XDP.
    pub half_of_channels: bool,
    /// Requirements that cannot be checked beforehand. They only explain a refusal.
    others: &'static [&'static str],
}

impl Requirements {
    /// `version` is the one that `ethtool -i` shows.
    pub fn of(driver: &str, version: &str) -> Option<Self> {
        const LRO: &[&str] = &["lro"];
        const BOTH: &[&str] = &["lro", "rx-gro-hw"];
        let (max_mtu, offloads, half_of_channels, others): (_, &[_], _, &[_]) = match driver {
            "ice" => (
                3046,
                &[],
                false,
                &["a free transmit queue for every two CPUs"],
            ),
            "i40e" | "igb" => (3046, &[], false, &[]),
            "igc" => (1500, &[], false, &[]),
            "ixgbe" => (
                3046,
                LRO,
                false,
                &["at most 128 CPUs", "SR-IOV and DCB off"],
            ),
            "mlx5_core" => (3498, BOTH, false, &[]),
            "bnxt_en" => (3502, &[], false, BNXT),
            "sfc" => (3530, &[], false, &[]),
            "ena" if ena_shares_queues(version) => (3502, &[], false, &[]),
            "ena" => (3498, &[], true, &[]),
            "gve" => (2032, BOTH, true, GVE),
            "hv_netvsc" => (USUAL_MTU, LRO, false, &[]),
            "mana" => (USUAL_MTU, &[], false, &[]),
            // vmxnet3 would accept the program and turn LRO off itself, but not on again.
            "vmxnet3" => (3494, LRO, false, &[]),
            "virtio_net" => (USUAL_MTU, &[], false, VIRTIO),
            "veth" => (USUAL_MTU, &[], false, VETH),
            _ => return None,
        };
        Some(Self {
            max_mtu,
            offloads,
            half_of_channels,
            others,
        })
    }

    /// Returns the offloads that must be off but are in `active`, which has the kernel's names.
    pub fn offloads_among(self, active: &[String]) -> impl Iterator<Item = &'static str> {
        // The kernel's name for `lro` is `rx-lro`.
        let is_on = |name: &&str| active.iter().any(|it| it.ends_with(name));
        self.offloads.iter().copied().filter(is_on)
    }

    pub(super) fn has_offloads(self) -> bool {
        !self.offloads.is_empty()
    }

    /// What may be missing if the driver refuses a program although its offloads are off.
    pub(super) fn suspects(self) -> impl Iterator<Item = &'static str> {
        let half = "at most half of its channels in use (`ethtool -L`)";
        let half = self.half_of_channels.then_some(half);
        half.into_iter().chain(self.others.iter().copied())
    }
}

const BNXT: &[&str] = &[
    "combined channels only, with a spare transmit ring for each (`ethtool -L`)",
    "tcp-data-split not forced on (`ethtool -G`)",
];
const GVE: &[&str] = &[
    "as many rx as tx channels",
    "tcp-data-split off and an rx-buf-len of 2048 (`ethtool -G`)",
    "a kernel that has XDP for its queue format",
];
const VIRTIO: &[&str] = &["a hypervisor that lets it turn receive offloads off"];
const VETH: &[&str] = &["a receive queue for each of the peer's transmit queues"];

/// Since 2.17, Amazon's own driver sends XDP frames on the ordinary queues. Its versions end in
/// `g`, whereas the driver in Linux reports the kernel's release.
fn ena_shares_queues(version: &str) -> bool {
    let numbers = version.strip_suffix('g').and_then(|numbers| {
        let numbers = numbers.split('.').map(|it| it.parse::<u32>().ok());
        numbers.collect::<Option<Vec<_>>>()
    });
    numbers.is_some_and(|it| it[..] >= [2, 17][..])
}

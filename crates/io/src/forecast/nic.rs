//! Predicts one NIC's mode, and lists what keeps the NIC from a better mode.

use tightwire_host::driver::{Driver, OFFLOADS_BEAT_COPY_MODE, Requirements};
use tightwire_host::ethtool::{self, Channels};
use tightwire_host::netlink::{Link, netdev};
use tightwire_host::topology::{NicLocation, Topology};

use crate::xdp::Features;
use crate::xsk::{Mode, MtuLimit, MultiBuffer};

pub struct NicForecast {
    pub location: NicLocation,
    pub driver: String,
    pub mtu: u32,
    pub features: Features,
    pub limitations: Vec<Limitation>,
    /// Why the NIC would take copy mode. Without a reason, only binding proves zero-copy.
    pub no_zero_copy: Option<String>,
    /// Why the NIC would take the kernel path instead of copy mode, unless that mode is required.
    pub kernel_path_reason: Option<&'static str>,
    /// The most receive queues that the NIC can have together with XDP.
    pub max_queues: u32,
    /// The arguments of `ethtool -L` that change the number of queues.
    pub channel_kinds: &'static [&'static str],
    /// The current and the maximum number of descriptors in each receive ring.
    pub ring: Option<(u32, u32)>,
}

/// What keeps a NIC's packets from the fast path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limitation {
    Down,
    NoCarrier,
    /// The attached program may belong to a running gateway.
    XdpProgram,
    Mtu(MtuLimit),
    /// An offload that must be off, named as `ethtool -K` takes it.
    Offload(&'static str),
    Queues {
        max: u32,
    },
    /// A veth has fewer receive queues than its peer has transmit queues.
    FewerQueuesThanPeer,
    NoXdp,
    /// The driver would do harm under AF_XDP. The text has cause and cure.
    DriverBug(String),
    /// XDP cannot tell which device a frame is for. This concerns only plaintext.
    Ambiguity {
        reason: String,
        /// The feature to turn off with `ethtool -K`.
        cure: Option<&'static str>,
    },
}

/// The settings that the driver reports.
#[derive(Default)]
struct Settings {
    driver: String,
    requirements: Option<Requirements>,
    bug: Option<String>,
    offloads: Vec<String>,
    channels: Channels,
    native_xdp: Option<bool>,
    /// Present if the NIC's MTU exceeds the limit.
    mtu_limit: Option<MtuLimit>,
}

impl NicForecast {
    pub(crate) fn of(link: &Link, location: NicLocation) -> Self {
        let name = &link.name;
        let features = netdev::xdp_features(link.index);
        let (driver, ring) = (Driver::of(name), ethtool::receive_ring_sizes(name));
        let mtu_limit = |mode| MultiBuffer::of(&driver, features).limit_below(link.mtu, mode);
        let settings = Settings {
            driver: super::driver_name(name),
            requirements: driver.requirements(),
            bug: driver.bug(name),
            offloads: ethtool::active_offloads(name).unwrap_or_default(),
            channels: ethtool::channels(name).unwrap_or_default(),
            native_xdp: (driver.lacks_xdp(features.native).then_some(false)).or(features.native),
            mtu_limit: mtu_limit(Mode::Copy),
        };
        // virtio_net adds a queue for each CPU if it has that many to spare.
        let spare = settings
            .channels
            .max_receive
            .saturating_sub(location.queues);
        let gains_queues = spare as usize >= Topology::of_host().cpus.len();
        let sizes = ring.unwrap_or_default();
        let no_zero_copy = driver.zero_copy_obstacle(name, features.zero_copy, sizes, gains_queues);
        // Lowering the MTU for copy mode's limit also meets zero-copy's limit.
        let own_limit = mtu_limit(Mode::ZeroCopy).filter(|_| settings.mtu_limit.is_none());
        let no_zero_copy = no_zero_copy.or(own_limit.map(|it| it.to_string()));
        Self {
            kernel_path_reason: (no_zero_copy.is_some() && driver.passes_gso_packets(name))
                .then_some(OFFLOADS_BEAT_COPY_MODE),
            limitations: settings.limitations(link),
            max_queues: settings.max_queues(),
            channel_kinds: match (settings.channels.combined > 0, &*settings.driver) {
                (true, _) => &["combined"],
                // More transmit queues would require more receive queues on the peer.
                (false, "veth") => &["rx"],
                (false, _) => &["rx", "tx"],
            },
            driver: settings.driver,
            mtu: link.mtu,
            location,
            features,
            no_zero_copy,
            ring,
        }
    }
}

impl Settings {
    fn max_queues(&self) -> u32 {
        let is_halved = self.requirements.is_some_and(|it| it.half_of_channels);
        self.channels.max_receive / if is_halved { 2 } else { 1 }
    }

    fn limitations(&self, link: &Link) -> Vec<Limitation> {
        let mut found = Vec::from_iter(self.bug.clone().map(Limitation::DriverBug));
        found.extend(self.mtu_limit.clone().map(Limitation::Mtu));
        if let Some(requirements) = self.requirements {
            found.extend(
                requirements
                    .offloads_among(&self.offloads)
                    .map(Limitation::Offload),
            );
            let max = self.max_queues();
            let has_too_many = self.channels.receive > max && max > 0;
            found.extend(has_too_many.then_some(Limitation::Queues { max }));
        }
        // Some drivers announce XDP only once their requirements are met.
        if found.is_empty() && self.native_xdp == Some(false) {
            found.push(match &*self.driver {
                "veth" => Limitation::FewerQueuesThanPeer,
                _ => Limitation::NoXdp,
            });
        }
        found.extend(link.has_xdp_program.then_some(Limitation::XdpProgram));
        match (link.is_up, link.has_carrier) {
            (false, _) => found.push(Limitation::Down),
            (true, false) => found.push(Limitation::NoCarrier),
            (true, true) => {}
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::Limitation::{Mtu, NoXdp, Offload, Queues};
    use super::*;

    #[test]
    fn each_driver_is_held_to_its_own_needs() {
        let limit = |driver: &str, mtu, native| {
            let features = Features::new(Some(if native { 0b11 } else { 0 }), 0);
            MultiBuffer::of(&Driver::named(driver), features).limit_below(mtu, Mode::Copy)
        };
        let in_version = |driver: &str, version, mtu, native| {
            let settings = Settings {
                driver: driver.into(),
                requirements: Requirements::of(driver, version),
                bug: None,
                offloads: vec!["rx-gro".into(), "rx-lro".into()],
                channels: Channels {
                    receive: 8,
                    max_receive: 8,
                    combined: 8,
                    transmit: 8,
                },
                native_xdp: Some(native),
                mtu_limit: limit(driver, mtu, native),
            };
            settings.limitations(&Link {
                mtu,
                is_up: true,
                has_carrier: true,
                ..Link::default()
            })
        };
        let limitations = |driver, mtu, native| in_version(driver, "7.3.0", mtu, native);
        assert_eq!(in_version("ena", "2.17.2g", 1500, true), []);
        assert_eq!(limitations("hv_netvsc", 1500, true), [Offload("lro")]);
        assert_eq!(limitations("ice", 3046, true), []);
        assert_eq!(limitations("mlx5_core", 1500, true), [Offload("lro")]);
        assert_eq!(
            limitations("ena", 9001, false),
            [Mtu(limit("ena", 9001, false).unwrap()), Queues { max: 4 }]
        );
        assert_eq!(limitations("e1000", 9000, false), [NoXdp]);
    }
}

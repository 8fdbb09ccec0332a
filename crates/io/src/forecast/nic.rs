//! What one NIC would get.

use tightwire_host::ethtool::{self, Channels};
use tightwire_host::machine::{NicSite, Topology};
use tightwire_host::netlink::{Link, netdev};

use crate::driver::{Driver, Needs, OFFLOADS_BEAT_COPY_MODE};
use crate::xdp::Features;
use crate::xsk::{Mode, MtuLimit, MultiBuffer};

pub struct NicForecast {
    pub site: NicSite,
    pub driver: String,
    pub mtu: u32,
    pub features: Features,
    pub hindrances: Vec<Hindrance>,
    /// Why it would take copy mode. Without a reason, only binding gives proof of zero-copy.
    pub no_zero_copy: Option<String>,
    /// Why it would take the kernel path in place of copy mode, unless that is insisted on.
    pub left_to_linux: Option<&'static str>,
    /// The receive queues that it can have along with XDP.
    pub most_queues: u32,
    /// What `ethtool -L` must be given to change their number.
    pub channel_kinds: &'static [&'static str],
    /// The descriptors of each receive ring, now and at most.
    pub ring: Option<(u32, u32)>,
}

/// What keeps a NIC's packets from the fast path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hindrance {
    Down,
    NoCarrier,
    /// It may be that of a running gateway.
    XdpProgram,
    Mtu(MtuLimit),
    /// Named as `ethtool -K` takes it.
    Offload(&'static str),
    Queues {
        most: u32,
    },
    /// A veth has fewer receive queues than its other end has for sending.
    FewerQueuesThanPeer,
    NoXdp,
    /// The driver would do harm under AF_XDP. The text has cause and cure.
    Flaw(String),
    /// XDP cannot tell which device a frame is for. This concerns only plaintext.
    Ambiguity {
        reason: String,
        /// The feature to turn off with `ethtool -K`.
        cure: Option<&'static str>,
    },
}

/// What the driver answers.
#[derive(Default)]
struct Settings {
    driver: String,
    needs: Option<Needs>,
    flaw: Option<String>,
    offloads: Vec<String>,
    channels: Channels,
    native_xdp: Option<bool>,
    /// If its MTU is above it.
    mtu_limit: Option<MtuLimit>,
}

impl NicForecast {
    pub(crate) fn of(link: &Link, site: NicSite) -> Self {
        let name = &link.name;
        let features = netdev::xdp_features(link.index);
        let (driver, ring) = (Driver::of(name), ethtool::receive_ring_sizes(name));
        let mtu_limit = |mode| MultiBuffer::of(&driver, features).limit_below(link.mtu, mode);
        let settings = Settings {
            driver: super::driver_name(name),
            needs: driver.needs(),
            flaw: driver.flaw(name),
            offloads: ethtool::active_offloads(name).unwrap_or_default(),
            channels: ethtool::channels(name).unwrap_or_default(),
            native_xdp: (driver.lacks_xdp(features.native).then_some(false)).or(features.native),
            mtu_limit: mtu_limit(Mode::Copy),
        };
        // virtio_net adds a queue for each CPU if it has that many to spare.
        let spare = settings.channels.most.saturating_sub(site.queues);
        let gains_queues = spare as usize >= Topology::of_host().cpus.len();
        let no_zero_copy = match features.zero_copy {
            Some(false) => Some(driver.no_zero_copy()),
            _ => driver.zero_copy_flaw(name, ring.unwrap_or_default(), gains_queues),
        };
        // Curing the one limit meets the other.
        let own_limit = mtu_limit(Mode::ZeroCopy).filter(|_| settings.mtu_limit.is_none());
        let no_zero_copy = no_zero_copy.or(own_limit.map(|it| it.to_string()));
        let lacks_zero_copy = no_zero_copy.is_some() || driver.is_veth();
        Self {
            left_to_linux: (lacks_zero_copy && driver.carries_super_packets(name))
                .then_some(OFFLOADS_BEAT_COPY_MODE),
            hindrances: settings.hindrances(link),
            most_queues: settings.most_queues(),
            channel_kinds: match (settings.channels.are_combined, &*settings.driver) {
                (true, _) => &["combined"],
                // More transmit queues would call for more receive queues at its other end.
                (false, "veth") => &["rx"],
                (false, _) => &["rx", "tx"],
            },
            driver: settings.driver,
            mtu: link.mtu,
            site,
            features,
            no_zero_copy,
            ring,
        }
    }
}

impl Settings {
    fn most_queues(&self) -> u32 {
        let is_halved = self.needs.is_some_and(|it| it.half_of_channels);
        self.channels.most / if is_halved { 2 } else { 1 }
    }

    fn hindrances(&self, link: &Link) -> Vec<Hindrance> {
        let mut found = Vec::from_iter(self.flaw.clone().map(Hindrance::Flaw));
        found.extend(self.mtu_limit.clone().map(Hindrance::Mtu));
        if let Some(needs) = self.needs {
            found.extend(needs.offloads_among(&self.offloads).map(Hindrance::Offload));
            let most = self.most_queues();
            found.extend(
                (self.channels.now > most && most > 0).then_some(Hindrance::Queues { most }),
            );
        }
        // Some drivers announce XDP only once they have what they need.
        if found.is_empty() && self.native_xdp == Some(false) {
            found.push(match &*self.driver {
                "veth" => Hindrance::FewerQueuesThanPeer,
                _ => Hindrance::NoXdp,
            });
        }
        found.extend(link.has_xdp_program.then_some(Hindrance::XdpProgram));
        match (link.is_up, link.has_carrier) {
            (false, _) => found.push(Hindrance::Down),
            (true, false) => found.push(Hindrance::NoCarrier),
            (true, true) => {}
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::Hindrance::{Mtu, NoXdp, Offload, Queues};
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
                needs: Driver::named(driver).in_version(version).needs(),
                flaw: None,
                offloads: vec!["rx-gro".into(), "rx-lro".into()],
                channels: Channels {
                    now: 8,
                    most: 8,
                    are_combined: true,
                    sending: 8,
                },
                native_xdp: Some(native),
                mtu_limit: limit(driver, mtu, native),
            };
            settings.hindrances(&Link {
                mtu,
                is_up: true,
                has_carrier: true,
                ..Link::default()
            })
        };
        let hindrances = |driver, mtu, native| in_version(driver, "7.3.0", mtu, native);
        assert_eq!(in_version("ena", "2.17.2g", 1500, true), []);
        assert_eq!(hindrances("hv_netvsc", 1500, true), [Offload("lro")]);
        assert_eq!(hindrances("ice", 3046, true), []);
        assert_eq!(hindrances("mlx5_core", 1500, true), [Offload("lro")]);
        assert_eq!(
            hindrances("ena", 9001, false),
            [Mtu(limit("ena", 9001, false).unwrap()), Queues { most: 4 }]
        );
        assert_eq!(hindrances("e1000", 9000, false), [NoXdp]);
    }
}

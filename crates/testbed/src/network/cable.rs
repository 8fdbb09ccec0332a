//! Links between two namespaces.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVeth, LinkAttribute, LinkInfo};

use super::link::link_message;
use super::{Link, Namespace};

/// Makes links, so that sites and scenarios need not know which kind of NIC they have.
pub trait Cabling {
    /// Gives each namespace a device of the given name, and returns once both are connected and up.
    /// The second device is the gateway's.
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]>;
}

/// Pairs of virtual Ethernet devices.
#[derive(Clone, Copy, Debug)]
pub struct Veth {
    pub queues: u32,
    pub offloads: Offloads,
}

#[derive(Clone, Copy, Debug)]
pub enum Offloads {
    /// A new veth's features: it carries GSO packets and partial checksums.
    Default,
    /// No offloads, so the link carries what a cable would. GRO gives each queue a NAPI ring, which
    /// keeps order. Without it a packet waits in the sending CPU's backlog, and a sender that
    /// migrates can overtake itself.
    Wire,
}

impl Veth {
    pub const WIRE: Self = Self {
        queues: 1,
        offloads: Offloads::Wire,
    };
    pub const DEFAULT: Self = Self {
        queues: 1,
        offloads: Offloads::Default,
    };
}

/// The kernel turns the remaining segmentation offloads off along with checksums.
const WIRE_FEATURES: [(&str, bool); 7] = [
    ("tx-checksum-ip-generic", false),
    ("tx-tcp-segmentation", false),
    ("tx-tcp-ecn-segmentation", false),
    ("tx-tcp-mangleid-segmentation", false),
    ("tx-tcp6-segmentation", false),
    ("tx-udp-segmentation", false),
    ("rx-gro", true),
];

impl Cabling for Veth {
    fn connect(&self, ends: [(&Namespace, &str); 2]) -> Result<[Link; 2]> {
        let [mut near, far] = ends.map(|(namespace, name)| {
            link_message([
                LinkAttribute::IfName(name.into()),
                LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
                LinkAttribute::NumRxQueues(self.queues),
                LinkAttribute::NumTxQueues(self.queues),
            ])
        });
        near.attributes.push(LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far))),
        ]));
        ends[0]
            .0
            .add_link(near)
            .context("cannot make a veth pair; is CONFIG_VETH set?")?;

        let [near, far] = ends.map(|(namespace, name)| namespace.link(name));
        let links = [near?, far?];
        for link in &links {
            if let Offloads::Wire = self.offloads {
                link.set_features(&WIRE_FEATURES)?;
            }
            link.set_up()?;
        }
        links.iter().try_for_each(Link::wait_until_usable)?;
        Ok(links)
    }
}

//! The entries of the bridges' forwarding databases.

use std::io;
use std::time::Duration;

use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{self, GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourExtFlags, NeighbourMessage, NeighbourState,
};
use tightwire_packet::ethernet::Mac;

use super::Netlink;
use super::bridge::from_clock_t;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FdbKey {
    pub bridge: u32,
    /// Zero without VLAN filtering.
    pub vlan: u16,
    pub mac: Mac,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FdbEntry {
    /// The bridge hands frames for the MAC to this host.
    Local,
    /// The MAC is behind the bridge's member with the index `member`.
    Behind {
        member: u32,
        /// The time since the bridge last saw a frame from the MAC.
        age: Duration,
    },
    /// The MAC waits to be authorised on a locked port, or is no host's address.
    Unusable,
}

impl FdbEntry {
    /// Returns `None` for an entry that belongs to a device itself, and not to its bridge.
    pub(crate) fn read(message: &NeighbourMessage) -> Option<(FdbKey, Self)> {
        let (mut bridge, mut vlan, mut mac) = (None, 0, None);
        let (mut age, mut is_locked) = (Duration::ZERO, false);
        for attribute in &message.attributes {
            match attribute {
                &NeighbourAttribute::Controller(index) => bridge = Some(index),
                &NeighbourAttribute::Vlan(id) => vlan = id,
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::try_from(&**bytes).ok(),
                NeighbourAttribute::CacheInfo(info) => age = from_clock_t(info.updated),
                NeighbourAttribute::ExtFlags(flags) => {
                    is_locked = flags.contains(NeighbourExtFlags::Locked);
                }
                _ => {}
            }
        }
        let (bridge, mac, member) = (bridge?, mac?, message.header.ifindex);
        let is_multicast = mac[0] & 1 != 0;
        let entry = match message.header.state {
            _ if is_locked || is_multicast || mac == [0; 6] => Self::Unusable,
            NeighbourState::Permanent => Self::Local,
            _ => Self::Behind { member, age },
        };
        Some((FdbKey { bridge, vlan, mac }, entry))
    }
}

fn of_reply(reply: RouteNetlinkMessage) -> Option<(FdbKey, FdbEntry)> {
    match reply {
        NewNeighbour(message) => FdbEntry::read(&message),
        _ => None,
    }
}

fn request() -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = AddressFamily::Bridge;
    message
}

impl Netlink {
    /// Returns `None` also if netlink fails.
    pub fn fdb_entry(&mut self, key: FdbKey) -> Option<FdbEntry> {
        let mut message = request();
        message.attributes = vec![
            NeighbourAttribute::Controller(key.bridge),
            NeighbourAttribute::LinkLayerAddress(key.mac.into()),
        ];
        (message.attributes).extend((key.vlan != 0).then_some(NeighbourAttribute::Vlan(key.vlan)));
        Some(of_reply(self.request(GetNeighbour(message), 0).ok()??)?.1)
    }

    /// Dumps the entries of one member of a bridge.
    pub(crate) fn for_each_fdb_entry(
        &mut self,
        member: u32,
        mut on_entry: impl FnMut(FdbKey, FdbEntry),
    ) -> io::Result<()> {
        let mut message = request();
        message.header.ifindex = member;
        self.dump_filtered(GetNeighbour(message), |reply| {
            (of_reply(reply).into_iter()).for_each(|(key, entry)| on_entry(key, entry));
        })
    }
}

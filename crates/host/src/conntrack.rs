//! Asks connection tracking whether NAT translates a peer's outer packets.

use std::collections::HashMap;
use std::net::SocketAddr;

use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Status, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use crate::netlink::{Channel, Link, Module, NFNETLINK_MISSING};
use crate::{ethtool, sysctl};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OuterNat {
    None,
    /// Linux must send the packets, even if a setting lets their plaintext skip the firewall.
    Translated,
    /// Linux must send the packets, and without GSO. Since 6.11 Linux accepts UDP GSO on a device
    /// without checksum offload, such as PPPoE, but NAT then damages each segment's checksum.
    TranslatedWithoutGso,
}

pub struct Conntrack {
    channel: Channel,
    module: Module,
    /// A cache of each device's active offloads.
    offloads: HashMap<u32, Vec<String>>,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self {
            channel: Channel::new(NETLINK_NETFILTER),
            module: Module::new("/sys/module/nf_conntrack_netlink"),
            offloads: HashMap::new(),
        }
    }
}

impl Conntrack {
    /// Tells whether NAT translates the datagrams from `local` to `remote`, which leave by `link`.
    /// Either end may have begun the flow. If conntrack cannot be read, it counts as translated.
    pub fn outer_nat(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        link: Option<&Link>,
    ) -> OuterNat {
        // A ctnetlink request would load conntrack's modules on a host that does not use them.
        if !sysctl::has_conntrack_entries() || !self.translates(local, remote) {
            return OuterNat::None;
        }
        let of_family = match remote {
            SocketAddr::V4(_) => "tx-checksum-ipv4",
            SocketAddr::V6(_) => "tx-checksum-ipv6",
        };
        let offloads_checksums = link.is_some_and(|link| {
            let read = || ethtool::active_offloads(&link.name).unwrap_or_default();
            let offloads = self.offloads.entry(link.index).or_insert_with(read);
            (offloads.iter()).any(|it| it == of_family || it == "tx-checksum-ip-generic")
        });
        match offloads_checksums {
            true => OuterNat::Translated,
            false => OuterNat::TranslatedWithoutGso,
        }
    }

    /// Clears the cached offloads, since `ethtool -K` may have changed them.
    pub fn forget_offloads(&mut self) {
        self.offloads.clear();
    }

    fn translates(&mut self, source: SocketAddr, destination: SocketAddr) -> bool {
        let tuple = vec![
            Tuple::Ip(vec![
                IPTuple::SourceAddress(source.ip()),
                IPTuple::DestinationAddress(destination.ip()),
            ]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol(Protocol::Udp),
                ProtoTuple::SourcePort(source.port()),
                ProtoTuple::DestinationPort(destination.port()),
            ]),
        ];
        let family = match source {
            SocketAddr::V4(_) => Family::IPv4,
            SocketAddr::V6(_) => Family::IPv6,
        };
        // The kernel finds an entry by either of its two tuples.
        let message = ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleOrig(tuple)]);
        let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message);
        let get = || self.channel.get(request, read_status);
        match self.module.request(&NFNETLINK_MISSING, get) {
            Ok(Some(status)) => status.intersects(Status::SrcNat | Status::DstNat),
            Ok(None) => true,
            Err(error) => error.raw_os_error() != Some(libc::ENOENT),
        }
    }
}

fn read_status(reply: NetfilterMessage) -> Option<Status> {
    let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = reply.inner else {
        return None;
    };
    attributes.into_iter().find_map(|it| match it {
        ConntrackAttribute::CtaStatus(status) => Some(status),
        _ => None,
    })
}

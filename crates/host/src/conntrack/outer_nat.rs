//! Asks connection tracking whether NAT translates a peer's outer packets.

use std::collections::HashMap;
use std::net::SocketAddr;

use tightwire_packet::{Transport, Tuple};

use super::Conntrack;
use crate::ethtool;
use crate::netlink::Link;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OuterNat {
    None,
    /// Linux sends the packets unless their flow is offloaded, whatever their plaintext may skip.
    Translated,
    /// Linux must also send them without GSO. Since 6.11 Linux accepts UDP GSO on a device
    /// without checksum offload, such as PPPoE, but NAT then damages each segment's checksum.
    TranslatedWithoutGso,
}

#[derive(Default)]
pub struct OuterNatProbe {
    conntrack: Conntrack,
    /// A cache of each device's active offloads.
    offloads: HashMap<u32, Vec<String>>,
}

impl OuterNatProbe {
    /// Tells whether NAT translates the datagrams from `local` to `remote`, which leave by `link`.
    /// Either end may have begun the flow. If conntrack cannot be read, it counts as translated.
    pub fn outer_nat(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        link: Option<&Link>,
    ) -> OuterNat {
        if !self.translates(local, remote) {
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
        let tuple = Tuple {
            transport: Transport::Udp,
            source,
            destination,
        };
        let is_changed = |[original, reply]: [Tuple; 2]| original != reply.inverse();
        (self.conntrack.entry(tuple))
            .map_or(true, |entry| entry.is_some_and(|it| is_changed(it.tuples)))
    }
}

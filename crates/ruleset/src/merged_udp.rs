//! Decides whether the rules treat a GSO packet of UDP as they would treat each of its datagrams.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use tightwire_packet::{Transport, Tuple};

use crate::packet::Subject;
use crate::walk::{Halt, UNKNOWN_MARK, Walk};
use crate::{Conntrack, Device, Flow, Objection, RuleSet};

/// The walk ignores this device's name and index, since merged datagrams may use any device.
const ANY_DEVICE: Option<Device> = Some(Device {
    index: 0,
    name: "",
    is_bridged: false,
});
/// The walk ignores this entry's fields, since merged datagrams may belong to any connection.
const ANY_ENTRY: Option<Conntrack> = Some(Conntrack {
    is_reply: false,
    status: 0,
    mark: 0,
});

/// Datagrams that netfilter would see merged, where kernel WireGuard has it see each one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergedUdp {
    /// Datagrams that the lanes write to a TUN device.
    Decrypted,
    /// Datagrams that the socket with this port sends.
    SentFrom(u16),
    /// Datagrams for this port. GRO looks for the socket before routing, so they may be forwarded too.
    ArrivingAt(u16),
}

impl RuleSet {
    /// Fails if the datagrams could reach a rule that reads their length or payload, keeps state
    /// for them, logs them or changes them.
    ///
    /// Anyone can send to a listen port, and most firewalls log or count what they refuse. So for
    /// outer packets, a rule is ignored if every packet that meets it is dropped anyway.
    pub fn judge_merged(&self, datagrams: MergedUdp) -> Result<(), Objection> {
        let incoming = [(ANY_DEVICE, None), (ANY_DEVICE, ANY_DEVICE)];
        let (paths, source, destination) = match datagrams {
            MergedUdp::Decrypted => (&incoming[..], 0, 0),
            MergedUdp::SentFrom(port) => (&[(None, ANY_DEVICE)][..], port, 0),
            MergedUdp::ArrivingAt(port) => (&incoming[..], 0, port),
        };
        let addresses: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        for any_address in addresses {
            let tuple = Tuple {
                transport: Transport::Udp,
                source: (any_address, source).into(),
                destination: (any_address, destination).into(),
            };
            for &(input, output) in paths {
                let flow = Flow {
                    input,
                    output,
                    before: tuple,
                    after: tuple,
                    conntrack: ANY_ENTRY,
                    mark: 0,
                };
                self.judge_merged_flow(&flow, datagrams == MergedUdp::Decrypted)?;
            }
        }
        Ok(())
    }

    fn judge_merged_flow(&self, flow: &Flow, counts_dropped: bool) -> Result<(), Objection> {
        let mut walk = Walk::new(self, flow, Subject::Merged);
        let blame = match walk.run(UNKNOWN_MARK, UNKNOWN_MARK) {
            Ok(state) => state.blame,
            Err(Halt::Lost(blame)) => Some(blame),
            Err(Halt::Dropped(_) | Halt::NoEntry) => None,
        };
        let blame = blame.or(walk.blame_of_dropped.filter(|_| counts_dropped));
        blame.map_or(Ok(()), |it| Err(self.per_packet(flow, it, false)))
    }
}

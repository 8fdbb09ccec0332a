//! A router that leaves the far side's packets to the test, which may hold, change or repeat them.

use std::net::IpAddr;

use crate::network::WAN;
use crate::rig::{INITIATION, Network};
use crate::traffic::{IpPacket, Tap, UDP_HEADER, send_gso};

/// An IPv6 header, UDP and a keepalive.
const LONGEST_KEEPALIVE: usize = 40 + UDP_HEADER + 32;

pub struct Relay {
    from_far: Tap,
    to_near: Tap,
    ours: IpAddr,
    router_mac: [u8; 6],
    gateway_mac: [u8; 6],
}

impl Relay {
    /// From now on the router forwards nothing that comes from the far side.
    pub fn new(network: &Network) -> Self {
        let (router, near) = (&network.router, &network.near);
        network.drop_from_far_side();
        Self {
            from_far: Tap::open(&router.link(&network.far).unwrap()).unwrap(),
            to_near: network.wan_tap(),
            ours: near.outside(network.setup.outer).address,
            router_mac: router.link(near).unwrap().mac().unwrap(),
            gateway_mac: near.gateway.link(WAN).unwrap().mac().unwrap(),
        }
    }

    /// Takes the next `count` packets for Tightwire. Skips keepalives, and the initiations that the
    /// far side sends after 15 s without an answer.
    pub fn take(&self, count: usize) -> Vec<IpPacket> {
        let is_wanted = |packet: &IpPacket| {
            let message_type = packet.payload().get(UDP_HEADER..UDP_HEADER + 4);
            let is_initiation = message_type == Some(&INITIATION.to_le_bytes());
            let has_data =
                packet.is_fragment() || packet.length() > LONGEST_KEEPALIVE && !is_initiation;
            packet.destination() == self.ours && has_data
        };
        let packets = (self.from_far).gather(count, |packet| Some(packet).filter(is_wanted));
        let packets = packets.unwrap();
        assert_eq!(packets.len(), count);
        packets
    }

    /// Sends the packets' messages to Tightwire as one GSO packet, from a socket on the router.
    pub fn pass_as_burst(network: &Network, packets: &[IpPacket]) {
        let (near, outer) = (&network.near, network.setup.outer);
        let messages = Vec::from_iter(packets.iter().map(|it| &it.payload()[UDP_HEADER..]));
        let router = network.router.host(near, outer).udp_socket().unwrap();
        let ours = (near.outside(outer).address, network.ours.listen_port).into();
        send_gso(&router, ours, &messages).unwrap();
    }

    pub fn pass(&self, packet: &IpPacket) {
        let frame = packet.to_frame(self.router_mac, self.gateway_mac);
        self.to_near.inject_bytes(&frame).unwrap();
    }
}

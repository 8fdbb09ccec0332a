//! Long connections through a gateway that has a firewall, and what becomes of them.

mod connection;
pub mod conntrack;
mod delay;
mod flows;
mod segments;
mod services;

pub use connection::{Connection, Dial, Protocol};
pub use delay::{LEGACY_DELAY, NFTABLES_DELAY, assert_stops_within};
pub use flows::{
    Direction, Flow, assert_not_offloaded, flow_of, flows, wait_for_no_flow, wait_for_offload,
    wait_for_only_fast,
};
pub use segments::{CraftedConnection, Segment, TcpEnd, flags};
pub use services::Services;

use crate::Gateway;
use crate::firewall::load;
use crate::network::Family;
use crate::rig::{Network, Setup};

/// A firewall under which a connection dies if its conntrack entry is lost or wrong: what is
/// invalid is dropped, and a new entry would get another port. Tests add their own rules to the
/// chains `first` and `translate`.
const STATEFUL: &str = "table inet test {
    chain first {
    }
    chain translate {
    }
    chain routed {
        type filter hook forward priority filter; policy drop
        jump first
        ct state established,related accept
        ct state new accept
    }
    chain local {
        type filter hook input priority filter
        ct state established,related accept
        ct state invalid drop
    }
    chain hide {
        type nat hook postrouting priority srcnat
        jump translate
        oifname != wan0 meta l4proto { 6, 17 } masquerade fully-random
    }
}";

impl Setup {
    /// Like [`Self::network`], with a stateful firewall that masquerades each side from the other.
    pub fn stateful_network(self) -> Network {
        let network = self.network();
        load(&network, STATEFUL);
        // Conntrack must not pick a connection up in the middle.
        conntrack::set(&network, "tcp_loose", 0);
        network
    }

    /// Starts both gateways on a [`Self::stateful_network`].
    pub fn connect_stateful(self) -> (Network, Gateway) {
        let network = self.stateful_network();
        let gateway = network.start_established();
        (network, gateway)
    }
}

impl Network {
    pub fn start_established(&self) -> Gateway {
        let gateway = self.start();
        self.establish();
        gateway
    }

    /// Has the far side reach the router's addresses on the near link through the tunnel, so that
    /// the router can stand for a server on the Internet.
    pub fn tunnel_to_the_router(&mut self) {
        let servers = Family::BOTH.map(|it| self.router.host(&self.near, it));
        let prefixes = servers.map(|server| ipnet::IpNet::from(server.address));
        self.theirs.peers[0].allowed_ips.extend(prefixes);
        self.stock.apply(&self.theirs).unwrap();
    }
}

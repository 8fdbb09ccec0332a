//! A site with two gateways, as the examples draw it, and a remote site.
//!
//! ```text
//!              ,-- gateway --.
//! LAN switch -<               >- WAN switch --- Internet --- remote gateway --- host
//!              `-- gateway --'
//! ```

mod flows;
mod machine;

use crate::network::{Cabling, Family, Host, LAN, Link, Namespace, Router, Site, Veth, WAN};
use crate::rig::ip;
use crate::{Peer, Stock, Tunnel};
use tightwire_protocol::PrivateKey;

pub use flows::{FLOWS, Flows};
pub use machine::Machine;

/// The link of [`Cluster::flows`] that every sealed packet crosses once.
pub const REMOTE_LINK: usize = 0;

pub struct Cluster {
    pub gateways: [Namespace; 2],
    /// The namespace with the bridges `lan` and `wan`.
    pub switches: Namespace,
    pub internet: Router,
    pub remote: Site,
}

impl Cluster {
    /// The gateways' addresses end in 2 and 3, and on the LAN they begin with `lan`.
    pub fn new(lan: &str) -> Self {
        let internet = Router::new().unwrap();
        let cluster = Self {
            gateways: [(); 2].map(|()| Namespace::new().unwrap()),
            switches: Namespace::new().unwrap(),
            remote: internet.add_site(4, &Veth::WIRE).unwrap(),
            internet,
        };
        for switch in ["lan", "wan"] {
            ip(
                &cluster.switches,
                &format!("link add {switch} up type bridge mcast_snooping 0"),
            );
        }
        let on_wan = |port: &str, namespace, name, end: usize| {
            let link = cluster.plug("wan", port, namespace, name, &format!("203.0.113.{end}/27"));
            link.add_address(format!("2001:db8:f::{end}/64").parse().unwrap())
                .unwrap();
        };
        on_wan("uplink", cluster.internet.namespace(), "cluster", 1);
        for (number, gateway) in cluster.gateways.iter().enumerate() {
            gateway.forward().unwrap();
            let address = format!("{lan}.{}/24", number + 2);
            cluster.plug("lan", &format!("lan{number}"), gateway, LAN, &address);
            on_wan(&format!("wan{number}"), gateway, WAN, number + 2);
            // Traffic that a tunnel fails to take leaks through these default routes.
            ip(gateway, "route add default via 203.0.113.1");
            ip(gateway, "route add default via 2001:db8:f::1");
        }
        cluster
    }

    /// Gives `namespace` the device `name`, and connects it to the port `port` of `switch`.
    pub fn plug(
        &self,
        switch: &str,
        port: &str,
        namespace: &Namespace,
        name: &str,
        address: &str,
    ) -> Link {
        let ends = [(&self.switches, port), (namespace, name)];
        let [port, link] = Veth::WIRE.connect(ends).unwrap();
        port.join_bridge(&self.switches.link(switch).unwrap())
            .unwrap();
        link.add_address(address.parse().unwrap()).unwrap();
        link
    }

    /// A host on the LAN switch, with a default route through `router`.
    pub fn add_host(&self, router: &str) -> Host {
        let (namespace, address) = (Namespace::new().unwrap(), [192, 0, 2, 10].into());
        self.plug("lan", "host", &namespace, "eth0", "192.0.2.10/24");
        ip(&namespace, &format!("route add default via {router}"));
        Host { namespace, address }
    }

    /// Runs stock WireGuard on the remote site. It knows no endpoint.
    pub fn start_remote_peer(&self, ours: &PrivateKey) -> (Tunnel, Stock) {
        let mut theirs = Tunnel::new(&self.remote);
        theirs.addresses.clear();
        theirs.peers.push(Peer {
            public_key: ours.public_key(),
            preshared_key: None,
            endpoint: None,
            allowed_ips: vec!["192.0.2.0/24".parse().unwrap()],
        });
        let stock = Stock::usual(&self.remote.gateway, &theirs).unwrap();
        (theirs, stock)
    }

    /// Starts flows in both directions, and captures the remote site's and both gateways' WAN
    /// links.
    pub fn flows(&self, near: &Host) -> Flows {
        let far = self.remote.host(Family::V4);
        let [first, second] = ["wan0", "wan1"].map(|it| self.switches.link(it).unwrap());
        let watched = [self.internet.link(&self.remote).unwrap(), first, second];
        Flows::start(
            &[(near.clone(), far.clone()), (far, near.clone())],
            &watched,
        )
    }

    /// Disconnects a gateway without notice to the others, as a power cut would.
    pub fn cut_off(&self, gateway: usize) {
        for switch in ["lan", "wan"] {
            ip(
                &self.switches,
                &format!("link set {switch}{gateway} nomaster"),
            );
        }
    }
}

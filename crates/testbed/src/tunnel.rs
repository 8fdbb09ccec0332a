//! A tunnel's settings, whichever program runs it.

use std::net::SocketAddr;

use ipnet::IpNet;
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::TunnelName;
use crate::network::{Family, Site};

#[derive(Clone)]
pub struct Tunnel {
    pub name: TunnelName,
    pub private_key: PrivateKey,
    pub listen_port: u16,
    pub addresses: Vec<IpNet>,
    pub peers: Vec<Peer>,
    /// Further lines of Tightwire's `[interface]` table.
    pub options: Vec<String>,
}

#[derive(Clone)]
pub struct Peer {
    pub public_key: PublicKey,
    pub preshared_key: Option<PresharedKey>,
    /// Without an endpoint, the tunnel cannot initiate a handshake.
    pub endpoint: Option<SocketAddr>,
    pub allowed_ips: Vec<IpNet>,
}

impl Tunnel {
    /// A tunnel's MTU on links of 1500 bytes.
    pub const MTU: usize = 1420;

    /// A tunnel for `site`'s gateway, with a fresh name and key and no peers.
    pub fn new(site: &Site) -> Self {
        Self {
            name: TunnelName::unique(),
            private_key: PrivateKey::generate(&mut rand::rng()),
            listen_port: 51820,
            addresses: Family::BOTH
                .map(|family| site.inside(family).address.into())
                .into(),
            peers: Vec::new(),
            options: Vec::new(),
        }
    }

    /// Tunnels for two sites that are each other's only peer. The first can initiate.
    pub fn pair(first: &Site, second: &Site, outer: Family) -> (Self, Self) {
        let (mut near, mut far) = (Self::new(first), Self::new(second));
        near.peers.push(far.as_peer(second, Some(outer)));
        far.peers.push(near.as_peer(first, None));
        (near, far)
    }

    /// This tunnel on `site` as a peer of other tunnels. It has an endpoint if `outer` is given.
    pub fn as_peer(&self, site: &Site, outer: Option<Family>) -> Peer {
        Peer {
            public_key: self.private_key.public_key(),
            preshared_key: None,
            endpoint: outer.map(|family| (site.outside(family).address, self.listen_port).into()),
            allowed_ips: site.prefixes(),
        }
    }

    /// The tunnel as Tightwire's configuration.
    pub fn to_toml(&self) -> String {
        let mut lines = vec![
            "[interface]".into(),
            format!("name = \"{}\"", self.name),
            format!("private_key = \"{}\"", *self.private_key.to_base64()),
            format!("listen_port = {}", self.listen_port),
            format!("address = {}", toml_list(&self.addresses)),
        ];
        lines.extend(self.options.iter().cloned());
        for peer in &self.peers {
            lines.push("[[peer]]".into());
            lines.push(format!("public_key = \"{}\"", peer.public_key));
            if let Some(key) = &peer.preshared_key {
                lines.push(format!("preshared_key = \"{}\"", *key.to_base64()));
            }
            lines.extend(
                peer.endpoint
                    .map(|endpoint| format!("endpoint = \"{endpoint}\"")),
            );
            lines.push(format!("allowed_ips = {}", toml_list(&peer.allowed_ips)));
        }
        lines.join("\n") + "\n"
    }

    /// The tunnel as a file for wg-quick, with further lines for its `[Interface]`.
    pub fn to_wg_quick(&self, more: &str) -> String {
        let addresses = self.addresses.iter().map(|it| format!("Address = {it}\n"));
        let head = format!("[Interface]\n{}{more}\n", addresses.collect::<String>());
        self.to_wg_conf().replacen("[Interface]\n", &head, 1)
    }

    /// The tunnel as a file for `wg`.
    pub fn to_wg_conf(&self) -> String {
        let mut lines = vec![
            "[Interface]".into(),
            format!("PrivateKey = {}", *self.private_key.to_base64()),
            format!("ListenPort = {}", self.listen_port),
        ];
        for peer in &self.peers {
            lines.push(format!("[Peer]\nPublicKey = {}", peer.public_key));
            if let Some(key) = &peer.preshared_key {
                lines.push(format!("PresharedKey = {}", *key.to_base64()));
            }
            lines.extend(peer.endpoint.map(|at| format!("Endpoint = {at}")));
            let prefixes = peer.allowed_ips.iter();
            lines.extend(prefixes.map(|prefix| format!("AllowedIPs = {prefix}")));
        }
        lines.join("\n") + "\n"
    }
}

/// Formats a TOML array of strings that need no escapes.
pub(crate) fn toml_list(items: &[impl ToString]) -> String {
    format!(
        "{:?}",
        items.iter().map(ToString::to_string).collect::<Vec<_>>()
    )
}

//! Starts and stops the contenders in a gateway's namespace.

use std::any::Any;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tightwire_benches::name_of;
use tightwire_protocol::PrivateKey;
use tightwire_tests::network::{Link, Namespace};
use tightwire_tests::{
    Dataplane, Gateway, Implementation, Ipsec, IpsecEnd, Packets, Peer, Status, Stock, Tunnel,
    TunnelName, machine,
};

use super::floor::Floor;
use super::scraper::{self, Scraper};
use super::{Contender, Design, Variant, openvpn, peers_folder};
use crate::network::rig::ETHERNET_MTU;
use crate::network::side::{Mac, Side};

/// The bytes that WireGuard reserves in the WAN's MTU for its headers.
const OVERHEAD: usize = 80;
/// This many packets may take the kernel path before the neighbours are resolved.
const FIRST_PACKETS: u64 = 20;
pub const HUB_PEERS: u32 = 1000;

/// The CPUs that the measured gateway gets, and the far gateway's role.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scenario {
    /// The gateway gets the second CPU. The far gateway only answers handshakes.
    OneCore,
    /// Like `OneCore`, but the gateway gets every CPU except the first, which is the sender's.
    SpareCores,
    /// Nothing is pinned or tuned for one core, and both gateways run the same contender.
    EndToEnd,
    /// Like `EndToEnd`, but the far gateway has many peers, and masquerades them on its LAN.
    Hub,
    /// Like `EndToEnd`, but a far Tightwire takes the kernel path, whatever the near one does.
    NearOnly,
}

impl Scenario {
    pub fn is_end_to_end(self) -> bool {
        matches!(self, Self::EndToEnd | Self::Hub | Self::NearOnly)
    }
}

/// Both sides' keys, made for one run. The arrays are indexed by [`Side`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Secrets {
    wireguard: [String; 2],
    ipsec: [[u8; 20]; 2],
    openvpn: String,
}

/// The namespace and ports of one gateway, in which the contenders run one after another.
pub struct Node {
    pub side: Side,
    /// The LAN port and the WAN port.
    pub ports: [Link; 2],
    /// The MAC address of the neighbour on each port.
    pub neighbours: [Mac; 2],
    pub secrets: Secrets,
}

/// A running contender. Dropping it kills the contender, but only `stop` removes its routes.
pub struct Running {
    pub tightwire: Option<Gateway>,
    /// The packets that may have taken the kernel path, beyond a hundredth of all.
    allowed_kernel_packets: u64,
    scraper: Option<Scraper>,
    other: Option<Box<dyn Any>>,
    namespace: Namespace,
    name: TunnelName,
    /// The arguments with which `ip` removes a route or device that would outlast the contender.
    undo: Option<String>,
}

impl Secrets {
    pub fn new(contenders: &[Contender]) -> Result<Self> {
        let key = |_| {
            PrivateKey::generate(&mut rand::rng())
                .to_base64()
                .to_string()
        };
        let identity = (contenders.contains(&Contender::Openvpn)).then(openvpn::new_identity);
        Ok(Self {
            wireguard: [(); 2].map(key),
            ipsec: rand::random(),
            openvpn: identity.transpose()?.unwrap_or_default(),
        })
    }

    pub fn private_key(&self, side: Side) -> Result<PrivateKey> {
        Ok(self.wireguard[side as usize].parse()?)
    }

    /// Only the near side initiates.
    fn tunnel(&self, side: Side) -> Result<Tunnel> {
        let peer = Peer {
            public_key: self.private_key(side.other())?.public_key(),
            preshared_key: None,
            endpoint: (side == Side::Near).then(|| Side::Far.endpoint()),
            allowed_ips: vec![side.other().prefix()],
        };
        Ok(Tunnel {
            name: TunnelName::unique(),
            private_key: self.private_key(side)?,
            listen_port: side.endpoint().port(),
            addresses: Vec::new(),
            peers: vec![peer],
            options: Vec::new(),
        })
    }

    fn start_ipsec(&self, namespace: &Namespace, side: Side) -> Result<Ipsec> {
        let [local, remote] = [side, side.other()].map(|side| IpsecEnd {
            address: side.endpoint().ip(),
            prefix: side.prefix(),
            key: self.ipsec[side as usize],
        });
        Ipsec::start(namespace, local, remote)
    }
}

impl Node {
    /// The longest inner packet.
    pub fn mtu(&self) -> Result<usize> {
        let wan = self.ports[1].mtu()? as usize;
        // With real NICs, the far LAN is a veth with the default MTU.
        let lan = match self.ports[0].is_veth()? {
            true => self.ports[0].mtu()? as usize,
            false => ETHERNET_MTU as usize,
        };
        Ok(wan.saturating_sub(OVERHEAD).min(lan))
    }

    pub fn start(&self, variant: Variant, scenario: Scenario) -> Result<Running> {
        let (side, mtu, cpus) = (self.side, self.mtu()?, machine::cpus()?);
        let only_answers = side == Side::Far && !scenario.is_end_to_end();
        let cpus = match scenario {
            Scenario::EndToEnd | Scenario::Hub | Scenario::NearOnly => &cpus[..],
            _ if only_answers => &cpus[..1],
            Scenario::OneCore => &cpus[1..2],
            Scenario::SpareCores => &cpus[1..],
        };
        let namespace = self.ports[0].namespace().confined_to_any(cpus);
        let mut tunnel = self.secrets.tunnel(side)?;
        if side == Side::Far && scenario == Scenario::Hub {
            tunnel.peers.extend((1..HUB_PEERS).map(idle_spoke));
            self.masquerade()?;
        }
        let name = tunnel.name.clone();
        let (mut tightwire, mut undo) = (None, None);
        let mut route = || {
            let (prefix, router) = (side.other().prefix(), side.other().endpoint().ip());
            undo = Some(format!("route delete {prefix}"));
            self.ports[1].add_route(prefix, Some(router))
        };
        let other: Box<dyn Any> = match variant.contender() {
            Contender::Tightwire => {
                tunnel.options.push(format!("mtu = {mtu}"));
                let binary = crate::network::binary()?;
                let dataplane = match (side, scenario) {
                    (Side::Far, Scenario::NearOnly) => Dataplane::KERNEL,
                    _ => self.dataplane(variant, only_answers)?,
                };
                tightwire = Some(Gateway::start(binary, &namespace, &[tunnel], dataplane)?);
                Box::new(())
            }
            Contender::Floor if !only_answers => Box::new(Floor::start(
                &namespace,
                self,
                variant == Variant::ReorderingFloor,
            )?),
            Contender::Floor | Contender::Router => Box::new(route()?),
            Contender::Ipsec => {
                route()?;
                Box::new(self.secrets.start_ipsec(&namespace, side)?)
            }
            Contender::KernelWireguard => {
                undo = Some(format!("link delete {name}"));
                Box::new(Stock::kernel(&namespace, &tunnel, mtu)?)
            }
            Contender::Openvpn => {
                let identity = &self.secrets.openvpn;
                Box::new(openvpn::start(&namespace, side, &name, identity, mtu)?)
            }
            other => {
                let implementation = other.implementation().context("it has no program")?;
                let command = command(implementation, cpus.len())?;
                Box::new(Stock::start_with_mtu(command, &namespace, &tunnel, mtu)?)
            }
        };
        let is_scraped = variant == Variant::Scraped && !only_answers;
        Ok(Running {
            tightwire,
            allowed_kernel_packets: FIRST_PACKETS,
            scraper: is_scraped.then(|| Scraper::start(namespace.clone())),
            other: Some(other),
            namespace,
            name,
            undo,
        })
    }

    /// Adds a masquerade rule, which lasts as long as the namespace.
    fn masquerade(&self) -> Result<()> {
        let (lan, hook) = (&self.ports[0], "type nat hook postrouting priority srcnat");
        let rules = format!(
            "add table ip hub; flush table ip hub; add chain ip hub out {{ {hook}; }}; \
             add rule ip hub out oifname {} masquerade",
            lan.name()
        );
        lan.namespace().run("nft", [rules])?.success().map(drop)
    }

    fn dataplane(&self, variant: Variant, only_answers: bool) -> Result<Dataplane> {
        if only_answers || variant == Variant::KernelPath {
            return Ok(Dataplane::KERNEL);
        }
        let design = match variant {
            Variant::Tightwire(design) => design,
            _ => Design::Auto,
        };
        // `Dataplane` holds static strings, so each start leaks a few bytes.
        let names = self
            .ports
            .iter()
            .map(|port| &*port.name().to_owned().leak());
        Ok(Dataplane {
            ports: names.collect::<Vec<_>>().leak(),
            threading: name_of(design).leak(),
            options: if variant == Variant::Scraped {
                scraper::SETTINGS
            } else {
                &[]
            },
            ..match self.ports[1].is_veth()? && variant != Variant::BestPath {
                true => Dataplane::COPY,
                false => Dataplane::AUTO,
            }
        })
    }
}

impl Running {
    /// Allows the kernel path for all packets so far, and returns Tightwire's status.
    pub fn allow_kernel_path_so_far(&mut self) -> Result<Option<Status>> {
        let status = self.tightwire.as_ref().map(Gateway::status).transpose()?;
        if let Some(status) = &status {
            self.allowed_kernel_packets = status.packets.kernel.total() + FIRST_PACKETS;
        }
        Ok(status)
    }

    /// Fails if Tightwire's packets did not take the fast path.
    pub fn check_path(&self) -> Result<()> {
        let Some(gateway) = &self.tightwire else {
            return Ok(());
        };
        let status = gateway.status()?;
        let Packets { fast, kernel } = status.packets;
        ensure!(
            status.ports.iter().all(|port| port.kernel_path_chosen)
                || kernel.total() <= fast.total() / 100 + self.allowed_kernel_packets,
            "the packets did not take the fast path\n{}",
            gateway.report()
        );
        Ok(())
    }

    /// Checks the path, and restores the namespace.
    pub fn stop(mut self) -> Result<()> {
        self.scraper.take().map_or(Ok(()), Scraper::finish)?;
        self.check_path()?;
        if let Some(mut gateway) = self.tightwire.take() {
            gateway.command(&["down", self.name.as_str()])?.success()?;
            gateway.process().finish()?;
        }
        drop(self.other.take());
        let undo = self.undo.as_ref();
        undo.map_or(Ok(()), |words| self.namespace.ip(words).map(drop))
    }
}

/// A peer that never sends. Its address is in the range that RFC 2544 reserves for benchmarks.
fn idle_spoke(number: u32) -> Peer {
    let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number);
    Peer {
        public_key: PrivateKey::generate(&mut rand::rng()).public_key(),
        preshared_key: None,
        endpoint: None,
        allowed_ips: vec![IpAddr::from(address).into()],
    }
}

/// Sets up a kernel tunnel in an empty namespace, to find out whether the kernel supports it.
pub fn try_in_kernel(contender: Contender, namespace: &Namespace) -> Result<()> {
    let (secrets, side) = (Secrets::new(&[])?, Side::Far);
    match contender {
        Contender::Ipsec => secrets.start_ipsec(namespace, side).map(drop),
        _ => Stock::kernel(namespace, &secrets.tunnel(side)?, Tunnel::MTU).map(drop),
    }
}

pub fn wireguard_go_on_one_core() -> Result<std::process::Command> {
    command(Implementation::WireguardGo, 1)
}

/// The command that runs `implementation` with a thread for each CPU.
fn command(implementation: Implementation, cpus: usize) -> Result<std::process::Command> {
    let (mut command, cpus) = (implementation.command(&peers_folder()?), cpus.to_string());
    match implementation {
        Implementation::WireguardGo => command.env("GOMAXPROCS", cpus).env("LOG_LEVEL", "error"),
        Implementation::Boringtun => command.args(["--threads", &cpus]),
        Implementation::Gotatun => command.env("TOKIO_WORKER_THREADS", cpus),
    };
    Ok(command)
}

//! The network around the guest, and one contender's tunnel through it.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ipnet::IpNet;
use tightwire_benches::firewall::stateful_firewall;
use tightwire_tests::network::Family::V4;
use tightwire_tests::network::{Host, Link, Namespace, Site, Veth};
use tightwire_tests::traffic::Pipe;
use tightwire_tests::{Dataplane, Gateway, Peer, Status, Tunnel};

use crate::flow::Direction;
use crate::guest::{Guest, Nic};

const GUEST_LAN: &str = "198.51.100.1/27";
const NEAR_HOST: &str = "198.51.100.10/27";
/// The host parts of the two gateways' addresses in the far site's WAN prefix.
const GUEST_WAN: u8 = 1;
const FAR_WAN: u8 = 2;
/// With these route metrics and sysctls, TCP sends a whole burst at once, in full GSO packets, and
/// does not retransmit while the guest is stopped.
const TCP_METRICS: &str = "mtu 1420 congctl reno initcwnd 2048 initrwnd 2048 rto_min 20s";
const TCP_SYSCTLS: [(&str, &str); 5] = [
    ("ipv4/tcp_rmem", "4096 8388608 8388608"),
    ("ipv4/tcp_wmem", "4096 8388608 8388608"),
    ("ipv4/tcp_min_tso_segs", "64"),
    ("ipv4/tcp_early_retrans", "0"),
    ("ipv4/tcp_no_metrics_save", "1"),
];

/// What runs in the guest for one row of the table.
#[derive(Clone, Copy)]
pub struct Scenario {
    pub nic: Nic,
    pub rules: Rules,
    pub contender: Contender,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Rules {
    None,
    /// A stateful firewall, and masquerade for the measured flows
    Nat,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Kernel,
    /// Binary 0 is the one under test, and the binaries of `--against` follow.
    Tightwire {
        binary: usize,
        xdp: Xdp,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Xdp {
    Auto,
    Copy,
}

/// The namespaces behind the two ports of one kind of NIC.
pub struct Network {
    near: Host,
    far: Site,
    pub lan_tap: Link,
    pub wan_tap: Link,
}

impl Network {
    pub fn new(guest: &Guest, nic: Nic) -> Result<Self> {
        let (router, host): (IpNet, IpNet) = (GUEST_LAN.parse()?, NEAR_HOST.parse()?);
        let (namespace, address) = (Namespace::new()?, host.addr());
        let far = Site::new(1, &Veth::DEFAULT)?;
        let [lan, wan] = nic.ports();
        let lan_tap = guest.take_tap(lan, &namespace)?;
        lan_tap.add_address(host)?;
        lan_tap.add_route(V4.everything(), Some(router.addr()))?;
        let wan_tap = guest.take_tap(wan, &far.gateway)?;
        wan_tap.add_address(far.wan_address(V4, FAR_WAN))?;
        for host in [&namespace, &far.host] {
            for (name, value) in TCP_SYSCTLS {
                host.sysctl(name, value)?;
            }
            let route = host.ip("route show default")?;
            host.ip(&format!("route change {route} {TCP_METRICS}"))?;
        }
        // Behind masquerade, the near host's connections end at the gateway's address.
        let (gateway, device) = (router.addr(), lan_tap.name());
        namespace.ip(&format!("route add {gateway} dev {device} {TCP_METRICS}"))?;
        let near = Host { namespace, address };
        Ok(Self {
            near,
            far,
            lan_tap,
            wan_tap,
        })
    }

    /// Sends a datagram through the tunnel in each direction, and waits for it.
    pub fn ping(&self) -> Result<()> {
        let far = self.far.host(V4);
        Pipe::open(&self.near, &far)?.carry(b"hello")?;
        Pipe::open(&far, &self.near)?.carry(b"hello")
    }

    /// The client, which is behind the tunnel, and the server.
    pub fn hosts(&self) -> (Host, Host) {
        (self.far.host(V4), self.near.clone())
    }
}

/// A running tunnel between a contender in the guest and the far gateway.
pub struct Setup<'a> {
    pub guest: &'a mut Guest,
    pub network: &'a Network,
    pub far_gateway: Gateway,
    pub scenario: Scenario,
    /// Tightwire's status at the last check. Kernel WireGuard has none.
    status: Option<Status>,
}

impl<'a> Setup<'a> {
    /// The far gateway is `far_binary` on its kernel path, whatever the contender is.
    pub fn start(
        guest: &'a mut Guest,
        network: &'a Network,
        scenario: Scenario,
        far_binary: &Path,
    ) -> Result<Self> {
        let far = &network.far;
        let (mut tunnel, mut far_tunnel) = (Tunnel::new(far), Tunnel::new(far));
        tunnel.addresses.clear();
        tunnel.peers.push(far_tunnel.as_peer(far, Some(V4)));
        far_tunnel.peers.push(Peer {
            allowed_ips: vec![GUEST_LAN.parse::<IpNet>()?.trunc()],
            ..tunnel.as_peer(far, None)
        });
        let mut dataplane = Dataplane::KERNEL;
        dataplane.threading = "single";
        let far_gateway = Gateway::start(far_binary, &far.gateway, &[far_tunnel], dataplane)?;

        let (name, ports @ [lan, wan]) = (&tunnel.name, scenario.nic.ports());
        let wan_address = far.wan_address(V4, GUEST_WAN);
        guest.run(&format!(
            "set_up {name} {lan} {GUEST_LAN} {wan} {wan_address}"
        ))?;
        if scenario.rules == Rules::Nat {
            let rules = stateful_firewall(lan, tunnel.listen_port);
            fs::write(guest.shared_file("rules"), rules)?;
            guest.run("nft -f /results/rules")?;
        }
        let config = guest.shared_file("tunnel");
        if let Contender::Tightwire { binary, xdp } = scenario.contender {
            let mut dataplane = [Dataplane::AUTO, Dataplane::COPY][xdp as usize];
            dataplane.ports = ports;
            fs::write(config, tunnel.to_toml() + &dataplane.to_toml())?;
            guest.run(&format!("start_tightwire {binary}"))?;
        } else {
            fs::write(config, tunnel.to_wg_conf())?;
            guest.run(&format!("start_kernel {}", far.lan_address(V4, 0)))?;
        }
        // The first packets cause the handshake and resolve the neighbours.
        network.ping()?;
        let is_tightwire = !matches!(scenario.contender, Contender::Kernel);
        let status = is_tightwire.then(|| read_status(guest)).transpose()?;
        Ok(Self {
            guest,
            network,
            far_gateway,
            scenario,
            status,
        })
    }

    /// Tightwire's counters, to explain a failure.
    pub fn report(&mut self) -> String {
        let status = (self.status.as_ref()).and_then(|_| read_status(self.guest).ok());
        status.map_or(String::new(), |mut it| {
            it.drops.retain(|_, count| *count > 0);
            format!(" ({:?}, drops: {:?})", it.packets, it.drops)
        })
    }

    /// Leaves the guest and the network ready for the next contender.
    pub fn stop(mut self) -> Result<()> {
        let far_name = self.far_gateway.status()?.name;
        self.far_gateway.command(&["down", &far_name])?.success()?;
        self.far_gateway.process().finish()?;
        self.guest.run("tear_down").map(drop)
    }

    /// Fails unless Tightwire's ports and counters show that the packets `sent` since the last
    /// check took the path that the scenario stands for.
    pub fn check_path(&mut self, direction: Direction, sent: u64) -> Result<()> {
        let Some(before) = self.status.take() else {
            return Ok(());
        };
        let after = self.status.insert(read_status(self.guest)?);
        let path = match (self.scenario.nic, self.scenario.contender) {
            (Nic::ZeroCopy, _) => "zero-copy",
            (_, Contender::Tightwire { xdp: Xdp::Copy, .. }) => "copy",
            _ => "kernel",
        };
        for port in self.scenario.nic.ports() {
            let port = after.port(port)?;
            ensure!(port.path == path, "expected the path `{path}`: {port:?}");
        }
        let packets = after.packets.since(before.packets);
        let (expected, other) = match path {
            "kernel" => (packets.kernel, packets.fast),
            _ => (packets.fast, packets.kernel),
        };
        let counted = [expected.encrypted, expected.decrypted][direction as usize];
        // Keepalives and the probing of neighbours put a few packets on the kernel path.
        let tolerance = sent / 1000;
        ensure!(
            counted >= sent - tolerance && other.total() <= tolerance,
            "expected {sent} packets on the path `{path}`, but Tightwire counted {packets:?}"
        );
        let drops = after.drops_since(&before);
        ensure!(drops.is_empty(), "Tightwire dropped packets: {drops:?}");
        Ok(())
    }
}

fn read_status(guest: &mut Guest) -> Result<Status> {
    let json = guest.run("$tightwire show $tunnel --json")?;
    Ok(serde_json::from_str(&json)?)
}

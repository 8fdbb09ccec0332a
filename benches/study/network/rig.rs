//! The measured gateway's side of the network, which directs the trials.

use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, anyhow, ensure};
use tightwire_benches::firewall;
use tightwire_tests::network::{Cabling, LAN, Link, Namespace, Veth, WAN};

use super::contender::{Contender, Node, Running, Scenario, Secrets, Variant};
use super::control::{Connection, Request, Welcome};
use super::load::{EndToEnd, Flood, FloodResult, FloodSpec, LoadNetwork, Losses, Protocol};
use super::side::Side;
use crate::report::Basis;

/// This WAN MTU has room for a full Ethernet frame in any of the tunnels.
const LARGE_WAN_MTU: u32 = 1580;
/// The interrupt coalescing on veth. About one batch arrives in this time, which is a quarter of
/// veth's ring.
pub const COALESCING: Duration = Duration::from_micros(50);
/// A flood below this many packets a second gets no coalescing, because the timer would add to its
/// latency.
pub const COALESCING_FROM: u32 = 500_000;
/// A flood to decrypt has this many messages for each one that the last flood offered.
const SEALED_MARGIN: f64 = 1.2;
/// A TCP transfer lasts this many times as long as a flood, so that slow start matters little.
const BULK_FACTOR: u32 = 5;
pub const ETHERNET_MTU: u32 = 1500;

pub struct Rig {
    node: Node,
    load: Connection,
    /// The contenders that both machines support.
    pub contenders: Vec<Contender>,
    pub load_machine: String,
    pub basis: Basis,
    /// The longest inner packet.
    pub mtu: usize,
    /// The duration of each measurement.
    duration: Duration,
    is_coalescing: bool,
    has_firewall: bool,
}

/// One variant's trial, during which both gateways run.
pub struct Trial<'a> {
    rig: &'a mut Rig,
    pub variant: Variant,
    pub running: &'a mut Running,
    /// The packets a second that the last unpaced flood offered.
    last_offered: f64,
}

impl Rig {
    /// A rig for floods, on veth with its default offloads.
    pub fn for_floods(contenders: &[Contender], duration: Duration) -> Result<Self> {
        let (ports, links) = veth_pairs(Veth::DEFAULT)?;
        ports[1].set_mtu(LARGE_WAN_MTU)?;
        links[1].set_mtu(LARGE_WAN_MTU)?;
        Self::with_local_load(ports, (links, Veth::WIRE), contenders, duration)
    }

    /// A rig on veth without offloads, which carries the frames that a cable would.
    pub fn on_wires(contenders: &[Contender], duration: Duration, mtu: u32) -> Result<Self> {
        let (ports, links) = veth_pairs(Veth::WIRE)?;
        (ports.iter().chain(&links)).try_for_each(|end| end.set_mtu(mtu))?;
        Self::with_local_load(ports, (links, Veth::WIRE), contenders, duration)
    }

    /// A rig for TCP, on veth with all its default offloads.
    pub fn with_offloads(contenders: &[Contender], duration: Duration) -> Result<Self> {
        let (ports, links) = veth_pairs(Veth::DEFAULT)?;
        let ends = [ports.clone(), links.clone()].concat();
        let rig = Self::with_local_load(ports, (links, Veth::DEFAULT), contenders, duration)?;
        // The set-up has turned these offloads off, as floods and the floor need.
        let features = ["tx-checksum-ip-generic", "tx-udp-segmentation"].map(|it| (it, true));
        (ends.iter()).try_for_each(|end| end.set_features(&features))?;
        Ok(rig)
    }

    fn with_local_load(
        ports: [Link; 2],
        (links, far_lan): ([Link; 2], Veth),
        contenders: &[Contender],
        duration: Duration,
    ) -> Result<Self> {
        let network = LoadNetwork::new(links, far_lan)?;
        // The load reports its errors over the control connection, and ends when that closes.
        thread::spawn(|| network.serve());
        Self::new(ports, contenders, duration)
    }

    /// `ports` are the LAN and the WAN port. They share a namespace, and lead to the load.
    pub fn new(ports: [Link; 2], contenders: &[Contender], duration: Duration) -> Result<Self> {
        let [lan, wan] = &ports;
        let mut basis = Basis::OnNics;
        for port in &ports {
            if port.is_veth()? {
                // A GSO packet would reach the sink whole, and count as one packet.
                port.set_features(&[("tx-udp-segmentation", false)])?;
                basis = Basis::OnVeth;
            }
        }
        Side::Near.set_up_gateway(lan, wan)?;
        let mut load = Connection::connect(lan.namespace())?;
        let secrets = Secrets::new(contenders)?;
        let welcome: Welcome = load.request(&Request::Hello {
            macs: [lan.mac()?, wan.mac()?],
            contenders: contenders.into(),
            secrets: secrets.clone(),
        })?;
        let node = Node {
            side: Side::Near,
            ports,
            neighbours: welcome.macs,
            secrets,
        };
        let mtu = node.mtu()?;
        ensure!(
            mtu == welcome.mtu,
            "the two --wan NICs differ in MTU; give them the same"
        );
        Ok(Self {
            node,
            load,
            contenders: welcome.contenders,
            load_machine: welcome.machine,
            basis,
            mtu,
            duration,
            is_coalescing: false,
            has_firewall: false,
        })
    }

    /// Puts every contender behind a stateful firewall, which masquerades the far host.
    pub fn behind_firewall(mut self) -> Result<Self> {
        let lan = &self.node.ports[0];
        let rules = firewall::stateful_firewall(lan.name(), Side::Near.endpoint().port());
        lan.namespace().run("nft", [rules])?.success()?;
        // The closed connections of many trials would otherwise fill conntrack's table.
        (lan.namespace()).sysctl("netfilter/nf_conntrack_tcp_timeout_time_wait", "1")?;
        self.has_firewall = true;
        Ok(self)
    }

    /// Starts both gateways afresh, connects them, measures, and stops them.
    pub fn trial<T>(
        &mut self,
        variant: Variant,
        scenario: Scenario,
        measure: impl FnOnce(&mut Trial) -> Result<T>,
    ) -> Result<T> {
        let run = || -> Result<T> {
            self.load
                .request::<()>(&Request::Start(variant, scenario))?;
            let mut running = self.node.start(variant, scenario)?;
            let connected = self.load.request::<()>(&Request::Connect);
            let mut trial = Trial {
                rig: self,
                variant,
                running: &mut running,
                last_offered: 0.0,
            };
            let measured = connected.and_then(|()| measure(&mut trial));
            let measured = measured.map_err(|error| match &running.tightwire {
                Some(gateway) => anyhow!("{error:#}\n{}", gateway.report()),
                None => error,
            })?;
            running.stop()?;
            self.load.request::<()>(&Request::Stop)?;
            Ok(measured)
        };
        run().with_context(|| format!("cannot measure {variant}"))
    }

    /// Makes veth's receive softirq wait for a timer, like a NIC with interrupt coalescing.
    /// Otherwise the softirq runs for every frame, and the sender's core saturates before an AF_XDP
    /// gateway's.
    fn coalesce(&mut self, is_wanted: bool) -> Result<()> {
        if std::mem::replace(&mut self.is_coalescing, is_wanted) == is_wanted {
            return Ok(());
        }
        for port in &self.node.ports {
            if port.is_veth()? {
                tightwire_tests::network::defer_receiving(
                    port,
                    if is_wanted {
                        COALESCING
                    } else {
                        Duration::ZERO
                    },
                )?;
            }
        }
        Ok(())
    }

    /// Tells the load to end.
    pub fn finish(mut self) -> Result<()> {
        self.load.request(&Request::Goodbye)
    }
}

impl Trial<'_> {
    /// A flood to decrypt stops the far gateway, so it must come last. It takes its number of
    /// messages from an earlier flood.
    pub fn flood(&mut self, spec: FloodSpec) -> Result<FloodResult> {
        self.rig
            .coalesce(spec.pace.is_none_or(|pace| pace >= COALESCING_FROM))?;
        let seconds = Flood::length_with_warm_up(self.rig.duration).as_secs_f64();
        let result: FloodResult = self.rig.load.request(&Request::Flood(Flood {
            spec,
            duration: self.rig.duration,
            is_tunnel: self.variant.contender().is_tunnel(),
            is_masqueraded: self.rig.has_firewall,
            sealed_messages: (self.last_offered * seconds * SEALED_MARGIN) as usize,
        }))?;
        if spec.pace.is_none() {
            self.last_offered = result.offered;
        }
        Ok(result)
    }

    pub fn end_to_end(&mut self) -> Result<EndToEnd> {
        self.rig.coalesce(false)?;
        self.rig.load.request(&Request::EndToEnd(self.rig.duration))
    }

    /// The rate of one TCP connection, in bits a second.
    pub fn tcp_rate(&mut self) -> Result<f64> {
        self.rig.coalesce(false)?;
        (self.rig.load).request(&Request::Tcp(self.rig.duration * BULK_FACTOR))
    }

    /// The short TCP connections a second.
    pub fn connection_rate(&mut self) -> Result<f64> {
        (self.rig.load).request(&Request::Connections(self.rig.duration * BULK_FACTOR))
    }

    /// Runs long flows for `seconds`, and adds a rule in the middle of each second.
    pub fn long_flows_under_changes(&mut self, protocol: Protocol, seconds: u8) -> Result<Losses> {
        let (gateway, start) = (self.rig.node.ports[0].namespace(), Instant::now());
        let change = || {
            (0..seconds).try_for_each(|second| {
                let due = Duration::from_secs_f64(f64::from(second) + 0.5);
                thread::sleep(due.saturating_sub(start.elapsed()));
                let ban = gateway.run("nft", [firewall::ban(second)])?;
                ban.success().map(drop)
            })
        };
        let request = Request::LongFlows(protocol, Duration::from_secs(seconds.into()));
        thread::scope(|scope| {
            let changes = scope.spawn(change);
            let losses = self.rig.load.request(&request);
            (changes.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            losses
        })
    }
}

/// Returns the gateway's two ports, and their veth peers.
fn veth_pairs(veth: Veth) -> Result<([Link; 2], [Link; 2])> {
    let gateway = Namespace::new()?;
    let [host, lan] = veth.connect([(&Namespace::new()?, "eth0"), (&gateway, LAN)])?;
    let [far, wan] = veth.connect([(&Namespace::new()?, WAN), (&gateway, WAN)])?;
    Ok(([lan, wan], [host, far]))
}

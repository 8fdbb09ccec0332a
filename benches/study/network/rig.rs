//! The gateway's side of the network, which directs the measurements.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tightwire_tests::network::{Cabling, LAN, Link, Namespace, Veth, WAN};

use super::contender::{Contender, Entrant, Running, Secrets, Setting, Station};
use super::control::{Connection, Request, Welcome};
use super::load::{EndToEnd, Flood, Job, Outcome, Surroundings};
use super::side::Side;
use crate::frame::Basis;

/// Has room for a full Ethernet frame in any of the tunnels.
const ROOMY_MTU: u32 = 1580;
/// About a batch's worth of frames, and a quarter of veth's ring.
pub const COALESCING: Duration = Duration::from_micros(50);
/// In packets a second. A slower flood does without, since the timer adds to its latency.
pub const COALESCING_FROM: u32 = 500_000;
/// Sealed messages for this much more than the last flood offered.
const SEALED_MARGIN: f64 = 1.2;
/// Over a flood's length, so that TCP's start counts for little.
const BULK_FACTOR: u32 = 5;
pub const USUAL_MTU: u32 = 1500;

pub struct Rig {
    station: Station,
    load: Connection,
    /// Those that both sides have.
    pub contenders: Vec<Contender>,
    pub load_machine: String,
    pub basis: Basis,
    /// The longest inner packet.
    pub mtu: usize,
    /// Of each measurement.
    duration: Duration,
    is_coalescing: bool,
}

/// One entrant's turn.
pub struct Turn<'a> {
    rig: &'a mut Rig,
    pub entrant: Entrant,
    pub running: &'a mut Running,
    /// Packets a second, in the last flood that was flat out.
    last_offered: f64,
}

impl Rig {
    /// For floods, on veth with its usual offloads.
    pub fn for_floods(contenders: &[Contender], duration: Duration) -> Result<Self> {
        let (ports, links) = cables(Veth::DEFAULT)?;
        ports[1].set_mtu(ROOMY_MTU)?;
        links[1].set_mtu(ROOMY_MTU)?;
        Self::with_local_load(ports, (links, Veth::WIRE), contenders, duration)
    }

    /// On veth that carries what a cable would.
    pub fn on_wires(contenders: &[Contender], duration: Duration, mtu: u32) -> Result<Self> {
        let (ports, links) = cables(Veth::WIRE)?;
        (ports.iter().chain(&links)).try_for_each(|end| end.set_mtu(mtu))?;
        Self::with_local_load(ports, (links, Veth::WIRE), contenders, duration)
    }

    /// On veth as it comes.
    pub fn with_offloads(contenders: &[Contender], duration: Duration) -> Result<Self> {
        let (ports, links) = cables(Veth::DEFAULT)?;
        let ends = [ports.clone(), links.clone()].concat();
        let rig = Self::with_local_load(ports, (links, Veth::DEFAULT), contenders, duration)?;
        // Setting it up has turned them off, for floods and for the floor.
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
        let surroundings = Surroundings::new(links, far_lan)?;
        // Its errors also come back over the connection, and it ends with that.
        thread::spawn(|| surroundings.serve());
        Self::new(ports, contenders, duration)
    }

    /// The LAN's and the WAN's port share a namespace, and lead to the load's side.
    pub fn new(ports: [Link; 2], contenders: &[Contender], duration: Duration) -> Result<Self> {
        let [lan, wan] = &ports;
        let mut basis = Basis::OnNics;
        for port in &ports {
            if port.is_veth()? {
                // A super-packet would reach the sink whole, and count as one.
                port.set_features(&[("tx-udp-segmentation", false)])?;
                basis = Basis::OnVeth;
            }
        }
        Side::Near.set_up_gateway(lan, wan)?;
        let (mut load, secrets) = (
            Connection::call(lan.namespace())?,
            Secrets::new(contenders)?,
        );
        let welcome: Welcome = load.ask(&Request::Hello {
            macs: [lan.mac()?, wan.mac()?],
            contenders: contenders.into(),
            secrets: secrets.clone(),
        })?;
        let station = Station {
            side: Side::Near,
            ports,
            neighbours: welcome.macs,
            secrets,
        };
        let mtu = station.mtu()?;
        ensure!(
            mtu == welcome.mtu,
            "the two --wan NICs differ in MTU; give them the same"
        );
        Ok(Self {
            station,
            load,
            contenders: welcome.contenders,
            load_machine: welcome.machine,
            basis,
            mtu,
            duration,
            is_coalescing: false,
        })
    }

    /// Starts both gateways afresh, connects them, measures, and stops them.
    pub fn turn<T>(
        &mut self,
        entrant: Entrant,
        setting: Setting,
        measure: impl FnOnce(&mut Turn) -> Result<T>,
    ) -> Result<T> {
        let attempt = || -> Result<T> {
            self.load.ask::<()>(&Request::Start(entrant, setting))?;
            let mut running = self.station.start(entrant, setting)?;
            let connected = self.load.ask::<()>(&Request::Connect);
            let mut turn = Turn {
                rig: self,
                entrant,
                running: &mut running,
                last_offered: 0.0,
            };
            let measured = connected.and_then(|()| measure(&mut turn));
            let measured = measured.map_err(|error| match &running.tightwire {
                Some(gateway) => anyhow!("{error:#}\n{}", gateway.report()),
                None => error,
            })?;
            running.stop()?;
            self.load.ask::<()>(&Request::Stop)?;
            Ok(measured)
        };
        attempt().with_context(|| format!("cannot measure {entrant}"))
    }

    /// Has veth's receive softirq wait for a timer, as a NIC's interrupt would. Otherwise it runs
    /// for every frame, and the sender's core gives out before an AF_XDP gateway's.
    fn coalesce(&mut self, is_wanted: bool) -> Result<()> {
        if std::mem::replace(&mut self.is_coalescing, is_wanted) == is_wanted {
            return Ok(());
        }
        for port in &self.station.ports {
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

    /// Lets the load's side end.
    pub fn finish(mut self) -> Result<()> {
        self.load.ask(&Request::Goodbye)
    }
}

impl Turn<'_> {
    /// Decryption ends the far gateway, so it comes last. It needs an earlier flood for its size.
    pub fn flood(&mut self, job: Job) -> Result<Outcome> {
        self.rig
            .coalesce(job.pace.is_none_or(|pace| pace >= COALESCING_FROM))?;
        let seconds = Flood::length_with_warm_up(self.rig.duration).as_secs_f64();
        let outcome: Outcome = self.rig.load.ask(&Request::Flood(Flood {
            job,
            duration: self.rig.duration,
            is_tunnel: self.entrant.contender().is_tunnel(),
            sealed_messages: (self.last_offered * seconds * SEALED_MARGIN) as usize,
        }))?;
        if job.pace.is_none() {
            self.last_offered = outcome.offered;
        }
        Ok(outcome)
    }

    pub fn end_to_end(&mut self) -> Result<EndToEnd> {
        self.rig.coalesce(false)?;
        self.rig.load.ask(&Request::EndToEnd(self.rig.duration))
    }

    /// In bits a second.
    pub fn tcp_rate(&mut self) -> Result<f64> {
        self.rig.coalesce(false)?;
        (self.rig.load).ask(&Request::Tcp(self.rig.duration * BULK_FACTOR))
    }
}

/// The gateway's two ports, and their other ends.
fn cables(veth: Veth) -> Result<([Link; 2], [Link; 2])> {
    let gateway = Namespace::new()?;
    let [host, lan] = veth.connect([(&Namespace::new()?, "eth0"), (&gateway, LAN)])?;
    let [far, wan] = veth.connect([(&Namespace::new()?, WAN), (&gateway, WAN)])?;
    Ok(([lan, wan], [host, far]))
}

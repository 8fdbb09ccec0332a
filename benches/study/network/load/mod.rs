//! The load, which surrounds the measured gateway: the near host, the far gateway and the far host.

mod connections;
mod end_to_end;
mod flood;
mod frames;
mod probes;
mod sink;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tightwire_benches::IP_AND_UDP;
use tightwire_tests::network::{Cabling, Host, Link, Namespace, Veth};
use tightwire_tests::traffic::{Pipe, Sender, pattern};
use tightwire_tests::{machine, wait_for};

use super::contender::{Contender, Node, Running, Scenario, Secrets, Variant};
use super::control::{Connection, Request, Welcome};
use super::side::{Mac, Side};
pub use connections::{Losses, Protocol};
pub use end_to_end::EndToEnd;
pub use flood::{Direction, Flood, FloodResult, FloodSpec, Size};
use frames::Frames;
use sink::Sink;

/// The load's namespaces and links.
pub struct LoadNetwork {
    /// The links that lead to the gateway's LAN and WAN ports.
    links: [Link; 2],
    far_lan: Link,
    far_host_mac: Mac,
    /// Indexed by [`Side`].
    hosts: [Host; 2],
}

struct Load {
    network: LoadNetwork,
    gateway_macs: [Mac; 2],
    far: Node,
    running: Option<Running>,
    /// A sender and a sink for each link. They are kept between trials, because attaching to a NIC
    /// is slow.
    generators: Vec<(Sender, Sink)>,
}

impl LoadNetwork {
    /// Each of `links` must be in a namespace of its own.
    pub fn new(links: [Link; 2], far_lan: Veth) -> Result<Self> {
        let ends = [
            (&Namespace::new()?, "host0"),
            (links[1].namespace(), "site0"),
        ];
        let [far_host, far_lan] = far_lan.connect(ends)?;
        for link in &links {
            if link.is_veth()? {
                // The floor would forward partial checksums without completing them.
                link.set_features(&[("tx-checksum-ip-generic", false)])?;
            }
        }
        if links[0].is_veth()? {
            let mtu = links[0].mtu()?;
            far_host.set_mtu(mtu).and(far_lan.set_mtu(mtu))?;
        }
        Side::Far.set_up_gateway(&far_lan, &links[1])?;
        Ok(Self {
            hosts: [
                Side::Near.set_up_host(&links[0])?,
                Side::Far.set_up_host(&far_host)?,
            ],
            far_host_mac: far_host.mac()?,
            far_lan,
            links,
        })
    }

    /// Serves one run of the study.
    pub fn serve(self) -> Result<()> {
        let mut connection = Connection::accept(self.links[0].namespace())?;
        let Request::Hello {
            macs,
            contenders,
            secrets,
        } = connection.receive()?
        else {
            bail!("the gateway's machine did not say hello");
        };
        let mut load = Load::new(self, macs, secrets);
        connection.answer(load.welcome(contenders))?;
        loop {
            match connection.receive()? {
                Request::Start(variant, scenario) => {
                    connection.answer(load.start(variant, scenario))
                }
                Request::Connect => connection.answer(load.connect()),
                Request::Flood(flood) => connection.answer(load.flood(&flood)),
                Request::EndToEnd(duration) => {
                    connection.answer(end_to_end::measure(&load.network.hosts, duration))
                }
                Request::Tcp(duration) => {
                    connection.answer(end_to_end::tcp_rate(&load.network.hosts, duration))
                }
                Request::Connections(duration) => {
                    connection.answer(connections::short(&load.network.hosts, duration))
                }
                Request::LongFlows(protocol, duration) => {
                    connection.answer(connections::long(&load.network.hosts, protocol, duration))
                }
                Request::Stop => connection.answer(load.stop()),
                Request::Goodbye => return connection.answer(Ok(())),
                Request::Hello { .. } => bail!("the gateway's machine said hello twice"),
            }?;
        }
    }
}

impl Load {
    fn new(network: LoadNetwork, gateway_macs: [Mac; 2], secrets: Secrets) -> Self {
        Self {
            far: Node {
                side: Side::Far,
                ports: [network.far_lan.clone(), network.links[1].clone()],
                neighbours: [network.far_host_mac, gateway_macs[1]],
                secrets,
            },
            network,
            gateway_macs,
            running: None,
            generators: Vec::new(),
        }
    }

    fn welcome(&self, wanted: Vec<Contender>) -> Result<Welcome> {
        let mut contenders = Vec::new();
        for contender in wanted {
            contenders.extend(contender.version()?.map(|_| contender));
        }
        let [lan, wan] = &self.network.links;
        Ok(Welcome {
            macs: [lan.mac()?, wan.mac()?],
            contenders,
            machine: machine::describe()?,
            mtu: self.far.mtu()?,
        })
    }

    fn start(&mut self, variant: Variant, scenario: Scenario) -> Result<()> {
        if scenario.is_end_to_end() {
            // The far gateway needs the link's queue and XDP hook for itself.
            self.generators.clear();
        } else if self.generators.is_empty() {
            for link in &self.network.links {
                let sink = Sink::attach(link)?;
                self.generators.push((Sender::fastest(link)?, sink));
            }
        }
        self.running = Some(self.far.start(variant, scenario)?);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.running.take().map_or(Ok(()), Running::stop)
    }

    /// Waits until packets cross in both directions. They have the full MTU, to show that both
    /// gateways accept it.
    fn connect(&self) -> Result<()> {
        let payload = pattern(0, self.far.mtu()? - IP_AND_UDP);
        let [near, far] = &self.network.hosts;
        for pipe in [Pipe::open(near, far)?, Pipe::open(far, near)?] {
            wait_for("a packet to cross the gateways", || {
                pipe.send(payload)?;
                let arrived = pipe.receive(Duration::from_millis(20))?;
                Ok(arrived.filter(|arrived| arrived == payload))
            })?;
        }
        Ok(())
    }

    fn flood(&mut self, flood: &Flood) -> Result<FloodResult> {
        flood.check(self.far.mtu()?)?;
        let from = flood.spec.direction as usize;
        let macs = [self.gateway_macs[from], self.network.links[from].mac()?];
        let frames = match flood.spec.direction {
            Direction::Encrypt if flood.is_masqueraded => {
                Frames::answers(macs, &flood.spec, &self.network.hosts)?
            }
            Direction::Encrypt => Frames::plain(macs, &flood.spec),
            Direction::Decrypt => {
                // The flood takes over the far gateway's key and port.
                self.stop()?;
                Frames::sealed(macs, flood, &self.far)?
            }
        };
        let namespace = self.network.links[from].namespace();
        let generators = self.generators.get_disjoint_mut([from, 1 - from]).ok();
        let [(sender, _), (_, sink)] = generators.context("no contender has been started")?;
        let first_cpu = namespace.confined_to(machine::cpus()?[0]);
        first_cpu.enter(|| flood.run(&frames, sender, sink))
    }
}

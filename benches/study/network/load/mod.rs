//! All that surrounds the measured gateway: the near host, the far gateway and the far host.

mod end_to_end;
mod flood;
mod frames;
mod probes;
mod sink;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tightwire_tests::network::{Cabling, Host, Link, Namespace, Veth};
use tightwire_tests::traffic::{Pipe, Sender, pattern};
use tightwire_tests::{machine, wait_for};

use super::contender::{Contender, Entrant, Running, Secrets, Setting, Station};
use super::control::{Connection, Request, Welcome};
use super::side::{Mac, Side};
pub use end_to_end::EndToEnd;
pub use flood::{Direction, Flood, Job, Outcome, Size};
use frames::Script;
use sink::Sink;

/// The namespaces, before the gateway's side has called.
pub struct Surroundings {
    /// Cabled to the gateway's LAN and WAN ports.
    links: [Link; 2],
    far_lan: Link,
    far_host_mac: Mac,
    /// By [`Side`].
    hosts: [Host; 2],
}

struct Load {
    around: Surroundings,
    gateway_macs: [Mac; 2],
    far: Station,
    running: Option<Running>,
    /// For each link. They stay from one contender to the next, since a NIC is slow to change.
    meters: Vec<(Sender, Sink)>,
}

impl Surroundings {
    /// Each link has a namespace to itself.
    pub fn new(links: [Link; 2], far_lan: Veth) -> Result<Self> {
        let ends = [
            (&Namespace::new()?, "host0"),
            (links[1].namespace(), "site0"),
        ];
        let [far_host, far_lan] = far_lan.connect(ends)?;
        for link in &links {
            if link.is_veth()? {
                // The floor would forward checksums that are unfinished.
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
                Request::Start(entrant, setting) => connection.answer(load.start(entrant, setting)),
                Request::Connect => connection.answer(load.connect()),
                Request::Flood(flood) => connection.answer(load.flood(&flood)),
                Request::EndToEnd(duration) => {
                    connection.answer(end_to_end::measure(&load.around.hosts, duration))
                }
                Request::Tcp(duration) => {
                    connection.answer(end_to_end::tcp_rate(&load.around.hosts, duration))
                }
                Request::Stop => connection.answer(load.stop()),
                Request::Goodbye => return connection.answer(Ok(())),
                Request::Hello { .. } => bail!("the gateway's machine said hello twice"),
            }?;
        }
    }
}

impl Load {
    fn new(around: Surroundings, gateway_macs: [Mac; 2], secrets: Secrets) -> Self {
        Self {
            far: Station {
                side: Side::Far,
                ports: [around.far_lan.clone(), around.links[1].clone()],
                neighbours: [around.far_host_mac, gateway_macs[1]],
                secrets,
            },
            around,
            gateway_macs,
            running: None,
            meters: Vec::new(),
        }
    }

    fn welcome(&self, wanted: Vec<Contender>) -> Result<Welcome> {
        let mut contenders = Vec::new();
        for contender in wanted {
            contenders.extend(contender.version()?.map(|_| contender));
        }
        let [lan, wan] = &self.around.links;
        Ok(Welcome {
            macs: [lan.mac()?, wan.mac()?],
            contenders,
            machine: machine::describe()?,
            mtu: self.far.mtu()?,
        })
    }

    fn start(&mut self, entrant: Entrant, setting: Setting) -> Result<()> {
        if setting.is_end_to_end() {
            // The far gateway needs the queue and the hook for itself.
            self.meters.clear();
        } else if self.meters.is_empty() {
            for link in &self.around.links {
                let sink = Sink::attach(link)?;
                self.meters.push((Sender::fastest(link)?, sink));
            }
        }
        self.running = Some(self.far.start(entrant, setting)?);
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        self.running.take().map_or(Ok(()), Running::stop)
    }

    /// Also proves that the far gateway can open the longest packet.
    fn connect(&self) -> Result<()> {
        const IP_AND_UDP: usize = 28;
        let payload = pattern(0, self.far.mtu()? - IP_AND_UDP);
        let [near, far] = &self.around.hosts;
        for pipe in [Pipe::open(near, far)?, Pipe::open(far, near)?] {
            wait_for("a packet to cross the gateways", || {
                pipe.send(payload)?;
                let arrived = pipe.receive(Duration::from_millis(20))?;
                Ok(arrived.filter(|arrived| arrived == payload))
            })?;
        }
        Ok(())
    }

    fn flood(&mut self, flood: &Flood) -> Result<Outcome> {
        flood.check(self.far.mtu()?)?;
        let from = flood.job.direction as usize;
        let macs = [self.gateway_macs[from], self.around.links[from].mac()?];
        let script = match flood.job.direction {
            Direction::Encrypt => Script::plain(macs, &flood.job),
            Direction::Decrypt => {
                // The script takes its place, key and port.
                self.stop()?;
                Script::sealed(macs, flood, &self.far)?
            }
        };
        let namespace = self.around.links[from].namespace();
        let meters = self.meters.get_disjoint_mut([from, 1 - from]).ok();
        let [(sender, _), (_, sink)] = meters.context("no contender has been started")?;
        let first_cpu = namespace.confined_to(machine::cpus()?[0]);
        first_cpu.enter(|| flood.run(&script, sender, sink))
    }
}

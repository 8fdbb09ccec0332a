//! Finds each port's best path: zero-copy, then copy mode, then the kernel's.

use std::os::fd::AsFd;

use tightwire_engine::{Pools, PortId};

use super::{FastPath, Port, PortStatus, Sockets, suitable_mac};
use crate::driver::Driver;
use crate::netlink::{Link, Netlink};
use crate::xdp::{Attachment, MAX_QUEUES, Program, XdpError};
use crate::xsk::{BindError, Group, Queue, QueuePlan, Shape, fill_level};
use crate::{Context, Error, Mode, Nic, ethtool};

/// The kernel keeps state for every frame of a UMEM on each of its queues, so the cost of a group
/// grows with the square of its size: about 70 MiB for this many.
const GROUP_QUEUES: usize = 16;
/// A lane can name 255 arenas, so with very many queues the groups grow instead.
const MAX_GROUPS_PER_MODE: usize = 127;

/// A port on its way down from the best path to one that works.
struct Candidate {
    link: Link,
    driver: Driver,
    attachment: Option<Attachment>,
    queues: u32,
    /// The descriptors of each of the NIC's own receive rings.
    ring: usize,
    mode: Option<Mode>,
    reason: Option<String>,
}

/// The sockets of a group, each with its candidate's place.
type Bound = (Group, Vec<usize>);

impl FastPath {
    /// Attaches to the ports and binds their queues. Fails if a port cannot have the mode that
    /// `insist` names. The NICs are in the order of their ids.
    pub fn open(
        netlink: &mut Netlink,
        names: &[String],
        insist: Option<Mode>,
        workers: usize,
        pools: &mut Pools,
    ) -> Result<(Self, Vec<Nic>), Error> {
        let links = netlink.links().to("list the host's devices")?;
        let find = |name: &String| Candidate::new(netlink, name, insist);
        let mut candidates = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let mut program = (!names.is_empty()).then(Program::load);
        if let Some(program) = &mut program {
            for candidate in &mut candidates {
                candidate.attach(program.as_mut(), &links, insist)?;
            }
        }
        let groups = loop {
            match bind_all(&candidates, workers) {
                Ok(groups) => break groups,
                Err((place, error)) => candidates[place].step_down(error.to_line(), insist)?,
            }
        };

        let mut queues: Vec<Vec<Queue>> = candidates.iter().map(|_| Vec::new()).collect();
        for (group, places) in groups {
            let bound = places.into_iter().zip(group.into_queues(pools));
            bound.for_each(|(place, queue)| queues[place].push(queue));
        }
        let mut fast_path = Self {
            program: program.and_then(Result::ok),
            ports: Vec::new(),
        };
        let mut nics = Vec::new();
        let shape_of = |port: &Candidate| port.mode.map(|mode| shape(&candidates, mode));
        let shapes: Vec<_> = candidates.iter().map(shape_of).collect();
        for ((candidate, shape), queues) in candidates.into_iter().zip(shapes).zip(queues) {
            let nic = fast_path.add_port(candidate, shape, PortId(nics.len() as u8), queues)?;
            nics.extend(nic);
        }
        Ok((fast_path, nics))
    }

    fn add_port(
        &mut self,
        candidate: Candidate,
        shape: Option<Shape>,
        id: PortId,
        queues: Vec<Queue>,
    ) -> Result<Option<Nic>, Error> {
        let Candidate { link, mode, .. } = candidate;
        let sockets = shape
            .zip(candidate.attachment)
            .map(|(shape, attachment)| Sockets {
                _attachment: attachment,
                id,
                shape,
                reason: candidate.reason.clone(),
                arena: queues[0].arena,
                settings: None,
            });
        let status = PortStatus {
            name: link.name,
            mode,
            reason: candidate.reason,
            queues: candidate.queues,
            id: mode.map(|_| id),
        };
        status.log();
        let device = link.index;
        self.ports.push(Port {
            status,
            device,
            sockets,
        });

        let Some((program, mode)) = self.program.as_mut().zip(mode) else {
            return Ok(None);
        };
        for (queue, number) in queues.iter().zip(0..) {
            program.set_socket(id.0.into(), number, queue.as_fd())?;
        }
        let nic = Nic::new(queues, mode, candidate.driver.is_virtual());
        nic.map(Some).to("watch a port's sockets")
    }
}

impl Candidate {
    fn new(netlink: &mut Netlink, name: &str, insist: Option<Mode>) -> Result<Self, Error> {
        let link = netlink
            .link_named(name)
            .to(format_args!("look for the port {name}"))?;
        let link = link.ok_or_else(|| {
            let cause = format_args!("there is no device named {name}");
            Error::new(cause, "correct `ports`; `ip link` lists the devices")
        })?;
        Ok(Self {
            driver: Driver::of(name),
            attachment: None,
            queues: ethtool::receive_queues(name),
            ring: 0,
            mode: insist.or(Some(Mode::ZeroCopy)),
            reason: None,
            link,
        })
    }

    fn attach(
        &mut self,
        program: Result<&mut Program, &mut XdpError>,
        links: &[Link],
        insist: Option<Mode>,
    ) -> Result<(), Error> {
        let attached = suitable_mac(&self.link, links).and_then(|_| {
            let program = program.map_err(|error| error.to_string())?;
            let attachment = program
                .attach(self.link.index)
                .map_err(|error| self.driver.explain_attach(&error))?;
            // Asked after attaching, which changes these answers on some drivers.
            let zero_copy = program
                .features(self.link.index)
                .ok()
                .and_then(|has| has.zero_copy);
            self.queues = ethtool::receive_queues(&self.link.name).min(MAX_QUEUES);
            self.ring = ethtool::receive_ring(&self.link.name).unwrap_or(0) as usize;
            self.attachment = Some(attachment);
            Ok(match zero_copy {
                Some(false) => Some(self.driver.no_zero_copy()),
                _ => self.driver.zero_copy_flaw(&self.link.name, self.ring),
            })
        });
        match attached {
            Ok(Some(obstacle)) if self.mode == Some(Mode::ZeroCopy) => {
                self.step_down(obstacle, insist)
            }
            Ok(_) => Ok(()),
            Err(reason) => {
                // Without the program, no mode is left to try.
                self.mode = Some(Mode::Copy);
                self.step_down(reason, insist)
            }
        }
    }

    fn plan(&self, number: u32) -> QueuePlan<'_> {
        let takes_our_frames = self.mode == Some(Mode::ZeroCopy);
        QueuePlan {
            device: &self.link.name,
            driver: &self.driver,
            number,
            fill_level: fill_level(if takes_our_frames { self.ring } else { 0 }),
        }
    }

    fn step_down(&mut self, reason: String, insist: Option<Mode>) -> Result<(), Error> {
        if let Some(mode) = insist {
            return Err(Error::new(
                format_args!("port {} cannot have {mode} mode: {reason}", self.link.name),
                "with xdp = \"auto\" each port takes the best path that it has",
            ));
        }
        self.mode = (self.mode == Some(Mode::ZeroCopy)).then_some(Mode::Copy);
        self.reason = Some(reason);
        if self.mode.is_none() {
            self.attachment = None;
        }
        Ok(())
    }
}

/// Ports of one mode share a shape, so that a packet can leave in the frame that it came in.
fn shape(candidates: &[Candidate], mode: Mode) -> Shape {
    let ports = candidates.iter().filter(|port| port.mode == Some(mode));
    Shape::common(mode, ports.map(|port| (&port.driver, port.link.mtu)))
}

/// Binds every queue in its port's mode, or names the place of a port that cannot have it.
fn bind_all(candidates: &[Candidate], workers: usize) -> Result<Vec<Bound>, (usize, Error)> {
    let mut groups = Vec::new();
    for mode in [Mode::ZeroCopy, Mode::Copy] {
        let ports = candidates
            .iter()
            .enumerate()
            .filter(|(_, port)| port.mode == Some(mode));
        let mut queues: Vec<_> = ports
            .flat_map(|(place, port)| (0..port.queues).map(move |number| (number, place)))
            .collect();
        // The queues that transmit come first, and so share a group.
        queues.sort_unstable();
        for members in queues.chunks(GROUP_QUEUES.max(queues.len().div_ceil(MAX_GROUPS_PER_MODE))) {
            let plan = |&(number, place): &(u32, usize)| candidates[place].plan(number);
            let plans: Vec<_> = members.iter().map(plan).collect();
            let group = Group::bind(&plans, shape(candidates, mode), workers)
                .map_err(|BindError { queue, error }| (members[queue].1, error))?;
            groups.push((group, members.iter().map(|&(_, place)| place).collect()));
        }
    }
    Ok(groups)
}

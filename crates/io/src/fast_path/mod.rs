//! The control thread's side of the ports: which path each has, and the XDP program's maps.

mod bind;
mod filters;
mod groups;
mod link_drops;
mod nics;
mod stack;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::{Duration, Instant};

use tightwire_dataplane::{Lanes, Pools, QueueCounters, Threads};

use crate::xdp::{DeviceSettings, InterfaceSettings, Program, XdpError};
use crate::{FramePool, Mode, NicSupply};
use bind::{Binder, Plan};
pub use filters::Filters;
use nics::Nics;
use survey::{Interfaces, Survey};
use tightwire_host::machine::{InterruptCpus, Interrupts, NicSite, QueueInterrupt, Root};
use tightwire_host::netlink::{Elsewhere, Link, Netlink};
use tightwire_host::routing::{Exits, View};
use tightwire_sandbox::secrets::Mapping;
use tightwire_sys::{Context, Error};

/// aya reads them all before it loads a program.
const KERNEL_TYPES_BYTES: usize = 48 << 20;
/// The devices of other namespaces send us no events, so they are read at least this far apart.
const ELSEWHERE_INTERVAL: Duration = Duration::from_millis(900);
/// With many namespaces, the pause is this multiple of the time that reading them took.
const ELSEWHERE_PAUSE: u32 = 100;

/// Dropping it leaves all traffic to Linux.
pub struct FastPath {
    pub filters: Filters,
    /// Until this is set, all traffic takes the kernel path.
    pub is_open: bool,
    /// Absent without ports, or if it cannot be loaded.
    program: Option<Program>,
    /// What the program has been told.
    interfaces: Interfaces,
    layers: BTreeSet<u32>,
    names: Vec<String>,
    ports: Vec<PortStatus>,
    nics: Nics,
    elsewhere: Elsewhere,
    elsewhere_due: Instant,
}

/// Who works the queues, and how.
pub struct Tuning {
    pub threads: Threads,
    pub busy_poll: bool,
    /// `None` leaves them where they are.
    pub interrupts: Option<InterruptCpus>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortStatus {
    pub name: String,
    /// `None` is the kernel path.
    pub mode: Option<Mode>,
    /// Why it has no better path, for all packets or for some.
    pub reason: Option<String>,
    /// It has the kernel path since that is the faster one.
    pub is_left_to_linux: bool,
    /// Those of all its NICs.
    pub queues: u32,
    pub nics: Vec<String>,
}

impl FastPath {
    /// The NICs beneath those of the named ports that exist.
    pub fn sites(names: &[String]) -> Result<Vec<NicSite>, Error> {
        let links = links()?;
        let nics = stack::nics_beneath(&links, names).into_values();
        Ok(nics.map(|nic| Plan::of(nic).site()).collect())
    }

    /// Attaches to the NICs of the named ports and binds their queues. Fails if a port is missing,
    /// or cannot have the mode that `insist` names. `waker` calls for [`Self::take_new_nics`].
    pub fn open(
        names: Vec<String>,
        insist: Option<Mode>,
        filters: Filters,
        tuning: Tuning,
        waker: Waker,
    ) -> Result<(Self, Vec<NicSupply>), Error> {
        let links = links()?;
        if let Some(name) = (names.iter()).find(|&name| links.values().all(|it| !it.is_named(name)))
        {
            let cause = format_args!("there is no device named {name}");
            return Err(Error::new(
                cause,
                "correct `ports`; `ip link` lists the devices",
            ));
        }
        // No reserve would cover these two, and an allocation cannot fail gently.
        let bytes = tuning.threads.lanes * Pools::LANE_BYTES + KERNEL_TYPES_BYTES;
        drop(Mapping::new(bytes).to("get memory for the lanes")?);
        let view = View {
            links,
            ..View::default()
        };
        let program = if names.is_empty() {
            Err(String::new())
        } else {
            load(&filters)
        };
        let code = program
            .as_ref()
            .map(|it| it.code.clone())
            .map_err(String::clone);
        let mut program = program.ok();
        let mut nics = Nics::new(
            Binder {
                code,
                insist,
                threads: tuning.threads,
                busy_poll: tuning.busy_poll,
                skips_no_filter: filters.are_never_skipped(),
            },
            tuning
                .interrupts
                .map(|cpus| Interrupts::new(Root::host(), cpus)),
            waker,
        );
        let plans = nics.plans(&view.links, &names);
        let supplies = nics.bind(plans, program.as_mut());

        let elsewhere = Elsewhere::default();
        let mut survey = Survey::new(&view, &elsewhere, &nics.bound, &filters);
        let mut ports = names.iter().map(|name| survey.add_port(name, &[]));
        if let Some(mode) = insist
            && let Some(PortStatus { name, reason, .. }) = ports.find(|port| port.mode.is_none())
        {
            return Err(Error::new(
                format_args!(
                    "port {name} cannot have {mode} mode: {}",
                    reason.unwrap_or_default()
                ),
                "with xdp = \"auto\" each port takes the best path that it has",
            ));
        }
        let (interfaces, layers, ports) = Default::default();
        Ok((
            Self {
                filters,
                is_open: false,
                program,
                interfaces,
                layers,
                names,
                ports,
                nics,
                elsewhere,
                elsewhere_due: Instant::now(),
            },
            supplies,
        ))
    }

    /// Whether this device is a port, or above or beneath one.
    pub fn passes(&self, device: u32) -> bool {
        self.layers.contains(&device)
    }

    /// What the program takes of the frames that Linux would see arrive on this device.
    pub fn intake(&self, device: u32) -> Option<&InterfaceSettings> {
        self.interfaces.values().find(|it| it.device == device)
    }

    /// In the order of the configuration.
    pub fn ports(&self) -> &[PortStatus] {
        &self.ports
    }

    /// For each queue of the port, since the start. `lanes` has the lanes' latest.
    pub fn counters(&self, port: &PortStatus, lanes: &[QueueCounters]) -> Vec<QueueCounters> {
        let nics = port.nics.iter();
        nics.flat_map(|nic| self.nics.counters(nic, lanes))
            .collect()
    }

    pub fn frame_pools(&self) -> impl Iterator<Item = &FramePool> {
        self.nics.bound.iter().flat_map(|nic| &nic.frame_pools)
    }

    /// Those that have been placed.
    pub fn interrupts(&self) -> impl Iterator<Item = &QueueInterrupt> {
        self.nics.interrupts.iter().flat_map(Interrupts::placed)
    }

    pub fn set_tunnel(
        &mut self,
        device: u32,
        port: u16,
        settings: DeviceSettings,
    ) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|it| it.set_tunnel(device, port, settings))
    }

    pub fn remove_tunnel(&mut self, device: u32, port: u16) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|program| program.remove_tunnel(device, port))
    }

    /// `tunnels` has their devices. Data messages for their addresses are left to Linux, since a
    /// full tunnel's rules drop those that come from outside.
    pub fn follow_addresses(&mut self, view: &View, tunnels: &[u32]) -> Result<(), XdpError> {
        let broadcast = view.broadcast_addresses().into_iter();
        let mut addresses = BTreeMap::from_iter(broadcast.map(|it| (it, true)));
        for address in view.addresses.iter().filter(|it| !it.is_tentative) {
            // Another device may have the same address.
            *addresses.entry(address.net.addr()).or_default() |= !tunnels.contains(&address.device);
        }
        (self.program.iter_mut()).try_for_each(|program| program.set_local_addresses(&addresses))
    }

    /// These devices have left the namespace, if only for a moment.
    pub fn note_left(&mut self, devices: BTreeSet<u32>) {
        if !devices.is_empty() {
            self.elsewhere_due = Instant::now();
        }
        self.nics.note_left(devices);
    }

    /// Returns whether the lane has been given other NICs, which [`Self::follow_ports`] must see.
    pub fn take_new_nics(&mut self, lanes: &Lanes) -> bool {
        self.nics.finish_binding(self.program.as_mut(), lanes)
    }

    /// Tells the program what has changed about the ports, and returns the devices that can send.
    /// No frame is taken before the first call. `tunnels` has their devices.
    pub fn follow_ports(&mut self, view: &View, tunnels: &[u32], lanes: &Lanes) -> Exits {
        self.nics.check(&view.links);
        let plans = self.nics.plans(&view.links, &self.names);
        if self.nics.need_binding(&plans) {
            self.set_interfaces(Interfaces::new());
            self.nics.start_binding(plans, lanes);
        }
        self.nics.place_interrupts(&view.links);
        self.look_elsewhere(view);
        let mut survey = Survey::new(view, &self.elsewhere, &self.nics.bound, &self.filters);
        let ports = self.names.iter().map(|name| survey.add_port(name, tunnels));
        let ports: Vec<_> = ports.collect();
        if !self.is_open {
            (survey.interfaces, survey.exits) = Default::default();
        }
        let Survey {
            interfaces,
            exits,
            layers,
            ..
        } = survey;
        self.layers = layers;
        self.set_interfaces(interfaces);
        ports
            .iter()
            .filter(|port| !self.ports.contains(port))
            .for_each(PortStatus::log);
        self.ports = ports;
        exits
    }

    fn look_elsewhere(&mut self, view: &View) {
        let start = Instant::now();
        if start >= self.elsewhere_due && self.nics.bound.iter().any(|it| it.sockets.is_some()) {
            self.elsewhere = Elsewhere::find(&view.links);
            self.elsewhere_due = start + ELSEWHERE_INTERVAL.max(start.elapsed() * ELSEWHERE_PAUSE);
        }
    }

    /// What the program has no room for takes the kernel path.
    fn set_interfaces(&mut self, wanted: Interfaces) {
        let Some(program) = &mut self.program else {
            return;
        };
        let is_wanted = |key: &_| wanted.contains_key(key);
        (self.interfaces)
            .retain(|key, _| is_wanted(key) || program.remove_interface(*key).is_err());
        for (key, settings) in wanted {
            if self.interfaces.insert(key, settings) != Some(settings)
                && let Err(error) = program.set_interface(key, settings)
            {
                tracing::warn!("{error}");
                let _ = program.remove_interface(key);
            }
        }
    }
}

fn links() -> Result<BTreeMap<u32, Link>, Error> {
    let links = Netlink::open()?.links().to("list the host's devices")?;
    Ok(links.into_iter().map(|link| (link.index, link)).collect())
}

fn load(filters: &Filters) -> Result<Program, String> {
    let loaded = Program::load().and_then(|mut program| {
        let mut prefixes = filters.prefixes().iter();
        prefixes.try_for_each(|&prefix| program.add_bypass_prefix(prefix))?;
        Ok(program)
    });
    loaded.map_err(|error| error.to_string())
}

impl PortStatus {
    fn log(&self) {
        let Self { name, queues, .. } = self;
        let reason = self
            .reason
            .as_ref()
            .map_or(String::new(), |why| format!(" ({why})"));
        match self.mode {
            Some(mode) => tracing::info!("port {name}: {mode} mode, queues: {queues}{reason}"),
            None if self.is_left_to_linux => tracing::info!("port {name}: kernel path{reason}"),
            None => tracing::warn!("port {name}: kernel path{reason}"),
        }
    }
}

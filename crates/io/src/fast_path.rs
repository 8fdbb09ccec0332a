//! The control thread's handle to the fast path. It has the NICs [bound](crate::binding), works out
//! what each [port](crate::ports) can accelerate, and writes the result to the XDP program's maps.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::Waker;
use std::time::{Duration, Instant};

use tightwire_dataplane::{Lanes, Pools, QueueCounters, Threads};
use tightwire_host::netlink::{FdbKey, ForeignUppers, Link, Netlink};
use tightwire_host::routing::{Corrections, EgressDevices, Station, View};
use tightwire_host::topology::{InterruptCpus, Interrupts, NicLocation, QueueInterrupt, SysRoot};
use tightwire_offload as offload;
use tightwire_sandbox::secrets::Mapping;
use tightwire_sys::{Context, Error};

use crate::binding::{Binder, NicPlan, Nics, NicsState};
use crate::ports::{Filters, PortPaths, PortStatus, nics_beneath};
use crate::xdp::{
    BridgePort, DeviceSettings, InterfaceSettings, Interfaces, KnownSource, OffloadParts, Program,
    XdpError,
};
use crate::{FramePool, LaneNics, Mode};

/// The memory in which aya reads all of the kernel's BTF before it loads a program.
const KERNEL_BTF_BYTES: usize = 48 << 20;
/// Devices in other namespaces send us no events, so they are polled at most this often.
const FOREIGN_INTERVAL: Duration = Duration::from_millis(900);
/// With many namespaces, the pause is this multiple of the time that reading them took.
const FOREIGN_PAUSE: u32 = 100;

/// Dropping this value leaves all traffic to Linux.
pub struct FastPath {
    pub filters: Filters,
    /// Until this is set, all traffic takes the kernel path.
    pub is_open: bool,
    /// `None` if there are no ports, or if the program cannot be loaded.
    program: Option<Program>,
    /// The devices that the fast path's packets pass.
    layers: BTreeSet<u32>,
    bridge_members: BTreeSet<u32>,
    offload_devices: BTreeMap<u32, offload::Device>,
    names: Vec<String>,
    ports: Vec<PortStatus>,
    nics: Nics,
    foreign: ForeignUppers,
    foreign_due: Instant,
}

/// Which threads poll the queues, and how.
pub struct Tuning {
    pub threads: Threads,
    pub busy_poll: bool,
    /// `None` leaves the interrupts where they are.
    pub interrupts: Option<InterruptCpus>,
}

impl FastPath {
    /// Locates the NICs beneath the named ports, and skips a port that does not exist.
    pub fn locations(names: &[String]) -> Result<Vec<NicLocation>, Error> {
        let links = links()?;
        let nics = nics_beneath(&links, names).into_values();
        Ok(nics.map(|nic| NicPlan::of(nic).location()).collect())
    }

    /// Fails if a port is missing, or if this program's XDP program `must_load` and does not.
    pub fn check(names: &[String], filters: &Filters, must_load: bool) -> Result<(), Error> {
        check_names(names, &links()?)?;
        match must_load && !names.is_empty() {
            true => load(filters).map(drop).map_err(Error::without_cure),
            false => Ok(()),
        }
    }

    /// Attaches to the named ports' NICs and binds their queues. `waker` wakes the caller when
    /// [`Self::take_new_nics`] has work.
    ///
    /// A start fails if a port is missing or lacks the required mode. A process that has `inherited`
    /// its NICs carries traffic already, so it leaves such a port to Linux.
    pub fn open(
        names: Vec<String>,
        required_mode: Option<Mode>,
        filters: Filters,
        tuning: Tuning,
        waker: Waker,
        inherited: Option<NicsState<OwnedFd>>,
    ) -> Result<(Self, Vec<LaneNics>), Error> {
        let (links, is_start) = (links()?, inherited.is_none());
        if is_start {
            check_names(&names, &links)?;
        }
        // Probe for the two largest allocations, since a failed allocation would abort.
        let bytes = tuning.threads.lanes * Pools::LANE_BYTES + KERNEL_BTF_BYTES;
        drop(Mapping::new(bytes).to("get memory for the lanes")?);
        let view = View {
            links,
            ..View::default()
        };
        let program = match names.is_empty() {
            true => Err(String::new()),
            false => load(&filters),
        };
        let code = program.as_ref().map(|it| it.code.clone());
        let binder = Binder {
            code: code.map_err(String::clone),
            required_mode,
            threads: tuning.threads,
            busy_poll: tuning.busy_poll,
            skips_no_filter: filters.are_never_skipped(),
            gso_sockets: program
                .as_ref()
                .map(Program::gso_sockets)
                .unwrap_or_default(),
        };
        let mut program = program.ok();
        let pin = |cpus| Interrupts::new(SysRoot::host(), cpus);
        let mut nics = Nics::new(binder, tuning.interrupts.map(pin), waker);
        let plans = nics.plans(&view.links, &names);
        let lane_nics = nics.bind(plans, program.as_mut(), inherited.unwrap_or_default());

        let foreign = ForeignUppers::default();
        let mut paths = PortPaths::new(&names, &view, &foreign, &nics.bound, &filters);
        let mut ports = names.iter().map(|name| paths.add_port(name, &[]));
        if let Some(mode) = required_mode.filter(|_| is_start)
            && let Some(PortStatus { name, reason, .. }) = ports.find(|port| port.mode.is_none())
        {
            let reason = reason.unwrap_or_default();
            return Err(Error::new(
                format_args!("port {name} cannot have {mode} mode: {reason}"),
                "with xdp = \"auto\" each port takes the best path that it has",
            ));
        }
        let fast_path = Self {
            filters,
            is_open: false,
            program,
            layers: BTreeSet::new(),
            bridge_members: BTreeSet::new(),
            offload_devices: BTreeMap::new(),
            names,
            ports: Vec::new(),
            nics,
            foreign,
            foreign_due: Instant::now(),
        };
        Ok((fast_path, lane_nics))
    }

    pub fn has_program(&self) -> bool {
        self.program.is_some()
    }

    /// What the next process takes over. Returns `None` while the NICs are being bound.
    pub fn export(&mut self, lanes: &[QueueCounters]) -> Option<NicsState<BorrowedFd<'_>>> {
        self.nics.release_interrupts();
        self.nics.export(lanes)
    }

    /// Whether this device is a port, or is stacked above or beneath a port.
    pub fn passes(&self, device: u32) -> bool {
        self.layers.contains(&device)
    }

    /// Which frames the XDP program takes, of those that would arrive on this device. A bridge has
    /// an item for each accelerated member.
    pub fn interface_settings(&self, device: u32) -> impl Iterator<Item = &InterfaceSettings> {
        let all = self.program.iter().flat_map(Program::settings);
        all.filter(move |it| it.device == device)
    }

    /// The accelerated members of bridges, whose hosts [`Self::follow_fdb`] needs.
    pub fn bridge_members(&self) -> &BTreeSet<u32> {
        &self.bridge_members
    }

    /// Tells the XDP program which hosts the bridges know.
    pub fn follow_fdb(&mut self, view: &View) -> Result<(), XdpError> {
        let source = |(key, Station { member, seen }): (FdbKey, Station)| {
            let ageing_time = view.links.get(&key.bridge)?.bridge?.ageing_time;
            let vlan = key.vlan.into();
            Some((
                (BridgePort { member, vlan }, key.mac),
                KnownSource { seen, ageing_time },
            ))
        };
        let sources = view.fdb.stations().filter_map(source).collect();
        (self.program.iter_mut()).try_for_each(|program| program.set_known_sources(&sources))
    }

    /// The ports' devices on which flows may be offloaded, by index. Empty without a firewall.
    pub fn offload_devices(&self) -> &BTreeMap<u32, offload::Device> {
        &self.offload_devices
    }

    /// `None` without an XDP program, and after the first call.
    pub fn take_offload_parts(&mut self) -> Option<Result<OffloadParts, XdpError>> {
        self.program.as_mut()?.offload.take()
    }

    /// The ports, in the order of the configuration.
    pub fn ports(&self) -> &[PortStatus] {
        &self.ports
    }

    /// The totals of each of the port's queues. `lanes` has the lanes' latest counters.
    pub fn counters(&self, port: &PortStatus, lanes: &[QueueCounters]) -> Vec<QueueCounters> {
        let nics = port.nics.iter();
        nics.flat_map(|nic| self.nics.counters(nic, lanes))
            .collect()
    }

    pub fn frame_pools(&self) -> impl Iterator<Item = &FramePool> {
        self.nics.bound.iter().flat_map(|nic| &nic.frame_pools)
    }

    /// The interrupts that have been pinned.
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

    pub fn set_corrections(&mut self, corrections: &Corrections) -> Result<(), XdpError> {
        (self.program.iter_mut()).try_for_each(|program| program.set_corrections(corrections))
    }

    /// Gives the XDP program the host's addresses. Data messages for the addresses of the `tunnels`
    /// are left to Linux, since a full tunnel's rules drop them if they come from outside.
    pub fn follow_addresses(&mut self, view: &View, tunnels: &[u32]) -> Result<(), XdpError> {
        let broadcast = view.broadcast_addresses().into_iter();
        let mut addresses = BTreeMap::from_iter(broadcast.map(|it| (it, true)));
        for address in view.addresses.iter().filter(|it| !it.is_tentative) {
            // Another device may have the same address.
            *addresses.entry(address.net.addr()).or_default() |= !tunnels.contains(&address.device);
        }
        (self.program.iter_mut()).try_for_each(|program| program.set_local_addresses(&addresses))
    }

    /// Records that these devices have left the namespace, even if they are back by now.
    pub fn note_removed(&mut self, devices: BTreeSet<u32>) {
        if !devices.is_empty() {
            self.foreign_due = Instant::now();
        }
        self.nics.note_removed(devices);
    }

    /// Gives the lanes newly bound NICs. If this returns true, [`Self::follow_ports`] must follow.
    pub fn take_new_nics(&mut self, lanes: &Lanes) -> bool {
        self.nics.finish_binding(self.program.as_mut(), lanes)
    }

    /// Applies changes of the ports to the sockets and the XDP program, and returns the devices
    /// that a lane can send on. The program takes no frame before the first call.
    pub fn follow_ports(&mut self, view: &View, tunnels: &[u32], lanes: &Lanes) -> EgressDevices {
        self.nics.check(&view.links);
        let mut plans = self.nics.plans(&view.links, &self.names);
        if self.nics.need_binding(&mut plans) {
            (self.program.iter_mut()).for_each(|it| it.set_interfaces(Interfaces::new()));
            self.nics.start_binding(plans, lanes);
        }
        self.nics.place_interrupts(&view.links);
        self.poll_other_namespaces(view);
        let mut paths = PortPaths::new(
            &self.names,
            view,
            &self.foreign,
            &self.nics.bound,
            &self.filters,
        );
        let ports = self.names.iter().map(|name| paths.add_port(name, tunnels));
        let ports: Vec<_> = ports.collect();
        if !self.is_open {
            (
                paths.interfaces,
                paths.egress_devices,
                paths.offload_devices,
            ) = Default::default();
        }
        (self.layers, self.offload_devices) = (paths.layers, paths.offload_devices);
        self.bridge_members = paths.bridge_members;
        if let Some(program) = &mut self.program {
            program.set_interfaces(paths.interfaces);
        }
        let changed = ports.iter().filter(|port| !self.ports.contains(port));
        changed.for_each(PortStatus::log);
        self.ports = ports;
        paths.egress_devices
    }

    fn poll_other_namespaces(&mut self, view: &View) {
        let start = Instant::now();
        if start >= self.foreign_due && self.nics.bound.iter().any(|it| it.sockets.is_some()) {
            self.foreign = ForeignUppers::find(&view.links);
            self.foreign_due = start + FOREIGN_INTERVAL.max(start.elapsed() * FOREIGN_PAUSE);
        }
    }
}

fn links() -> Result<BTreeMap<u32, Link>, Error> {
    (Netlink::open()?.links_by_index()).to("list the host's devices")
}

fn check_names(names: &[String], links: &BTreeMap<u32, Link>) -> Result<(), Error> {
    let missing = (names.iter()).find(|&name| links.values().all(|it| !it.is_named(name)));
    missing.map_or(Ok(()), |name| {
        let cause = format_args!("there is no device named {name}");
        let cure = "correct `ports`; `ip link` lists the devices";
        Err(Error::new(cause, cure))
    })
}

fn load(filters: &Filters) -> Result<Program, String> {
    let loaded = Program::load().and_then(|mut program| {
        let mut prefixes = filters.prefixes().iter();
        prefixes.try_for_each(|&prefix| program.add_bypass_prefix(prefix))?;
        Ok(program)
    });
    loaded.map_err(|error| error.to_string())
}

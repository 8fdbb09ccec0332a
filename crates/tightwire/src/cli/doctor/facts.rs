//! The facts that all checks share: the configuration, the host's devices, and running gateways.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tightwire_config::{Config, Dataplane, Tunnel, XdpMode};
use tightwire_dataplane::Threads;
use tightwire_host::netlink::{Link, Netlink};
use tightwire_host::{provision, routed_nics};
use tightwire_io::FastPath;
use tightwire_io::forecast::Forecast;
use tightwire_sys::Context;

use super::privileges::Privileges;
use super::shell::quote;
use crate::Failure;
use crate::api::control_socket::{Request, ask, names};
use crate::api::status::{self, Status};
use crate::daemon::{Layout, insisted_mode};

/// What currently holds a tunnel's name.
pub enum State {
    Unused,
    /// The tunnel has stopped, but its device or leak guard remains.
    Stopped,
    /// The tunnel runs here. The error says why its status could not be read.
    Running(Result<Box<Status>, Failure>),
    /// A gateway in another network namespace than we are, or than its device is.
    OtherNamespace(Box<Status>),
    /// A device that is not Tightwire's.
    ForeignDevice,
}

pub struct Facts {
    files: Vec<PathBuf>,
    /// Whether files were given, and could be read.
    pub has_config: bool,
    /// If the ports are `auto`, or there is no file, they are the NICs that routes use.
    pub dataplane: Dataplane,
    pub tunnels: Vec<(Tunnel, State)>,
    /// The tunnels in this namespace that the files do not define, by name.
    pub other_tunnels: Vec<(String, State)>,
    pub links: BTreeMap<u32, Link>,
    pub privileges: Privileges,
}

impl Facts {
    pub fn gather(
        files: Vec<PathBuf>,
        config: Option<Config>,
        privileges: Privileges,
        netlink: &mut Netlink,
    ) -> Result<Self, Failure> {
        let has_config = config.is_some();
        let (tunnels, mut dataplane) = config
            .map(|it| (it.tunnels, it.dataplane))
            .unwrap_or_default();
        if dataplane.auto_ports || !has_config {
            dataplane.ports = routed_nics(netlink)?;
        }
        let links = netlink.links_by_index().to("list the host's devices")?;
        let mut other_tunnels = Vec::new();
        for link in links.values() {
            if tunnels.iter().all(|it| it.name != link.name) && provision::is_ours(link) {
                other_tunnels.push((link.name.clone(), state(netlink, &link.name, &links)?));
            }
        }
        let with_state = |it: Tunnel| state(netlink, &it.name, &links).map(|state| (it, state));
        let tunnels: Result<_, _> = tunnels.into_iter().map(with_state).collect();
        Ok(Self {
            files,
            has_config,
            dataplane,
            tunnels: tunnels?,
            other_tunnels,
            links,
            privileges,
        })
    }

    /// Without a layout `up` would not start, so the number of threads does not matter.
    pub fn forecast(&self, layout: Option<&Layout>) -> Forecast {
        let threads = layout.map_or(Threads::SINGLE, |it| it.threads);
        let insist = insisted_mode(self.dataplane.xdp);
        FastPath::forecast(&self.links, &self.dataplane.ports, threads, insist)
    }

    /// Whether `up` fails rather than take the kernel path.
    pub fn requires_xdp(&self) -> bool {
        self.dataplane.xdp != XdpMode::Auto
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.is_named(name))
    }

    /// The tunnels to check: those in the files, or without files all tunnels in this namespace.
    pub fn checked_tunnels(&self) -> impl Iterator<Item = (&str, &State)> {
        let own = self.tunnels.iter().map(|(it, state)| (&*it.name, state));
        let others = self.other_tunnels.iter().filter(|_| !self.has_config);
        own.chain(others.map(|(name, state)| (&**name, state)))
    }

    pub fn is_running(&self) -> bool {
        self.checked_tunnels().any(|(_, state)| state.is_running())
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.checked_tunnels()
            .filter_map(|(_, state)| state.status())
    }

    /// The port's status, if a running gateway has the port.
    pub fn running_port(&self, name: &str) -> Option<&status::Port> {
        let mut ports = self.statuses().flat_map(|status| &status.ports);
        ports.find(|port| port.name == name)
    }

    /// The command line of another `tightwire` command for the same files.
    pub fn command(&self, verb: &str) -> String {
        let files = self.files.iter().map(|file| format!(" {}", quote(file)));
        format!("tightwire {verb}{}", String::from_iter(files))
    }
}

impl State {
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }

    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Running(Ok(status)) | Self::OtherNamespace(status) => Some(status),
            _ => None,
        }
    }
}

fn state(netlink: &mut Netlink, name: &str, links: &BTreeMap<u32, Link>) -> Result<State, Failure> {
    let link = links.values().find(|link| link.is_named(name));
    if let Some(link) = link
        && !provision::is_ours(link)
    {
        return Ok(State::ForeignDevice);
    }
    // A TUN device has a carrier while a process has it open, unless it is a dead multipath member.
    let is_open = link.is_some_and(|link| link.has_carrier || link.has_open_queues);
    // The carrier also lingers for a second after a crash, but a crash leaves the socket behind.
    let has_socket = || names().is_ok_and(|all| all.iter().any(|it| it == name));
    Ok(match ask::<Box<Status>>(name, Request::Show) {
        // A moved tunnel's NICs are in the namespace where its device is not.
        Ok(Some(status)) if link.is_some() && !status.device_moved => State::Running(Ok(status)),
        Ok(Some(status)) => State::OtherNamespace(status),
        Err(failure) if is_open => State::Running(Err(failure)),
        Ok(None) if is_open && !has_socket() => State::Running(Err(Failure::new(
            format_args!("{name} runs, but has no control socket here"),
            "run doctor where the gateway's /run is, such as in its container",
        ))),
        _ if provision::has_remains(netlink, name)? => State::Stopped,
        _ => State::Unused,
    })
}

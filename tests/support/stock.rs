//! Other implementations of WireGuard, configured with `wg`.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use netlink_packet_route::link::InfoKind;

use crate::network::Namespace;
use crate::{Guest, Process, Tunnel, TunnelName, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Implementation {
    WireguardGo,
    Boringtun,
    Gotatun,
}

impl Implementation {
    pub fn program(self) -> &'static str {
        match self {
            Self::WireguardGo => "wireguard-go",
            Self::Boringtun => "boringtun-cli",
            Self::Gotatun => "gotatun",
        }
    }

    /// A command that runs the program in the foreground, from `folder` or, if that is empty,
    /// `PATH`.
    pub fn command(self, folder: &Path) -> Command {
        let mut command = Command::new(folder.join(self.program()));
        command.arg("--foreground");
        match self {
            Self::WireguardGo => command.env("LOG_LEVEL", "verbose"),
            Self::Boringtun | Self::Gotatun => {
                command.args(["--disable-drop-privileges", "--verbosity", "error"])
            }
        };
        command
    }
}

/// A running tunnel of another implementation. Its process is killed on drop, and during a panic
/// the end of its log is printed. A kernel device goes with its namespace.
pub struct Stock {
    // The process is dropped before the name, so it cannot recreate the socket that the name
    // removes.
    process: Option<Process>,
    name: TunnelName,
    namespace: Namespace,
}

impl Stock {
    /// Starts the kernel's WireGuard in a guest. Other kernels may lack it, so they get
    /// wireguard-go.
    pub fn usual(namespace: &Namespace, tunnel: &Tunnel) -> Result<Self> {
        if Guest::current().is_none() {
            let command = Implementation::WireguardGo.command(Path::new(""));
            return Self::start(command, namespace, tunnel);
        }
        Self::kernel(namespace, tunnel, Tunnel::MTU)
    }

    /// Fails if the kernel has no WireGuard.
    pub fn kernel(namespace: &Namespace, tunnel: &Tunnel, mtu: usize) -> Result<Self> {
        namespace.add_device(tunnel.name.as_str(), InfoKind::Wireguard)?;
        Self::set_up(None, namespace, tunnel, mtu)
    }

    /// Starts `command` with the tunnel's name as its last argument.
    pub fn start(command: Command, namespace: &Namespace, tunnel: &Tunnel) -> Result<Self> {
        Self::start_with_mtu(command, namespace, tunnel, Tunnel::MTU)
    }

    pub fn start_with_mtu(
        mut command: Command,
        namespace: &Namespace,
        tunnel: &Tunnel,
        mtu: usize,
    ) -> Result<Self> {
        command.arg(tunnel.name.as_str());
        let mut process = namespace.spawn(command)?;
        wait_for("the `wg` socket", || {
            process.ensure_running()?;
            Ok(UnixStream::connect(tunnel.name.uapi_socket()).ok())
        })?;
        Self::set_up(Some(process), namespace, tunnel, mtu)
    }

    /// Does what `wg-quick` would.
    fn set_up(
        process: Option<Process>,
        namespace: &Namespace,
        tunnel: &Tunnel,
        mtu: usize,
    ) -> Result<Self> {
        let device = namespace.link(tunnel.name.as_str())?;
        device.set_mtu(mtu as u32)?;
        device.set_up()?;
        for &address in &tunnel.addresses {
            device.add_address(address)?;
        }
        let stock = Self {
            process,
            name: tunnel.name.clone(),
            namespace: namespace.clone(),
        };
        stock.apply(tunnel)?;
        Ok(stock)
    }

    /// The process ID, or `None` for the kernel's WireGuard.
    pub fn id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Sets the key, port, peers and routes of `tunnel`. Sessions survive this.
    pub fn apply(&self, tunnel: &Tunnel) -> Result<()> {
        let file = self.name.write_file("conf", &tunnel.to_wg_conf())?;
        let arguments = [
            "addconf".as_ref(),
            self.name.as_str().as_ref(),
            file.as_path(),
        ];
        let outcome = self.namespace.run("wg", arguments)?.success();
        outcome.context("the settings were refused")?;
        let device = self.namespace.link(self.name.as_str())?;
        for &prefix in tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips) {
            device.add_route(prefix, None)?;
        }
        // wireguard-go listens only once it has noticed that its device is up.
        wait_until_listening(&self.namespace, tunnel.listen_port)
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        const LINES: usize = 15;
        if let Some(process) = self.process.as_ref().filter(|_| thread::panicking()) {
            let log = process.log();
            // wireguard-go begins with an advertisement in a box.
            let is_log_line = |line: &&str| !line.starts_with(['┌', '│', '└']);
            let lines: Vec<_> = log.lines().filter(is_log_line).collect();
            let end = lines[lines.len().saturating_sub(LINES)..].join("\n");
            eprintln!("--- end of the log of the peer {}\n{end}", self.name);
        }
    }
}

fn wait_until_listening(namespace: &Namespace, port: u16) -> Result<()> {
    let local_end = format!(":{port:04X} ");
    let listens = |table| {
        let sockets = std::fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        sockets.is_ok_and(|sockets| sockets.contains(&local_end))
    };
    // Each implementation binds IPv6 last, or has one socket for both families.
    namespace.enter(|| wait_for("the listen port", || Ok(listens("udp6").then_some(()))))
}

//! Other userspace WireGuard programs, configured through their `wg` socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, bail};

use crate::network::Namespace;
use crate::{PATIENCE, Process, Tunnel, TunnelName, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Implementation {
    WireguardGo,
    Boringtun,
    Gotatun,
}

impl Implementation {
    /// The name of its executable.
    pub fn program(self) -> &'static str {
        match self {
            Self::WireguardGo => "wireguard-go",
            Self::Boringtun => "boringtun-cli",
            Self::Gotatun => "gotatun",
        }
    }

    /// A command that runs it in the foreground, from `folder`; from `PATH` if that is empty.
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

/// A running tunnel of another implementation. Dropping it kills it; during a panic, it first
/// prints the end of its log.
pub struct Stock {
    // Dropped first, so that the name removes a socket that nothing will make again.
    process: Process,
    name: TunnelName,
}

impl Stock {
    /// Starts the `wireguard-go` in `PATH`.
    pub fn wireguard_go(namespace: &Namespace, tunnel: &Tunnel) -> Result<Self> {
        Self::start(
            Implementation::WireguardGo.command(Path::new("")),
            namespace,
            tunnel,
        )
    }

    /// Starts `command` with the tunnel's name as its last argument, and then does what `wg-quick`
    /// would.
    pub fn start(mut command: Command, namespace: &Namespace, tunnel: &Tunnel) -> Result<Self> {
        command.arg(tunnel.name.as_str());
        let mut stock = Self {
            process: namespace.spawn(command)?,
            name: tunnel.name.clone(),
        };
        wait_for("the `wg` socket", || {
            stock.process.ensure_running()?;
            Ok(UnixStream::connect(stock.name.uapi_socket()).ok())
        })?;

        let device = namespace.link(tunnel.name.as_str())?;
        device.set_mtu(Tunnel::MTU as u32)?;
        device.set_up()?;
        for &address in &tunnel.addresses {
            device.add_address(address)?;
        }
        stock.apply(namespace, tunnel)?;
        Ok(stock)
    }

    /// Sets the key, port, peers and routes of `tunnel`. Sessions survive this.
    pub fn apply(&self, namespace: &Namespace, tunnel: &Tunnel) -> Result<()> {
        self.set(&tunnel.to_uapi())?;
        let device = namespace.link(self.name.as_str())?;
        for &prefix in tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips) {
            device.add_route(prefix, None)?;
        }
        // wireguard-go listens only once it has noticed that its device is up.
        wait_until_listening(namespace, tunnel.listen_port)
    }

    /// Applies `key=value` lines of the `wg` protocol.
    pub fn set(&self, lines: &[String]) -> Result<()> {
        let mut socket = UnixStream::connect(self.name.uapi_socket())?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.write_all(format!("set=1\n{}\n\n", lines.join("\n")).as_bytes())?;
        let mut answer = String::new();
        BufReader::new(socket)
            .read_line(&mut answer)
            .context("no answer on the `wg` socket")?;
        match answer.trim() {
            "errno=0" => Ok(()),
            answer => bail!(
                "the settings were refused ({answer}):\n{}",
                self.process.log()
            ),
        }
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        const LINES: usize = 15;
        if thread::panicking() {
            let log = self.process.log();
            // wireguard-go begins with an advertisement in a box.
            let is_news = |line: &&str| !line.starts_with(['┌', '│', '└']);
            let lines: Vec<_> = log.lines().filter(is_news).collect();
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
    // Each binds IPv6 last, or has one socket for both families.
    namespace.enter(|| wait_for("the listen port", || Ok(listens("udp6").then_some(()))))
}

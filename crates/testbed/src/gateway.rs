//! `tightwire up`, driven through its command line alone.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;
use rustix::process::Signal;

use crate::network::{LAN, Namespace, WAN};
use crate::tunnel::toml_list;
use crate::{Finished, Process, Status, Tunnel, TunnelName, run_time_limit, wait_up_to};

/// The `[dataplane]` table.
#[derive(Clone, Copy, Debug)]
pub struct Dataplane {
    pub ports: &'static [&'static str],
    pub threading: &'static str,
    pub xdp: &'static str,
    /// Further lines of the table.
    pub options: &'static [&'static str],
}

impl Dataplane {
    /// A site's two ports, on the best path that they have.
    pub const AUTO: Self = Self {
        ports: &[LAN, WAN],
        threading: "auto",
        xdp: "auto",
        options: &[],
    };
    /// A site's two ports in copy mode. The start fails if they cannot have it.
    pub const COPY: Self = Self {
        xdp: "copy",
        ..Self::AUTO
    };
    /// The kernel path alone.
    pub const KERNEL: Self = Self {
        ports: &[],
        ..Self::AUTO
    };

    pub fn to_toml(&self) -> String {
        let Self {
            ports,
            threading,
            xdp,
            options,
        } = self;
        let (ports, options) = (toml_list(ports), options.join("\n"));
        format!(
            "[dataplane]\nports = {ports}\nthreading = \"{threading}\"\nxdp = \"{xdp}\"\n{options}\n"
        )
    }
}

/// A Tightwire process, which is killed on drop. During a panic it first prints [`Self::report`].
pub struct Gateway {
    // The process is dropped before the names, so it cannot recreate the files that they remove.
    process: Process,
    names: Vec<TunnelName>,
    up: Box<dyn Fn() -> Command + Send + Sync>,
    binary: PathBuf,
    namespace: Namespace,
}

impl Gateway {
    /// Starts `binary up` with a file for each tunnel, and waits until all are ready to forward.
    pub fn start(
        binary: &Path,
        namespace: &Namespace,
        tunnels: &[Tunnel],
        dataplane: Dataplane,
    ) -> Result<Self> {
        ensure!(!tunnels.is_empty(), "a gateway needs a tunnel");
        let mut shared = Some(dataplane.to_toml());
        let write = |tunnel: &Tunnel| {
            let text = tunnel.to_toml() + &shared.take().unwrap_or_default();
            tunnel.name.write_config(&text)
        };
        let files = tunnels.iter().map(write).collect::<Result<Vec<_>>>()?;
        let names = tunnels.iter().map(|tunnel| tunnel.name.clone()).collect();
        let program = binary.to_owned();
        Self::launch(binary, namespace, names, move || {
            let mut command = Command::new(&program);
            command.arg("up").args(&files);
            command
        })
    }

    /// Runs any command that becomes a gateway for these tunnels, and waits until they are ready.
    pub fn launch(
        binary: &Path,
        namespace: &Namespace,
        names: Vec<TunnelName>,
        up: impl Fn() -> Command + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut gateway = Self {
            process: namespace.spawn(up())?,
            names,
            up: Box::new(up),
            binary: binary.into(),
            namespace: namespace.clone(),
        };
        gateway.wait_until_ready()?;
        Ok(gateway)
    }

    /// Starts the gateway again from the same files.
    pub fn restart(&mut self) -> Result<()> {
        self.process = self.namespace.spawn((self.up)())?;
        self.wait_until_ready()
    }

    /// Sends SIGTERM, and waits for the process to exit.
    pub fn terminate(&mut self) -> Result<Finished> {
        self.process.stop(Signal::TERM)
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) -> Result<()> {
        self.process.stop(Signal::KILL).map(drop)
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// The name of the first tunnel.
    pub fn name(&self) -> &TunnelName {
        &self.names[0]
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    /// Duplicates the gateway's AF_XDP sockets, so that the kernel can be asked about them.
    pub fn xdp_sockets(&self) -> Result<Vec<OwnedFd>> {
        let mut descriptors = self.process.descriptors()?;
        descriptors.retain(|socket| socket_domain(socket) == Ok(AddressFamily::XDP));
        Ok(descriptors)
    }

    /// Runs another `tightwire` command in the gateway's namespace.
    pub fn command(&self, arguments: &[&str]) -> Result<Finished> {
        self.namespace.run(&self.binary, arguments)
    }

    /// The status of the first tunnel.
    pub fn status(&self) -> Result<Status> {
        self.status_of(&self.names[0])
    }

    pub fn status_of(&self, name: &TunnelName) -> Result<Status> {
        let json = self.show(name)?.success().context("`show` failed")?;
        serde_json::from_str(&json).with_context(|| format!("cannot read this status: {json}"))
    }

    /// The log and each tunnel's status, to explain a failure.
    pub fn report(&self) -> String {
        let mut report = format!("--- log of {}\n{}", self.names[0], self.process.log());
        for name in &self.names {
            let shown = self.show(name).and_then(Finished::success);
            let shown = shown.unwrap_or_else(|error| format!("{error:#}"));
            report += &format!("--- show {name} --json\n{}\n", shown.trim_end());
        }
        report
    }

    fn show(&self, name: &TunnelName) -> Result<Finished> {
        self.command(&["show", name.as_str(), "--json"])
    }

    fn wait_until_ready(&mut self) -> Result<()> {
        for name in self.names.clone() {
            let ready = wait_up_to(run_time_limit(), "`show` to succeed", || {
                self.process.ensure_running()?;
                Ok(self.show(&name)?.status.success().then_some(()))
            });
            if ready.is_err() {
                // The error of a process that has ended quotes the log already.
                self.process.ensure_running()?;
                return ready.with_context(|| format!("no gateway came up\n{}", self.report()));
            }
        }
        Ok(())
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.report());
        }
    }
}

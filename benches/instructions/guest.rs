//! Drives the QEMU guest: its NICs, its shell and its instruction counter.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use tightwire_tests::network::{Link, Namespace};
use tightwire_tests::{Process, wait_for};

/// The limit for booting, and for any command in the guest.
const TIMEOUT: Duration = Duration::from_secs(300);
/// With an ioeventfd or a bottom half, the guest would spin while QEMU's main thread waits for a
/// core, and the count would depend on the host's load. The receive ring holds a whole burst.
/// Without USO, UDP arrives as it would from a wire.
const VIRTIO_NET: &str = "virtio-net-pci,disable-legacy=on,romfile=,ioeventfd=off,tx=timer,\
                          x-txtimer=5000,rx_queue_size=1024,guest_uso4=off,guest_uso6=off";
/// `guest.sh` prints this and the exit status after each command.
const END_OF_OUTPUT: &str = "exit status: ";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Nic {
    /// virtio-net with zero-copy
    ZeroCopy,
    /// virtio-net without zero-copy, as in most clouds
    Plain,
}

impl Nic {
    /// The names of the LAN and WAN ports in the guest, and of their taps on the host.
    pub fn ports(self) -> &'static [&'static str; 2] {
        match self {
            Self::ZeroCopy => &["eth0", "eth1"],
            Self::Plain => &["eth2", "eth3"],
        }
    }
}

/// Dropping the guest kills QEMU, which removes the taps.
pub struct Guest {
    qemu: Process,
    namespace: Namespace,
    shared: PathBuf,
    monitor: BufReader<TcpStream>,
    shell: BufReader<TcpStream>,
}

impl Guest {
    /// In the guest, the binaries become `/tmp/tightwire-0`, `/tmp/tightwire-1` and so on.
    pub fn boot(qemu: &[OsString], shared: &Path, binaries: &[&PathBuf]) -> Result<Self> {
        fs::write(shared.join("job"), include_str!("guest.sh"))?;
        for (number, binary) in binaries.iter().enumerate() {
            fs::copy(binary, shared.join(format!("tightwire-{number}")))
                .with_context(|| format!("cannot read {}", binary.display()))?;
        }
        let (program, arguments) = qemu.split_first().context("xtask gave no QEMU command")?;
        let mut command = Command::new(program);
        command.args(arguments);
        for (nic, iommu) in [(Nic::ZeroCopy, "on"), (Nic::Plain, "off")] {
            for port in nic.ports() {
                let tap = format!("tap,id={port},ifname={port},script=no,downscript=no,vhost=off");
                let device = format!("{VIRTIO_NET},netdev={port},iommu_platform={iommu}");
                command.args(["-netdev", &tap, "-device", &device]);
            }
        }
        let namespace = Namespace::new()?;
        let mut listen = |option: &str| -> Result<TcpListener> {
            let listener = namespace.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
            listener.set_nonblocking(true)?;
            command.args([
                option,
                &format!("tcp:{},nodelay=on", listener.local_addr()?),
            ]);
            Ok(listener)
        };
        let (monitor, shell) = (listen("-qmp")?, listen("-serial")?);
        let mut qemu = namespace.spawn(command)?;
        let mut accept = |listener: TcpListener| -> Result<_> {
            let (stream, _) = wait_for("QEMU to connect", || {
                qemu.ensure_running()?;
                Ok(listener.accept().ok())
            })?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            Ok(BufReader::new(stream))
        };
        let mut guest = Self {
            monitor: accept(monitor)?,
            shell: accept(shell)?,
            qemu,
            namespace,
            shared: shared.into(),
        };
        guest.qmp("qmp_capabilities")?;
        guest.output().context("the guest did not boot")?;
        Ok(guest)
    }

    /// Moves the tap behind the guest's `port` into `namespace`, and brings it up.
    pub fn take_tap(&self, port: &str, namespace: &Namespace) -> Result<Link> {
        let tap = self.namespace.link(port)?.move_to(namespace)?;
        tap.set_up()?;
        Ok(tap)
    }

    /// The host's path of the guest's `/results/NAME`.
    pub fn shared_file(&self, name: &str) -> PathBuf {
        self.shared.join(name)
    }

    /// Resumes the guest, runs a line in the shell of `guest.sh`, and returns its output.
    pub fn run(&mut self, line: &str) -> Result<String> {
        self.qmp("cont")?;
        self.shell
            .get_mut()
            .write_all(format!("{line}\n").as_bytes())?;
        (self.output()).with_context(|| format!("`{line}` failed in the guest"))
    }

    fn output(&mut self) -> Result<String> {
        let mut output = String::new();
        loop {
            let line = read_line(&mut self.shell, &self.qemu).with_context(|| output.clone())?;
            if let Some(status) = line.strip_prefix(END_OF_OUTPUT) {
                ensure!(status.trim() == "0", "{output}{line}");
                return Ok(output);
            }
            output += &line;
        }
    }

    /// The number of instructions that the guest has executed so far.
    pub fn instructions(&mut self) -> Result<u64> {
        let count = self.qmp("query-replay")?["icount"].as_u64();
        count.context("QEMU gave no instruction count")
    }

    /// Runs a command of the QEMU Machine Protocol, and returns its result.
    pub fn qmp(&mut self, command: &str) -> Result<Value> {
        let request = json!({ "execute": command }).to_string();
        self.monitor.get_mut().write_all(request.as_bytes())?;
        // The greeting and events have neither field.
        loop {
            let reply: Value = serde_json::from_str(&read_line(&mut self.monitor, &self.qemu)?)?;
            ensure!(reply["error"].is_null(), "QEMU refused {command}: {reply}");
            if let Some(result) = reply.get("return") {
                return Ok(result.clone());
            }
        }
    }

    /// Lets the guest end by itself, so that xtask learns whether its kernel has warned.
    pub fn shut_down(mut self) -> Result<()> {
        self.shell.get_mut().write_all(b"exit 0\n")?;
        self.qemu.finish()?.success().map(drop)
    }
}

fn read_line(stream: &mut impl BufRead, qemu: &Process) -> Result<String> {
    let mut line = String::new();
    let length = (stream.read_line(&mut line)).context("the guest does not answer")?;
    ensure!(length > 0, "QEMU has ended\n{}", qemu.log());
    Ok(line)
}

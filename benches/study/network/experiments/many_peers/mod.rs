//! Experiments with thousands of peers, and with floods of junk.
//!
//! ```text
//! host ---------- gateway ---------- router, with the peers and the flood
//!                 second CPU         first CPU
//! ```

pub mod handshakes;
pub mod hostile;
pub mod reconnect;
pub mod scale;

use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tightwire_tests::network::{Namespace, Router, Site, Veth};
use tightwire_tests::{Crowd, Dataplane, Process, Stock, Tunnel, machine};

use crate::network::contender::{self, Contender};

const START_LIMIT: Duration = Duration::from_secs(600);
/// The targets are for this many peers. Larger numbers get fewer rounds.
const TARGET_PEERS: usize = 10_000;

struct Topology {
    router: Router,
    site: Site,
    tunnel: Tunnel,
}

enum Running {
    Tightwire(Process),
    WireguardGo(Stock),
}

impl Topology {
    fn new() -> Result<Self> {
        let router = Router::new()?;
        let site = router.add_site(0, &Veth::WIRE)?;
        Ok(Self {
            tunnel: Tunnel::new(&site),
            router,
            site,
        })
    }

    /// Makes `size` simulated peers, and lists them in the tunnel.
    fn crowd(&mut self, size: usize, with_endpoints: bool) -> Result<Crowd> {
        let crowd = Crowd::new(size, &self.router, &self.site, &self.tunnel)?;
        self.tunnel.peers = crowd.peers(with_endpoints);
        Ok(crowd)
    }

    /// The router's namespace, confined to the first CPU.
    fn load(&self) -> Result<Namespace> {
        Ok(self.router.namespace().confined_to(machine::cpus()?[0]))
    }

    /// The gateway's namespace, confined to the second CPU.
    fn one_core(&self) -> Result<Namespace> {
        Ok(self.site.gateway.confined_to(machine::cpus()?[1]))
    }

    fn start(&self, contender: Contender) -> Result<Running> {
        let namespace = self.one_core()?;
        Ok(match contender {
            Contender::Tightwire => Running::Tightwire(self.up(&namespace, &self.config(""))?.0),
            _ => {
                let command = contender::wireguard_go_on_one_core()?;
                Running::WireguardGo(Stock::start(command, &namespace, &self.tunnel)?)
            }
        })
    }

    /// Tightwire's configuration, with `line` added to each peer.
    fn config(&self, line: &str) -> String {
        let head = format!("[[peer]]\n{line}");
        self.tunnel.to_toml().replace("[[peer]]", head.trim_end()) + &Dataplane::COPY.to_toml()
    }

    /// Starts Tightwire, and also returns how long it took to notify systemd's socket that it is
    /// ready.
    fn up(&self, namespace: &Namespace, config: &str) -> Result<(Process, Duration)> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("notify");
        let notify_socket = UnixDatagram::bind(&path)?;
        notify_socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mut command = Command::new(crate::network::binary()?);
        command
            .arg("up")
            .arg(self.tunnel.name.write_config(config)?);
        command.env("NOTIFY_SOCKET", path);

        let (start, mut message) = (Instant::now(), [0; 256]);
        let mut process = namespace.spawn(command)?;
        while notify_socket.recv(&mut message).is_err() || !message.starts_with(b"READY=1") {
            process.ensure_running()?;
            ensure!(start.elapsed() < START_LIMIT, "Tightwire does not start");
        }
        Ok((process, start.elapsed()))
    }
}

impl Running {
    /// The gateway's resident memory in bytes, without the pages of files.
    fn memory(&self) -> Result<u64> {
        machine::own_memory(match self {
            Self::Tightwire(process) => process.id(),
            Self::WireguardGo(stock) => stock.id().context("it has no process")?,
        })
    }
}

/// These experiments compare Tightwire with wireguard-go, as far as those are selected.
fn compared(selected: &[Contender]) -> Vec<Contender> {
    let both = [Contender::Tightwire, Contender::WireguardGo];
    both.into_iter()
        .filter(|it| selected.contains(it))
        .collect()
}

fn rounds_for(peers: usize, rounds: usize) -> usize {
    (rounds * TARGET_PEERS / peers).clamp(1, rounds)
}

//! One gateway, against floods of junk and against thousands of peers.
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
/// The size that the targets are for. Larger ones get fewer rounds.
const USUAL_PEERS: usize = 10_000;

struct Scene {
    router: Router,
    site: Site,
    tunnel: Tunnel,
}

enum Running {
    Tightwire(Process),
    WireguardGo(Stock),
}

impl Scene {
    fn new() -> Result<Self> {
        let router = Router::new()?;
        let site = router.add_site(0, &Veth::WIRE)?;
        Ok(Self {
            tunnel: Tunnel::new(&site),
            router,
            site,
        })
    }

    /// They become the tunnel's peers.
    fn crowd(&mut self, size: usize, with_endpoints: bool) -> Result<Crowd> {
        let crowd = Crowd::new(size, &self.router, &self.site, &self.tunnel)?;
        self.tunnel.peers = crowd.peers(with_endpoints);
        Ok(crowd)
    }

    /// Its threads and processes run on the first CPU.
    fn load(&self) -> Result<Namespace> {
        Ok(self.router.namespace().confined_to(machine::cpus()?[0]))
    }

    /// Its threads and processes run on the second.
    fn one_core(&self) -> Result<Namespace> {
        Ok(self.site.gateway.confined_to(machine::cpus()?[1]))
    }

    fn start(&self, contender: Contender) -> Result<Running> {
        let namespace = self.one_core()?;
        Ok(match contender {
            Contender::Tightwire => Running::Tightwire(self.up(&namespace, &self.file(""))?.0),
            _ => {
                let command = contender::wireguard_go_on_one_core()?;
                Running::WireguardGo(Stock::start(command, &namespace, &self.tunnel)?)
            }
        })
    }

    /// With a further line for each peer.
    fn file(&self, line: &str) -> String {
        let head = format!("[[peer]]\n{line}");
        self.tunnel.to_toml().replace("[[peer]]", head.trim_end()) + &Dataplane::COPY.to_toml()
    }

    /// Also returns how long Tightwire took to say that it is ready, as it would to systemd.
    fn up(&self, namespace: &Namespace, file: &str) -> Result<(Process, Duration)> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("notify");
        let notices = UnixDatagram::bind(&path)?;
        notices.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mut command = Command::new(crate::network::binary()?);
        command.arg("up").arg(self.tunnel.name.write_config(file)?);
        command.env("NOTIFY_SOCKET", path);

        let (start, mut notice) = (Instant::now(), [0; 256]);
        let mut process = namespace.spawn(command)?;
        while notices.recv(&mut notice).is_err() || !notice.starts_with(b"READY=1") {
            process.ensure_running()?;
            ensure!(start.elapsed() < START_LIMIT, "Tightwire does not start");
        }
        Ok((process, start.elapsed()))
    }
}

impl Running {
    /// In bytes.
    fn memory(&self) -> Result<u64> {
        machine::own_memory(match self {
            Self::Tightwire(process) => process.id(),
            Self::WireguardGo(stock) => stock.id().context("it has no process")?,
        })
    }
}

/// Tightwire, and its yardstick if that was selected.
fn entrants(selected: &[Contender]) -> Vec<Contender> {
    let both = [Contender::Tightwire, Contender::WireguardGo];
    both.into_iter()
        .filter(|it| selected.contains(it))
        .collect()
}

fn rounds_for(peers: usize, rounds: usize) -> usize {
    (rounds * USUAL_PEERS / peers).clamp(1, rounds)
}

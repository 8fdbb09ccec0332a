//! The programs that are compared, each with its best settings for one core.

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tightwire_testbed::network::Namespace;
use tightwire_testbed::{Dataplane, Gateway, Implementation, Stock, Tunnel};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Contender {
    Tightwire,
    WireguardGo,
    Boringtun,
    Gotatun,
}

/// A contender that runs until it is dropped.
pub enum Running {
    Tightwire(Box<Gateway>),
    Other { _process: Stock },
}

impl Contender {
    fn implementation(self) -> Option<Implementation> {
        match self {
            Self::Tightwire => None,
            Self::WireguardGo => Some(Implementation::WireguardGo),
            Self::Boringtun => Some(Implementation::Boringtun),
            Self::Gotatun => Some(Implementation::Gotatun),
        }
    }

    pub fn ensure_installed(self, folder: &Path) -> Result<()> {
        if let Some(implementation) = self.implementation() {
            let path = folder.join(implementation.program());
            ensure!(
                path.is_file(),
                "{} is missing; `cargo xtask bench veth` builds it, or --only leaves {self} out",
                path.display()
            );
        }
        Ok(())
    }

    pub fn start(self, folder: &Path, namespace: &Namespace, tunnel: Tunnel) -> Result<Running> {
        let Some(implementation) = self.implementation() else {
            let gateway = start_tightwire(namespace, tunnel)?;
            return Ok(Running::Tightwire(Box::new(gateway)));
        };
        let mut command = implementation.command(folder);
        match implementation {
            Implementation::WireguardGo => command.env("GOMAXPROCS", "1").env("LOG_LEVEL", "error"),
            Implementation::Boringtun => command.args(["--threads", "1"]),
            Implementation::Gotatun => command.env("TOKIO_WORKER_THREADS", "1"),
        };
        Ok(Running::Other {
            _process: Stock::start(command, namespace, &tunnel)?,
        })
    }
}

pub fn start_tightwire(namespace: &Namespace, tunnel: Tunnel) -> Result<Gateway> {
    let binary = Path::new(env!("CARGO_BIN_EXE_tightwire"));
    Gateway::start(binary, namespace, &[tunnel], Dataplane::COPY)
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tightwire => "Tightwire",
            Self::WireguardGo => "wireguard-go",
            Self::Boringtun => "boringtun",
            Self::Gotatun => "GotaTun",
        })
    }
}

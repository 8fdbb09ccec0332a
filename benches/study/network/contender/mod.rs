//! The gateways that are compared.

mod floor;
mod node;
mod openvpn;
mod scraper;

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tightwire_benches::name_of;
use tightwire_tests::Implementation;
use tightwire_tests::network::Namespace;

pub use node::{HUB_PEERS, Node, Running, Scenario, Secrets, wireguard_go_on_one_core};
pub use scraper::SCRAPES_A_SECOND;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Contender {
    Tightwire,
    /// An AF_XDP forwarder without cryptography or lookups: the least that AF_XDP costs
    Floor,
    /// Linux, without a tunnel
    Router,
    WireguardGo,
    Boringtun,
    Gotatun,
    Openvpn,
    KernelWireguard,
    Ipsec,
}

/// A value of `threading`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Design {
    Auto,
    Single,
    Pipeline,
    Inline,
    Rss,
}

/// What runs in a trial: a contender with its standard settings, or a variation of one.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Variant {
    Standard(Contender),
    Tightwire(Design),
    /// Tightwire without ports, so that all traffic takes the kernel path.
    KernelPath,
    /// Tightwire with `xdp = "auto"`. On veth, the other variants have `"copy"`.
    BestPath,
    /// Tightwire, while its metrics are scraped.
    Scraped,
    /// The floor, but reordering packets on purpose.
    ReorderingFloor,
}

impl Contender {
    /// The competitors that run in user space, and so can be confined to one core as Tightwire is.
    pub const COMPETITORS: [Self; 4] = [
        Self::WireguardGo,
        Self::Boringtun,
        Self::Gotatun,
        Self::Openvpn,
    ];

    pub fn is_tunnel(self) -> bool {
        !matches!(self, Self::Floor | Self::Router)
    }

    pub fn is_wireguard(self) -> bool {
        self.is_tunnel() && !matches!(self, Self::Openvpn | Self::Ipsec)
    }

    /// The contender's version, or `None` if the kernel lacks support. A missing program is an
    /// error.
    pub fn version(self) -> Result<Option<String>> {
        let program = match (self, self.implementation()) {
            (_, Some(implementation)) => peers_folder()?.join(implementation.program()),
            (Self::Openvpn, _) => openvpn::PROGRAM.into(),
            (Self::KernelWireguard | Self::Ipsec, _) => {
                let works = node::try_in_kernel(self, &Namespace::new()?).is_ok();
                return Ok(works.then(|| "the kernel's".into()));
            }
            _ => return Ok(Some(String::new())),
        };
        let output = Command::new(&program).arg("--version").output();
        let output = output.with_context(|| {
            let program = program.display();
            format!(
                "cannot run {program}; `cargo xtask bench` installs it, or --only leaves it out"
            )
        })?;
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(Some(text.split_whitespace().nth(1).unwrap_or("?").into()))
    }

    fn implementation(self) -> Option<Implementation> {
        match self {
            Self::WireguardGo => Some(Implementation::WireguardGo),
            Self::Boringtun => Some(Implementation::Boringtun),
            Self::Gotatun => Some(Implementation::Gotatun),
            _ => None,
        }
    }
}

impl Variant {
    pub fn contender(self) -> Contender {
        match self {
            Self::Standard(contender) => contender,
            Self::Tightwire(_) | Self::Scraped | Self::KernelPath | Self::BestPath => {
                Contender::Tightwire
            }
            Self::ReorderingFloor => Contender::Floor,
        }
    }
}

fn peers_folder() -> Result<PathBuf> {
    let default = || Some(std::env::home_dir()?.join(".cache/tightwire/bin"));
    let folder = std::env::var_os("TIGHTWIRE_PEERS_DIR")
        .map(PathBuf::from)
        .or_else(default);
    folder.context("there is no home folder; set TIGHTWIRE_PEERS_DIR")
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tightwire => "Tightwire",
            Self::Floor => "AF_XDP floor",
            Self::Router => "Linux router",
            Self::WireguardGo => "wireguard-go",
            Self::Boringtun => "boringtun",
            Self::Gotatun => "GotaTun",
            Self::Openvpn => "OpenVPN",
            Self::KernelWireguard => "Kernel WireGuard",
            Self::Ipsec => "Kernel IPsec",
        })
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Standard(contender) => contender.fmt(f),
            Self::Tightwire(design) => write!(f, "Tightwire {}", name_of(*design)),
            Self::KernelPath => f.pad("Tightwire, kernel path"),
            Self::BestPath => f.pad("Tightwire, xdp auto"),
            Self::Scraped => f.pad("Tightwire, scraped"),
            Self::ReorderingFloor => f.pad("Floor, reordering"),
        }
    }
}

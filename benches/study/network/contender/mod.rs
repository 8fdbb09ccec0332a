//! The gateways that are compared.

mod floor;
mod openvpn;
mod scraper;
mod station;

use std::fmt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tightwire_tests::Implementation;
use tightwire_tests::network::Namespace;

pub use scraper::SCRAPES_A_SECOND;
pub use station::{HUB_PEERS, Running, Secrets, Setting, Station, wireguard_go_on_one_core};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Contender {
    Tightwire,
    /// An AF_XDP forwarder without cryptography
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

/// A contender, or a variant of one.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entrant {
    Usual(Contender),
    Tightwire(Design),
    /// Tightwire without ports.
    KernelPath,
    /// Tightwire with `xdp = "auto"`. On veth it otherwise has `"copy"`.
    BestPath,
    /// Tightwire, while its metrics are scraped.
    Scraped,
    /// The floor, without kept order.
    Overtaking,
}

impl Contender {
    /// The tunnels that can be held to one core, as Tightwire is.
    pub const PEERS: [Self; 4] = [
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

    /// Its version, or `None` if the kernel lacks it. A missing program is an error.
    pub fn version(self) -> Result<Option<String>> {
        let program = match (self, self.implementation()) {
            (_, Some(implementation)) => peers_folder()?.join(implementation.program()),
            (Self::Openvpn, _) => openvpn::PROGRAM.into(),
            (Self::KernelWireguard | Self::Ipsec, _) => {
                let works = station::try_in_kernel(self, &Namespace::new()?).is_ok();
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

impl Design {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Single => "single",
            Self::Pipeline => "pipeline",
            Self::Inline => "inline",
            Self::Rss => "rss",
        }
    }
}

impl Entrant {
    pub fn contender(self) -> Contender {
        match self {
            Self::Usual(contender) => contender,
            Self::Tightwire(_) | Self::Scraped | Self::KernelPath | Self::BestPath => {
                Contender::Tightwire
            }
            Self::Overtaking => Contender::Floor,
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

impl fmt::Display for Entrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usual(contender) => contender.fmt(f),
            Self::Tightwire(design) => write!(f, "Tightwire {}", design.name()),
            Self::KernelPath => f.pad("Tightwire, kernel path"),
            Self::BestPath => f.pad("Tightwire, xdp auto"),
            Self::Scraped => f.pad("Tightwire, scraped"),
            Self::Overtaking => f.pad("Floor, overtaking"),
        }
    }
}

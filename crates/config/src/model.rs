//! The checked configuration, as the daemon sees it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tightwire_protocol::{PresharedKey, PrivateKey, PublicKey};

use crate::memory::Budget;
use crate::{Error, value};

pub(crate) const MAIN_TABLE: u32 = 254;
/// wg-quick's table for a default route, unless a fwmark gives another number.
const FULL_TUNNEL_TABLE: u32 = 51820;

/// Command-line flags that replace the files' `[dataplane]` keys.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// `auto` alone stands for [`Dataplane::auto_ports`].
    pub ports: Option<Vec<String>>,
    pub threading: Option<Threading>,
    pub cpus: Option<Cpus>,
}

/// Everything that one process runs.
#[derive(Clone, Debug)]
pub struct Config {
    /// In the order of their files. Empty if no file holds a tunnel.
    pub tunnels: Vec<Tunnel>,
    pub dataplane: Dataplane,
    pub metrics: Option<Metrics>,
    /// One line each, safe to print: `FILE:LINE: cause; cure`.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tunnel {
    /// Has passed [`check_interface_name`](crate::check_interface_name).
    pub name: String,
    /// The path as it was given.
    pub file: PathBuf,
    pub format: Format,
    /// `None` means that a hook or `wg set` will supply the key.
    pub private_key: Option<PrivateKey>,
    /// Never zero. `None` leaves the choice to the kernel.
    pub listen_port: Option<u16>,
    /// The device's addresses, which keep their host bits.
    pub addresses: Vec<IpNet>,
    pub mtu: Option<u16>,
    pub table: Table,
    /// Never zero.
    pub fwmark: Option<u32>,
    pub leak_guard: bool,
    /// Distinct and without host bits. Empty except under [`Table::Off`] with `leak_guard`.
    pub guard_prefixes: Vec<IpNet>,
    pub clamp_mss: bool,
    /// The tunnel is one next hop of ECMP routes. It then has a leak guard and at most one peer.
    pub multipath: bool,
    /// At most one for each family. The tunnel is on standby while the host lacks any of them.
    pub source_addresses: Vec<IpAddr>,
    pub hooks: Hooks,
    pub dns: Dns,
    /// A clean stop passes the live state to [`save_within`](crate::save_within).
    pub save_config: bool,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Toml,
    WgQuick,
}

/// Commands for bash, as written: `%i` is not replaced. They may hold secrets, but no zero byte.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Hooks {
    pub pre_up: Vec<String>,
    pub post_up: Vec<String>,
    pub pre_down: Vec<String>,
    pub post_down: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dns {
    pub servers: Vec<IpAddr>,
    /// Well-formed domains without whitespace, so they are safe to write to resolv.conf.
    pub search: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metrics {
    pub listen: SocketAddr,
}

/// Where the routes for allowed IPs go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Table {
    /// The main table; a default route gets a table of its own and fwmark rules.
    #[default]
    Auto,
    Off,
    /// Never zero.
    Number(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// May contain control characters, so escape it before printing.
    pub name: Option<String>,
    pub public_key: PublicKey,
    pub preshared_key: Option<PresharedKey>,
    pub endpoint: Option<Endpoint>,
    /// Without host bits. No prefix occurs twice in a tunnel.
    pub allowed_ips: Vec<IpNet>,
    /// Seconds, never zero.
    pub persistent_keepalive: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Address(SocketAddr),
    /// Not resolved: a well-formed host name, or an IPv6 address whose zone is a device's name.
    Name {
        host: String,
        port: u16,
    },
}

/// A restart passes this to the next program, which may be a later release. So no field or variant
/// may be renamed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dataplane {
    /// Empty under `auto_ports`.
    pub ports: Vec<String>,
    /// The ports are chosen at start-up: the NICs that routes use.
    pub auto_ports: bool,
    pub threading: Threading,
    /// Within [`limits::LANES`](crate::limits::LANES), and 1 under [`Threading::Single`]. `None`
    /// leaves the number to start-up.
    pub lanes: Option<usize>,
    /// `None` leaves threads unpinned. It is always set with `busy_poll` or interrupt affinity.
    pub cpus: Option<Cpus>,
    pub busy_poll: bool,
    pub interrupts: Interrupts,
    pub xdp: XdpMode,
    /// All traffic may take the fast path, although it skips netfilter and qdiscs there.
    pub bypass_firewall: bool,
    /// A packet may also skip the firewall if its source and destination are both in these
    /// prefixes. They are distinct and have no host bits.
    pub bypass_prefixes: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Threading {
    #[default]
    Auto,
    Single,
    Pipeline,
    Inline,
    Rss,
}

/// The CPUs to which the threads are pinned, one thread on each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cpus {
    /// Chosen at start-up, from the machine's topology.
    Auto,
    /// Distinct CPUs: first the lanes', then the workers'. There are enough for all lanes and,
    /// under [`Threading::Pipeline`], for one worker.
    Listed(Vec<usize>),
}

/// The IRQ affinity of the ports' queues.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interrupts {
    #[default]
    Leave,
    /// Each interrupt goes to the CPU of its queue's lane.
    Lanes,
    /// At least one CPU. They are distinct, and none is in [`Cpus::Listed`].
    Reserved(Vec<usize>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum XdpMode {
    #[default]
    Auto,
    ZeroCopy,
    Copy,
}

impl Tunnel {
    /// The routes for the allowed IPs, as table and prefix.
    pub fn routes(&self) -> impl Iterator<Item = (u32, IpNet)> {
        let prefixes = self.peers.iter().flat_map(|peer| &peer.allowed_ips);
        prefixes.filter_map(|&net| Some((self.table.for_prefix(net, self.fwmark)?, net)))
    }

    /// The mark on the tunnel's outer packets. A full tunnel has a mark even without `fwmark`.
    pub fn mark(&self) -> Option<u32> {
        let mut prefixes = self.peers.iter().flat_map(|peer| &peer.allowed_ips);
        match prefixes.find(|&&prefix| self.table.is_full_tunnel(prefix)) {
            Some(&default) => self.table.for_prefix(default, self.fwmark),
            None => self.fwmark,
        }
    }
}

impl Hooks {
    pub(crate) fn has_up_hook(&self) -> bool {
        !(self.pre_up.is_empty() && self.post_up.is_empty())
    }

    /// In the order of the fields.
    pub(crate) fn lists(&self) -> [&Vec<String>; 4] {
        [&self.pre_up, &self.post_up, &self.pre_down, &self.post_down]
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hooks({:?} hidden)", self.lists().map(Vec::len))
    }
}

impl Dns {
    /// Adds an item of wg-quick's list, which mixes servers and search domains.
    pub(crate) fn add(&mut self, text: &str, budget: &Budget) -> Result<(), Error> {
        budget.grow_set(&mut self.servers, |it| it)?;
        budget.grow_set(&mut self.search, |it| it)?;
        match text.parse() {
            Ok(server) => self.servers.push(server),
            Err(_) => self.search.push(value::search_domain(text)?),
        }
        Ok(())
    }
}

impl Peer {
    /// The endpoint, unless it is a name.
    pub fn address(&self) -> Option<SocketAddr> {
        match self.endpoint {
            Some(Endpoint::Address(address)) => Some(address),
            _ => None,
        }
    }
}

impl Table {
    /// Whether the prefix gets fwmark rules, and a table of its own whose number is the mark.
    pub fn is_full_tunnel(self, prefix: IpNet) -> bool {
        self == Self::Auto && prefix.prefix_len() == 0
    }

    /// The table for the prefix's route, or `None` if it gets no route.
    pub fn for_prefix(self, prefix: IpNet, fwmark: Option<u32>) -> Option<u32> {
        match self {
            Self::Off => None,
            Self::Number(table) => Some(table),
            Self::Auto if self.is_full_tunnel(prefix) => fwmark.or(Some(FULL_TUNNEL_TABLE)),
            Self::Auto => Some(MAIN_TABLE),
        }
    }
}

impl FromStr for Threading {
    type Err = Error;

    /// The error displays its cure too, because argument parsers show nothing else.
    fn from_str(text: &str) -> Result<Self, Error> {
        value::threading(text).map_err(Error::with_cure_inline)
    }
}

impl FromStr for Cpus {
    type Err = Error;

    /// `auto`, or numbers with commas between them.
    fn from_str(text: &str) -> Result<Self, Error> {
        value::cpus(text).map_err(Error::with_cure_inline)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Off => f.pad("off"),
            Self::Number(number) => number.fmt(f),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name { host, port } if host.contains(':') => f.pad(&format!("[{host}]:{port}")),
            Self::Name { host, port } => f.pad(&format!("{host}:{port}")),
        }
    }
}

impl fmt::Display for Threading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Single => "single",
            Self::Pipeline => "pipeline",
            Self::Inline => "inline",
            Self::Rss => "rss",
        })
    }
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
        })
    }
}

//! The commands and their flags.

use std::fmt::Display;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::api::explanation::Question;
use crate::cli::{capture, device, doctor, health, manual, peer, ping, service, show, top, up};

/// A WireGuard gateway on AF_XDP.
#[derive(Parser)]
#[command(name = "tightwire", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the gateway in the foreground, with a tunnel for each file
    Up(up::Options),
    /// Stop a tunnel if it runs, and remove everything that it set up, including the leak guard
    Down {
        /// The tunnel
        #[arg(value_parser = tunnel_name)]
        name: String,
    },
    /// Read a tunnel's file again and apply the difference; a bad file changes nothing
    Reload {
        /// The tunnel [default: all, including those of new and removed files]
        #[arg(value_parser = tunnel_name)]
        name: Option<String>,
    },
    /// Replace the running process with the installed program, and keep its sessions
    Restart {
        /// A tunnel of the process [default: all processes]
        #[arg(value_parser = tunnel_name)]
        name: Option<String>,
    },
    /// Validate a file and print its effective settings, without secrets or side effects
    Check {
        /// TOML, or a wg-quick .conf file
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a running tunnel's status; fails until it is ready to forward
    Show(show::Options),
    /// Exit with 0 if a tunnel is ready and its threads run
    Health(health::Options),
    /// Add, remove or list a tunnel's peers
    #[command(subcommand)]
    Peer(peer::Command),
    /// Probe a peer now: whether it answers, the round trip, the loss and the largest packet
    Ping(ping::Options),
    /// Watch rates, drops and load for each peer, queue and thread
    Top(top::Options),
    /// List the offloaded connections, with their translation, packets and bytes
    Flows {
        /// The tunnel [default: all]
        #[arg(value_parser = tunnel_name)]
        name: Option<String>,
        /// Print JSON: a list of objects
        #[arg(long)]
        json: bool,
    },
    /// Show a packet's peer, next hop and path, the rule that keeps it slow, or why it is dropped
    Explain {
        /// The tunnel
        #[arg(value_parser = tunnel_name)]
        name: String,
        #[command(flatten)]
        question: Question,
    },
    /// Write a tunnel's plain and encrypted packets as pcapng, including those that tcpdump misses
    Capture(capture::Options),
    /// Check kernel, privileges, NICs, MTU and firewall, and print the cure for each finding
    Doctor(doctor::Options),
    /// Print a wg-quick file as TOML, secret keys included
    Import {
        /// A wg-quick .conf file
        file: PathBuf,
    },
    /// Run tunnels from /etc/wireguard and /etc/tightwire, as the systemd units do
    Service(service::Options),
    /// Print the man page, or a shell's completions
    Manual(manual::Options),
    /// Run a device without settings in the foreground, for `wg` or a controller to set up
    Device(device::Options),
    /// Print a new private key
    Genkey,
    /// Read a private key from standard input, and print its public key
    Pubkey,
    /// Print a new preshared key
    Genpsk,
    /// Send real traffic between two gateways in throw-away namespaces; needs root
    Demo,
    /// Measure this machine's cost per packet, and predict its rates; needs no NIC or privileges
    Bench {
        /// The NIC driver's nanoseconds to receive and send a packet [default: 45, for zero-copy]
        #[arg(long, value_name = "NS")]
        driver_ns: Option<u32>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

/// Prints a usage error, and exits with status 2.
pub fn misuse(message: impl Display) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}

/// The name becomes part of a path, so it is checked first.
pub fn tunnel_name(text: &str) -> Result<String, String> {
    match tightwire_config::check_interface_name(text) {
        Ok(_) => Ok(text.to_owned()),
        Err(_) if text == "all" => Err("for all tunnels, leave NAME out".into()),
        Err(error) => Err(format!("{error}; give the tunnel's name, not its file")),
    }
}

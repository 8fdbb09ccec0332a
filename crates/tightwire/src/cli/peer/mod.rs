//! `peer`: adds, removes and lists a tunnel's peers.

mod add;
mod addresses;
mod client_file;
mod edit;
mod list;
mod qr;
mod remove;

use std::path::PathBuf;

use crate::Failure;
use crate::api::status::Peer;
use crate::cli::args::tunnel_name;
use crate::cli::show::no_such_peer;
use crate::text::{escape, list};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a peer to the file and to the running tunnel, and print that peer's own wg-quick file
    Add(Box<add::Options>),
    /// Remove a peer from the file and from the running tunnel
    Remove {
        #[command(flatten)]
        tunnel: Tunnel,
        /// The peer's name, public key or address
        peer: String,
    },
    /// List the peers, with their addresses, endpoints, handshakes, traffic and loss
    List {
        #[command(flatten)]
        tunnel: Tunnel,
        /// Print JSON: a list of objects
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Tunnel {
    /// The tunnel
    #[arg(value_parser = tunnel_name)]
    name: String,
    /// The tunnel's file [default: the one that it runs from, or else its systemd unit's]
    #[arg(long)]
    file: Option<PathBuf>,
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Add(options) => add::run(*options),
        Command::Remove { tunnel, peer } => remove::run(&tunnel, &peer),
        Command::List { tunnel, json } => list::run(&tunnel, json),
    }
}

/// The one peer that `wanted` has matched. Names need not be unique.
pub fn only_match<'a>(
    tunnel: &str,
    wanted: &str,
    matches: &'a [Peer],
) -> Result<&'a Peer, Failure> {
    match matches {
        [] => Err(no_such_peer(Some(tunnel), wanted)),
        [peer] => Ok(peer),
        _ => Err(Failure::new(
            format_args!(
                "{} peers of {tunnel} match {}",
                matches.len(),
                escape(wanted)
            ),
            format_args!(
                "give the public key of one, such as: {}",
                list(matches.iter().take(3).map(|it| &it.public_key))
            ),
        )),
    }
}

/// A file's peer, as the status of a tunnel that has just started would have it.
fn unstarted(peer: &tightwire_config::Peer) -> Peer {
    Peer {
        name: peer.name.clone(),
        public_key: peer.public_key.to_base64(),
        endpoint: peer.address(),
        allowed_ips: peer.allowed_ips.clone(),
        persistent_keepalive: peer.persistent_keepalive,
        ..Peer::default()
    }
}

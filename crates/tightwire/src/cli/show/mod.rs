//! `show`: prints the status of running tunnels.

mod peer;
mod slow_path;
mod tunnel;

pub use peer::write_peer_heading;
use tightwire_sys::clock;

use self::peer::ShownPeer;
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{PeerFilter, Status};
use crate::cli::args::tunnel_name;
use crate::cli::terminal;
use crate::daemon::hooks;
use crate::text::escape;

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel [default: all]
    #[arg(value_parser = tunnel_name)]
    name: Option<String>,
    /// Show only the peer that has this name, public key or address
    #[arg(long)]
    peer: Option<String>,
    /// Print JSON: one object, or a list of objects if NAME is omitted
    #[arg(long)]
    json: bool,
}

/// One tunnel that fails to answer does not hide the others.
pub fn run(Options { name, peer, json }: Options) -> Result<(), Failure> {
    let request = || match &peer {
        Some(peer) => Request::PeekAt(PeerFilter::Matching(peer.clone())),
        // `Show` fails until the up hooks have finished, so a hook that calls `show` must peek.
        None if hooks::is_inside_hook() => Request::Peek,
        None => Request::Show,
    };
    let (mut tunnels, outcome) = control_socket::ask_each::<Status>(name.as_deref(), request)?;
    if let Some(peer) = &peer {
        tunnels.retain(|status| !status.peers.is_empty());
        if tunnels.is_empty() {
            return outcome.and(Err(no_such_peer(name.as_deref(), peer)));
        }
    }
    match json {
        true if name.is_some() => terminal::print_json(&tunnels[0]),
        true => terminal::print_json(&tunnels),
        false => print(&tunnels, peer.is_some()),
    }
    .and(outcome)
}

fn print(tunnels: &[Status], only_peers: bool) -> Result<(), Failure> {
    let now = clock::wall().as_secs();
    terminal::print_long(|out| {
        for (index, status) in tunnels.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            writeln!(out, "{gap}interface: {}", status.name)?;
            if !only_peers {
                write!(out, "{}", tunnel::ShownTunnel { status, now })?;
            }
            for peer in &status.peers {
                let refusal = status.refusal_of(peer);
                write!(out, "\n{}", ShownPeer { peer, refusal, now })?;
            }
        }
        Ok(())
    })
}

pub fn no_such_peer(tunnel: Option<&str>, peer: &str) -> Failure {
    let (place, name) = tunnel.map_or(("any tunnel", "NAME"), |name| (name, name));
    Failure::new(
        format_args!(
            "no peer of {place} has the name, key or address {}",
            escape(peer)
        ),
        format_args!("`tightwire peer list {name}` lists the peers"),
    )
}

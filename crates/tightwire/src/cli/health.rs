//! `health`: tells a supervisor or a load balancer, by the exit status, whether tunnels work.

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::Status;
use crate::cli::args::tunnel_name;
use crate::cli::terminal;

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel [default: all]
    #[arg(value_parser = tunnel_name)]
    name: Option<String>,
    /// Also fail if a peer does not answer, although there is traffic for it
    #[arg(long)]
    peers: bool,
}

/// A status comes only from a ready tunnel whose control thread and lanes all answer.
pub fn run(Options { name, peers }: Options) -> Result<(), Failure> {
    let (tunnels, mut outcome) =
        control_socket::ask_each::<Status>(name.as_deref(), || Request::Health)?;
    for Status { name, health, .. } in tunnels {
        let health = health.unwrap_or_default();
        terminal::print(format_args!("{name}: ready, {health}\n"))?;
        if peers && health.peers.silent_peers > 0 {
            outcome = outcome.and(Err(Failure::new(
                format_args!("a peer of {name} does not answer"),
                "`tightwire doctor` names it, and says what to check",
            )));
        }
    }
    outcome
}

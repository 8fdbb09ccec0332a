//! The Tightwire daemon and its command line.

mod cli;
mod commands;
mod control_socket;
mod daemon;
mod failure;
mod log;
mod metrics;
mod placement;
mod status;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use cli::{Cli, Command};
use failure::Failure;

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            terminal::complain(&failure);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Up { files, dataplane } => daemon::run(&files, &dataplane.into()),
        Command::Down { name } => commands::down(&name),
        Command::Check { file, json } => commands::check(file, json),
        Command::Show { name, json } => commands::show(name.as_deref(), json),
        Command::Top(options) => commands::top::top(options),
        Command::Doctor(options) => commands::doctor::doctor(options),
        Command::Import { file } => commands::import(file),
        Command::Service(options) => commands::service::service(options),
        Command::Manual(options) => commands::manual::manual(options),
        Command::Genkey => commands::genkey(),
        Command::Pubkey => commands::pubkey(),
        Command::Genpsk => commands::genpsk(),
        Command::Bench { driver_ns, json } => commands::bench(driver_ns, json),
        Command::Demo => commands::demo(),
    }
}

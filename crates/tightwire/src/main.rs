//! The Tightwire daemon and its command line.

mod cli;
mod commands;
mod control_socket;
mod daemon;
mod failure;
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
        Command::Genkey => commands::genkey(),
        Command::Pubkey => commands::pubkey(),
        Command::Genpsk => commands::genpsk(),
        Command::Bench { driver_ns, json } => commands::bench(driver_ns, json),
        Command::Demo => commands::demo(),
    }
}

//! The Tightwire daemon and its command line.

mod capture;
mod change;
mod cli;
mod commands;
mod control_socket;
mod daemon;
mod explanation;
mod failure;
mod hooks;
mod log;
mod metrics;
mod placement;
mod saved;
mod status;
mod terminal;
mod uapi;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tightwire_linux::secrets::WipingAllocator;

use cli::{Cli, Command};
use failure::Failure;

#[global_allocator]
static ALLOCATOR: WipingAllocator = WipingAllocator {
    on_exhaustion: daemon::end_for_want_of_memory,
};

fn main() -> ExitCode {
    let is_command = |word: &str| word == "help" || Command::has_subcommand(word);
    let outcome = match commands::userspace::requested(is_command) {
        Some(name) => commands::userspace::detach(&name),
        None => run(Cli::parse().command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            match log::has_started() {
                true => log::output::write(&terminal::complaint(&failure)),
                false => terminal::complain(&failure),
            }
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    if let Command::Up { .. } | Command::Service(_) | Command::Device { .. } = command {
        daemon::hide_memory();
    }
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
        Command::Reload { name } => commands::reload(name),
        Command::Explain { name, question } => commands::explain(&name, question),
        Command::Capture(options) => commands::capture::capture(options),
        Command::Device { name, wg_quick } => commands::userspace::run_device(&name, wg_quick),
        Command::Genkey => commands::genkey(),
        Command::Pubkey => commands::pubkey(),
        Command::Genpsk => commands::genpsk(),
        Command::Bench { driver_ns, json } => commands::bench(driver_ns, json),
        Command::Demo => commands::demo(),
    }
}

//! The Tightwire daemon and its command line. The library has no stable API.

mod api;
mod cli;
mod daemon;
mod failure;
mod log;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
pub use tightwire_sandbox::secrets::WipingAllocator;

use cli::args::{Cli, Command};
pub use cli::doctor::cure::Cure;
use cli::terminal;
use failure::Failure;

/// Defines the executable, so that the one users run and the one under test cannot differ.
#[macro_export]
macro_rules! executable {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::WipingAllocator = $crate::ALLOCATOR;

        fn main() -> std::process::ExitCode {
            $crate::main()
        }
    };
}

pub const ALLOCATOR: WipingAllocator = WipingAllocator {
    on_exhaustion: daemon::end_for_want_of_memory,
};

pub fn main() -> ExitCode {
    let is_command = |word: &str| word == "help" || Command::has_subcommand(word);
    let outcome = match cli::userspace::requested(is_command) {
        Some(name) => cli::userspace::detach(&name),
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
        Command::Down { name } => cli::down(&name),
        Command::Check { file, json } => cli::check(file, json),
        Command::Show { name, json } => cli::show(name.as_deref(), json),
        Command::Top(options) => cli::top::top(options),
        Command::Doctor(options) => cli::doctor::doctor(options),
        Command::Import { file } => cli::import(file),
        Command::Service(options) => cli::service::service(options),
        Command::Manual(options) => cli::manual::manual(options),
        Command::Reload { name } => cli::reload(name),
        Command::Explain { name, question } => cli::explain(&name, question),
        Command::Capture(options) => cli::capture::capture(options),
        Command::Device { name, wg_quick } => cli::userspace::run_device(&name, wg_quick),
        Command::Genkey => cli::genkey(),
        Command::Pubkey => cli::pubkey(),
        Command::Genpsk => cli::genpsk(),
        Command::Bench { driver_ns, json } => cli::bench(driver_ns, json),
        Command::Demo => cli::demo(),
    }
}

//! The command line: `args` defines it, and each command has a module of its name.

mod args;
mod bench;
mod capture;
mod check;
mod columns;
mod demo;
mod device;
pub mod doctor;
mod down;
mod explain;
mod flows;
mod genkey;
mod genpsk;
mod health;
mod import;
mod manual;
mod peer;
mod ping;
mod pubkey;
mod reload;
mod restart;
mod rule_text;
mod service;
mod show;
pub mod terminal;
mod top;
mod up;

use clap::{Parser, Subcommand};

use crate::{Failure, daemon};
use args::{Cli, Command};

/// Parses the process's arguments, and runs the command.
pub fn run() -> Result<(), Failure> {
    let is_command = |word: &str| word == "help" || Command::has_subcommand(word);
    if let Some(name) = device::requested(is_command) {
        return device::detach(&name);
    }
    let command = Cli::parse_from(device::arguments()).command;
    if let Command::Up(_) | Command::Service(_) | Command::Device(_) = command {
        daemon::protect_memory();
        // A restart repeats the first command line, for its flags and for `ps`.
        if daemon::is_restarting() {
            return daemon::resume(match command {
                Command::Up(options) => options.dataplane.overrides(),
                Command::Device(options) => options.dataplane.overrides(),
                _ => Default::default(),
            });
        }
    }
    match command {
        Command::Up(options) => up::run(options),
        Command::Down { name } => down::run(&name),
        Command::Reload { name } => reload::run(name),
        Command::Restart { name } => restart::run(name),
        Command::Check { file, json } => check::run(file, json),
        Command::Show(options) => show::run(options),
        Command::Health(options) => health::run(options),
        Command::Peer(command) => peer::run(command),
        Command::Ping(options) => ping::run(options),
        Command::Top(options) => top::run(options),
        Command::Flows { name, json } => flows::run(name, json),
        Command::Explain { name, question } => explain::run(&name, question),
        Command::Capture(options) => capture::run(options),
        Command::Doctor(options) => doctor::run(options),
        Command::Import { file } => import::run(file),
        Command::Service(options) => service::run(options),
        Command::Manual(options) => manual::run(options),
        Command::Device(options) => device::run(options),
        Command::Genkey => genkey::run(),
        Command::Pubkey => pubkey::run(),
        Command::Genpsk => genpsk::run(),
        Command::Demo => demo::run(),
        Command::Bench { driver_ns, json } => bench::run(driver_ns, json),
    }
}

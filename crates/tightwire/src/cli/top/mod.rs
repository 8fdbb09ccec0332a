//! `top`: a tunnel's counters, as rates.

mod cell;
mod live;
mod report;
mod screen;
mod table;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::io::{self, IsTerminal};
use std::{env, thread};

use crate::Failure;
use crate::api::control_socket;
use crate::cli::terminal;
use watch::{INTERVAL, Watch};

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel [default: all]
    #[arg(value_parser = crate::cli::args::tunnel_name)]
    name: Option<String>,
    /// Measure for a second and print plain text, as when the output is no terminal
    #[arg(long)]
    once: bool,
}

pub fn top(options: Options) -> Result<(), Failure> {
    let mut running = find_running(options.name.as_deref())?;
    let is_dumb = env::var_os("TERM").is_some_and(|term| term == "dumb");
    if options.once || is_dumb || !io::stdout().is_terminal() {
        return print_once(running);
    }
    let first = running.remove(0);
    drop(running);
    live::run(first, options.name.is_none())
}

/// At least one, each with its first sample. One that fails to answer does not hide the others.
fn find_running(name: Option<&str>) -> Result<Vec<Watch>, Failure> {
    let names = match name {
        Some(name) => vec![name.to_owned()],
        None => control_socket::names()?,
    };
    let (mut running, mut failures) = (Vec::new(), Vec::new());
    for mut watch in names.into_iter().map(Watch::new) {
        match watch.sample() {
            Ok(Some(_)) => running.push(watch),
            Ok(None) => {}
            Err(failure) => failures.push(failure),
        }
    }
    if running.is_empty() {
        return Err(failures.pop().unwrap_or_else(|| watch::absent(name)));
    }
    (failures.iter()).for_each(|failure| terminal::warn(&failure.cause));
    Ok(running)
}

fn print_once(running: Vec<Watch>) -> Result<(), Failure> {
    thread::sleep(INTERVAL);
    let (mut texts, mut outcome) = (Vec::new(), Ok(()));
    for mut watch in running {
        match watch.report() {
            Ok(report) => texts.push(report.to_string()),
            Err(failure) => outcome = Err(failure),
        }
    }
    terminal::print(texts.join("\n")).and(outcome)
}

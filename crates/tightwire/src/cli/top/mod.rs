//! `top`: a tunnel's counters, as rates.

mod cell;
mod live;
mod poller;
mod report;
mod screen;
mod table;
#[cfg(test)]
mod tests;
mod view;

use std::io::{self, IsTerminal};
use std::{env, iter};

use crate::Failure;
use crate::api::control_socket;
use crate::cli::terminal;
use poller::Poller;

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel [default: all]
    #[arg(value_parser = crate::cli::args::tunnel_name)]
    name: Option<String>,
    /// Measure for one second and print plain text (the default if the output is not a terminal)
    #[arg(long)]
    once: bool,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let mut running = find_running(options.name.as_deref())?;
    let is_dumb = env::var_os("TERM").is_some_and(|term| term == "dumb");
    if options.once || is_dumb || !io::stdout().is_terminal() {
        return print_once(running);
    }
    let first = running.remove(0);
    drop(running);
    live::run(first, options.name.is_none())
}

/// Returns the running tunnels, each with its first sample. Fails only if none answers.
fn find_running(name: Option<&str>) -> Result<Vec<Poller>, Failure> {
    let names = match name {
        Some(name) => vec![name.to_owned()],
        None => control_socket::names()?,
    };
    let (mut running, mut failures) = (Vec::new(), Vec::new());
    for mut poller in names.into_iter().map(Poller::new) {
        match poller.start() {
            Ok(true) => running.push(poller),
            Ok(false) => {}
            Err(failure) => failures.push(failure),
        }
    }
    if running.is_empty() {
        return Err(failures.pop().unwrap_or_else(|| poller::not_running(name)));
    }
    (failures.iter()).for_each(|failure| terminal::warn(&failure.cause));
    Ok(running)
}

fn print_once(running: Vec<Poller>) -> Result<(), Failure> {
    let (mut reports, mut outcome) = (Vec::new(), Ok(()));
    for mut poller in running {
        poller.wait();
        match poller.report() {
            Ok(report) => reports.push(report),
            Err(failure) => outcome = Err(failure),
        }
    }
    let printed = terminal::print_long(|out| {
        let gaps = [""].into_iter().chain(iter::repeat("\n"));
        (gaps.zip(&reports)).try_for_each(|(gap, report)| write!(out, "{gap}{report}"))
    });
    printed.and(outcome)
}

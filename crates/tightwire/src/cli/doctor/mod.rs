//! `doctor`: finds what keeps a gateway from working or from being fast, and prints the cure.
//!
//! Each check reads the [`Facts`], adds to the [`Report`], and changes nothing. Where `up` makes a
//! decision, the check calls the same code.

pub mod cure;
mod facts;
mod firewall;
mod forwarding;
mod kernel;
mod multipath;
mod peers;
mod ports;
mod privileges;
mod report;
mod running;
mod shell;
mod tuning;
mod tunnel;

use std::path::PathBuf;

use tightwire_config::{Config, Overrides};
use tightwire_host::netlink::Netlink;
use tightwire_host::topology::SysRoot;

use crate::Failure;
use crate::cli::terminal;
use facts::{Facts, State};
use privileges::Privileges;
use report::{Level, Report};

#[derive(clap::Args)]
pub struct Options {
    /// The files that `up` would be given [default: check the NICs that routes use]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(Options { files }: Options) -> Result<(), Failure> {
    let mut report = Report::default();
    let examined = examine(files, &mut report);
    terminal::print(&report)?;
    examined?;
    let cause = match report.problems() {
        0 => return Ok(()),
        1 => "1 problem keeps the gateway from working".into(),
        count => format!("{count} problems keep the gateway from working"),
    };
    Err(Failure::with_optional_cure(cause, None))
}

fn examine(files: Vec<PathBuf>, report: &mut Report) -> Result<(), Failure> {
    let privileges = Privileges::current();
    let config = load(&files, &privileges, report);
    let mut netlink = Netlink::open()?;
    let facts = Facts::gather(files, config, privileges, &mut netlink)?;
    let mut tunnels = facts.tunnels.iter();
    if let Some((tunnel, state)) = tunnels.find(|(_, it)| matches!(it, State::OtherNamespace(_))) {
        let name = &tunnel.name;
        if state.status().is_some_and(|it| it.device_moved) {
            (report.note(format_args!(
                "{name} was moved to another network namespace"
            )))
            .help("it takes the kernel path, and needs its addresses and routes set up there");
        } else {
            (report.note(format_args!("{name} runs in another network namespace")))
                .help("run doctor there to see its NICs, routes and firewall");
        }
    } else {
        kernel::check(&facts, report);
        let layout = tuning::check_threads(&facts, report);
        let placement = layout.as_ref().map(|it| &it.placement);
        let forecast = facts.forecast(layout.as_ref());
        privileges::check(&facts, &forecast, report);
        tunnel::check(&facts, &mut netlink, report);
        forwarding::check(&facts, &forecast, report);
        ports::check(&facts, &forecast, placement, report);
        let lanes = layout.as_ref().map_or(1, |it| it.threads.lanes);
        multipath::check(&facts, lanes, &mut netlink, report);
        firewall::check(&facts, &forecast, report)?;
        tuning::check_machine(&facts, &forecast, placement, &SysRoot::host(), report);
    }
    running::check(&facts, report);
    privileges::report_unchecked(&facts, report);
    Ok(())
}

/// A bad file is only a finding, since the host is still worth checking.
fn load(files: &[PathBuf], privileges: &Privileges, report: &mut Report) -> Option<Config> {
    if files.is_empty() {
        return None;
    }
    match tightwire_config::load(files, &Overrides::default()) {
        Ok(config) => {
            if config.warnings.is_empty() {
                report.ok("the configuration is valid");
            }
            for warning in &config.warnings {
                report.note(warning);
            }
            Some(config)
        }
        Err(error)
            if privileges.is_unprivileged() && error.to_string().contains("Permission denied") =>
        {
            report.could_not_check(format_args!("the configuration ({error})"));
            None
        }
        Err(error) => {
            report.failure(Level::Problem, error.into());
            None
        }
    }
}

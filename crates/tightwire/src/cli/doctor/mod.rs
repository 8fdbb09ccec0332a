//! `doctor`: what keeps a gateway from working, or from being fast, and the cure. It changes nothing.
//!
//! Each check reads the [`Case`] and adds to the [`Report`]. Where `up` has a judgement of its own,
//! the check asks the same code.

mod account;
mod case;
pub mod cure;
mod firewall;
mod forwarding;
mod kernel;
mod multipath;
mod ports;
mod report;
mod running;
mod shell;
mod tuning;
mod tunnel;

use std::path::PathBuf;

use tightwire_config::{Config, Overrides};
use tightwire_host::machine::Root;
use tightwire_host::netlink::Netlink;

use crate::Failure;
use crate::cli::terminal;
use account::Account;
use case::{Case, State};
use report::{Level, Report};

#[derive(clap::Args)]
pub struct Options {
    /// The files that `up` would get [default: look at the NICs that routes use]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn doctor(Options { files }: Options) -> Result<(), Failure> {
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
    let account = Account::current();
    let config = load(&files, &account, report);
    let mut netlink = Netlink::open()?;
    let case = Case::gather(files, config, account, &mut netlink)?;
    let mut tunnels = case.tunnels.iter();
    if let Some((tunnel, _)) = tunnels.find(|(_, state)| matches!(state, State::Elsewhere(_))) {
        let name = &tunnel.name;
        (report.note(format_args!("{name} runs in another network namespace")))
            .help("run doctor there to see its NICs, routes and firewall");
    } else {
        kernel::check(&case, report);
        let layout = tuning::check_threads(&case, report);
        let placement = layout.as_ref().map(|it| &it.placement);
        let forecast = case.forecast(layout.as_ref());
        account::check(&case, &forecast, report);
        tunnel::check(&case, &mut netlink, report);
        forwarding::check(&case, &forecast, report);
        ports::check(&case, &forecast, placement, report);
        let lanes = layout.as_ref().map_or(1, |it| it.threads.lanes);
        multipath::check(&case, lanes, &mut netlink, report);
        firewall::check(&case, &forecast, report)?;
        tuning::check_machine(&case, &forecast, placement, &Root::host(), report);
    }
    running::check(&case, report);
    account::tell_unseen(&case, report);
    Ok(())
}

/// The host is worth a look even if the files are not right.
fn load(files: &[PathBuf], account: &Account, report: &mut Report) -> Option<Config> {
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
        Err(error) if account.is_ordinary() && error.to_string().contains("Permission denied") => {
            report.could_not_see(format_args!("the configuration ({error})"));
            None
        }
        Err(error) => {
            report.failure(Level::Problem, error.into());
            None
        }
    }
}

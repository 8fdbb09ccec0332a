//! The rules and shapers that send traffic through Linux.
//!
//! No finding here proposes to skip them. That would change what the firewall lets through.

use std::collections::BTreeSet;

use tightwire_host::firewall;
use tightwire_io::Filters;
use tightwire_io::forecast::Forecast;

use super::case::Case;
use super::cure::Cure;
use super::report::Report;
use crate::Failure;
use crate::cli::terminal::list;

pub fn check(case: &Case, forecast: &Forecast, report: &mut Report) -> Result<(), Failure> {
    // Otherwise Linux sees every packet anyway.
    if forecast.ports.iter().all(|port| port.nics.is_empty()) {
        return Ok(());
    }
    let mut filters = Filters::new(true, Vec::new());
    filters.obstacles = firewall::survey_once()?;
    let tunnels = case.subjects().filter_map(|(name, _)| case.link(name));
    let tunnels: Vec<_> = tunnels.map(|link| link.index).collect();
    let (unreadable, met): (Vec<_>, Vec<_>) = filters
        .met_by(&case.links, &case.dataplane.ports, &tunnels)
        .into_iter()
        .partition(|it| it.is_unreadable());
    let unreadable: BTreeSet<_> = unreadable.iter().map(|it| &it.what).collect();
    let nat: BTreeSet<_> = met
        .iter()
        .filter(|it| it.is_nat)
        .map(|it| &it.what)
        .collect();
    let met: BTreeSet<_> = met.iter().map(|it| &it.what).collect();

    if unreadable.is_empty() && met.is_empty() {
        report.ok("no firewall rule or shaper is in the fast path's way");
    } else if !unreadable.is_empty() && (case.account.is_ordinary() || case.is_running()) {
        report.could_not_see("the firewall's rules");
    } else if !unreadable.is_empty() && !case.dataplane.bypass_firewall {
        let text = format_args!(
            "traffic takes the kernel path because of {}",
            list(unreadable)
        );
        report
            .note(text)
            .help("`up` must be able to read them, as root can");
    }
    if met.is_empty() {
        return Ok(());
    }

    let (met, has_nat, nat) = (list(met), !nat.is_empty(), list(nat));
    if case.dataplane.bypass_firewall && has_nat {
        let text =
            format_args!("the fast path skips {met}; connections that need the NAT in {nat} break");
        report
            .note(text)
            .set_in_dataplane(Cure::RespectFirewall, "firewall = \"respect\"");
    } else if case.dataplane.bypass_firewall {
        report.ok(format_args!("as the file asks, the fast path skips {met}"));
    } else if !case.dataplane.bypass_prefixes.is_empty() {
        let finding = report.note(format_args!(
            "traffic within `bypass_prefixes` skips {met}, so no rule there can refuse it"
        ));
        if has_nat {
            finding.help(format_args!(
                "take out of the list each network whose tunnel traffic needs the NAT in {nat}"
            ));
        }
    } else {
        let traffic = match case.has_config {
            true => "traffic",
            false => "by default, traffic",
        };
        report
            .note(format_args!(
                "{traffic} takes the kernel path because of {met}"
            ))
            .help("that is slower, and lets Linux apply them to every packet");
    }
    Ok(())
}

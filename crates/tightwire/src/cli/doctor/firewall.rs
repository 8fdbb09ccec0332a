//! Checks for firewall rules and shapers: which allow flow offload, and which mean the kernel path.
//!
//! No finding proposes to bypass them, since that would change what the firewall lets through.

use std::collections::BTreeSet;

use tightwire_host::firewall::{self, FilterHook, Place, RuleReader};
use tightwire_io::Filters;
use tightwire_io::forecast::Forecast;

use super::cure::Cure;
use super::facts::Facts;
use super::report::Report;
use crate::Failure;
use crate::text::list;

pub fn check(facts: &Facts, forecast: &Forecast, report: &mut Report) -> Result<(), Failure> {
    // Without an accelerated NIC, the kernel sees every packet anyway.
    if forecast.ports.iter().all(|port| port.nics.is_empty()) {
        return Ok(());
    }
    let mut filters = Filters::new(true, Vec::new());
    filters.hooks = firewall::scan_once()?;
    let tunnels = facts
        .checked_tunnels()
        .filter_map(|(name, _)| facts.link(name));
    let tunnels: Vec<_> = tunnels.map(|link| link.index).collect();
    let (unreadable, hooks): (Vec<_>, Vec<_>) = filters
        .met_by(&facts.links, &facts.dataplane.ports, &tunnels)
        .into_iter()
        .partition(|it| it.is_unreadable());
    let names = |is_meant: fn(&FilterHook) -> bool| {
        BTreeSet::from_iter(hooks.iter().filter(|it| is_meant(it)).map(|it| &it.what))
    };
    let unreadable: BTreeSet<_> = unreadable.iter().map(|it| &it.what).collect();
    let (rules, nat) = (names(|_| true), names(|it| it.is_nat));
    let (offloadable, blocking) = (
        names(|it| it.allows_offload),
        names(|it| !it.allows_offload),
    );
    let is_all_blocked = !unreadable.is_empty()
        || (hooks.iter()).any(|it| !it.allows_offload && it.place == Place::Everywhere);

    if unreadable.is_empty() && rules.is_empty() {
        report.ok("no firewall rule or shaper blocks the fast path");
    } else if !unreadable.is_empty() && (facts.privileges.is_unprivileged() || facts.is_running()) {
        report.could_not_check("the firewall's rules");
    } else if !unreadable.is_empty() && !facts.dataplane.bypass_firewall {
        let cause = list(unreadable);
        let text = format_args!("traffic takes the kernel path because of {cause}");
        (report.note(text)).help("run `up` as root, so that it can read them");
    }
    if rules.is_empty() {
        return Ok(());
    }

    let (rules, has_nat, nat) = (list(rules), !nat.is_empty(), list(nat));
    if facts.dataplane.bypass_firewall && has_nat {
        let text = format_args!(
            "the fast path skips {rules}; connections that need the NAT in {nat} break"
        );
        report
            .note(text)
            .set_in_dataplane(Cure::RespectFirewall, "firewall = \"respect\"");
    } else if facts.dataplane.bypass_firewall {
        report.ok(format_args!(
            "as the file asks, the fast path skips {rules}"
        ));
    } else if !facts.dataplane.bypass_prefixes.is_empty() {
        let finding = report.note(format_args!(
            "traffic within `bypass_prefixes` skips {rules}, so no rule there can refuse it"
        ));
        if has_nat {
            finding.help(format_args!(
                "take out of the list each network whose tunnel traffic needs the NAT in {nat}"
            ));
        }
    } else if !blocking.is_empty() {
        let traffic = match facts.has_config {
            true => "traffic",
            false => "by default, traffic",
        };
        let blocking = list(blocking);
        let text = format_args!("{traffic} takes the kernel path because of {blocking}");
        (report.note(text)).help("that is slower, and lets Linux apply them to every packet");
    }
    if !offloadable.is_empty() && !is_all_blocked && !facts.dataplane.bypass_firewall {
        check_offload(facts, &list(offloadable), report);
    }
    Ok(())
}

/// A running gateway knows best whether it can offload, and `running` reports it if not.
fn check_offload(facts: &Facts, rules: &str, report: &mut Report) {
    if facts.statuses().any(|it| !it.offload.active) {
        return;
    }
    match RuleReader::new().read() {
        Ok(_) => report.ok(format_args!(
            "connections can be offloaded once they have passed {rules}"
        )),
        Err(error) => {
            report.note(format_args!(
                "traffic takes the kernel path, since the rules cannot be read for offload: {error}"
            ));
        }
    }
}

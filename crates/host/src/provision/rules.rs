//! The two rules of a full tunnel, as wg-quick has them: the main table serves but for its default
//! route, and what is left goes to the tunnel's table unless the tunnel itself has sent it.

use tightwire_sys::{Context, Error};

use super::defences::unless_there;
use super::{Plan, routes};
use crate::netlink::{MAIN_TABLE, Netlink, Rule, SPARED_PROTOCOL, Selector};

pub(crate) fn list_with_priorities(netlink: &mut Netlink) -> Result<Vec<Rule>, Error> {
    let mut rules = netlink.rules().to("list the routing rules")?;
    rules.retain(Rule::is_ours);
    Ok(rules)
}

/// The rule as [`pair`] gives it, whichever release has added it.
fn unranked(rule: &Rule) -> Rule {
    Rule {
        priority: None,
        protocol: SPARED_PROTOCOL,
        has_our_mark: true,
        ..*rule
    }
}

/// The plan's rules as Linux has them, in the order in which they apply.
pub fn installed(netlink: &mut Netlink, plan: &Plan) -> Result<Vec<Rule>, Error> {
    let wanted: Vec<_> = pairs(plan).flatten().collect();
    let mut rules = list_with_priorities(netlink)?;
    rules.retain(|rule| wanted.contains(&unranked(rule)));
    let is_there = |wanted: &Rule| rules.iter().any(|rule| unranked(rule) == *wanted);
    if !wanted.iter().all(is_there) {
        let cause = format_args!(
            "another program has deleted a routing rule of {}",
            plan.name
        );
        return Err(Error::new(cause, "start again once the network is set up"));
    }
    Ok(rules)
}

fn pairs(plan: &Plan) -> impl Iterator<Item = [Rule; 2]> {
    let tables = plan.full_tunnel.iter();
    tables.map(|&(table, default)| pair(default.addr().is_ipv4(), table))
}

/// In the order of adding. Each new rule goes before the last.
fn pair(ipv4: bool, table: u32) -> [Rule; 2] {
    let rule = |selector, table, suppress_prefix_len| Rule {
        ipv4,
        priority: None,
        selector,
        table: Some(table),
        suppress_prefix_len,
        protocol: SPARED_PROTOCOL,
        has_our_mark: true,
    };
    [
        rule(Selector::NotMark(table), table, None),
        rule(Selector::All, MAIN_TABLE, Some(0)),
    ]
}

pub fn apply(netlink: &mut Netlink, plan: &Plan) -> Result<(), Error> {
    let present = list_with_priorities(netlink)?;
    let wanted: Vec<_> = pairs(plan).flatten().collect();
    for rule in present.iter().filter(|it| wanted.contains(&unranked(it))) {
        update_protocol(netlink, rule)?;
    }
    let present: Vec<_> = present.iter().map(unranked).collect();
    for pair in pairs(plan) {
        for rule in pair.iter().skip_while(|rule| present.contains(rule)) {
            netlink
                .add_rule(rule)
                .to(format_args!("add a routing rule for {}", plan.name))?;
        }
    }
    remove_unused(netlink)
}

/// Replaces a rule of version 0.1.0. The new rule is added first, so that one is always in place.
fn update_protocol(netlink: &mut Netlink, old: &Rule) -> Result<(), Error> {
    if old.has_our_mark {
        return Ok(());
    }
    let priority = old.priority;
    unless_there(netlink.add_rule(&Rule {
        priority,
        ..unranked(old)
    }))
    .and_then(|()| netlink.delete_rule(old))
    .to("replace a routing rule of version 0.1.0")
}

/// A rule has no room for its tunnel's name, so it goes when its table has lost our routes.
pub(crate) fn remove_unused(netlink: &mut Netlink) -> Result<(), Error> {
    let mut unused = list_with_priorities(netlink)?;
    if unused.is_empty() {
        return Ok(());
    }
    let mut routes = routes::ours(netlink)?;
    routes.retain(|route| route.destination.prefix_len() == 0);
    let in_use = routes
        .iter()
        .map(|route| pair(route.destination.addr().is_ipv4(), route.table));
    let in_use: Vec<_> = in_use
        .filter(|[marked, _]| unused.iter().any(|rule| unranked(rule) == *marked))
        .collect();
    unused.retain(|rule| !in_use.as_flattened().contains(&unranked(rule)));
    // The last comes first, so that the main table keeps its say to the end.
    unused
        .iter()
        .rev()
        .try_for_each(|rule| netlink.delete_rule(rule).to("delete a routing rule"))
}

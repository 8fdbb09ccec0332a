//! Maintains a full tunnel's two routing rules, as wg-quick has them. The first looks up the main
//! table without its default route. The second sends unmarked packets to the tunnel's table.

use tightwire_sys::{Context, Error};

use super::leak_protection::ignore_eexist;
use super::{Plan, routes};
use crate::netlink::{KERNEL_PROTOCOL, MAIN_TABLE, Netlink, Rule, Selector};

pub(crate) fn list_with_priorities(netlink: &mut Netlink) -> Result<Vec<Rule>, Error> {
    let mut rules = netlink.rules().to("list the routing rules")?;
    rules.retain(Rule::is_ours);
    Ok(rules)
}

/// Returns the rule in the form that [`pair`] gives, whichever release has added it.
fn without_priority(rule: &Rule) -> Rule {
    Rule {
        priority: None,
        protocol: KERNEL_PROTOCOL,
        has_our_mark: true,
        ..*rule
    }
}

/// Returns the plan's rules as Linux has them, in the order in which they apply.
pub fn installed(netlink: &mut Netlink, plan: &Plan) -> Result<Vec<Rule>, Error> {
    let wanted: Vec<_> = pairs(plan).flatten().collect();
    let mut rules = list_with_priorities(netlink)?;
    rules.retain(|rule| wanted.contains(&without_priority(rule)));
    let is_there = |wanted: &Rule| rules.iter().any(|rule| without_priority(rule) == *wanted);
    if !wanted.iter().all(is_there) {
        let name = &plan.name;
        let cause = format_args!("another program has deleted a routing rule of {name}");
        return Err(Error::new(cause, "start again once the network is set up"));
    }
    Ok(rules)
}

fn pairs(plan: &Plan) -> impl Iterator<Item = [Rule; 2]> {
    let tables = plan.full_tunnel.iter();
    tables.map(|&(table, default)| pair(default.addr().is_ipv4(), table))
}

/// Returns the rules in the order of adding. Linux puts each new rule before the previous rule.
fn pair(ipv4: bool, table: u32) -> [Rule; 2] {
    let rule = |selector, table, suppress_prefix_len| Rule {
        ipv4,
        priority: None,
        selector,
        table: Some(table),
        suppress_prefix_len,
        protocol: KERNEL_PROTOCOL,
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
    for rule in present
        .iter()
        .filter(|it| wanted.contains(&without_priority(it)))
    {
        update_protocol(netlink, rule)?;
    }
    let present: Vec<_> = present.iter().map(without_priority).collect();
    for pair in pairs(plan) {
        for rule in pair.iter().skip_while(|rule| present.contains(rule)) {
            let added = netlink.add_rule(rule);
            added.to(format_args!("add a routing rule for {}", plan.name))?;
        }
    }
    remove_unused(netlink)
}

/// Replaces a rule of version 0.1.0. The new rule is added first, so that there is no gap.
fn update_protocol(netlink: &mut Netlink, old: &Rule) -> Result<(), Error> {
    if old.has_our_mark {
        return Ok(());
    }
    let priority = old.priority;
    ignore_eexist(netlink.add_rule(&Rule {
        priority,
        ..without_priority(old)
    }))
    .and_then(|()| netlink.delete_rule(old))
    .to("replace a routing rule of version 0.1.0")
}

/// Deletes our rules whose table has no default route of ours. A rule has no owner field.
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
        .filter(|[marked, _]| unused.iter().any(|rule| without_priority(rule) == *marked))
        .collect();
    unused.retain(|rule| !in_use.as_flattened().contains(&without_priority(rule)));
    // Delete in reverse order, so that the main table keeps its precedence until the end.
    let mut reversed = unused.iter().rev();
    reversed.try_for_each(|rule| netlink.delete_rule(rule).to("delete a routing rule"))
}

//! Puts back the guards and rules that another program deletes.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use ipnet::IpNet;
use tightwire_sys::{Context, Error};

use super::{Plan, routes, rules};
use crate::netlink::{Netlink, Route, Rule};

/// What keeps a tunnel's packets from leaving in the clear. Its routes are not among that: one
/// that is deleted stays so, and its guard takes over.
#[derive(Default)]
pub struct Defences {
    /// With their priorities, so that they return to their places among the others.
    rules: Vec<Rule>,
}

/// Those of all tunnels that the host has now. Linux walks all its routes to list them.
pub struct Present {
    guards: HashSet<(u32, IpNet, u32)>,
    rules: Vec<Rule>,
}

impl Present {
    pub fn list(netlink: &mut Netlink) -> Result<Self, Error> {
        let ours = routes::ours(netlink)?;
        Ok(Self {
            guards: ours.iter().map(routes::key).collect(),
            rules: rules::list_with_priorities(netlink)?,
        })
    }
}

impl Defences {
    /// Those of a plan that has been applied.
    pub fn of(netlink: &mut Netlink, plan: &Plan) -> Result<Self, Error> {
        Ok(Self {
            rules: rules::installed(netlink, plan)?,
        })
    }

    /// Returns whether any was missing. One that fails does not keep the others away.
    pub fn restore(
        &self,
        netlink: &mut Netlink,
        plan: &Plan,
        present: &Present,
    ) -> Result<bool, Error> {
        let is_missing = |guard: &Route| !present.guards.contains(&routes::key(guard));
        let guards: Vec<_> = routes::wanted_guards(plan).filter(is_missing).collect();
        let is_missing = |rule: &&Rule| !present.rules.contains(rule);
        let rules: Vec<_> = self.rules.iter().filter(is_missing).collect();
        if guards.is_empty() && rules.is_empty() {
            return Ok(false);
        }

        let mut outcome = Ok(true);
        for guard in guards {
            let action = format_args!("put back the leak guard for {}", guard.destination);
            outcome = unless_there(netlink.add_route(&guard))
                .to(action)
                .and(outcome);
        }
        for rule in rules {
            let action = "put back a routing rule";
            outcome = unless_there(netlink.add_rule(rule)).to(action).and(outcome);
        }
        outcome
    }
}

/// Tunnels may share a rule, and the other program may have put it back itself.
pub(super) fn unless_there(added: io::Result<()>) -> io::Result<()> {
    match added {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        added => added,
    }
}

//! Puts back the guards and rules that another program deletes, as systemd-networkd does.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use super::{Plan, routes, rules};
use crate::netlink::{Netlink, Route, Rule};
use crate::routing::View;
use crate::{Context, Error};

/// What keeps a tunnel's packets from leaving in the clear. Its routes are not among that: one
/// that is deleted stays so, and its guard takes over.
pub struct Defences {
    guards: Vec<Route>,
    /// With their priorities, so that they return to their places among the others.
    rules: Vec<Rule>,
}

impl Defences {
    /// Those of a plan that has been applied.
    pub fn of(netlink: &mut Netlink, plan: &Plan) -> Result<Self, Error> {
        Ok(Self {
            guards: routes::wanted_guards(plan).collect(),
            rules: rules::installed(netlink, plan)?,
        })
    }

    /// Returns whether `view` lacked any. One that fails does not keep the others away.
    pub fn restore(&self, view: &View) -> Result<bool, Error> {
        let ours = view.routes.iter().filter(|route| route.is_ours);
        let present: HashSet<_> = ours.map(routes::key).collect();
        let is_missing = |guard: &&Route| !present.contains(&routes::key(guard));
        let guards: Vec<_> = self.guards.iter().filter(is_missing).collect();
        let is_missing = |rule: &&Rule| !view.rules.contains(rule);
        let rules: Vec<_> = self.rules.iter().filter(is_missing).collect();
        if guards.is_empty() && rules.is_empty() {
            return Ok(false);
        }

        let mut netlink = Netlink::open()?;
        let mut outcome = Ok(true);
        for guard in guards {
            let action = format_args!("put back the leak guard for {}", guard.destination);
            outcome = unless_there(netlink.add_route(guard))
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

/// The view may be older than our last repair.
fn unless_there(added: io::Result<()>) -> io::Result<()> {
    match added {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        added => added,
    }
}

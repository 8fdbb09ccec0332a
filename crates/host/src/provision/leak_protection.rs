//! Restores the leak guards and routing rules that another program deletes.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use ipnet::IpNet;
use tightwire_sys::{Context, Error};

use super::{Plan, routes, rules};
use crate::netlink::{Netlink, Route, Rule};

/// The guards and rules that keep a tunnel's packets from leaving in the clear. The tunnel's routes
/// are not restored: a deleted route stays deleted, and its guard takes over.
#[derive(Default)]
pub struct LeakProtection {
    /// The rules keep their priorities, so that they return to their positions among other rules.
    rules: Vec<Rule>,
}

/// The guards and rules of all tunnels that the host has now. Listing them walks all its routes.
pub struct Installed {
    guards: HashSet<(u32, IpNet, u32)>,
    rules: Vec<Rule>,
}

impl Installed {
    pub fn list(netlink: &mut Netlink) -> Result<Self, Error> {
        let ours = routes::ours(netlink)?;
        Ok(Self {
            guards: ours.iter().map(routes::key).collect(),
            rules: rules::list_with_priorities(netlink)?,
        })
    }
}

impl LeakProtection {
    /// Records the rules of a plan that has been applied.
    pub fn of(netlink: &mut Netlink, plan: &Plan) -> Result<Self, Error> {
        Ok(Self {
            rules: rules::installed(netlink, plan)?,
        })
    }

    /// Adds what is missing, and returns whether anything was. One failure does not stop the rest.
    pub fn restore(
        &self,
        netlink: &mut Netlink,
        plan: &Plan,
        present: &Installed,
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
            outcome = ignore_eexist(netlink.add_route(&guard))
                .to(action)
                .and(outcome);
        }
        for rule in rules {
            let action = "put back a routing rule";
            outcome = ignore_eexist(netlink.add_rule(rule))
                .to(action)
                .and(outcome);
        }
        outcome
    }
}

/// Tunnels may share a rule, and the other program may have restored the rule itself.
pub(super) fn ignore_eexist(added: io::Result<()>) -> io::Result<()> {
    match added {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        added => added,
    }
}

//! The merging thread, which lets the kernel path merge datagrams unless a rule needs them apart.
//!
//! Netfilter sees a GSO packet once, whereas kernel WireGuard has it see each datagram. So merging
//! waits until the rules have been judged. They are followed only while the lanes have bursts, so
//! an idle gateway ignores their changes.

mod follower;

use std::collections::BTreeSet;
use std::time::Duration;

use follower::{RuleFollower, Verdicts};
use tightwire_io::KernelPaths;
use tightwire_protocol::Instant;
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Error, PollSet, clock};

/// After a burst, the rules are followed for between one and two such periods.
const PERIOD: Duration = Duration::from_secs(5);

struct Merging {
    paths: KernelPaths,
    /// Present during a period, with the end of that period.
    follower: Option<(RuleFollower, Instant)>,
    /// What the log last said about outer packets.
    logged_causes: BTreeSet<String>,
}

pub fn start(paths: KernelPaths) -> Result<(), Error> {
    let run = move || {
        let merging = Merging {
            paths,
            follower: None,
            logged_causes: BTreeSet::new(),
        };
        merging.run()
    };
    threads::spawn("merging", Role::of_rules(), run).map(drop)
}

impl Merging {
    fn run(mut self) {
        let waker = self.paths.bursts.waker.clone();
        let heartbeat = Heartbeat::start(HangLimit::LongJobs, waker.clone().into());
        loop {
            heartbeat.beat();
            waker.clear();
            self.renew_period();
            let ports = Vec::from_iter(self.paths.iter().map(|it| it.port));
            if let Some((follower, _)) = &mut self.follower {
                follower.follow_changes(&ports);
            }
            // Reading the rules may take long, so outdated verdicts are withdrawn first.
            self.apply_verdicts();
            if (self.follower.as_mut()).is_some_and(|(follower, _)| follower.judge_if_due(&ports)) {
                self.apply_verdicts();
            }
            let mut poll = PollSet::default();
            poll.add(&waker);
            let timeout =
                (self.follower.as_ref()).map(|(follower, _)| follower.prepare_wait(&mut poll));
            poll.wait(timeout);
        }
    }

    fn renew_period(&mut self) {
        let now = clock::now();
        if self.follower.as_ref().is_none_or(|&(_, end)| now >= end) {
            let follower = self.follower.take().map(|(follower, _)| follower);
            let renew = || (follower.unwrap_or_else(RuleFollower::new), now + PERIOD);
            self.follower = self.paths.bursts.take().then(renew);
        }
    }

    fn apply_verdicts(&mut self) {
        let follower = self.follower.as_ref().map(|(follower, _)| follower);
        let verdicts = follower.and_then(RuleFollower::verdicts);
        (self.paths.udp_gro).set_rules_allow(verdicts.is_some_and(|it| it.allows_decrypted));
        for path in self.paths.iter() {
            let outer = verdicts
                .map(|it| it.for_port(path.port))
                .unwrap_or_default();
            path.udp.set_rules_allow_gso(outer.allows_gso);
            path.set_gro(outer.allows_gro);
        }
        if let Some(causes) = verdicts.map(Verdicts::causes) {
            for cause in causes.difference(&self.logged_causes) {
                tracing::info!(
                    "the kernel path is slower, as it cannot merge outer packets: {cause}"
                );
            }
            self.logged_causes = causes;
        }
    }
}

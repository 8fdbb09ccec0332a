//! The merging thread, which lets the kernel path merge UDP for as long as no rule could tell.
//!
//! Netfilter sees a GSO packet once, whereas kernel WireGuard has it see each datagram. So nothing
//! is merged until the rules have been judged. They are followed only while the lanes have bursts,
//! so an idle gateway ignores their changes.

mod judge;

use std::collections::BTreeSet;
use std::time::Duration;

use judge::{Judge, Verdicts};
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
    judge: Option<(Judge, Instant)>,
    /// What the log last said about outer packets.
    logged_causes: BTreeSet<String>,
}

pub fn start(paths: KernelPaths) -> Result<(), Error> {
    let run = move || {
        let merging = Merging {
            paths,
            judge: None,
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
            if let Some((judge, _)) = &mut self.judge {
                judge.follow_changes(&ports);
            }
            // Reading the rules may take long, so outdated verdicts are withdrawn first.
            self.apply_verdicts();
            if (self.judge.as_mut()).is_some_and(|(judge, _)| judge.judge_if_due(&ports)) {
                self.apply_verdicts();
            }
            let mut poll = PollSet::default();
            poll.add(&waker);
            let timeout = (self.judge.as_ref()).map(|(judge, _)| judge.prepare_wait(&mut poll));
            poll.wait(timeout);
        }
    }

    fn renew_period(&mut self) {
        let now = clock::now();
        if self.judge.as_ref().is_none_or(|&(_, end)| now >= end) {
            let judge = self.judge.take().map(|(judge, _)| judge);
            let renew = || (judge.unwrap_or_else(Judge::new), now + PERIOD);
            self.judge = self.paths.bursts.take().then(renew);
        }
    }

    fn apply_verdicts(&mut self) {
        let judge = self.judge.as_ref().map(|(judge, _)| judge);
        let verdicts = judge.and_then(Judge::verdicts);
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

//! Whether this account could run the gateway: its capabilities, and its limit on locked memory.

use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tightwire_io::forecast::Forecast;

use super::case::Case;
use super::cure::Cure;
use super::report::{Finding, Level, Report};
use crate::cli::terminal::list;

pub struct Account {
    is_root: bool,
    held: CapabilitySet,
    /// `None` is no limit.
    lockable_bytes: Option<u64>,
}

impl Account {
    pub fn current() -> Self {
        Self {
            is_root: geteuid().is_root(),
            held: capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective),
            lockable_bytes: getrlimit(Resource::Memlock).current,
        }
    }

    /// Not one that is meant to run the gateway, so what it lacks says nothing about `up`.
    pub fn is_ordinary(&self) -> bool {
        !self.is_root && self.held.is_empty()
    }

    pub fn may_load_xdp(&self) -> bool {
        self.holds(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN)
            && self.holds(CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN)
    }

    fn holds(&self, any: CapabilitySet) -> bool {
        self.held.intersects(any)
    }
}

pub fn check(case: &Case, forecast: &Forecast, report: &mut Report) {
    let account = &case.account;
    // A gateway that runs has an account of its own.
    if account.is_ordinary() || case.is_running() {
        return;
    }
    let fast_path = (!forecast.ports.is_empty()).then(|| Level::problem_if(case.insists_on_xdp()));
    // For BPF, CAP_SYS_ADMIN stands in for the others.
    let or_admin = |capability| capability | CapabilitySet::SYS_ADMIN;
    let needs = [
        (
            "CAP_NET_ADMIN",
            CapabilitySet::NET_ADMIN,
            Some(Level::Problem),
            "no tunnel can be set up",
        ),
        (
            "CAP_NET_RAW",
            CapabilitySet::NET_RAW,
            fast_path,
            "there are no AF_XDP sockets",
        ),
        (
            "CAP_BPF",
            or_admin(CapabilitySet::BPF),
            fast_path,
            "the XDP program cannot be loaded",
        ),
        (
            "CAP_PERFMON",
            or_admin(CapabilitySet::PERFMON),
            fast_path.and(Some(Level::Note)),
            "Linux slows the XDP program down, or refuses it",
        ),
    ];
    let mut has_all = true;
    for (name, any, level, effect) in needs {
        if let Some(level) = level.filter(|_| !account.holds(any)) {
            grant(
                report.add(level, format_args!("without {name}, {effect}")),
                name,
            );
            has_all = false;
        }
    }

    let needed: u64 = forecast.frames.iter().map(|it| it.bytes as u64).sum();
    let limit = (account.lockable_bytes).filter(|_| !account.holds(CapabilitySet::IPC_LOCK));
    if let Some((limit, level)) = limit.filter(|&limit| limit < needed).zip(fast_path) {
        let text = format_args!(
            "the frames need {} MiB of locked memory, and the limit is {} KiB",
            needed.div_ceil(1 << 20),
            limit >> 10
        );
        grant(report.add(level, text), "CAP_IPC_LOCK")
            .help("or lift the limit: LimitMEMLOCK=infinity, `ulimit -l unlimited`");
    } else if has_all {
        report.ok("this account has the capabilities and the locked memory that `up` needs");
    }
}

fn grant<'a>(finding: &'a mut Finding, capability: &str) -> &'a mut Finding {
    finding.set(
        Cure::Capability,
        format_args!("AmbientCapabilities={capability}"),
        format_args!("in a systemd unit; for a container, --cap-add={capability}"),
    )
}

pub fn tell_unseen(case: &Case, report: &mut Report) {
    if case.account.is_ordinary() {
        report.could_not_see("the privileges that `up` will have");
    }
    if !report.unseen.is_empty() {
        let text = format!("not seen without privileges: {}", list(&report.unseen));
        (report.note(text)).run(Cure::Sudo, format_args!("sudo {}", case.command("doctor")));
    }
}

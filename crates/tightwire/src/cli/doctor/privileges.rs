//! Checks that this user could run the gateway: its capabilities, and its limit on locked memory.

use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use tightwire_io::forecast::Forecast;

use super::cure::Cure;
use super::facts::Facts;
use super::report::{Finding, Level, Report};
use crate::text::list;

pub struct Privileges {
    is_root: bool,
    held: CapabilitySet,
    /// `None` means unlimited.
    lockable_bytes: Option<u64>,
}

impl Privileges {
    pub fn current() -> Self {
        Self {
            is_root: geteuid().is_root(),
            held: capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective),
            lockable_bytes: getrlimit(Resource::Memlock).current,
        }
    }

    /// An ordinary user would not run the gateway, so missing privileges say nothing about `up`.
    pub fn is_unprivileged(&self) -> bool {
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

pub fn check(facts: &Facts, forecast: &Forecast, report: &mut Report) {
    let privileges = &facts.privileges;
    // A running gateway has its own privileges, which may differ from ours.
    if privileges.is_unprivileged() || facts.is_running() {
        return;
    }
    let fast_path = (!forecast.ports.is_empty()).then(|| Level::problem_if(facts.requires_xdp()));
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
        if let Some(level) = level.filter(|_| !privileges.holds(any)) {
            let finding = report.add(level, format_args!("without {name}, {effect}"));
            grant(finding, name);
            has_all = false;
        }
    }

    let needed: u64 = forecast.frames.iter().map(|it| it.bytes as u64).sum();
    let limit = (privileges.lockable_bytes).filter(|_| !privileges.holds(CapabilitySet::IPC_LOCK));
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

pub fn report_unchecked(facts: &Facts, report: &mut Report) {
    if facts.privileges.is_unprivileged() {
        report.could_not_check("the privileges that `up` will have");
    }
    if !report.unchecked.is_empty() {
        let text = format!("not seen without privileges: {}", list(&report.unchecked));
        (report.note(text)).run(Cure::Sudo, format_args!("sudo {}", facts.command("doctor")));
    }
}

//! Checks the kernel's version and features, and the cipher back end that the CPU supports.

use std::fs::{self, File};
use std::io::ErrorKind;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};
use tightwire_crypto::Backend;
use tightwire_io::xdp::Program;

use super::cure::Cure;
use super::facts::Facts;
use super::report::{Level, Report};
use crate::text::list;

const OLDEST: (u32, u32) = (6, 1);
const TUN: &str = "/dev/net/tun";

pub fn check(facts: &Facts, report: &mut Report) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let release = release.trim();
    let mut features = Vec::from_iter(has_tun(facts, report).then_some("TUN"));
    if !facts.has_config || !facts.dataplane.ports.is_empty() {
        features.extend(has_xdp_sockets(facts, report).then_some("AF_XDP"));
        features.extend(loads_program(facts, report).then_some("BPF"));
    }
    if is_too_old(release) {
        let (major, minor) = OLDEST;
        (report.problem(format_args!("Linux {release} is too old")))
            .help(format_args!("boot Linux {major}.{minor} or later"));
    } else if features.is_empty() {
        report.ok(format_args!("Linux {release}"));
    } else {
        report.ok(format_args!("Linux {release}, with {}", list(features)));
    }
    check_cipher(report);
}

fn is_too_old(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse().ok();
    next().zip(next()).is_some_and(|version| version < OLDEST)
}

/// Opening /dev/net/tun creates no device, so this check changes nothing.
fn has_tun(facts: &Facts, report: &mut Report) -> bool {
    let Err(os) = File::options().read(true).write(true).open(TUN) else {
        return true;
    };
    let text = format!("cannot open {TUN}: {os}");
    let (cure, command) = match os.kind() {
        _ if facts.is_running() => return false,
        ErrorKind::PermissionDenied if facts.privileges.is_unprivileged() => {
            report.could_not_check("TUN");
            return false;
        }
        ErrorKind::PermissionDenied => (Cure::OpenTun, format!("chmod 666 {TUN}")),
        _ => (Cure::LoadTun, "modprobe tun".into()),
    };
    let finding = report.problem(text).run(cure, command);
    finding.help(format_args!("a container needs --device={TUN}"));
    false
}

fn has_xdp_sockets(facts: &Facts, report: &mut Report) -> bool {
    match socket(AddressFamily::XDP, SocketType::RAW, None) {
        // The kernel checks the address family before the capability, so EPERM means that it
        // exists.
        Ok(_) | Err(Errno::PERM) => true,
        Err(os) => {
            let level = Level::problem_if(facts.requires_xdp());
            let text = format_args!("there is no AF_XDP, and so no fast path: {os}");
            let help = "boot a kernel with CONFIG_XDP_SOCKETS; a sandbox must allow that family";
            report.add(level, text).help(help);
            false
        }
    }
}

/// Passes the real program through the verifier, without attaching it.
fn loads_program(facts: &Facts, report: &mut Report) -> bool {
    if !facts.privileges.may_load_xdp() {
        report.could_not_check("whether the kernel accepts the XDP program");
        return false;
    }
    let Err(error) = Program::load() else {
        return true;
    };
    report.add(Level::problem_if(facts.requires_xdp()), error);
    false
}

fn check_cipher(report: &mut Report) {
    let best = Backend::best();
    if cfg!(target_arch = "x86_64") && best == Backend::Portable {
        (report.note("the cipher is the portable one, since the CPU shows no AVX2"))
            .help("give a virtual machine its host's CPU model, as with QEMU's `-cpu host`");
    } else {
        report.ok(format_args!("the cipher uses its {} back end", best.name()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let releases = [
            "5.15.0-91-generic",
            "6.0",
            "6.1.0-18-amd64",
            "6.10-rc1",
            "10.0",
            "",
        ];
        assert_eq!(
            releases.map(is_too_old),
            [true, true, false, false, false, false]
        );
    }
}

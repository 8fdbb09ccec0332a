//! The kernel's version and features, and the cipher that the CPU allows.

use std::fs::{self, File};
use std::io::ErrorKind;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};
use tightwire_crypto::Backend;
use tightwire_io::xdp::Program;

use super::case::Case;
use super::cure::Cure;
use super::report::{Level, Report};
use crate::cli::terminal::list;

const OLDEST: (u32, u32) = (6, 1);
const TUN: &str = "/dev/net/tun";

pub fn check(case: &Case, report: &mut Report) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let release = release.trim();
    let mut features = Vec::from_iter(has_tun(case, report).then_some("TUN"));
    if !case.has_config || !case.dataplane.ports.is_empty() {
        features.extend(has_xdp_sockets(case, report).then_some("AF_XDP"));
        features.extend(loads_program(case, report).then_some("BPF"));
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

/// Opening the node makes no device.
fn has_tun(case: &Case, report: &mut Report) -> bool {
    let Err(os) = File::options().read(true).write(true).open(TUN) else {
        return true;
    };
    let text = format!("cannot open {TUN}: {os}");
    match os.kind() {
        _ if case.is_running() => {}
        ErrorKind::PermissionDenied if case.account.is_ordinary() => report.could_not_see("TUN"),
        ErrorKind::PermissionDenied => {
            (report
                .problem(text)
                .run(Cure::OpenTun, format_args!("chmod 666 {TUN}")))
            .help(format_args!("a container needs --device={TUN}"));
        }
        _ => {
            (report.problem(text).run(Cure::LoadTun, "modprobe tun"))
                .help(format_args!("a container needs --device={TUN}"));
        }
    }
    false
}

fn has_xdp_sockets(case: &Case, report: &mut Report) -> bool {
    match socket(AddressFamily::XDP, SocketType::RAW, None) {
        // Linux looks for the family before it looks at the capability.
        Ok(_) | Err(Errno::PERM) => true,
        Err(os) => {
            let level = Level::problem_if(case.insists_on_xdp());
            (report.add(
                level,
                format_args!("there is no AF_XDP, and so no fast path: {os}"),
            ))
            .help("boot a kernel with CONFIG_XDP_SOCKETS; a sandbox must allow that family");
            false
        }
    }
}

/// The verifier sees the real program, which is attached to nothing and freed at once.
fn loads_program(case: &Case, report: &mut Report) -> bool {
    if !case.account.may_load_xdp() {
        report.could_not_see("whether the kernel takes the XDP program");
        return false;
    }
    let Err(error) = Program::load() else {
        return true;
    };
    report.add(Level::problem_if(case.insists_on_xdp()), error);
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

//! Installs Debian packages, which are grouped by what needs them.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;

use crate::cache;
use crate::command::{Run, as_root, command, is_installed};

/// These compile libbpf and libxdp, which xsk-rs and libbpf-rs bundle.
pub const BUILD: &[&str] = &[
    "clang",
    "libclang-dev",
    "libelf-dev",
    "llvm",
    "m4",
    "make",
    "pkg-config",
    "zlib1g-dev",
];
/// The XDP object needs llvm-objcopy.
pub const EBPF: &[&str] = &["llvm"];
/// These configure the links in test namespaces.
pub const TESTBED: &[&str] = &["ethtool", "iproute2"];
pub const TESTS: &[&str] = &[
    "conntrack",
    "ebtables",
    "ipset",
    "iptables",
    "iputils-ping",
    "libfaketime",
    "nftables",
    "tcpdump",
    "tshark",
    "wireguard-go",
    "wireguard-tools",
    "zbar-tools",
];
/// ufw, firewalld, fail2ban and iperf3 need these, of which none starts a service.
pub const FOR_FIREWALLS: &[&str] = &[
    "dbus-daemon",
    "gir1.2-glib-2.0",
    "libiperf0",
    "python3-dbus",
    "python3-gi",
    "python3-nftables",
];
/// The guest of `bench instructions` runs these.
pub const INSTRUCTIONS: &[&str] = &["iptables", "linux-perf", "nftables", "wireguard-tools"];
/// These build and run the container image. A pod needs catatonit.
pub const IMAGE: &[&str] = &[
    "binutils",
    "buildah",
    "catatonit",
    "mmdebstrap",
    "podman",
    "runc",
];
pub const VALGRIND: &[&str] = &["valgrind"];
/// These set up the other gateways in the study.
pub const PEERS: &[&str] = &["openssl", "openvpn", "wireguard-tools"];

pub fn is_debian() -> bool {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    release.lines().any(|line| line == "ID=debian")
}

/// Debian's name for this machine's architecture.
pub fn architecture() -> Result<String> {
    command("dpkg", "--print-architecture").read()
}

/// Installs the packages that are missing.
pub fn install(groups: &[&[&str]]) -> Result<()> {
    let wanted = BTreeSet::from_iter(groups.concat());
    if !is_installed("apt-get") {
        let wanted = Vec::from_iter(wanted).join(" ");
        eprintln!("No apt-get here. This command needs what Debian calls: {wanted}");
        return Ok(());
    }
    let listing = command("dpkg-query", "--show --showformat")
        .arg("${db:Status-Status} ${Package} ${Provides}\n")
        .read()?;
    let missing = Vec::from_iter(&wanted - &installed(&listing));
    if missing.is_empty() {
        return Ok(());
    }
    // Another xtask may be installing too, which would make apt fail.
    let lock = File::create(cache::root()?.join("packages.lock"))?;
    lock.lock()?;
    eprintln!("Installing Debian packages: {}", missing.join(" "));
    as_root("apt-get update")?.run()?;
    // With recommended packages, wireguard-tools would install a kernel image.
    as_root("DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends")?
        .args(missing)
        .run()
}

/// The installed packages in dpkg's listing, and the virtual packages that they provide.
fn installed(listing: &str) -> BTreeSet<&str> {
    listing
        .lines()
        .filter_map(|line| line.strip_prefix("installed "))
        .flat_map(|names| names.split([' ', ',']))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_packages_are_missing_and_provided_ones_are_not() {
        let installed = installed(
            "installed make \n\
             config-files nftables \n\
             half-installed m4 \n\
             installed pkgconf pkg-config (= 1.8.1), other",
        );
        assert!(installed.contains("make") && installed.contains("pkg-config"));
        assert!(!installed.contains("nftables") && !installed.contains("m4"));
    }
}

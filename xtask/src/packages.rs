//! Debian packages, grouped by what needs them.

use std::collections::BTreeSet;
use std::fs::File;

use anyhow::Result;

use crate::cache;
use crate::command::{Run, as_root, command, is_installed};

/// To compile libbpf and libxdp, which xsk-rs and libbpf-rs bring along.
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
/// For llvm-objcopy.
pub const EBPF: &[&str] = &["llvm"];
/// To lay out namespaces.
pub const TESTBED: &[&str] = &["ethtool", "iproute2"];
pub const TESTS: &[&str] = &[
    "iptables",
    "iputils-ping",
    "libfaketime",
    "nftables",
    "tcpdump",
    "tshark",
    "wireguard-go",
    "wireguard-tools",
];
/// What the guest of `bench instructions` runs.
pub const INSTRUCTIONS: &[&str] = &["iptables", "linux-perf", "nftables", "wireguard-tools"];
pub const VALGRIND: &[&str] = &["valgrind"];
/// To set up the peers in the study.
pub const PEERS: &[&str] = &["openssl", "openvpn", "wireguard-tools"];

pub fn is_debian() -> bool {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    release.lines().any(|line| line == "ID=debian")
}

/// This machine's, by Debian's name.
pub fn architecture() -> Result<String> {
    command("dpkg", "--print-architecture").read()
}

/// Installs those of the packages that are missing.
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
    // Another of these commands may be installing, and apt would fail.
    let turn = File::create(cache::root()?.join("packages.lock"))?;
    turn.lock()?;
    eprintln!("Installing Debian packages: {}", missing.join(" "));
    as_root("apt-get update")?.run()?;
    // Without recommendations, or wireguard-tools would bring a kernel image.
    as_root("DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends")?
        .args(missing)
        .run()
}

/// The installed packages in dpkg's listing, and the names that they stand in for.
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

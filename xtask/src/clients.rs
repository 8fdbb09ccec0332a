//! Third-party programs that the tests run against a gateway, and that apt cannot simply install.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::command::{Run, command, is_installed, workspace};
use crate::{archive, cache, packages};

/// Puts `promtool`, `keepalived`, `bird`, `ipvsadm`, `wgctrl-probe` and the folders
/// `debian-bookworm`, `debian-testing` and `debian-firewalls` into [`cache::bin`].
pub fn install() -> Result<()> {
    let bin = cache::bin()?;
    install_promtool(&bin.join("promtool"))?;
    install_routing_daemons(&bin)?;
    install_firewalls()?;
    ["bookworm", "testing"]
        .into_iter()
        .try_for_each(install_host_tools)?;
    build_wgctrl_probe(&bin.join("wgctrl-probe"))
}

/// Runs the program of the same name from `root`, with that release's loader and libraries.
const LAUNCHER: &str = r#"#!/bin/sh
root=${0%/*}/root machine=$(uname -m)-linux-gnu
libraries=$root/lib/$machine:$root/usr/lib/$machine:$root/usr/lib/$machine/systemd
for loader in "$root/lib/$machine"/ld-linux* "$root/usr/lib/$machine"/ld-linux*; do
    for program in "$root/usr/bin/${0##*/}" "$root"/lib/systemd/"${0##*/}" "$root"/usr/lib/systemd/"${0##*/}"; do
        [ -f "$loader" ] && [ -f "$program" ] && exec "$loader" --library-path "$libraries" "$program" "$@"
    done
done
echo "$root is damaged; delete ${0%/*}" >&2
exit 127
"#;

/// Unpacks `systemd-networkd`, `wg` and `wg-quick` of a Debian suite. Nothing is installed.
fn install_host_tools(suite: &str) -> Result<()> {
    const PACKAGES: [&str; 2] = ["systemd", "wireguard-tools"];
    if !packages::is_debian() {
        eprintln!("The tests against systemd-networkd and wg-quick of Debian {suite} need Debian");
        return Ok(());
    }
    let fill = |archive: &archive::Archive, folder: &Path| {
        let libraries = archive.libraries_of(&PACKAGES)?;
        let all = Vec::from_iter(libraries.iter().map(String::as_str).chain(PACKAGES));
        archive.unpack(&all, &folder.join("root"))?;
        // wg-quick takes the `wg` in its own folder.
        fs::copy(
            folder.join("root/usr/bin/wg-quick"),
            folder.join("wg-quick"),
        )?;
        for program in ["systemd-networkd", "wg"].map(|it| folder.join(it)) {
            fs::write(&program, LAUNCHER)?;
            fs::set_permissions(&program, PermissionsExt::from_mode(0o755))?;
        }
        Ok(())
    };
    let name = format!("bin/debian-{suite}");
    archive::install_with(&name, &packages::architecture()?, &[suite], fill).map(drop)
}

/// Unpacks promtool, because installing its package would start a Prometheus server.
fn install_promtool(program: &Path) -> Result<()> {
    if program.is_file() || is_installed("promtool") {
        return Ok(());
    }
    if !packages::is_debian() {
        eprintln!("The tests of the metrics need Prometheus's promtool in PATH");
        return Ok(());
    }
    let architecture = packages::architecture()?;
    let root = archive::install("prometheus", &architecture, "bookworm", &["prometheus"])?;
    let moved = fs::rename(root.join("usr/bin/promtool"), program);
    fs::remove_dir_all(root)?;
    moved.context("Debian's prometheus package has no promtool")
}

/// Installing these packages would start the daemons, so they are unpacked. Only their libraries
/// are installed.
fn install_routing_daemons(bin: &Path) -> Result<()> {
    const PROGRAMS: [&str; 3] = ["keepalived", "bird", "ipvsadm"];
    const PACKAGES: [&str; 3] = ["keepalived", "bird2", "ipvsadm"];
    let runs = |name: &&str| command(bin.join(name), "--version").read().is_ok();
    if PROGRAMS.iter().all(|it| is_installed(it) || runs(it)) {
        return Ok(());
    }
    if !packages::is_debian() {
        eprintln!("The tests of failover and IPVS need keepalived, BIRD 2 and ipvsadm in PATH");
        return Ok(());
    }
    let (architecture, suite) = (packages::architecture()?, debian_release()?);
    let root = archive::install("routing-daemons", &architecture, &suite, &PACKAGES)?;
    let moved = PROGRAMS.iter().try_for_each(|name| {
        let [usual, old] = ["usr/sbin", "sbin"].map(|folder| root.join(folder).join(name));
        fs::rename(if usual.exists() { usual } else { old }, bin.join(name))
    });
    fs::remove_dir_all(root)?;
    moved.context("Debian's packages lack keepalived, bird or ipvsadm")?;

    let needs = command("env", "LC_ALL=C apt-cache depends")
        .args(PACKAGES)
        .read()?;
    let needs = needs
        .lines()
        .filter_map(|it| it.strip_prefix("  Depends: "));
    packages::install(&[&Vec::from_iter(needs.filter(|it| it.starts_with("lib")))])
}

/// Installing these packages could start their services and change the machine's firewall. So they
/// are unpacked, and the tests mount them in a namespace.
fn install_firewalls() -> Result<()> {
    const PACKAGES: [&str; 5] = ["fail2ban", "firewalld", "iperf3", "python3-firewall", "ufw"];
    if !packages::is_debian() {
        eprintln!("The tests with ufw, firewalld, fail2ban and iperf3 need Debian");
        return Ok(());
    }
    packages::install(&[packages::FOR_FIREWALLS])?;
    let fill = |archive: &archive::Archive, root: &Path| {
        archive.unpack(&PACKAGES, root)?;
        // Debian 12's ufw has files in /lib, which is a link into /usr.
        if root.join("lib/ufw").exists() {
            fs::rename(root.join("lib/ufw"), root.join("usr/lib/ufw"))?;
        }
        Ok(())
    };
    let (architecture, suite) = (packages::architecture()?, debian_release()?);
    archive::install_with("bin/debian-firewalls", &architecture, &[&suite], fill).map(drop)
}

fn debian_release() -> Result<String> {
    let facts = fs::read_to_string("/etc/os-release")?;
    let name = facts
        .lines()
        .find_map(|it| it.strip_prefix("VERSION_CODENAME="));
    Ok(name
        .context("/etc/os-release has no VERSION_CODENAME")?
        .into())
}

/// Debian has no wgctrl, so it comes as a Go module, in a version that Debian 12's Go can build.
/// Go does nothing if the program is current.
fn build_wgctrl_probe(program: &Path) -> Result<()> {
    if !is_installed("go") {
        packages::install(&[&["ca-certificates", "golang-go"]])?;
    }
    command("go", "build -buildvcs=false -trimpath -o")
        .arg(program)
        .env("CGO_ENABLED", "0")
        .current_dir(workspace().join("tests/wgctrl"))
        .read()
        .context("cannot build wgctrl-probe")?;
    Ok(())
}

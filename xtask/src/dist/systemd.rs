//! Installs the package on a minimal Debian in the guest, and tests its systemd units.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::command::{Run, as_root, workspace};
use crate::{archive, packages, vm};

const SUITE: &str = "bookworm";
/// systemd, and what wg-quick, the hooks and the checks call.
const INCLUDED: &str = "systemd,systemd-resolved,dbus,iproute2,iptables,iputils-ping,kmod,\
                        nftables,procps,sudo,wireguard-tools";
const IMAGE_SIZE: &str = "500M";
/// Far more than the checks take.
const MINUTES: u32 = 20;

pub fn check(package: &Path) -> Result<()> {
    let boot = workspace().join("tests/install/boot.sh");
    vm::run_program(&[&boot, &image()?, package], MINUTES)
}

/// A root file system. It is made once for each choice of packages.
fn image() -> Result<PathBuf> {
    let mut choice = DefaultHasher::new();
    (SUITE, INCLUDED).hash(&mut choice);
    let image = super::directory()?.join(format!("debian-{:x}.ext4", choice.finish()));
    if image.exists() {
        return Ok(image);
    }
    packages::install(&[&["debian-archive-keyring", "debootstrap", "e2fsprogs"]])?;
    let [root, partial] = ["root", "partial"].map(|ending| image.with_extension(ending));
    let remove_root = || as_root("rm -rf --one-file-system")?.arg(&root).read();
    remove_root()?;
    // Whatever debootstrap mounts, starts or renames ends with these namespaces.
    as_root("unshare --mount --uts --pid --fork --kill-child debootstrap --variant=minbase")?
        .args([&format!("--include={INCLUDED}"), SUITE])
        .arg(&root)
        .arg(archive::mirror()?)
        .run()?;
    let mut format = as_root("mkfs.ext4 -q -F -O ^has_journal -d")?;
    format.args([&root, &partial]).arg(IMAGE_SIZE).read()?;
    remove_root()?;
    std::fs::rename(partial, &image)?;
    Ok(image)
}

//! Finds a QEMU that has the machine's devices.

use std::ffi::OsString;

use anyhow::Result;

use super::hardware::Nic;
use crate::archive::Archive;
use crate::command::{Run, command};
use crate::{cache, packages};

const PROGRAM: &str = "qemu-system-x86_64";
/// Debian 12's own QEMU predates the igb model. Its backport needs the same libraries.
const BACKPORTS: &str = "bookworm-backports";
const BACKPORTED: [&str; 3] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data"];

/// The program and its first arguments.
pub fn install(nic: Nic) -> Result<Vec<OsString>> {
    packages::install(&[&["qemu-system-x86"]])?;
    if nic != Nic::Igb || command(PROGRAM, "-device help").read()?.contains("\"igb\"") {
        return Ok(vec![PROGRAM.into()]);
    }
    let root = cache::root()?.join("qemu");
    if !root.exists() {
        let packages = BACKPORTED.map(String::from);
        Archive::open(&[BACKPORTS])?.unpack(&packages, &root, |_| Ok(()))?;
    }
    let program = root.join("usr/bin").join(PROGRAM);
    let firmware = [root.join("usr/share/qemu"), "/usr/share/seabios".into()];
    let search = firmware
        .into_iter()
        .flat_map(|path| ["-L".into(), path.into()]);
    Ok([program.into()].into_iter().chain(search).collect())
}

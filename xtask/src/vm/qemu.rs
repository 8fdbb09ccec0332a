//! Finds or installs a QEMU that is new enough.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::command::{Run, command};
use crate::kernel::numbers;
use crate::{archive, packages};

const PROGRAM: &str = "qemu-system-x86_64";
/// Debian 12's QEMU 7.2 has no igb. It also lets one CPU run code that another has since patched,
/// which now and then crashes the guest's kernel with an int3.
const OLDEST: [u32; 2] = [8, 2];
/// The QEMU in this suite needs the same libraries as Debian 12's own.
const BACKPORTS: &str = "bookworm-backports";
const BACKPORTED: [&str; 3] = ["qemu-system-x86", "qemu-system-common", "qemu-system-data"];

/// Returns the program and its first arguments.
pub fn install() -> Result<Vec<OsString>> {
    packages::install(&[&["qemu-system-x86"]])?;
    if numbers(&command(PROGRAM, "-version").read()?)[..] >= OLDEST[..] {
        return Ok(vec![PROGRAM.into()]);
    }
    let root = archive::install("qemu", "amd64", BACKPORTS, &BACKPORTED)?;
    let program = root.join("usr/bin").join(PROGRAM);
    let firmware = [root.join("usr/share/qemu"), "/usr/share/seabios".into()];
    let search = firmware
        .into_iter()
        .flat_map(|path| ["-L".into(), path.into()]);
    Ok([program.into()].into_iter().chain(search).collect())
}

/// Appends a path to an option. Commas are doubled, because QEMU reads a single comma as the end of
/// a value.
pub fn option(settings: &str, path: &Path) -> String {
    settings.to_owned() + &path.to_string_lossy().replace(',', ",,")
}

//! Other people's programs that the tests point at a gateway, and that Debian cannot just install.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::command::{Run, command, is_installed, workspace};
use crate::{archive, cache, packages};

/// Leaves `promtool` and `wgctrl-probe` in [`cache::bin`].
pub fn install() -> Result<()> {
    let bin = cache::bin()?;
    install_promtool(&bin.join("promtool"))?;
    build_wgctrl_probe(&bin.join("wgctrl-probe"))
}

/// Installing its package would start a server.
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

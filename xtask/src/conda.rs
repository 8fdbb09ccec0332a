//! Packages from conda-forge, for machines that have micromamba.

use std::path::Path;

use anyhow::Result;

use crate::command::{Run, command, is_installed};

pub fn is_available() -> bool {
    is_installed("micromamba")
}

/// Installs a package without its dependencies.
pub fn install(package: &str, version: &str, prefix: &Path) -> Result<()> {
    let create = "create --yes --quiet --no-deps --channel conda-forge --prefix";
    command("micromamba", create)
        .arg(prefix)
        .arg(format!("{package}={version}"))
        .run()
}

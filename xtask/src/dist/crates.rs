//! Checks `cargo package` and `cargo install`.

use std::path::{Path, PathBuf};
use std::{env, fs, process};

use anyhow::{Context, Result};

use crate::command::{Run, as_root, cargo, target_directory, workspace};
use crate::{cache, packages};

/// Cargo builds each crate from its archive alone, so a file that is left out shows.
pub fn check_packages() -> Result<()> {
    let target = super::directory()?.join("crates");
    forget_earlier_archives(&target)?;
    let mut package = cargo("package --workspace --locked --allow-dirty");
    package.args(["--exclude=tightwire-benches", "--exclude=tightwire-tests"]);
    package.arg("--target-dir").arg(target).run()
}

/// Cargo serves the archives through a temporary registry, and never unpacks or builds a version
/// twice. A second run would therefore use the first run's code.
fn forget_earlier_archives(target: &Path) -> Result<()> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    let home = home.context("cannot find cargo's home; set CARGO_HOME")?;
    // The temporary registry's directory has no host name before the dash.
    let mut directories = entries(&home.join("registry/src"), "-");
    directories.push(target.join("debug/.fingerprint"));
    for directory in directories {
        for stale in entries(&directory, "tightwire-") {
            fs::remove_dir_all(stale)?;
        }
    }
    Ok(())
}

fn entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    entries.map(|entry| entry.path()).collect()
}

/// Installs as a user would: without `--locked`, and outside the checkout.
pub fn check_install(profile: &str) -> Result<()> {
    packages::install(&[packages::TESTBED, &["git"]])?;
    let outside = env::temp_dir().join(format!("tightwire-install-{}", process::id()));
    let outside = cache::fresh_directory(outside)?;
    let install_and_run = || {
        cargo("install tightwire --git")
            .arg(format!("file://{}", workspace().display()))
            .args(["--root", ".", "--profile", profile])
            // Dependencies that are built already need not be built again.
            .arg("--target-dir")
            .arg(target_directory()?)
            .current_dir(&outside)
            .run()?;
        as_root("bin/tightwire demo")?.current_dir(&outside).run()
    };
    let outcome = install_and_run();
    fs::remove_dir_all(&outside)?;
    outcome
}

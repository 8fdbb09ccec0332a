//! Runs unsafe code in Miri, as far as it calls neither C nor Linux.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::cache;
use crate::command::{Run, command, is_installed};
use crate::test_binary::run_matching;

/// Miri comes only with nightly Rust.
const TOOLCHAIN: &str = "nightly-2026-11-11";
const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Miri emulates the CPU features that the compiler is given, whatever the host has.
const CPU: &str = "-Ctarget-feature=+avx2,+avx512f,+avx512bw,+avx512vl,+avx512ifma";
/// A UMEM is leaked on purpose if one of its frames is lost.
const FLAGS: &str = "-Zmiri-strict-provenance -Zmiri-symbolic-alignment-check -Zmiri-ignore-leaks";

const PACKAGES: &str = "-p tightwire-crypto -p tightwire-dataplane";
pub const TESTS: [&str; 4] = [
    "the_kernels_alone",
    "dropping_a_batch",
    "forgetting_keys",
    "pool::",
];

pub fn run(filter: &[String]) -> Result<()> {
    let mut miri = test(TARGET, PACKAGES)?;
    miri.env("RUSTFLAGS", CPU);
    match filter {
        [] => run_matching(miri.args(TESTS)),
        _ => run_matching(miri.args(filter)),
    }
}

/// Installs Miri, and returns a command that takes filters for the packages' unit tests.
pub fn test(target: &str, packages: &str) -> Result<Command> {
    ensure!(
        is_installed("rustup"),
        "Miri comes from rustup; install that"
    );
    if nightly("cargo miri --version")?.read().is_err() {
        let install = "toolchain install --no-self-update --profile minimal -c miri -c rust-src";
        rustup(&format!("{install} {TOOLCHAIN}"))?.run()?;
    }
    let test = format!("cargo miri test --locked --target {target} {packages} --lib --");
    let mut miri = nightly(&test)?;
    miri.env("MIRIFLAGS", FLAGS);
    // This concerns only the C library, which is built and never called.
    miri.env("CFLAGS", "-O0 -g0");
    miri.env("XDG_CACHE_HOME", cache::root()?);
    Ok(miri)
}

/// rustup gets its own home in the cache, so the user's toolchains stay as they are.
fn rustup(words: &str) -> Result<Command> {
    let mut rustup = command("rustup", words);
    rustup.env("RUSTUP_HOME", cache::root()?.join("rustup"));
    // This variable names the stable cargo that has started xtask.
    rustup.env_remove("CARGO");
    Ok(rustup)
}

fn nightly(words: &str) -> Result<Command> {
    rustup(&format!("run {TOOLCHAIN} {words}"))
}

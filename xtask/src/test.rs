//! Lints and tests: all that a change must pass.

use std::panic::resume_unwind;
use std::{env, thread};

use anyhow::Result;

use crate::command::{Run, cargo, cargo_as_root, command};
use crate::vm::{self, Suite};
use crate::{avx512, clients, deny, ebpf, packages};

/// Far more than the quick suite takes.
const GUEST_MINUTES: u32 = 9;

pub fn run(filter: &[String]) -> Result<()> {
    install_tools()?;
    let mut tests = cargo_as_root("test --workspace --locked --no-fail-fast --")?;
    if !filter.is_empty() {
        return tests.args(filter).run();
    }
    check_format()?;
    cargo("test --workspace --locked --no-run").run()?;
    // The tests spend much of their time waiting, so the other checks run beside them.
    thread::scope(|scope| {
        let others = scope.spawn(check_when_idle);
        let outcome = tests.run().and_then(|()| test_in_guest());
        let others = others.join().unwrap_or_else(|cause| resume_unwind(cause));
        outcome.and(others)
    })
}

fn check_when_idle() -> Result<()> {
    let xtask = |words: &str| {
        (command("nice", "-n 19").arg(env::current_exe()?))
            .args(words.split(' '))
            .env("CARGO_TERM_QUIET", "true")
            .run()
    };
    xtask("lint")?;
    if cfg!(target_arch = "x86_64") {
        xtask("constant-time --profile test")?;
    }
    xtask("sanitize memcheck")?;
    // The tests skip the back ends that this CPU lacks.
    if avx512::needs_emulation() {
        xtask("avx512")?;
    }
    Ok(())
}

fn test_in_guest() -> Result<()> {
    if !vm::is_supported() {
        eprintln!("SKIPPED: the guest's tests need Debian on x86-64");
        return Ok(());
    }
    Suite::Quick.run(GUEST_MINUTES)
}

/// Installs the tools that build the tests, and the programs that they run.
pub fn install_tools() -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::TESTS])?;
    clients::install()
}

pub fn install_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if cargo(subcommand).arg("--version").read().is_err() {
            eprintln!("Installing {component}");
            command("rustup", "component add").arg(component).run()?;
        }
    }
    Ok(())
}

fn check_format() -> Result<()> {
    install_linters()?;
    cargo("fmt --all --check").run()?;
    cargo("fmt --manifest-path ebpf/Cargo.toml --check").run()
}

pub fn lint() -> Result<()> {
    packages::install(&[packages::BUILD])?;
    check_format()?;
    // These checks come first, since they leave the build directory unlocked for the tests.
    ebpf::clippy()?;
    ebpf::check()?;
    deny::run()?;
    cargo("check --workspace --locked").run()?;
    cargo("clippy --workspace --locked --all-targets -- --deny warnings").run()?;
    // `--all-targets` leaves out the targets with `test = false` or `bench = false`.
    cargo("clippy --workspace --locked --test guest --bench * -- --deny warnings").run()
}

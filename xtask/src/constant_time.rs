//! Checks that no branch or address in the cipher depends on a secret.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::command;
use crate::packages;
use crate::test_binary::{TestBinary, run_matching};

pub fn run(profile: &str) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "this command needs an x86-64 host"
    );
    packages::install(&[packages::BUILD, packages::VALGRIND])?;
    let tests = TestBinary::of_cipher(profile)?.path;
    check(&tests, command("valgrind", ""), command(&tests, ""))
}

/// `valgrind` has no program yet, and `traced` starts `tests` so that they can record their steps.
pub fn check(tests: &Path, mut valgrind: Command, mut traced: Command) -> Result<()> {
    let only = ["--ignored", "--nocapture"];
    // The test counts the reports, of which some are expected.
    let log = tests.with_extension("memcheck");
    valgrind.arg("--error-limit=no");
    valgrind.arg(format!("--log-file={}", log.display()));
    run_matching(valgrind.arg(tests).args(only).arg("secrets::memcheck::"))
        .with_context(|| format!("memcheck's reports are in {}", log.display()))?;
    run_matching(traced.arg("secrets::trace::").args(only))
}

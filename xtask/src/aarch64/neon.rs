//! Checks the cipher's NEON back end, and counts its instructions, under qemu-user.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::{SYSROOT, TARGET, cargo_test, install};
use crate::command::{Run, command};
use crate::test_binary::{TestBinary, run_matching};
use crate::{archive, constant_time, miri};

#[derive(Clone, Copy, ValueEnum)]
pub enum Check {
    /// Run the cipher's tests
    Test,
    /// Check that no branch or address depends on a secret
    ConstantTime,
    /// Count the instructions of NEON and of aws-lc-rs, and check the choice between them
    Instructions,
    /// Run the kernels in Miri
    Miri,
}

/// Valgrind needs the symbols of the C library's loader.
const VALGRIND: [&str; 4] = ["valgrind", "libc6", "libc6-dbg", "libgcc-s1"];

pub fn run(check: Check) -> Result<()> {
    install()?;
    match check {
        Check::Test => run_matching(qemu(SYSROOT).arg(build()?)),
        Check::ConstantTime => {
            let tests = build()?;
            constant_time::check(&tests, valgrind()?, with_plugin(&tests)?)
        }
        Check::Instructions => {
            let only = "--ignored --nocapture --test-threads=1 instructions::";
            run_matching(with_plugin(&build()?)?.args(only.split(' ')))
        }
        Check::Miri => run_matching(miri::test(TARGET, "-p tightwire-crypto")?.args(miri::TESTS)),
    }
}

/// The cipher's tests, compiled as a release is.
fn build() -> Result<PathBuf> {
    let built = TestBinary::build(&mut cargo_test("--release -p tightwire-crypto --lib"))?.pop();
    Ok(built.context("cargo built no test binary")?.path)
}

/// The model has the instruction set of Graviton 2 and Ampere Altra.
fn qemu(sysroot: impl AsRef<Path>) -> Command {
    let mut qemu = command("qemu-aarch64", "-cpu neoverse-n1 -L");
    qemu.arg(sysroot.as_ref());
    qemu
}

fn with_plugin(tests: &Path) -> Result<Command> {
    let plugin = tests.with_file_name("qemu-plugin.so");
    let compile = "--edition 2024 -O --crate-type cdylib xtask/src/aarch64/plugin.rs -o";
    command("rustc", compile).arg(&plugin).read()?;
    let mut qemu = qemu(SYSROOT);
    qemu.arg("-plugin").arg(plugin).arg(tests);
    Ok(qemu)
}

/// Starts the tool itself, because Valgrind's launcher would execute it outside QEMU.
fn valgrind() -> Result<Command> {
    let root = archive::install("aarch64-valgrind", "arm64", "bookworm", &VALGRIND)?;
    let tools = root.join("usr/libexec/valgrind");
    let mut qemu = qemu(&root);
    qemu.arg(tools.join("memcheck-arm64-linux"));
    qemu.env("VALGRIND_LAUNCHER", root.join("usr/bin/valgrind.bin"));
    qemu.env("VALGRIND_LIB", tools);
    Ok(qemu)
}

//! A build with AddressSanitizer and libFuzzer's counters. The counters do no harm without the
//! fuzzer, so one build serves both.
//!
//! The flags go in through a wrapper around rustc, which cargo uses only for the workspace. So the
//! dependencies are those of a plain build, and generic code from them is instrumented all the same.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::command::{Run, command, target_directory};
use crate::packages;

const PACKAGES: &[&str] = &["g++", "libclang-rt-dev"];

/// Stable Rust ships the sanitizer, but takes its flag only under RUSTC_BOOTSTRAP. The largest
/// crates would take minutes to optimise.
const WRAPPER: &str = r#"#!/bin/sh
case $CARGO_PKG_NAME in
    tightwire | tightwire-host | tightwire-io | tightwire-meter | tightwire-test*) set -- "$@" -Copt-level=0 ;;
    tightwire-crypto) set -- "$@" -Copt-level=1 ;;
esac
RUSTC_BOOTSTRAP=1 exec "$@" -Zsanitizer=address -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares \
    -Clink-arg='LIBFUZZER' -Clink-arg=-lstdc++
"#;

/// Cargo's options, before the targets.
pub const TEST: &str = "test --workspace --locked --features tightwire-fuzz/guided";

/// Makes `cargo`, which must have the options of [`TEST`], instrument the workspace.
pub fn apply(cargo: &mut Command) -> Result<&mut Command> {
    packages::install(&[packages::BUILD, PACKAGES])?;
    let name = format!("libclang_rt.fuzzer_no_main-{}.a", env::consts::ARCH);
    let library = command("clang", &format!("-print-file-name={name}")).read()?;
    ensure!(
        Path::new(&library).is_absolute(),
        "clang lacks {name}; install its runtime libraries"
    );
    let script = WRAPPER.replace("LIBFUZZER", &library);
    // Cargo tells builds apart by the wrapper's path.
    let mut hasher = DefaultHasher::new();
    script.hash(&mut hasher);
    let wrapper = target_directory()?.join(format!("rustc-{:016x}", hasher.finish()));
    if !wrapper.exists() {
        fs::write(&wrapper, script)?;
        fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755))?;
    }
    Ok(cargo.env("RUSTC_WORKSPACE_WRAPPER", wrapper))
}

//! Builds the workspace for aarch64, and runs its unit tests under qemu-user.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::archive::Archive;
use crate::bpf_toolchain::BpfToolchain;
use crate::command::{Run, cargo, command};
use crate::{cache, packages};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const PACKAGES: &[&str] = &[
    "gcc-aarch64-linux-gnu",
    "libc6-dev-arm64-cross",
    "qemu-user",
];
/// Where those put the C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";
/// What libbpf needs. They are Debian 12's, whose C library is the oldest that we build on.
const LIBRARIES: [&str; 4] = ["libelf-dev", "libelf1", "zlib1g", "zlib1g-dev"];
/// The other test targets need BPF or start programs, neither of which qemu-user can do.
const TESTS: &str = "--workspace --exclude xtask --lib --bins \
                     --test engine --test load --test simulation";

pub fn run(filter: &[String]) -> Result<()> {
    packages::install(&[packages::BUILD, PACKAGES])?;
    let root = libraries()?;
    let directories = ["usr/lib", "lib"].map(|lib| root.join(lib).join("aarch64-linux-gnu"));
    let [usr_lib, lib] = directories.each_ref().map(|path| path.display());
    let include = format!("-I{}", root.join("usr/include").display());

    let prefix = format!("CARGO_TARGET_{}", TARGET.to_uppercase().replace('-', "_"));
    cargo_with_std(&format!(
        "test --locked --no-fail-fast --target {TARGET} {TESTS}"
    ))?
    .env(format!("{prefix}_LINKER"), "aarch64-linux-gnu-gcc")
    .env(format!("{prefix}_RUNNER"), "qemu-aarch64")
    .env(
        format!("{prefix}_RUSTFLAGS"),
        format!("-L{usr_lib} -L{lib}"),
    )
    .env(format!("CFLAGS_{TARGET}"), &include)
    .env(
        format!("BINDGEN_EXTRA_CLANG_ARGS_{TARGET}"),
        format!("-I{SYSROOT}/include {include}"),
    )
    .env("QEMU_LD_PREFIX", SYSROOT)
    .env("QEMU_SET_ENV", format!("LD_LIBRARY_PATH={usr_lib}:{lib}"))
    .arg("--")
    .args(filter)
    .run()
}

fn libraries() -> Result<PathBuf> {
    let root = cache::root()?.join("aarch64");
    if !root.exists() {
        let packages = LIBRARIES.map(String::from);
        Archive::open("arm64", &["bookworm"])?.unpack(&packages, &root, |_| Ok(()))?;
    }
    Ok(root)
}

/// With the target's standard library from rustup, or else built from its sources.
fn cargo_with_std(words: &str) -> Result<Command> {
    let directory = command("rustc", &format!("--print target-libdir --target {TARGET}")).read()?;
    if Path::new(&directory).exists() || command("rustup", "target add").arg(TARGET).read().is_ok()
    {
        return Ok(cargo(words));
    }
    eprintln!("rustup has no {TARGET}; building its standard library");
    BpfToolchain::install()?.cargo(&format!("{words} -Z build-std"))
}

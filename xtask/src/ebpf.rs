//! Builds the XDP program. Its object is checked in, so that `cargo install` needs only stable
//! Rust, and reproducible, so that anyone can tell that it matches the source.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::bpf_toolchain::BpfToolchain;
use crate::command::{Run, command, remove_variables, workspace};

const CHECKED_IN: &str = "crates/io/src/xdp/program.o";
const TARGET: &str = "bpfel-unknown-none";

const RUSTFLAGS: &[&str] = &[
    // 32-bit arithmetic and jumps, in Linux since 5.1.
    "-Ctarget-cpu=v3",
    "-Clink-arg=--btf",
    // Without this, each header field would be assembled from single bytes.
    "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
    // Without this, short copies would go byte by byte, and zeroing would call memset.
    "-Clink-arg=--disable-expand-memcpy-in-order",
];

pub fn rebuild() -> Result<()> {
    let object = build()?;
    if is_checked_in(&object) {
        eprintln!("{CHECKED_IN} is up to date");
    } else {
        fs::write(workspace().join(CHECKED_IN), object)
            .with_context(|| format!("cannot write {CHECKED_IN}"))?;
        eprintln!("Wrote {CHECKED_IN}");
    }
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(
        is_checked_in(&build()?),
        "{CHECKED_IN} is stale; run `cargo xtask ebpf` and commit it"
    );
    Ok(())
}

pub fn clippy() -> Result<()> {
    let toolchain = BpfToolchain::install()?;
    toolchain.install_clippy()?;
    cargo_for_bpf(&toolchain, "clippy")?
        .args(["--", "--deny", "warnings"])
        .run()
}

fn is_checked_in(object: &[u8]) -> bool {
    fs::read(workspace().join(CHECKED_IN)).is_ok_and(|checked_in| checked_in == object)
}

fn build() -> Result<Vec<u8>> {
    cargo_for_bpf(&BpfToolchain::install()?, "build")?.run()?;
    let linked = target_directory().join(TARGET).join("release/program");
    let stripped = linked.with_extension("o");
    // DWARF has served its purpose once the linker has made BTF of it.
    command("llvm-objcopy", "--strip-debug")
        .args([&linked, &stripped])
        .run()?;
    Ok(fs::read(stripped)?)
}

fn target_directory() -> PathBuf {
    workspace().join("ebpf/target")
}

fn cargo_for_bpf(toolchain: &BpfToolchain, subcommand: &str) -> Result<Command> {
    let package = workspace().join("ebpf");
    let mut flags: Vec<_> = RUSTFLAGS.iter().map(|&flag| flag.to_owned()).collect();
    // BTF names a source file for each instruction.
    for (directory, name) in [
        (workspace(), "tightwire"),
        (dependency_sources(toolchain, &package)?, "crates.io"),
        (toolchain.library.clone(), "rust"),
    ] {
        flags.push(format!(
            "--remap-path-prefix={}={name}",
            directory.display()
        ));
    }

    let words = format!("{subcommand} --release --locked --target {TARGET} -Z build-std=core");
    let mut cargo = toolchain.cargo(&words)?;
    remove_variables(&mut cargo, "CARGO_PROFILE_");
    cargo
        .current_dir(package)
        .env("CARGO_TARGET_DIR", target_directory())
        .env("CARGO_INCREMENTAL", "0")
        // XDP uses no binding that differs between architectures, but BTF names their file.
        .env("AYA_BPF_TARGET_ARCH", "x86_64")
        // This form overrides RUSTFLAGS and every configuration file.
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

/// The directory that cargo unpacks crates into. Its name depends on the registry or mirror.
fn dependency_sources(toolchain: &BpfToolchain, package: &Path) -> Result<PathBuf> {
    let metadata = toolchain
        .cargo("metadata --locked --format-version 1")?
        .current_dir(package)
        .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    packages
        .filter(|package| package["name"] == "aya-ebpf")
        .find_map(|package| {
            Path::new(package["manifest_path"].as_str()?)
                .ancestors()
                .nth(2)
        })
        .map(Path::to_owned)
        .context("cargo metadata does not list aya-ebpf")
}

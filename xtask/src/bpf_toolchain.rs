//! The compiler, standard library sources and linker that build the XDP program.
//!
//! All three are pinned, since any other version gives another object.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::command::{Run, command, is_installed};
use crate::{cache, conda, packages};

const RUST: &str = "1.95.0";
/// The official build's version line. A distribution's build adds to it, and links another LLVM.
const RUSTC_VERSION: &str = "rustc 1.95.0 (59807616e 2026-04-14)";
const LLVM: &str = "22";
const BPF_LINKER: &str = "0.13.0";
/// Where the rust-src component lies below a sysroot.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub struct BpfToolchain {
    rust: Rust,
    /// The standard library's sources: there is no prebuilt `core` for BPF.
    pub library: PathBuf,
}

impl BpfToolchain {
    pub fn install() -> Result<Self> {
        packages::install(&[packages::EBPF])?;
        let rust = Rust::install()?;
        let sysroot = PathBuf::from(rust.tool("rustc", "--print sysroot").read()?);
        let library = install_library(rust, &sysroot)?;
        install_linker(rust, &sysroot)?;
        Ok(Self { rust, library })
    }

    pub fn install_clippy(&self) -> Result<()> {
        if self.rust.tool("cargo", "clippy --version").read().is_err() {
            self.rust.add_component("clippy")?;
        }
        Ok(())
    }

    /// A cargo that finds the linker and may use `-Z build-std`.
    pub fn cargo(&self, words: &str) -> Result<Command> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = [cache::bin()?].into_iter().chain(env::split_paths(&path));
        let mut cargo = self.rust.tool("cargo", words);
        cargo
            .env("PATH", env::join_paths(path)?)
            .env("RUSTC_BOOTSTRAP", "1")
            // Cargo has no other way to be told of sources outside the sysroot.
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        Ok(cargo)
    }
}

/// How the pinned Rust is reached.
#[derive(Clone, Copy)]
enum Rust {
    Default,
    ThroughRustup,
}

impl Rust {
    fn install() -> Result<Self> {
        let default = Self::Default.version()?;
        if default == RUSTC_VERSION {
            return Ok(Self::Default);
        }
        if Self::ThroughRustup.version().is_err() {
            let need = format!("the XDP object is built with Rust {RUST}, but this is {default}");
            ensure!(
                is_installed("rustup"),
                "{need}; install rustup, which can keep both"
            );
            eprintln!("Installing Rust {RUST} beside your default toolchain");
            command(
                "rustup",
                "toolchain install --no-self-update --profile minimal",
            )
            .arg(RUST)
            .run()
            .context(need)?;
        }
        Ok(Self::ThroughRustup)
    }

    fn version(self) -> Result<String> {
        self.tool("rustc", "--version").read()
    }

    fn tool(self, name: &str, words: &str) -> Command {
        match self {
            Self::Default => command(name, words),
            Self::ThroughRustup => command("rustup", &format!("run {RUST} {name} {words}")),
        }
    }

    fn add_component(self, component: &str) -> Result<()> {
        eprintln!("Installing {component} for Rust {RUST}");
        self.tool("rustup", "component add").arg(component).run()
    }
}

fn install_library(rust: Rust, sysroot: &Path) -> Result<PathBuf> {
    let conda_prefix = cache::root()?.join(format!("rust-src-{RUST}"));
    let find = || {
        [sysroot, &conda_prefix]
            .map(|prefix| prefix.join(LIBRARY))
            .into_iter()
            .find(|library| library.join("core/src/lib.rs").is_file())
    };
    if find().is_none()
        && let Err(error) = rust.add_component("rust-src")
    {
        if !conda::is_available() {
            bail!("the XDP program needs rust-src {RUST}, from rustup or micromamba: {error}");
        }
        eprintln!("Installing rust-src from conda-forge instead");
        conda::install("rust-src", RUST, &conda_prefix)?;
    }
    find().with_context(|| format!("rust-src is not in {}; reinstall it", sysroot.display()))
}

/// Builds bpf-linker against rustc's own LLVM, which is sure to read rustc's bitcode.
fn install_linker(rust: Rust, sysroot: &Path) -> Result<()> {
    let llvm_prefix = cache::root()?.join("llvm");
    link_llvm(sysroot, &llvm_prefix.join("lib"))?;
    let version = command(cache::bin()?.join("bpf-linker"), "--version").read();
    if version.is_ok_and(|version| version.split_whitespace().any(|word| word == BPF_LINKER)) {
        return Ok(());
    }
    eprintln!("Installing bpf-linker {BPF_LINKER}");
    // The work is LLVM's, so optimising the thin wrapper would only prolong this build.
    rust.tool(
        "cargo",
        "install --locked --force --debug --no-default-features",
    )
    .arg(format!("--features=llvm-{LLVM}"))
    .arg(format!("bpf-linker@{BPF_LINKER}"))
    .arg("--root")
    .arg(cache::root()?)
    .env("CARGO_PROFILE_DEV_DEBUG", "false")
    .env("LLVM_PREFIX", llvm_prefix)
    .run()
}

/// Offers the sysroot's LLVM under the names that bpf-linker is linked and loaded with. The links
/// are checked on every run, since updating a toolchain moves their target.
fn link_llvm(sysroot: &Path, directory: &Path) -> Result<()> {
    let name = fs::read_dir(sysroot.join("lib"))?
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .find(|name| name.starts_with(&format!("libLLVM.so.{LLVM}")))
        .with_context(|| format!("{} has no shared LLVM {LLVM}", sysroot.display()))?;
    let library = sysroot.join("lib").join(&name);
    fs::create_dir_all(directory)?;
    for link in [directory.join(name), directory.join("libLLVM.so")] {
        if !link.exists() {
            if link.is_symlink() {
                fs::remove_file(&link)?;
            }
            symlink(&library, &link).with_context(|| format!("cannot link {}", link.display()))?;
        }
    }
    Ok(())
}

//! Builds the workspace for aarch64, and runs its unit tests under qemu-user.

pub mod neon;

use std::process::Command;

use anyhow::Result;

use crate::command::{Run, cargo, command};
use crate::{archive, packages};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const PACKAGES: &[&str] = &[
    "gcc-aarch64-linux-gnu",
    "libc6-dev-arm64-cross",
    "qemu-user",
];
/// The cross packages put the C library here.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";
/// The libraries that libbpf needs, from Debian 12, whose C library is the oldest that we build on.
const LIBRARIES: [&str; 4] = ["libelf-dev", "libelf1", "zlib1g", "zlib1g-dev"];
const TOOLS: [(&str, &str); 3] = [("AR", "ar"), ("LD", "ld"), ("OBJCOPY", "objcopy")];
/// The other test targets need BPF or start programs. The skipped tests need a socket filter,
/// seccomp or ethtool, which qemu-user lacks, or are too slow under it for a scrape's deadline.
const TESTS: &str = "--workspace --exclude tightwire-tests --exclude tightwire-benches --lib \
                     --test engine --test load --test simulation -- \
                     --skip udp::tests:: --skip filter::kernel_tests:: \
                     --skip ethtool::tests:: --skip a_hundred_thousand_peers";

pub fn run(filter: &[String]) -> Result<()> {
    install()?;
    let root = archive::install("aarch64", "arm64", "bookworm", &LIBRARIES)?;
    let directories = ["usr/lib", "lib"].map(|lib| root.join(lib).join("aarch64-linux-gnu"));
    let [usr_lib, lib] = directories.each_ref().map(|path| path.display());
    let headers = format!("{SYSROOT}/include:{}/usr/include", root.display());

    cargo_test(&format!("--no-fail-fast {TESTS}"))
        .env(setting("RUSTFLAGS"), format!("-L{usr_lib} -L{lib}"))
        // The build scripts of libbpf and libxdp know no settings for a target.
        .env("CPATH", headers)
        .envs(TOOLS.map(|(name, tool)| (name, format!("aarch64-linux-gnu-{tool}"))))
        .env("QEMU_SET_ENV", format!("LD_LIBRARY_PATH={usr_lib}:{lib}"))
        .args(filter)
        .run()
}

fn install() -> Result<()> {
    packages::install(&[packages::BUILD, PACKAGES])?;
    command("rustup", "target add").arg(TARGET).read()?;
    Ok(())
}

fn cargo_test(words: &str) -> Command {
    let mut cargo = cargo(&format!("test --locked --target {TARGET} {words}"));
    cargo.env(setting("LINKER"), "aarch64-linux-gnu-gcc");
    cargo.env(setting("RUNNER"), "qemu-aarch64");
    cargo.env("QEMU_LD_PREFIX", SYSROOT);
    cargo
}

fn setting(name: &str) -> String {
    format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{name}")
}

//! Lints and tests: all that a change must pass.

use anyhow::{Result, bail};

use crate::command::{Run, cargo, cargo_as_root, command};
use crate::vm::{self, Suite};
use crate::{avx512, clients, ebpf, packages};

/// The data path is threads, rings and `poll`. None of these may come in, even as a dependency's
/// dependency.
const ASYNC_RUNTIMES: &[&str] = &[
    "actix-rt",
    "async-executor",
    "async-global-executor",
    "async-io",
    "async-std",
    "compio",
    "futures-executor",
    "glommio",
    "monoio",
    "smol",
    "tokio",
];

/// Far more than the quick suite takes.
const GUEST_MINUTES: u32 = 9;

pub fn run(filter: &[String]) -> Result<()> {
    install_tools()?;
    let mut tests = cargo_as_root("test --workspace --locked --no-fail-fast --")?;
    if !filter.is_empty() {
        return tests.args(filter).run();
    }
    lint()?;
    tests.run()?;
    // The tests above have skipped the back ends that this CPU lacks.
    if avx512::needs_emulation() {
        avx512::run("release", &[])?;
    }
    if vm::is_supported() {
        Suite::Quick.run(GUEST_MINUTES)?;
    } else {
        eprintln!("SKIPPED: the guest's tests need Debian on x86-64");
    }
    Ok(())
}

/// What the tests are built with, and what they run.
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

/// The quickest checks come first.
fn lint() -> Result<()> {
    install_linters()?;
    cargo("fmt --all --check").run()?;
    cargo("fmt --manifest-path ebpf/Cargo.toml --check").run()?;
    let tree = cargo("tree --workspace --locked --all-features --prefix none").read()?;
    if let Some(runtime) = find_async_runtime(&tree) {
        bail!("{runtime} is an async runtime; `cargo tree --invert {runtime}` shows who brings it");
    }
    cargo("check --workspace --locked").run()?;
    cargo("clippy --workspace --locked --all-targets -- --deny warnings").run()?;
    // The one target that `--all-targets` leaves out.
    cargo("clippy --workspace --locked --test guest -- --deny warnings").run()?;
    ebpf::clippy()?;
    ebpf::check()
}

fn find_async_runtime(tree: &str) -> Option<&str> {
    tree.lines()
        .filter_map(|line| line.split(' ').next())
        .find(|name| ASYNC_RUNTIMES.contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_async_runtime_is_found_by_its_whole_name() {
        let tree = "xtask v0.1.0 (/home/tokio/xtask)\nsmol_str v0.3.2\n";
        assert_eq!(find_async_runtime(tree), None);
        let tree = format!("{tree}tokio v1.48.0 (*)\n");
        assert_eq!(find_async_runtime(&tree), Some("tokio"));
    }
}

//! Runs the study and the benchmarks.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, cargo, cargo_as_root, command, target_directory};
use crate::test_binary::TestBinary;
use crate::{cache, packages, peers, test, vm};

const CIPHER: &str = "bench --locked -p tightwire-benches --bench cipher --";
const ENGINE: &str = "bench --locked -p tightwire-benches --bench engine --";
const XDP: &str = "bench --locked -p tightwire-benches --bench xdp";
/// It only sends a few packets, so only the gateway needs an optimised build.
const RESTART: &str = "test --locked --workspace --bench restart";
const STUDY: &str = "bench --locked -p tightwire-benches --bench study --";
/// This program runs outside the guest that it measures, so it needs no optimised build.
const INSTRUCTIONS: &str = "test --locked --workspace --bench instructions";
/// Enough to profile every case.
const INSTRUCTIONS_MINUTES: u32 = 120;
/// The parts of the study that need neither root nor other gateways.
const IN_MEMORY: [&str; 2] = ["memory", "sharing"];
const HELP: &[&str] = &["-h", "--help"];

pub fn run(arguments: &[String]) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    let rest = arguments.get(1..).unwrap_or_default();
    match arguments.first().map(String::as_str) {
        Some("cipher") => cargo(CIPHER).args(rest).run(),
        Some("engine") => cargo(ENGINE).args(rest).run(),
        Some("xdp") => xdp(),
        Some("restart") => restart(),
        Some("instructions") => instructions(rest),
        Some("all") => {
            cargo(CIPHER).run()?;
            cargo(ENGINE).run()?;
            xdp()?;
            restart()?;
            study(rest)
        }
        _ => study(arguments),
    }
}

fn xdp() -> Result<()> {
    packages::install(&[packages::TESTBED])?;
    cargo_as_root(XDP)?.run()
}

fn restart() -> Result<()> {
    test::install_tools()?;
    (cargo_as_root(RESTART)?.env("TIGHTWIRE_BINARY", build_release()?)).run()
}

fn instructions(arguments: &[String]) -> Result<()> {
    ensure!(vm::is_supported(), "this command needs Debian on x86-64");
    let benchmark = TestBinary::build(&mut cargo(INSTRUCTIONS))?.pop();
    let benchmark = benchmark.context("cargo built no benchmark")?.path;
    if has_option(arguments, HELP) {
        return command(benchmark, "--help").run();
    }
    packages::install(&[packages::TESTBED, packages::INSTRUCTIONS])?;
    let mut words = vec![benchmark.into_os_string()];
    words.extend(arguments.iter().map(Into::into));
    if !has_option(arguments, &["--binary"]) {
        words.extend(["--binary".into(), build_release()?.into()]);
    }
    vm::count_instructions(words, INSTRUCTIONS_MINUTES)
}

fn study(arguments: &[String]) -> Result<()> {
    if !needs_network(arguments) {
        return cargo(STUDY).args(arguments).run();
    }
    packages::install(&[packages::TESTBED, &["nftables"]])?;
    peers::install()?;
    let mut study = cargo_as_root(STUDY)?;
    study.env("TIGHTWIRE_BINARY", build_release()?);
    study.env("TIGHTWIRE_PEERS_DIR", cache::bin()?);
    study.args(arguments).run()
}

fn build_release() -> Result<PathBuf> {
    cargo("build --release --locked -p tightwire").run()?;
    Ok(target_directory()?.join("release/tightwire"))
}

/// The study's parts come before its options. If no part is named, all of them run.
fn needs_network(arguments: &[String]) -> bool {
    let words = arguments.iter().map(String::as_str);
    let parts: Vec<_> = words.take_while(|word| !word.starts_with('-')).collect();
    !has_option(arguments, HELP)
        && (parts.is_empty() || parts.iter().any(|part| !IN_MEMORY.contains(part)))
}

fn has_option(arguments: &[String], names: &[&str]) -> bool {
    let mut options = arguments.iter().filter_map(|word| word.split('=').next());
    options.any(|option| names.contains(&option))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_network_parts_ask_for_root() {
        let cases = [
            ("", true),
            ("--out memory", true),
            ("memory veth", true),
            ("memory sharing --out there", false),
            ("veth --help", false),
        ];
        for (line, expected) in cases {
            let words: Vec<_> = line.split_whitespace().map(String::from).collect();
            assert_eq!(super::needs_network(&words), expected, "{line}");
        }
    }
}

//! Runs the study, and the benchmarks of the cipher, the engine and the XDP program.

use anyhow::Result;

use crate::command::{Run, cargo, cargo_as_root, target_directory};
use crate::{cache, packages, peers};

const CIPHER: &str = "bench --locked -p tightwire-crypto --bench cipher --";
const ENGINE: &str = "bench --locked -p tightwire-dataplane --bench engine --";
const XDP: &str = "bench --locked -p tightwire-benches --bench xdp";
const STUDY: &str = "bench --locked -p tightwire-benches --bench study --";
/// The parts of the study that need neither root nor other gateways.
const IN_MEMORY: [&str; 2] = ["memory", "sharing"];

pub fn run(arguments: &[String]) -> Result<()> {
    let first = arguments.first().map(String::as_str);
    let rest = arguments.get(1..).unwrap_or_default();
    match first {
        Some("cipher") => cargo(CIPHER).args(rest).run(),
        Some("engine") => cargo(ENGINE).args(rest).run(),
        Some("xdp") => xdp(),
        Some("all") => {
            cargo(CIPHER).run()?;
            cargo(ENGINE).run()?;
            xdp()?;
            study(rest)
        }
        _ => study(arguments),
    }
}

fn xdp() -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED])?;
    cargo_as_root(XDP)?.run()
}

fn study(arguments: &[String]) -> Result<()> {
    packages::install(&[packages::BUILD])?;
    if !needs_network(arguments) {
        return cargo(STUDY).args(arguments).run();
    }
    packages::install(&[packages::TESTBED])?;
    peers::install()?;
    cargo("build --release --locked -p tightwire").run()?;
    let mut study = cargo_as_root(STUDY)?;
    study.env(
        "TIGHTWIRE_BINARY",
        target_directory()?.join("release/tightwire"),
    );
    study.env("TIGHTWIRE_PEERS_DIR", cache::bin()?);
    study.args(arguments).run()
}

/// Parts come before options, and none means all.
fn needs_network(arguments: &[String]) -> bool {
    let words = || arguments.iter().map(String::as_str);
    let parts: Vec<_> = words().take_while(|word| !word.starts_with('-')).collect();
    let wants_help = words().any(|word| matches!(word, "-h" | "--help"));
    !wants_help && (parts.is_empty() || parts.iter().any(|part| !IN_MEMORY.contains(part)))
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

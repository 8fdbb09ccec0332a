//! Runs the tests of unsafe code under AddressSanitizer, or under Valgrind's memcheck.

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::command::{as_root, cargo_as_root};
use crate::test_binary::{TestBinary, ensure_each_matches, run_matching};
use crate::{instrument, packages, test};

#[derive(Args)]
pub struct Options {
    check: Check,
    /// Filters and options for the test binaries
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filter: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Check {
    /// AddressSanitizer on the unit tests, and on the engine in memory
    Units,
    /// AddressSanitizer on the daemon in namespaces, with its rings and devices
    Gateway,
    /// Valgrind on a few unit tests. It needs no build, and knows what system calls read and write
    Memcheck,
}

/// Together these cover the daemon's packet I/O: XDP, AF_XDP, TUN and UDP.
const SCENARIOS: &[&str] = &[
    "protocol::interop::",
    "forwarding::offloads::",
    "forwarding::jumbo_frames::",
];
/// The cipher's kernels, frames, checksums, and batches of datagrams.
const QUICK: &[&str] = &["the_kernels_alone", "pool::", "checksum::", "udp::tests::"];

pub fn run(Options { check, filter }: Options) -> Result<()> {
    let filter_or = |default: &[&str]| match &filter[..] {
        [] => default.iter().map(|&it| it.to_owned()).collect(),
        _ => filter.clone(),
    };
    match check {
        Check::Units => address_sanitizer("--lib --test engine", &filter),
        Check::Gateway => {
            test::install_tools()?;
            address_sanitizer("--test gateway", &filter_or(SCENARIOS))
        }
        Check::Memcheck => memcheck(&filter_or(QUICK)),
    }
}

fn address_sanitizer(targets: &str, filter: &[String]) -> Result<()> {
    packages::install(&[packages::TESTBED])?;
    let mut tests = cargo_as_root(&format!("{} --no-fail-fast {targets} --", instrument::TEST))?;
    // A UMEM is leaked on purpose if one of its frames is lost.
    tests.env("ASAN_OPTIONS", "detect_leaks=0");
    run_matching(instrument::apply(&mut tests)?.args(filter))
}

fn memcheck(filter: &[String]) -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED, packages::VALGRIND])?;
    let binaries = TestBinary::of_libraries()?;
    ensure_each_matches(&binaries, filter)?;
    for tests in binaries {
        if tests.has_match(filter)? {
            let mut valgrind = as_root("valgrind --quiet --error-exitcode=1")?;
            valgrind.arg(tests.path).arg("--quiet").args(filter);
            run_matching(valgrind.current_dir(tests.directory))?;
        }
    }
    Ok(())
}

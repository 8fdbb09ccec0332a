//! `cargo xtask`: set-up, test and benchmark commands. Each first installs what it lacks.

mod aarch64;
mod archive;
mod avx512;
mod bench;
mod bpf_toolchain;
mod cache;
mod clients;
mod command;
mod conda;
mod constant_time;
mod deny;
mod dist;
mod ebpf;
mod fuzz;
mod initramfs;
mod instrument;
mod kernel;
mod miri;
mod packages;
mod peers;
mod sanitize;
mod simulate;
mod soak;
mod test;
mod test_binary;
mod upgrade;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::bpf_toolchain::BpfToolchain;
use crate::command::{Run, cargo_as_root};

/// Set-up, test and benchmark commands. Each first installs what it lacks: Debian packages with
/// apt-get, and other tools into ${XDG_CACHE_HOME:-~/.cache}/tightwire.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what `demo`, `test` and `ebpf` need
    Setup {
        /// Also install wireguard-go, boringtun, GotaTun and OpenVPN, for `bench`
        #[arg(long)]
        peers: bool,
    },
    /// Rebuild the checked-in XDP object
    Ebpf {
        /// Change nothing, and fail if the object is stale
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt, cargo-deny, `cargo check` and clippy, and check that the XDP object is current
    Lint,
    /// Run all tests as root and the guest's quick suite, and the lints beside them
    Test {
        /// Filters and options for the test binaries; with any, the lints are skipped
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Run a network of gateways under faults, on simulated time
    Simulate(simulate::Options),
    /// Put a gateway through traffic, rekeys, reloads and link flaps, and check that nothing grows
    Soak {
        /// With 10 or more, the test also checks that expired keys have left the gateway's memory
        #[arg(long, default_value_t = 20)]
        minutes: u32,
    },
    /// Build release 0.1.0 from the history, and upgrade a gateway that runs it
    Upgrade,
    /// Check the dependencies' licences and sources, and that none is an async runtime
    Deny,
    /// Fuzz the parsers and the cipher with libFuzzer
    Fuzz(fuzz::Options),
    /// Check that no branch or address in the cipher depends on a secret
    ConstantTime {
        /// The cargo profile; `release` is what users run, and `test` needs no build of its own
        #[arg(long, default_value = "release")]
        profile: String,
    },
    /// Run the tests of unsafe code under a sanitizer
    Sanitize(sanitize::Options),
    /// Run the tests of the cipher's kernels and of the frames in Miri
    Miri {
        /// Filters and options for the test binaries
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Build a Debian package or a container image, or check the ways of installing
    Dist(dist::Options),
    /// Run tests in a QEMU guest, on zero-copy NICs and against kernel WireGuard
    Vm(vm::Options),
    /// Run the cipher's tests on an emulated CPU with AVX-512
    Avx512 {
        /// The cargo profile; `test` has overflow checks, and `release` is what users run
        #[arg(long, default_value = "test")]
        profile: String,
        /// Filters and options for the test binary
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Run the unit tests on an emulated aarch64 CPU
    Aarch64 {
        /// Filters and options for the test binaries
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        filter: Vec<String>,
    },
    /// Check the cipher's NEON back end on an emulated aarch64 CPU
    Neon { check: aarch64::neon::Check },
    /// Send traffic through two gateways in throw-away namespaces, as root
    Demo {
        /// Options for `tightwire demo`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the performance study or parts of it, a benchmark (`cipher`, `engine`, `xdp`, `restart`),
    /// `all` of those, or count a guest's `instructions` for each packet
    #[command(disable_help_flag = true)]
    Bench {
        /// What to run, and its options; `--help` lists the study's, or those of a benchmark before it
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup { peers } => setup(peers),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Lint => test::lint(),
        Task::Test { filter } => test::run(&filter),
        Task::Simulate(options) => simulate::run(options),
        Task::Soak { minutes } => soak::run(minutes),
        Task::Upgrade => upgrade::run(),
        Task::Deny => deny::run(),
        Task::Fuzz(options) => fuzz::run(options),
        Task::ConstantTime { profile } => constant_time::run(&profile),
        Task::Sanitize(options) => sanitize::run(options),
        Task::Miri { filter } => miri::run(&filter),
        Task::Dist(options) => dist::run(options),
        Task::Vm(options) => vm::run(options),
        Task::Avx512 { profile, filter } => avx512::run(&profile, &filter),
        Task::Aarch64 { filter } => aarch64::run(&filter),
        Task::Neon { check } => aarch64::neon::run(check),
        Task::Demo { arguments } => demo(&arguments),
        Task::Bench { arguments } => bench::run(&arguments),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            let failed = error.downcast_ref::<vm::Failed>();
            failed.map_or(ExitCode::FAILURE, |failed| failed.0.into())
        }
    }
}

fn setup(with_peers: bool) -> Result<()> {
    test::install_tools()?;
    test::install_linters()?;
    deny::install()?;
    BpfToolchain::install()?;
    if with_peers {
        peers::install()?;
    }
    Ok(())
}

fn demo(arguments: &[String]) -> Result<()> {
    packages::install(&[packages::BUILD, packages::TESTBED])?;
    cargo_as_root("run --release --locked --package tightwire -- demo")?
        .args(arguments)
        .run()
}

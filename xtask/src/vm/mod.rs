//! Runs tests in a QEMU guest, which has what a build machine lacks: NICs with zero-copy, kernel
//! WireGuard, netem, and any kernel or CPU. The guest needs no KVM, and its timings mean nothing.

mod cables;
mod guest;
mod machine;
mod qemu;
mod selection;
mod shares;
mod suites;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;

pub use guest::Failed;
use guest::{Job, quote};
use machine::Machine;
use selection::Selection;
pub use suites::Suite;

use crate::command::cargo;
use crate::test_binary::TestBinary;
use crate::{packages, test};

/// The tests run one at a time, since they share the NICs. Stable Rust's test harness takes
/// [`REPORT_TIME`] only under `RUSTC_BOOTSTRAP`.
const ENVIRONMENT: &str = "RUST_TEST_THREADS=1 TERM=dumb RUSTC_BOOTSTRAP=1";
const REPORT_TIME: &str = "-Zunstable-options --report-time";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    machine: Machine,
    /// Run a fixed choice of machines and tests instead
    #[arg(long, value_enum, conflicts_with_all = ["Machine", "shell", "filter"])]
    suite: Option<Suite>,
    /// Run every test that uses the kernel's networking, as for trying another kernel
    #[arg(long, conflicts_with_all = ["suite", "shell"])]
    kernel_tests: bool,
    /// Open a shell in the guest instead
    #[arg(long, conflicts_with_all = ["minutes", "filter"])]
    shell: bool,
    /// End a guest that takes longer, and show its console
    #[arg(long, default_value_t = 240, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
    /// Filters and options for all test binaries [default: the tests that need the guest]
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filter: Vec<String>,
}

/// The kernel and QEMU come from Debian's archive, and the guest runs this machine's programs.
pub fn is_supported() -> bool {
    cfg!(target_arch = "x86_64") && packages::is_debian()
}

pub fn run(options: Options) -> Result<()> {
    let Options {
        machine,
        minutes,
        filter,
        ..
    } = &options;
    ensure!(is_supported(), "this command needs Debian on x86-64");
    if let Some(suite) = options.suite {
        return suite.run(*minutes);
    }
    let binaries = build()?;
    if options.shell {
        return guest::run(machine, &Job::Shell);
    }
    let filter = filter.join(" ");
    let selection = match (options.kernel_tests, filter.is_empty()) {
        (true, _) => Selection::KernelDependent(&filter),
        (false, true) => Selection::Default,
        (false, false) => Selection::Matching(&filter),
    };
    run_tests(machine, &binaries, selection, *minutes)
}

/// Runs a program of the workspace on the default machine. `words` is the program and its
/// arguments.
pub fn run_program(words: &[&Path], minutes: u32) -> Result<()> {
    ensure!(is_supported(), "this command needs Debian on x86-64");
    packages::install(&[packages::TESTBED, &["procps"]])?;
    let words = Vec::from_iter(words.iter().map(|word| quote(word.to_string_lossy())));
    guest::run(&Machine::of("")?, &Job::Batch(words.join(" "), minutes))
}

/// Runs benches/instructions, whose path and options are `benchmark`, on a guest with one CPU.
pub fn count_instructions(benchmark: Vec<OsString>, minutes: u32) -> Result<()> {
    let job = Job::CountInstructions(benchmark, minutes);
    guest::run(&Machine::of("--cpus 1")?, &job)
}

/// `--test *` also builds the targets with `test = false`, which run only in a guest.
fn build() -> Result<Vec<TestBinary>> {
    test::install_tools()?;
    TestBinary::build(&mut cargo("test --workspace --locked --lib --test *"))
}

fn run_tests(
    machine: &Machine,
    binaries: &[TestBinary],
    selection: Selection,
    minutes: u32,
) -> Result<()> {
    selection.check(binaries)?;
    let mut runs = String::new();
    for binary in binaries {
        if let Some(arguments) = selection.arguments_for(binary)
            && binary.has_match(&arguments)?
        {
            let arguments = Vec::from_iter(arguments.iter().map(quote)).join(" ");
            let [directory, path] =
                [&binary.directory, &binary.path].map(|path| quote(path.to_string_lossy()));
            runs += &format!("cd {directory} && {path} {REPORT_TIME} {arguments} || status=$?\n");
        }
    }
    ensure!(!runs.is_empty(), "no test matches");
    let script = format!("export {ENVIRONMENT}\nstatus=0\n{runs}exit $status");
    guest::run(machine, &Job::Batch(script, minutes))
}

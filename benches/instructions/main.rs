//! Counts the instructions that a whole machine executes for each packet, with Tightwire and with
//! kernel WireGuard.
//!
//! ```text
//! near host ---- tap ---- gateway ---- tap ---- far gateway ---- far host
//!                       (QEMU guest)
//! ```
//!
//! Only the gateway is in the guest, so QEMU's count includes its interrupts, driver, XDP program,
//! system calls and cipher, and nothing else. The count hardly depends on the host's speed or load.

mod flow;
mod guest;
mod profile;
mod setup;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use tightwire_benches::{Progress, exit_code, markdown, name_of, selected};

use flow::{Direction, Flow, Traffic};
use guest::{Guest, Nic};
use profile::Profile;
use setup::{Contender, Network, Rules, Scenario, Setup, Xdp};

/// Counts a whole guest's instructions for each packet, with Tightwire and with kernel WireGuard.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench instructions")]
struct Options {
    /// Measure only UDP, and only without rules
    #[arg(long, conflicts_with_all = ["rules", "traffic"])]
    short: bool,
    /// Measure only on these NICs [default: all]
    #[arg(long, value_delimiter = ',')]
    nic: Vec<Nic>,
    /// Measure only with these firewall rules [default: all]
    #[arg(long, value_delimiter = ',')]
    rules: Vec<Rules>,
    /// Measure only with these values of `xdp` on the plain NIC [default: all]
    #[arg(long, value_delimiter = ',')]
    xdp: Vec<Xdp>,
    /// Measure only this traffic [default: all]
    #[arg(long, value_delimiter = ',')]
    traffic: Vec<Traffic>,
    /// Measure only these directions [default: all]
    #[arg(long, value_delimiter = ',')]
    direction: Vec<Direction>,
    /// Leave out kernel WireGuard
    #[arg(long)]
    no_kernel: bool,
    /// Also print each case's instructions by function and by component
    #[arg(long)]
    profile: bool,
    /// The Tightwire binary to measure [default: a release build of this checkout]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Another Tightwire binary to compare with, such as an older commit's; may be repeated
    #[arg(long, value_name = "PATH")]
    against: Vec<PathBuf>,
    /// From xtask: the directory that the guest mounts as /results.
    #[arg(long, hide = true, default_value = ".")]
    shared: PathBuf,
    /// From xtask: the command that boots the guest, without NICs.
    #[arg(last = true, hide = true)]
    qemu: Vec<OsString>,
}

fn main() -> ExitCode {
    exit_code(run(Options::parse()))
}

fn run(mut options: Options) -> Result<()> {
    if options.short {
        options.rules = vec![Rules::None];
        options.traffic = vec![Traffic::Udp64, Traffic::Udp1434];
    }
    let mut columns = Vec::new();
    for direction in selected(&options.direction) {
        for traffic in selected(&options.traffic) {
            let heading = format!("{} {}", name_of(direction), name_of(traffic));
            columns.push((heading, direction, traffic));
        }
    }
    let binary = (options.binary.as_ref()).context("run `cargo xtask bench instructions`")?;
    let binaries = Vec::from_iter([binary].into_iter().chain(&options.against));
    let mut guest = Guest::boot(&options.qemu, &options.shared, &binaries)?;
    let zero_copy = Network::new(&guest, Nic::ZeroCopy)?;
    let networks = [zero_copy, Network::new(&guest, Nic::Plain)?];

    let scenarios = options.scenarios();
    let mut progress = Progress::new("Counting", scenarios.len() * columns.len());
    let (mut rows, mut profiles) = (Vec::new(), Vec::new());
    for scenario in scenarios {
        let name = options.label(scenario).join(", ");
        let network = &networks[scenario.nic as usize];
        let mut setup = Setup::start(&mut guest, network, scenario, binary)
            .with_context(|| format!("cannot start {name}"))?;
        let mut counts = Vec::new();
        for (heading, direction, traffic) in &columns {
            let case = format!("{name}, {heading}");
            progress.step(&case);
            let mut measure = || {
                let mut flow = Flow::open(&mut setup, *direction, *traffic)?;
                let count = flow.count_instructions()?;
                if options.profile {
                    profiles.push((case.clone(), Profile::record(&mut flow, count)?));
                }
                flow.check_path().map(|()| count)
            };
            let count = measure();
            counts.push(count.with_context(|| format!("cannot measure {case}{}", setup.report()))?);
        }
        setup.stop()?;
        rows.push((scenario, counts));
    }
    drop(progress);

    profile::print(&profiles);
    let release = guest.run("uname -r")?;
    println!("\nInstructions per packet on Linux {}.", release.trim());
    println!("In brackets is the kernel's count over Tightwire's.\n");
    let headings = columns.into_iter().map(|column| column.0);
    print!("{}", options.table(headings, &rows));
    guest.shut_down()
}

impl Options {
    /// The table's rows. Each row follows the rows that it is compared with.
    fn scenarios(&self) -> Vec<Scenario> {
        let mut scenarios = Vec::new();
        for nic in selected(&self.nic) {
            let mut contenders = Vec::from_iter((!self.no_kernel).then_some(Contender::Kernel));
            let settings = match nic {
                Nic::ZeroCopy => vec![Xdp::Auto],
                Nic::Plain => selected(&self.xdp),
            };
            for xdp in settings {
                let binaries = 0..=self.against.len();
                contenders.extend(binaries.map(|binary| Contender::Tightwire { binary, xdp }));
            }
            for rules in selected(&self.rules) {
                scenarios.extend(contenders.iter().map(|&contender| Scenario {
                    nic,
                    rules,
                    contender,
                }));
            }
        }
        scenarios
    }

    /// The first two cells of a row.
    fn label(&self, scenario: Scenario) -> [String; 2] {
        let has_rules = scenario.rules != Rules::None;
        let nic = name_of(scenario.nic) + if has_rules { ", rules" } else { "" };
        let contender = match scenario.contender {
            Contender::Kernel => "kernel WireGuard".into(),
            Contender::Tightwire { binary: 0, xdp } => format!("Tightwire, {}", name_of(xdp)),
            Contender::Tightwire { binary, xdp } => {
                format!("{}, {}", self.against[binary - 1].display(), name_of(xdp))
            }
        };
        [nic, contender]
    }

    fn table(
        &self,
        headings: impl Iterator<Item = String>,
        rows: &[(Scenario, Vec<f64>)],
    ) -> String {
        let label = ["NIC", "Contender"].map(String::from);
        let mut lines = vec![Vec::from_iter(label.into_iter().chain(headings))];
        let (mut kernel, mut ours): (&[f64], &[f64]) = (&[], &[]);
        for (scenario, counts) in rows {
            let cell =
                |(column, count): (usize, f64)| match (scenario.contender, kernel.get(column)) {
                    (Contender::Kernel, _) | (_, None) => format!("{count:.0}"),
                    (_, Some(kernel)) => format!("{count:.0} ({:.2})", kernel / count),
                };
            let cells = counts.iter().copied().enumerate().map(cell);
            lines.push(self.label(*scenario).into_iter().chain(cells).collect());
            let is_without_rules = |other: &Scenario| {
                let Scenario { nic, contender, .. } = *scenario;
                (other.nic, other.contender, other.rules) == (nic, contender, Rules::None)
            };
            let without_rules = rows.iter().find(|row| is_without_rules(&row.0));
            match scenario.contender {
                Contender::Kernel => kernel = counts,
                Contender::Tightwire { binary: 0, .. } => {
                    ours = counts;
                    if let (Rules::Nat, Some((_, other))) = (scenario.rules, without_rules) {
                        lines.push(changes("against Tightwire without rules", ours, other));
                    }
                }
                Contender::Tightwire { .. } => {
                    lines.push(changes("Tightwire against that binary", ours, counts));
                }
            }
        }
        markdown(&lines)
    }
}

/// A row that says by how much our counts exceed the others.
fn changes(label: &str, ours: &[f64], others: &[f64]) -> Vec<String> {
    let ratios = ours.iter().zip(others).map(|(ours, other)| ours / other);
    let changes = ratios.map(|ratio| format!("{:+.1}%", (ratio - 1.0) * 100.0));
    ["".into(), label.into()]
        .into_iter()
        .chain(changes)
        .collect()
}

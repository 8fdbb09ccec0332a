//! Runs the tests in modules named `fuzz` under libFuzzer and AddressSanitizer.

use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::command::{Run, cargo, command, target_directory};
use crate::instrument;
use crate::test_binary::TestBinary;

/// `tightwire-fuzz` watches for hangs itself.
const LIMITS: &str = "-max_len=4096\n-rss_limit_mb=2048\n-timeout=0";

#[derive(Args)]
pub struct Options {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long to fuzz each target
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Only run the target on this input, such as one that has failed
    #[arg(long, value_name = "FILE", requires = "targets")]
    replay: Option<PathBuf>,
}

struct Target {
    program: PathBuf,
    test: String,
}

pub fn run(options: Options) -> Result<()> {
    let mut targets = build()?;
    let known = Vec::from_iter(targets.iter().map(Target::name));
    for wanted in &options.targets {
        ensure!(
            known.contains(&wanted.as_str()),
            "there is no target {wanted:?}; use one of {}",
            known.join(", ")
        );
    }
    let is_wanted = |name: &str| options.targets.iter().any(|it| it == name);
    targets.retain(|it| options.targets.is_empty() || is_wanted(it.name()));
    let (root, mut failed) = (target_directory()?.join("fuzz"), Vec::new());
    for target in &targets {
        let directory = root.join(target.name());
        fs::create_dir_all(&directory)?;
        if let Some(input) = &options.replay {
            let input = path::absolute(input)?.display().to_string();
            target.command(&directory, &input).run()?;
            continue;
        }
        match target.fuzz(&directory, options.seconds) {
            Ok(figures) => println!("{}: {figures}", target.name()),
            Err(error) => {
                eprintln!("{}: {error:#}", target.name());
                failed.push(target.name());
            }
        }
    }
    ensure!(
        failed.is_empty(),
        "failed: {}; the logs and inputs are below {}, and --replay runs one again",
        failed.join(", "),
        root.display()
    );
    Ok(())
}

fn build() -> Result<Vec<Target>> {
    let mut build = cargo(instrument::TEST);
    let mut targets = Vec::new();
    for binary in TestBinary::build(instrument::apply(build.arg("--lib"))?)? {
        for test in binary.matches(&["fuzz::".into()])? {
            let program = binary.path.clone();
            targets.push(Target { program, test });
        }
    }
    Ok(targets)
}

impl Target {
    fn name(&self) -> &str {
        self.test.rsplit("::").next().unwrap_or(&self.test)
    }

    /// `arguments` holds libFuzzer's arguments, one on each line.
    fn command(&self, directory: &Path, arguments: &str) -> Command {
        let mut test = command(&self.program, "--nocapture --exact");
        test.env("TIGHTWIRE_LIBFUZZER", format!("{LIMITS}\n{arguments}"));
        test.arg(&self.test).current_dir(directory);
        test
    }

    /// The corpus stays for the next run.
    fn fuzz(&self, directory: &Path, seconds: u32) -> Result<String> {
        let log = directory.join("log");
        let status = (self.command(directory, &format!("-max_total_time={seconds}\ncorpus")))
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log)?)
            .status()?;
        let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        // libFuzzer numbers its lines of progress.
        let ends = log.rmatch_indices("\n#").map(|(at, _)| &log[at + 2..]);
        let mut ends = ends.filter(|end| end.starts_with(|it: char| it.is_ascii_digit()));
        let end = ends.next().unwrap_or(&log);
        ensure!(status.success(), "{status}\n{end}");
        figures(end).context("libFuzzer gave no figures")
    }
}

fn figures(last_line: &str) -> Option<String> {
    match Vec::from_iter(last_line.split_whitespace())[..] {
        [inputs, "DONE", "cov:", edges, ..] => Some(format!("{inputs} inputs, {edges} edges")),
        _ => None,
    }
}

//! Test binaries, for running elsewhere than under cargo.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::command::{Run, cargo, command};

pub struct TestBinary {
    pub path: PathBuf,
    /// The name of its cargo target.
    pub target: String,
    /// Its package's directory, in which cargo would run it.
    pub directory: PathBuf,
}

impl TestBinary {
    /// `cargo_test` is a `cargo test` with the targets to build.
    pub fn build(cargo_test: &mut Command) -> Result<Vec<Self>> {
        let messages = cargo_test
            .args(["--no-run", "--message-format=json-render-diagnostics"])
            .stderr(Stdio::inherit())
            .read()?;
        let binary = |line| {
            let message: Value = serde_json::from_str(line).ok()?;
            let manifest = Path::new(message["manifest_path"].as_str()?);
            (message["profile"]["test"] == true).then_some(Self {
                path: message["executable"].as_str()?.into(),
                target: message["target"]["name"].as_str()?.into(),
                directory: manifest.parent()?.into(),
            })
        };
        let mut binaries: Vec<_> = messages.lines().filter_map(binary).collect();
        binaries.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(binaries)
    }

    /// The unit tests of the workspace's libraries, as `cargo xtask test` has built them.
    pub fn of_libraries() -> Result<Vec<Self>> {
        Self::build(&mut cargo("test --locked --workspace --lib"))
    }

    pub fn of_cipher(profile: &str) -> Result<Self> {
        let alone = "test --locked -p tightwire-crypto --lib --profile";
        let built = match profile {
            "test" => Self::of_libraries()?,
            _ => Self::build(cargo(alone).arg(profile))?,
        };
        let tests = (built.into_iter()).find(|it| it.directory.ends_with("crypto"));
        tests.context("cargo built no test binary")
    }

    pub fn has_match(&self, filter: &[String]) -> Result<bool> {
        Ok(!self.matches(filter)?.is_empty())
    }

    /// The names of the tests that match.
    pub fn matches(&self, filter: &[String]) -> Result<Vec<String>> {
        let listing = command(&self.path, "--list").args(filter).read()?;
        let names = listing.lines().filter_map(|it| it.strip_suffix(": test"));
        Ok(names.map(str::to_owned).collect())
    }
}

/// Runs tests, and fails also if none has matched, as after a renaming.
pub fn run_matching(tests: &mut Command) -> Result<()> {
    let program = tests.get_program().display().to_string();
    let child = tests.stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {program}"))?;
    let mut has_match = false;
    for line in BufReader::new(child.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        has_match |= line.starts_with("test result: ok.") && !line.contains("ok. 0 passed");
    }
    let status = child.wait()?;
    ensure!(status.success(), "the tests failed ({status})");
    ensure!(has_match, "no test matches");
    Ok(())
}

/// A test that is renamed must not drop out of a suite unnoticed.
pub fn ensure_each_matches(binaries: &[TestBinary], filter: &[String]) -> Result<()> {
    for name in filter
        .chunks(1)
        .take_while(|word| !word[0].starts_with("--"))
    {
        let mut matches = binaries.iter().map(|binary| binary.has_match(name));
        let is_found = matches.any(|has_match| has_match.unwrap_or(false));
        ensure!(is_found, "no test matches {}; correct the filter", name[0]);
    }
    Ok(())
}

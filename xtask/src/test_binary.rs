//! Test binaries, for running elsewhere than under cargo.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::Value;

use crate::command::{Run, command};

pub struct TestBinary {
    pub path: PathBuf,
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
                directory: manifest.parent()?.into(),
            })
        };
        let mut binaries: Vec<_> = messages.lines().filter_map(binary).collect();
        binaries.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(binaries)
    }

    pub fn has_match(&self, filter: &[String]) -> Result<bool> {
        let listing = command(&self.path, "--list").args(filter).read()?;
        Ok(listing.lines().any(|line| line.ends_with(": test")))
    }
}

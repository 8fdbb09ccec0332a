//! Runs other programs, without a shell.

use std::env;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

use crate::cache;

/// The workspace's root.
pub fn workspace() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let mut root = PathBuf::from(xtask);
    root.pop();
    root
}

/// Where cargo builds.
pub fn target_directory() -> Result<PathBuf> {
    let metadata = cargo("metadata --no-deps --format-version 1").read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let directory = metadata["target_directory"].as_str();
    Ok(directory.context("cargo names no target directory")?.into())
}

/// A command that starts in the workspace's root. `words` is split at spaces, so paths and other
/// people's text go in through [`Command::arg`].
pub fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command.current_dir(workspace());
    // These variables describe xtask itself. Build scripts that watch them would run again whenever
    // calls of cargo alternate between xtask and the user.
    remove_variables(&mut command, "CARGO_PKG_");
    remove_variables(&mut command, "CARGO_MANIFEST_");
    command
}

pub fn remove_variables(command: &mut Command, prefix: &str) {
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
            command.env_remove(name);
        }
    }
}

pub fn cargo(words: &str) -> Command {
    command("cargo", words)
}

/// A cargo that builds as the user, and runs what it has built as root, with the cache's programs
/// at the end of its PATH.
pub fn cargo_as_root(words: &str) -> Result<Command> {
    let sudo = needs_sudo()?.then_some(["sudo", "--preserve-env"]);
    let bin = cache::bin()?.display().to_string();
    // The shell extends PATH after sudo, which sets a PATH of its own.
    let shell = ["sh", "-c", r#"PATH="$PATH:$0" exec "$@""#, &bin];
    let runner = Vec::from_iter(sudo.into_iter().flatten().chain(shell));
    let runner = serde_json::to_string(&runner)?;
    let mut cargo = cargo("--config");
    cargo.arg(format!("target.'cfg(all())'.runner = {runner}"));
    cargo.args(words.split_whitespace());
    Ok(cargo)
}

pub fn as_root(words: &str) -> Result<Command> {
    let launcher = if needs_sudo()? { "sudo" } else { "env" };
    Ok(command(launcher, words))
}

fn needs_sudo() -> Result<bool> {
    let process = std::fs::metadata("/proc/self").context("this command needs Linux")?;
    let is_root = process.uid() == 0;
    ensure!(
        is_root || is_installed("sudo"),
        "this command needs root; run it as root, or install sudo"
    );
    Ok(!is_root)
}

pub fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

pub trait Run {
    /// Shows the command and runs it on our terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs the command and returns its output, trimmed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let line = describe(self);
        eprintln!("$ {line}");
        let status = self.status().map_err(|error| cannot_start(self, error))?;
        ensure!(status.success(), "`{line}` failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.map_err(|error| cannot_start(self, error))?;
        ensure!(
            output.status.success(),
            "`{}` failed ({}): {}",
            describe(self),
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    let words: Vec<_> = words.map(OsStr::to_string_lossy).collect();
    words.join(" ")
}

fn cannot_start(command: &Command, error: std::io::Error) -> anyhow::Error {
    let program = command.get_program().display();
    match error.kind() {
        ErrorKind::NotFound => anyhow!("{program} is not in PATH; install it"),
        _ => anyhow!("cannot start {program}: {error}"),
    }
}

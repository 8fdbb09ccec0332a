//! Describes the machine and its processes.

use std::fs;

use anyhow::{Context, Result};
pub use tightwire_testbed::machine::*;

/// A process's resident bytes, without file-backed pages.
pub fn own_memory(process: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let kib = |name| -> Option<u64> {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse().ok()
    };
    let anonymous = kib("RssAnon:").context("the process has no resident size")?;
    Ok((anonymous + kib("HugetlbPages:").unwrap_or(0)) << 10)
}

/// The kernel's mitigation for each vulnerability of this CPU, in one line.
pub fn mitigations() -> String {
    let Ok(vulnerabilities) = fs::read_dir("/sys/devices/system/cpu/vulnerabilities") else {
        return "unknown".into();
    };
    let describe = |entry: fs::DirEntry| {
        let state = fs::read_to_string(entry.path()).ok()?;
        let state = state.trim().trim_start_matches("Mitigation: ");
        (state != "Not affected").then(|| format!("{} ({state})", entry.file_name().display()))
    };
    let mut lines: Vec<_> = vulnerabilities.flatten().filter_map(describe).collect();
    lines.sort();
    match lines.is_empty() {
        true => "none needed".into(),
        false => lines.join(", "),
    }
}

//! Describes the machine that a figure was measured on.

use std::fs;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that this thread may use.
pub fn cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .collect())
}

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

/// The CPU's name, the number of usable CPUs and the kernel's version, in one line.
pub fn describe() -> Result<String> {
    let info = fs::read_to_string("/proc/cpuinfo")?;
    let field = |name: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find_map(|(key, value)| (key.trim() == name).then(|| value.trim()))
    };
    let mut model = String::from(field("model name").unwrap_or(std::env::consts::ARCH));
    // A hypervisor often gives a name as vague as "AMD EPYC".
    if let Some((family, number)) = field("cpu family").zip(field("model")) {
        model += &format!(" (family {family}, model {number})");
    }
    let count = cpus()?.len();
    let plural = if count == 1 { "" } else { "s" };
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!(
        "{model}, {count} CPU{plural}, Linux {}",
        kernel.trim()
    ))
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

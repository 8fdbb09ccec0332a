//! Describes the machine that a figure was measured on.

use std::fs;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that this thread may use.
pub fn cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .collect())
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

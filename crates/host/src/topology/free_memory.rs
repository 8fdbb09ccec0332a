//! How much more memory this process can take before an allocation fails or Linux kills it.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::SysRoot;

/// Returns the bytes left under the tightest of the machine's, the cgroups' and the rlimits.
pub fn free_memory(root: &SysRoot) -> usize {
    let below_limit = |(resource, used)| {
        let limit = usize::try_from(getrlimit(resource).current?).ok()?;
        Some(limit.saturating_sub(number(root, "proc/self/status", used)? << 10))
    };
    let own = [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")].map(below_limit);
    let machine = number(root, "proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    let all = own.into_iter().chain([machine, in_cgroups(root)]);
    all.flatten().min().unwrap_or(usize::MAX)
}

/// The limits of a cgroup's ancestors apply too. Page cache is reclaimable, and counts as free.
fn in_cgroups(root: &SysRoot) -> Option<usize> {
    let memberships: String = root.read("proc/self/cgroup")?;
    let free = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, limit, usage, stat) = match controllers {
            "" => ("", "max", "current", ""),
            "memory" => ("/memory", "limit_in_bytes", "usage_in_bytes", "total_"),
            _ => return None,
        };
        let in_group = |group: &Path| {
            let file = |name| format!("sys/fs/cgroup{mount}{}/memory.{name}", group.display());
            let (limit, usage): (usize, usize) = (root.read(file(limit))?, root.read(file(usage))?);
            let cache = ["active_file", "inactive_file"]
                .map(|list| number(root, &file("stat"), &format!("{stat}{list}")).unwrap_or(0));
            Some(limit.saturating_sub(usage.saturating_sub(cache.iter().sum())))
        };
        Path::new(group).ancestors().filter_map(in_group).min()
    };
    memberships.lines().filter_map(free).min()
}

/// Reads a value from a file with lines such as `MemAvailable:  1024 kB`.
fn number(root: &SysRoot, file: &str, name: &str) -> Option<usize> {
    let text: String = root.read(file)?;
    let mut words = text.split_whitespace().skip_while(|&word| word != name);
    words.nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::super::root::Fake;
    use super::*;

    #[test]
    fn the_tightest_limit_counts_and_page_cache_is_free() {
        let fake = Fake::new();
        assert_eq!(free_memory(&fake.root()), usize::MAX);
        fake.write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:    8 kB");
        fake.write("proc/self/cgroup", "4:memory:/old\n0::/slice/unit");
        for (group, limit) in [("slice", "max"), ("slice/unit", "max")] {
            fake.write(format!("sys/fs/cgroup/{group}/memory.max"), limit);
            fake.write(format!("sys/fs/cgroup/{group}/memory.current"), 3000);
        }
        assert_eq!(free_memory(&fake.root()), 8192);
        fake.write("sys/fs/cgroup/slice/memory.max", 5000);
        fake.write(
            "sys/fs/cgroup/slice/memory.stat",
            "inactive_file 30\nactive_file 4",
        );
        assert_eq!(free_memory(&fake.root()), 2034);
        fake.write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", 900);
        fake.write("sys/fs/cgroup/memory/old/memory.usage_in_bytes", 800);
        assert_eq!(free_memory(&fake.root()), 100);
    }
}

//! NUMA policy and huge pages, for the memory of a UMEM.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::ptr::{self, NonNull};

use super::SysRoot;

// From `linux/mempolicy.h`.
const MPOL_F_NODE: c_ulong = 1 << 0;
const MPOL_F_ADDR: c_ulong = 1 << 1;
/// The largest `MAX_NUMNODES` that Linux can be built with.
const MAX_NUMNODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

/// xsk-rs maps only huge pages of the default size, and a page of 1 GiB would be almost empty.
const HUGE_PAGE_KIB: usize = 2048;
pub const HUGE_PAGE: usize = HUGE_PAGE_KIB << 10;

/// While this value lives, the thread's new memory comes from one node if that node has any free.
pub struct Preference(());

impl Preference {
    /// Returns `None` if Linux refuses, or if the user has set a policy, as with `numactl`.
    pub fn for_node(node: usize) -> Option<Self> {
        let mut nodes = [0; MAX_NUMNODES / WORD];
        *nodes.get_mut(node / WORD)? = 1 << (node % WORD);
        let is_ours_to_set = get_policy(ptr::null(), 0) == Some(libc::MPOL_DEFAULT);
        (is_ours_to_set && set_policy(libc::MPOL_PREFERRED, &nodes)).then(|| Self(()))
    }
}

impl Drop for Preference {
    fn drop(&mut self) {
        set_policy(libc::MPOL_DEFAULT, &[0; _]);
    }
}

/// Returns the NUMA node that holds the page at this address.
pub fn node_of(address: NonNull<u8>) -> Option<usize> {
    let node = get_policy(address.as_ptr(), MPOL_F_NODE | MPOL_F_ADDR)?;
    node.try_into().ok()
}

fn set_policy(mode: c_int, nodes: &[c_ulong; MAX_NUMNODES / WORD]) -> bool {
    // SAFETY: the kernel reads `maxnode - 1` bits, which is exactly `nodes`.
    unsafe {
        libc::syscall(
            libc::SYS_set_mempolicy,
            mode,
            nodes.as_ptr(),
            MAX_NUMNODES + 1,
        ) == 0
    }
}

fn get_policy(address: *const u8, flags: c_ulong) -> Option<c_int> {
    let (mut reply, no_nodes): (c_int, _) = (0, ptr::null_mut::<c_ulong>());
    // SAFETY: the kernel writes only `reply`, and checks the address.
    let result = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut reply,
            no_nodes,
            0usize,
            address,
            flags,
        )
    };
    (result == 0).then_some(reply)
}

/// The huge pages of size [`HUGE_PAGE`] that the administrator has reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HugePages {
    pub total: usize,
    pub free: usize,
}

impl HugePages {
    /// Counts the pages of one node, or of all nodes.
    pub fn count(root: &SysRoot, node: Option<usize>) -> Self {
        if !Self::are_default(root) {
            return Self::default();
        }
        let read = |kind| root.read(format_args!("{}/{kind}_hugepages", Self::folder(node)));
        let [total, free] = ["nr", "free"].map(|kind| read(kind).unwrap_or(0));
        Self { total, free }
    }

    /// Whether the system's default huge page size is [`HUGE_PAGE`]. Otherwise none can be used.
    pub fn are_default(root: &SysRoot) -> bool {
        let info: String = root.read("proc/meminfo").unwrap_or_default();
        let size = info.lines().find_map(|it| it.strip_prefix("Hugepagesize:"));
        size.map(str::trim) == Some(&format!("{HUGE_PAGE_KIB} kB"))
    }

    /// The sysfs folder of these pages, relative to the [`SysRoot`].
    pub fn folder(node: Option<usize>) -> String {
        let owner = match node {
            Some(node) => format!("sys/devices/system/node/node{node}"),
            None => "sys/kernel/mm".into(),
        };
        format!("{owner}/hugepages/hugepages-{HUGE_PAGE_KIB}kB")
    }
}

#[cfg(test)]
mod tests {
    use super::super::root::Fake;
    use super::*;

    #[test]
    fn huge_pages_count_by_node_and_only_in_the_default_size() {
        let fake = Fake::new();
        for (folder, total, free) in [("kernel/mm", 16, 9), ("devices/system/node/node1", 8, 1)] {
            let folder = format!("sys/{folder}/hugepages/hugepages-2048kB");
            fake.write(format!("{folder}/nr_hugepages"), total);
            fake.write(format!("{folder}/free_hugepages"), free);
        }
        let count = |node| {
            let HugePages { total, free } = HugePages::count(&fake.root(), node);
            (total, free)
        };
        fake.write("proc/meminfo", "MemFree: 1 kB\nHugepagesize:       2048 kB");
        assert_eq!(
            [None, Some(0), Some(1)].map(count),
            [(16, 9), (0, 0), (8, 1)]
        );
        fake.write("proc/meminfo", "Hugepagesize:    1048576 kB");
        assert_eq!(count(None), (0, 0));
    }
}

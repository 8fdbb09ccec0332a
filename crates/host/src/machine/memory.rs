//! NUMA nodes and huge pages, for the frames.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::ptr::{self, NonNull};

use super::Root;

// From `linux/mempolicy.h`: `MPOL_F_NODE | MPOL_F_ADDR`.
const NODE_OF_ADDRESS: c_ulong = 0b11;
/// As many as Linux can have.
const NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

/// xsk-rs maps only huge pages of the default size, and one of 1 GiB would be all but empty.
const HUGE_PAGE_KIB: usize = 2048;
pub const HUGE_PAGE: usize = HUGE_PAGE_KIB << 10;

/// While it lasts, this thread's new memory comes from one node, as far as that has any.
pub struct Preference(());

impl Preference {
    /// `None` where Linux refuses, or the user has set a policy, as with `numactl`.
    pub fn for_node(node: usize) -> Option<Self> {
        let mut nodes = [0; NODES / WORD];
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

/// The node that holds the page.
pub fn node_of(address: NonNull<u8>) -> Option<usize> {
    get_policy(address.as_ptr(), NODE_OF_ADDRESS)?
        .try_into()
        .ok()
}

fn set_policy(mode: c_int, nodes: &[c_ulong; NODES / WORD]) -> bool {
    // SAFETY: the kernel reads one bit fewer than it is told, which is all of `nodes`.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, nodes.as_ptr(), NODES + 1) == 0 }
}

fn get_policy(address: *const u8, flags: c_ulong) -> Option<c_int> {
    let (mut answer, no_nodes): (c_int, _) = (0, ptr::null_mut::<c_ulong>());
    // SAFETY: the kernel writes only `answer`, and checks the address.
    let result = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut answer,
            no_nodes,
            0usize,
            address,
            flags,
        )
    };
    (result == 0).then_some(answer)
}

/// Those that the administrator has set aside, of the size [`HUGE_PAGE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HugePages {
    pub total: usize,
    pub free: usize,
}

impl HugePages {
    /// On one node, or on all.
    pub fn count(root: &Root, node: Option<usize>) -> Self {
        if !Self::are_default(root) {
            return Self::default();
        }
        let read = |kind| root.read(format_args!("{}/{kind}_hugepages", Self::folder(node)));
        let [total, free] = ["nr", "free"].map(|kind| read(kind).unwrap_or(0));
        Self { total, free }
    }

    /// Whether the system's default size is ours. Otherwise none can be used.
    pub fn are_default(root: &Root) -> bool {
        let info: String = root.read("proc/meminfo").unwrap_or_default();
        let size = info
            .lines()
            .find_map(|line| line.strip_prefix("Hugepagesize:"));
        size.map(str::trim) == Some(&format!("{HUGE_PAGE_KIB} kB"))
    }

    /// Below the root.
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

//! Refuses a reload or a restart if the process lacks the memory for its peers and prefixes.

use std::sync::Arc;

use ipnet::IpNet;
use tightwire_config::Tunnel;
use tightwire_device::blank_tunnel;
use tightwire_host::topology::{SysRoot, free_memory};

use crate::Failure;

/// An idle peer takes 4 KiB, and hash tables take more while they double.
const PER_NEW_PEER: usize = 6 << 10;
/// A prefix has an owner, an entry in the lanes' table, and a mirrored route and leak guard.
const PER_NEW_PREFIX: usize = 512;
/// Every peer and prefix is compared with the running one, even if it has not changed.
const PER_COMPARISON: usize = 256;

/// A process without peers, while it reads the kernel's BTF to load the XDP program.
const PER_PROCESS: usize = 64 << 20;

pub fn free() -> usize {
    free_memory(&SysRoot::host())
}

/// `changes` has each tunnel's running file and its new one.
pub(super) fn check_room<'a>(
    changes: impl Iterator<Item = (&'a Arc<Tunnel>, &'a Arc<Tunnel>)>,
) -> Result<(), Failure> {
    check(changes.map(|(old, new)| cost(old, new)).sum())
}

/// During a restart, a second process has all the tunnels' peers and prefixes.
pub(super) fn check_room_for_copies<'a>(
    files: impl Iterator<Item = &'a Tunnel>,
) -> Result<(), Failure> {
    let blank = blank_tunnel("");
    check(PER_PROCESS + files.map(|it| cost(&blank, it)).sum::<usize>())
}

fn check(needed: usize) -> Result<(), Failure> {
    let free = free();
    if needed <= free {
        return Ok(());
    }
    let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
    Err(Failure::new(
        format_args!(
            "the peers and prefixes may need {needed} MiB of memory, and {free} MiB are free"
        ),
        "free some memory, raise the limit on memory, or list fewer",
    ))
}

/// A peer that replaces another counts as new, since the lanes free the old one only later.
fn cost(old: &Tunnel, new: &Tunnel) -> usize {
    count_new(keys(old), keys(new)) * PER_NEW_PEER
        + count_new(prefixes(old), prefixes(new)) * PER_NEW_PREFIX
        + (new.peers.len() + prefixes(new).count()) * PER_COMPARISON
}

fn keys(tunnel: &Tunnel) -> impl Iterator<Item = &[u8; 32]> {
    tunnel.peers.iter().map(|it| it.public_key.as_bytes())
}

fn prefixes(tunnel: &Tunnel) -> impl Iterator<Item = &IpNet> {
    let allowed = tunnel.peers.iter().flat_map(|it| &it.allowed_ips);
    allowed
        .chain(&tunnel.addresses)
        .chain(&tunnel.guard_prefixes)
}

/// A sorted list of references takes a fraction of a hash set's memory. The start that both lists
/// share is not even sorted, and after `peer add` that is nearly all.
fn count_new<T: Ord>(old: impl Iterator<Item = T>, new: impl Iterator<Item = T>) -> usize {
    let (mut old, mut new) = (old.peekable(), new.peekable());
    while new.next_if(|it| old.next_if_eq(it).is_some()).is_some() {}
    let mut old = Vec::from_iter(old);
    old.sort_unstable();
    new.filter(|it| old.binary_search(it).is_err()).count()
}

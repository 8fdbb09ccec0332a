//! Refuses a reload whose peers and prefixes the process has no memory for.

use std::sync::Arc;

use tightwire_config::Tunnel;
use tightwire_linux::machine::{Root, free_memory};

use crate::Failure;

/// An idle peer takes 4 KiB, and hash tables take more while they double.
const PER_NEW_PEER: usize = 6 << 10;
/// For its owner, its place in the lanes' table, and its route and guard in the routes' mirror.
const PER_NEW_PREFIX: usize = 512;
/// For comparing a peer or prefix with the running one, whether it has changed or not.
const PER_COMPARISON: usize = 256;

pub(super) fn free() -> usize {
    free_memory(&Root::host())
}

/// `changes` has each tunnel's running file and its new one.
pub(super) fn check_room<'a>(
    changes: impl Iterator<Item = (&'a Arc<Tunnel>, &'a Arc<Tunnel>)>,
) -> Result<(), Failure> {
    let needed: usize = changes.map(|(old, new)| cost(old, new)).sum();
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

fn cost(old: &Tunnel, new: &Tunnel) -> usize {
    let prefixes = |tunnel: &Tunnel| {
        let allowed: usize = tunnel.peers.iter().map(|it| it.allowed_ips.len()).sum();
        allowed + tunnel.addresses.len() + tunnel.guard_prefixes.len()
    };
    new.peers.len().saturating_sub(old.peers.len()) * PER_NEW_PEER
        + prefixes(new).saturating_sub(prefixes(old)) * PER_NEW_PREFIX
        + (new.peers.len() + prefixes(new)) * PER_COMPARISON
}

//! Assigns each allowed IP to one peer.

use std::collections::HashMap;

use ipnet::IpNet;

use super::peers::label;
use crate::draft::{PeerDraft, Placed, TunnelDraft};
use crate::error::Warnings;
use crate::{Error, Format};

/// Removes duplicates and host bits. In a `.conf`, a prefix goes to the last peer that lists it.
pub(super) fn assign(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    let (count, peers) = (tunnel.prefix_count(), &mut tunnel.peers);
    // Maps a prefix to its peer's index and its index in that peer's list. Both fit a `u32`.
    let mut owners = HashMap::with_capacity(count);
    for (index, peer) in peers.iter().enumerate() {
        for (&written, item) in peer.allowed_ips.iter().zip(0u32..) {
            let claim = (index as u32, item);
            let Some((owner, item)) = owners.insert(written.value.trunc(), claim) else {
                continue;
            };
            let owner = owner as usize;
            let first = peers[owner].allowed_ips[item as usize];
            if peers[owner].public_key.value == peer.public_key.value {
                continue;
            }
            let clash = |outcome| clash((peer, written), (&peers[owner], first), outcome);
            match tunnel.source.format() {
                Format::Toml => return Err(clash("")),
                Format::WgQuick => warnings.add(|| clash(", which LOSES it, as with wg")),
            }
        }
    }
    let has_duplicates = owners.len() < count;
    // Host bits are reported last, so that those warnings cannot crowd out a lost prefix.
    for (index, peer) in peers.iter_mut().enumerate() {
        peer.allowed_ips.retain_mut(|written| {
            written.value = super::without_host_bits(*written, warnings);
            if !has_duplicates {
                return true;
            }
            let is_owner = owners
                .get(&written.value)
                .is_some_and(|(owner, _)| *owner as usize == index);
            is_owner && owners.remove(&written.value).is_some()
        });
    }
    Ok(())
}

type Claim<'p, 'a> = (&'p PeerDraft<'a>, Placed<'a, IpNet>);

fn clash((peer, written): Claim<'_, '_>, (owner, first): Claim<'_, '_>, outcome: &str) -> Error {
    let prefix = written.value.trunc();
    let cure = match [written.value, first.value]
        .into_iter()
        .find(|net| *net != prefix)
    {
        Some(net) => format!(
            "{net} stands for all of {prefix}; write {} for the one host",
            net.addr()
        ),
        None => "a prefix leads to one peer: remove or narrow one of them".into(),
    };
    let cause = format!(
        "{prefix} is allowed for both {} and {} at {}{outcome}",
        label(peer),
        label(owner),
        first.place
    );
    Error::new(cause, cure).at(written.place)
}

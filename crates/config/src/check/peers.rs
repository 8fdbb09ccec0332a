//! A tunnel's peers, held against each other.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use tightwire_protocol::PublicKey;

use crate::draft::{PeerDraft, Placed, TunnelDraft};
use crate::error::Warnings;
use crate::{Error, echo, limits};

/// Leaves the draft with distinct peers, whose prefixes are distinct and have no host bits.
pub(super) fn check(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    if let Some(extra) = tunnel.peers.get(limits::PEERS) {
        return Err(Error::new(
            format!("a tunnel has at most {} peers", limits::PEERS),
            "spread them over several tunnels",
        )
        .at(extra.public_key.place));
    }
    // First, because the later messages show names and public keys.
    refuse_stray_secrets(tunnel)?;
    skip_own_key(tunnel, warnings);
    refuse_equal_keys(&tunnel.peers)?;
    assign_prefixes(&mut tunnel.peers, warnings)
}

/// How a message names a peer.
pub(super) fn label(peer: &PeerDraft<'_>) -> String {
    match &peer.name {
        Some(name) if !name.value.is_empty() && !echo::may_be_secret(&name.value) => {
            format!("peer {}", echo::quoted(&name.value))
        }
        _ => format!("peer {}", peer.public_key.value),
    }
}

/// Names and public keys appear in logs and in `show`, so they must not be secrets.
fn refuse_stray_secrets(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
    for peer in &tunnel.peers {
        let public_key = &peer.public_key.value;
        let preshared_key = peer.preshared_key.as_ref();
        let private_key = tunnel.private_key.as_ref();
        let secret = if private_key.is_some_and(|key| same_key(public_key, key.as_bytes())) {
            Some("this tunnel's private key")
        } else if preshared_key.is_some_and(|key| same_key(public_key, key.as_bytes())) {
            Some("the preshared key")
        } else {
            None
        };
        if let Some(secret) = secret {
            return Err(Error::new(
                format!("`public_key` is the same as {secret}"),
                "use what `tightwire pubkey` prints on the peer, and only as `public_key`",
            )
            .at(peer.public_key.place));
        }
        if let Some(name) = &peer.name {
            check_name(&name.value, public_key).map_err(|error| error.at(name.place))?;
        }
    }
    Ok(())
}

/// Leaves out the first and last byte, which clamping may have changed.
fn same_key(public_key: &PublicKey, secret: &[u8; 32]) -> bool {
    public_key.as_bytes()[1..31] == secret[1..31]
}

fn check_name(name: &str, public_key: &PublicKey) -> Result<(), Error> {
    if name.chars().count() > limits::PEER_NAME_CHARS {
        return Err(Error::new(
            format!(
                "the peer's name is longer than {} characters",
                limits::PEER_NAME_CHARS
            ),
            "shorten it",
        ));
    }
    if name.split(&public_key.to_base64()).any(echo::holds_key) {
        return Err(Error::new(
            "the peer's name looks like a key, and names appear in logs",
            "choose another name, or put spaces or dashes between its words",
        ));
    }
    Ok(())
}

/// Meshes often give every host the same list of peers.
fn skip_own_key(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) {
    let own_key = tunnel.private_key.as_ref().map(|key| key.public_key());
    tunnel.peers.retain(|peer| {
        let is_own = Some(peer.public_key.value) == own_key;
        if is_own {
            warnings.add(|| {
                Error::new(
                    format!("{} has this tunnel's own key and is skipped", label(peer)),
                    "if it is another host, use that host's public key",
                )
                .at(peer.public_key.place)
            });
        }
        !is_own
    });
}

fn refuse_equal_keys(peers: &[PeerDraft<'_>]) -> Result<(), Error> {
    let mut seen = HashMap::with_capacity(peers.len());
    for peer in peers {
        if let Some(first) = seen.insert(&peer.public_key.value, peer) {
            return Err(Error::new(
                format!(
                    "{} has the same public key as {} at {}",
                    label(peer),
                    label(first),
                    first.public_key.place
                ),
                "merge the two, or give each host its own key",
            )
            .at(peer.public_key.place));
        }
    }
    Ok(())
}

fn assign_prefixes(peers: &mut [PeerDraft<'_>], warnings: &mut Warnings) -> Result<(), Error> {
    let total = peers.iter().map(|peer| peer.allowed_ips.len()).sum();
    let mut owners = HashMap::with_capacity(total);
    for index in 0..peers.len() {
        let mut kept = Vec::with_capacity(peers[index].allowed_ips.len());
        for &written in &peers[index].allowed_ips {
            let Placed { value, place } = written;
            let prefix = super::without_host_bits(written, warnings);
            match owners.entry(prefix) {
                Entry::Vacant(entry) => {
                    entry.insert((index, written));
                    kept.push(Placed {
                        value: prefix,
                        place,
                    });
                }
                Entry::Occupied(entry) if entry.get().0 == index => {}
                Entry::Occupied(entry) => {
                    let (owner, first) = *entry.get();
                    let cure = match [value, first.value].into_iter().find(|net| *net != prefix) {
                        Some(net) => format!(
                            "{net} stands for all of {prefix}; write {} for the one host",
                            net.addr()
                        ),
                        None => "a prefix leads to one peer: remove or narrow one of them".into(),
                    };
                    let cause = format!(
                        "{prefix} is allowed for both {} and {} at {}",
                        label(&peers[index]),
                        label(&peers[owner]),
                        first.place
                    );
                    return Err(Error::new(cause, cure).at(place));
                }
            }
        }
        peers[index].allowed_ips = kept;
    }
    Ok(())
}

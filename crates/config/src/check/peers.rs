//! Checks a tunnel's peers against each other.

use std::collections::HashMap;
use std::mem;

use tightwire_protocol::PublicKey;

use crate::draft::{PeerDraft, TunnelDraft};
use crate::error::Warnings;
use crate::{Error, Format, limits, redact};

/// Leaves the draft with distinct peers, whose prefixes are distinct and have no host bits.
pub(super) fn check(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    if let Some(extra) = tunnel.peers.get(limits::PEERS) {
        return Err(Error::new(
            format!("a tunnel has at most {} peers", limits::PEERS),
            "spread them over several tunnels",
        )
        .at(extra.public_key.place));
    }
    // This check comes first, because later messages show names and public keys.
    refuse_secrets_as_public_keys(tunnel)?;
    check_names(tunnel, warnings)?;
    skip_own_key(tunnel, warnings);
    let firsts = first_sections(tunnel, warnings)?;
    // This precedes the merge: as in wg, even a section that is replaced later takes its prefixes
    // away from other peers.
    super::prefixes::assign(tunnel, warnings)?;
    tunnel.peers = merge(mem::take(&mut tunnel.peers), &firsts);
    Ok(())
}

/// How a message names a peer.
pub(super) fn label(peer: &PeerDraft<'_>) -> String {
    match &peer.name {
        Some(name) if !name.value.is_empty() && !redact::may_be_secret(&name.value) => {
            format!("peer {}", redact::quoted(&name.value))
        }
        _ => format!("peer {}", peer.public_key.value),
    }
}

/// Public keys appear in logs and in `show`, so they must not be secrets.
fn refuse_secrets_as_public_keys(tunnel: &TunnelDraft<'_>) -> Result<(), Error> {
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
            let key = tunnel.wording("`public_key`", "PublicKey");
            return Err(Error::new(
                format!("{key} is the same as {secret}"),
                format!("use what `tightwire pubkey` prints on the peer, and only as {key}"),
            )
            .at(peer.public_key.place));
        }
    }
    Ok(())
}

/// In a `.conf` a name is only a comment, so a bad name is dropped with a warning.
fn check_names(tunnel: &mut TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    for peer in &mut tunnel.peers {
        if let Some(name) = &peer.name
            && let Err(error) = check_peer_name(&name.value, &peer.public_key.value)
        {
            if tunnel.source.format() == Format::Toml {
                return Err(error.at(name.place));
            }
            warnings.add(|| error.about("friendly_name is ignored").at(name.place));
            peer.name = None;
        }
    }
    Ok(())
}

/// Ignores the first and last byte, which clamping may have changed.
fn same_key(public_key: &PublicKey, secret: &[u8; 32]) -> bool {
    public_key.as_bytes()[1..31] == secret[1..31]
}

pub(crate) fn check_peer_name(name: &str, public_key: &PublicKey) -> Result<(), Error> {
    if name.chars().count() > limits::PEER_NAME_CHARS {
        return Err(Error::new(
            format!(
                "the peer's name is longer than {} characters",
                limits::PEER_NAME_CHARS
            ),
            "shorten it",
        ));
    }
    if name.split(&public_key.to_base64()).any(redact::holds_key) {
        return Err(Error::new(
            "the peer's name looks like a key, and names appear in logs",
            "choose another name, or put spaces or dashes between its words",
        ));
    }
    Ok(())
}

/// Removes a peer that has the tunnel's own key: meshes often give every host the same peer list.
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

/// Returns, for each peer section, the index of the first section with the same public key.
fn first_sections(tunnel: &TunnelDraft<'_>, warnings: &mut Warnings) -> Result<Vec<usize>, Error> {
    let mut seen = HashMap::with_capacity(tunnel.peers.len());
    let mut firsts = Vec::with_capacity(tunnel.peers.len());
    for (index, peer) in tunnel.peers.iter().enumerate() {
        let first = *seen.entry(&peer.public_key.value).or_insert(index);
        firsts.push(first);
        let problem = |outcome| {
            let first = &tunnel.peers[first];
            let cause = format!(
                "{} has the same public key as {} at {}{outcome}",
                label(peer),
                label(first),
                first.public_key.place
            );
            Error::new(cause, "merge the two, or give each host its own key")
                .at(peer.public_key.place)
        };
        match tunnel.source.format() {
            _ if first == index => {}
            Format::Toml => return Err(problem("")),
            Format::WgQuick => {
                warnings.add(|| problem(", whose AllowedIPs it replaces, as with wg"));
            }
        }
    }
    Ok(firsts)
}

/// As in wg, a later section replaces the allowed IPs, and whatever else it sets.
fn merge<'a>(sections: Vec<PeerDraft<'a>>, firsts: &[usize]) -> Vec<PeerDraft<'a>> {
    let mut peers: Vec<Option<PeerDraft<'a>>> = Vec::with_capacity(sections.len());
    for (later, &first) in sections.into_iter().zip(firsts) {
        peers.push(None);
        peers[first] = Some(match peers[first].take() {
            None => later,
            Some(earlier) => PeerDraft {
                name: later.name.or(earlier.name),
                preshared_key: later.preshared_key.or(earlier.preshared_key),
                endpoint: later.endpoint.or(earlier.endpoint),
                persistent_keepalive: later.persistent_keepalive.or(earlier.persistent_keepalive),
                ..later
            },
        });
    }
    peers.into_iter().flatten().collect()
}

//! `peer remove`: removes a peer from the file and from the running tunnel.

use tightwire_config::parse_prefix;
use tightwire_protocol::PublicKey;

use super::edit::Edit;
use super::{Tunnel, only_match};
use crate::Failure;
use crate::cli::terminal;
use crate::text::escape;

pub fn run(tunnel: &Tunnel, wanted: &str) -> Result<(), Failure> {
    let mut edit = Edit::begin(tunnel)?;
    // An address must be one of the allowed IPs itself. Otherwise a mistyped one would remove the
    // peer that has the default route.
    let (mut peers, prefix) = (edit.take_peers(), parse_prefix(wanted).ok());
    peers.retain(|peer| {
        peer.public_key == wanted
            || peer.name.as_deref() == Some(wanted)
            || prefix.is_some_and(|it| peer.allowed_ips.contains(&it))
    });
    peers.sort_by(|a, b| a.public_key.cmp(&b.public_key));
    peers.dedup_by(|a, b| a.public_key == b.public_key);
    let peer = only_match(&tunnel.name, wanted, &peers)?;
    let key: PublicKey = (peer.public_key.parse())
        .map_err(|error| Failure::new(error, "use the same version of tightwire as the gateway"))?;
    edit.file.remove_peer(&key)?;
    edit.apply(&key, None)?;
    terminal::remark(format_args!(
        "removed peer {} from {}",
        escape(peer.title()),
        tunnel.name
    ));
    Ok(())
}

//! Applies what a tunnel's file says of one peer, for `peer add` and `peer remove`.
//!
//! A whole reload would also drop the peers that `wg set` has added, and apply edits of the file
//! that the operator has not finished.

use std::sync::Arc;

use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_device::File;
use tightwire_protocol::PublicKey;

use super::reload::successor;
use super::{Supervisor, memory};
use crate::Failure;
use crate::daemon::control;

impl Supervisor {
    /// All files are read, since they are checked against each other.
    pub(super) fn reload_peer(&mut self, id: TunnelId, key: PublicKey) -> Result<(), Failure> {
        let stopped = || Failure::new("the tunnel has stopped", "start it, and try again");
        let config =
            config::load_within(&self.sources.files, &self.sources.overrides, memory::free())?;
        let files = Vec::from_iter(config.tunnels.into_iter().map(Arc::new));
        let tunnel = (self.tunnels.iter_mut().find(|it| it.id == id)).ok_or_else(stopped)?;
        let written = successor(&files, &tunnel.file)?;
        let entry = written.peers.iter().find(|peer| peer.public_key == key);

        let mut file = config::Tunnel::clone(&tunnel.file);
        file.peers.retain(|peer| peer.public_key != key);
        file.peers.extend(entry.cloned());
        let file = Arc::new(file);
        memory::check_room([(&tunnel.file, &file)].into_iter())?;
        let indexed = File::new(Arc::clone(&file));
        let apply = move |tunnel: &mut control::Tunnel, shared: &mut _| {
            tunnel.reload(indexed, Some(key), shared)
        };
        (self.server.control.call_on(id, apply)).ok_or_else(stopped)??;

        let change = if entry.is_some() { "added" } else { "removed" };
        tracing::info!("{}: peer {key} is {change}", file.name);
        tunnel.file = file;
        Ok(())
    }
}

//! Applies what a tunnel's file says of one peer, for `peer add` and `peer remove`.
//!
//! A whole reload would also drop the peers that `wg set` has added, and apply edits of the file
//! that the operator has not finished.

use std::sync::Arc;

use tightwire_config as config;
use tightwire_dataplane::TunnelId;
use tightwire_device::File;
use tightwire_protocol::PublicKey;
use tightwire_sandbox::secrets;

use super::reload::lacks_tunnel;
use super::{Supervisor, memory};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::daemon::control;

impl Supervisor {
    pub(super) fn reload_peer(&mut self, id: TunnelId, key: PublicKey, client: Client) {
        client.answer(secrets::with_stack_wipe(|| self.apply_peer(id, key)));
    }

    /// All files are read, since they are checked against each other.
    fn apply_peer(&mut self, id: TunnelId, key: PublicKey) -> Result<(), Failure> {
        let stopped = || Failure::new("the tunnel has stopped", "start it, and try again");
        let paths = self.sources.needed_files(self.files());
        let config = config::load_within(&paths, &self.sources.overrides, memory::free())?;
        let tunnel = (self.tunnels.iter_mut().find(|it| it.id == id)).ok_or_else(stopped)?;
        let written = config.tunnels.iter().find(|it| it.name == tunnel.file.name);
        let written = written.ok_or_else(|| lacks_tunnel(&tunnel.file))?;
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
        tunnel.file = file;
        Ok(())
    }
}

//! Adopts what the control thread sends.

use std::sync::Arc;

use tightwire_protocol::{Command, Instant};

use super::Lane;
use crate::batch::PeerRef;
use crate::{Cause, PeerPath, Ports, Status, TunnelId, Update};

impl<P: Ports> Lane<P> {
    /// Returns whether there were any.
    #[inline]
    pub(super) fn adopt_updates(&mut self, now: Instant) -> bool {
        // Only those that are here now, so that a busy control thread cannot hold up packets.
        let count = self.updates.len();
        for _ in 0..count {
            if let Ok(update) = self.updates.try_recv() {
                self.adopt(now, update);
            }
        }
        count > 0
    }

    #[cold]
    fn adopt(&mut self, now: Instant, update: Update) {
        match update {
            Update::Command(tunnel, peer, command) => {
                self.adopt_command(now, PeerRef { tunnel, peer }, command);
            }
            Update::Path(tunnel, peer, path) => {
                let PeerPath {
                    endpoint,
                    keeps_source,
                    path,
                } = *path;
                if let Some(peer) = self.tunnels.peer(PeerRef { tunnel, peer })
                    && peer.transport.endpoint() == Some(&endpoint)
                {
                    (peer.path, peer.path_endpoint) = (path, Some(endpoint));
                    peer.keeps_source = keeps_source;
                }
            }
            Update::NextHops(next_hops) => self.next_hops = next_hops,
            Update::Mtu(tunnel, mtu) => self.tunnels.get(tunnel).mtu = mtu,
            Update::RemoveTunnel(tunnel) => self.remove_tunnel(now, tunnel),
            Update::ExchangeNics => {
                self.drain(now);
                self.tunnels.forget_ports();
                self.next_hops = Arc::default();
                self.ports.exchange_nics(&mut self.pools);
            }
            Update::Status(reply) => {
                self.reporter.report_active(now, &mut self.tunnels);
                // The asker may have given up.
                let _ = reply.try_send(Status {
                    tunnels: self.tunnels.gather(|tunnel| tunnel.counters.clone()),
                    strays: self.tunnels.gather(|tunnel| tunnel.strays.clone()),
                    queues: self.ports.queue_counters(),
                    frames: self.pools.count(),
                });
            }
            Update::Stop => self.stopped = true,
        }
    }

    fn adopt_command(&mut self, now: Instant, id: PeerRef, command: Command) {
        let tunnel = self.tunnels.get(id.tunnel);
        let Some(peer) = tunnel.peers.get_mut(id.peer.0 as usize) else {
            return;
        };
        if let Command::Install(session) = &command {
            tunnel.sessions.insert(session.local_index(), id.peer);
        }
        let dropped = peer
            .transport
            .handle_command(now, command, &mut self.staging);
        tunnel.counters.count_drops(Cause::NoSession, dropped);
        self.reporter.note_change(tunnel, id);
    }

    fn remove_tunnel(&mut self, now: Instant, tunnel: TunnelId) {
        for mut peer in self.tunnels.remove(tunnel).peers {
            // Returns their share of the limit that all tunnels have in common.
            peer.transport
                .handle_command(now, Command::DropStaged, &mut self.staging);
        }
        self.ports.close_tunnel(tunnel);
    }
}

//! Adopts what the control thread sends.

use std::sync::Arc;

use tightwire_protocol::{Command, Instant};

use super::Lane;
use super::state::{MOVING, Peer, Seat};
use crate::messages::{Order, PeerOrder, QUEUE_LEN};
use crate::policy::{Policy, Rules};
use crate::team::lock;
use crate::{DropReason, PeerPath, PeerRef, Ports, Status, TunnelId};

/// With this many postponed orders, the rest stay in the lane's queue.
const MAX_POSTPONED: usize = QUEUE_LEN;

impl<P: Ports> Lane<P> {
    /// Returns whether there were any.
    #[inline(always)]
    pub(super) fn adopt_orders(&mut self, now: Instant) -> bool {
        // After receiving too: a lane that has seen the sweep end may have sent us packets.
        let concluded = self.sweeping.is_some() && self.resume_after_sweep(now);
        self.has_orders() && self.adopt_waiting(now) || concluded
    }

    #[inline(always)]
    pub(super) fn has_orders(&self) -> bool {
        !self.orders.is_empty() && self.postponed.len() < MAX_POSTPONED
    }

    #[cold]
    fn adopt_waiting(&mut self, now: Instant) -> bool {
        // Only those that are here now, so that a busy control thread cannot hold up packets.
        for _ in 0..self.orders.len() {
            if self.has_orders()
                && let Ok(order) = self.orders.try_recv()
            {
                // The control thread may have seen the sweep end before it sent this order.
                self.resume_after_sweep(now);
                let is_behind_another = !self.postponed.is_empty() && keeps_its_place(&order);
                if is_behind_another || self.must_wait(&order) {
                    self.postponed.push_back(order);
                } else {
                    self.adopt(now, order);
                }
            }
        }
        true
    }

    /// Concludes a sweep that is over, and adopts what has waited for it. Returns whether it was.
    #[cold]
    fn resume_after_sweep(&mut self, now: Instant) -> bool {
        if !self.conclude_sweep(now) {
            return false;
        }
        while self.postponed.front().is_some_and(|it| !self.must_wait(it))
            && let Some(order) = self.postponed.pop_front()
        {
            self.adopt(now, order);
        }
        true
    }

    fn must_wait(&self, order: &Order) -> bool {
        match order {
            Order::Sweep(_) | Order::RemoveTunnel(_) => self.sweeping.is_some(),
            _ => self.is_paused() && keeps_its_place(order),
        }
    }

    fn adopt(&mut self, now: Instant, order: Order) {
        match order {
            Order::Peer(id, order) if self.tunnels.owner(id).is_some_and(|it| *it == MOVING) => {
                self.awaiting_peers.push((id, order));
            }
            Order::Peer(id, order) => self.adopt_for_peer(now, id, order),
            Order::Session(tunnel, index, peer) => {
                let sessions = &mut self.tunnels.get(tunnel).sessions;
                match peer {
                    Some(peer) => sessions.insert(index, peer),
                    None => sessions.remove(&index),
                };
            }
            Order::ForwardingTable(next_hops) => self.edit_policy().next_hops = next_hops,
            Order::Mtu(tunnel, mtu) => self.edit_rules(tunnel).mtu = mtu,
            Order::ClampMss(tunnel, is_on) => self.edit_rules(tunnel).clamp_mss = is_on,
            Order::AllowedIps(tunnel, table) => {
                self.edit_rules(tunnel).allowed_ips = table;
                self.edit_policy().weigh_tables();
            }
            Order::AddSeat(tunnel, seat) => self.add_seat(tunnel, seat),
            Order::ForgetStrays(id) => {
                _ = self
                    .tunnels
                    .get(id.tunnel)
                    .source_violations
                    .remove(&id.peer)
            }
            Order::ReopenTunnel(tunnel) => self.ports.reopen_tunnel(tunnel),
            Order::Tap(tap) => self.taps.add(tap),
            Order::RemoveTunnel(tunnel) => self.remove_tunnel(now, tunnel),
            Order::Sweep(sweep) => self.begin_sweep(sweep),
            Order::Status(reply) => {
                self.reporter.report_active(now, &mut self.tunnels);
                // The asker may have given up.
                let _ = reply.try_send(Status {
                    tunnels: self.tunnels.gather(|tunnel| tunnel.counters.clone()),
                    // A clone would copy the room for all peers.
                    source_violations: self
                        .tunnels
                        .gather(|it| it.source_violations.iter().map(|(&a, &b)| (a, b)).collect()),
                    queues: self.ports.queue_counters(),
                    frames: self.pools.count(),
                });
            }
            Order::Stop => self.stopped = true,
        }
    }

    pub(super) fn adopt_for_peer(&mut self, now: Instant, id: PeerRef, order: PeerOrder) {
        let dropped = self.tunnels.with(id, |peer| {
            let command = match order {
                PeerOrder::Command(command) => command,
                // Under the peer's lock, so that commands keep their order.
                PeerOrder::SharedCommand(once) => lock(&once).take()?,
                PeerOrder::Path(path) => {
                    adopt_path(peer, *path);
                    return None;
                }
            };
            let dropped =
                (peer.transport).handle_command(now, command, &mut lock(&self.team.staging));
            self.reporter.note_change(peer, id);
            Some(dropped)
        });
        let counters = self.tunnels.counters(id.tunnel);
        counters.count_drops(DropReason::NoSession, dropped.flatten().unwrap_or(0));
    }

    /// Batches that are under way keep the old one.
    pub(super) fn edit_policy(&mut self) -> &mut Policy {
        Arc::make_mut(&mut self.policy)
    }

    fn edit_rules(&mut self, tunnel: TunnelId) -> &mut Rules {
        &mut self.edit_policy().tunnels[usize::from(tunnel.0)]
    }

    pub(crate) fn add_seat(&mut self, tunnel: TunnelId, seat: Seat) {
        let peers = self.tunnels.add_seat(tunnel, seat);
        self.reporter.make_room(peers);
    }

    fn remove_tunnel(&mut self, now: Instant, tunnel: TunnelId) {
        *self.edit_rules(tunnel) = Rules::default();
        for mut slot in self.tunnels.remove(tunnel).peers {
            // Returns their share of the limit that all tunnels have in common.
            slot.with(|peer| {
                let staging = &mut lock(&self.team.staging);
                (peer.transport).handle_command(now, Command::DropStaged, staging)
            });
        }
        self.ports.close_tunnel(tunnel);
    }
}

/// Whether the order stays behind a postponed one. These name ports that an exchange of NICs has
/// yet to bring, or tell the control thread that all before them is done. The others go ahead, since
/// a packet that has been received may need them: above all, its session.
fn keeps_its_place(order: &Order) -> bool {
    match order {
        Order::Peer(_, order) => matches!(order, PeerOrder::Path(_)),
        Order::ForwardingTable(_)
        | Order::ReopenTunnel(_)
        | Order::RemoveTunnel(_)
        | Order::Sweep(_)
        | Order::Status(_)
        | Order::Stop => true,
        Order::Session(..)
        | Order::Mtu(..)
        | Order::ClampMss(..)
        | Order::AllowedIps(..)
        | Order::AddSeat(..)
        | Order::ForgetStrays(_)
        | Order::Tap(_) => false,
    }
}

fn adopt_path(peer: &mut Peer, new: PeerPath) {
    if peer.transport.endpoint() == Some(&new.endpoint) {
        (peer.path, peer.path_endpoint) = (new.path, Some(new.endpoint));
        peer.keeps_source = new.keeps_source;
    }
}

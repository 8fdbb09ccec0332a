//! A lane's end of the queue from the control thread.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use crossbeam::channel::{Receiver, Sender};
use tightwire_protocol::Instant;

use super::messages::{Message, PeerUpdate, QUEUE_LEN, Retired};
use crate::forward::TunnelSettings;
use crate::pipeline::Pipeline;
use crate::sched::GraceProgress;
use crate::{PeerRef, Ports, Status, Update};

pub(crate) struct ControlReceiver {
    messages: Receiver<Message>,
    /// This queue needs no limit. Each entry is a table that an update has replaced, and
    /// `Lanes::send` empties the queue before every update.
    retired: Sender<Retired>,
    control: Waker,
    grace_period: Option<GraceProgress>,
    /// Messages that wait for the end of the grace period. Beyond [`QUEUE_LEN`] of them, the rest
    /// stay in the lane's queue.
    postponed: VecDeque<Message>,
    /// Updates for peers that are migrating to this lane.
    awaiting_peers: Vec<(PeerRef, PeerUpdate)>,
    is_stopped: bool,
}

impl ControlReceiver {
    pub fn new(messages: Receiver<Message>, retired: Sender<Retired>, control: Waker) -> Self {
        Self {
            messages,
            retired,
            control,
            grace_period: None,
            postponed: VecDeque::new(),
            awaiting_peers: Vec::new(),
            is_stopped: false,
        }
    }

    /// Applies the control thread's messages. Returns whether any came, or a grace period ended.
    #[inline(always)]
    pub fn apply_updates<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) -> bool {
        // A lane that has seen the grace period end may have handed us packets already.
        let has_ended = self.is_in_grace_period() && self.end_grace_period(now, lane);
        let has_messages = self.has_messages();
        if has_messages {
            self.receive(now, lane);
        }
        has_ended || has_messages
    }

    /// Call this after a flush. Returns whether the lane got any further.
    #[inline(always)]
    pub fn advance_grace_period<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) -> bool {
        (self.grace_period.as_mut()).is_some_and(|it| it.advance(now, lane))
    }

    #[inline(always)]
    pub fn is_in_grace_period(&self) -> bool {
        self.grace_period.is_some()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn has_work(&self) -> bool {
        self.has_messages()
            || self
                .grace_period
                .as_ref()
                .is_some_and(GraceProgress::is_due)
    }

    #[inline(always)]
    fn has_messages(&self) -> bool {
        !self.messages.is_empty() && self.postponed.len() < QUEUE_LEN
    }

    #[cold]
    fn receive<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) {
        // Only the messages that are here now, so that a busy control thread cannot hold up packets.
        for _ in 0..self.messages.len() {
            if self.has_messages()
                && let Ok(message) = self.messages.try_recv()
            {
                // The control thread may have seen the grace period end before it sent this.
                self.end_grace_period(now, lane);
                let is_behind_another = !self.postponed.is_empty() && keeps_order(&message);
                if is_behind_another || self.must_wait(&message, lane) {
                    self.postponed.push_back(message);
                } else {
                    self.handle(now, message, lane);
                }
            }
        }
    }

    /// Concludes a grace period that is over, and handles what has waited for it. Returns whether
    /// one was over.
    #[cold]
    fn end_grace_period<P: Ports>(&mut self, now: Instant, lane: &mut Pipeline<P>) -> bool {
        let Some(period) = self.grace_period.take_if(|it| it.is_over()) else {
            return false;
        };
        if lane.is_draining {
            // The table's next hops name the old ports.
            self.retire(lane.tables.set_forwarding(Arc::default()));
        }
        period.conclude(lane);
        for (id, update) in mem::take(&mut self.awaiting_peers) {
            lane.peers.update(now, id, update, lane.tx.stats());
        }
        while (self.postponed.front()).is_some_and(|it| !self.must_wait(it, lane))
            && let Some(message) = self.postponed.pop_front()
        {
            self.handle(now, message, lane);
        }
        true
    }

    fn must_wait<P>(&self, message: &Message, lane: &Pipeline<P>) -> bool {
        match message {
            Message::GracePeriod(_)
            | Message::DetachTransports(_)
            | Message::Update(Update::RemoveTunnel(_)) => self.is_in_grace_period(),
            _ => lane.is_draining && keeps_order(message),
        }
    }

    fn handle<P: Ports>(&mut self, now: Instant, message: Message, lane: &mut Pipeline<P>) {
        match message {
            Message::Update(update) => self.apply(now, update, lane),
            Message::Peer(id, update) if lane.steering.is_migrating(id) => {
                self.awaiting_peers.push((id, update));
            }
            Message::Peer(id, update) => lane.peers.update(now, id, update, lane.tx.stats()),
            Message::Session(tunnel, index, peer) => lane.peers.set_session(tunnel, index, peer),
            Message::AddPeer(tunnel, owner, slot) => lane.add_peer(tunnel, owner, slot),
            Message::ResetCounters(id) => lane.tx.stats().reset_peer(id),
            Message::GracePeriod(it) => self.grace_period = Some(GraceProgress::begin(it, lane)),
            Message::DetachTransports(reply) => _ = reply.try_send(lane.peers.detach_transports()),
            Message::Status(reply) => {
                lane.peers.report_activity(now);
                let (tunnels, source_violations) = lane.tx.stats().snapshot();
                // The asker may have given up.
                let _ = reply.try_send(Status {
                    tunnels,
                    source_violations,
                    queues: lane.io.ports.queue_counters(),
                    frames: lane.io.pools.count(),
                });
            }
        }
    }

    fn apply<P: Ports>(&mut self, now: Instant, update: Update, lane: &mut Pipeline<P>) {
        let tables = &mut lane.tables;
        match update {
            Update::ForwardingTable(table) => self.retire(tables.set_forwarding(table)),
            Update::AllowedIps(id, table) => {
                self.retire(tables.edit_tunnel(id, |it| it.allowed_ips = table));
            }
            Update::Mtu(id, mtu) => _ = tables.edit_tunnel(id, |it| it.mtu = mtu),
            Update::ClampMss(id, is_on) => _ = tables.edit_tunnel(id, |it| it.clamp_mss = is_on),
            Update::ReopenTunnel(id) => lane.io.ports.reopen_tunnel(id),
            Update::RemoveTunnel(id) => {
                self.retire((
                    tables.edit_tunnel(id, |it| *it = TunnelSettings::default()),
                    lane.peers.remove_tunnel(now, id),
                    lane.tx.stats().remove_tunnel(id),
                ));
                lane.steering.remove_tunnel(id);
                lane.io.ports.close_tunnel(id);
            }
            Update::Tap(tap) => lane.taps.add(tap),
            Update::Stop => self.is_stopped = true,
        }
    }

    fn retire(&self, table: impl Send + 'static) {
        if self.retired.send(Box::new(table)).is_ok() {
            self.control.wake_by_ref();
        }
    }
}

/// Whether the message must wait behind postponed messages. Paths and forwarding tables wait because
/// they may name NICs that the lane does not have yet. A status request waits because its reply
/// confirms all earlier messages. Sessions and allowed IPs go ahead, since packets may need them.
fn keeps_order(message: &Message) -> bool {
    match message {
        Message::Peer(_, update) => matches!(update, PeerUpdate::Path(_)),
        Message::GracePeriod(_) | Message::Status(_) | Message::DetachTransports(_) => true,
        Message::Session(..) | Message::AddPeer(..) | Message::ResetCounters(_) => false,
        Message::Update(update) => match update {
            Update::ForwardingTable(_)
            | Update::ReopenTunnel(_)
            | Update::RemoveTunnel(_)
            | Update::Stop => true,
            Update::AllowedIps(..) | Update::Mtu(..) | Update::ClampMss(..) | Update::Tap(_) => {
                false
            }
        },
    }
}

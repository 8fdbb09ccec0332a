//! Gives each run its key, and each packet to be encrypted its counter and its egress.

use std::mem;
use std::sync::Arc;

use tightwire_crypto::Key;
use tightwire_packet::FlowKey;
use tightwire_protocol::data::Header;
use tightwire_protocol::{Instant, Volume};

use super::batch::{CipherWork, HEADERS_LEN, HEADROOM, OwnedKeys, Run};
use super::offload::OuterFlow;
use super::{Action, Batch, Io, Packet, Peer, Peers};
use crate::counters::{SentCounter, Stats};
use crate::forward::Tables;
use crate::geometry::MAX_PADDING;
use crate::{DropReason, Frame, Path, PortRoute, Ports, UmemId};

/// What the runs of one batch need beside their peers.
struct KeyAssigner<'a, P> {
    now: Instant,
    io: &'a mut Io<P>,
    tables: &'a Tables,
    /// `None` if the cipher will borrow the keys.
    keys: Option<&'a mut Vec<OwnedKeys>>,
    input_frames: &'a mut Vec<Frame>,
    translations: &'a mut Vec<FlowKey>,
}

enum Outcome {
    Assigned,
    AwaitingHandshake,
    Dropped(DropReason),
}

impl Peers {
    /// If the batch `may_leave_lane`, it gets references of its own to the keys.
    #[inline(never)]
    pub(super) fn assign_keys<P: Ports>(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        may_leave_lane: bool,
        io: &mut Io<P>,
        tables: &Tables,
        stats: &mut Stats,
    ) {
        if self.had_many_in_last_batch() {
            self.prefetch(&batch.packets.0);
        }
        let mut assigner = KeyAssigner {
            now,
            io,
            tables,
            keys: (may_leave_lane || self.are_shared()).then_some(&mut batch.keys),
            input_frames: &mut batch.input_frames,
            translations: &mut batch.translations,
        };
        let key_of = |it: &Packet| {
            (
                it.receiver,
                it.peer,
                it.tunnel,
                mem::discriminant(&it.action),
            )
        };
        let mut with_peer = 0;
        for packets in batch.packets.0.chunk_by_mut(|a, b| key_of(a) == key_of(b)) {
            let Packet {
                receiver,
                counter,
                action,
                ..
            } = packets[0];
            let id = packets[0].peer_ref();
            let run = batch.runs.push_mut(Run {
                peer: id,
                work: CipherWork::Nothing,
                len: packets.len(),
                header: Header { receiver, counter },
                keys: 0,
                expected_port: None,
                translation: None,
            });
            let outcome = match action {
                Action::Encrypt => self
                    .handle_packets(
                        id,
                        #[inline(always)]
                        |peer| assigner.encrypt(peer, run, packets),
                    )
                    .unwrap_or(Outcome::Dropped(DropReason::NoPeer)),
                Action::Decrypt => self
                    .with(
                        id,
                        #[inline(always)]
                        |peer| assigner.decrypt(peer, run, packets),
                    )
                    .unwrap_or(Outcome::Dropped(DropReason::UnknownIndex)),
                _ => continue,
            };
            with_peer += packets.len();
            match outcome {
                Outcome::Assigned if run.work == CipherWork::Encrypt => batch.to_encrypt += run.len,
                Outcome::Assigned => batch.to_decrypt += run.len,
                Outcome::AwaitingHandshake => self.stage(packets, stats),
                Outcome::Dropped(reason) => {
                    (packets.iter_mut()).for_each(|it| it.action = Action::Drop(reason));
                }
            }
        }
        let arrived = with_peer - mem::take(&mut batch.staged);
        self.note_batch(batch, arrived);
    }
}

impl<P: Ports> KeyAssigner<'_, P> {
    #[inline(always)]
    fn encrypt(&mut self, peer: &mut Peer, run: &mut Run, packets: &mut [Packet]) -> Outcome {
        if peer.transport.endpoint().is_none() {
            return Outcome::Dropped(DropReason::NoEndpoint);
        }
        if matches!(peer.path, Path::Loop) {
            return Outcome::Dropped(DropReason::RoutingLoop);
        }
        let mut volume = Volume::default();
        packets
            .iter()
            .for_each(|it| volume.add(it.plaintext().len()));
        let Some(ticket) = peer.transport.reserve(self.now, volume) else {
            return Outcome::AwaitingHandshake;
        };
        (run.work, run.header) = (CipherWork::Encrypt, ticket.header);
        let route = peer.path.port_route();
        self.keep_keys(run, ticket.key, route);
        peer.demand.note(packets[0].rx_lane, packets.len());

        if let Some(route) = route {
            peer.ports.insert(route.port);
            match route.needs_offload() {
                true => self.choose_filtered_egress(run, packets, route),
                false => self.choose_egress(packets, route, false),
            }
        }
        Outcome::Assigned
    }

    #[inline(never)]
    fn choose_filtered_egress(&mut self, run: &mut Run, packets: &mut [Packet], route: &PortRoute) {
        let flow = (self.tables.flows()).and_then(|flows| OuterFlow::permitted(flows, route));
        self.choose_egress(packets, route, flow.is_some());
        if let Some(flow) = flow {
            flow.count(route, packets);
            if let Some(translation) = flow.translation {
                run.translation = Some(self.translations.len() as u8);
                self.translations.push(translation);
            }
        }
    }

    /// Lets each packet leave by the route's port if it can. Otherwise the socket sends it.
    #[inline(never)]
    fn choose_egress(&mut self, packets: &mut [Packet], route: &PortRoute, is_offloaded: bool) {
        let (umem, table) = (self.io.tx_queue(route.port).umem, self.tables.forwarding());
        for packet in packets {
            if (table.verdict_to_peer(route, packet.plaintext(), is_offloaded)).is_err() {
                continue;
            }
            let from = packet.frame.umem();
            if from == umem && packet.frame.headroom() >= HEADERS_LEN {
                (packet.uses_port, packet.counts_as) = (true, SentCounter::FastEncrypted);
            } else if self.change_frame(packet, umem, 0) {
                packet.uses_port = true;
                if from != UmemId::KERNEL {
                    packet.counts_as = SentCounter::FastEncrypted;
                }
            }
        }
    }

    #[inline(always)]
    fn decrypt(&mut self, peer: &Peer, run: &mut Run, packets: &mut [Packet]) -> Outcome {
        match peer.transport.receive_key(self.now, run.header.receiver) {
            Ok(key) => self.keep_keys(run, key, None),
            Err(refusal) => return Outcome::Dropped(refusal.into()),
        }
        (run.work, run.expected_port) = (CipherWork::Decrypt, peer.last_egress);
        // The egress is unknown until a packet is decrypted, but it is seldom a new one.
        if let Some(port) = peer.last_egress {
            let umem = self.io.tx_queue(port).umem;
            for packet in packets {
                if packet.frame.umem() != umem && packet.frame.umem() != UmemId::KERNEL {
                    // A packet that is relayed into a tunnel may need more padding than it came with.
                    self.change_frame(packet, umem, MAX_PADDING);
                }
            }
        }
        Outcome::Assigned
    }

    #[inline(always)]
    fn keep_keys(&mut self, run: &mut Run, key: &Arc<Key>, route: Option<&PortRoute>) {
        if let Some(keys) = &mut self.keys {
            run.keys = keys.len();
            let (key, route) = (Arc::clone(key), route.cloned());
            keys.push(OwnedKeys { key, route });
        }
    }

    /// Gives the packet a frame of `umem` for the cipher to write, so that no copy is needed.
    /// Returns whether there was a free frame.
    #[inline(never)]
    fn change_frame(&mut self, packet: &mut Packet, umem: UmemId, tailroom: usize) -> bool {
        let (headroom, len) = (
            HEADROOM - usize::from(packet.text_offset),
            packet.frame.len(),
        );
        let Some(mut fresh) = self.io.pools[umem].take(headroom, len + tailroom) else {
            return false;
        };
        fresh.truncate(len);
        packet.input_frame = Some(self.input_frames.len() as u8);
        self.input_frames
            .push(mem::replace(&mut packet.frame, fresh));
        true
    }
}

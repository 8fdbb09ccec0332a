//! From padded text to a data message on its way to the peer.

use std::sync::Arc;

use tightwire_crypto::TAG_LEN;
use tightwire_packet::{Ecn, IpPacket, UdpTemplate};
use tightwire_protocol::{Instant, Volume, data};

use super::Lane;
use super::state::MOVING;
use crate::batch::{Batch, Outbound, OutboundRun, Run};
use crate::counters::Tally;
use crate::next_hop::Ends;
use crate::parcel::{Label, Parcel};
use crate::team::lock;
use crate::{
    DropReason, ForwardingTable, Frame, Ownership, Path, PeerRef, PortRoute, Ports, UmemId,
};

/// Room for all headers in front of the text.
const HEADERS_LEN: usize = UdpTemplate::MAX_LEN + data::HEADER_LEN;
/// The same in a fresh frame, where the text can start on a cache line.
pub(super) const HEADROOM: usize = HEADERS_LEN.next_multiple_of(64);
/// How far a shared send counter may run ahead of a packet: half of the peer's replay window. The
/// other half is for the transmit rings.
const LATE: u64 = 4096;

impl<P: Ports> Lane<P> {
    /// Gives the first ready packet, and up to `most` with it, counters and a place in the batch.
    #[inline(always)]
    pub(super) fn admit_plain(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        label: Label,
        most: usize,
    ) {
        let mut volume = Volume::default();
        let run = self.ready.iter().take(most);
        (run.take_while(|it| it.label.stream() == label.stream()))
            .for_each(|parcel| volume.add(parcel.frame.len()));
        if let Err(cause) = self.reserve(now, batch, label, volume) {
            return self.turn_away(now, volume.messages, cause);
        }

        let place = batch.outbound_runs.len() - 1;
        let OutboundRun { run, route } = &batch.outbound_runs[place];
        let outlet = |route: &PortRoute| self.outlet(route.port).umem;
        let way = route.as_ref().map(|route| (route, outlet(route)));
        for counter in (run.header.counter..).take(volume.messages) {
            let Some(Parcel { mut frame, label }) = self.ready.pop_front() else {
                break;
            };
            let (len, from_port) = (frame.len(), frame.umem() != UmemId::KERNEL);
            let way = way.filter(|(route, _)| takes(route, &self.policy.next_hops, &frame));
            let (mut to_port, mut source) = (way.is_some(), None);
            // A packet that cannot leave in its own frame is sealed into one of the port's. Without
            // such a frame the socket serves.
            if let Some((_, umem)) = way
                && (umem != frame.umem() || frame.headroom() < HEADERS_LEN)
            {
                match self.pools[umem].take(HEADROOM, len + TAG_LEN) {
                    Some(fresh) => source = Some(std::mem::replace(&mut frame, fresh)),
                    None => to_port = false,
                }
            }
            frame.grow_back(len + TAG_LEN - frame.len());
            batch.outbound.push(Outbound {
                frame,
                source,
                counter,
                run: place as u8,
                ecn: label.ecn(),
                to_port,
                tally: match (len, from_port && to_port) {
                    (0, _) => Tally::Keepalive,
                    (_, true) => Tally::FastEncrypted,
                    (_, false) => Tally::KernelEncrypted,
                },
            });
        }
    }

    /// Adds a run to the batch. Without a cause for failing to, the packets have been staged.
    #[inline(always)]
    fn reserve(
        &mut self,
        now: Instant,
        batch: &mut Batch,
        label: Label,
        volume: Volume,
    ) -> Result<(), Option<DropReason>> {
        let (id, mut pushed_out) = (label.peer(), 0);
        let outcome = self.tunnels.with(id, |peer| {
            peer.transport.endpoint().ok_or(DropReason::NoEndpoint)?;
            let route = match &peer.path {
                Path::Port(route) => Some(route),
                Path::Socket => None,
                Path::Loop => return Err(Some(DropReason::RoutingLoop)),
            };
            let Some(ticket) = peer.transport.reserve(now, volume) else {
                let staging = &mut lock(&self.team.staging);
                let stage = |parcel: &Parcel| peer.transport.stage(&parcel.frame, staging);
                pushed_out = self.ready.iter().take(volume.messages).map(stage).sum();
                self.reporter.note_packet(peer, id);
                return Err(None);
            };
            batch.outbound_runs.push(OutboundRun {
                run: Run {
                    label,
                    key: Arc::clone(ticket.key),
                    header: ticket.header,
                    len: volume.messages,
                },
                route: route.cloned(),
            });
            route.inspect(|route| peer.ports.insert(route.port));
            peer.demand.note(label.lane(), volume.messages);
            self.reporter.note_packet(peer, id);
            Ok(())
        });
        if pushed_out > 0 {
            (self.tunnels.counters(id.tunnel)).count_drops(DropReason::NoSession, pushed_out);
        }
        outcome.unwrap_or(Err(Some(DropReason::NoPeer)))
    }

    /// Frees the frames of the first ready packets, which are lost if there is a cause.
    #[cold]
    pub(super) fn turn_away(&mut self, now: Instant, count: usize, cause: Option<DropReason>) {
        for _ in 0..count {
            let Some(Parcel { frame, label }) = self.ready.pop_front() else {
                break;
            };
            let tunnel = label.peer().tunnel;
            match cause {
                Some(DropReason::NoEndpoint) => {
                    self.refuse(now, tunnel, frame, DropReason::NoEndpoint)
                }
                Some(cause) => self.discard(tunnel, frame, cause),
                None => self.pools.put(frame),
            }
        }
    }

    /// Moves staged packets and keepalives into the batch, as far as there are room and frames.
    /// Returns whether it got any further.
    #[cold]
    pub(super) fn release_unsent(&mut self, now: Instant, batch: &mut Batch) -> bool {
        let mut progressed = false;
        while let Some(&id) = self.reporter.unsent.front()
            && batch.room() > 0
            && let Some(mut frame) = self.pools[UmemId::KERNEL].take(P::TUN_HEADROOM, 0)
        {
            progressed = true;
            let Some(text) = self.poll_unsent(now, id) else {
                self.reporter.unsent.pop_front();
                self.pools.put(frame);
                continue;
            };
            if text.len() + TAG_LEN > frame.tailroom() {
                self.discard(id.tunnel, frame, DropReason::Oversized);
                continue;
            }
            frame.grow_back(text.len());
            frame.copy_from_slice(&text);
            let ecn = IpPacket::parse(&text).map_or(Ecn::NotCapable, |packet| packet.ecn());
            let label = Label::new(id, false, ecn.encapsulated(), self.number);
            self.ready.push_front(Parcel { frame, label });
            self.admit_plain(now, batch, label, 1);
        }
        progressed
    }

    /// A peer that moves takes them along.
    fn poll_unsent(&mut self, now: Instant, id: PeerRef) -> Option<Box<[u8]>> {
        let stays = *self.tunnels.owner(id)? != MOVING;
        self.tunnels.with(id, |peer| {
            let text =
                stays.then(|| (peer.transport).poll_unsent(now, &mut lock(&self.team.staging)));
            peer.listed_unsent = matches!(text, Some(Some(_)));
            text.flatten()
        })?
    }

    #[inline(never)]
    pub(super) fn send_sealed(&mut self, batch: &mut Batch) {
        let is_shared = self.team.threads.ownership == Ownership::Shared;
        let mut packets = batch.outbound.drain(..);
        for OutboundRun { run, route } in &batch.outbound_runs {
            let (id, port) = (run.label.peer(), route.as_ref().map(|route| route.port));
            let is_late = is_shared
                && self
                    .tunnels
                    .with(id, |peer| peer.transport.reserved_since(run.header))
                    > Some(LATE);
            for packet in packets.by_ref().take(run.len) {
                if let Some(source) = packet.source {
                    self.pools.put(source);
                }
                match port.filter(|_| packet.to_port) {
                    _ if is_late => self.discard(id.tunnel, packet.frame, DropReason::Late),
                    Some(port) => self.transmit(port, packet.frame, id.tunnel, packet.tally),
                    None => self.send_by_socket(id, packet.frame, packet.ecn, packet.tally),
                }
            }
        }
        batch.outbound_runs.clear();
    }

    #[inline(never)]
    fn send_by_socket(&mut self, id: PeerRef, message: Frame, ecn: Ecn, tally: Tally) {
        let endpoint = self
            .tunnels
            .with(id, |peer| peer.socket_endpoint())
            .flatten();
        if !endpoint.is_some_and(|to| self.ports.send_udp(id.tunnel, &to, ecn, &message)) {
            return self.discard(id.tunnel, message, DropReason::UdpSendFailed);
        }
        self.tunnels.counters(id.tunnel).count(tally);
        self.pools.put(message);
    }
}

/// Whether padded text may take this route. A keepalive does not bypass a filter.
#[inline(always)]
fn takes(route: &PortRoute, next_hops: &ForwardingTable, text: &[u8]) -> bool {
    let bypasses =
        || IpPacket::parse(text).is_some_and(|packet| next_hops.bypasses(&mut Ends::of(&packet)));
    route.template.ip_and_udp_len() + data::OVERHEAD + text.len() <= route.mtu.into()
        && (!route.is_filtered || bypasses())
}

/// Returns whether the frame has room for that, and for the header and the tag.
#[inline(always)]
pub(super) fn pad(frame: &mut Frame, mtu: u16, next_hops: &ForwardingTable) -> bool {
    let len = frame.len();
    let mut padded = data::padded_len(len, mtu.into());
    if let Some(mtu) = next_hops.route_mtu_below(padded, frame) {
        padded = data::padded_len(len, mtu.into());
    }
    let growth = padded - len + TAG_LEN;
    if frame.tailroom() < growth || frame.headroom() < data::HEADER_LEN {
        return false;
    }
    frame.grow_back(growth);
    // Padding is shorter than a tag, so one store of fixed size clears it.
    frame[len..len + TAG_LEN].fill(0);
    frame.truncate(padded);
    true
}

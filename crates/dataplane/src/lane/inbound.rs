//! From a data message to text that is authentic and new.

use std::sync::Arc;

use tightwire_crypto::TAG_LEN;
use tightwire_protocol::data::{HEADER_LEN, Header};
use tightwire_protocol::{Instant, Volume};

use super::Lane;
use super::outbound::HEADROOM;
use super::state::Peer;
use crate::batch::{Batch, Inbound, Run};
use crate::geometry::MAX_PADDING;
use crate::parcel::{Label, Parcel};
use crate::policy::Fate;
use crate::{DropReason, Ports, Slots, UmemId};

impl<P: Ports> Lane<P> {
    /// Finds the key of the first ready message, and puts it into the batch with those that follow
    /// under the same key.
    #[inline(always)]
    pub(super) fn admit_sealed(&mut self, now: Instant, batch: &mut Batch, label: Label) {
        let first = self.ready.front().and_then(|it| Header::parse(&it.frame));
        let found = first.and_then(|header| {
            self.tunnels.with(label.peer(), |peer| {
                let key = peer.transport.receive_key(now, header.receiver)?;
                Ok((header, Arc::clone(key), peer.exit))
            })
        });
        let (header, key, exit) = match found.unwrap_or(Err(DropReason::UnknownIndex)) {
            Ok(found) => found,
            Err(cause) => return self.turn_away(now, 1, Some(cause)),
        };
        // The way out is hidden until a packet is open, but it is seldom a new one.
        let exit_umem = exit.map(|port| self.outlet(port).umem);

        let (place, before) = (batch.inbound_runs.len() as u8, batch.inbound.len());
        for _ in 0..batch.room() {
            let next = self
                .ready
                .front()
                .filter(|it| it.label.stream() == label.stream());
            let next = next.and_then(|it| Header::parse(&it.frame));
            let Some(Header { counter, .. }) = next.filter(|it| it.receiver == header.receiver)
            else {
                break;
            };
            let Some(Parcel { mut frame, label }) = self.ready.pop_front() else {
                break;
            };
            frame.skip(HEADER_LEN);
            let mut source = None;
            if let Some(umem) = exit_umem
                && umem != frame.umem()
                && frame.umem() != UmemId::KERNEL
                && let Some(mut fresh) = self.pools[umem].take(HEADROOM, frame.len() + MAX_PADDING)
            {
                // If it goes on into a tunnel instead, it may need more padding than it came with.
                fresh.truncate(frame.len());
                source = Some(std::mem::replace(&mut frame, fresh));
            }
            batch.inbound.push(Inbound {
                len: (frame.len() - TAG_LEN) as u16,
                frame,
                source,
                counter,
                run: place,
                ecn: label.ecn(),
                fate: Inbound::UNPROVEN,
            });
        }
        let run = Run {
            label,
            key,
            header,
            len: batch.inbound.len() - before,
        };
        batch.inbound_runs.push(run);
    }

    /// Those that go on into a tunnel are added to `relayed`.
    #[inline(never)]
    pub(super) fn deliver_opened(&mut self, now: Instant, batch: &mut Batch, relayed: &mut Slots) {
        let (mut rest, mut authentic) = (&mut batch.inbound[..], batch.authentic);
        for run in &batch.inbound_runs {
            let (id, packets) = (run.label.peer(), rest.split_off_mut(..run.len));
            let packets = packets.unwrap_or_default();
            let outcome = self.tunnels.with(id, |peer| {
                if accept(now, peer, run, packets, authentic)? {
                    self.reporter.note_packet(peer, id);
                }
                Ok(())
            });
            if let Err(cause) = outcome.unwrap_or(Err(DropReason::UnknownIndex)) {
                (packets.iter_mut()).for_each(|packet| packet.fate = Fate::KernelDrops(cause));
            }
            authentic = authentic.unbounded_shr(run.len as u32);
        }

        if self.taps.are_open() {
            self.taps.show_opened(now, batch);
        }
        let mut packets = batch.inbound.drain(..);
        for run in &batch.inbound_runs {
            for packet in packets.by_ref().take(run.len) {
                if let Some(source) = packet.source {
                    self.pools.put(source);
                }
                self.forward(now, run.label.peer(), (packet.frame, packet.fate), relayed);
            }
        }
        batch.inbound_runs.clear();
        batch.policy = None;
    }
}

/// Puts the packets with a bit in `authentic` through the replay window. Returns whether any passed.
#[inline(always)]
fn accept(
    now: Instant,
    peer: &mut Peer,
    run: &Run,
    packets: &mut [Inbound],
    authentic: u64,
) -> Result<bool, DropReason> {
    let index = run.header.receiver;
    let mut window = peer.transport.window(now, index)?;
    let (mut volume, mut last) = (Volume::default(), None);
    for (packet, place) in packets.iter_mut().zip(0..) {
        // A forged counter must not move the window, so this comes after the tag check.
        if authentic >> place & 1 == 0 {
            continue;
        }
        match window.accept(packet.counter) {
            Ok(()) => {
                volume.add(packet.len.into());
                if let Fate::Port(port, _) = packet.fate {
                    peer.exit = Some(port);
                    peer.ports.insert(port);
                }
                last = Some(packet);
            }
            Err(refusal) => packet.fate = Fate::KernelDrops(refusal.into()),
        }
    }
    let Some(from) = last.and_then(Inbound::origin) else {
        return Ok(false);
    };
    peer.transport.note_accepted(now, index, volume, &from);
    peer.demand.note(run.label.lane(), volume.messages);
    Ok(true)
}

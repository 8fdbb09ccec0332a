//! Shows packets to the taps. Without any, a batch pays one test for each of these.

use std::sync::Weak;

use tightwire_packet::{IpPacket, ethernet};
use tightwire_protocol::Instant;

use crate::batch::Batch;
use crate::policy::Fate;
use crate::{CapturedPacket, Ingress, RxPacket, Tap, TunnelId};

#[derive(Default)]
pub(super) struct Taps(Vec<Weak<Tap>>);

impl Taps {
    pub fn add(&mut self, tap: Weak<Tap>) {
        self.0.retain(|tap| tap.strong_count() > 0);
        self.0.push(tap);
    }

    #[inline(always)]
    pub(crate) fn are_open(&self) -> bool {
        !self.0.is_empty()
    }

    /// A message from the socket has lost its headers, and Linux has seen it.
    #[cold]
    pub(crate) fn show_arrivals(&mut self, now: Instant, slots: &[RxPacket]) {
        self.each(|tap| {
            for RxPacket {
                frame,
                tunnel,
                ingress,
            } in slots
            {
                let is_sealed = match ingress {
                    Ingress::PortPlain { .. } | Ingress::Tun => false,
                    Ingress::PortSealed { .. } => true,
                    Ingress::Socket { .. } => continue,
                };
                show(tap, *tunnel, frame, sighting(now, is_sealed, is_sealed));
            }
        });
    }

    #[cold]
    pub(crate) fn show_sealed(&mut self, now: Instant, batch: &Batch) {
        self.each(|tap| {
            for packet in batch.outbound.iter().filter(|packet| packet.to_port) {
                let run = &batch.outbound_runs[usize::from(packet.run)].run;
                let bytes = &packet.frame[ethernet::header_len(&packet.frame)..];
                show(
                    tap,
                    run.label.peer().tunnel,
                    bytes,
                    sighting(now, true, false),
                );
            }
        });
    }

    /// To be called once the replay window has had its say.
    #[cold]
    pub(crate) fn show_opened(&mut self, now: Instant, batch: &Batch) {
        self.each(|tap| {
            for packet in &batch.inbound {
                let start = match packet.fate {
                    Fate::Port(_, header) => header.into(),
                    Fate::Tunnel(_) | Fate::Linux | Fate::SourceViolations => 0,
                    Fate::Keepalive | Fate::KernelDrops(_) => continue,
                };
                let seen = CapturedPacket {
                    is_source_refused: matches!(packet.fate, Fate::SourceViolations),
                    ..sighting(now, false, true)
                };
                let run = &batch.inbound_runs[usize::from(packet.run)];
                show(tap, run.label.peer().tunnel, &packet.frame[start..], seen);
            }
        });
    }

    fn each(&mut self, visit: impl Fn(&Tap)) {
        (self.0).retain(|tap| tap.upgrade().inspect(|tap| visit(tap)).is_some());
    }
}

fn sighting<'a>(at: Instant, is_sealed: bool, is_inbound: bool) -> CapturedPacket<&'a [u8]> {
    CapturedPacket {
        at,
        is_sealed,
        is_inbound,
        is_source_refused: false,
        bytes: &[],
    }
}

/// Leaves out the padding.
fn show(tap: &Tap, tunnel: TunnelId, padded: &[u8], seen: CapturedPacket<&[u8]>) {
    if let Some(packet) = IpPacket::parse(padded) {
        let bytes = packet.bytes();
        tap.offer(tunnel, CapturedPacket { bytes, ..seen });
    }
}

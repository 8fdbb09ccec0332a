//! Copies packets to the open taps. Without a tap, a batch pays two tests.

use std::sync::Weak;

use tightwire_packet::{IpPacket, ethernet};
use tightwire_protocol::Instant;

use super::{Action, Batch, Packet};
use crate::{CapturedPacket, DropReason, Ingress, Tap};

#[derive(Default)]
pub(crate) struct Taps(Vec<Weak<Tap>>);

impl Taps {
    pub fn add(&mut self, tap: Weak<Tap>) {
        self.0.retain(|tap| tap.strong_count() > 0);
        self.0.push(tap);
    }

    /// Captures the packets as they arrive. A message from the socket is left out, because it has
    /// lost its headers and Linux has seen it.
    #[inline(always)]
    pub(super) fn capture_received(&mut self, now: Instant, batch: &Batch) {
        if !self.0.is_empty() {
            self.capture(now, batch, |packet| match packet.ingress {
                Ingress::Socket { .. } => None,
                _ => Some((0, packet.ingress.is_encrypted())),
            });
        }
    }

    /// Captures the packets that the cipher has made, but for those that go to the socket.
    #[inline(always)]
    pub(super) fn capture_processed(&mut self, now: Instant, batch: &Batch) {
        if !self.0.is_empty() {
            self.capture(now, batch, |packet| match packet.action {
                Action::Transmit(_) => Some((
                    ethernet::header_len(&packet.frame),
                    !packet.ingress.is_encrypted(),
                )),
                Action::Relay(_) | Action::WriteTun | SOURCE_REFUSED => Some((0, false)),
                _ => None,
            });
        }
    }

    /// `select` returns where a packet's IP header starts, and whether the packet is encrypted.
    #[cold]
    fn capture(
        &mut self,
        at: Instant,
        batch: &Batch,
        select: fn(&Packet) -> Option<(usize, bool)>,
    ) {
        self.0.retain(|tap| {
            let Some(tap) = tap.upgrade() else {
                return false;
            };
            for packet in &batch.packets.0 {
                if let Some((start, is_encrypted)) = select(packet)
                    && let Some(ip) = IpPacket::parse(&packet.frame[start..])
                {
                    let captured = CapturedPacket {
                        at,
                        is_encrypted,
                        is_inbound: packet.ingress.is_encrypted(),
                        is_source_not_allowed: packet.action == SOURCE_REFUSED,
                        bytes: ip.bytes(),
                    };
                    tap.offer(packet.tunnel, captured);
                }
            }
            true
        });
    }
}

const SOURCE_REFUSED: Action = Action::Drop(DropReason::SourceNotAllowed);

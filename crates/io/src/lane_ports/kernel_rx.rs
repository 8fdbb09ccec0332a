//! Reads packets from the TUN devices and UDP sockets into frames.

use std::io;
use std::sync::Arc;

use tightwire_dataplane::{Frame, Ingress, Pools, Ports, RxPacket, Slots, TunnelId, UmemId};
use tightwire_packet::Ecn;
use tightwire_packet::offload::{Segmenter, VirtioNetHdr};

use super::bursts::MIN_BURST;
use super::kernel_path::Descriptor;
use super::{Bursts, KernelPath, LanePorts};
use crate::tun;
use crate::udp::{Datagram, Inbox};

/// One descriptor of one tunnel.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TunnelFd {
    pub tunnel: TunnelId,
    pub descriptor: Descriptor,
}

/// Holds the rest of the last read, since one read may bring more packets than fit a batch.
pub(super) struct KernelRx {
    /// The descriptor that the held packets have come from.
    pub origin: TunnelFd,
    inbox: Inbox,
    gso_packet: Box<[u8]>,
    segmenter: Option<Segmenter>,
    bursts: Arc<Bursts>,
}

impl KernelRx {
    pub fn new(bursts: Arc<Bursts>) -> Self {
        Self {
            origin: TunnelFd {
                tunnel: TunnelId(0),
                descriptor: Descriptor::Missteered,
            },
            inbox: Inbox::default(),
            gso_packet: vec![0; VirtioNetHdr::LEN + usize::from(u16::MAX) + 1].into(),
            segmenter: None,
            bursts,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.is_empty()
            && self
                .segmenter
                .as_ref()
                .and_then(Segmenter::next_len)
                .is_none()
    }

    /// Reads until the batch is full or frames run out, and returns whether the descriptor may have
    /// more. No packets may be held at the call.
    pub fn read(
        &mut self,
        origin: TunnelFd,
        path: &KernelPath,
        pools: &mut Pools,
        slots: &mut Slots,
    ) -> io::Result<bool> {
        self.origin = origin;
        let mut has_more = true;
        while has_more && self.is_empty() && !slots.is_full() && pools[UmemId::KERNEL].has_free() {
            has_more = match origin.descriptor {
                Descriptor::Socket(index) => self.read_socket(index, path)?,
                Descriptor::Missteered => self.take_missteered(path, pools, slots),
                Descriptor::Tun(queue) => {
                    let (offload, whole) = tun::read(&path.tun, queue, &mut self.gso_packet)?;
                    self.segmenter = Some(Segmenter::new(offload, whole));
                    true
                }
            };
            self.drain(path, pools, slots);
        }
        Ok(has_more)
    }

    /// Moves held packets into the batch. `path` must belong to their tunnel.
    pub fn drain(&mut self, path: &KernelPath, pools: &mut Pools, slots: &mut Slots) {
        let tunnel = self.origin.tunnel;
        while !self.is_empty() && !slots.is_full() {
            let is_sealed = !self.inbox.is_empty();
            let headroom = if is_sealed {
                LanePorts::SOCKET_HEADROOM
            } else {
                LanePorts::TUN_HEADROOM
            };
            let Some(mut frame) = pools[UmemId::KERNEL].take(headroom, 0) else {
                return;
            };
            if let Some(datagram) = self.inbox.pop() {
                if datagram.is_data() {
                    slots.push(rx_packet(tunnel, frame, &datagram));
                    continue;
                }
                path.udp.hand_over_missteered(&datagram);
                pools.put(frame);
            } else if let Some(segmenter) = &mut self.segmenter {
                // A packet exceeds a frame only if the MTU was raised by hand. The frame then stays
                // empty, and the lane counts it as a drop.
                match segmenter.next_len().filter(|&len| len <= frame.tailroom()) {
                    Some(len) => {
                        frame.grow_back(len);
                        segmenter.write_next(&self.gso_packet[VirtioNetHdr::LEN..], &mut frame);
                    }
                    None => self.segmenter = None,
                }
                slots.push(RxPacket {
                    frame,
                    tunnel,
                    ingress: Ingress::Tun,
                });
            }
        }
    }

    fn read_socket(&mut self, index: usize, path: &KernelPath) -> io::Result<bool> {
        let has_more = path.udp.receive(index, &mut self.inbox)?;
        if self.inbox.datagrams() >= MIN_BURST {
            self.bursts.note();
        }
        Ok(has_more)
    }

    fn take_missteered(&self, path: &KernelPath, pools: &mut Pools, slots: &mut Slots) -> bool {
        let Some(frame) = pools[UmemId::KERNEL].take(LanePorts::SOCKET_HEADROOM, 0) else {
            return true;
        };
        let Some(held) = path.udp.missteered().pop() else {
            pools.put(frame);
            return false;
        };
        slots.push(rx_packet(self.origin.tunnel, frame, &held.datagram()));
        true
    }
}

/// A datagram that is longer than any message is truncated, and then fails authentication.
fn rx_packet(tunnel: TunnelId, mut frame: Frame, datagram: &Datagram) -> RxPacket {
    let len = datagram.bytes.len().min(frame.tailroom());
    frame.grow_back(len);
    frame.copy_from_slice(&datagram.bytes[..len]);
    RxPacket::from_socket(frame, tunnel, datagram.from, Ecn::from_tos(datagram.tos))
}

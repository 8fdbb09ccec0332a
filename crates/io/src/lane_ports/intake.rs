//! Turns what a lane reads from Linux into packets. One read may hold more than a batch has room for.

use std::io;

use tightwire_dataplane::{Frame, Ingress, Pools, Ports, RxPacket, Slots, TunnelId, UmemId};
use tightwire_packet::Ecn;
use tightwire_packet::offload::{Offload, Segmenter};

use super::kernel_path::Descriptor;
use super::{KernelPath, LanePorts};
use crate::udp::{Datagram, Inbox};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Inlet {
    pub tunnel: TunnelId,
    pub descriptor: Descriptor,
}

pub(super) struct Intake {
    /// Where all that is left has come from.
    pub inlet: Inlet,
    inbox: Inbox,
    super_packet: Box<[u8]>,
    cutter: Option<Segmenter>,
}

impl Intake {
    pub fn new() -> Self {
        Self {
            inlet: Inlet {
                tunnel: TunnelId(0),
                descriptor: Descriptor::Strays,
            },
            inbox: Inbox::default(),
            super_packet: vec![0; Offload::LEN + usize::from(u16::MAX) + 1].into(),
            cutter: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.inbox.is_empty() && self.cutter.as_ref().and_then(Segmenter::next_len).is_none()
    }

    /// It must be empty. Reads until the batch is full or frames are short. Returns whether `inlet`
    /// may have more.
    pub fn read(
        &mut self,
        inlet: Inlet,
        path: &KernelPath,
        pools: &mut Pools,
        slots: &mut Slots,
    ) -> io::Result<bool> {
        self.inlet = inlet;
        let mut has_more = true;
        while has_more && self.is_empty() && !slots.is_full() && pools[UmemId::KERNEL].has_free() {
            has_more = match inlet.descriptor {
                Descriptor::Socket(place) => match path.udp.iter().nth(place) {
                    Some(socket) => self.inbox.fill(socket)?,
                    None => false,
                },
                Descriptor::Strays => self.take_stray(path, pools, slots),
                Descriptor::Tun(queue) => {
                    let (offload, whole) = path.tun.read(queue, &mut self.super_packet)?;
                    self.cutter = Some(Segmenter::new(offload, whole));
                    true
                }
            };
            self.drain(path, pools, slots);
        }
        Ok(has_more)
    }

    /// `path` is that of its tunnel.
    pub fn drain(&mut self, path: &KernelPath, pools: &mut Pools, slots: &mut Slots) {
        let tunnel = self.inlet.tunnel;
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
                    slots.push(arrival(tunnel, frame, &datagram));
                    continue;
                }
                path.udp.pass_over(&datagram);
                pools.put(frame);
            } else if let Some(cutter) = &mut self.cutter {
                // Only a device whose MTU was raised by hand has a longer one. Empty, it is counted.
                match cutter.next_len().filter(|&len| len <= frame.tailroom()) {
                    Some(len) => {
                        frame.grow_back(len);
                        cutter.cut(&self.super_packet[Offload::LEN..], &mut frame);
                    }
                    None => self.cutter = None,
                }
                slots.push(RxPacket {
                    frame,
                    tunnel,
                    ingress: Ingress::Tun,
                });
            }
        }
    }

    fn take_stray(&self, path: &KernelPath, pools: &mut Pools, slots: &mut Slots) -> bool {
        let Some(frame) = pools[UmemId::KERNEL].take(LanePorts::SOCKET_HEADROOM, 0) else {
            return true;
        };
        let Some(stray) = path.udp.strays().pop() else {
            pools.put(frame);
            return false;
        };
        slots.push(arrival(self.inlet.tunnel, frame, &stray.datagram()));
        true
    }
}

/// A datagram that is longer than any message is cut off, and then fails its tag.
fn arrival(tunnel: TunnelId, mut frame: Frame, datagram: &Datagram) -> RxPacket {
    let len = datagram.bytes.len().min(frame.tailroom());
    frame.grow_back(len);
    frame.copy_from_slice(&datagram.bytes[..len]);
    RxPacket::from_socket(frame, tunnel, datagram.from, Ecn::from_tos(datagram.tos))
}

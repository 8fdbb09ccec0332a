//! Batches a lane's writes to the TUN devices and UDP sockets, so that few system calls carry them.

use std::sync::Arc;

use tightwire_dataplane::{KernelDrops, TunnelId};
use tightwire_packet::offload::{Coalescer, VirtioNetHdr};
use tightwire_packet::{IpPacket, Transport};
use tightwire_protocol::{Endpoint, data};

use super::{KernelPath, UdpGro};
use crate::tun;
use crate::udp::Outbox;

/// With fewer datagrams in a flush, merging is not worth reading the rules.
const MIN_BURST: usize = 8;

/// Indexed by tunnel.
type Paths = [Option<Arc<KernelPath>>];

pub(super) struct KernelTx {
    /// The tunnel that all waiting packets belong to.
    tunnel: TunnelId,
    outbox: Outbox,
    gro: Coalescer,
    udp_gro: Arc<UdpGro>,
    /// The UDP packets for the TUN device since the last flush.
    datagrams: usize,
    /// The packets that Linux has refused, with at most one entry for each tunnel.
    refused: Vec<KernelDrops>,
}

impl KernelTx {
    pub fn new(tunnels: usize, udp_gro: Arc<UdpGro>) -> Self {
        Self {
            tunnel: TunnelId(0),
            outbox: Outbox::default(),
            gro: Coalescer::default(),
            udp_gro,
            datagrams: 0,
            refused: Vec::with_capacity(tunnels),
        }
    }

    pub fn write_tun(&mut self, paths: &Paths, tunnel: TunnelId, packet: &[u8]) -> bool {
        let Some(path) = self.switch_to(paths, tunnel) else {
            return false;
        };
        let may_merge = path.tun.has_offloads && self.may_merge(packet);
        if may_merge && self.gro.segments() > 0 && self.gro.push(packet) {
            return true;
        }
        self.flush_tun(path);
        may_merge && self.gro.push(packet)
            || tun::write(&path.tun, VirtioNetHdr::default(), packet).is_ok()
    }

    #[inline]
    fn may_merge(&mut self, packet: &[u8]) -> bool {
        let is_udp = |it: &IpPacket<_>| it.protocol() == Transport::Udp as u8;
        let Some(datagram) = IpPacket::parse(packet).filter(is_udp) else {
            return true;
        };
        self.datagrams += 1;
        // A traceroute's probes must each get their own error.
        self.udp_gro.is_allowed() && datagram.is_plainly_forwardable()
    }

    pub fn send_udp(
        &mut self,
        paths: &Paths,
        tunnel: TunnelId,
        to: &Endpoint,
        tos: u8,
        message: &[u8],
    ) -> bool {
        let Some(path) = self.switch_to(paths, tunnel) else {
            return false;
        };
        // A keepalive is not counted as a packet, so it must not be counted among later drops.
        let is_keepalive = message.len() <= data::OVERHEAD;
        if is_keepalive || !self.outbox.has_room(message) {
            self.flush_udp(path);
        }
        if is_keepalive {
            return path.udp.send(to, tos, message).is_ok();
        }
        self.outbox.push(&path.udp, to, tos, message);
        true
    }

    #[inline]
    pub fn flush(&mut self, paths: &Paths) {
        if std::mem::take(&mut self.datagrams) >= MIN_BURST {
            self.udp_gro.note_burst();
        }
        if (!self.outbox.is_empty() || self.gro.segments() > 0)
            && let Some(path) = &paths[usize::from(self.tunnel.0)]
        {
            self.flush_udp(path);
            self.flush_tun(path);
        }
    }

    #[inline]
    pub(crate) fn take_kernel_drops(&mut self) -> Option<KernelDrops> {
        self.refused.pop()
    }

    fn switch_to<'a>(&mut self, paths: &'a Paths, tunnel: TunnelId) -> Option<&'a KernelPath> {
        if tunnel != self.tunnel {
            self.flush(paths);
            self.tunnel = tunnel;
        }
        paths[usize::from(tunnel.0)].as_deref()
    }

    fn flush_udp(&mut self, path: &KernelPath) {
        let sealed = self.outbox.send(&path.udp);
        self.note_refused(sealed, 0);
    }

    fn flush_tun(&mut self, path: &KernelPath) {
        let segments = self.gro.segments();
        if segments > 0 {
            let (offload, whole) = self.gro.finish();
            let is_refused = tun::write(&path.tun, offload, whole).is_err();
            self.note_refused(0, if is_refused { segments } else { 0 });
        }
    }

    fn note_refused(&mut self, sealed: usize, opened: usize) {
        let tunnel = self.tunnel;
        if sealed + opened == 0 {
            return;
        }
        match self.refused.iter_mut().find(|it| it.tunnel == tunnel) {
            Some(known) => {
                (known.sealed, known.opened) = (known.sealed + sealed, known.opened + opened)
            }
            None => self.refused.push(KernelDrops {
                tunnel,
                sealed,
                opened,
            }),
        }
    }
}

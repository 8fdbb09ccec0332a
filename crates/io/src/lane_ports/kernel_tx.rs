//! Batches a lane's writes to the TUN devices and UDP sockets, so that few system calls carry them.
//! Linux copies each packet straight from its frame.

use std::sync::Arc;

use tightwire_dataplane::{BATCH, Frame, KernelDrops, Pools, TunnelId};
use tightwire_packet::offload::{Coalescer, VirtioNetHdr};
use tightwire_packet::{Ecn, FlowKey, IpPacket, Transport};
use tightwire_protocol::{Endpoint, data};

use super::bursts::MIN_BURST;
use super::udp_gro::Merging;
use super::{Bursts, KernelPath, KernelPaths, UdpGro};
use crate::tun;
use crate::udp::Outbox;

/// Indexed by tunnel.
type Paths = [Option<Arc<KernelPath>>];

pub(super) struct KernelTx {
    /// The tunnel that all waiting packets belong to.
    tunnel: TunnelId,
    outbox: Box<Outbox<Frame>>,
    gro: Box<Coalescer<Frame, BATCH>>,
    udp_gro: Arc<UdpGro>,
    bursts: Arc<Bursts>,
    /// The UDP packets for the TUN device since the last flush.
    datagrams: usize,
    /// The flow of the last of them.
    last_flow: Option<FlowKey>,
    /// The packets that Linux has refused, with at most one entry for each tunnel.
    refused: Vec<KernelDrops>,
}

impl KernelTx {
    pub fn new(paths: &KernelPaths) -> Self {
        Self {
            tunnel: TunnelId(0),
            outbox: Box::default(),
            gro: Box::default(),
            udp_gro: Arc::clone(&paths.udp_gro),
            bursts: Arc::clone(&paths.bursts),
            datagrams: 0,
            last_flow: None,
            refused: Vec::with_capacity(paths.tunnels()),
        }
    }

    pub fn write_tun(
        &mut self,
        paths: &Paths,
        tunnel: TunnelId,
        mut packet: Frame,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        let Some(path) = self.switch_to(paths, tunnel, pools) else {
            return Err(packet);
        };
        let may_merge = path.tun.has_offloads && self.may_merge(&packet);
        // The packet continues the waiting GSO packet, or else starts the next.
        loop {
            if may_merge {
                match self.gro.push(packet) {
                    Ok(()) => return Ok(()),
                    Err(refused) => packet = refused,
                }
            }
            if self.gro.is_empty() {
                break;
            }
            self.flush_tun(path, pools);
        }
        let written = tun::write(&path.tun, VirtioNetHdr::default(), [&*packet]);
        free_if_sent(written.is_ok(), packet, pools)
    }

    #[inline]
    fn may_merge(&mut self, packet: &[u8]) -> bool {
        let is_udp = |it: &IpPacket<_>| it.protocol() == Transport::Udp as u8;
        let Some(datagram) = IpPacket::parse(packet).filter(is_udp) else {
            return true;
        };
        self.datagrams += 1;
        let is_allowed = match self.udp_gro.merging() {
            Merging::All => true,
            Merging::AllButFirst => {
                let flow = datagram.flow().map(|it| it.key);
                flow.is_some() && std::mem::replace(&mut self.last_flow, flow) == flow
            }
            Merging::None => false,
        };
        // A traceroute's probes must each get their own error.
        is_allowed && datagram.is_plainly_forwardable()
    }

    #[inline(always)]
    pub fn send_udp(
        &mut self,
        paths: &Paths,
        tunnel: TunnelId,
        (to, ecn): (&Endpoint, Ecn),
        message: Frame,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        let Some(path) = self.switch_to(paths, tunnel, pools) else {
            return Err(message);
        };
        // A keepalive is not counted as a packet, so it must not be counted among later drops.
        let is_keepalive = message.len() <= data::OVERHEAD;
        if is_keepalive || self.outbox.is_full() {
            self.flush_udp(path, pools);
        }
        if is_keepalive {
            let sent = path.udp.send(to, ecn as u8, &message);
            return free_if_sent(sent.is_ok(), message, pools);
        }
        self.outbox.push(&path.udp, to, ecn as u8, message);
        Ok(())
    }

    /// A lane flushes before it applies updates, so the waiting packets' tunnel is still open.
    #[inline]
    pub fn flush(&mut self, paths: &Paths, pools: &mut Pools) {
        self.last_flow = None;
        if std::mem::take(&mut self.datagrams) >= MIN_BURST && self.udp_gro.depends_on_rules() {
            self.bursts.note();
        }
        if !(self.outbox.is_empty() && self.gro.is_empty())
            && let Some(path) = &paths[usize::from(self.tunnel.0)]
        {
            self.flush_udp(path, pools);
            self.flush_tun(path, pools);
        }
    }

    #[inline]
    pub(crate) fn take_kernel_drops(&mut self) -> Option<KernelDrops> {
        self.refused.pop()
    }

    #[inline(always)]
    fn switch_to<'a>(
        &mut self,
        paths: &'a Paths,
        tunnel: TunnelId,
        pools: &mut Pools,
    ) -> Option<&'a KernelPath> {
        if tunnel != self.tunnel {
            self.flush(paths, pools);
            self.tunnel = tunnel;
        }
        paths[usize::from(tunnel.0)].as_deref()
    }

    #[inline(never)]
    fn flush_udp(&mut self, path: &KernelPath, pools: &mut Pools) {
        let sealed = self.outbox.send(&path.udp);
        if self.outbox.drain().map(|frame| pools.put(frame)).count() >= MIN_BURST {
            self.bursts.note();
        }
        self.note_refused(sealed, 0);
    }

    #[inline(never)]
    fn flush_tun(&mut self, path: &KernelPath, pools: &mut Pools) {
        if self.gro.is_empty() {
            return;
        }
        let (offload, parts) = self.gro.finish();
        let is_refused = tun::write(&path.tun, offload, parts).is_err();
        let segments = self.gro.drain().map(|frame| pools.put(frame)).count();
        self.note_refused(0, if is_refused { segments } else { 0 });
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

fn free_if_sent(is_sent: bool, frame: Frame, pools: &mut Pools) -> Result<(), Frame> {
    if !is_sent {
        return Err(frame);
    }
    pools.put(frame);
    Ok(())
}

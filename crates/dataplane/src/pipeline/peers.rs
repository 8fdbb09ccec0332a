//! A lane's peers: their sessions, their paths, and their packets that wait for a handshake.

mod handover;

use std::mem;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;
use tightwire_crypto::TAG_LEN;
use tightwire_packet::{Ecn, IpPacket};
use tightwire_protocol::{Command, Endpoint, Instant, PeerId, Transport};

use super::batch::{CipherWork, Run, RunKeys};
use super::{Action, Batch, Packet, Reporter, Steering};
use crate::buffer::{CACHE_LINE, prefetch};
use crate::control::PeerUpdate;
use crate::counters::{SentCounter, Stats};
use crate::sched::{Demand, Shared, lock};
use crate::{
    BATCH, DropReason, Ingress, Ownership, Path, PeerRef, Pools, PortId, PortSet, Ports, RxPacket,
    Threads, TunnelId, UmemId,
};

/// The cache lines at the start of a [`Peer`], which no ordinary packet touches.
const COLD_LINES: usize = 2;

/// A peer is aligned to cache lines, because its neighbours in memory may belong to other cores.
#[repr(C, align(64))]
pub(crate) struct Peer {
    /// The endpoint that `path` leads to.
    path_endpoint: Option<Endpoint>,
    pub(super) transport: Transport,
    pub(super) demand: Demand,
    keeps_source: bool,
    /// The port by which the last decrypted packet left.
    pub(super) last_egress: Option<PortId>,
    /// The ports by which this lane has sent the peer's packets. A migration waits for them.
    pub(super) ports: PortSet,
    /// Whether the peer is in the reporter's two lists.
    pub(super) is_listed_active: bool,
    pub(super) is_listed_staged: bool,
    pub(super) path: Path,
}

impl Peer {
    fn new() -> Self {
        Self {
            path_endpoint: None,
            transport: Transport::new(),
            demand: Demand::default(),
            keeps_source: true,
            last_egress: None,
            ports: PortSet::default(),
            is_listed_active: false,
            is_listed_staged: false,
            path: Path::Socket,
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(&self) {
        let lines = (COLD_LINES * CACHE_LINE..size_of::<Self>()).step_by(CACHE_LINE);
        lines.for_each(|offset| prefetch(std::ptr::from_ref(self).wrapping_byte_add(offset)));
    }

    /// Fetches the session's deadlines and keys' addresses, and the start of its replay window.
    #[inline(always)]
    pub(super) fn prefetch_session(&self) {
        self.transport.current().inspect(|&it| prefetch(it));
    }

    /// After a peer has roamed, the socket sends until the control thread has the new path.
    pub(super) fn forget_outdated_path(&mut self) {
        // A peer whose packets merely arrive on another device is still reached by the same path.
        let addresses = |endpoint: &Endpoint| endpoint.arriving_on(0);
        if self.path_endpoint.as_ref().map(addresses) != self.transport.endpoint().map(addresses) {
            (self.path, self.path_endpoint) = (Path::Socket, None);
            self.keeps_source = true;
        }
    }
}

/// What one lane has of a peer.
pub(crate) enum PeerSlot {
    Owned(Box<Peer>),
    /// This lane owns the peer, which has had no endpoint or packet yet and so needs no memory.
    Unused,
    Shared(Arc<Mutex<Peer>>),
    OnAnotherLane,
}

impl PeerSlot {
    /// Makes a new peer. Returns for each lane its slot, and the lane that takes the peer's packets.
    pub fn for_lanes(threads: Threads, owner: u8) -> impl Iterator<Item = (u8, Self)> {
        let is_shared = threads.ownership == Ownership::Shared;
        let shared = is_shared.then(|| Arc::new(Mutex::new(Peer::new())));
        (0..threads.lanes as u8).map(move |lane| match &shared {
            Some(peer) => (lane, Self::Shared(Arc::clone(peer))),
            None if owner == lane => (lane, Self::Unused),
            None => (owner, Self::OnAnotherLane),
        })
    }

    #[inline(always)]
    fn with<T>(&mut self, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        let mut guard;
        let peer = match self {
            Self::Owned(peer) => &mut **peer,
            Self::Shared(peer) => {
                guard = lock(peer);
                &mut *guard
            }
            Self::Unused => self.allocate(),
            Self::OnAnotherLane => return None,
        };
        Some(work(peer))
    }

    /// As [`Self::with`], for work on all peers, which an unused peer does not need.
    fn if_used<T>(&mut self, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        match self {
            Self::Unused => None,
            _ => self.with(work),
        }
    }

    #[cold]
    fn allocate(&mut self) -> &mut Peer {
        *self = Self::Owned(Box::new(Peer::new()));
        let Self::Owned(peer) = self else {
            unreachable!("the slot has just been set")
        };
        peer
    }
}

/// A removed tunnel stays as one without peers, so that packets in flight need no special case.
#[derive(Default)]
pub(crate) struct TunnelPeers {
    /// By local session index. We draw the indices at random, so no sender can make them collide.
    sessions: FxHashMap<u32, PeerId>,
    slots: Vec<PeerSlot>,
}

/// By tunnel.
pub(super) struct PeerTable(Vec<TunnelPeers>);

impl PeerTable {
    #[inline(always)]
    fn slot(&mut self, id: PeerRef) -> Option<&mut PeerSlot> {
        self.0[usize::from(id.tunnel.0)]
            .slots
            .get_mut(id.peer.0 as usize)
    }

    #[inline(always)]
    pub fn owned(&self, id: PeerRef) -> Option<&Peer> {
        match self.0[usize::from(id.tunnel.0)]
            .slots
            .get(id.peer.0 as usize)?
        {
            PeerSlot::Owned(peer) => Some(peer),
            _ => None,
        }
    }

    /// Returns `None` if the peer is on another lane, or if its tunnel has been removed.
    #[inline(always)]
    pub fn with<T>(&mut self, id: PeerRef, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        self.slot(id)?.with(work)
    }
}

pub(crate) struct Peers {
    shared: Arc<Shared>,
    lane: usize,
    table: PeerTable,
    reporter: Reporter,
    had_many_in_last_batch: bool,
}

/// What the stages use.
impl Peers {
    pub fn new(shared: Arc<Shared>, lane: usize, tunnels: usize, reporter: Reporter) -> Self {
        Self {
            shared,
            lane,
            table: PeerTable((0..tunnels).map(|_| TunnelPeers::default()).collect()),
            reporter,
            had_many_in_last_batch: false,
        }
    }

    #[inline(always)]
    pub(super) fn find_session(&self, tunnel: TunnelId, index: u32) -> Option<PeerId> {
        self.table.0[usize::from(tunnel.0)]
            .sessions
            .get(&index)
            .copied()
    }

    #[inline(always)]
    pub(super) fn with<T>(&mut self, id: PeerRef, work: impl FnOnce(&mut Peer) -> T) -> Option<T> {
        self.table.with(id, work)
    }

    /// As [`Self::with`], for work that the control thread has to hear of.
    #[inline(always)]
    pub(super) fn handle_packets<T>(
        &mut self,
        id: PeerRef,
        work: impl FnOnce(&mut Peer) -> T,
    ) -> Option<T> {
        self.table.with(
            id,
            #[inline(always)]
            |peer| {
                let outcome = work(peer);
                self.reporter.note_packets(peer, id);
                outcome
            },
        )
    }

    #[inline(always)]
    pub(super) fn are_shared(&self) -> bool {
        self.shared.threads.ownership == Ownership::Shared
    }

    /// Borrows the keys of a run that `assign_keys` has just made for a peer of this lane alone.
    #[inline(always)]
    pub(super) fn keys_of(&self, now: Instant, run: &Run) -> RunKeys<'_> {
        let keys = self.table.owned(run.peer).and_then(|peer| {
            let key = match run.work {
                CipherWork::Decrypt => peer.transport.receive_key(now, run.header.receiver).ok()?,
                _ => peer.transport.current()?.send_key(),
            };
            let route = peer.path.port_route();
            Some(RunKeys { key, route })
        });
        keys.expect("no key changes between `assign_keys` and the cipher")
    }

    #[cold]
    pub(super) fn note_egress(&mut self, id: PeerRef, port: PortId) {
        self.table.with(id, |peer| {
            peer.last_egress = Some(port);
            peer.ports.insert(port);
        });
    }

    /// The addresses that the UDP socket sends to and from.
    pub(super) fn socket_endpoint(&mut self, id: PeerRef) -> Option<Endpoint> {
        self.table.with(id, |peer| match peer.keeps_source {
            true => peer.transport.endpoint().copied(),
            false => peer.transport.endpoint().map(|it| it.without_local()),
        })?
    }

    #[inline(always)]
    pub(super) fn note_batch(&mut self, batch: &Batch, packets: usize) {
        self.had_many_in_last_batch = batch.has_many_peers();
        self.shared.load[self.lane].packets.add(packets as u64);
    }

    /// If so, the next batch's peers are unlikely to be in the cache.
    #[inline(always)]
    pub(super) fn had_many_in_last_batch(&self) -> bool {
        self.had_many_in_last_batch
    }

    /// Starts to fetch the state of the packets' peers. Each step follows a pointer that the step
    /// before has fetched, so it is taken for all packets before the next begins.
    #[inline(never)]
    pub(super) fn prefetch(&self, packets: &[Packet]) {
        let mut peers = ArrayVec::<_, BATCH>::new();
        peers.extend(packets.iter().filter_map(|it| {
            Some((
                self.table.owned(it.peer_ref())?,
                it.action == Action::Decrypt,
            ))
        }));
        peers.iter().for_each(|it| it.0.prefetch());
        peers.iter().for_each(|it| it.0.prefetch_session());
        let sessions = || (peers.iter()).filter_map(|it| Some((it.0.transport.current()?, it.1)));
        for (session, is_decrypt) in sessions() {
            let [send_key, receive_key, window] = session.addresses();
            let key = if is_decrypt { receive_key } else { send_key };
            // A key spans from its reference count to its last byte.
            prefetch(key.wrapping_sub(16));
            prefetch(key.wrapping_add(31));
            if is_decrypt {
                prefetch(window);
            }
        }
    }

    /// Copies one peer's packets out of their frames, to wait for a handshake.
    #[cold]
    pub(super) fn stage(&mut self, packets: &mut [Packet], stats: &mut Stats) {
        let id = packets[0].peer_ref();
        self.table.with(id, |peer| {
            let budget = &mut lock(&self.shared.staging);
            for packet in packets {
                let dropped = peer.transport.stage(packet.plaintext(), budget);
                stats
                    .of(id.tunnel)
                    .count_drops(DropReason::NoSession, dropped);
                packet.action = Action::Consume;
            }
            // Another lane that shares the peer may have installed a session since we asked.
            self.reporter.list_staged(peer, id);
        });
    }

    /// Whether any peer may have staged packets or a keepalive to send.
    #[inline(always)]
    pub(super) fn has_staged(&self) -> bool {
        self.reporter.first_staged().is_some()
    }

    /// Copies staged packets and keepalives into frames, as far as there are keys, slots and frames.
    #[cold]
    pub(super) fn take_staged<P: Ports>(
        &mut self,
        now: Instant,
        pools: &mut Pools,
        steering: &Steering,
    ) -> ArrayVec<Packet, BATCH> {
        let mut packets = ArrayVec::new();
        while let Some(id) = self.reporter.first_staged()
            && !packets.is_full()
            && let Some(mut frame) = pools[UmemId::KERNEL].take(P::TUN_HEADROOM, 0)
        {
            let text = self.table.with(id, |peer| {
                // A migrating peer takes its staged packets along.
                let budget = (!steering.is_migrating(id)).then(|| lock(&self.shared.staging));
                let text = budget.and_then(|mut it| peer.transport.poll_unsent(now, &mut it));
                peer.is_listed_staged = text.is_some();
                text
            });
            let Some(text) = text.flatten() else {
                self.reporter.unlist_first_staged();
                pools.put(frame);
                continue;
            };
            let action = match frame.resize(text.len() + TAG_LEN) {
                true => {
                    frame[..text.len()].copy_from_slice(&text);
                    Action::Encrypt
                }
                false => Action::Drop(DropReason::Oversized),
            };
            let (tunnel, ingress) = (id.tunnel, Ingress::Tun);
            packets.push(Packet {
                action,
                peer: id.peer,
                ecn: IpPacket::parse(&text).map_or(Ecn::NotEct, |it| it.ecn().encapsulated()),
                rx_lane: self.lane as u8,
                counts_as: match text.is_empty() {
                    true => SentCounter::Keepalive,
                    false => SentCounter::KernelEncrypted,
                },
                ..RxPacket {
                    frame,
                    tunnel,
                    ingress,
                }
                .into()
            });
        }
        packets
    }

    #[inline]
    pub(super) fn flush_reports(&mut self, now: Instant) {
        self.reporter.flush(now, &mut self.table);
    }

    /// When the lane has to poll again to send its reports.
    pub fn next_report(&self) -> Option<Instant> {
        self.reporter.deadline()
    }
}

/// What updates from the control thread use.
impl Peers {
    /// Gives the slot the tunnel's next peer number.
    pub fn add(&mut self, tunnel: TunnelId, slot: PeerSlot) {
        self.table.0[usize::from(tunnel.0)].slots.push(slot);
        (self.reporter).reserve(self.table.0.iter().map(|it| it.slots.len()).sum());
    }

    pub fn set_session(&mut self, tunnel: TunnelId, index: u32, peer: Option<PeerId>) {
        let sessions = &mut self.table.0[usize::from(tunnel.0)].sessions;
        match peer {
            Some(peer) => sessions.insert(index, peer),
            None => sessions.remove(&index),
        };
    }

    pub fn update(&mut self, now: Instant, id: PeerRef, update: PeerUpdate, stats: &mut Stats) {
        self.table.with(id, |peer| {
            let command = match update {
                PeerUpdate::Command(command) => Some(command),
                // It is taken under the peer's lock, so that commands keep their order.
                PeerUpdate::SharedCommand(once) => lock(&once).take(),
                PeerUpdate::Path(new) if peer.transport.endpoint() == Some(&new.endpoint) => {
                    (peer.path, peer.path_endpoint) = (new.path, Some(new.endpoint));
                    peer.keeps_source = new.keeps_source;
                    None
                }
                PeerUpdate::Path(_) => None,
            };
            if let Some(command) = command {
                let dropped =
                    (peer.transport).handle_command(now, command, &mut lock(&self.shared.staging));
                stats
                    .of(id.tunnel)
                    .count_drops(DropReason::NoSession, dropped);
                self.reporter.note_change(peer, id);
            }
        });
    }

    pub fn remove_tunnel(&mut self, now: Instant, tunnel: TunnelId) -> TunnelPeers {
        let mut removed = mem::take(&mut self.table.0[usize::from(tunnel.0)]);
        for slot in &mut removed.slots {
            // This returns the peer's share of the budget, which all tunnels have in common.
            slot.if_used(|peer| {
                let budget = &mut lock(&self.shared.staging);
                (peer.transport).handle_command(now, Command::DropStaged, budget)
            });
        }
        removed
    }

    /// Reports all activity now, without waiting for the next summary.
    pub fn report_activity(&mut self, now: Instant) {
        self.reporter.report_active(now, &mut self.table);
    }

    /// Sends every peer's packets through the socket, until new paths come.
    pub fn forget_ports(&mut self) {
        for slot in self.table.0.iter_mut().flat_map(|it| &mut it.slots) {
            slot.if_used(|peer| {
                peer.last_egress = None;
                if matches!(peer.path, Path::Port(_)) {
                    peer.path = Path::Socket;
                }
            });
        }
    }

    /// Returns the ports by which the peer's packets have left since the last call.
    pub fn take_ports(&mut self, id: PeerRef) -> PortSet {
        let take = |peer: &mut Peer| {
            // `forward` notes a port only if it differs from this one.
            peer.last_egress = None;
            mem::take(&mut peer.ports)
        };
        self.table.with(id, take).unwrap_or_default()
    }

    pub fn is_here(&mut self, id: PeerRef) -> bool {
        self.table.with(id, |_| ()).is_some()
    }

    /// Takes a migrating peer off this lane. [`Self::unlist_departed`] must follow.
    pub fn release(&mut self, id: PeerRef) -> Option<Box<Peer>> {
        match mem::replace(self.table.slot(id)?, PeerSlot::OnAnotherLane) {
            PeerSlot::Owned(peer) => Some(peer),
            PeerSlot::Unused => Some(Box::new(Peer::new())),
            _ => None,
        }
    }

    pub fn unlist_departed(&mut self) {
        (self.reporter).retain(|id| self.table.with(id, |_| ()).is_some());
    }

    /// Takes over a migrating peer, with whatever its old lane had yet to report or send.
    pub fn adopt(&mut self, id: PeerRef, mut peer: Box<Peer>) {
        if let Some(slot) = self.table.slot(id) {
            (peer.is_listed_active, peer.is_listed_staged) = (false, false);
            self.reporter.note_change(&mut peer, id);
            *slot = PeerSlot::Owned(peer);
        }
    }
}

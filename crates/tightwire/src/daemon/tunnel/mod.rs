//! A tunnel on the control thread: the protocol's control half, joined to its sockets and its lanes.

mod apply;
mod duty;
mod file;
pub mod missing;
mod names;
mod peers;
mod recovery;
mod sockets;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use file::{File, has_file};
pub use peers::Peers;
use rand::TryRng;
use rand::rngs::SysRng;
use tightwire_config as config;
use tightwire_dataplane::{PeerRef, TunnelId};
use tightwire_host::netlink::{Flow, Netlink};
use tightwire_host::provision::{self, Defences, Device};
use tightwire_io::udp::{Inbox, Listener};
use tightwire_protocol::limits::HANDSHAKE_QUEUE_LEN;
use tightwire_protocol::{self as protocol, Action, Endpoint, Instant, PrivateKey, PublicKey};
use tightwire_sys::{Context, clock};

use self::duty::Duty;
use self::names::Names;
use self::recovery::Saving;
use self::sockets::Descriptors;
use super::control::Common;
use super::peer_routes::PeerRoutes;
use super::resolver::Answer;
use super::supervisor::{Kept, WgQuickDown};
use crate::Failure;
use crate::api::uapi;
use crate::daemon::saved::clock_mark::ClockMark;
use crate::daemon::saved::state::State;

/// Datagrams to read from a socket in one round. Far more than are worked off, so that a flood
/// piles up where the protocol sees it and answers with cookies, and not in the kernel.
const READ_BUDGET: usize = HANDSHAKE_QUEUE_LEN;
/// Handshakes to work off in one round: about two milliseconds.
const HANDSHAKE_BUDGET: usize = 16;

/// What the lane and Linux know a tunnel by.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub id: TunnelId,
    pub device: u32,
    pub listen_port: u16,
    pub mark: Option<u32>,
}

impl Identity {
    pub fn flow_to(&self, endpoint: Endpoint) -> Flow {
        Flow {
            source: endpoint.local(),
            source_port: self.listen_port,
            destination: endpoint.remote(),
            mark: self.mark,
        }
    }
}

pub struct Tunnel {
    pub name: String,
    pub identity: Identity,
    pub mtu: u16,
    pub file: File,
    /// As at the start, when they decided the MTU.
    first_endpoints: Vec<SocketAddr>,
    pub defences: Defences,
    pub peers: Peers,
    pub protocol: protocol::Tunnel,
    pub routes: PeerRoutes,
    pub descriptors: Descriptors,
    /// Handshake messages that Linux refused to send.
    pub send_failures: u64,
    /// Someone has deleted the device, and the keeper has been told.
    pub is_deleted: bool,
    pub wg_quick_down: Arc<WgQuickDown>,
    private_key: Option<PrivateKey>,
    is_port_random: bool,
    /// Whether the lanes read its descriptors.
    is_open: bool,
    duty: Duty,
    names: Names,
    saving: Saving,
    /// The peers that were active before a crash. They must not be forgotten in the next.
    called: HashMap<PublicKey, Instant>,
    clock_mark: ClockMark,
    life: Arc<()>,
}

impl Tunnel {
    /// Sets the host up. The tunnel has neither key nor peers before its first reload.
    pub fn provide(kept: &Kept, listener: Listener, answers: &[Answer]) -> Result<Self, Failure> {
        let (id, file) = (kept.id, &kept.file);
        let (name, mut netlink) = (&file.name, Netlink::open()?);
        let answers = answers.iter().filter(|it| it.question.tunnel == id);
        let resolved = answers.filter_map(|it| it.addresses.as_ref().ok()?.first().copied());
        let endpoints = file
            .peers
            .iter()
            .filter_map(config::Peer::address)
            .chain(resolved);
        let plan = file::plan(file, listener.port, endpoints.collect());
        let Device { tun, index, mtu } =
            provision::apply(&mut netlink, &plan, listener.lane.readers())?;
        let identity = Identity {
            id,
            device: index,
            listen_port: listener.port,
            mark: plan.mark,
        };
        let mut protocol = protocol::Tunnel::without_key(seed()?);
        protocol.set_wall_clock(clock::now(), clock::wall());
        let (clock_mark, floor) = ClockMark::open(name)?;
        protocol.raise_timestamps(floor);
        Ok(Self {
            name: name.clone(),
            identity,
            mtu,
            file: File::new(Arc::clone(file)),
            defences: Defences::of(&mut netlink, &plan)?,
            first_endpoints: plan.endpoints,
            peers: Peers::default(),
            protocol,
            routes: PeerRoutes::new(identity),
            descriptors: Descriptors::new(name, tun, listener)?,
            send_failures: 0,
            is_deleted: false,
            wg_quick_down: Arc::clone(&kept.wg_quick_down),
            private_key: None,
            is_port_random: file.listen_port.is_none(),
            is_open: false,
            duty: Duty::new(file.multipath),
            names: Names::default(),
            saving: Saving::default(),
            called: HashMap::new(),
            clock_mark,
            life: Arc::default(),
        })
    }

    /// To be called once its file has been applied. Peers come first, since packets may be waiting
    /// in the TUN device.
    pub fn begin(&mut self, common: &mut Common) -> Result<(), Failure> {
        // Without a file, whoever made the tunnel sets it up anew.
        if has_file(&self.file.settings) {
            if let Some(state) = State::record(&self.name).read()? {
                self.recover(state, common);
            }
            self.saving.is_on = true;
            self.note_state_changed();
        }
        self.work(clock::now(), common);
        self.open(common);
        Ok(())
    }

    /// Once they answer, the lanes have let go of earlier descriptors.
    fn open(&mut self, common: &mut Common) {
        self.is_open = true;
        (common.paths).offer(self.identity.id, &self.descriptors.lanes, &common.lanes);
        common.wait_for_lanes();
    }

    /// It is dead once the tunnel has stopped.
    pub fn lifeline(&self) -> Weak<()> {
        Arc::downgrade(&self.life)
    }

    /// As `wg` sees it.
    pub fn device(&self) -> uapi::Device {
        let peers = self.peers.iter().filter_map(|(id, peer)| {
            let (status, key) = (self.protocol.peer_status(id)?, peer.public_key);
            Some(uapi::Peer {
                settings: peer.settings(self.file.entry(&key).and_then(|it| it.name.clone())),
                endpoint: status.endpoint.map(|it| it.remote()),
                latest_handshake: status.latest_handshake.unwrap_or(Duration::ZERO),
                rx_bytes: status.rx_bytes,
                tx_bytes: status.tx_bytes,
            })
        });
        uapi::Device {
            private_key: self.private_key.clone(),
            listen_port: self.identity.listen_port,
            mark: self.identity.mark,
            peers: peers.collect(),
        }
    }

    pub fn take_answer(&mut self, now: Instant, answer: Answer) {
        if let Some(id) = self.peers.id(&answer.question.peer)
            && let Some(status) = self.protocol.peer_status(id)
            && let Some(address) = self.names.weigh(now, id, status, answer)
        {
            self.protocol.set_endpoint(now, id, address);
        }
    }

    pub fn receive(&mut self, now: Instant, inbox: &mut Inbox) {
        let sockets = &self.descriptors.control;
        for socket in sockets.iter() {
            let (mut read, mut has_more) = (0, true);
            while has_more && read < READ_BUDGET {
                has_more = inbox.fill(socket).unwrap_or(false);
                while let Some(datagram) = inbox.pop() {
                    read += 1;
                    if datagram.is_data() {
                        sockets.pass_over(&datagram);
                    } else {
                        self.protocol
                            .handle_datagram(now, datagram.from, datagram.bytes);
                    }
                }
            }
        }
        for stray in std::iter::from_fn(|| sockets.strays().pop()).take(READ_BUDGET) {
            let datagram = stray.datagram();
            self.protocol
                .handle_datagram(now, datagram.from, datagram.bytes);
        }
    }

    /// Runs handshakes and timers. Returns when to call it again.
    pub fn work(&mut self, now: Instant, common: &mut Common) -> Option<Instant> {
        for peer in self.routes.take_stale_sources() {
            self.protocol.forget_source(peer);
        }
        let has_backlog = self.protocol.process_handshakes(now, HANDSHAKE_BUDGET);
        self.protocol.handle_timeout(now);
        self.perform_actions(common);
        self.follow_nat();
        self.follow_liveness();
        let deadlines = [
            has_backlog.then_some(now),
            self.protocol.poll_timeout(),
            self.names.ask(now, self.identity.id, &mut common.resolver),
            self.save_state_if_due(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn follow_nat(&self) {
        (self.descriptors.lanes.udp).allow_gso(self.routes.allows_gso());
    }

    fn perform_actions(&mut self, common: &mut Common) {
        self.clock_mark.note(self.protocol.latest_timestamp());
        while let Some(action) = self.protocol.poll_action() {
            self.perform(action, common);
        }
    }

    fn perform(&mut self, action: Action, Common { router, lanes, .. }: &mut Common) {
        match action {
            Action::Command { peer, command } => {
                // The command may bring the keys with which the lane sends.
                self.follow_nat();
                lanes.command(PeerRef::new(self.identity.id, peer), command);
            }
            Action::EndpointChanged { peer, endpoint } => {
                self.routes.set_endpoint(peer, endpoint, router, lanes);
                self.note_state_changed();
            }
            Action::Lost { peer } => self.names.note_lost(clock::now(), peer),
            Action::Send { to, message, tos } => {
                if let Err(error) =
                    self.descriptors
                        .control
                        .send(&self.routes.for_handshake(to), tos, &message)
                {
                    self.send_failures += 1;
                    // Ever rarer, so that neither an outage nor a flood fills the log.
                    if self.send_failures.is_power_of_two() {
                        let (name, to) = (&self.name, to.remote());
                        tracing::warn!("{name}: cannot send a handshake to {to}: {error}");
                    }
                }
            }
        }
    }
}

/// Straight from Linux. A generator in our memory could be wound back to the seed, and from that
/// follows every ephemeral key.
fn seed() -> Result<[u8; 32], Failure> {
    let mut seed = [0; 32];
    let filled = SysRng.try_fill_bytes(&mut seed);
    filled
        .map_err(std::io::Error::other)
        .to("get random bytes")?;
    Ok(seed)
}

//! The simulator. It jumps from one deadline to the next, and drives both halves as a gateway does:
//! messages between the halves take time, and activity is reported as late as is allowed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use blake2::digest::consts::U16;
use blake2::digest::{KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac, Digest};
use tightwire_crypto::{Cipher, Job};
use tightwire_protocol::data::{self, HEADER_LEN, Header, OVERHEAD};
use tightwire_protocol::limits::MAX_ACTIVITY_DELAY;
use tightwire_protocol::{
    Action, Activity, Command, Endpoint, Event, Instant, PeerConfig, PeerId, PrivateKey, PublicKey,
    Refusal, StagingBudget, Transport, Tunnel,
};

pub const A: usize = 0;
pub const B: usize = 1;
pub const PEER: PeerId = PeerId(7);
/// The Unix time at which every simulation starts.
pub const START: Duration = Duration::from_secs(1_700_000_000);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn at(millis: u64) -> Instant {
    Instant::default() + ms(millis)
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

pub fn addr(side: usize) -> SocketAddr {
    address(["192.0.2.1:1000", "192.0.2.2:2000"][side])
}

pub fn private_key(side: usize) -> PrivateKey {
    PrivateKey::from_bytes([side as u8 + 1; 32])
}

pub fn public_key(side: usize) -> PublicKey {
    private_key(side).public_key()
}

/// How the other side is configured unless a test says otherwise.
pub fn peer_config(side: usize) -> PeerConfig {
    PeerConfig {
        public_key: public_key(side),
        preshared_key: None,
        endpoint: Some(addr(side)),
        persistent_keepalive: None,
    }
}

pub fn counter(tunnel: &Tunnel, name: &str) -> u64 {
    let mut counters = tunnel.counters().drops().chain(tunnel.counters().totals());
    counters.find(|&(known, _)| known == name).unwrap().1
}

/// Repairs mac1 of an altered initiation or response, as anyone who knows the key can.
pub fn repair_mac1(message: &mut [u8], recipient: PublicKey) {
    let key = Blake2s256::digest([b"mac1----", &recipient.as_bytes()[..]].concat());
    let (covered, macs) = message.split_at_mut(message.len() - 32);
    let mac = Blake2sMac::<U16>::new(&key).chain_update(covered);
    macs[..16].copy_from_slice(&mac.finalize().into_bytes());
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Initiation,
    Response,
    Cookie,
    Keepalive,
    Data,
}

/// A datagram that a side has sent, whether or not it arrived.
#[derive(Clone, Debug)]
pub struct Sent {
    pub millis: u64,
    pub side: usize,
    pub kind: Kind,
    pub to: Endpoint,
    pub tos: u8,
    pub bytes: Vec<u8>,
}

enum Step {
    Arrive(Endpoint, Vec<u8>),
    Act(Action),
    Event(Event),
    Activity(Activity),
    ReportActivity,
}

pub struct Node {
    pub tunnel: Tunnel,
    pub transport: Transport,
    pub address: SocketAddr,
    /// The Unix time at instant zero.
    pub epoch: Duration,
    /// How long a message between the tunnel and the transport takes.
    pub channel_delay: Duration,
    /// The numbers in the packets that came out of the tunnel.
    pub delivered: Vec<u64>,
    pub refusals: Vec<Refusal>,
    pub staged: usize,
    pub staged_dropped: usize,
    /// Installed and not yet retired.
    pub indices: BTreeSet<u32>,
    /// The last `EndpointChanged`.
    pub announced: Option<Endpoint>,
    pub times_lost: usize,
    pub events: usize,
    staging: StagingBudget,
    report_scheduled: bool,
    next_number: u64,
}

pub struct Sim {
    pub now: Instant,
    pub nodes: [Node; 2],
    /// The link's one-way delay.
    pub latency: Duration,
    pub wire: Vec<Sent>,
    loses: Box<dyn FnMut(&Sent) -> bool>,
    pending: BTreeMap<(Instant, u64), (usize, Step)>,
    steps: u64,
    cipher: Cipher,
}

impl Sim {
    pub fn new() -> Sim {
        Sim::with(0, |_, _| {})
    }

    /// `configure` edits what A knows of B, and what B knows of A.
    pub fn with(seed: u8, configure: impl FnOnce(&mut PeerConfig, &mut PeerConfig)) -> Sim {
        let (mut of_b, mut of_a) = (peer_config(B), peer_config(A));
        configure(&mut of_b, &mut of_a);
        let nodes = [(A, of_b), (B, of_a)].map(|(side, config)| {
            let mut tunnel_seed = [seed; 32];
            tunnel_seed[0] = side as u8;
            let mut tunnel = Tunnel::new(private_key(side), tunnel_seed);
            tunnel.add_peer(at(0), PEER, config).unwrap();
            Node {
                tunnel,
                transport: Transport::new(),
                address: addr(side),
                epoch: START,
                channel_delay: Duration::ZERO,
                delivered: Vec::new(),
                refusals: Vec::new(),
                staged: 0,
                staged_dropped: 0,
                indices: BTreeSet::new(),
                announced: None,
                times_lost: 0,
                events: 0,
                staging: StagingBudget::default(),
                report_scheduled: false,
                next_number: 0,
            }
        });
        let mut sim = Sim {
            now: at(0),
            nodes,
            latency: ms(10),
            wire: Vec::new(),
            loses: Box::new(|_| false),
            pending: BTreeMap::new(),
            steps: 0,
            cipher: Cipher::new(),
        };
        sim.control(A, |_, _| {});
        sim.control(B, |_, _| {});
        sim.run_until(0);
        sim
    }

    /// A session that A initiated, with a keypair from 20 ms. It is now 30 s, and the link is idle.
    pub fn connected() -> Sim {
        let mut sim = Sim::new();
        sim.send(A);
        sim.run_until(30_000);
        assert_eq!(sim.nodes[B].delivered, [0]);
        sim.wire.clear();
        sim
    }

    /// From now on the link loses what `loses` picks.
    pub fn lose(&mut self, loses: impl FnMut(&Sent) -> bool + 'static) {
        self.loses = Box::new(loses);
    }

    pub fn heal(&mut self) {
        self.lose(|_| false);
    }

    pub fn sent(&self, side: usize, kind: Kind) -> Vec<Sent> {
        let matches = |sent: &&Sent| sent.side == side && sent.kind == kind;
        self.wire.iter().filter(matches).cloned().collect()
    }

    pub fn times(&self, side: usize, kind: Kind) -> Vec<u64> {
        self.sent(side, kind).iter().map(|s| s.millis).collect()
    }

    pub fn counter(&self, side: usize, name: &str) -> u64 {
        counter(&self.nodes[side].tunnel, name)
    }

    /// The peer's endpoint, once all three copies of it agree.
    #[track_caller]
    pub fn endpoint(&self, side: usize) -> Endpoint {
        let node = &self.nodes[side];
        let endpoint = node.tunnel.peer_status(PEER).unwrap().endpoint;
        assert_eq!(node.transport.endpoint().copied(), endpoint);
        assert_eq!(node.announced, endpoint);
        endpoint.unwrap()
    }

    /// Sends the side's next numbered packet into the tunnel.
    pub fn send(&mut self, side: usize) {
        let packet = self.nodes[side].next_number.to_le_bytes();
        self.nodes[side].next_number += 1;
        if !self.seal(side, &packet) {
            let node = &mut self.nodes[side];
            node.staged += 1;
            node.staged_dropped += node.transport.stage(&packet, &mut node.staging);
        }
        self.serve_transport(side);
    }

    /// Each of `sides` sends a packet every `interval` ms.
    pub fn stream_until(&mut self, sides: &[usize], interval: u64, end: u64) {
        while self.now < at(end) {
            sides.iter().for_each(|&side| self.send(side));
            self.run_until(self.millis() + interval);
        }
    }

    /// Makes a datagram arrive at once.
    pub fn inject(&mut self, side: usize, from: SocketAddr, bytes: &[u8]) {
        let from = Endpoint::new(from, Some(self.nodes[side].address.ip()));
        self.arrive(side, from, bytes.to_vec());
        self.run_until(self.millis());
    }

    /// Runs one iteration of a side's control thread.
    pub fn control(&mut self, side: usize, input: impl FnOnce(&mut Tunnel, Instant)) {
        let (now, node) = (self.now, &mut self.nodes[side]);
        let unix = node.epoch + now.saturating_duration_since(at(0));
        node.tunnel.set_wall_clock(now, unix);
        input(&mut node.tunnel, now);
        while node.tunnel.process_handshakes(now, 64) {}
        // Sends queue behind commands, so that no answer overtakes an install.
        while let Some(action) = self.nodes[side].tunnel.poll_action() {
            self.schedule(self.nodes[side].channel_delay, side, Step::Act(action));
        }
    }

    pub fn millis(&self) -> u64 {
        self.now.as_nanos() / 1_000_000
    }

    pub fn run_until(&mut self, millis: u64) {
        loop {
            let step = self.pending.keys().next().map(|&(due, _)| (due, None));
            let timeouts = [A, B].map(|s| Some((self.nodes[s].tunnel.poll_timeout()?, Some(s))));
            let next = timeouts.into_iter().chain([step]).flatten().min();
            let Some((due, timed_out)) = next.filter(|&(due, _)| due <= at(millis)) else {
                break;
            };
            self.now = self.now.max(due);
            match timed_out {
                Some(side) => self.control(side, Tunnel::handle_timeout),
                None => {
                    let (_, (side, step)) = self.pending.pop_first().unwrap();
                    self.take_step(side, step);
                }
            }
        }
        self.now = self.now.max(at(millis));
    }

    fn schedule(&mut self, delay: Duration, side: usize, step: Step) {
        self.steps += 1;
        let place = (self.now + delay, self.steps);
        self.pending.insert(place, (side, step));
    }

    fn take_step(&mut self, side: usize, step: Step) {
        let node = &mut self.nodes[side];
        match step {
            Step::Arrive(from, bytes) => self.arrive(side, from, bytes),
            Step::Act(Action::Send { to, message, tos }) => {
                self.transmit(side, to, tos, message.to_vec());
            }
            Step::Act(Action::Command { command, .. }) => {
                if let Command::Install(session) = &command {
                    assert!(node.indices.insert(session.local_index()));
                }
                let staging = &mut node.staging;
                node.staged_dropped += node.transport.handle_command(self.now, command, staging);
                self.serve_transport(side);
            }
            Step::Act(Action::Lost { .. }) => node.times_lost += 1,
            Step::Act(Action::EndpointChanged { endpoint, .. }) => node.announced = Some(endpoint),
            Step::Event(event) => self.control(side, |t, now| t.handle_event(now, PEER, event)),
            Step::Activity(activity) => {
                self.control(side, |t, _| t.handle_activity(PEER, activity))
            }
            Step::ReportActivity => {
                node.report_scheduled = false;
                self.report_activity(side);
            }
        }
    }

    fn transmit(&mut self, side: usize, to: Endpoint, tos: u8, bytes: Vec<u8>) {
        let kind = match (bytes[0], bytes.len()) {
            (1, 148) => Kind::Initiation,
            (2, 92) => Kind::Response,
            (3, 64) => Kind::Cookie,
            (4, 32) => Kind::Keepalive,
            (4, 48) => Kind::Data,
            other => panic!("unexpected type and length {other:?}"),
        };
        let sent = Sent {
            millis: self.millis(),
            side,
            kind,
            to,
            tos,
            bytes,
        };
        if to.remote() == self.nodes[1 - side].address && !(self.loses)(&sent) {
            let from = Endpoint::new(self.nodes[side].address, Some(to.remote().ip()));
            let step = Step::Arrive(from, sent.bytes.clone());
            self.schedule(self.latency, 1 - side, step);
        }
        self.wire.push(sent);
    }

    fn seal(&mut self, side: usize, packet: &[u8]) -> bool {
        let transport = &mut self.nodes[side].transport;
        let len = data::padded_len(packet.len(), 1420);
        let Some(ticket) = transport.reserve(self.now, len) else {
            return false;
        };
        let mut message = [&ticket.header.to_bytes(), packet].concat();
        message.resize(len + OVERHEAD, 0);
        let body = &mut message[HEADER_LEN..];
        let job = Job::in_place(ticket.key, ticket.header.counter, body);
        self.cipher.seal([job]);
        let to = *transport.endpoint().unwrap();
        self.transmit(side, to, 0, message);
        true
    }

    fn arrive(&mut self, side: usize, from: Endpoint, mut bytes: Vec<u8>) {
        let Some(header) = Header::parse(&bytes) else {
            return self.control(side, |t, now| t.handle_datagram(now, from, &bytes));
        };
        let node = &mut self.nodes[side];
        let key = match node.transport.receive_key(self.now, header.receiver) {
            Ok(key) => key,
            Err(refusal) => return node.refusals.push(refusal),
        };
        let len = bytes.len() - OVERHEAD;
        let body = &mut bytes[HEADER_LEN..];
        if self.cipher.open([Job::in_place(key, header.counter, body)]) == 0 {
            return;
        }
        match node.transport.accept(self.now, header, len, &from) {
            Ok(()) => {
                let number = body[..len].first_chunk().copied().map(u64::from_le_bytes);
                node.delivered.extend(number);
            }
            Err(refusal) => node.refusals.push(refusal),
        }
        self.serve_transport(side);
    }

    /// Sends staged packets and reports events, as a lane does after it has used a transport.
    fn serve_transport(&mut self, side: usize) {
        loop {
            let node = &mut self.nodes[side];
            let Some(packet) = node.transport.poll_unsent(self.now, &mut node.staging) else {
                break;
            };
            assert!(self.seal(side, &packet));
        }
        let channel_delay = self.nodes[side].channel_delay;
        while self.nodes[side].transport.has_event() {
            self.report_activity(side);
            let node = &mut self.nodes[side];
            let event = node.transport.poll_event().unwrap();
            if let Event::Retired(index) = event {
                assert!(node.indices.remove(&index), "retired twice");
            }
            node.events += 1;
            self.schedule(channel_delay, side, Step::Event(event));
        }
        let node = &mut self.nodes[side];
        if node.transport.has_activity() && !node.report_scheduled {
            node.report_scheduled = true;
            self.schedule(
                MAX_ACTIVITY_DELAY - channel_delay,
                side,
                Step::ReportActivity,
            );
        }
    }

    fn report_activity(&mut self, side: usize) {
        if let Some(activity) = self.nodes[side].transport.take_activity() {
            self.schedule(
                self.nodes[side].channel_delay,
                side,
                Step::Activity(activity),
            );
        }
    }

    /// Every packet that was sent has arrived, once and in order.
    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        for side in [A, B] {
            let receiver = &self.nodes[1 - side];
            assert_eq!(receiver.refusals, []);
            let sent = self.nodes[side].next_number;
            assert_eq!(receiver.delivered.len() as u64, sent);
            assert!(receiver.delivered.iter().copied().eq(0..sent));
        }
    }
}

#[track_caller]
pub fn assert_within(value: u64, range: std::ops::RangeInclusive<u64>) {
    assert!(range.contains(&value), "{value} is not within {range:?}");
}

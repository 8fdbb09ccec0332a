//! One peer of a crowd: the handshake and transport state, on a clock of its own.

use std::time::{self, Duration, SystemTime};

use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_protocol::{
    Action, Endpoint, Instant, PeerConfig, PeerId, PublicKey, StagingBudget, Transport, Tunnel,
    data,
};

use crate::operator::new_key;

const GATEWAY: PeerId = PeerId(0);
const EPOCH: Instant = Instant::from_nanos(1_000_000_000_000);

pub(super) struct Member {
    pub public_key: PublicKey,
    tunnel: Tunnel,
    transport: Transport,
    /// The clock stands still until this time, so an initiation can be made long before it is sent.
    woke: Option<time::Instant>,
}

impl Member {
    /// The new peer has no endpoint for the gateway.
    pub fn new(gateway: PublicKey) -> Self {
        let key = new_key();
        let mut tunnel = Tunnel::new(key, rand::random());
        tunnel.set_wall_clock(EPOCH, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let config = PeerConfig {
            public_key: gateway,
            preshared_key: None,
            endpoint: None,
            persistent_keepalive: None,
        };
        (tunnel.add_peer(EPOCH, GATEWAY, config)).expect("it is the only peer");
        Self {
            public_key: tunnel.public_key().expect("the tunnel has a key"),
            tunnel,
            transport: Transport::new(),
            woke: None,
        }
    }

    /// Returns the initiation.
    pub fn call(&mut self, gateway: Endpoint) -> Vec<u8> {
        self.tunnel
            .set_endpoint(self.now(), GATEWAY, gateway.remote());
        self.tunnel.initiate(self.now(), GATEWAY);
        self.exchange().concat()
    }

    pub fn wake(&mut self) {
        self.woke.get_or_insert_with(time::Instant::now);
    }

    pub fn receive(&mut self, from: Endpoint, message: &[u8], cipher: &mut Cipher) {
        let now = self.now();
        let Some(header) = data::Header::parse(message) else {
            self.tunnel.handle_datagram(now, from, message);
            self.tunnel.process_handshakes(now, 1);
            return;
        };
        let mut text = message[data::HEADER_LEN..].to_vec();
        if let Ok(key) = self.transport.receive_key(now, header.receiver)
            && cipher.open([Job::in_place(key, header.counter, &mut text)]) == 1
        {
            // A refused message changes nothing.
            let _ = (self.transport).accept(now, header, text.len() - TAG_LEN, &from);
        }
    }

    /// `None` without a session.
    pub fn seal(&mut self, packet: &[u8], cipher: &mut Cipher) -> Option<Vec<u8>> {
        let ticket = self.transport.reserve(self.now(), packet.len())?;
        let mut message = [&ticket.header.to_bytes(), packet, &[0; TAG_LEN]].concat();
        let text = &mut message[data::HEADER_LEN..];
        cipher.seal([Job::in_place(ticket.key, ticket.header.counter, text)]);
        Some(message)
    }

    /// Runs the timers, passes events between tunnel and transport, and returns the messages to
    /// send.
    pub fn exchange(&mut self) -> Vec<Vec<u8>> {
        let (now, mut unsent) = (self.now(), Vec::new());
        while let Some(event) = self.transport.poll_event() {
            self.tunnel.handle_event(now, GATEWAY, event);
        }
        self.tunnel.handle_timeout(now);
        while let Some(action) = self.tunnel.poll_action() {
            match action {
                Action::Send { message, .. } => unsent.push(message.to_vec()),
                Action::Command { command, .. } => {
                    (self.transport).handle_command(now, command, &mut StagingBudget::default());
                }
                Action::EndpointChanged { .. } | Action::Lost { .. } => {}
            }
        }
        unsent
    }

    /// The time until the peer's next timer.
    pub fn timeout(&self) -> Option<Duration> {
        let deadline = self.tunnel.poll_timeout()?;
        Some(deadline.saturating_duration_since(self.now()))
    }

    fn now(&self) -> Instant {
        EPOCH + self.woke.map_or(Duration::ZERO, |woke| woke.elapsed())
    }
}

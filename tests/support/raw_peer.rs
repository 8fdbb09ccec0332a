//! A peer that encrypts any bytes, valid or not, and returns all that it decrypts.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_protocol::{
    Action, Endpoint, Instant, PeerConfig, PeerId, PrivateKey, PublicKey, StagingBudget, Transport,
    Tunnel, data,
};

const GATEWAY: PeerId = PeerId(0);
/// The peer's clock stands still, so it has no timers.
const NOW: Instant = Instant::from_nanos(1_000_000_000_000);

/// The outer addresses and ports of a peer's messages.
#[derive(Clone, Copy, Debug)]
pub struct UdpPath {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

pub struct RawPeer {
    pub path: UdpPath,
    tunnel: Tunnel,
    transport: Transport,
    cipher: Cipher,
}

impl RawPeer {
    /// Returns the peer and its handshake initiation.
    pub fn initiate(key: &PrivateKey, gateway: PublicKey, path: UdpPath) -> (Self, Vec<u8>) {
        let mut tunnel = Tunnel::new(key.clone(), rand::random());
        let unix: Duration = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        tunnel.set_wall_clock(NOW, unix);
        let config = PeerConfig {
            public_key: gateway,
            preshared_key: None,
            endpoint: Some(path.to),
            persistent_keepalive: None,
        };
        tunnel.add_peer(NOW, GATEWAY, config).unwrap();
        let mut peer = Self {
            path,
            tunnel,
            transport: Transport::new(),
            cipher: Cipher::new(),
        };
        assert!(peer.transport.reserve(NOW, 0).is_none());
        let initiation = peer.exchange().expect("a peer without a key initiates");
        (peer, initiation)
    }

    /// Returns whether `message` was the response.
    pub fn accept_response(&mut self, message: &[u8]) -> bool {
        self.tunnel.handle_datagram(NOW, self.gateway(), message);
        self.tunnel.process_handshakes(NOW, 1);
        self.exchange();
        self.transport.reserve(NOW, 0).is_some()
    }

    pub fn seal(&mut self, plaintext: &[u8]) -> Vec<u8> {
        let ticket = self.transport.reserve(NOW, plaintext.len()).unwrap();
        let mut message = [&ticket.header.to_bytes(), plaintext, &[0; TAG_LEN]].concat();
        let text = &mut message[data::HEADER_LEN..];
        let job = Job::in_place(ticket.key, ticket.header.counter, text);
        self.cipher.seal([job]);
        message
    }

    /// The plaintext with its padding, if the message is for this peer, authentic and new.
    pub fn open(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let header = data::Header::parse(message)?;
        let key = self.transport.receive_key(NOW, header.receiver).ok()?;
        let mut plaintext = vec![0; message.len() - data::OVERHEAD];
        let text = &message[data::HEADER_LEN..];
        let job = Job::copying(key, header.counter, text, &mut plaintext);
        let (is_authentic, from) = (self.cipher.open([job]) == 1, self.gateway());
        let is_new = is_authentic
            && self
                .transport
                .accept(NOW, header, text.len(), &from)
                .is_ok();
        is_new.then_some(plaintext)
    }

    fn gateway(&self) -> Endpoint {
        Endpoint::new(self.path.to, None)
    }

    /// Passes events between tunnel and transport, and returns the message to send.
    fn exchange(&mut self) -> Option<Vec<u8>> {
        while let Some(event) = self.transport.poll_event() {
            self.tunnel.handle_event(NOW, GATEWAY, event);
        }
        let mut unsent = None;
        while let Some(action) = self.tunnel.poll_action() {
            match action {
                Action::Send { message, .. } => unsent = Some(message.to_vec()),
                Action::Command { command, .. } => {
                    let mut staging = StagingBudget::default();
                    self.transport.handle_command(NOW, command, &mut staging);
                }
                Action::EndpointChanged { .. } | Action::Lost { .. } => {}
            }
        }
        unsent
    }
}

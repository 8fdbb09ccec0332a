//! Builds the frames of a flood before it starts.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tightwire_benches::IP_AND_UDP;
use tightwire_packet::checksum::Sum;
use tightwire_packet::ethernet;
use tightwire_protocol::data::{self, padded_len};
use tightwire_tests::TIMEOUT;
use tightwire_tests::network::Host;
use tightwire_tests::traffic::{UdpFrame, pattern};
use tightwire_tests::{RawPeer, UdpPath};

use super::{Flood, FloodSpec};
use crate::network::contender::Node;
use crate::network::side::{Mac, Side};

const FIRST_PORT: u16 = 10_000;
const DISCARD_PORT: u16 = 9;
/// A flood of sealed messages ends early when it has used this much.
const MAX_SEALED_BYTES: usize = 1 << 30;

pub struct Frames {
    /// The destination and source MAC address.
    macs: [Mac; 2],
    /// Where the near host's plaintext goes.
    destination: SocketAddr,
    frames: Vec<Vec<u8>>,
    /// Plaintext frames repeat. Sealed messages cannot, because of the replay check.
    repeats: bool,
}

impl Frames {
    /// Plaintext from the near host to the far host. The flows differ in their source port, and
    /// alternate.
    pub fn plain(macs: [Mac; 2], spec: &FloodSpec) -> Self {
        Self::plain_to(macs, spec, discard(Side::Far))
    }

    /// Like [`Self::plain`], but the far host opens the flow, and NAT has to translate the frames.
    pub fn answers(macs: [Mac; 2], spec: &FloodSpec, [near, far]: &[Host; 2]) -> Result<Self> {
        ensure!(spec.flows == 1, "only one flow is opened");
        let (client, server) = (discard(Side::Far), source(Side::Near, 0));
        let bind = |host: &Host, to| host.namespace.enter(|| Ok(UdpSocket::bind(to)?));
        let listener = bind(near, server)?;
        listener.set_read_timeout(Some(TIMEOUT))?;
        bind(far, client)?.send_to(&[], server)?;
        let (_, seen) = (listener.recv_from(&mut [])).context("the flow did not open")?;
        ensure!(seen.ip() != client.ip(), "the flow is not masqueraded");
        Ok(Self::plain_to(macs, spec, seen))
    }

    fn plain_to(macs: [Mac; 2], spec: &FloodSpec, destination: SocketAddr) -> Self {
        let (lengths, flows) = (spec.size.packet_lengths(), usize::from(spec.flows));
        let frame = |n: usize| {
            let ends = [source(Side::Near, (n % flows) as u16), destination];
            udp_frame(macs, ends, lengths[n % lengths.len()] - IP_AND_UDP)
        };
        Self {
            macs,
            destination,
            frames: (0..lengths.len() * flows).map(frame).collect(),
            repeats: true,
        }
    }

    /// Data messages from the far gateway to the near one, under the keys of a real handshake.
    pub fn sealed(macs: [Mac; 2], flood: &Flood, far: &Node) -> Result<Self> {
        let (mut peer, mtu) = (handshake(far)?, far.mtu()?);
        let lengths = flood.spec.size.packet_lengths();
        let flows = usize::from(flood.spec.flows);
        let packet_and_headers = |n: usize| {
            let length = lengths[n % lengths.len()];
            let ends = [source(Side::Far, (n % flows) as u16), discard(Side::Near)];
            let mut packet = udp_frame(macs, ends, length - IP_AND_UDP);
            packet.drain(..ethernet::HEADER_LEN);
            packet.resize(padded_len(length, mtu), 0);
            let ends = [Side::Far, Side::Near].map(Side::endpoint);
            let mut headers = udp_frame(macs, ends, packet.len() + data::OVERHEAD);
            // Without a UDP checksum, the same headers suit every message.
            headers.truncate(ethernet::HEADER_LEN + IP_AND_UDP - 2);
            headers.extend([0, 0]);
            (packet, headers)
        };
        let count = lengths.len() * flows;
        let mut templates = Vec::from_iter((0..count).map(packet_and_headers));
        let (mut frames, mut bytes) = (Vec::new(), 0);
        while frames.len() < flood.sealed_messages && bytes < MAX_SEALED_BYTES {
            let (packet, headers) = &mut templates[frames.len() % count];
            set_id(packet, (frames.len() / flows) as u16);
            let frame = [&headers[..], &peer.seal(packet)].concat();
            bytes += frame.len();
            frames.push(frame);
        }
        Ok(Self {
            macs,
            destination: discard(Side::Far),
            frames,
            repeats: false,
        })
    }

    pub fn frame(&self, number: usize) -> Option<&[u8]> {
        let index = match self.repeats {
            true => number % self.frames.len(),
            false => number,
        };
        self.frames.get(index).map(Vec::as_slice)
    }

    /// A frame of the first plain flow, with an IP packet of this length.
    pub fn probe(&self, length: usize) -> Vec<u8> {
        let ends = [source(Side::Near, 0), self.destination];
        udp_frame(self.macs, ends, length - IP_AND_UDP)
    }
}

fn handshake(far: &Node) -> Result<RawPeer> {
    // A gateway ignores an initiation that follows another within 20 ms.
    sleep(Duration::from_millis(25));
    let (from, to) = (Side::Far.endpoint(), Side::Near.endpoint());
    let socket = (far.ports[1].namespace()).enter(|| Ok(UdpSocket::bind(from)?))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let gateway = far.secrets.private_key(Side::Near)?.public_key();
    let key = far.secrets.private_key(Side::Far)?;
    let (mut peer, initiation) = RawPeer::initiate(&key, gateway, UdpPath { from, to });
    socket.send_to(&initiation, to)?;
    let mut buffer = [0; 2048];
    loop {
        let length =
            (socket.recv(&mut buffer)).context("the gateway did not answer a handshake")?;
        if peer.accept_response(&buffer[..length]) {
            // A keepalive lets the gateway use the session.
            socket.send_to(&peer.seal(&[]), to)?;
            return Ok(peer);
        }
    }
}

/// A host numbers the datagrams of a flow, since they may be fragmented (RFC 6864).
fn set_id(packet: &mut [u8], id: u16) {
    packet[4..6].copy_from_slice(&id.to_be_bytes());
    packet[10..12].fill(0);
    let checksum = Sum::of(&packet[..20]).checksum();
    packet[10..12].copy_from_slice(&checksum);
}

fn source(side: Side, flow: u16) -> SocketAddr {
    (side.host(), FIRST_PORT + flow).into()
}

fn discard(side: Side) -> SocketAddr {
    (side.host(), DISCARD_PORT).into()
}

fn udp_frame(macs: [Mac; 2], [source, destination]: [SocketAddr; 2], payload: usize) -> Vec<u8> {
    let frame = UdpFrame {
        destination_mac: macs[0],
        source_mac: macs[1],
        source,
        destination,
        ttl: 64,
        payload: pattern(0, payload).into(),
    };
    frame.to_bytes()
}

//! Builds the frames of a flood before it starts.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use tightwire_benches::IP_AND_UDP;
use tightwire_packet::ethernet;
use tightwire_protocol::data::{self, padded_len};
use tightwire_tests::TIMEOUT;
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
    frames: Vec<Vec<u8>>,
    /// Plaintext frames repeat. Sealed messages cannot, because of the replay check.
    repeats: bool,
}

impl Frames {
    /// Plaintext from the near host to the far host. The flows differ in their source port, and
    /// alternate.
    pub fn plain(macs: [Mac; 2], spec: &FloodSpec) -> Self {
        let (lengths, flows) = (spec.size.packet_lengths(), usize::from(spec.flows));
        let frame = |n: usize| {
            let flow = (n % flows) as u16;
            plain_frame(macs, Side::Near, flow, lengths[n % lengths.len()])
        };
        Self {
            macs,
            frames: (0..lengths.len() * flows).map(frame).collect(),
            repeats: true,
        }
    }

    /// Data messages from the far gateway to the near one, under the keys of a real handshake.
    pub fn sealed(macs: [Mac; 2], flood: &Flood, far: &Node) -> Result<Self> {
        let (mut peer, mtu) = (handshake(far)?, far.mtu()?);
        let lengths = flood.spec.size.packet_lengths();
        let packet_and_headers = |&length: &usize| {
            let mut packet =
                plain_frame(macs, Side::Far, 0, length).split_off(ethernet::HEADER_LEN);
            packet.resize(padded_len(length, mtu), 0);
            let ends = [Side::Far, Side::Near].map(Side::endpoint);
            let mut headers = udp_frame(macs, ends, packet.len() + data::OVERHEAD);
            // Without a UDP checksum, the same headers suit every message.
            headers.truncate(ethernet::HEADER_LEN + IP_AND_UDP - 2);
            headers.extend([0, 0]);
            (packet, headers)
        };
        let templates: Vec<_> = lengths.iter().map(packet_and_headers).collect();
        let (mut frames, mut bytes) = (Vec::new(), 0);
        while frames.len() < flood.sealed_messages && bytes < MAX_SEALED_BYTES {
            let (packet, headers) = &templates[frames.len() % templates.len()];
            let frame = [&headers[..], &peer.seal(packet)].concat();
            bytes += frame.len();
            frames.push(frame);
        }
        Ok(Self {
            macs,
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
        plain_frame(self.macs, Side::Near, 0, length)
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

fn plain_frame(macs: [Mac; 2], from: Side, flow: u16, packet_length: usize) -> Vec<u8> {
    let source = (from.host(), FIRST_PORT + flow).into();
    let destination = (from.other().host(), DISCARD_PORT).into();
    udp_frame(macs, [source, destination], packet_length - IP_AND_UDP)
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

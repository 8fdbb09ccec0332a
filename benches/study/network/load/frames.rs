//! The frames of a flood, made before it starts.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use tightwire_protocol::data::{self, padded_len};
use tightwire_tests::TIMEOUT;
use tightwire_tests::traffic::{UdpFrame, pattern};
use tightwire_tests::{RawPeer, UdpPath};

use super::{Flood, Job};
use crate::network::contender::Station;
use crate::network::side::{Mac, Side};

pub const ETHERNET_HEADER: usize = 14;
const IP_AND_UDP: usize = 28;
const FIRST_PORT: u16 = 10_000;
const DISCARD_PORT: u16 = 9;
/// A flood of sealed messages ends early when it has used this much.
const MOST_SEALED_BYTES: usize = 1 << 30;

pub struct Script {
    /// The destination's and the source's.
    macs: [Mac; 2],
    frames: Vec<Vec<u8>>,
    /// A sealed message is accepted only once.
    repeats: bool,
}

impl Script {
    /// From the near host to the far one. Flows differ in their source port, and take turns.
    pub fn plain(macs: [Mac; 2], job: &Job) -> Self {
        let (lengths, flows) = (job.size.packet_lengths(), usize::from(job.flows));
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

    /// From the far gateway to the near one, under the keys of a real handshake.
    pub fn sealed(macs: [Mac; 2], flood: &Flood, far: &Station) -> Result<Self> {
        let (mut peer, mtu) = (shake_hands(far)?, far.mtu()?);
        let lengths = flood.job.size.packet_lengths();
        let packet_and_headers = |&length: &usize| {
            let mut packet = plain_frame(macs, Side::Far, 0, length).split_off(ETHERNET_HEADER);
            packet.resize(padded_len(length, mtu), 0);
            let ends = [Side::Far, Side::Near].map(Side::endpoint);
            let mut headers = udp_frame(macs, ends, packet.len() + data::OVERHEAD);
            // Without a UDP checksum, the same headers suit every message.
            headers.truncate(ETHERNET_HEADER + IP_AND_UDP - 2);
            headers.extend([0, 0]);
            (packet, headers)
        };
        let kinds: Vec<_> = lengths.iter().map(packet_and_headers).collect();
        let (mut frames, mut bytes) = (Vec::new(), 0);
        while frames.len() < flood.sealed_messages && bytes < MOST_SEALED_BYTES {
            let (packet, headers) = &kinds[frames.len() % kinds.len()];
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
        let place = match self.repeats {
            true => number % self.frames.len(),
            false => number,
        };
        self.frames.get(place).map(Vec::as_slice)
    }

    /// A frame of the first plain flow, with an IP packet of this length.
    pub fn probe(&self, length: usize) -> Vec<u8> {
        plain_frame(self.macs, Side::Near, 0, length)
    }
}

fn shake_hands(far: &Station) -> Result<RawPeer> {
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

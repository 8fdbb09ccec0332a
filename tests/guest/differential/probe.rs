//! Sends and captures all of one gateway's traffic, and simulates its peers.

use tightwire_protocol::{PrivateKey, PublicKey};
use tightwire_tests::RawPeer;
use tightwire_tests::network::Family;
use tightwire_tests::traffic::Tap;

use super::addresses::{GATEWAY, MARKER, Mac, Net, Port, Spoke};
use super::framing::Framing;
use super::outer_packet::OuterPacket;
use super::output::{Output, Reader, clear_random_fields};
use super::stream::Arrival;
use super::wire::{self, ETHERNET_LEN, Header, ICMP};

pub struct Probe {
    /// A capture for each port, and the real MAC of the gateway's NIC.
    taps: [(Tap, Mac); 2],
    endpoint_port: u16,
    peers: Vec<RawPeer>,
    reader: Reader,
    awaited_markers: Vec<Net>,
    outputs: Vec<Output>,
    /// The frames of the messages that the peers have sent since the outputs were last taken.
    sent_messages: Vec<Vec<u8>>,
}

impl Probe {
    pub fn new(taps: [(Tap, Mac); 2], endpoint_port: u16) -> Self {
        Self {
            taps,
            endpoint_port,
            peers: Vec::new(),
            reader: Reader::default(),
            awaited_markers: Vec::new(),
            outputs: Vec::new(),
            sent_messages: Vec::new(),
        }
    }

    /// Gives each peer a new session, and forgets all that has come out so far.
    pub fn handshake(&mut self, keys: &[PrivateKey; 2], gateway: PublicKey) {
        let old = std::mem::take(&mut self.peers);
        for (place, spoke) in Spoke::BOTH.into_iter().enumerate() {
            let first_path = spoke.first_path(self.endpoint_port);
            let path = old.get(place).map_or(first_path, |peer| peer.path);
            let (mut peer, initiation) = RawPeer::initiate(&keys[place], gateway, path);
            self.inject_all(OuterPacket::usual(path).wrap(initiation));
            while !self
                .outputs
                .pop()
                .is_some_and(|output| peer.accept_response(&output.packet))
            {
                self.receive(Port::Wan, "a handshake response");
            }
            self.peers.push(peer);
        }
        self.send_markers();
        self.await_markers();
        self.outputs.clear();
    }

    pub fn send(&mut self, arrival: &Arrival) {
        match arrival {
            Arrival::Plain { port, frame } => self.inject(*port, frame.clone()),
            Arrival::Sealed {
                spoke,
                plaintext,
                outer,
            } => {
                let peer = &mut self.peers[*spoke as usize];
                peer.path = outer.path;
                let message = peer.seal(plaintext);
                let frames = outer.wrap(message);
                self.sent_messages.extend_from_slice(&frames);
                self.inject_all(frames);
            }
        }
    }

    /// Pings the gateway from the LAN and from each peer. These packets follow an input through its
    /// queues, and since they end in Linux, they add nothing to the fast path's counters.
    pub fn send_markers(&mut self) {
        let frame = Framing::USUAL.frame(Port::Lan, Family::V4, &marker(Net::Lan));
        self.inject(Port::Lan, frame);
        self.awaited_markers.push(Net::Lan);
        for spoke in Spoke::BOTH {
            self.send(&Arrival::Sealed {
                spoke,
                plaintext: marker(spoke.site()),
                outer: OuterPacket::usual(self.peers[spoke as usize].path),
            });
            self.awaited_markers.push(spoke.site());
        }
    }

    pub fn await_markers(&mut self) {
        while let Some(&net) = self.awaited_markers.last() {
            let port = if net == Net::Lan {
                Port::Lan
            } else {
                Port::Wan
            };
            self.receive(port, "the answer to a marker");
        }
        for port in Port::BOTH {
            for frame in self.taps[port as usize].0.drain().unwrap() {
                self.record(port, frame);
            }
        }
    }

    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        self.sent_messages.clear();
        std::mem::take(&mut self.outputs)
    }

    fn inject_all(&self, frames: Vec<Vec<u8>>) {
        for frame in frames {
            self.inject(Port::Wan, frame);
        }
    }

    fn inject(&self, port: Port, mut frame: Vec<u8>) {
        let (tap, mac) = &self.taps[port as usize];
        if frame[..6] == port.mac(GATEWAY) {
            frame[..6].copy_from_slice(mac);
        }
        tap.inject_bytes(&frame).unwrap();
    }

    fn receive(&mut self, port: Port, what: &str) {
        let frame = self.taps[port as usize].0.read().unwrap();
        let frame = frame.unwrap_or_else(|| panic!("timed out on the {port:?} waiting for {what}"));
        self.record(port, frame);
    }

    fn record(&mut self, port: Port, mut frame: Vec<u8>) {
        if frame[6..12] == self.taps[port as usize].1 {
            frame[6..12].copy_from_slice(&port.mac(GATEWAY));
        }
        // A bridge has switched the message unchanged. Its bytes differ between the gateways, since
        // each has its own session.
        if self.sent_messages.contains(&frame) {
            frame.truncate(ETHERNET_LEN);
        }
        let Some(mut output) = self.reader.read(port, &frame) else {
            return;
        };
        if let Some(outer) = &mut output.outer {
            let mut peers = self.peers.iter_mut().zip(Spoke::BOTH);
            let opened = peers.find_map(|(peer, spoke)| Some((peer.open(&output.packet)?, spoke)));
            if let Some((plaintext, spoke)) = opened {
                (output.packet, outer.spoke) = (plaintext, Some(spoke));
            }
        }
        let to = wire::parse(&output.packet).map(|ip| ip.header.destination);
        let is_answered = |net: &Net| to == Some(net.host(Family::V4, MARKER));
        // Timers send keepalives, whatever the input is.
        let is_keepalive = output.outer.is_some() && output.packet.is_empty();
        if let Some(place) = self.awaited_markers.iter().position(is_answered) {
            self.awaited_markers.remove(place);
        } else if !is_keepalive {
            self.clear_quoted_message(&mut output.packet);
            clear_random_fields(&mut output.packet);
            self.outputs.push(output);
            // Order holds only within one path.
            self.outputs.sort();
        }
    }

    /// Zeroes the quote from the UDP checksum on, if an ICMP error quotes a sent message exactly.
    /// A message's bytes differ between the gateways.
    fn clear_quoted_message(&self, packet: &mut [u8]) -> Option<()> {
        let ip = wire::parse(packet)?;
        let quote = ip.payload.get(8..)?;
        let udp_checksum = 8 + wire::parse(quote)?.header_len + 6;
        let is_quoted = |frame: &Vec<u8>| frame[ETHERNET_LEN..].starts_with(quote);
        let is_exact = ip.header.protocol == wire::icmp_of(ip.header.family())
            && ip.header.checksum(ip.payload) == 0
            && self.sent_messages.iter().any(is_quoted);
        let (header, segment) = is_exact.then_some((ip.header, ip.header_len..ip.len))?;
        let segment = packet.get_mut(segment)?;
        segment.get_mut(udp_checksum..)?.fill(0);
        header.set_checksum(segment);
        Some(())
    }
}

fn marker(from: Net) -> Vec<u8> {
    let to = Net::Lan.host(Family::V4, GATEWAY);
    let header = Header::new(from.host(Family::V4, MARKER), to, ICMP);
    let mut echo = wire::words(&[0x0800, 0, 0, 0]);
    header.set_checksum(&mut echo);
    header.packet(&echo)
}

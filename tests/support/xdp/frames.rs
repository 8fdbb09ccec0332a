//! Builds frames, which are valid unless a test changes them. This shares no code with the gateway.

use std::net::IpAddr;

use super::gateway::{LISTEN_PORT, PORT_MAC};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;
pub const SOURCE_PORT: u16 = 40_000;
/// Where the IP header starts.
pub const IP: usize = 14;

/// The addresses of one IP version around the gateway.
pub struct Family {
    pub header_len: usize,
    /// The gateway's own address.
    pub local: &'static str,
    /// A host on the port's link.
    pub neighbour: &'static str,
    /// A host behind the neighbour.
    pub peer: &'static str,
    /// A host behind the first tunnel.
    pub remote: &'static str,
    /// A host behind the second tunnel.
    pub second_remote: &'static str,
    /// An address without a route.
    pub nowhere: &'static str,
}

pub const V4: Family = Family {
    header_len: 20,
    local: "10.0.0.1",
    neighbour: "10.0.0.2",
    peer: "192.0.2.9",
    remote: "10.1.0.9",
    second_remote: "10.2.0.9",
    nowhere: "10.99.0.9",
};

pub const V6: Family = Family {
    header_len: 40,
    local: "fd00::1",
    neighbour: "fd00::2",
    peer: "2001:db8::9",
    remote: "fd01::9",
    second_remote: "fd02::9",
    nowhere: "fd99::9",
};

impl Family {
    /// A datagram from the neighbour into the first tunnel.
    pub fn plain(&self) -> Packet {
        Packet {
            source: self.neighbour.parse().unwrap(),
            destination: self.remote.parse().unwrap(),
            tos: 0,
            ttl: 64,
            protocol: UDP,
            extension: Vec::new(),
            port: 7,
            data: vec![0xa5; 32],
        }
    }

    /// A keepalive from the peer for the first tunnel.
    pub fn sealed(&self) -> Packet {
        let packet = self.plain().from(self.peer).to(self.local);
        packet.port(LISTEN_PORT).starting_with([4, 0, 0, 0])
    }

    /// Where the transport header starts.
    pub fn transport(&self) -> usize {
        IP + self.header_len
    }
}

/// An IP packet whose payload looks like UDP, whichever protocol it names.
#[derive(Clone)]
pub struct Packet {
    source: IpAddr,
    destination: IpAddr,
    tos: u8,
    ttl: u8,
    protocol: u8,
    /// IPv4 options, or an IPv6 extension header.
    extension: Vec<u8>,
    port: u16,
    data: Vec<u8>,
}

impl Packet {
    pub fn from(self, source: &str) -> Self {
        let source = source.parse().unwrap();
        Self { source, ..self }
    }

    pub fn to(mut self, destination: &str) -> Self {
        self.destination = destination.parse().unwrap();
        self
    }

    pub fn tos(self, tos: u8) -> Self {
        Self { tos, ..self }
    }

    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol, ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn starting_with(mut self, bytes: [u8; 4]) -> Self {
        self.data[..4].copy_from_slice(&bytes);
        self
    }

    pub fn data_len(mut self, len: usize) -> Self {
        self.data.resize(len, 0xa5);
        self
    }

    pub fn total_len(self, len: usize) -> Self {
        let header_len = if self.source.is_ipv4() { 20 } else { 40 };
        self.data_len(len - header_len - 8)
    }

    /// IPv4 options. They sum to zero, so the checksum is also right for the first 20 bytes alone.
    pub fn options(mut self) -> Self {
        self.extension = vec![0; 4];
        self
    }

    /// An IPv6 extension header of eight bytes.
    pub fn extension(mut self, next_header: u8) -> Self {
        self.extension = vec![self.protocol, 0, 0, 0, 0, 0, 0, 0];
        self.protocol(next_header)
    }

    /// A fragment at `offset` eight-byte units, in either version.
    pub fn fragment(self, offset: u16, more: bool) -> Frame {
        let more = u16::from(more);
        if self.source.is_ipv4() {
            return self.frame().set(IP + 6, more << 13 | offset).fix_checksum();
        }
        self.extension(44).frame().set(IP + 42, offset << 3 | more)
    }

    pub fn frame(&self) -> Frame {
        let udp_len = 8 + self.data.len() as u16;
        let payload_len = self.extension.len() as u16 + udp_len;
        let mut bytes = [PORT_MAC, [2, 0, 0, 0, 0, 0x99]].concat();
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                bytes.extend([0x08, 0x00, 0x45 + self.extension.len() as u8 / 4, self.tos]);
                bytes.extend((20 + payload_len).to_be_bytes());
                bytes.extend([0x12, 0x34, 0x40, 0, self.ttl, self.protocol, 0, 0]);
                bytes.extend([source.octets(), destination.octets()].concat());
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                bytes.extend([0x86, 0xdd]);
                bytes.extend((6 << 28 | u32::from(self.tos) << 20 | 0x12345).to_be_bytes());
                bytes.extend(payload_len.to_be_bytes());
                bytes.extend([self.protocol, self.ttl]);
                bytes.extend([source.octets(), destination.octets()].concat());
            }
            _ => panic!("addresses of two IP versions"),
        }
        bytes.extend(&self.extension);
        // The program does not verify the UDP checksum: the message's tag covers its data.
        for word in [SOURCE_PORT, self.port, udp_len, 0xbeef] {
            bytes.extend(word.to_be_bytes());
        }
        bytes.extend(&self.data);
        Frame(bytes).fix_checksum()
    }
}

#[derive(Clone)]
pub struct Frame(pub Vec<u8>);

impl Frame {
    /// Overwrites a 16-bit field.
    pub fn set(self, offset: usize, value: u16) -> Self {
        self.write(offset, &value.to_be_bytes())
    }

    pub fn write(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Cuts or pads the frame, and leaves its headers as they are.
    pub fn resize(mut self, len: usize) -> Self {
        self.0.resize(len, 0);
        self
    }

    /// Changes the payload length in the IP header, but not the frame's size.
    pub fn claim_payload(self, len: u16) -> Self {
        if self.is_ipv4() {
            return self.set(IP + 2, 20 + len).fix_checksum();
        }
        self.set(IP + 4, len)
    }

    pub fn vlan_tagged(mut self) -> Self {
        self.0.splice(12..12, [0x81, 0x00, 0, 5]);
        self
    }

    /// Makes an IPv4 header's checksum right again.
    pub fn fix_checksum(self) -> Self {
        if !self.is_ipv4() {
            return self;
        }
        let frame = self.set(IP + 10, 0);
        let words = frame.0[IP..IP + 20].chunks(2);
        let sum: u32 = words.map(|w| u32::from(w[0]) << 8 | u32::from(w[1])).sum();
        let folded = (sum - 1) % 0xffff + 1;
        frame.set(IP + 10, !(folded as u16))
    }

    fn is_ipv4(&self) -> bool {
        self.0[12..14] == [0x08, 0x00]
    }
}

impl From<Packet> for Frame {
    fn from(packet: Packet) -> Self {
        packet.frame()
    }
}

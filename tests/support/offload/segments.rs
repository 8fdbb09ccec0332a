//! TCP segments with any flags and numbers, sent from a host's link.

use std::net::SocketAddr;

use crate::network::{Family, LAN, Site};
use crate::rig::{Network, shell};
use crate::traffic::{IpPacket, Tap};

pub mod flags {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    pub const URG: u8 = 0x20;
}
use flags::*;

/// A no-op, and the largest window scale, which makes the window nearly 1 GiB.
const WINDOW_SCALE: [u8; 4] = [1, 3, 3, 14];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledged: u32,
    pub flags: u8,
    pub payload: Vec<u8>,
}

impl Segment {
    /// Also returns the segment's source and destination.
    fn parse(packet: &IpPacket) -> Option<(Self, [SocketAddr; 2])> {
        let is_tcp = packet.protocol() == IpPacket::TCP && !packet.is_fragment();
        let tcp = is_tcp.then(|| packet.payload())?;
        let port = |at: usize| u16::from_be_bytes([tcp[at], tcp[at + 1]]);
        let number = |at: usize| u32::from_be_bytes(tcp[at..at + 4].try_into().unwrap());
        let segment = Self {
            sequence: number(4),
            acknowledged: number(8),
            flags: tcp[13],
            payload: tcp[usize::from(tcp[12] >> 4) * 4..].to_vec(),
        };
        let ends = [(packet.source(), port(0)), (packet.destination(), port(2))];
        Some((segment, ends.map(SocketAddr::from)))
    }

    /// The sequence number that follows this segment.
    pub fn end(&self) -> u32 {
        let controls = (self.flags & (SYN | FIN)).count_ones();
        (self.sequence).wrapping_add(self.payload.len() as u32 + controls)
    }
}

/// A place on a site's LAN from which to watch and send one connection's segments.
pub struct TcpEnd {
    tap: Tap,
    /// The host's MAC and its gateway's.
    macs: [[u8; 6]; 2],
    local: SocketAddr,
    remote: SocketAddr,
}

impl TcpEnd {
    pub fn new(site: &Site, local: SocketAddr, remote: SocketAddr) -> Self {
        let links = [site.host_link.clone(), site.gateway.link(LAN).unwrap()];
        Self {
            tap: Tap::open(&site.host_link).unwrap(),
            macs: links.map(|link| link.mac().unwrap()),
            local,
            remote,
        }
    }

    pub fn packet(&self, segment: &Segment) -> IpPacket {
        let options: &[u8] = match segment.flags & SYN {
            0 => &[],
            _ => &WINDOW_SCALE,
        };
        let tcp = [
            &self.local.port().to_be_bytes()[..],
            &self.remote.port().to_be_bytes(),
            &segment.sequence.to_be_bytes(),
            &segment.acknowledged.to_be_bytes(),
            &[(5 + options.len() as u8 / 4) << 4, segment.flags],
            &[0xff, 0xff, 0, 0, 0, 0],
            options,
            &segment.payload,
        ];
        IpPacket::tcp(self.local.ip(), self.remote.ip(), &tcp.concat())
    }

    pub fn inject(&self, packet: &IpPacket) {
        let frame = packet.to_frame(self.macs[0], self.macs[1]);
        self.tap.inject_bytes(&frame).unwrap();
    }

    /// The segments that the host's kernel has sent since the last call, and those that have
    /// arrived.
    pub fn traffic(&self) -> [Vec<Segment>; 2] {
        let seen = self.tap.gather(0, |it| Segment::parse(&it)).unwrap();
        [[self.local, self.remote], [self.remote, self.local]].map(|ends| {
            let matching = seen.iter().filter(|(_, it)| *it == ends);
            matching.map(|(segment, _)| segment.clone()).collect()
        })
    }

    /// Waits for `segment`, whose checksums must be right, and returns its source.
    #[track_caller]
    fn expect(&self, segment: &Segment) -> SocketAddr {
        let arrived = self.tap.gather(1, |packet| {
            let (arrived, [source, destination]) = Segment::parse(&packet)?;
            (arrived == *segment && destination == self.local).then_some((packet, source))
        });
        let Ok(arrived) = arrived else {
            panic!("{segment:?} never reached {}", self.local);
        };
        assert!(arrived[0].0.has_valid_checksums(), "{arrived:?}");
        arrived[0].1
    }
}

/// A connection from the far host to the near one, of which the test makes every segment. Nothing
/// is retransmitted, so each segment must arrive.
pub struct CraftedConnection {
    ends: [TcpEnd; 2],
    /// Each end's next sequence number.
    next: [u32; 2],
}

impl CraftedConnection {
    pub const CLIENT: usize = 0;
    pub const SERVER: usize = 1;
    const PORT: u16 = 7000;

    pub fn new(network: &Network, family: Family) -> Self {
        // The hosts' kernels know nothing of this connection, and would reset it.
        let deaf = format!(
            "nft 'table inet deaf {{ chain input {{
                type filter hook input priority 0; tcp dport {} drop; }}; }}'",
            Self::PORT
        );
        let sites = [&network.far, &network.near];
        let [client, server] = sites.map(|site| {
            shell(&site.host, &deaf);
            SocketAddr::new(site.host(family).address, Self::PORT)
        });
        Self {
            ends: [
                TcpEnd::new(sites[0], client, server),
                TcpEnd::new(sites[1], server, client),
            ],
            next: [0; 2],
        }
    }

    pub fn source(&self) -> SocketAddr {
        self.ends[Self::CLIENT].local
    }

    /// Shakes hands, with these initial sequence numbers.
    #[track_caller]
    pub fn open(&mut self, initial: [u32; 2]) {
        self.next = initial;
        self.send(Self::CLIENT, SYN, b"");
        self.send(Self::SERVER, SYN | ACK, b"");
        self.send(Self::CLIENT, ACK, b"");
    }

    #[track_caller]
    pub fn exchange(&mut self) {
        self.send(Self::CLIENT, ACK, b"request");
        self.send(Self::SERVER, ACK, b"reply");
    }

    /// Leaves out sequence numbers, as if the gateway had not been on these bytes' path.
    pub fn skip(&mut self, side: usize, bytes: u32) {
        self.next[side] = self.next[side].wrapping_add(bytes);
    }

    #[track_caller]
    pub fn send(&mut self, side: usize, flags: u8, payload: &[u8]) {
        let other = 1 - side;
        let segment = Segment {
            sequence: self.next[side],
            acknowledged: self.next[other] * u32::from(flags & ACK != 0),
            flags,
            payload: payload.into(),
        };
        self.next[side] = segment.end();
        self.ends[side].inject(&self.ends[side].packet(&segment));
        let source = self.ends[other].expect(&segment);
        match flags {
            SYN => self.ends[other].remote = source,
            _ => assert_eq!(source, self.ends[other].remote, "the mapping has changed"),
        }
    }
}

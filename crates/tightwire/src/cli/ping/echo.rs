//! Sends ICMP echo requests of a given size into a tunnel.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, Protocol, Socket, Type};
use tightwire_packet::checksum::Sum;
use tightwire_sys::Error;

use crate::Failure;

/// With 30% loss in each direction, a whole burst goes unanswered once in 200 times.
const BURST: usize = 8;
const SPACING: Duration = Duration::from_millis(10);

/// A raw socket, which sees all ICMP from one address on one device.
pub struct Echo {
    socket: Socket,
    is_ipv4: bool,
    /// The identifier and the sequence number. All requests of a burst have the same.
    tag: u32,
}

impl Echo {
    pub fn open(device: &str, source: IpAddr, destination: IpAddr) -> Result<Self, Failure> {
        let socket = connect(device, source, destination).map_err(|os| {
            let error = Error::system(
                format_args!("send echo requests from {source} to {destination}"),
                &os,
            );
            error.with_cure(match os.kind() {
                ErrorKind::PermissionDenied => "run as root, or with CAP_NET_RAW",
                _ => "check this host's addresses, and its route with `tightwire explain`",
            })
        })?;
        Ok(Self {
            socket,
            is_ipv4: destination.is_ipv4(),
            tag: rand::random(),
        })
    }

    /// Whether any request of a burst is answered. `size` includes the IP header.
    pub fn is_answered(&mut self, size: u16, timeout: Duration) -> bool {
        self.tag = self.tag.wrapping_add(1);
        let (header_len, request_type, reply_type) = if self.is_ipv4 {
            (20, 8, 0)
        } else {
            (40, 128, 129)
        };
        let mut request = vec![0; usize::from(size) - header_len];
        request[0] = request_type;
        request[4..8].copy_from_slice(&self.tag.to_be_bytes());
        // Linux computes the checksum of ICMPv6 itself.
        if self.is_ipv4 {
            let checksum = Sum::of(&request).checksum();
            request[2..4].copy_from_slice(&checksum);
        }
        // Only for IPv4 does the socket deliver the IP header, so the message is read from its end.
        let is_reply = |packet: &[u8]| {
            let start = packet.len().checked_sub(request.len());
            start.is_some_and(|at| packet[at] == reply_type && packet[at + 4..] == request[4..])
        };
        (1..=BURST).any(|number| {
            // An error, such as an ICMP error for an earlier request, counts as a lost request.
            let _ = self.socket.send(&request);
            self.wait_for(is_reply, if number == BURST { timeout } else { SPACING })
        })
    }

    fn wait_for(&self, is_wanted: impl Fn(&[u8]) -> bool, timeout: Duration) -> bool {
        let (deadline, mut packet) = (Instant::now() + timeout, vec![0; usize::from(u16::MAX)]);
        // The socket takes a timeout of less than a microsecond for none.
        let time_left = || {
            deadline
                .checked_duration_since(Instant::now())
                .filter(|it| it.as_micros() > 0)
        };
        while let Some(left) = time_left()
            && self.socket.set_read_timeout(Some(left)).is_ok()
        {
            if (&self.socket)
                .read(&mut packet)
                .is_ok_and(|len| is_wanted(&packet[..len]))
            {
                return true;
            }
        }
        false
    }
}

/// `PROBE` forbids fragments, and ignores any path MTU that Linux has learnt.
fn connect(device: &str, source: IpAddr, destination: IpAddr) -> io::Result<Socket> {
    let socket;
    if destination.is_ipv4() {
        socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4))?;
        sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
    } else {
        socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
        sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::PROBE)?;
    }
    socket.bind_device(Some(device.as_bytes()))?;
    socket.bind(&SocketAddr::new(source, 0).into())?;
    socket.connect(&SocketAddr::new(destination, 0).into())?;
    Ok(socket)
}

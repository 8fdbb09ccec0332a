//! A host that forwards between two TUN devices, which shows what Linux does with a packet.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use tightwire_packet::checksum::Sum;
use tightwire_packet::{Transport, Tuple};
use tightwire_tests::firewall::survey::Host;

const PAYLOAD: &[u8] = b"judged";

/// Clients are in 10.1.0.0/16 and fd01::/64, behind `wg0`. All else is behind `up0`.
pub struct Router {
    pub host: Host,
    wg0: File,
    up0: File,
}

impl Router {
    pub fn new() -> Self {
        let host = Host::new();
        host.namespace.forward().unwrap();
        let [wg0, up0] =
            ["wg0", "up0"].map(|name| host.namespace.enter(|| open_tun(name)).unwrap());
        // Without a qdisc, a packet has been forwarded when its write returns.
        host.run(
            "for device in wg0 up0; do tc qdisc add dev $device root noqueue; ip link set $device up; done
             ip route add 10.1.0.0/16 dev wg0; ip route add fd01::/64 dev wg0
             ip route add 0.0.0.0/0 dev up0; ip route add ::/0 dev up0
             echo 0 > /proc/sys/net/netfilter/nf_conntrack_checksum",
        );
        Self { host, wg0, up0 }
    }

    pub fn forwards_from_client(&self, tuple: Tuple) -> bool {
        forwards(&self.wg0, tuple, &self.up0)
    }

    pub fn forwards_to_client(&self, tuple: Tuple) -> bool {
        forwards(&self.up0, tuple, &self.wg0)
    }
}

fn open_tun(name: &str) -> anyhow::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let file = options.open("/dev/net/tun")?;
    let mut request = [0; size_of::<libc::ifreq>()];
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    tightwire_sys::error::check(result)?;
    Ok(file)
}

fn forwards(mut from: &File, tuple: Tuple, mut to: &File) -> bool {
    from.write_all(&packet(tuple)).unwrap();
    let (mut buffer, mut has_arrived) = ([0; 2048], false);
    while let Ok(len) = to.read(&mut buffer) {
        has_arrived |= buffer[..len].ends_with(PAYLOAD);
    }
    has_arrived
}

/// A datagram, or an ACK segment from which conntrack picks the connection up.
fn packet(tuple: Tuple) -> Vec<u8> {
    let mut body = [tuple.source, tuple.destination]
        .map(|it| it.port().to_be_bytes())
        .concat();
    match tuple.transport {
        Transport::Tcp => body.extend([0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0]),
        Transport::Udp => body.extend([0, 8 + PAYLOAD.len() as u8, 0, 1]),
    }
    body.extend(PAYLOAD);
    let (len, protocol) = (body.len() as u8, tuple.transport as u8);
    let header = match (tuple.source.ip(), tuple.destination.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let start = [0x45, 0, 0, 20 + len, 0, 0, 0x40, 0, 64, protocol, 0, 0];
            let mut header = [&start[..], &source.octets(), &destination.octets()].concat();
            let checksum = Sum::of(&header).checksum();
            header[10..12].copy_from_slice(&checksum);
            header
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let start = [0x60, 0, 0, 0, 0, len, protocol, 64];
            [&start[..], &source.octets(), &destination.octets()].concat()
        }
        _ => unreachable!("a tuple has one family"),
    };
    [header, body].concat()
}

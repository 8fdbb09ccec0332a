//! Times the XDP program with `BPF_PROG_TEST_RUN`, on a copy that is attached to no device.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd};

use aya::programs::Xdp;
use socket2::{Domain, Socket, Type};
use tightwire_offload::XdpPermit;
use tightwire_packet::checksum::Sum;
use tightwire_packet::{Transport, Tuple};
use tightwire_sys::{retry_while, sockopt};

use super::program::{create_maps, program_named};
use super::{
    DeviceSettings, InterfaceSettings, Kind, Plain, Program, RpFilter, Tag, XdpError, sys,
};

/// A test run makes each frame arrive on the first queue of `lo`.
const LOOPBACK_IFINDEX: u32 = 1;
/// No route is looked up, so the tunnel needs no real device.
const TUNNEL_IFINDEX: u32 = 2;
const HOST: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 40_000);
const GATEWAY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 51_820);
const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;
/// A round lasts some jiffies, and so includes the refills of the program's cache.
const REPEATS: u32 = 500_000;
const ROUNDS: usize = 7;

/// Returns the nanoseconds, beyond those of an empty program, for an IPv4 packet to be encrypted
/// and for one to be decrypted. Both are of a busy flow. Needs the capabilities of [`Program::load`].
pub fn time_program() -> Result<[f64; 2], XdpError> {
    let mut program = Program::load()?;
    let socket = unbound_socket().map_err(failed)?;
    program.set_socket(0, 0, socket.as_fd())?;
    let device = DeviceSettings {
        tunnel: 0,
        mtu: u16::MAX,
        is_filtered: false,
        checks_source: false,
    };
    program.set_tunnel(TUNNEL_IFINDEX, GATEWAY.port(), device)?;
    program.set_local_addresses(&BTreeMap::from([((*GATEWAY.ip()).into(), true)]))?;

    let empty = time_empty_program()?;
    let decrypt = time_flow(&mut program, Kind::Sealed)?;
    // A permit stands in for a route into the tunnel. Both are looked up once in a jiffy.
    let mut permits = (program.offload.take().expect("the program is new")?).permits;
    let tuple = Tuple {
        transport: Transport::Udp,
        source: HOST.into(),
        destination: GATEWAY.into(),
    };
    let permit = XdpPermit {
        epoch: 0,
        tunnel: TUNNEL_IFINDEX,
        is_outer: false,
        dscp: 0,
    };
    (permits.insert(tuple, LOOPBACK_IFINDEX, permit)).map_err(failed)?;
    let encrypt = time_flow(&mut program, Kind::Offloaded)?;
    Ok([encrypt - empty, decrypt - empty])
}

/// Returns the nanoseconds that a test run takes for a program that does nothing.
pub fn time_empty_program() -> Result<f64, XdpError> {
    let mut object = create_maps()?;
    let program: &mut Xdp = program_named(&mut object, "empty");
    program.load().map_err(|error| XdpError::loading(&error))?;
    let program = program.fd().expect("the program is loaded");
    time(program.as_fd(), &frame([0; 6]), XDP_PASS)
}

/// The MAC address at which a port keeps taking a frame that already has this tag, so that a test
/// run can repeat the frame.
pub fn mac_of_tagged_frame(tag: Tag) -> [u8; 6] {
    let [mac @ .., _, _] = tag.to_bytes();
    mac
}

/// Returns a socket for [`Program::set_socket`] that serves for test runs, which end at the verdict.
pub fn unbound_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW, None)?;
    // An XSKMAP takes only a socket with a receive ring.
    sockopt::set(&socket, libc::SOL_XDP, libc::XDP_RX_RING, 64)?;
    Ok(socket)
}

fn time_flow(program: &mut Program, kind: Kind) -> Result<f64, XdpError> {
    let mac = mac_of_tagged_frame(Tag {
        kind,
        tunnel: 0,
        device: LOOPBACK_IFINDEX,
    });
    let port = InterfaceSettings {
        nic_index: 0,
        device: LOOPBACK_IFINDEX,
        mac,
        max_frame: u16::MAX,
        rp_filter: RpFilter::Off,
        plain: Plain::None,
        forwards_ipv6: false,
        takes_sealed: true,
        offloads: kind == Kind::Offloaded,
        is_virtual: false,
        bridge_port: None,
    };
    program.set_interface((LOOPBACK_IFINDEX, None), port)?;
    time(program.code.0.as_fd(), &frame(mac), XDP_REDIRECT)
}

/// Returns the median round's nanoseconds for one run. Fails unless the program returns `action`.
fn time(program: BorrowedFd, frame: &[u8], action: u32) -> Result<f64, XdpError> {
    let mut times = [0; ROUNDS];
    for time in &mut times {
        // Any signal ends a test run.
        let run = || sys::test_run(program, frame, REPEATS);
        let (returned, nanoseconds) =
            retry_while(io::ErrorKind::Interrupted, run).map_err(failed)?;
        if returned != action {
            return Err(failed(io::Error::other(format!("XDP action {returned}"))));
        }
        *time = nanoseconds;
    }
    times.sort_unstable();
    Ok(times[ROUNDS / 2].into())
}

/// A keepalive from the host to the gateway.
fn frame(mac: [u8; 6]) -> Vec<u8> {
    let ends = [HOST, GATEWAY];
    let mut ip = vec![0x45, 0, 0, 60, 0, 0, 0, 0, 64, 17, 0, 0];
    ip.extend(ends.iter().flat_map(|it| it.ip().octets()));
    let checksum = Sum::of(&ip).checksum();
    ip[10..12].copy_from_slice(&checksum);
    let ports = ends.map(|it| it.port().to_be_bytes());
    let udp = [ports.as_flattened(), &[0, 40, 0, 0]].concat();
    [&mac[..], &[0; 6], &[8, 0], &ip, &udp, &[4], &[0; 31]].concat()
}

fn failed(os: io::Error) -> XdpError {
    let action = "time the XDP program";
    XdpError::System { action, os }
}

//! A gateway in a throw-away network namespace, whose XDP program runs on single frames.
//!
//! ```text
//! 192.0.2.0/24  via 10.0.0.2   lan  10.0.0.1   tun0  10.1.0.0/16  fd01::/16
//! 2001:db8::/32 via fd00::2         fd00::1    tun1  10.2.0.0/16  fd02::/16
//!                              dmz  10.5.0.1
//! ```
//!
//! `lan` is the port. The product's loader fills the maps; libbpf loads the object a second time
//! on those same maps, and runs it.

use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;

use libbpf_rs::{MapCore, MapHandle, Object, ObjectBuilder, ProgramInput, ProgramOutput, XdpFlags};
use socket2::{Domain, Socket, Type};
use tightwire_io::xdp::timing::unbound_socket;
use tightwire_io::xdp::{DeviceSettings, InterfaceSettings, Kind, Plain, Program, RpFilter, Tag};

use super::frames::{Frame, V4, V6};
use crate::in_repository;

const OBJECT: &str = "crates/io/src/xdp/program.o";
const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;

/// The interface index that [`LAYOUT`] gives `lan`.
const LAN: u32 = 100;
pub const PORT_MAC: [u8; 6] = [2, 0x11, 0x22, 0x33, 0x44, 0x55];
pub const PORT: InterfaceSettings = InterfaceSettings {
    nic_index: 3,
    device: LAN,
    mac: PORT_MAC,
    max_frame: 1514,
    rp_filter: RpFilter::Off,
    plain: Plain::All,
    forwards_ipv6: true,
    takes_sealed: true,
    offloads: false,
    is_virtual: false,
    bridge_port: None,
};
pub const DEVICE: DeviceSettings = DeviceSettings {
    tunnel: TUNNEL,
    mtu: u16::MAX,
    is_filtered: false,
    checks_source: false,
};
pub const TUNNEL_MTU: usize = 1420;
pub const TUNNEL: u16 = 5;
pub const LISTEN_PORT: u16 = 51_820;
pub const SECOND_TUNNEL: u16 = 63;
pub const SECOND_LISTEN_PORT: u16 = 443;

/// What became of a frame: its tag, or `None` if Linux got it.
pub type Verdict = Option<Tag>;
pub const PASSED: Verdict = None;
pub const PLAIN: Verdict = taken(Kind::Plain, TUNNEL);
pub const SEALED: Verdict = taken(Kind::Sealed, TUNNEL);

pub const fn taken(kind: Kind, tunnel: u16) -> Verdict {
    Some(Tag {
        kind,
        tunnel,
        device: LAN,
    })
}

/// The TUN devices have no reader and so no carrier, but their routes are still used.
const LAYOUT: &str = "
    link set lo up
    link add lan index 100 type veth peer lan-peer
    link add dmz type veth peer dmz-peer
    tuntap add tun0 mode tun
    tuntap add tun1 mode tun
    link set lan up
    link set lan-peer up
    link set dmz up
    link set dmz-peer up
    link set tun0 up mtu 1420
    link set tun1 up mtu 1420
    address add 10.0.0.1/24 dev lan
    address add fd00::1/64 dev lan nodad
    address add 10.5.0.1/24 dev dmz
    route add 192.0.2.0/24 via 10.0.0.2
    route add 2001:db8::/32 via fd00::2
    route add 10.1.0.0/16 dev tun0
    route add fd01::/16 dev tun0
    route add 10.2.0.0/16 dev tun1
    route add fd02::/16 dev tun1";

pub struct Gateway {
    pub program: Program,
    pub lan: u32,
    copy: Object,
    sockets: Vec<Socket>,
}

impl Gateway {
    /// Moves this thread into a new namespace, which ends with it.
    #[expect(clippy::new_without_default, reason = "it makes a network namespace")]
    pub fn new() -> Self {
        enter_new_namespace();
        set_forwarding(true);
        ip(LAYOUT);
        let lan = ifindex("lan");
        let mut program = Program::load().unwrap();
        program.set_interface((lan, None), PORT).unwrap();
        program
            .set_tunnel(ifindex("tun0"), LISTEN_PORT, DEVICE)
            .unwrap();
        program
            .set_tunnel(
                ifindex("tun1"),
                SECOND_LISTEN_PORT,
                DeviceSettings {
                    tunnel: SECOND_TUNNEL,
                    ..DEVICE
                },
            )
            .unwrap();
        let copy = load_copy(&mut program, lan);
        let mut gateway = Self {
            program,
            lan,
            copy,
            sockets: Vec::new(),
        };
        gateway.set_local_addresses(&[V4.local, V6.local]);
        gateway.open_socket(PORT.nic_index, 0);
        gateway
    }

    pub fn set_port(&mut self, settings: InterfaceSettings) {
        self.program
            .set_interface((self.lan, None), settings)
            .unwrap();
    }

    pub fn set_local_addresses(&mut self, addresses: &[&str]) {
        let addresses = addresses
            .iter()
            .map(|text| (text.parse().unwrap(), true))
            .collect();
        self.program.set_local_addresses(&addresses).unwrap();
    }

    pub fn open_socket(&mut self, nic_index: u8, queue: u32) {
        let socket = unbound_socket().unwrap();
        self.program
            .set_socket(nic_index, queue, socket.as_fd())
            .unwrap();
        self.sockets.push(socket);
    }

    /// Checks the verdict on a frame that arrives on the first queue of `lan`.
    #[track_caller]
    pub fn expect(&self, verdict: Verdict, case: &str, frame: impl Into<Frame>) {
        let frame = frame.into();
        let start = &frame.0[..frame.0.len().min(80)];
        assert_eq!(
            self.receive(self.lan, 0, &frame),
            verdict,
            "{case}: {start:02x?}"
        );
    }

    /// Runs the program, and checks that it wrote nothing but a taken frame's tag.
    #[track_caller]
    pub fn receive(&self, ifindex: u32, queue: u32, Frame(frame): &Frame) -> Verdict {
        let mut context = context(frame, ifindex, queue);
        let mut after = vec![0; frame.len() + 64];
        let input = ProgramInput {
            context_in: Some(&mut context),
            data_in: Some(frame),
            data_out: Some(&mut after),
            ..Default::default()
        };
        let output = self.run(input);
        let after = &*output.data.unwrap();
        match output.return_value {
            XDP_PASS => {
                assert_eq!(after, frame, "a passed frame was changed");
                PASSED
            }
            XDP_REDIRECT => {
                assert_eq!(after[12..], frame[12..], "more than the MACs were changed");
                Some(Tag::read(after).expect("a redirected frame has no tag"))
            }
            other => panic!("XDP action {other}"),
        }
    }

    /// The mean time of `repeat` runs, of which the last must end in `verdict`.
    pub fn time(&self, verdict: Verdict, Frame(frame): &Frame, repeat: u32) -> Duration {
        let mut context = context(frame, self.lan, 0);
        let input = ProgramInput {
            context_in: Some(&mut context),
            data_in: Some(frame),
            repeat,
            ..Default::default()
        };
        let output = self.run(input);
        assert_eq!(
            output.return_value,
            verdict.map_or(XDP_PASS, |_| XDP_REDIRECT)
        );
        output.duration
    }

    fn run<'a>(&self, input: ProgramInput<'a>) -> ProgramOutput<'a> {
        let program = self.copy.progs_mut().find(|it| it.autoload());
        program.unwrap().test_run(input).unwrap()
    }
}

/// `struct xdp_md`: data, data_end, data_meta, ingress_ifindex, rx_queue_index, egress.
fn context(frame: &[u8], ifindex: u32, queue: u32) -> Vec<u8> {
    let words = [0, frame.len() as u32, 0, ifindex, queue, 0];
    words.map(u32::to_ne_bytes).concat()
}

fn load_copy(program: &mut Program, ifindex: u32) -> Object {
    let _attachment = program.code.attach(ifindex).unwrap();
    let id = attached_program(ifindex).unwrap();
    let original = aya::programs::loaded_programs()
        .flatten()
        .find(|program| program.id() == id)
        .unwrap();
    let ids = original.map_ids().unwrap().unwrap();
    let maps: Vec<_> = ids
        .into_iter()
        .map(|id| MapHandle::from_map_id(id).unwrap())
        .collect();
    let mut copy = ObjectBuilder::default()
        .open_file(in_repository(OBJECT))
        .unwrap();
    for mut map in copy.maps_mut() {
        match maps.iter().find(|other| other.name() == map.name()) {
            Some(original) => map.reuse_fd(original.as_fd()).unwrap(),
            // Only the socket filters use this map.
            None => map.set_autocreate(false).unwrap(),
        }
    }
    for mut program in copy.progs_mut() {
        program.set_autoload(program.name().to_str() == original.name_as_str());
    }
    copy.load().unwrap()
}

/// The ID of the program in a device's driver.
pub fn attached_program(ifindex: u32) -> Option<u32> {
    // A query does not use the program's descriptor.
    let id = libbpf_rs::Xdp::new(std::io::stdin().as_fd())
        .query_id(ifindex as i32, XdpFlags::DRV_MODE)
        .unwrap();
    (id != 0).then_some(id)
}

#[allow(unsafe_code)]
fn enter_new_namespace() {
    // SAFETY: this changes the thread's network namespace and touches no memory or descriptor.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    let error = std::io::Error::last_os_error();
    assert_eq!(
        result, 0,
        "run these tests as root, with `cargo xtask test`: {error}"
    );
}

pub fn set_forwarding(on: bool) {
    for version in ["ipv4", "ipv6"] {
        let path = format!("/proc/sys/net/{version}/conf/all/forwarding");
        std::fs::write(path, if on { "1" } else { "0" }).unwrap();
    }
}

pub fn ifindex(name: &str) -> u32 {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    rustix::net::netdevice::name_to_index(socket, name).unwrap()
}

/// Runs `ip` once for each line. A child starts in its thread's namespace.
#[track_caller]
pub fn ip(script: &str) {
    for line in script.trim().lines() {
        let output = Command::new("ip").args(line.split_whitespace()).output();
        let output = output.expect("these tests need iproute2");
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "ip {line}: {complaint}");
    }
}

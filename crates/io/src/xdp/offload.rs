//! The kernel's side of flow offload: the XDP program's permits, and the socket filters that sample.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::{ProgramFd, SocketFilter};
use socket2::{Domain, Socket, Type};
use tightwire_offload::{Sample, XdpPermit};
use tightwire_packet::tcp::{ACK, FIN, RST, SYN, URG};
use tightwire_packet::{Transport, Tuple};
use tightwire_protocol::Instant;
use tightwire_sys::sockopt;
use tightwire_xdp_abi::{self as abi, FlowKey, OffloadSettings, Permit};

use super::XdpError;
use super::error::os_error;
use super::generation::Generation;
use super::program::{address_key, program_named, take_map};
use crate::lane_ports::{GsoSockets, link_address};

const _: () = assert!(abi::MAX_FLOWS as usize == tightwire_dataplane::MAX_FLOWS);

/// Closing a packet socket waits for an RCU grace period. So beyond this many devices, one socket
/// taps all of the host's, although that costs their packets a little too.
const MAX_TAPS: usize = 16;
const ALL_DEVICES: u32 = 0;
/// An EtherType for experiments. A packet socket cannot be unbound, but only bound to another type.
const ETH_P_802_EX1: u16 = 0x88b5;

/// What [`Program`](super::Program) loads beside the XDP program.
pub struct OffloadParts {
    pub permits: Permits,
    pub sampler: Sampler,
    pub udp_filter: UdpFilter,
}

impl OffloadParts {
    pub(super) fn load(object: &mut Ebpf, generation: Generation) -> Result<Self, XdpError> {
        let mut filter = |name| {
            let filter: &mut SocketFilter = program_named(object, name);
            filter.load().map_err(|error| XdpError::loading(&error))?;
            let fd = filter.fd().expect("the filter is loaded").try_clone();
            fd.map_err(|error| XdpError::loading(&error))
        };
        let (sent, delivered) = (filter("sample_sent")?, filter("sample_delivered")?);
        let frame_filter = filter("sample_sent_frame")?;
        Ok(Self {
            permits: Permits {
                flows: take_map(object, "FLOWS"),
                settings_map: take_map(object, "OFFLOAD"),
                settings: OffloadSettings::default(),
                generation,
            },
            sampler: Sampler {
                ring: take_map(object, "SAMPLES"),
                filter: sent,
                frame_filter,
                senders: GsoSockets::default(),
                taps: BTreeMap::new(),
            },
            udp_filter: UdpFilter(Arc::new(delivered)),
        })
    }
}

pub struct Permits {
    flows: HashMap<MapData, FlowKey, Permit>,
    settings_map: Array<MapData, OffloadSettings>,
    settings: OffloadSettings,
    generation: Generation,
}

impl Permits {
    pub fn insert(&mut self, tuple: Tuple, input: u32, permit: XdpPermit) -> io::Result<()> {
        let permit = Permit {
            epoch: permit.epoch,
            device: permit.tunnel,
            is_outer: permit.is_outer.into(),
            dscp: permit.dscp.into(),
        };
        (self.flows.insert(flow_key(tuple, input), permit, 0)).map_err(|error| os_error(&error))?;
        self.generation.raise()
    }

    /// Removing what is not there succeeds.
    pub fn remove(&mut self, tuple: Tuple, input: u32) -> io::Result<()> {
        match (self.flows.remove(&flow_key(tuple, input))).map_err(|error| os_error(&error)) {
            Err(error) if error.raw_os_error() != Some(libc::ENOENT) => Err(error),
            _ => self.generation.raise(),
        }
    }

    pub fn set_epoch(&mut self, epoch: u32) -> io::Result<()> {
        self.settings.epoch = epoch;
        self.write_settings()?;
        self.generation.raise()
    }

    /// With zero, the filters take no samples.
    pub fn set_samples_per_tick(&mut self, samples: u32) -> io::Result<()> {
        match std::mem::replace(&mut self.settings.samples_per_tick, samples) == samples {
            true => Ok(()),
            false => self.write_settings(),
        }
    }

    fn write_settings(&mut self) -> io::Result<()> {
        (self.settings_map.set(0, self.settings, 0)).map_err(|error| os_error(&error))
    }
}

fn flow_key(tuple: Tuple, device: u32) -> FlowKey {
    let ends = [tuple.source, tuple.destination];
    let (addresses, ports) = (
        ends.map(|it| address_key(it.ip())),
        ends.map(|it| it.port().to_be_bytes()),
    );
    FlowKey {
        addresses: std::array::from_fn(|index| addresses.as_flattened()[index]),
        ports: std::array::from_fn(|index| ports.as_flattened()[index]),
        device_and_protocol: FlowKey::device_and_protocol(
            device,
            tuple.transport == Transport::Tcp,
        ),
    }
}

/// Samples what devices send, and reads all samples. Its descriptor is readable while one waits.
pub struct Sampler {
    ring: RingBuf<MapData>,
    filter: ProgramFd,
    /// The filter for the sockets of `senders`, which see whole frames.
    frame_filter: ProgramFd,
    pub(super) senders: GsoSockets,
    /// By device.
    taps: BTreeMap<u32, Tap>,
}

/// A packet socket whose filter keeps every packet out of it.
struct Tap {
    socket: Arc<Socket>,
    device: u32,
}

impl Drop for Tap {
    fn drop(&mut self) {
        if Arc::strong_count(&self.socket) > 1 {
            // This fails only if the device is gone, and with it the tap.
            let _ = (self.socket).bind(&link_address(self.device, ETH_P_802_EX1.to_be_bytes()));
        }
    }
}

impl Sampler {
    pub fn tap(&mut self, mut devices: Vec<u32>) -> io::Result<()> {
        if devices.len() > MAX_TAPS {
            devices = vec![ALL_DEVICES];
        }
        self.taps.retain(|device, _| devices.contains(device));
        for device in devices {
            if !self.taps.contains_key(&device) {
                // A socket without a protocol gets no packet before it has its filter.
                let (socket, filter) = match self.senders.get(device) {
                    Some(sender) => (sender, &self.frame_filter),
                    None => (
                        Socket::new(Domain::PACKET, Type::DGRAM, None)?.into(),
                        &self.filter,
                    ),
                };
                attach(filter, &socket)?;
                self.taps.insert(device, Tap { socket, device });
            }
            // Binding again costs nothing, and mends a socket whose device has left and come back.
            match self.taps[&device].socket.bind(&tap_address(device)) {
                // The device has just been deleted, and the next call will lack it.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                bound => bound?,
            }
        }
        Ok(())
    }

    pub fn next_sample(&mut self) -> Option<Sample> {
        let raw = abi::Sample::read(&self.ring.next()?)?;
        let end = |index: usize| {
            let words = raw.addresses.map(u32::from_be);
            let bits =
                (words[4 * index..][..4].iter()).fold(0, |bits, &it| bits << 32 | u128::from(it));
            let address = match raw.is_ipv4 {
                0 => IpAddr::V6(bits.into()),
                _ => IpAddr::V4(words[4 * index].into()),
            };
            SocketAddr::new(address, u16::from_be_bytes(raw.ports.as_chunks().0[index]))
        };
        let transport = Transport::from_number(raw.protocol as u8);
        Some(Sample {
            at: Instant::from_nanos(raw.time),
            input: Some(raw.input).filter(|&it| it != 0),
            output: Some(raw.output).filter(|&it| it != 0),
            mac: std::array::from_fn(|index| raw.mac[index]),
            dscp: raw.dscp as u8,
            tuple: transport.map(|transport| Tuple {
                transport,
                source: end(0),
                destination: end(1),
            }),
            is_mid_flow: transport != Some(Transport::Tcp)
                || raw.tcp_flags as u8 & (FIN | SYN | RST | ACK | URG) == ACK,
            weight: raw.weight,
        })
    }
}

impl AsFd for Sampler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn tap_address(device: u32) -> socket2::SockAddr {
    link_address(device, (libc::ETH_P_ALL as u16).to_be_bytes())
}

/// Samples the data messages that the input hook lets through to a UDP socket.
#[derive(Clone)]
pub struct UdpFilter(Arc<ProgramFd>);

impl UdpFilter {
    pub fn attach(&self, socket: &Socket) -> io::Result<()> {
        attach(&self.0, socket)
    }
}

fn attach(filter: &ProgramFd, socket: &Socket) -> io::Result<()> {
    let fd = filter.as_fd().as_raw_fd();
    sockopt::set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, fd)
}

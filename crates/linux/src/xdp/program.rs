//! The loaded program and its maps.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{HashMap, Map, MapData, MapError, XskMap};
use aya::programs::{ProgramFd, Xdp};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, Pod};
use libbpf_rs::XdpFlags;

use super::abi::{self, MAX_LOCAL_ADDRESSES, MAX_PORTS, MAX_QUEUES, MAX_TUNNELS, Port, RpFilter};
use super::error::os_error;
use super::{Attachment, XdpError};

/// `enum netdev_xdp_act` of `linux/netdev.h`.
const XDP_ACT_BASIC: u64 = 1 << 0;
const XDP_ACT_REDIRECT: u64 = 1 << 1;
const XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;
/// The first kernel whose drivers announce their XDP features.
const FEATURES_SINCE: KernelVersion = KernelVersion::new(6, 3, 0);

/// Which frames the program takes on a port.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct PortSettings {
    /// Names the port in [`Program::set_socket`]. Below [`MAX_PORTS`], and not shared.
    pub slot: u16,
    pub mac: [u8; 6],
    /// The longest frame to take, with its Ethernet header.
    pub max_frame: u16,
    pub rp_filter: RpFilter,
}

/// What a driver announces. `None` where the kernel cannot say.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Features {
    /// It runs XDP programs itself, and can redirect.
    pub native: Option<bool>,
    pub zero_copy: Option<bool>,
}

/// The XDP program in the kernel. Interface indices are those of the calling thread's namespace.
///
/// Every change takes effect at once, also while the program is attached.
pub struct Program {
    fd: ProgramFd,
    ports: HashMap<MapData, u32, Port>,
    sockets: XskMap<MapData>,
    devices: HashMap<MapData, u32, u16>,
    listen_ports: HashMap<MapData, u16, u16>,
    local_v4: HashMap<MapData, [u8; 4], u8>,
    local_v6: HashMap<MapData, [u8; 16], u8>,
    /// What the two maps above hold.
    local_addresses: BTreeSet<IpAddr>,
}

impl Program {
    /// Loads the program with empty maps: it passes every frame until they are filled.
    ///
    /// Needs CAP_BPF and CAP_NET_ADMIN, and should have CAP_PERFMON: without that, old kernels
    /// refuse the program, and new ones slow it down with speculation barriers.
    pub fn load() -> Result<Self, XdpError> {
        let mut object = EbpfLoader::new()
            // The program uses no kernel type whose layout would need relocating.
            .btf(None)
            .load(aya::include_bytes_aligned!("program.o"))
            .map_err(|error| XdpError::loading(&error))?;
        let program: &mut Xdp = object
            .program_mut("tightwire")
            .and_then(|program| program.try_into().ok())
            .expect("program.o holds the XDP program");
        program.load().map_err(|error| XdpError::loading(&error))?;
        let fd = program.fd().expect("the program is loaded").try_clone();
        Ok(Self {
            fd: fd.map_err(|error| XdpError::loading(&error))?,
            ports: take_map(&mut object, "PORTS"),
            sockets: take_map(&mut object, "SOCKETS"),
            devices: take_map(&mut object, "DEVICES"),
            listen_ports: take_map(&mut object, "LISTEN_PORTS"),
            local_v4: take_map(&mut object, "LOCAL_V4"),
            local_v6: take_map(&mut object, "LOCAL_V6"),
            local_addresses: BTreeSet::new(),
        })
    }

    /// Attaches in native mode. Never displaces another program, but waits briefly for it to go.
    pub fn attach(&mut self, ifindex: u32) -> Result<Attachment, XdpError> {
        Attachment::new(self.fd.as_fd(), ifindex)
    }

    /// Adds a port or changes its settings.
    pub fn set_port(&mut self, ifindex: u32, settings: PortSettings) -> Result<(), XdpError> {
        check_index(settings.slot, MAX_PORTS, "ports")?;
        let port = Port {
            mac: settings.mac,
            max_frame: settings.max_frame,
            slot: settings.slot,
            rp_filter: settings.rp_filter as u16,
        };
        insert(&mut self.ports, ifindex, port)
    }

    /// Leaves all of a port's frames to Linux. Its sockets keep their places until they close.
    pub fn remove_port(&mut self, ifindex: u32) -> Result<(), XdpError> {
        remove(&mut self.ports, ifindex)
    }

    /// Sends a queue's frames to `socket`, which must be bound to that queue. The kernel undoes
    /// this when the socket closes.
    pub fn set_socket(
        &mut self,
        slot: u16,
        queue: u32,
        socket: BorrowedFd,
    ) -> Result<(), XdpError> {
        check_index(slot, MAX_PORTS, "ports")?;
        let index = abi::socket_index(slot, queue).ok_or(XdpError::Limit {
            what: "queues per port",
            limit: MAX_QUEUES,
        })?;
        self.sockets
            .set(index, socket, 0)
            .map_err(|error| XdpError::system("hand a socket to the XDP program", &error))
    }

    /// Takes what is routed into the device `ifindex`, and the data messages for `listen_port`.
    pub fn add_tunnel(
        &mut self,
        tunnel: u16,
        ifindex: u32,
        listen_port: u16,
    ) -> Result<(), XdpError> {
        check_index(tunnel, MAX_TUNNELS, "tunnels")?;
        insert(&mut self.devices, ifindex, tunnel)?;
        insert(&mut self.listen_ports, listen_port, tunnel)
    }

    /// Undoes [`Self::add_tunnel`], also one that failed. Frames with the tunnel's tag may still
    /// wait in the sockets.
    pub fn remove_tunnel(&mut self, ifindex: u32, listen_port: u16) -> Result<(), XdpError> {
        remove(&mut self.devices, ifindex)?;
        remove(&mut self.listen_ports, listen_port)
    }

    /// Sets the addresses that data messages may go to, and that no packet may come from.
    ///
    /// Only the difference is applied, so traffic to an address that stays is not disturbed.
    pub fn set_local_addresses(&mut self, addresses: &BTreeSet<IpAddr>) -> Result<(), XdpError> {
        if addresses.len() > MAX_LOCAL_ADDRESSES as usize {
            return Err(XdpError::Limit {
                what: "local addresses",
                limit: MAX_LOCAL_ADDRESSES,
            });
        }
        // Removals come first, to make room.
        for address in &self.local_addresses - addresses {
            match address {
                IpAddr::V4(address) => remove(&mut self.local_v4, address.octets()),
                IpAddr::V6(address) => remove(&mut self.local_v6, address.octets()),
            }?;
            self.local_addresses.remove(&address);
        }
        for address in addresses - &self.local_addresses {
            match address {
                IpAddr::V4(address) => insert(&mut self.local_v4, address.octets(), 0),
                IpAddr::V6(address) => insert(&mut self.local_v6, address.octets(), 0),
            }?;
            self.local_addresses.insert(address);
        }
        Ok(())
    }

    /// Asks the driver what it supports. Only attaching and binding give proof.
    pub fn features(&self, ifindex: u32) -> Result<Features, XdpError> {
        let flags = libbpf_rs::Xdp::new(self.fd.as_fd())
            .query(ifindex.cast_signed(), XdpFlags::NONE)
            .map_err(|error| XdpError::system("ask the driver for its XDP features", &error))?
            .feature_flags;
        // libbpf also reports no features when the kernel is too old for the question.
        let known = flags != 0 || KernelVersion::current().is_ok_and(|now| now >= FEATURES_SINCE);
        let has = |wanted| known.then_some(flags & wanted == wanted);
        Ok(Features {
            native: has(XDP_ACT_BASIC | XDP_ACT_REDIRECT),
            zero_copy: has(XDP_ACT_XSK_ZEROCOPY),
        })
    }
}

fn take_map<M: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> M {
    object
        .take_map(name)
        .and_then(|map| map.try_into().ok())
        .unwrap_or_else(|| panic!("program.o is stale: map {name} is missing or has other types"))
}

fn check_index(index: u16, limit: u32, what: &'static str) -> Result<(), XdpError> {
    if u32::from(index) >= limit {
        return Err(XdpError::Limit { what, limit });
    }
    Ok(())
}

fn insert<K: Pod, V: Pod>(
    map: &mut HashMap<MapData, K, V>,
    key: K,
    value: V,
) -> Result<(), XdpError> {
    map.insert(key, value, 0)
        .map_err(|error| XdpError::system("add to a map of the XDP program", &error))
}

/// Removing what is not there succeeds, so that a clean-up may run twice.
fn remove<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: K) -> Result<(), XdpError> {
    match map.remove(&key) {
        Err(error) if os_error(&error).raw_os_error() != Some(libc::ENOENT) => Err(
            XdpError::system("remove from a map of the XDP program", &error),
        ),
        _ => Ok(()),
    }
}

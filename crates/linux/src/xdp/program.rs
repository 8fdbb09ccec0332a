//! The loaded program and its maps.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, Map, MapData, MapError, XskMap};
use aya::programs::Xdp;
use aya::{Ebpf, EbpfLoader, Pod};
use ipnet::IpNet;

use super::abi::{
    self, BypassKey, Device, Interface, MAX_LOCAL_ADDRESSES, MAX_PORTS, MAX_QUEUES, MAX_TUNNELS,
    Plain, RpFilter, UNTAGGED,
};
use super::error::os_error;
use super::{Code, XdpError};

const ADDING: &str = "add to a map of the XDP program";

/// Which frames the program takes on a port, of those with one VLAN tag or with none.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct InterfaceSettings {
    /// Names the port in [`Program::set_socket`]. Below [`MAX_PORTS`], and no other port's.
    pub slot: u8,
    /// Where Linux would have the frames arrive: the port itself, its bond, or a VLAN. Zero if
    /// that is not known.
    pub device: u32,
    pub mac: [u8; 6],
    /// The longest frame to take, with its Ethernet header.
    pub max_frame: u16,
    pub rp_filter: RpFilter,
    pub plain: Plain,
    pub forwards_ipv6: bool,
    pub takes_sealed: bool,
}

/// Which packets the program takes of those that are routed into a tunnel's device.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct DeviceSettings {
    pub tunnel: u16,
    pub mtu: u16,
    /// Only those between two prefixes of [`Program::add_bypass_prefix`].
    pub is_filtered: bool,
}

/// The XDP program in the kernel. Interface indices are those of the calling thread's namespace.
///
/// Every change takes effect at once, also while the program is attached.
pub struct Program {
    pub code: Code,
    interfaces: HashMap<MapData, u64, Interface>,
    bypass: LpmTrie<MapData, BypassKey, u8>,
    sockets: XskMap<MapData>,
    devices: HashMap<MapData, u32, Device>,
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
            code: Code(Arc::new(fd.map_err(|error| XdpError::loading(&error))?)),
            interfaces: take_map(&mut object, "INTERFACES"),
            bypass: take_map(&mut object, "BYPASS"),
            sockets: take_map(&mut object, "SOCKETS"),
            devices: take_map(&mut object, "DEVICES"),
            listen_ports: take_map(&mut object, "LISTEN_PORTS"),
            local_v4: take_map(&mut object, "LOCAL_V4"),
            local_v6: take_map(&mut object, "LOCAL_V6"),
            local_addresses: BTreeSet::new(),
        })
    }

    /// Adds an interface or changes its settings.
    pub fn set_interface(
        &mut self,
        (port, vlan): (u32, Option<u16>),
        settings: InterfaceSettings,
    ) -> Result<(), XdpError> {
        check_index(settings.slot.into(), MAX_PORTS, "ports")?;
        let interface = Interface {
            device: settings.device,
            mac: settings.mac,
            max_frame: settings.max_frame,
            slot: settings.slot,
            rp_filter: settings.rp_filter as u8,
            plain: settings.plain as u8,
            flags: (u8::from(settings.takes_sealed) * Interface::TAKES_SEALED)
                | (u8::from(settings.forwards_ipv6) * Interface::FORWARDS_IPV6),
        };
        let key = abi::interface_key(port, vlan.unwrap_or(UNTAGGED));
        insert(&mut self.interfaces, key, interface)
    }

    /// Leaves its frames to Linux. The port's sockets keep their places until they close.
    pub fn remove_interface(&mut self, (port, vlan): (u32, Option<u16>)) -> Result<(), XdpError> {
        let key = abi::interface_key(port, vlan.unwrap_or(UNTAGGED));
        remove(&mut self.interfaces, key)
    }

    pub fn add_bypass_prefix(&mut self, prefix: IpNet) -> Result<(), XdpError> {
        let (family, bits) = match prefix.addr() {
            IpAddr::V4(address) => (libc::AF_INET, u128::from(address.to_bits()) << 96),
            IpAddr::V6(address) => (libc::AF_INET6, address.to_bits()),
        };
        let [a, b, c, d] = [96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_be());
        let len = u32::BITS + u32::from(prefix.prefix_len());
        let key = Key::new(len, [family.cast_unsigned(), a, b, c, d]);
        (self.bypass.insert(&key, 0, 0)).map_err(|error| XdpError::system(ADDING, &error))
    }

    /// Sends a queue's frames to `socket`, which must be bound to that queue. The kernel undoes
    /// this when the socket closes.
    pub fn set_socket(&mut self, slot: u8, queue: u32, socket: BorrowedFd) -> Result<(), XdpError> {
        check_index(slot.into(), MAX_PORTS, "ports")?;
        let index = abi::socket_index(slot, queue).ok_or(XdpError::Limit {
            what: "queues per port",
            limit: MAX_QUEUES,
        })?;
        self.sockets
            .set(index, socket, 0)
            .map_err(|error| XdpError::system("hand a socket to the XDP program", &error))
    }

    /// Takes what is routed into the device `ifindex`, and the data messages for `listen_port`.
    pub fn set_tunnel(
        &mut self,
        ifindex: u32,
        listen_port: u16,
        settings: DeviceSettings,
    ) -> Result<(), XdpError> {
        check_index(settings.tunnel, MAX_TUNNELS, "tunnels")?;
        let device = Device {
            tunnel: settings.tunnel,
            mtu: settings.mtu,
            is_filtered: settings.is_filtered.into(),
        };
        insert(&mut self.devices, ifindex, device)?;
        insert(&mut self.listen_ports, listen_port, settings.tunnel)
    }

    /// Undoes [`Self::set_tunnel`], also one that failed. Frames with the tunnel's tag may still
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
        .map_err(|error| XdpError::system(ADDING, &error))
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

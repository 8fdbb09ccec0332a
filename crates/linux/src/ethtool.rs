//! Asks a NIC's driver about itself.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use crate::error::check;

// From `linux/ethtool.h`, with the lengths of their structures in 32-bit words.
const GET_DRIVER_INFO: u32 = 0x03;
const DRIVER_INFO_WORDS: usize = 49;
const GET_COALESCING: u32 = 0x0e;
const COALESCING_WORDS: usize = 23;
const GET_RINGS: u32 = 0x10;
const RINGS_WORDS: usize = 9;
const GET_FLAGS: u32 = 0x25;
const FLAG_RX_VLAN: u32 = 1 << 8;
const GET_CHANNELS: u32 = 0x3c;
const CHANNELS_WORDS: usize = 9;

/// The driver's name and the device's address on its bus, if it gives them.
pub fn driver(device: &str) -> Option<(String, String)> {
    let words = query::<DRIVER_INFO_WORDS>(device, GET_DRIVER_INFO).ok()?;
    let text = |words: &[u32]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        Some(
            CStr::from_bytes_until_nul(&bytes)
                .ok()?
                .to_str()
                .ok()?
                .into(),
        )
    };
    Some((text(&words[1..9])?, text(&words[25..33])?))
}

/// The descriptors of each receive queue.
pub fn receive_ring(device: &str) -> Option<u32> {
    let [.., receive, _, _, _] = query::<RINGS_WORDS>(device, GET_RINGS).ok()?;
    Some(receive)
}

/// `tx-frames` of `ethtool -c`.
pub fn transmit_coalescing_frames(device: &str) -> Option<u32> {
    Some(query::<COALESCING_WORDS>(device, GET_COALESCING).ok()?[6])
}

/// `rxvlan` of `ethtool -k`. A driver that cannot say may do so.
pub fn strips_vlan_tags(device: &str) -> bool {
    !query(device, GET_FLAGS).is_ok_and(|[_, flags]| flags & FLAG_RX_VLAN == 0)
}

/// A driver that cannot say has one.
pub fn receive_queues(device: &str) -> u32 {
    match query::<CHANNELS_WORDS>(device, GET_CHANNELS) {
        Ok([.., receive_only, _, _, combined]) => (receive_only + combined).max(1),
        Err(_) => 1,
    }
}

/// `WORDS` must be the length of the structure that `command` fills.
fn query<const WORDS: usize>(device: &str, command: u32) -> io::Result<[u32; WORDS]> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut words = [0; WORDS];
    words[0] = command;
    let mut request = request_for(device);
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the request points to a structure of the size that the command fills.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(words)
}

/// An ioctl's argument, empty but for the device's name.
pub fn request_for(device: &str) -> libc::ifreq {
    // SAFETY: the structure holds only integers and a pointer.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    name.zip(device.bytes())
        .for_each(|(to, byte)| *to = byte as _);
    request
}

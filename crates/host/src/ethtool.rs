//! Reads and changes a NIC's settings through the ethtool ioctl.
//!
//! The structures of `linux/ethtool.h` are arrays of 32-bit words here. Each thread keeps one
//! socket for the ioctl, so a thread must not change its network namespace after its first call.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};
use tightwire_sys::error::check;

use crate::driver::Driver;

/// A command, with the length in words of the structure that it reads or fills.
struct Command<const WORDS: usize>(u32);

const ETHTOOL_GDRVINFO: Command<49> = Command(0x03);
const ETHTOOL_GCOALESCE: Command<23> = Command(0x0e);
const ETHTOOL_GRINGPARAM: Command<9> = Command(0x10);
const ETHTOOL_SRINGPARAM: Command<9> = Command(0x11);
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GRXRINGS: Command<48> = Command(0x2d);
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_SFEATURES: u32 = 0x3b;
const ETHTOOL_GCHANNELS: Command<9> = Command(0x3c);
const ETHTOOL_SCHANNELS: Command<9> = Command(0x3d);
const ETHTOOL_PERQUEUE: u32 = 0x4b;
const ETH_SS_FEATURES: u32 = 4;
const ETH_GSTRING_LEN: usize = 32;
const MAX_NUM_QUEUE: usize = 4096;
/// The index of `tx_max_coalesced_frames` in `struct ethtool_coalesce`.
const TX_MAX_COALESCED_FRAMES: usize = 6;

/// What `ethtool -i` shows.
pub fn driver(device: &str) -> Option<Driver> {
    let words = get(device, ETHTOOL_GDRVINFO).ok()?;
    Some(Driver {
        name: text(&words[1..9])?,
        version: text(&words[9..17]).unwrap_or_default(),
        bus_address: text(&words[25..33])?,
    })
}

fn text(words: &[u32]) -> Option<String> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let text = CStr::from_bytes_until_nul(&bytes).ok()?;
    Some(text.to_str().ok()?.into())
}

/// The current and the maximum number of descriptors in each receive ring.
pub fn receive_ring_sizes(device: &str) -> Option<(u32, u32)> {
    let [_, rx_max_pending, .., rx_pending, _, _, _] = get(device, ETHTOOL_GRINGPARAM).ok()?;
    Some((rx_pending, rx_max_pending))
}

/// `ethtool -G DEVICE rx`, capped at the driver's maximum.
pub fn set_receive_ring(device: &str, descriptors: u32) -> io::Result<()> {
    let mut rings = get(device, ETHTOOL_GRINGPARAM)?;
    rings[5] = descriptors.min(rings[1]);
    run(device, ETHTOOL_SRINGPARAM, rings).map(drop)
}

/// `tx-frames` of `ethtool -c`.
pub(crate) fn tx_frames(device: &str) -> Option<u32> {
    Some(get(device, ETHTOOL_GCOALESCE).ok()?[TX_MAX_COALESCED_FRAMES])
}

/// The lowest `tx-frames` among the queues, each of which may have its own value.
pub(crate) fn min_tx_frames(device: &str) -> Option<u32> {
    let of_queue = |queue: u32| {
        const HEADER: usize = 2 + MAX_NUM_QUEUE / 32;
        let mut words = [0; HEADER + 23];
        (words[0], words[1]) = (ETHTOOL_PERQUEUE, ETHTOOL_GCOALESCE.0);
        *words[2..HEADER].get_mut(queue as usize / 32)? = 1 << (queue % 32);
        // SAFETY: the mask names one queue, and one `struct ethtool_coalesce` has room behind it.
        unsafe { ethtool(device, &mut words) }.ok()?;
        Some(words[HEADER + TX_MAX_COALESCED_FRAMES])
    };
    let lowest = (0..queues(device).receive).filter_map(of_queue).min();
    lowest.or_else(|| tx_frames(device))
}

/// The kernel's names of the features that are on.
pub fn active_offloads(device: &str) -> io::Result<Vec<String>> {
    features(device, FeatureState::Active)
}

/// The kernel's names of the features that `ethtool -K` can change.
pub fn changeable_offloads(device: &str) -> io::Result<Vec<String>> {
    features(device, FeatureState::Available)
}

/// The index of a word in `struct ethtool_get_features_block`.
#[derive(Clone, Copy)]
enum FeatureState {
    Available = 0,
    Active = 2,
}

fn features(device: &str, state: FeatureState) -> io::Result<Vec<String>> {
    let names = feature_names(device)?;
    let blocks = names.len().div_ceil(32);
    let mut words = vec![ETHTOOL_GFEATURES, blocks as u32];
    words.resize(2 + 4 * blocks, 0);
    // SAFETY: the request holds as many blocks of four words as it states.
    unsafe { ethtool(device, &mut words) }?;
    let is_set = |bit: usize| words[2 + bit / 32 * 4 + state as usize] >> (bit % 32) & 1 == 1;
    let set = names.into_iter().enumerate().filter(|it| is_set(it.0));
    Ok(set.map(|(_, name)| name).collect())
}

/// `ethtool -K`, with the kernel's names of the features.
pub fn set_features(device: &str, features: &[(&str, bool)]) -> io::Result<()> {
    let names = feature_names(device)?;
    let blocks = names.len().div_ceil(32);
    // Each block has a mask of the features to change, followed by their values.
    let mut words = vec![ETHTOOL_SFEATURES, blocks as u32];
    words.resize(2 + 2 * blocks, 0);
    for &(name, is_on) in features {
        let unknown = || io::Error::other(format!("the kernel has no feature called {name}"));
        let bit = names.iter().position(|it| it == name).ok_or_else(unknown)?;
        words[2 + bit / 32 * 2] |= 1 << (bit % 32);
        words[3 + bit / 32 * 2] |= u32::from(is_on) << (bit % 32);
    }
    // SAFETY: the request holds as many blocks of two words as it states.
    unsafe { ethtool(device, &mut words) }
}

/// The names of all features, indexed by their bit numbers.
fn feature_names(device: &str) -> io::Result<Vec<String>> {
    // A 64-bit mask selects the string sets, and the kernel appends the size of each.
    let mask = (1u64 << ETH_SS_FEATURES).to_ne_bytes();
    let half = |index: usize| u32::from_ne_bytes(mask.as_chunks().0[index]);
    let mut sizes = [ETHTOOL_GSSET_INFO, 0, half(0), half(1), 0];
    // SAFETY: the mask selects one set, and there is room for one size.
    unsafe { ethtool(device, &mut sizes) }?;
    let [.., count] = sizes;
    let mut words = vec![ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count];
    words.resize(3 + count as usize * ETH_GSTRING_LEN / 4, 0);
    // SAFETY: there is room for `count` names, a number that is fixed when the kernel is built.
    unsafe { ethtool(device, &mut words) }?;
    let names = words[3..].chunks(ETH_GSTRING_LEN / 4);
    Ok(names.map(|it| text(it).unwrap_or_default()).collect())
}

/// What `ethtool -l` shows. A combined channel counts in both directions.
#[derive(Default)]
pub struct Channels {
    pub receive: u32,
    pub max_receive: u32,
    pub combined: u32,
    pub transmit: u32,
}

pub fn channels(device: &str) -> io::Result<Channels> {
    let [_, max_rx, _, _, max_combined, rx, tx, _, combined] = get(device, ETHTOOL_GCHANNELS)?;
    Ok(Channels {
        receive: rx + combined,
        max_receive: max_rx.max(max_combined),
        combined,
        transmit: tx + combined,
    })
}

/// `ethtool -L DEVICE combined`.
pub fn set_channels(device: &str, combined: u32) -> io::Result<()> {
    let mut channels = get(device, ETHTOOL_GCHANNELS)?;
    channels[8] = combined;
    run(device, ETHTOOL_SCHANNELS, channels).map(drop)
}

/// The queues that a NIC has now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    pub receive: u32,
    /// `None` if the driver does not say.
    pub transmit: Option<u32>,
}

pub fn queues(device: &str) -> Queues {
    let channels = channels(device).ok().filter(|it| it.receive > 0);
    Queues::new(channels, || {
        let [_, _, first, second, ..] = get(device, ETHTOOL_GRXRINGS).ok()?;
        // These are the halves of a small 64-bit number, in either byte order.
        Some(first | second)
    })
}

impl Queues {
    /// Some drivers have no channels and report only their receive rings, as sfc does. A driver
    /// that reports neither has one queue.
    fn new(channels: Option<Channels>, rings: impl FnOnce() -> Option<u32>) -> Self {
        let receive = channels.as_ref().map(|it| it.receive).or_else(rings);
        Self {
            receive: receive.unwrap_or(1).max(1),
            transmit: channels.map(|it| it.transmit),
        }
    }
}

fn get<const N: usize>(device: &str, command: Command<N>) -> io::Result<[u32; N]> {
    run(device, command, [0; N])
}

fn run<const N: usize>(device: &str, cmd: Command<N>, mut words: [u32; N]) -> io::Result<[u32; N]> {
    words[0] = cmd.0;
    // SAFETY: a `Command` has the length of its structure.
    unsafe { ethtool(device, &mut words) }?;
    Ok(words)
}

/// # Safety
/// `words` begins with a command, and has room for all that the command reads and writes.
unsafe fn ethtool(device: &str, words: &mut [u32]) -> io::Result<()> {
    thread_local! {
        /// The socket is kept, since a query that failed for lack of descriptors would look like a
        /// change of the NIC, and cost the NIC its working sockets.
        static SOCKET: Cell<Option<Socket>> = const { Cell::new(None) };
    }
    let open = || Socket::new(Domain::IPV4, Type::DGRAM, None);
    let socket = SOCKET.take().map_or_else(open, Ok)?;
    let mut request = ifreq(device);
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the request points to a structure of the size that the command fills.
    let outcome =
        check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) });
    SOCKET.set(Some(socket));
    outcome.map(drop)
}

/// An ioctl's argument, empty but for the device's name.
pub(crate) fn ifreq(device: &str) -> libc::ifreq {
    // SAFETY: the structure holds only integers and a pointer.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    name.zip(device.bytes())
        .for_each(|(to, byte)| *to = byte as _);
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_without_channels_has_as_many_queues_as_receive_rings() {
        assert_eq!(Queues::new(None, || Some(8)).receive, 8);
        assert_eq!(queues("lo").receive, 1);
    }

    #[test]
    fn offloads_are_read_by_name() {
        // Linux fixes these on loopback: the first two on, and the last off.
        let active = active_offloads("lo").unwrap();
        let has = |name| active.iter().any(|it| it == name);
        assert_eq!(
            ["highdma", "loopback", "rx-lro"].map(has),
            [true, true, false]
        );
    }
}

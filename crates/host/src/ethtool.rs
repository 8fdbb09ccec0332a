//! Asks a NIC's driver about itself.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};
use tightwire_sys::error::check;

/// A command, with the length in 32-bit words of the structure that it fills.
struct Query<const WORDS: usize>(u32);

// From `linux/ethtool.h`.
const GET_DRIVER_INFO: Query<49> = Query(0x03);
const GET_COALESCING: Query<23> = Query(0x0e);
const GET_RINGS: Query<9> = Query(0x10);
const GET_STRINGS: u32 = 0x1b;
const STRING_WORDS: usize = 8;
const GET_STRING_COUNTS: u32 = 0x37;
const FEATURE_STRINGS: u32 = 4;
const GET_FEATURES: u32 = 0x3a;
const FEATURE_BLOCK_WORDS: usize = 4;
const GET_CHANNELS: Query<9> = Query(0x3c);
/// `struct ethtool_rxnfc`, of which only the third and fourth word are used.
const ETHTOOL_GRXRINGS: Query<48> = Query(0x2d);
const ETHTOOL_PERQUEUE: u32 = 0x4b;
const QUEUE_MASK_WORDS: usize = 128;
/// The place of `tx_max_coalesced_frames` in `struct ethtool_coalesce`.
const TX_FRAMES: usize = 6;

/// The driver's name and the device's address on its bus, if it gives them.
pub fn driver(device: &str) -> Option<(String, String)> {
    let words = query(device, GET_DRIVER_INFO).ok()?;
    Some((text(&words[1..9])?, text(&words[25..33])?))
}

/// The driver's own version. Most drivers in Linux give the kernel's release.
pub fn driver_version(device: &str) -> Option<String> {
    text(&query(device, GET_DRIVER_INFO).ok()?[9..17])
}

fn text(words: &[u32]) -> Option<String> {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let text = CStr::from_bytes_until_nul(&bytes).ok()?;
    Some(text.to_str().ok()?.into())
}

/// The descriptors of each receive queue: now, and at most.
pub fn receive_ring_sizes(device: &str) -> Option<(u32, u32)> {
    let [_, most, .., now, _, _, _] = query(device, GET_RINGS).ok()?;
    Some((now, most))
}

/// `tx-frames` of `ethtool -c`.
pub fn transmit_frames(device: &str) -> Option<u32> {
    Some(query(device, GET_COALESCING).ok()?[TX_FRAMES])
}

/// The least `tx-frames` among the queues, each of which may have its own.
pub fn least_transmit_frames(device: &str) -> Option<u32> {
    let of_queue = |queue: u32| {
        const HEADER: usize = 2 + QUEUE_MASK_WORDS;
        let mut words = [0; HEADER + 23];
        (words[0], words[1]) = (ETHTOOL_PERQUEUE, GET_COALESCING.0);
        *words[2..HEADER].get_mut(queue as usize / 32)? = 1 << (queue % 32);
        // SAFETY: the mask names one queue, and one `struct ethtool_coalesce` has room behind it.
        unsafe { exchange(device, &mut words) }.ok()?;
        Some(words[HEADER + TX_FRAMES])
    };
    let least = (0..receive_queues(device)).filter_map(of_queue).min();
    least.or_else(|| transmit_frames(device))
}

/// The kernel's names of the features that are on.
pub fn active_offloads(device: &str) -> io::Result<Vec<String>> {
    features(device, FeatureState::Active)
}

/// The kernel's names of the features that `ethtool -K` can change.
pub fn changeable_offloads(device: &str) -> io::Result<Vec<String>> {
    features(device, FeatureState::Available)
}

/// A word of `struct ethtool_get_features_block`.
#[derive(Clone, Copy)]
enum FeatureState {
    Available = 0,
    Active = 2,
}

fn features(device: &str, state: FeatureState) -> io::Result<Vec<String>> {
    // The sets that are asked for are a mask of 64 bits, and one count follows for each.
    let mask = (1u64 << FEATURE_STRINGS).to_ne_bytes();
    let [first, second] =
        [0, 4].map(|at| u32::from_ne_bytes(std::array::from_fn(|it| mask[at + it])));
    let mut counts = [GET_STRING_COUNTS, 0, first, second, 0];
    // SAFETY: one set is asked for, and one count has room.
    unsafe { exchange(device, &mut counts) }?;
    // It is fixed when the kernel is built.
    let [.., count] = counts;
    let mut names = vec![GET_STRINGS, FEATURE_STRINGS, count];
    names.resize(3 + count as usize * STRING_WORDS, 0);
    // SAFETY: every name has room.
    unsafe { exchange(device, &mut names) }?;
    let blocks = count.div_ceil(u32::BITS);
    let mut states = vec![GET_FEATURES, blocks];
    states.resize(2 + blocks as usize * FEATURE_BLOCK_WORDS, 0);
    // SAFETY: it states how many blocks have room.
    unsafe { exchange(device, &mut states) }?;
    let word = |bit: usize| states[2 + bit / 32 * FEATURE_BLOCK_WORDS + state as usize];
    let names = names[3..].chunks(STRING_WORDS).enumerate();
    Ok(names
        .filter(|&(bit, _)| word(bit) >> (bit % 32) & 1 == 1)
        .filter_map(|it| text(it.1))
        .collect())
}

/// Those that receive.
#[derive(Default)]
pub struct Channels {
    pub now: u32,
    pub most: u32,
    pub are_combined: bool,
    pub sending: u32,
}

pub fn channels(device: &str) -> io::Result<Channels> {
    let [
        _,
        most_alone,
        _,
        _,
        most_combined,
        alone,
        sending_alone,
        _,
        combined,
    ] = query(device, GET_CHANNELS)?;
    Ok(Channels {
        now: alone + combined,
        most: most_alone.max(most_combined),
        are_combined: combined > 0,
        sending: sending_alone + combined,
    })
}

pub fn has_one_queue(device: &str) -> bool {
    channels(device).is_ok_and(|it| (it.now, it.sending) == (1, 1))
}

/// The queues that a NIC has now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queues {
    pub receive: u32,
    /// `None` if the driver does not say.
    pub transmit: Option<u32>,
}

pub fn queues(device: &str) -> Queues {
    let channels = channels(device).ok().filter(|it| it.now > 0);
    Queues::new(channels, || {
        let [_, _, first, second, ..] = query(device, ETHTOOL_GRXRINGS).ok()?;
        // These are the halves of a small 64-bit number, in either byte order.
        Some(first | second)
    })
}

impl Queues {
    /// Some drivers have no channels and report only their receive rings, as sfc does. A driver
    /// that reports neither has one queue.
    fn new(channels: Option<Channels>, rings: impl FnOnce() -> Option<u32>) -> Self {
        let receive = channels.as_ref().map(|it| it.now).or_else(rings);
        Self {
            receive: receive.unwrap_or(1).max(1),
            transmit: channels.map(|it| it.sending),
        }
    }
}

pub fn receive_queues(device: &str) -> u32 {
    queues(device).receive
}

fn query<const WORDS: usize>(
    device: &str,
    Query(command): Query<WORDS>,
) -> io::Result<[u32; WORDS]> {
    let mut words = [0; WORDS];
    words[0] = command;
    // SAFETY: a query has the length of its structure.
    unsafe { exchange(device, &mut words) }?;
    Ok(words)
}

/// # Safety
/// `words` begins with a command, and has room for all that it fills.
unsafe fn exchange(device: &str, words: &mut [u32]) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut request = request_for(device);
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: the request points to a structure of the size that the command fills.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })
        .map(drop)
}

/// An ioctl's argument, empty but for the device's name.
pub(crate) fn request_for(device: &str) -> libc::ifreq {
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

//! The `SIOCETHTOOL` ioctl. The structures of `linux/ethtool.h` are written as arrays of words.

#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::{io, mem};

use anyhow::{Context, Result};

use super::Link;

const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_SRINGPARAM: u32 = 0x11;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_SFEATURES: u32 = 0x3b;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETHTOOL_SCHANNELS: u32 = 0x3d;
const ETH_SS_FEATURES: u32 = 4;
const WORDS_PER_NAME: usize = 8;

impl Link {
    /// Turns features on or off, by the kernel's names for them.
    pub fn set_features(&self, features: &[(&str, bool)]) -> Result<()> {
        let socket = self.socket()?;
        let names = self.feature_names(&socket)?;
        // After the header, each block of 32 features has a `valid` and a `requested` word.
        let blocks = names.len().div_ceil(32);
        let mut request = vec![ETHTOOL_SFEATURES, blocks as u32];
        request.resize(2 + 2 * blocks, 0);
        for &(name, on) in features {
            let bit = names.iter().position(|known| known == name);
            let bit = bit.with_context(|| format!("the kernel has no feature called {name}"))?;
            request[2 + bit / 32 * 2] |= 1 << (bit % 32);
            request[3 + bit / 32 * 2] |= u32::from(on) << (bit % 32);
        }
        // SAFETY: the request holds as many blocks as it says.
        unsafe { self.ethtool(&socket, &mut request) }
    }

    /// The number of queue pairs.
    pub fn channels(&self) -> Result<u32> {
        let [.., combined] =
            self.ring_or_channel_command([ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0])?;
        Ok(combined)
    }

    pub fn set_channels(&self, combined: u32) -> Result<()> {
        let mut channels =
            self.ring_or_channel_command([ETHTOOL_GCHANNELS, 0, 0, 0, 0, 0, 0, 0, 0])?;
        (channels[0], channels[8]) = (ETHTOOL_SCHANNELS, combined);
        self.ring_or_channel_command(channels).map(drop)
    }

    /// Sets the size of each receive ring, up to the NIC's maximum.
    pub fn set_receive_ring(&self, descriptors: u32) -> Result<()> {
        let mut rings =
            self.ring_or_channel_command([ETHTOOL_GRINGPARAM, 0, 0, 0, 0, 0, 0, 0, 0])?;
        (rings[0], rings[5]) = (ETHTOOL_SRINGPARAM, descriptors.min(rings[1]));
        self.ring_or_channel_command(rings).map(drop)
    }

    /// Runs a command on `struct ethtool_channels` or `struct ethtool_ringparam`.
    fn ring_or_channel_command(&self, mut command: [u32; 9]) -> Result<[u32; 9]> {
        // SAFETY: the structures of these commands have that length.
        unsafe { self.ethtool(&self.socket()?, &mut command) }?;
        Ok(command)
    }

    fn socket(&self) -> Result<UdpSocket> {
        self.namespace.enter(|| Ok(UdpSocket::bind("127.0.0.1:0")?))
    }

    fn feature_names(&self, socket: &UdpSocket) -> Result<Vec<String>> {
        // `sset_mask` has 64 bits. The kernel writes the size of each requested set after it.
        let [a, b, c, d, e, f, g, h] = (1u64 << ETH_SS_FEATURES).to_ne_bytes();
        let mask = [[a, b, c, d], [e, f, g, h]].map(u32::from_ne_bytes);
        let mut sizes = [ETHTOOL_GSSET_INFO, 0, mask[0], mask[1], 0];
        // SAFETY: the mask names one set, and there is room for one size.
        unsafe { self.ethtool(socket, &mut sizes) }?;

        let count = sizes[4];
        let mut names = vec![ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count];
        names.resize(3 + count as usize * WORDS_PER_NAME, 0);
        // SAFETY: there is room for every name, and their number is fixed when the kernel is built.
        unsafe { self.ethtool(socket, &mut names) }?;
        let text = |words: &[u32]| {
            let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
            bytes
                .take_while(|&byte| byte != 0)
                .map(char::from)
                .collect()
        };
        Ok(names[3..].chunks(WORDS_PER_NAME).map(text).collect())
    }

    /// # Safety
    ///
    /// `command` must have room for all that the kernel reads and writes for its first word.
    unsafe fn ethtool(&self, socket: &UdpSocket, command: &mut [u32]) -> Result<()> {
        // SAFETY: `ifreq` holds integers and pointers, for which zero is valid.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        for (slot, byte) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
            *slot = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
        // SAFETY: `request` and `command` outlive the call, and the caller vouches for the size.
        if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) } < 0 {
            return Err(io::Error::last_os_error())
                .with_context(|| format!("{} refuses an ethtool request", self.name));
        }
        Ok(())
    }
}

//! Sends a run of one flow's frames as a super-packet, through a packet socket.
//!
//! On a veth, each frame from AF_XDP goes through the other end's stack before the next is sent.
//! The pieces of a super-packet arrive together, so that GRO merges them there.
#![allow(unsafe_code)]

use std::io::{self, IoSlice};

use arrayvec::ArrayVec;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};
use tightwire_dataplane::{Frame, Pools};
use tightwire_packet::ethernet::{self, HEADER_LEN};
use tightwire_packet::offload::Run;
use tightwire_sys::sockopt;

use crate::Nic;

/// A shorter run does not pay for its call.
const LEAST_FRAMES: usize = 4;
/// A quarter of a veth's ring, and what Linux 6.2 takes of UDP.
const MOST_FRAMES: usize = 64;
/// Linux charges a train to the socket until the other end has taken it.
const BUFFER_BYTES: i32 = 1 << 20;

pub struct Trains {
    socket: Socket,
    device: u32,
    run: Run,
    /// Those of the run.
    frames: Box<ArrayVec<Frame, MOST_FRAMES>>,
    dropped: u64,
}

impl Trains {
    pub fn open(device: u32) -> io::Result<Self> {
        // Without a protocol it receives nothing.
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        sockopt::set(&socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
        sockopt::set_buffers(&socket, BUFFER_BYTES)?;
        Ok(Self {
            socket,
            device,
            run: Run::of_tcp_or_udp(),
            frames: Box::default(),
            dropped: 0,
        })
    }

    /// At least: of a train, Linux tells the last piece's fate or none.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// As [`Nic::transmit`], but the frame may wait for the next [`Self::send`].
    pub fn transmit(
        &mut self,
        frame: Frame,
        nic: &mut Nic,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        if self.frames.is_empty() || !self.takes(&frame) {
            self.send(nic, pools);
            // Behind a link that is stalled, the ring decides what is dropped.
            if nic.is_stalled() || !self.takes(&frame) {
                return nic.transmit(frame, pools);
            }
        }
        self.frames.push(frame);
        Ok(())
    }

    fn takes(&mut self, frame: &[u8]) -> bool {
        let Some((link, packet)) = frame.split_at_checked(HEADER_LEN) else {
            return false;
        };
        !self.frames.is_full()
            && ethernet::header_len(frame) == HEADER_LEN
            && self.frames.first().is_none_or(|it| it.starts_with(link))
            && self.run.push(packet)
    }

    /// Sends the frames that wait, after those that `nic` has. If Linux refuses the train, as
    /// before 6.2 for UDP, they go through `nic` too.
    pub fn send(&mut self, nic: &mut Nic, pools: &mut Pools) {
        let has_left = self.frames.len() >= LEAST_FRAMES && {
            nic.flush(pools);
            !nic.is_stalled() && self.send_train()
        };
        self.run.clear();
        for frame in self.frames.drain(..) {
            if has_left {
                pools.put(frame);
            } else if let Err(frame) = nic.transmit(frame, pools) {
                self.dropped += 1;
                pools.put(frame);
            }
        }
    }

    /// Returns whether Linux has taken it.
    fn send_train(&mut self) -> bool {
        let link = &self.frames[0][..HEADER_LEN];
        let (offload, headers) = self.run.finish();
        let offload = offload.behind(HEADER_LEN as u16).to_bytes();
        let payloads = (self.frames.iter()).map(|frame| &frame[HEADER_LEN + headers.len()..]);
        let parts = [&offload, link, headers].into_iter().chain(payloads);
        let parts: ArrayVec<_, { MOST_FRAMES + 3 }> = parts.map(IoSlice::new).collect();
        // Without the EtherType, Linux would take all UDP for IPv4.
        let to = link_address(self.device, [link[12], link[13]]);
        match self.socket.send_to_vectored(&parts, &to) {
            // Pieces may have arrived, so none is sent again.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => self.dropped += 1,
            Err(_) => return false,
            Ok(_) => {}
        }
        true
    }
}

/// The address of a packet socket on a device.
pub(crate) fn link_address(device: u32, ether_type: [u8; 2]) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's addresses, and may be all zeros.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as _;
    address.sll_protocol = u16::from_ne_bytes(ether_type);
    address.sll_ifindex = device as _;
    // SAFETY: that much of it is an address of its family.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as _) }
}

//! Sends consecutive frames of one flow as a GSO packet, through a packet socket.
//!
//! On a veth, each frame from AF_XDP passes the peer's whole stack before the next frame is sent.
//! The segments of a GSO packet arrive together, so that the peer's GRO merges them.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use arrayvec::ArrayVec;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};
use tightwire_dataplane::{Frame, Pools};
use tightwire_packet::ethernet::{self, HEADER_LEN};
use tightwire_packet::offload::GroFlow;
use tightwire_sys::sockopt;
use tightwire_xdp_abi::LANE_PRIORITY;

use crate::Nic;

/// A smaller batch does not repay its system call.
const MIN_FRAMES: usize = 4;
/// A quarter of a veth's ring.
const MAX_FRAMES: usize = 64;
/// Linux charges a GSO packet to the socket until the peer has consumed it.
const BUFFER_BYTES: i32 = 1 << 20;

/// The senders' packet sockets, by device.
///
/// Linux clones each segment for every tap on the device, except for the socket that has sent it. So
/// flow offload makes the sender's socket its tap, which saves a tenth of the lane's time.
#[derive(Clone, Default)]
pub struct GsoSockets(Arc<Mutex<BTreeMap<u32, Weak<Socket>>>>);

impl GsoSockets {
    pub fn get(&self, device: u32) -> Option<Arc<Socket>> {
        self.lock().get(&device)?.upgrade()
    }

    fn get_or_open(&self, device: u32) -> io::Result<Arc<Socket>> {
        if let Some(socket) = self.get(device) {
            return Ok(socket);
        }
        // A packet socket without a protocol receives nothing.
        let socket = Arc::new(Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?);
        sockopt::set(&*socket, libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
        sockopt::set(&*socket, libc::SOL_SOCKET, libc::SO_PRIORITY, LANE_PRIORITY)?;
        sockopt::set_buffers(&*socket, BUFFER_BYTES)?;
        let mut all = self.lock();
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(device, Arc::downgrade(&socket));
        Ok(socket)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Weak<Socket>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct GsoSender {
    socket: Arc<Socket>,
    device: u32,
    run: GroFlow,
    /// The frames of the current batch.
    frames: Box<ArrayVec<Frame, MAX_FRAMES>>,
    dropped: u64,
}

impl GsoSender {
    pub fn open(device: u32, sockets: &GsoSockets) -> io::Result<Self> {
        Ok(Self {
            socket: sockets.get_or_open(device)?,
            device,
            run: GroFlow::default(),
            frames: Box::default(),
            dropped: 0,
        })
    }

    /// A lower bound: for a GSO send, Linux reports at most the last segment's drop.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Like [`Nic::transmit`], but the frame may wait for the next [`Self::send`].
    pub fn transmit(
        &mut self,
        frame: Frame,
        nic: &mut Nic,
        pools: &mut Pools,
    ) -> Result<(), Frame> {
        if self.frames.is_empty() || !self.takes(&frame) {
            self.send(nic, pools);
            // While the link is stalled, the transmit ring decides what is dropped.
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

    /// Sends the waiting frames, after the frames that `nic` holds. If Linux refuses the GSO
    /// packet, as it does for UDP before 6.2, the frames are sent through `nic` instead.
    pub fn send(&mut self, nic: &mut Nic, pools: &mut Pools) {
        let has_left = self.frames.len() >= MIN_FRAMES && {
            nic.flush(pools);
            !nic.is_stalled() && self.send_gso()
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

    /// Returns whether Linux has accepted the GSO packet.
    fn send_gso(&mut self) -> bool {
        let link = &self.frames[0][..HEADER_LEN];
        let (offload, headers) = self.run.finish();
        let offload = offload.after_link_header(HEADER_LEN as u16).to_bytes();
        let payloads = (self.frames.iter()).map(|frame| &frame[HEADER_LEN + headers.len()..]);
        let parts = [&offload, link, headers].into_iter().chain(payloads);
        let parts: ArrayVec<_, { MAX_FRAMES + 3 }> = parts.map(IoSlice::new).collect();
        // Without the EtherType, Linux would treat all UDP as IPv4.
        let to = link_address(self.device, [link[12], link[13]]);
        match self.socket.send_to_vectored(&parts, &to) {
            // Some segments may have arrived, so none is sent again.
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
    // SAFETY: the first `size_of::<sockaddr_ll>()` bytes are an initialised `AF_PACKET` address.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as _) }
}

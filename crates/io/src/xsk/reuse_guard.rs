//! Keeps lanes from reusing frames that virtio-net may have completed before they were read.
//!
//! In copy mode virtio-net sends straight from our frames. Without transmit NAPI it orphans the skb
//! at once, which completes the frame before the hypervisor has read it. The frame's next contents
//! would be sent instead, and they may be plaintext.
//!
//! Transmit NAPI can be turned off only while the link is down. A netlink event would report that
//! too late, but Linux flags an error on a bound packet socket within the call that sets the link
//! down. So a lane polls such a socket between sending frames and reclaiming them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::lane_ports::link_address;

/// Linux flags the error only on a socket with a protocol. This EtherType is for experiments.
const UNUSED_ETHER_TYPE: [u8; 2] = [0x88, 0xb5];

pub(crate) struct ReuseGuard {
    socket: Socket,
    /// The socket's error has been cleared, and the NIC has yet to be found safe.
    is_unconfirmed: AtomicBool,
}

impl ReuseGuard {
    /// The guard holds frames back until the first [`Self::confirm`] succeeds.
    pub fn open(device: u32) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        let accept_nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        socket.attach_filter(&[accept_nothing])?;
        socket.bind(&link_address(device, UNUSED_ETHER_TYPE))?;
        Ok(Self {
            socket,
            is_unconfirmed: AtomicBool::new(true),
        })
    }

    /// Whether the link has been down since the NIC was last found safe.
    pub fn holds_frames(&self) -> bool {
        let mut errors = [PollFd::new(&self.socket, PollFlags::empty())];
        // The order matters, because `confirm` sets the flag before it clears the error.
        poll(&mut errors, Some(&Timespec::default())) != Ok(0) || self.is_unconfirmed.load(SeqCst)
    }

    /// Lets the lanes reuse their frames if `is_safe`, which must check first that the link is up,
    /// and then that transmit NAPI is on. Any later change flags the socket again.
    pub fn confirm(&self, is_safe: impl FnOnce() -> bool) {
        if self.holds_frames() {
            self.is_unconfirmed.store(true, SeqCst);
            let is_safe = self.socket.take_error().is_ok() && is_safe();
            self.is_unconfirmed.store(!is_safe, SeqCst);
        }
    }
}

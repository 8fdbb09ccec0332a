//! A tunnel's TUN device and UDP sockets, and the packets that Linux drops at them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::Socket;
use tightwire_dataplane::TunnelId;
use tightwire_host::Tun;
use tightwire_io::KernelPath;
use tightwire_io::udp::{Inbox, Listener, Sockets};
use tightwire_io::xdp::UdpFilter;
use tightwire_protocol::Endpoint;
use tightwire_protocol::limits::HANDSHAKE_QUEUE_LEN;
use tightwire_sys::{Context, Error};

use super::Shared;

/// Datagrams to read from a socket in one round. That is far more than a round processes, so that
/// a flood queues up in the protocol, which answers with cookies, and not in the kernel.
const READ_BUDGET: usize = HANDSHAKE_QUEUE_LEN;

pub struct TunnelSockets {
    /// The lanes read the TUN device and the data messages, and the control thread all other messages.
    path: Arc<KernelPath>,
    is_with_lanes: bool,
    is_transparent: bool,
    is_sampled: bool,
    /// The TUN device may be older than this process, and so may its drops.
    tun_drops_at_start: u64,
    drops_of_closed_sockets: u64,
    failed_sends: u64,
}

impl TunnelSockets {
    pub fn new(tun: Tun, tun_drops: u64, listener: Listener) -> Self {
        let is_transparent = |socket: &Socket| socket.ip_transparent_v4().unwrap_or(false);
        let is_transparent = listener.control.iter().any(is_transparent);
        Self {
            path: KernelPath::new(Arc::new(tun), listener),
            is_with_lanes: false,
            is_transparent,
            is_sampled: false,
            tun_drops_at_start: tun_drops,
            drops_of_closed_sockets: 0,
            failed_sends: 0,
        }
    }

    pub fn tun(&self) -> &Tun {
        &self.path.tun
    }

    fn control(&self) -> &Sockets {
        &self.path.control_udp
    }

    /// The descriptors that the control thread polls.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.control().iter().map(AsFd::as_fd)).chain([self.control().missteered().as_fd()])
    }

    /// Returns once the lanes read these descriptors, and have released any earlier ones.
    pub fn hand_to_lanes(&mut self, id: TunnelId, shared: &Shared) {
        self.is_with_lanes = true;
        shared.kernel_paths.offer(id, &self.path, &shared.lanes);
        shared.wait_for_lanes();
    }

    /// Packets wait in Linux while the lanes do not read. This returns once the lanes know.
    pub fn set_paused(&mut self, is_paused: bool, id: TunnelId, shared: &Shared) {
        self.path.set_paused(is_paused);
        self.hand_to_lanes(id, shared);
    }

    /// Drops the packets that wait for the lanes, which must be paused.
    pub fn discard_waiting(&self) {
        self.path.discard_waiting();
    }

    /// The control thread's sockets, and the lanes'.
    pub fn udp(&self) -> [&Sockets; 2] {
        [self.control(), &self.path.udp]
    }

    /// Adds TUN queues and sockets until that many lanes can read. The lanes must not have these yet.
    pub fn grow(&mut self, name: &str, mark: Option<u32>, readers: usize) -> Result<(), Error> {
        let Some(KernelPath { tun, udp, .. }) = Arc::get_mut(&mut self.path) else {
            return Ok(());
        };
        while let Some(tun) = Arc::get_mut(tun).filter(|it| it.queues.len() < readers) {
            tun.add_queue(name)?;
        }
        while udp.readers() < readers {
            udp.add_reader(mark).to("add a UDP socket")?;
        }
        Ok(())
    }

    pub fn is_with_lanes(&self) -> bool {
        self.is_with_lanes
    }

    /// Binds sockets to [`replace`](Self::replace) these with. Port zero is a random port.
    pub fn bind(&self, port: u16, mark: Option<u32>) -> Result<Listener, Error> {
        let port = Some(port).filter(|&port| port != 0);
        Listener::bind_at_once(port, mark, self.path.udp.readers())
    }

    /// Returns the old port.
    pub fn replace(&mut self, listener: Listener) -> u16 {
        self.drops_of_closed_sockets = self.socket_drops();
        let (old_port, tun) = (self.path.port, Arc::clone(&self.path.tun));
        self.path = KernelPath::new(tun, listener);
        self.is_sampled = false;
        let is_transparent = std::mem::take(&mut self.is_transparent);
        self.set_transparent(is_transparent);
        old_port
    }

    /// `IP_TRANSPARENT` lets the sockets send from a floating address that has just been removed.
    /// Any other source would make the peer roam to a machine that is about to become the standby.
    pub fn set_transparent(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.is_transparent, is_on) != is_on {
            let mut sockets = self.control().iter().chain(self.path.udp.iter());
            // Linux has one flag for both families.
            if let Err(error) = sockets.try_for_each(|it| it.set_ip_transparent_v4(is_on)) {
                tracing::warn!("cannot tie the sockets to the source address: {error}");
            }
        }
    }

    /// Lets offload see which data messages the firewall accepts.
    pub fn set_sampling(&mut self, filter: Option<&UdpFilter>) {
        if self.is_sampled != filter.is_some() {
            let set = |socket| {
                filter.map_or_else(|| Socket::detach_filter(socket), |it| it.attach(socket))
            };
            match self.path.udp.iter().try_for_each(set) {
                Ok(()) => self.is_sampled = filter.is_some(),
                Err(error) => {
                    tracing::warn!(target: "recurring", "cannot sample data messages: {error}")
                }
            }
        }
    }

    /// Inherited sockets may still have the old program's filter, which keeps its maps alive, and
    /// those that were [added](Self::grow) have none.
    pub fn replace_inherited_sampling(&mut self, filter: Option<&UdpFilter>) {
        self.path.udp.iter().for_each(|it| _ = it.detach_filter());
        self.is_sampled = false;
        self.set_sampling(filter);
    }

    pub fn set_mark(&self, mark: Option<u32>) -> Result<(), Error> {
        let marked = (self.control().set_mark(mark)).and(self.path.udp.set_mark(mark));
        marked.to("set the fwmark")
    }

    pub fn allow_gso(&self, is_allowed: bool) {
        self.path.udp.set_nat_allows_gso(is_allowed);
    }

    /// Calls `handle` for each handshake message. A data message that Linux delivered to a control
    /// socket is passed to the lanes, and they pass handshake messages here in the same way.
    pub fn receive(&self, inbox: &mut Inbox, mut handle: impl FnMut(Endpoint, &[u8])) {
        for socket in self.control().iter() {
            let (mut read, mut has_more) = (0, true);
            while has_more && read < READ_BUDGET {
                has_more = inbox.fill(socket).unwrap_or(false);
                while let Some(datagram) = inbox.pop() {
                    read += 1;
                    match datagram.is_data() {
                        true => self.control().hand_over_missteered(&datagram),
                        false => handle(datagram.from, datagram.bytes),
                    }
                }
            }
        }
        for passed in std::iter::from_fn(|| self.control().missteered().pop()).take(READ_BUDGET) {
            let datagram = passed.datagram();
            handle(datagram.from, datagram.bytes);
        }
    }

    pub fn send(&mut self, name: &str, to: &Endpoint, tos: u8, message: &[u8]) {
        if let Err(error) = self.control().send(to, tos, message) {
            self.failed_sends += 1;
            tracing::warn!(target: "recurring",
                "{name}: cannot send a handshake to {}: {error}",
                to.remote()
            );
        }
    }

    /// Each count with the name of its counter.
    pub fn drops(&self, tun_drops: u64) -> [(&'static str, u64); 3] {
        let in_tun = tun_drops.saturating_sub(self.tun_drops_at_start);
        [
            ("tun_queue_full", in_tun),
            ("udp_queue_full", self.socket_drops()),
            ("handshake_send_failed", self.failed_sends),
        ]
    }

    fn socket_drops(&self) -> u64 {
        self.drops_of_closed_sockets + self.path.udp.overflows() + self.control().overflows()
    }
}

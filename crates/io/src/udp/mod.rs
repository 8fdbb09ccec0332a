//! A tunnel's UDP port.
//!
//! The control thread, and each lane that reads the tunnel, has a socket for each address family.
//! The kernel steers data messages to the lanes' and all else to the control thread's, so a flood
//! of handshakes costs the lanes nothing.

#[cfg(test)]
mod fuzz;
mod inbox;
mod message;
mod outbox;
mod steering;
mod strays;

use std::io::{self, ErrorKind, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use socket2::{Domain, MsgHdr, Socket, Type};
use tightwire_protocol::{Endpoint, data};

pub use inbox::{Datagram, Inbox};
use message::Control;
pub(crate) use outbox::Outbox;
pub use strays::Strays;
use tightwire_sys::{Error, retry_while, sockopt};

/// Holds a few milliseconds of full-sized packets at 10 Gbit/s, or a full handshake queue.
const BUFFER_BYTES: i32 = 4 << 20;

/// The control thread's sockets, or the lanes'. None ever waits.
pub struct Sockets {
    /// One for each reader.
    ipv4: Vec<Socket>,
    /// The same, or none if the kernel has no IPv6.
    ipv6: Vec<Socket>,
    has_gso: bool,
    is_gso_allowed: AtomicBool,
    /// Those for this thread, and those for the other.
    strays: [Arc<Strays>; 2],
}

impl Datagram<'_> {
    /// Whether it is the lane's.
    pub fn is_data(&self) -> bool {
        data::is_data(self.bytes)
    }
}

impl Sockets {
    fn new(ipv4: Vec<Socket>, ipv6: Vec<Socket>, strays: [Arc<Strays>; 2]) -> Self {
        Self {
            is_gso_allowed: AtomicBool::new(true),
            has_gso: sockopt::get::<1>(&ipv4[0], libc::SOL_UDP, libc::UDP_SEGMENT).is_ok(),
            ipv4,
            ipv6,
            strays,
        }
    }

    pub fn allow_gso(&self, is_allowed: bool) {
        // A store on each call would take the cache line from the lanes.
        if self.is_gso_allowed.load(Ordering::Relaxed) != is_allowed {
            self.is_gso_allowed.store(is_allowed, Ordering::Relaxed);
        }
    }

    fn sends_trains(&self) -> bool {
        self.has_gso && self.is_gso_allowed.load(Ordering::Relaxed)
    }

    /// What has come to the other thread's sockets, and is for this one.
    pub fn strays(&self) -> &Strays {
        &self.strays[0]
    }

    pub fn pass_over(&self, datagram: &Datagram) {
        self.strays[1].push(datagram);
    }

    pub fn readers(&self) -> usize {
        self.ipv4.len()
    }

    /// They belong to the readers in turn.
    pub fn iter(&self) -> impl Iterator<Item = &Socket> {
        self.ipv4.iter().chain(&self.ipv6)
    }

    pub fn set_mark(&self, mark: Option<u32>) -> io::Result<()> {
        (self.iter()).try_for_each(|socket| socket.set_mark(mark.unwrap_or(0)))
    }

    /// The datagrams that Linux has dropped for want of room.
    pub fn overflows(&self) -> u64 {
        const WORDS: usize = libc::SK_MEMINFO_DROPS as usize + 1;
        let read = |socket| sockopt::get::<WORDS>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO).ok();
        let drops = self.iter().filter_map(read).map(|[.., drops]| drops);
        drops.map(u64::from).sum::<u64>() + self.strays().lost()
    }

    /// Sends from the endpoint's local address, or if that is gone, from the one that routing picks.
    pub fn send(&self, to: &Endpoint, tos: u8, message: &[u8]) -> io::Result<()> {
        let (socket, address, buffers) = (
            self.socket_for(to)?,
            to.remote().into(),
            [IoSlice::new(message)],
        );
        let send_from = |source| {
            let control = Control::new(to.remote(), source, tos);
            let header = MsgHdr::new().with_addr(&address).with_buffers(&buffers);
            socket
                .sendmsg(&header.with_control(control.bytes()), 0)
                .map(drop)
        };
        match send_from(to.local()) {
            Err(error) if to.local().is_some() && error.kind() != ErrorKind::WouldBlock => {
                send_from(None)
            }
            result => result,
        }
    }

    fn socket_for(&self, to: &Endpoint) -> io::Result<&Socket> {
        match to.remote() {
            SocketAddr::V4(_) => Ok(&self.ipv4[0]),
            SocketAddr::V6(_) => Ok(self.ipv6.first().ok_or(ErrorKind::Unsupported)?),
        }
    }
}

pub struct Listener {
    pub port: u16,
    pub control: Sockets,
    pub lane: Sockets,
}

impl Listener {
    /// Without a port, the kernel picks one. It waits for a port that is in use. `readers` lanes
    /// are to read it.
    pub fn bind(port: Option<u16>, mark: Option<u32>, readers: usize) -> Result<Self, Error> {
        Self::explain(
            port,
            retry_while(ErrorKind::AddrInUse, || Self::try_bind(port, mark, readers)),
        )
    }

    pub fn bind_at_once(
        port: Option<u16>,
        mark: Option<u32>,
        readers: usize,
    ) -> Result<Self, Error> {
        Self::explain(port, Self::try_bind(port, mark, readers))
    }

    fn explain(port: Option<u16>, bound: io::Result<Self>) -> Result<Self, Error> {
        bound.map_err(|os| {
            let port = port.unwrap_or(0);
            let error = Error::system(format_args!("listen on UDP port {port}"), &os);
            match os.raw_os_error() {
                Some(libc::EADDRINUSE) => error.with_cure(format_args!(
                    "choose another listen_port, or stop what `ss -ulpn sport {port}` shows"
                )),
                Some(libc::EACCES) => error.with_cure("run as root, or grant CAP_NET_BIND_SERVICE"),
                _ => error,
            }
        })
    }

    fn try_bind(port: Option<u16>, mark: Option<u32>, readers: usize) -> io::Result<Self> {
        let port = probe(port.unwrap_or(0))?;
        let (control4, lane4) = steered_group((Ipv4Addr::UNSPECIFIED, port).into(), mark, readers)?;
        let ipv6 = unless_missing(steered_group(
            (Ipv6Addr::UNSPECIFIED, port).into(),
            mark,
            readers,
        ))?;
        let (control6, lane6) = ipv6.unwrap_or_default();
        let (for_control, for_lane) = (Strays::new()?, Strays::new()?);
        Ok(Self {
            port,
            control: Sockets::new(control4, control6, [for_control.clone(), for_lane.clone()]),
            lane: Sockets::new(lane4, lane6, [for_lane, for_control]),
        })
    }
}

/// Finds out that the port is free. With `SO_REUSEPORT` we would join its owner in silence.
fn probe(port: u16) -> io::Result<u16> {
    let bind = |address: SocketAddr| {
        let socket = open(address)?;
        socket.bind(&address.into())?;
        Ok(socket.local_addr()?.as_socket().map_or(0, |at| at.port()))
    };
    let port = bind((Ipv4Addr::UNSPECIFIED, port).into())?;
    unless_missing(bind((Ipv6Addr::UNSPECIFIED, port).into()))?;
    Ok(port)
}

fn unless_missing<T>(ipv6: io::Result<T>) -> io::Result<Option<T>> {
    match ipv6 {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => Ok(None),
        result => result.map(Some),
    }
}

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

/// The control thread's socket and the lanes'.
fn steered_group(
    address: SocketAddr,
    mark: Option<u32>,
    readers: usize,
) -> io::Result<(Vec<Socket>, Vec<Socket>)> {
    let control = join(address, mark)?;
    steering::attach(&control, address.is_ipv4(), readers)?;
    let lanes = (0..readers).map(|_| join(address, mark));
    Ok((vec![control], lanes.collect::<io::Result<_>>()?))
}

fn join(address: SocketAddr, mark: Option<u32>) -> io::Result<Socket> {
    let socket = open(address)?;
    socket.set_reuse_port(true)?;
    sockopt::set_buffers(&socket, BUFFER_BYTES)?;
    // On all of a group, since Linux asks any whether to merge. An older one merges nothing.
    let _ = sockopt::set(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    if let Some(mark) = mark {
        socket.set_mark(mark)?;
    }
    if address.is_ipv4() {
        sockopt::set(&socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        socket.set_recv_tos_v4(true)?;
        // As the kernel's WireGuard, let routers fragment.
        sockopt::set(
            &socket,
            libc::SOL_IP,
            libc::IP_MTU_DISCOVER,
            libc::IP_PMTUDISC_DONT,
        )?;
    } else {
        sockopt::set(&socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        socket.set_recv_tclass_v6(true)?;
        // As on the fast path, so that a flow has one label.
        sockopt::set(&socket, libc::SOL_IPV6, libc::IPV6_AUTOFLOWLABEL, 0)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

#[cfg(test)]
mod tests;

//! The UDP sockets on a tunnel's listen port.
//!
//! The control thread, and each lane that reads the tunnel, has a socket for each address family.
//! The kernel steers data messages to the lanes' sockets and all else to the control thread's
//! socket, so a flood of handshakes costs the lanes nothing.

mod cmsg;
#[cfg(test)]
mod fuzz;
mod gro;
mod handover;
mod inbox;
mod missteered;
mod outbox;
mod steering;

use std::io::{self, ErrorKind, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use socket2::{Domain, MsgHdr, Socket, Type};
use tightwire_protocol::{Endpoint, data};
use tightwire_sys::{Error, retry_while, sockopt};

use cmsg::Control;
use gro::Backlog;
pub use inbox::{Datagram, Inbox};
pub use missteered::MissteeredQueue;
pub(crate) use outbox::Outbox;

/// Holds a few milliseconds of full-sized packets at 10 Gbit/s, or a full handshake queue.
const BUFFER_BYTES: i32 = 4 << 20;

/// The non-blocking sockets of either the control thread or the lanes.
pub struct Sockets {
    /// One socket for each reader.
    ipv4: Vec<Socket>,
    /// One socket for each reader, or none if the kernel has no IPv6.
    ipv6: Vec<Socket>,
    has_gso: bool,
    nat_allows_gso: AtomicBool,
    rules_allow_gso: AtomicBool,
    /// In the order of [`Self::iter`].
    backlogs: Vec<Backlog>,
    /// The missteered datagrams for this side, and those for the other side.
    missteered: [Arc<MissteeredQueue>; 2],
}

impl Datagram<'_> {
    /// Whether the datagram is a data message, and so belongs to a lane.
    pub fn is_data(&self) -> bool {
        data::is_data(self.bytes)
    }
}

impl Sockets {
    fn new(ipv4: Vec<Socket>, ipv6: Vec<Socket>, missteered: [Arc<MissteeredQueue>; 2]) -> Self {
        Self {
            nat_allows_gso: AtomicBool::new(true),
            rules_allow_gso: AtomicBool::new(false),
            backlogs: ipv4
                .iter()
                .chain(&ipv6)
                .map(|_| Backlog::default())
                .collect(),
            has_gso: sockopt::get::<1>(&ipv4[0], libc::SOL_UDP, libc::UDP_SEGMENT).is_ok(),
            ipv4,
            ipv6,
            missteered,
        }
    }

    pub fn set_nat_allows_gso(&self, allows: bool) {
        store_if_different(&self.nat_allows_gso, allows);
    }

    pub fn set_rules_allow_gso(&self, allow: bool) {
        store_if_different(&self.rules_allow_gso, allow);
    }

    fn sends_gso(&self) -> bool {
        self.has_gso && self.nat_allows_gso.load(Ordering::Relaxed) && self.rules_allow_gso()
    }

    fn rules_allow_gso(&self) -> bool {
        self.rules_allow_gso.load(Ordering::Relaxed)
    }

    /// The datagrams for this side that arrived on the other side's sockets.
    pub fn missteered(&self) -> &MissteeredQueue {
        &self.missteered[0]
    }

    /// Hands a missteered datagram to the other side.
    pub fn hand_over_missteered(&self, datagram: &Datagram) {
        self.missteered[1].push(datagram);
    }

    pub fn readers(&self) -> usize {
        self.ipv4.len()
    }

    /// Socket `n` belongs to reader `n % readers`.
    pub fn iter(&self) -> impl Iterator<Item = &Socket> {
        self.ipv4.iter().chain(&self.ipv6)
    }

    pub fn set_mark(&self, mark: Option<u32>) -> io::Result<()> {
        (self.iter()).try_for_each(|socket| socket.set_mark(mark.unwrap_or(0)))
    }

    /// The number of datagrams that were dropped because a queue was full.
    pub fn overflows(&self) -> u64 {
        const WORDS: usize = libc::SK_MEMINFO_DROPS as usize + 1;
        let read = |socket| sockopt::get::<WORDS>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO).ok();
        let drops = self.iter().filter_map(read).map(|[.., drops]| drops);
        drops.map(u64::from).sum::<u64>() + self.missteered().lost()
    }

    /// Sends from the endpoint's local address. If that address is gone, routing picks the source.
    pub fn send(&self, to: &Endpoint, tos: u8, message: &[u8]) -> io::Result<()> {
        let socket = self.socket_for(to)?;
        let (address, buffers) = (to.remote().into(), [IoSlice::new(message)]);
        let send_from = |source| {
            let control = Control::new(to.remote(), source, tos);
            let header = MsgHdr::new().with_addr(&address).with_buffers(&buffers);
            let header = header.with_control(control.bytes());
            socket.sendmsg(&header, 0).map(drop)
        };
        let is_final =
            |error: &io::Error| error.kind() == ErrorKind::WouldBlock || is_filtered(error);
        match send_from(to.local()) {
            Err(error) if to.local().is_some() && !is_final(&error) => send_from(None),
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

/// Whether netfilter has dropped the packet, which a second try must not undo.
fn is_filtered(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EPERM)
}

/// A store on each call would take the cache line from the lanes.
fn store_if_different(flag: &AtomicBool, value: bool) {
    if flag.load(Ordering::Relaxed) != value {
        flag.store(value, Ordering::Relaxed);
    }
}

pub struct Listener {
    pub port: u16,
    pub control: Sockets,
    pub lane: Sockets,
}

impl Listener {
    /// Binds the sockets for `readers` lanes, and waits briefly if the port is in use. Without a
    /// port, the kernel picks one.
    pub fn bind(port: Option<u16>, mark: Option<u32>, readers: usize) -> Result<Self, Error> {
        let bind = || Self::try_bind(port, mark, readers);
        Self::explain(port, retry_while(ErrorKind::AddrInUse, bind))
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
        let group = |address: SocketAddr| steered_group(address, mark, readers);
        let (control4, lane4) = group((Ipv4Addr::UNSPECIFIED, port).into())?;
        let ipv6 = unless_missing(group((Ipv6Addr::UNSPECIFIED, port).into()))?;
        let (control6, lane6) = ipv6.unwrap_or_default();
        let (for_control, for_lane) = (MissteeredQueue::new()?, MissteeredQueue::new()?);
        Ok(Self {
            port,
            control: Sockets::new(control4, control6, [for_control.clone(), for_lane.clone()]),
            lane: Sockets::new(lane4, lane6, [for_lane, for_control]),
        })
    }
}

/// Checks that the port is free. With `SO_REUSEPORT` we would silently join its owner's group.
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
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

/// Returns the control thread's socket and the lanes' sockets, in one `SO_REUSEPORT` group.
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
    gro::enable_socket_lookup(&socket);
    if let Some(mark) = mark {
        socket.set_mark(mark)?;
    }
    if address.is_ipv4() {
        sockopt::set(&socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        socket.set_recv_tos_v4(true)?;
        // Let routers fragment, as kernel WireGuard does.
        let never = libc::IP_PMTUDISC_DONT;
        sockopt::set(&socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, never)?;
    } else {
        sockopt::set(&socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        socket.set_recv_tclass_v6(true)?;
        // The fast path sets no flow label, and a flow must have the same label on both paths.
        sockopt::set(&socket, libc::SOL_IPV6, libc::IPV6_AUTOFLOWLABEL, 0)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

#[cfg(test)]
mod tests;

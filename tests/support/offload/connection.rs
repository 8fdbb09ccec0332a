//! Both ends of a TCP or UDP connection, which compare every payload.

use std::io::{ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, thread};

use serde::Deserialize;
use socket2::{Domain, Socket, Type};

use crate::TIMEOUT;
use crate::network::Host;
use crate::traffic::pattern;

/// How long a test waits for a packet that must not come.
const SILENCE: Duration = Duration::from_millis(200);
/// This payload fits into one packet in the tunnel, in both families and protocols.
const LONGEST: u64 = 1300;
const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    /// A connection that is yet to be opened, between free ports.
    pub fn dial(self, from: &Host, to: &Host) -> Dial {
        Dial {
            protocol: self,
            from: from.clone(),
            to: to.clone(),
            port: 0,
            alias: None,
        }
    }

    pub fn connect(self, from: &Host, to: &Host) -> Connection {
        self.dial(from, to).open()
    }

    fn bind(self, host: &Host, port: u16) -> Socket {
        let address = SocketAddr::new(host.address, port);
        let kind = match self {
            Self::Tcp => Type::STREAM,
            Self::Udp => Type::DGRAM,
        };
        let open = || Ok(Socket::new(Domain::for_address(address), kind, None)?);
        let socket = host.namespace.enter(open).unwrap();
        // With UDP, this would let Linux choose a port that another socket has.
        socket.set_reuse_address(port != 0).unwrap();
        socket.bind(&address.into()).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        match self {
            Self::Tcp => socket.set_tcp_nodelay(true).unwrap(),
            Self::Udp => {
                rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 4 << 20).unwrap();
            }
        }
        socket
    }
}

pub struct Dial {
    protocol: Protocol,
    from: Host,
    to: Host,
    port: u16,
    alias: Option<SocketAddr>,
}

impl Dial {
    /// Sets the server's port.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Has the client call `alias`, which NAT must turn into the server's address.
    pub fn via(self, alias: impl Into<SocketAddr>) -> Self {
        let alias = Some(alias.into());
        Self { alias, ..self }
    }

    /// A UDP client sends one datagram, which the server does not answer.
    #[track_caller]
    pub fn open(self) -> Connection {
        let (client, mut server, called) = self.sockets();
        let failure = format!("cannot reach {called} over {}", self.protocol.name());
        (client.connect_timeout(&called.into(), TIMEOUT)).expect(&failure);
        match self.protocol {
            Protocol::Tcp => server = server.accept().expect(&failure).0,
            Protocol::Udp => {
                client.send(b"hello").unwrap();
                let (_, seen) =
                    (server.recv_from(&mut [MaybeUninit::uninit(); 8])).expect(&failure);
                server.connect(&seen).unwrap();
            }
        }
        let ends = |socket: &Socket| {
            [socket.local_addr(), socket.peer_addr()].map(|it| it.unwrap().as_socket().unwrap())
        };
        let ([source, destination], [translated_destination, translated_source]) =
            (ends(&client), ends(&server));
        Connection {
            protocol: self.protocol,
            source,
            destination,
            translated_source,
            translated_destination,
            client,
            server,
            payloads: AtomicU64::new(0),
        }
    }

    /// Nothing reaches the server, although a UDP client tries for longer than an offload takes.
    #[track_caller]
    pub fn assert_refused(self) {
        let (client, server, called) = self.sockets();
        if self.protocol == Protocol::Tcp {
            let outcome = client.connect_timeout(&called.into(), SILENCE);
            return assert!(outcome.is_err(), "TCP has reached {called}");
        }
        for _ in 0..50 {
            client.send_to(b"refused", &called.into()).unwrap();
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(arrivals(&server).len(), 0, "UDP has reached {called}");
    }

    /// Returns the client, the listening server and the address to call.
    fn sockets(&self) -> (Socket, Socket, SocketAddr) {
        let server = self.protocol.bind(&self.to, self.port);
        if self.protocol == Protocol::Tcp {
            server.listen(1).unwrap();
        }
        let address = server.local_addr().unwrap().as_socket().unwrap();
        let client = self.protocol.bind(&self.from, 0);
        (client, server, self.alias.unwrap_or(address))
    }
}

pub struct Connection {
    pub protocol: Protocol,
    /// This and `destination` are the addresses as the client sees them.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// This and `translated_destination` are the addresses as the server sees them.
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    pub client: Socket,
    pub server: Socket,
    payloads: AtomicU64,
}

impl Connection {
    /// One packet goes from the client to the server.
    #[track_caller]
    pub fn request(&self) {
        self.carry(&self.client, &self.server);
    }

    /// One packet goes from the server to the client.
    #[track_caller]
    pub fn reply(&self) {
        self.carry(&self.server, &self.client);
    }

    #[track_caller]
    pub fn exchange(&self) {
        self.request();
        self.reply();
    }

    /// Moves `bytes` each way over TCP, as fast as it goes.
    pub fn transfer(&self, bytes: u64) {
        self.upload(bytes);
        self.pour(&self.server, &self.client, bytes);
    }

    pub fn upload(&self, bytes: u64) {
        self.pour(&self.client, &self.server, bytes);
    }

    /// The datagrams that have reached the server, and those that come before a silence.
    pub fn arrivals(&self) -> Vec<Vec<u8>> {
        arrivals(&self.server)
    }

    /// Each end of a TCP connection sends a FIN, which the other must get.
    #[track_caller]
    pub fn close(&self) {
        self.half_close(&self.client, &self.server);
        self.half_close(&self.server, &self.client);
    }

    #[track_caller]
    pub fn half_close(&self, from: &Socket, mut to: &Socket) {
        from.shutdown(Shutdown::Write).unwrap();
        let end = to.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(end, Ok(0), "the FIN of {self}");
    }

    /// The client resets a TCP connection, which the server must notice.
    #[track_caller]
    pub fn reset(self) {
        let name = self.to_string();
        self.client.set_linger(Some(Duration::ZERO)).unwrap();
        drop(self.client);
        let end = (&self.server).read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(end, Err(ErrorKind::ConnectionReset), "the reset of {name}");
    }

    /// The lengths vary, and half of them are odd.
    #[track_caller]
    fn carry(&self, mut from: &Socket, mut to: &Socket) {
        let number = self.payloads.fetch_add(1, Relaxed);
        let payload = pattern(number, (1 + number * 7919 % LONGEST) as usize);
        let mut arrived = vec![0; payload.len()];
        let outcome = (from.write_all(payload)).and_then(|()| to.read_exact(&mut arrived));
        assert!(outcome.is_ok(), "payload {number} of {self}: {outcome:?}");
        assert!(arrived == payload, "payload {number} of {self} is damaged");
    }

    fn pour(&self, mut from: &Socket, mut to: &Socket, bytes: u64) {
        let chunks = || (0..bytes).step_by(CHUNK).map(|at| (at, pattern(at, CHUNK)));
        thread::scope(|scope| {
            scope.spawn(move || chunks().for_each(|(_, chunk)| from.write_all(chunk).unwrap()));
            let mut arrived = vec![0; CHUNK];
            for (at, chunk) in chunks() {
                let outcome = to.read_exact(&mut arrived);
                assert!(outcome.is_ok(), "{self} after {at} bytes: {outcome:?}");
                assert!(arrived == chunk, "{self} is damaged after {at} bytes");
            }
        });
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = self.protocol.name();
        write!(f, "{protocol} {} > {}", self.source, self.destination)
    }
}

fn arrivals(mut socket: &Socket) -> Vec<Vec<u8>> {
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    let mut buffer = [0; 2048];
    let next = || (socket.read(&mut buffer).ok()).map(|length| buffer[..length].to_vec());
    let arrivals = std::iter::from_fn(next).collect();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    arrivals
}

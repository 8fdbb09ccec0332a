//! Sends bursts through the guest, checks what arrives, and counts the instructions.
//!
//! The guest and the far gateway take turns: each is stopped while the other works. Each then finds
//! a whole burst in its queue, so the batches and the number of ACKs do not depend on the host.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rustix::io::ioctl_fionread;
use rustix::process::Signal;
use tightwire_benches::{IP_AND_UDP, Quartiles};
use tightwire_packet::ethernet;
use tightwire_protocol::data;
use tightwire_sys::sockopt;
use tightwire_tests::traffic::{Pipe, Tap, connect, pattern};
use tightwire_tests::{TIMEOUT, Tunnel, wait_for};

use crate::setup::{Rules, Setup};

/// The packets of a burst. They fit into a tap's queue and into the NIC's receive ring.
pub const BURST: usize = 512;
const BURSTS: usize = 25;
const WARM_UP_ROUNDS: usize = 8;
const WARM_UP_PACKETS: u64 = 32;
/// The TCP header has the timestamp option.
const IP_AND_TCP: usize = 20 + 32;
/// Time for the guest to go idle after its last packet, and for the far gateway to forward the ACKs.
const SETTLING_TIME: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Traffic {
    /// UDP in Ethernet frames of 64 bytes
    Udp64,
    /// UDP in frames of 1434 bytes, which fill the tunnel's MTU
    Udp1434,
    /// One TCP connection; the count is for each full segment, and includes the ACKs
    Tcp,
}

/// One flow between the two hosts.
pub struct Flow<'a, 'b> {
    pub setup: &'a mut Setup<'b>,
    direction: Direction,
    sockets: Sockets,
    /// The payload of each packet, in bytes.
    length: usize,
    ingress: Capture,
    egress: Capture,
    /// The packets sent so far.
    sent: usize,
}

enum Sockets {
    /// The sender addresses the receiver as NAT shows it.
    Udp(Pipe, SocketAddr),
    /// The sender and the receiver.
    Tcp(TcpStream, TcpStream),
}

/// Watches a flow on one of the guest's taps.
struct Capture {
    tap: Tap,
    /// On this link, the bytes of IP and transport headers in each packet, and of its payload.
    headers: usize,
    payload: usize,
}

impl<'a, 'b> Flow<'a, 'b> {
    pub fn open(setup: &'a mut Setup<'b>, direction: Direction, traffic: Traffic) -> Result<Self> {
        setup.guest.qmp("cont")?;
        // This flushes out the FINs and ACKs of the last flow, which the captures would count.
        (0..2).try_for_each(|_| setup.network.ping())?;
        let (packet, headers) = match traffic {
            Traffic::Udp64 => (64 - ethernet::HEADER_LEN, IP_AND_UDP),
            Traffic::Udp1434 => (Tunnel::MTU, IP_AND_UDP),
            Traffic::Tcp => (Tunnel::MTU, IP_AND_TCP),
        };
        let mut sockets = Sockets::open(setup, direction, traffic)?;
        sockets.warm_up(setup, direction)?;
        if let Sockets::Tcp(_, receiver) = &sockets {
            // Below this mark Linux acknowledges every second segment, whatever its window is.
            let mark = (2 * BURST * packet) as libc::c_int;
            sockopt::set(receiver, libc::SOL_SOCKET, libc::SO_RCVLOWAT, mark)?;
        }
        let lan = Capture {
            tap: Tap::open(&setup.network.lan_tap)?,
            headers,
            payload: packet - headers,
        };
        let wan = Capture {
            tap: Tap::open(&setup.network.wan_tap)?,
            headers: IP_AND_UDP,
            payload: data::padded_len(packet, Tunnel::MTU) + data::OVERHEAD,
        };
        let (ingress, egress) = match direction {
            Direction::Encrypt => (lan, wan),
            Direction::Decrypt => (wan, lan),
        };
        Ok(Self {
            setup,
            direction,
            sockets,
            length: packet - headers,
            ingress,
            egress,
            sent: 0,
        })
    }

    /// The instructions per packet. Timers and handshakes only add to a burst's count, and more
    /// timers fire on a slow host, so the lower quartile repeats better than the median.
    pub fn count_instructions(&mut self) -> Result<f64> {
        let counts = (0..BURSTS).map(|_| Ok(self.burst()? as f64 / BURST as f64));
        Ok(Quartiles::of(counts.collect::<Result<Vec<_>>>()?).lower)
    }

    /// Fails unless all bursts took the path that the scenario stands for.
    pub fn check_path(self) -> Result<()> {
        self.setup.check_path(self.direction, self.sent as u64)
    }

    /// Returns the guest's instructions, once the burst has arrived whole and in order.
    pub fn burst(&mut self) -> Result<u64> {
        let (guest, far_gateway) = (&mut *self.setup.guest, self.setup.far_gateway.process());
        let payloads = (self.sent..self.sent + BURST).map(|it| pattern(it as u64, self.length));
        let payloads = Vec::from_iter(payloads);
        self.sent += BURST;
        guest.qmp("stop")?;
        let start = guest.instructions()?;
        self.sockets.send(&payloads)?;
        self.ingress.wait_for_burst("entered")?;
        thread::sleep(SETTLING_TIME);

        far_gateway.signal(Signal::STOP)?;
        guest.qmp("cont")?;
        self.egress.wait_for_burst("left")?;
        thread::sleep(SETTLING_TIME);
        guest.qmp("stop")?;
        let end = guest.instructions()?;
        far_gateway.signal(Signal::CONT)?;

        if let Sockets::Tcp(_, receiver) = &self.sockets {
            // Reading while segments arrive would change the number of ACKs.
            let bytes = (BURST * self.length) as u64;
            let is_complete = || Ok((ioctl_fionread(receiver)? >= bytes).then_some(()));
            wait_for("a burst to arrive", is_complete)?;
        }
        for (number, expected) in payloads.into_iter().enumerate() {
            ensure!(
                self.sockets.receive(self.length)? == expected,
                "packet {number} of a burst was lost, damaged or overtaken"
            );
        }
        Ok(end - start)
    }
}

impl Sockets {
    /// The host behind the tunnel opens every flow, so that masquerade translates it.
    fn open(setup: &Setup, direction: Direction, traffic: Traffic) -> Result<Self> {
        let (client, server) = setup.network.hosts();
        let (sockets, seen_client) = if traffic == Traffic::Tcp {
            let (client, server) = connect(&client, &server)?;
            let seen_client = server.peer_addr()?;
            let (sender, mut receiver) = match direction {
                Direction::Encrypt => (server, client),
                Direction::Decrypt => (client, server),
            };
            // The SYN cannot announce a window above 64 KiB, but this segment does.
            receiver.write_all(b"hello")?;
            (&sender).read_exact(&mut [0; 5])?;
            (Self::Tcp(sender, receiver), seen_client)
        } else {
            let (client, server) = (client.udp_socket()?, server.udp_socket()?);
            client.send_to(b"hello", server.local_addr()?)?;
            let (_, seen_client) = server.recv_from(&mut [0; 5])?;
            let (to, source, sink) = match direction {
                Direction::Encrypt => (seen_client, server, client),
                Direction::Decrypt => (server.local_addr()?, client, server),
            };
            (Self::Udp(Pipe { source, sink }, to), seen_client)
        };
        ensure!(
            (seen_client.ip() != client.address) == (setup.scenario.rules == Rules::Nat),
            "the server sees the client as {seen_client}"
        );
        Ok(sockets)
    }

    /// Sends single packets until they take the scenario's path, which behind rules means that the
    /// flow has been offloaded. In a burst, the change of path would reorder packets.
    fn warm_up(&mut self, setup: &mut Setup, direction: Direction) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..WARM_UP_ROUNDS {
            for _ in 0..WARM_UP_PACKETS {
                self.send(&[b"warm"])?;
                ensure!(self.receive(4)? == b"warm", "a packet was lost or damaged");
                thread::sleep(SETTLING_TIME);
            }
            outcome = setup.check_path(direction, WARM_UP_PACKETS);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn send(&mut self, payloads: &[&[u8]]) -> Result<()> {
        match self {
            Self::Udp(pipe, to) => {
                (payloads.iter()).try_for_each(|it| pipe.source.send_to(it, *to).map(drop))?
            }
            Self::Tcp(sender, _) => sender.write_all(&payloads.concat())?,
        }
        Ok(())
    }

    /// Returns the next datagram, or the next `length` bytes.
    fn receive(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut arrived = vec![0; length];
        match self {
            Self::Udp(pipe, _) => arrived = pipe.receive(TIMEOUT)?.unwrap_or_default(),
            Self::Tcp(_, receiver) => receiver.read_exact(&mut arrived)?,
        }
        Ok(arrived)
    }
}

impl Capture {
    /// Counts a GSO packet as its segments, and skips packets of other lengths, such as ACKs.
    fn wait_for_burst(&self, verb: &str) -> Result<()> {
        let mut packets = 0;
        while packets < BURST {
            let frame = self.tap.read()?;
            let frame = frame
                .with_context(|| format!("only {packets} of {BURST} packets {verb} the guest"))?;
            // This matches the EtherType of IPv4, and takes the total length.
            if let [8, 0, _, _, high, low, ..] = frame[ethernet::HEADER_LEN - 2..] {
                let length = usize::from(u16::from_be_bytes([high, low]));
                let payload = length.saturating_sub(self.headers);
                if payload.is_multiple_of(self.payload) {
                    packets += payload / self.payload;
                }
            }
        }
        Ok(())
    }
}

//! Thousands of peers on one thread, each with its own key and address.
//!
//! They live in the router's namespace, at the addresses reserved for benchmarks. A peer has
//! *arrived* once a packet of its own has come through the gateway to the site's host.

mod junk;
mod member;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use tightwire_crypto::Cipher;
use tightwire_io::udp::{Inbox, Listener};
use tightwire_protocol::{Endpoint, PublicKey};
use tightwire_sys::PollSet;

use crate::network::{Family, Link, Router, Site, WAN};
use crate::traffic::{Pipe, UdpFrame};
use crate::{Peer, Tunnel};
pub use junk::Junk;
use member::Member;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
const MOST_PEERS: usize = 1 << 17;
const MOST_PREFIXES: usize = 16;
const ETHERNET_HEADER: usize = 14;
const COOKIE_REPLY: u8 = 3;
/// A peer sends a packet this often until one arrives.
const REPEAT: Duration = Duration::from_secs(1);
/// The most work of each kind in one iteration, so that the sockets do not overflow meanwhile.
const BUDGET: usize = 64;

pub struct Crowd {
    members: Vec<Member>,
    /// Each member's progress, at the member's index.
    progress: Vec<Progress>,
    gateway: Endpoint,
    gateway_key: PublicKey,
    /// The router's link towards the gateway.
    link: Link,
    /// The gateway's MAC and the router's MAC.
    macs: [[u8; 6]; 2],
    listener: Listener,
    sink: UdpSocket,
    sink_address: SocketAddr,
    cipher: Cipher,
}

/// The outcome of connecting peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attendance {
    pub arrived: usize,
    /// The time from the first handshake message to the last arrival.
    pub took: Duration,
    /// The cookie replies that the peers received.
    pub cookies: usize,
    /// The handshake messages and packets that the peers sent: two each, if nothing is lost.
    pub sent: usize,
}

struct Run {
    attendance: Attendance,
    began: Option<Instant>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    has_arrived: bool,
    packet_sent: Option<Instant>,
    deadline: Option<Instant>,
}

impl Crowd {
    /// Makes `size` peers for `tunnel`, which is to run on `site`'s gateway.
    pub fn new(size: usize, router: &Router, site: &Site, tunnel: &Tunnel) -> Result<Self> {
        ensure!(size <= MOST_PEERS, "a crowd has {MOST_PEERS} peers at most");
        let (namespace, link) = (router.namespace(), router.link(site)?);
        namespace.ip("route replace local 198.18.0.0/15 dev lo")?;
        let (outside, host) = (site.outside(Family::V4), site.host(Family::V4));
        // Linux keeps only a few packets while it resolves a neighbour.
        for neighbour in [&router.host(site, Family::V4), &host] {
            Pipe::open(&outside, neighbour)?.carry(b"who has")?;
        }
        let bind = || Listener::bind(None, None, 1).map_err(|error| anyhow!(error.to_line()));
        let (sink, gateway_key) = (host.udp_socket()?, tunnel.private_key.public_key());
        sink.set_nonblocking(true)?;
        Ok(Self {
            members: (0..size).map(|_| Member::new(gateway_key)).collect(),
            progress: vec![Progress::default(); size],
            gateway: Endpoint::new((outside.address, tunnel.listen_port).into(), None),
            gateway_key,
            macs: [site.gateway.link(WAN)?.mac()?, link.mac()?],
            link,
            listener: namespace.enter(bind)?,
            sink_address: sink.local_addr()?,
            sink,
            cipher: Cipher::new(),
        })
    }

    /// A peer's 16 prefixes, within 10.0.0.0/8. No two are adjacent, so none can be merged.
    pub fn prefixes(number: usize) -> impl Iterator<Item = IpNet> {
        let slots = number * MOST_PREFIXES..(number + 1) * MOST_PREFIXES;
        let first = |slot| Ipv4Addr::from_bits((10 << 24) + 8 * slot as u32);
        slots.map(move |slot| IpNet::new_assert(first(slot).into(), 30))
    }

    /// The peers for the gateway's configuration, each with one prefix.
    pub fn peers(&self, with_endpoints: bool) -> Vec<Peer> {
        let peer = |(number, member): (usize, &Member)| Peer {
            public_key: member.public_key,
            preshared_key: None,
            endpoint: with_endpoints.then(|| self.address(number)),
            allowed_ips: Self::prefixes(number).take(1).collect(),
        };
        self.members.iter().enumerate().map(peer).collect()
    }

    /// The `callers` initiate their first handshakes, `at_once` at a time. The initiations are
    /// computed beforehand, so they do not count towards the measured time.
    pub fn call(
        &mut self,
        callers: Range<usize>,
        at_once: usize,
        limit: Duration,
    ) -> Result<Attendance> {
        let prepare = |number: usize| (number, self.members[number].call(self.gateway));
        let calls: Vec<_> = callers.map(prepare).collect();
        self.gather(calls.len(), &calls, at_once, limit)
    }

    /// All peers wait for the gateway to initiate.
    pub fn answer(&mut self, limit: Duration) -> Result<Attendance> {
        self.gather(self.members.len(), &[], 0, limit)
    }

    pub fn has_arrived(&self, number: usize) -> bool {
        self.progress[number].has_arrived
    }

    /// A frame for the gateway's WAN port, in which a peer that has arrived sends `payload` to `to`.
    pub fn sealed_frame(
        &mut self,
        number: usize,
        to: SocketAddr,
        payload: &[u8],
    ) -> Result<UdpFrame> {
        let message = self.seal(number, to, payload);
        let message = message.context("the peer has no session")?;
        Ok(self.frame(self.address(number), self.gateway.remote(), message))
    }

    /// A peer that has arrived sends `payload` to `to`, through the gateway.
    pub fn send_data(&mut self, number: usize, to: SocketAddr, payload: &[u8]) -> Result<()> {
        let message = self.seal(number, to, payload);
        self.send(number, &message.context("the peer has no session")?)
    }

    fn gather(
        &mut self,
        expected: usize,
        calls: &[(usize, Vec<u8>)],
        at_once: usize,
        limit: Duration,
    ) -> Result<Attendance> {
        let mut run = Run {
            attendance: Attendance::default(),
            began: None,
            timers: BinaryHeap::new(),
        };
        let (mut poll, mut inbox) = (PollSet::default(), Inbox::default());
        poll.add(&self.sink);
        for sockets in [&self.listener.control, &self.listener.lane] {
            sockets.iter().for_each(|socket| _ = poll.add(socket));
        }
        let (end, mut called) = (Instant::now() + limit, 0);
        while run.attendance.arrived < expected && Instant::now() < end {
            let allowed = calls.len().min(run.attendance.arrived + at_once);
            for (number, initiation) in calls[called..allowed].iter().take(BUDGET) {
                self.send(*number, initiation)?;
                run.attendance.sent += 1;
                self.serve(*number, &mut run)?;
                called += 1;
            }
            self.run_timers(&mut run)?;
            let deadline = run.timers.peek().map_or(end, |Reverse(it)| it.0);
            let pause = deadline.min(end).saturating_duration_since(Instant::now());
            poll.wait(Some(pause * u32::from(called == allowed)));
            self.receive(&mut inbox, &mut run)?;
            self.count_arrivals(&mut run);
        }
        Ok(run.attendance)
    }

    fn run_timers(&mut self, run: &mut Run) -> Result<()> {
        for _ in 0..BUDGET {
            let is_due = |Reverse((at, _)): &Reverse<(Instant, _)>| *at <= Instant::now();
            let Some(Reverse((at, number))) = run.timers.peek().copied().filter(is_due) else {
                break;
            };
            run.timers.pop();
            if self.progress[number]
                .deadline
                .take_if(|it| *it == at)
                .is_some()
            {
                self.serve(number, run)?;
            }
        }
        Ok(())
    }

    fn receive(&mut self, inbox: &mut Inbox, run: &mut Run) -> Result<()> {
        for is_for_data in [false, true] {
            let (mut read, mut has_more) = (0, true);
            while has_more && read < 2 * BUDGET {
                let sockets = [&self.listener.control, &self.listener.lane];
                let ipv4 = sockets[usize::from(is_for_data)].iter().next();
                has_more = inbox.fill(ipv4.context("no socket")?).unwrap_or(false);
                while let Some(datagram) = inbox.pop() {
                    read += 1;
                    let number = datagram.from.local().and_then(|it| self.number_at(it));
                    let number = number.context("a datagram has arrived for no peer")?;
                    let is_cookie = datagram.bytes.first() == Some(&COOKIE_REPLY);
                    run.attendance.cookies += usize::from(is_cookie);
                    self.members[number].receive(self.gateway, datagram.bytes, &mut self.cipher);
                    self.serve(number, run)?;
                }
            }
        }
        Ok(())
    }

    fn count_arrivals(&mut self, run: &mut Run) {
        let mut payload = [0; size_of::<usize>()];
        while self.sink.recv(&mut payload).is_ok() {
            let progress = &mut self.progress[usize::from_le_bytes(payload)];
            if !std::mem::replace(&mut progress.has_arrived, true) {
                run.attendance.arrived += 1;
                run.attendance.took = run.began.map_or(Duration::ZERO, |it| it.elapsed());
            }
        }
    }

    /// Sends a member's pending messages, and schedules its next timer.
    fn serve(&mut self, number: usize, run: &mut Run) -> Result<()> {
        let (now, progress) = (Instant::now(), self.progress[number]);
        run.began.get_or_insert(now);
        if progress.has_arrived {
            return Ok(());
        }
        self.members[number].wake();
        let mut unsent = self.members[number].exchange();
        if progress.packet_sent.is_none_or(|at| now >= at + REPEAT)
            && let Some(message) = self.seal(number, self.sink_address, &number.to_le_bytes())
        {
            unsent.push(message);
            self.progress[number].packet_sent = Some(now);
        }
        run.attendance.sent += unsent.len();
        unsent.iter().try_for_each(|it| self.send(number, it))?;

        let deadline = now + self.members[number].timeout().unwrap_or(REPEAT).min(REPEAT);
        if progress.deadline.is_none_or(|earlier| deadline < earlier) {
            self.progress[number].deadline = Some(deadline);
            run.timers.push(Reverse((deadline, number)));
        }
        Ok(())
    }

    fn seal(&mut self, number: usize, to: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
        let from = (Self::prefixes(number).next()?.addr(), self.listener.port);
        let frame = self.frame(from.into(), to, payload.into()).to_bytes();
        self.members[number].seal(&frame[ETHERNET_HEADER..], &mut self.cipher)
    }

    fn send(&self, number: usize, message: &[u8]) -> Result<()> {
        let to = Endpoint::new(self.gateway.remote(), Some(self.address(number).ip()));
        Ok(self.listener.control.send(&to, 0, message)?)
    }

    fn frame(&self, source: SocketAddr, destination: SocketAddr, payload: Vec<u8>) -> UdpFrame {
        UdpFrame {
            destination_mac: self.macs[0],
            source_mac: self.macs[1],
            source,
            destination,
            ttl: 64,
            payload,
        }
    }

    fn address(&self, number: usize) -> SocketAddr {
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS + number as u32);
        (address, self.listener.port).into()
    }

    fn number_at(&self, address: IpAddr) -> Option<usize> {
        let IpAddr::V4(address) = address else {
            return None;
        };
        let number = address.to_bits().checked_sub(FIRST_ADDRESS)? as usize;
        (number < self.members.len()).then_some(number)
    }
}

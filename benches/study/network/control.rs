//! The protocol by which the gateway's machine directs the load: lines of JSON, over TCP on the
//! LAN.
//!
//! Using the LAN's cable needs no address from the user, and nothing else can reach the port.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightwire_tests::network::Namespace;
use tightwire_tests::wait_up_to;

use super::contender::{Contender, Scenario, Secrets, Variant};
use super::load::{Flood, Protocol};
use super::side::{Mac, Side};

const PORT: u16 = 5100;
const MAX_LINE_LEN: u64 = 1 << 20;
/// Long enough for the user to start the other machine, and for the longest request.
const TIMEOUT: Duration = Duration::from_secs(1200);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first request, which is answered with a [`Welcome`].
    Hello {
        /// The MAC addresses of the gateway's LAN and WAN ports.
        macs: [Mac; 2],
        contenders: Vec<Contender>,
        secrets: Secrets,
    },
    /// Starts the far gateway.
    Start(Variant, Scenario),
    /// Waits until packets cross in both directions.
    Connect,
    Flood(Flood),
    /// Measures round trips, TCP and reordering through both gateways, each for about this long.
    EndToEnd(Duration),
    /// Measures one TCP connection. The answer is in bits a second.
    Tcp(Duration),
    /// Opens short TCP connections from the far host. The answer is in connections a second.
    Connections(Duration),
    /// Keeps long flows going from the far host. The answer is a `Losses`.
    LongFlows(Protocol, Duration),
    /// Stops the far gateway.
    Stop,
    Goodbye,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// The MAC addresses of the gateway's neighbours on the LAN and the WAN.
    pub macs: [Mac; 2],
    /// The requested contenders that the load's kernel supports too.
    pub contenders: Vec<Contender>,
    pub machine: String,
    pub mtu: usize,
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Waits for the gateway's machine to connect.
    pub fn accept(host: &Namespace) -> Result<Self> {
        let listener = host.enter(|| Ok(TcpListener::bind(address())?))?;
        socket2::SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
        let (stream, _) = (listener.accept()).context(
            "the gateway's machine has not connected; check that --lan is cabled to --lan",
        )?;
        Self::over(stream)
    }

    /// Tries to connect until the load's machine answers.
    pub fn connect(gateway: &Namespace) -> Result<Self> {
        let attempt = || Ok(TcpStream::connect_timeout(&address(), Duration::from_secs(1)).ok());
        let what = "the load's machine; check that --lan is cabled to --lan";
        Self::over(gateway.enter(|| wait_up_to(TIMEOUT, what, attempt))?)
    }

    fn over(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request)?;
        let answer: Result<T, String> = self.receive()?;
        answer.map_err(|error| anyhow!("on the load's side: {error}"))
    }

    /// Sends the result of a request. An error is also returned to the caller.
    pub fn answer<T: Serialize>(&mut self, outcome: Result<T>) -> Result<()> {
        self.send(&outcome.as_ref().map_err(|error| format!("{error:#}")))?;
        outcome.map(drop)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        let read = self.0.by_ref().take(MAX_LINE_LEN).read_line(&mut line);
        ensure!(
            read.context("the other side does not answer")? > 0,
            "the other side has ended"
        );
        serde_json::from_str(&line).context("cannot understand the other side; use one version")
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        (self.0.get_mut().write_all(line.as_bytes())).context("the other side has ended")
    }
}

fn address() -> SocketAddr {
    (Side::Near.host(), PORT).into()
}

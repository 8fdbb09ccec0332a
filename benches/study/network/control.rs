//! How the gateway's machine directs the load's: lines of JSON, over TCP on the LAN's cable.
//!
//! So it needs no address from the user, and only what is on that cable can reach it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightwire_tests::network::Namespace;
use tightwire_tests::wait_up_to;

use super::contender::{Contender, Entrant, Secrets, Setting};
use super::load::Flood;
use super::side::{Mac, Side};

const PORT: u16 = 5100;
const LONGEST_LINE: u64 = 1 << 20;
/// For the user to start the other machine, and for the longest step.
const TIMEOUT: Duration = Duration::from_secs(1200);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first. It is answered with a [`Welcome`].
    Hello {
        /// Of the gateway's LAN and WAN ports.
        macs: [Mac; 2],
        contenders: Vec<Contender>,
        secrets: Secrets,
    },
    /// Starts the far gateway.
    Start(Entrant, Setting),
    /// Waits until packets cross in both directions.
    Connect,
    Flood(Flood),
    /// Measures through both gateways, for about this long each.
    EndToEnd(Duration),
    /// Answered with bits a second.
    Tcp(Duration),
    /// Stops the far gateway.
    Stop,
    Goodbye,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// Of what the gateway's LAN and WAN ports lead to.
    pub macs: [Mac; 2],
    /// Those of the contenders that its kernel has too.
    pub contenders: Vec<Contender>,
    pub machine: String,
    pub mtu: usize,
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Waits for the gateway's machine to call.
    pub fn accept(host: &Namespace) -> Result<Self> {
        let listener = host.enter(|| Ok(TcpListener::bind(address())?))?;
        socket2::SockRef::from(&listener).set_read_timeout(Some(TIMEOUT))?;
        let (stream, _) = (listener.accept())
            .context("the gateway's machine has not called; check that --lan is cabled to --lan")?;
        Self::over(stream)
    }

    /// Calls until the load's machine answers.
    pub fn call(gateway: &Namespace) -> Result<Self> {
        let attempt = || Ok(TcpStream::connect_timeout(&address(), Duration::from_secs(1)).ok());
        let what = "the load's machine; check that --lan is cabled to --lan";
        Self::over(gateway.enter(|| wait_up_to(TIMEOUT, what, attempt))?)
    }

    fn over(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request)?;
        let answer: Result<T, String> = self.receive()?;
        answer.map_err(|error| anyhow!("on the load's side: {error}"))
    }

    /// Sends the outcome of a request, and returns its error too.
    pub fn answer<T: Serialize>(&mut self, outcome: Result<T>) -> Result<()> {
        self.send(&outcome.as_ref().map_err(|error| format!("{error:#}")))?;
        outcome.map(drop)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        let read = self.0.by_ref().take(LONGEST_LINE).read_line(&mut line);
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

//! `ping`: probes a peer with handshakes, and finds the largest packet that reaches an address.
//!
//! Every WireGuard answers a handshake, whatever its addresses and its firewall inside the tunnel.

mod echo;
mod mtu;

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use tightwire_config::limits;

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::probe::{Outcome, Probe};
use crate::api::status::{Peer, PeerFilter, RefusedHandshake, Status};
use crate::cli::args::tunnel_name;
use crate::cli::peer::only_match;
use crate::cli::terminal;
use crate::text::{escape, milliseconds};

/// Each probe replaces the session's keys, so the packets under the old keys must have arrived.
const PAUSE: Duration = Duration::from_millis(200);
/// The wait for an answer is this multiple of the slowest round trip so far, within these bounds.
const TIMEOUT_FACTOR: f64 = 4.0;
const TIMEOUT_MS: (f64, f64) = (300.0, 2000.0);

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel
    #[arg(value_parser = tunnel_name)]
    name: String,
    /// The peer's name or public key; or an address behind it, to test the MTU too
    peer: String,
    /// How many probes to send
    #[arg(long, short, default_value_t = 4, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// The source address for the test of the MTU [default: the first that gets an answer]
    #[arg(long, value_name = "ADDRESS")]
    source: Option<IpAddr>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The field names are JSON keys that users rely on.
#[derive(Default, Serialize)]
struct Findings {
    name: Option<String>,
    public_key: String,
    endpoint: Option<SocketAddr>,
    sent: u32,
    answered: u32,
    loss_percent: f64,
    rtt_ms: Option<RoundTrips>,
    refused_handshake: Option<RefusedHandshake>,
    mtu: u16,
    largest_packet: Option<u16>,
    suggested_mtu: Option<u16>,
    /// Why the size could not be tested, although an address was given.
    mtu_error: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
struct RoundTrips {
    min: f64,
    mean: f64,
    max: f64,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let name = &options.name;
    let request = Request::PeekAt(PeerFilter::Matching(options.peer.clone()));
    let status: Status =
        control_socket::ask(name, request)?.ok_or_else(|| control_socket::not_running(name))?;
    let peer = only_match(name, &options.peer, &status.peers)?;
    let mut findings = Findings {
        name: peer.name.clone(),
        public_key: peer.public_key.clone(),
        endpoint: peer.endpoint,
        mtu: status.mtu,
        ..Findings::default()
    };
    let say = |text: &dyn Display| match options.json {
        true => Ok(()),
        false => terminal::print(text),
    };
    if let Some(endpoint) = peer.endpoint {
        say(&format_args!(
            "peer {} at {endpoint}\n",
            escape(peer.title())
        ))?;
    }
    while findings.sent < options.count && findings.refused_handshake.is_none() {
        let line = findings.probe(name)?;
        say(&format_args!("probe {}: {line}\n", findings.sent))?;
    }
    if let Ok(address) = options.peer.parse()
        && findings.answered > 0
    {
        let path = mtu::Path {
            tunnel: &status,
            endpoint: peer.endpoint,
            address,
            source: options.source,
            timeout: Duration::from_millis(findings.timeout_ms().into()),
        };
        findings.note_largest_packet(path.largest_packet());
    }
    say(&findings)?;
    if options.json {
        terminal::print_json(&findings)?;
    }
    findings.verdict(&status, peer)
}

impl Findings {
    /// Returns the probe's outcome in words.
    fn probe(&mut self, tunnel: &str) -> Result<String, Failure> {
        if self.sent > 0 {
            thread::sleep(PAUSE);
        }
        let request = Request::Probe(Probe {
            public_key: self.public_key.clone(),
            timeout_ms: self.timeout_ms(),
        });
        let outcome = control_socket::ask(tunnel, request)?;
        let line = match outcome.ok_or_else(|| control_socket::not_running(tunnel))? {
            Outcome::Answered { rtt_ms } => {
                self.note_answer(rtt_ms);
                format!("answered in {}", milliseconds(rtt_ms))
            }
            Outcome::Refused(refusal) => {
                self.refused_handshake = Some(refusal);
                "the answer does not decrypt".into()
            }
            Outcome::Unanswered => "no answer".into(),
        };
        self.sent += 1;
        self.loss_percent = 100.0 * f64::from(self.sent - self.answered) / f64::from(self.sent);
        Ok(line)
    }

    fn note_answer(&mut self, time: f64) {
        self.answered += 1;
        let (min, mean, max) = (time, time, time);
        let all = self.rtt_ms.get_or_insert(RoundTrips { min, mean, max });
        all.mean += (time - all.mean) / f64::from(self.answered);
        (all.min, all.max) = (all.min.min(time), all.max.max(time));
    }

    fn timeout_ms(&self) -> u16 {
        let (least, most) = TIMEOUT_MS;
        (self.rtt_ms).map_or(most, |it| (it.max * TIMEOUT_FACTOR).clamp(least, most)) as u16
    }

    fn note_largest_packet(&mut self, found: Result<u16, Failure>) {
        self.mtu_error = found.as_ref().err().map(Failure::to_string);
        self.largest_packet = found.ok();
        self.suggested_mtu =
            (self.largest_packet).filter(|it| *it < self.mtu && limits::MTU.contains(it));
    }

    fn verdict(&self, status: &Status, peer: &Peer) -> Result<(), Failure> {
        let title = escape(peer.title());
        match &self.refused_handshake {
            Some(refusal) => Err(Failure::new(
                format_args!("the handshake with peer {title} fails: {}", refusal.reason),
                &refusal.cure,
            )),
            None if self.answered > 0 => Ok(()),
            None => Err(Failure::new(
                format_args!("peer {title} does not answer"),
                format_args!(
                    "check that it runs, that UDP passes both ways, that its public key is {}, \
                     and that it has ours, {}",
                    peer.public_key,
                    status.public_key.as_deref().unwrap_or_default()
                ),
            )),
        }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (answered, sent, mtu) = (self.answered, self.sent, self.mtu);
        writeln!(
            f,
            "{answered} of {sent} answered, {:.0}% loss",
            self.loss_percent
        )?;
        if let Some(RoundTrips { min, mean, max }) = self.rtt_ms {
            let [min, mean, max] = [min, mean, max].map(milliseconds);
            writeln!(f, "round trip: {mean}, from {min} to {max}")?;
        }
        if let Some(error) = &self.mtu_error {
            writeln!(f, "largest packet: unknown: {error}")?;
        }
        match self.largest_packet {
            None => return Ok(()),
            Some(size) if size == mtu => {
                return writeln!(f, "largest packet: {size} bytes, the whole mtu");
            }
            Some(size) => writeln!(f, "largest packet: {size} bytes, but the mtu is {mtu}")?,
        }
        if let Some(size) = self.suggested_mtu {
            writeln!(
                f,
                "set: mtu = {size}  # at both ends; in a wg-quick file, MTU = {size}"
            )?;
        }
        if self
            .suggested_mtu
            .is_some_and(|it| it < limits::IPV6_MIN_MTU)
        {
            writeln!(
                f,
                "help: below {}, a tunnel carries only IPv4",
                limits::IPV6_MIN_MTU
            )?;
        }
        Ok(())
    }
}

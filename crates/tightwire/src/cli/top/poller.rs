//! Polls one tunnel for its status.

use std::thread::{self, Builder};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver};
use tightwire_sys::{Context, clock};

use super::report::Report;
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{PeerFilter, Status};

pub const INTERVAL: Duration = Duration::from_secs(1);
/// Each pause is this multiple of the last request's duration, so that `top` does not overload a
/// gateway with very many peers.
const PAUSE_FACTOR: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub type Reports = Receiver<Result<Report, Failure>>;

pub struct Poller {
    pub name: String,
    last: Option<(Status, Instant)>,
}

impl Poller {
    pub fn new(name: String) -> Self {
        Self { name, last: None }
    }

    /// Takes the sample that the first rates start from. Returns whether the tunnel runs.
    pub fn start(&mut self) -> Result<bool, Failure> {
        // The rates of a peer that is absent from a sample start from zero.
        self.sample(PeerFilter::Counted)
    }

    fn sample(&mut self, peers: PeerFilter) -> Result<bool, Failure> {
        // The gateway reads its counters first, and may then take long to list its peers.
        let asked_at = Instant::now();
        let status = match control_socket::ask(&self.name, Request::PeekAt(peers)) {
            Err(failure) if control_socket::is_unknown_request(&failure) => {
                control_socket::ask(&self.name, Request::Peek)
            }
            answer => answer,
        };
        self.last = status?.map(|status| (status, asked_at));
        Ok(self.last.is_some())
    }

    /// Waits until the last sample is old enough to give rates.
    pub fn wait(&self) {
        let age = self.last.as_ref().map(|(_, at)| at.elapsed());
        thread::sleep(INTERVAL.saturating_sub(age.unwrap_or_default()));
    }

    /// After a failed sample, rates start afresh.
    pub fn report(&mut self) -> Result<Report, Failure> {
        let before = self.last.take();
        self.sample(PeerFilter::Brief)?;
        let (status, now) = (self.last.as_ref()).ok_or_else(|| not_running(Some(&self.name)))?;
        let before = before.as_ref().map(|(status, at)| (status, *now - *at));
        Ok(Report::new(status, before, clock::wall().as_secs()))
    }

    /// Polls on a thread, so that a hung gateway does not block the keys. Dropping the receiver
    /// ends it.
    pub fn spawn(mut self) -> Result<Reports, Failure> {
        let (sender, reports) = channel::bounded(1);
        // Discard the last sample: it is so recent that the first rates would be noise.
        self.last = None;
        let poll = move || {
            loop {
                let start = Instant::now();
                if sender.send(self.report()).is_err() {
                    return;
                }
                thread::sleep((start.elapsed() * PAUSE_FACTOR).clamp(INTERVAL, LONGEST_PAUSE));
            }
        };
        Builder::new().spawn(poll).to("start a thread")?;
        Ok(reports)
    }
}

pub fn not_running(name: Option<&str>) -> Failure {
    let cure = "start one with `tightwire up FILE`";
    let named = name.map_or(String::new(), |name| format!(" named {name}"));
    Failure::new(format_args!("no tunnel{named} is running"), cure)
}

//! Asks one tunnel for its status, again and again.

use std::thread::{self, Builder};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver};
use tightwire_sys::{Context, clock};

use super::report::Report;
use crate::Failure;
use crate::api::control_socket::{self, Verb};
use crate::api::status::Status;

pub const INTERVAL: Duration = Duration::from_secs(1);
/// A pause lasts this many times as long as the answer before it took, so that a gateway with
/// very many peers is not kept busy with us.
const REST: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub type Reports = Receiver<Result<Report, Failure>>;

pub struct Watch {
    pub name: String,
    last: Option<(Status, Instant)>,
}

impl Watch {
    pub fn new(name: String) -> Self {
        Self { name, last: None }
    }

    /// `None` if the tunnel does not run. No rate spans a time when it did not answer.
    pub fn sample(&mut self) -> Result<Option<Report>, Failure> {
        let last = self.last.take();
        let Some(status) = control_socket::ask(&self.name, Verb::Peek)? else {
            return Ok(None);
        };
        let now = Instant::now();
        let before = last.as_ref().map(|(status, at)| (status, now - *at));
        let report = Report::new(&status, before, clock::wall().as_secs());
        self.last = Some((status, now));
        Ok(Some(report))
    }

    pub fn report(&mut self) -> Result<Report, Failure> {
        self.sample()?.ok_or_else(|| absent(Some(&self.name)))
    }

    /// On a thread, so that a gateway that hangs holds up no key. It ends with its receiver.
    pub fn follow(mut self) -> Result<Reports, Failure> {
        let (sender, reports) = channel::bounded(1);
        // A sample of a moment ago would make for wild rates.
        self.last = None;
        let follow = move || {
            loop {
                let start = Instant::now();
                if sender.send(self.report()).is_err() {
                    return;
                }
                thread::sleep((start.elapsed() * REST).clamp(INTERVAL, LONGEST_PAUSE));
            }
        };
        Builder::new().spawn(follow).to("start a thread")?;
        Ok(reports)
    }
}

pub fn absent(name: Option<&str>) -> Failure {
    let named = name.map_or(String::new(), |name| format!(" named {name}"));
    let cause = format_args!("no tunnel{named} is running");
    Failure::new(cause, "start one with `tightwire up FILE`")
}

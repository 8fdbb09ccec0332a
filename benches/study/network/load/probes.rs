//! Measures the latency from the sender to the sink, with probe packets inside a flood.
//!
//! The sink cannot read a sealed packet, so each probe in flight has a length of its own.

use std::ops::RangeInclusive;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tightwire_tests::traffic::Sender;

use super::sink::{BUCKET_WIDTH, Counters, Sink};

/// The probes are longer than 64-byte frames and handshakes, and fit the default MTU.
const LENGTHS: RangeInclusive<usize> = 144..=1408;
/// Each length is reused after 80 ms. A probe that takes longer is mistaken for its successor.
const INTERVAL_NS: u64 = 1_000_000;

pub struct Probes {
    probes: Vec<Probe>,
    sent: usize,
    next_ns: u64,
    latencies_us: Vec<f64>,
}

struct Probe {
    frame: Vec<u8>,
    /// The sink's length bucket in which the probe arrives.
    bucket: usize,
    sent_ns: Option<u64>,
}

impl Probes {
    /// `frame` builds a frame whose IP packet has the given length. The gateway adds `overhead`
    /// bytes to it.
    pub fn new(frame: impl Fn(usize) -> Vec<u8>, overhead: usize) -> Self {
        let probe = |length| Probe {
            frame: frame(length),
            bucket: (length + overhead) / BUCKET_WIDTH,
            sent_ns: None,
        };
        Self {
            probes: LENGTHS.step_by(BUCKET_WIDTH).map(probe).collect(),
            sent: 0,
            next_ns: 0,
            latencies_us: Vec::new(),
        }
    }

    pub fn push_if_due(&mut self, sender: &mut Sender, sink: &Sink) -> Result<()> {
        if now_ns() < self.next_ns {
            return Ok(());
        }
        let index = self.sent % self.probes.len();
        let probe = &mut self.probes[index];
        self.latencies_us.extend(probe.take_latency(&sink.read()?));
        let now = now_ns();
        probe.sent_ns = sender.push(&probe.frame)?.then_some(now);
        (self.sent, self.next_ns) = (self.sent + 1, now + INTERVAL_NS);
        Ok(())
    }

    /// The latencies of the probes that arrived, in µs and sorted.
    pub fn finish(mut self, counters: &Counters) -> Vec<f64> {
        let last = (self.probes.iter_mut()).filter_map(|probe| probe.take_latency(counters));
        self.latencies_us.extend(last);
        self.latencies_us.sort_by(f64::total_cmp);
        self.latencies_us
    }
}

impl Probe {
    fn take_latency(&mut self, counters: &Counters) -> Option<f64> {
        let nanoseconds = counters.latest_ns[self.bucket].checked_sub(self.sent_ns.take()?)?;
        Some(nanoseconds as f64 / 1e3)
    }
}

/// Reads the clock that the sink uses too.
fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

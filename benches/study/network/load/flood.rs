//! One measurement of a rate: an open-loop flood, paced or flat out.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tightwire_tests::TIMEOUT;
use tightwire_tests::traffic::Sender;

use super::frames::{ETHERNET_HEADER, Script};
use super::probes::Probes;
use super::sink::{CLASS_WIDTH, Mode, Sink, Tally};

/// Fills the gateway's queues and caches before the clock starts.
const WARM_UP: Duration = Duration::from_millis(40);
const LONGEST: Duration = Duration::from_secs(100);
/// What one system call sends in copy mode.
const BURST: usize = 32;
/// What each of the tunnels adds to an IPv4 packet, padding aside.
const TUNNEL_OVERHEAD: RangeInclusive<usize> = 48..=63;
/// The handshakes and keepalives that may fall into one flood.
const STRAYS: u64 = 10;

/// In the order of the ports at which the flood arrives.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Size {
    /// Of the plain Ethernet frame, without its check sequence.
    Frame(u16),
    /// Seven, four and one of 64, 590 and 1434 bytes.
    Imix,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub direction: Direction,
    pub size: Size,
    pub flows: u16,
    /// Packets a second, or else flat out. A paced flood also measures latency.
    pub pace: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Flood {
    pub job: Job,
    pub duration: Duration,
    pub is_tunnel: bool,
    /// How many to prepare, for decryption.
    pub sealed_messages: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// This and the next are in packets a second, between two readings during the flood.
    pub offered: f64,
    pub delivered: f64,
    /// The share of all that was sent that never arrived.
    pub lost: f64,
    /// In µs, sorted.
    pub latencies: Vec<f64>,
}

struct Reading {
    time: Duration,
    sent: usize,
    tally: Tally,
}

impl Size {
    /// Of the IP packets, in the order in which they repeat.
    pub fn packet_lengths(self) -> Vec<usize> {
        let frames = match self {
            Self::Frame(length) => vec![length.into()],
            Self::Imix => vec![64, 590, 64, 64, 590, 64, 1434, 64, 590, 64, 64, 590],
        };
        Vec::from_iter(
            frames
                .into_iter()
                .map(|frame: usize| frame.saturating_sub(ETHERNET_HEADER)),
        )
    }

    pub fn mean_frame_length(self) -> f64 {
        let lengths = self.packet_lengths();
        lengths.iter().sum::<usize>() as f64 / lengths.len() as f64 + ETHERNET_HEADER as f64
    }

    pub fn fits(self, mtu: usize) -> bool {
        (self.packet_lengths().iter()).all(|length| (46..=mtu).contains(length))
    }
}

impl Flood {
    pub fn length_with_warm_up(duration: Duration) -> Duration {
        duration + WARM_UP
    }

    pub fn check(&self, mtu: usize) -> Result<()> {
        let Job { size, flows, .. } = self.job;
        ensure!(size.fits(mtu), "{size} does not fit an MTU of {mtu}");
        ensure!(
            (1..=1024).contains(&flows),
            "{flows} flows are not 1 to 1024"
        );
        ensure!(
            self.duration <= LONGEST,
            "a flood lasts {LONGEST:?} at most"
        );
        Ok(())
    }

    pub fn run(&self, script: &Script, sender: &mut Sender, sink: &mut Sink) -> Result<Outcome> {
        let probe = |length| script.probe(length);
        let mut probes = (self.job.pace).map(|_| Probes::new(probe, *self.overhead().start()));
        sink.set(probes.as_ref().map_or(Mode::Count, |_| Mode::CountAndStamp))?;
        let before = sink.read()?;
        let [first, last] = self.send(script, sender, sink, probes.as_mut())?;
        let after = sink.settled()?;
        sink.set(Mode::Pass)?;

        let arrived = self.arrived(&before, &after);
        let all = after.packets.iter().sum::<u64>() - before.packets.iter().sum::<u64>();
        let (sent, strays) = (last.sent as u64, all - arrived);
        ensure!(
            probes.is_some() || strays <= STRAYS,
            "{strays} packets had a wrong length"
        );
        ensure!(arrived > 0 || sent == 0, "none of {sent} packets arrived");
        ensure!(
            arrived <= sent + STRAYS,
            "{arrived} packets arrived, of {sent}"
        );
        let seconds = (last.time - first.time).as_secs_f64();
        Ok(Outcome {
            offered: (last.sent - first.sent) as f64 / seconds,
            delivered: self.arrived(&first.tally, &last.tally) as f64 / seconds,
            lost: sent.saturating_sub(arrived) as f64 / sent.max(1) as f64,
            latencies: probes.map_or(Vec::new(), |probes| probes.finish(&after)),
        })
    }

    /// Returns readings from the end of the warm-up and from the end.
    fn send(
        &self,
        script: &Script,
        sender: &mut Sender,
        sink: &Sink,
        mut probes: Option<&mut Probes>,
    ) -> Result<[Reading; 2]> {
        let start = Instant::now();
        let read = |sent| -> Result<Reading> {
            let (tally, time) = (sink.read()?, start.elapsed());
            Ok(Reading { time, sent, tally })
        };
        let (mut sent, mut first) = (0, None::<Reading>);
        while script.frame(sent).is_some() {
            let time = start.elapsed();
            match (&first, &mut probes) {
                (None, _) if time >= WARM_UP => first = Some(read(sent)?),
                (Some(first), _) if time >= first.time + self.duration => break,
                (Some(_), Some(probes)) => probes.push_if_due(sender, sink)?,
                _ => {}
            }
            let paced = |pace| (time.as_secs_f64() * f64::from(pace)) as usize;
            let due = self.job.pace.map_or(usize::MAX, paced).min(sent + BURST);
            while sent < due
                && let Some(frame) = script.frame(sent)
                && sender.push(frame)?
            {
                sent += 1;
            }
            if !sender.is_idle() {
                sender.flush()?;
            }
        }
        let last = read(sent)?;
        while !sender.is_idle() {
            sender.flush()?;
            ensure!(start.elapsed() < last.time + TIMEOUT, "the link is stuck");
        }
        let first = first.context("the sealed messages ran out during the warm-up")?;
        Ok([first, last])
    }

    fn overhead(&self) -> RangeInclusive<usize> {
        match self.is_tunnel && self.job.direction == Direction::Encrypt {
            true => TUNNEL_OVERHEAD,
            false => 0..=0,
        }
    }

    /// Counts the packets of the right lengths. Padding is not required: boringtun adds none.
    fn arrived(&self, before: &Tally, after: &Tally) -> u64 {
        let (lengths, (least, most)) =
            (self.job.size.packet_lengths(), self.overhead().into_inner());
        let is_right = |class: &usize| {
            lengths.iter().any(|length| {
                let longest = length.next_multiple_of(CLASS_WIDTH) + most;
                ((length + least) / CLASS_WIDTH..=longest / CLASS_WIDTH).contains(class)
            })
        };
        let classes = (0..after.packets.len()).filter(is_right);
        classes
            .map(|class| after.packets[class] - before.packets[class])
            .sum()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frame(length) => write!(f, "{length} B"),
            Self::Imix => f.pad("IMIX"),
        }
    }
}

//! Measures one rate with an open-loop flood, either paced or as fast as the sender can.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tightwire_packet::ethernet;
use tightwire_tests::TIMEOUT;
use tightwire_tests::traffic::Sender;

use super::frames::Frames;
use super::probes::Probes;
use super::sink::{BUCKET_WIDTH, Counters, Mode, Sink};

/// The flood runs this long before the clock starts, to fill the gateway's queues and caches.
const WARM_UP: Duration = Duration::from_millis(40);
const MAX_DURATION: Duration = Duration::from_secs(100);
/// The frames that one system call sends in copy mode.
const BURST: usize = 32;
/// The bytes that the tunnels add to an IPv4 packet, without padding.
const TUNNEL_OVERHEAD: RangeInclusive<usize> = 48..=63;
/// At most this many handshakes and keepalives may occur during one flood.
const MAX_CONTROL_PACKETS: u64 = 10;

/// As a number, this is the gateway's port at which the flood arrives: the LAN, then the WAN.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Size {
    /// The length of the plaintext Ethernet frame, without its check sequence.
    Frame(u16),
    /// Frames of 64, 590 and 1434 bytes, in the ratio 7:4:1.
    Imix,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FloodSpec {
    pub direction: Direction,
    pub size: Size,
    pub flows: u16,
    /// The packets a second, or `None` for as many as possible. A paced flood also measures
    /// latency.
    pub pace: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Flood {
    pub spec: FloodSpec,
    pub duration: Duration,
    pub is_tunnel: bool,
    /// The gateway masquerades the far host.
    pub is_masqueraded: bool,
    /// The number of messages to prepare for a flood to decrypt.
    pub sealed_messages: usize,
}

#[derive(Serialize, Deserialize)]
pub struct FloodResult {
    /// `offered` and `delivered` are in packets a second, between two snapshots during the flood.
    pub offered: f64,
    pub delivered: f64,
    /// The share of the sent packets that never arrived.
    pub lost: f64,
    /// The latencies of the probes in µs, sorted.
    pub latencies: Vec<f64>,
}

struct Snapshot {
    time: Duration,
    sent: usize,
    counters: Counters,
}

impl Size {
    /// The lengths of the IP packets, in the order in which they repeat.
    pub fn packet_lengths(self) -> Vec<usize> {
        let frames = match self {
            Self::Frame(length) => vec![length.into()],
            Self::Imix => vec![64, 590, 64, 64, 590, 64, 1434, 64, 590, 64, 64, 590],
        };
        let packet = |frame: usize| frame.saturating_sub(ethernet::HEADER_LEN);
        frames.into_iter().map(packet).collect()
    }

    pub fn mean_frame_length(self) -> f64 {
        let lengths = self.packet_lengths();
        lengths.iter().sum::<usize>() as f64 / lengths.len() as f64 + ethernet::HEADER_LEN as f64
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
        let FloodSpec { size, flows, .. } = self.spec;
        ensure!(size.fits(mtu), "{size} does not fit an MTU of {mtu}");
        ensure!(
            (1..=1024).contains(&flows),
            "{flows} flows are not 1 to 1024"
        );
        ensure!(
            self.duration <= MAX_DURATION,
            "a flood lasts {MAX_DURATION:?} at most"
        );
        Ok(())
    }

    pub fn run(
        &self,
        frames: &Frames,
        sender: &mut Sender,
        sink: &mut Sink,
    ) -> Result<FloodResult> {
        let probe = |length| frames.probe(length);
        let mut probes = (self.spec.pace).map(|_| Probes::new(probe, *self.overhead().start()));
        sink.set(probes.as_ref().map_or(Mode::Count, |_| Mode::CountAndStamp))?;
        let before = sink.read()?;
        let [first, last] = self.send(frames, sender, sink, probes.as_mut())?;
        let after = sink.settled()?;
        sink.set(Mode::Pass)?;

        let arrived = self.arrived(&before, &after);
        let all = after.packets.iter().sum::<u64>() - before.packets.iter().sum::<u64>();
        let (sent, unexpected) = (last.sent as u64, all - arrived);
        ensure!(
            probes.is_some() || unexpected <= MAX_CONTROL_PACKETS,
            "{unexpected} packets had a wrong length"
        );
        ensure!(arrived > 0 || sent == 0, "none of {sent} packets arrived");
        ensure!(
            arrived <= sent + MAX_CONTROL_PACKETS,
            "{arrived} packets arrived, of {sent}"
        );
        let seconds = (last.time - first.time).as_secs_f64();
        Ok(FloodResult {
            offered: (last.sent - first.sent) as f64 / seconds,
            delivered: self.arrived(&first.counters, &last.counters) as f64 / seconds,
            lost: sent.saturating_sub(arrived) as f64 / sent.max(1) as f64,
            latencies: probes.map_or(Vec::new(), |probes| probes.finish(&after)),
        })
    }

    /// Returns snapshots from the end of the warm-up and from the end of the flood.
    fn send(
        &self,
        frames: &Frames,
        sender: &mut Sender,
        sink: &Sink,
        mut probes: Option<&mut Probes>,
    ) -> Result<[Snapshot; 2]> {
        let start = Instant::now();
        let read = |sent| -> Result<Snapshot> {
            let (counters, time) = (sink.read()?, start.elapsed());
            Ok(Snapshot {
                time,
                sent,
                counters,
            })
        };
        let (mut sent, mut first) = (0, None::<Snapshot>);
        while frames.frame(sent).is_some() {
            let time = start.elapsed();
            match (&first, &mut probes) {
                (None, _) if time >= WARM_UP => first = Some(read(sent)?),
                (Some(first), _) if time >= first.time + self.duration => break,
                (Some(_), Some(probes)) => probes.push_if_due(sender, sink)?,
                _ => {}
            }
            let paced = |pace| (time.as_secs_f64() * f64::from(pace)) as usize;
            let due = self.spec.pace.map_or(usize::MAX, paced).min(sent + BURST);
            while sent < due
                && let Some(frame) = frames.frame(sent)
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
        match self.is_tunnel && self.spec.direction == Direction::Encrypt {
            true => TUNNEL_OVERHEAD,
            false => 0..=0,
        }
    }

    /// Counts the arrived packets that have an expected length. Padding is optional, because
    /// boringtun adds none.
    fn arrived(&self, before: &Counters, after: &Counters) -> u64 {
        let (lengths, (min, max)) = (
            self.spec.size.packet_lengths(),
            self.overhead().into_inner(),
        );
        let is_right = |bucket: &usize| {
            lengths.iter().any(|length| {
                let longest = length.next_multiple_of(BUCKET_WIDTH) + max;
                ((length + min) / BUCKET_WIDTH..=longest / BUCKET_WIDTH).contains(bucket)
            })
        };
        let buckets = (0..after.packets.len()).filter(is_right);
        buckets
            .map(|bucket| after.packets[bucket] - before.packets[bucket])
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

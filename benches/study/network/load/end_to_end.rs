//! Measures round trips, TCP and reordering through both gateways, with ordinary sockets.

use std::io::ErrorKind;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{fs, panic};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tightwire_tests::network::Host;
use tightwire_tests::traffic::{Pipe, transfer};

/// The pause between round trips is long enough for every gateway to go to sleep.
const PAUSE: Duration = Duration::from_millis(1);
/// A stream that is silent for this long has ended.
const IDLE_TIME: Duration = Duration::from_millis(50);
/// TCP runs this many times as long as a flood, because it must first find its rate.
const TCP_FACTOR: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct EndToEnd {
    /// The round-trip times of idle gateways in µs, sorted.
    pub round_trips: Vec<f64>,
    pub tcp_bits_per_second: f64,
    /// The share of TCP's segments that were retransmitted.
    pub retransmitted: f64,
    /// The share of an unpaced UDP flow's packets that arrived after a later packet.
    pub reordered: f64,
}

pub fn measure(hosts @ [near, far]: &[Host; 2], duration: Duration) -> Result<EndToEnd> {
    let round_trips = round_trips(&Pipe::open(near, far)?, duration)?;

    let before = tcp_segments(near)?;
    let tcp_bits_per_second = tcp_rate(hosts, duration * TCP_FACTOR)?;
    let after = tcp_segments(near)?;
    Ok(EndToEnd {
        round_trips,
        tcp_bits_per_second,
        retransmitted: (after[1] - before[1]) / (after[0] - before[0]),
        reordered: reordered(&Pipe::open(near, far)?, duration)?,
    })
}

/// The rate of one connection, in bits a second.
pub fn tcp_rate([near, far]: &[Host; 2], duration: Duration) -> Result<f64> {
    let start = Instant::now();
    let bytes = transfer(near, far, |_| start.elapsed() < duration)?;
    Ok(8.0 * bytes as f64 / start.elapsed().as_secs_f64())
}

/// One thread acts as both hosts.
fn round_trips(Pipe { source, sink }: &Pipe, duration: Duration) -> Result<Vec<f64>> {
    let directions = [
        (source, sink, sink.local_addr()?),
        (sink, source, source.local_addr()?),
    ];
    let (mut times, mut payload, first) = (Vec::new(), [0; 56], Instant::now());
    while times.is_empty() || first.elapsed() < duration {
        sleep(PAUSE);
        let start = Instant::now();
        for (from, to, address) in directions {
            from.send_to(&payload, address)?;
            (to.recv(&mut payload)).context("an idle gateway lost a packet")?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// The numbers of sent and of retransmitted segments.
fn tcp_segments(host: &Host) -> Result<[f64; 2]> {
    let read = || Ok(fs::read_to_string("/proc/thread-self/net/snmp")?);
    let text = host.namespace.enter(read)?;
    let counter = |wanted: &str| {
        let mut lines = text.lines().filter(|line| line.starts_with("Tcp:"));
        let mut fields = lines.next()?.split(' ').zip(lines.next()?.split(' '));
        fields.find(|(name, _)| *name == wanted)?.1.parse().ok()
    };
    let both = counter("OutSegs").zip(counter("RetransSegs"));
    Ok(both.context("the kernel has no TCP counters")?.into())
}

fn reordered(pipe: &Pipe, duration: Duration) -> Result<f64> {
    pipe.source.connect(pipe.sink.local_addr()?)?;
    pipe.sink.set_read_timeout(Some(IDLE_TIME))?;
    let send = || {
        let start = Instant::now();
        let mut numbers = (0u64..).take_while(|_| start.elapsed() < duration);
        numbers.try_for_each(|number| pipe.source.send(&number.to_le_bytes()).map(drop))
    };
    thread::scope(|scope| {
        let sending = scope.spawn(send);
        let (mut arrived, mut late, mut highest, mut bytes) = (0u64, 0u64, 0, [0; 8]);
        loop {
            match pipe.sink.recv(&mut bytes) {
                Ok(_) => {
                    let number = u64::from_le_bytes(bytes);
                    (arrived, late) = (arrived + 1, late + u64::from(number < highest));
                    highest = highest.max(number);
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if sending.is_finished() => break,
                Err(_) => {}
            }
        }
        (sending.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        ensure!(arrived > 0, "no datagram arrived");
        Ok(late as f64 / arrived as f64)
    })
}

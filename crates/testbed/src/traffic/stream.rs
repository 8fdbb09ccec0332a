//! Numbered datagrams over many flows.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};

use super::pattern;
use super::pipe::{MAX_DATAGRAM, receive};
use crate::network::Host;

/// Each payload starts with its number.
const NUMBER_LENGTH: usize = 8;

/// UDP traffic with at most `window` datagrams in flight. A queue that holds a window cannot
/// overflow, so a slow or busy machine makes the stream slower, but never lossy.
#[derive(Clone, Debug)]
pub struct Stream {
    /// Datagrams take this many source ports in turn.
    pub flows: usize,
    pub window: usize,
    /// The range of payload lengths. The minimum is 8 bytes.
    pub lengths: RangeInclusive<usize>,
}

/// What became of a stream's datagrams. A damaged or duplicated datagram is an error instead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub delivered: u64,
    pub lost: u64,
    /// Datagrams that arrived after a later datagram of the same flow.
    pub reordered: u64,
}

impl Stream {
    /// Sends until `more`, given the count so far, returns false. Then waits for the last arrivals.
    pub fn run(&self, from: &Host, to: &Host, more: impl FnMut(u64) -> bool) -> Result<Tally> {
        self.send(from, to, Some(self.window), more)
    }

    /// Like [`Self::run`], but never waits for the network. `more` must set the pace.
    pub fn run_open_loop(
        &self,
        from: &Host,
        to: &Host,
        more: impl FnMut(u64) -> bool,
    ) -> Result<Tally> {
        self.send(from, to, None, more)
    }

    fn send(
        &self,
        from: &Host,
        to: &Host,
        window: Option<usize>,
        mut more: impl FnMut(u64) -> bool,
    ) -> Result<Tally> {
        ensure!(
            *self.lengths.start() >= NUMBER_LENGTH,
            "a payload needs room for its number"
        );
        let sources = (0..self.flows)
            .map(|_| from.udp_socket())
            .collect::<Result<Vec<_>>>()?;
        let sink = to.udp_socket()?;
        let destination = sink.local_addr()?;
        let mut tracker = Tracker::new(self);
        let mut buffer = vec![0; MAX_DATAGRAM];
        sink.set_nonblocking(window.is_none())?;
        while more(tracker.sent) {
            let (flow, payload) = tracker.issue(&mut buffer);
            sources[flow].send_to(payload, destination)?;
            while window.is_none_or(|it| tracker.in_flight.len() >= it) {
                match receive(&sink, &mut buffer)? {
                    Some(payload) => tracker.accept(payload)?,
                    None if window.is_none() => break,
                    None => return Ok(tracker.close()),
                }
            }
        }
        sink.set_nonblocking(false)?;
        while !tracker.in_flight.is_empty()
            && let Some(payload) = receive(&sink, &mut buffer)?
        {
            tracker.accept(payload)?;
        }
        Ok(tracker.close())
    }

    fn flow(&self, number: u64) -> usize {
        (number % self.flows as u64) as usize
    }

    /// The payload after the number. The stride is a prime, so consecutive lengths differ.
    fn body(&self, number: u64) -> &'static [u8] {
        let (shortest, longest) = (*self.lengths.start(), *self.lengths.end());
        let extra = number * 7919 % (longest - shortest + 1) as u64;
        pattern(number, shortest + extra as usize - NUMBER_LENGTH)
    }
}

/// Tracks which datagrams were sent and which have arrived.
struct Tracker<'a> {
    stream: &'a Stream,
    sent: u64,
    in_flight: BTreeSet<u64>,
    /// The highest number that each flow has delivered.
    latest: Vec<u64>,
    reordered: u64,
}

impl<'a> Tracker<'a> {
    fn new(stream: &'a Stream) -> Self {
        let latest = vec![0; stream.flows];
        Self {
            stream,
            sent: 0,
            in_flight: BTreeSet::new(),
            latest,
            reordered: 0,
        }
    }

    /// The next datagram, and its flow.
    fn issue<'b>(&mut self, buffer: &'b mut [u8]) -> (usize, &'b [u8]) {
        let number = self.sent;
        self.sent += 1;
        self.in_flight.insert(number);
        let body = self.stream.body(number);
        let payload = &mut buffer[..NUMBER_LENGTH + body.len()];
        payload[..NUMBER_LENGTH].copy_from_slice(&number.to_be_bytes());
        payload[NUMBER_LENGTH..].copy_from_slice(body);
        (self.stream.flow(number), payload)
    }

    fn accept(&mut self, payload: &[u8]) -> Result<()> {
        let (number, body) = payload
            .split_first_chunk()
            .context("a datagram was cut short")?;
        let number = u64::from_be_bytes(*number);
        ensure!(
            self.in_flight.remove(&number),
            "datagram {number} came twice, or was never sent"
        );
        ensure!(
            body == self.stream.body(number),
            "datagram {number} arrived damaged"
        );
        let latest = &mut self.latest[self.stream.flow(number)];
        self.reordered += u64::from(number < *latest);
        *latest = number.max(*latest);
        Ok(())
    }

    fn close(self) -> Tally {
        let lost = self.in_flight.len() as u64;
        Tally {
            delivered: self.sent - lost,
            lost,
            reordered: self.reordered,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STREAM: Stream = Stream {
        flows: 2,
        window: 4,
        lengths: 20..=40,
    };

    /// Sends four datagrams, lets `network` change them, and delivers the result.
    fn through(network: impl FnOnce(&mut Vec<Vec<u8>>)) -> Result<Tally> {
        let stream = STREAM;
        let mut tracker = Tracker::new(&stream);
        let mut payloads = (0..4)
            .map(|_| tracker.issue(&mut [0; 40]).1.to_vec())
            .collect();
        network(&mut payloads);
        payloads
            .iter()
            .try_for_each(|payload| tracker.accept(payload))?;
        Ok(tracker.close())
    }

    #[test]
    fn reordering_counts_only_within_a_flow() {
        let tally = |reordered| Tally {
            delivered: 4,
            lost: 0,
            reordered,
        };
        assert_eq!(through(|payloads| payloads.swap(0, 1)).unwrap(), tally(0));
        assert_eq!(through(|payloads| payloads.swap(0, 2)).unwrap(), tally(1));
    }

    #[test]
    fn missing_datagram_is_lost() {
        let tally = through(|payloads| drop(payloads.remove(1))).unwrap();
        assert_eq!(
            tally,
            Tally {
                delivered: 3,
                lost: 1,
                reordered: 0
            }
        );
    }

    #[test]
    fn duplicate_and_damage_are_errors() {
        assert!(through(|payloads| payloads.push(payloads[0].clone())).is_err());
        assert!(through(|payloads| payloads[2][15] ^= 1).is_err());
        assert!(through(|payloads| payloads[2].push(0)).is_err());
        assert!(through(|payloads| payloads[2].truncate(3)).is_err());
    }
}

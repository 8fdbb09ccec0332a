//! Checks every packet that leaves the engine.

use anyhow::{Context, Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_dataplane::{BATCH, Frame};
use tightwire_packet::ethernet;
use tightwire_protocol::data::{HEADER_LEN, Header};

use crate::network::{HEADERS, RemotePeer};
use crate::workload::PacketSpec;
use crate::{Direction, Workload};

/// Checks the packets of one burst.
pub(crate) struct Checker<'a> {
    workload: &'a Workload,
    specs: &'a [PacketSpec],
    remote_peers: &'a [RemotePeer],
    nonces: FxHashSet<(u32, u64)>,
    /// By prefix and flow.
    latest: FxHashMap<(usize, usize), usize>,
    expected: Vec<u8>,
    pub reordered: usize,
}

impl<'a> Checker<'a> {
    pub fn new(
        workload: &'a Workload,
        specs: &'a [PacketSpec],
        remote_peers: &'a [RemotePeer],
    ) -> Self {
        Self {
            workload,
            specs,
            remote_peers,
            nonces: FxHashSet::default(),
            latest: FxHashMap::default(),
            expected: Vec::new(),
            reordered: 0,
        }
    }

    /// Returns the packets' numbers.
    pub fn check(&mut self, cipher: &mut Cipher, frames: &mut [Frame]) -> Result<Vec<usize>> {
        let mut start = ethernet::HEADER_LEN;
        if self.workload.direction == Direction::Encrypt {
            (frames.chunks_mut(BATCH)).try_for_each(|batch| self.open(cipher, batch))?;
            start = HEADERS + HEADER_LEN;
        }
        frames.iter().map(|it| self.compare(&it[start..])).collect()
    }

    fn open(&mut self, cipher: &mut Cipher, frames: &mut [Frame]) -> Result<()> {
        let (count, mut jobs) = (frames.len(), Vec::new());
        for frame in frames {
            let header = Header::parse(&frame[HEADERS..]).context("no data message came out")?;
            let is_new = self.nonces.insert((header.receiver, header.counter));
            ensure!(is_new, "a counter was used twice");
            let key = &self.remote_peers[header.receiver as usize].opening;
            let message = &mut frame[HEADERS + HEADER_LEN..];
            ensure!(message.len() > TAG_LEN, "a keepalive came out");
            jobs.push(Job::in_place(key, header.counter, message));
        }
        let authentic = cipher.open(jobs).count_ones() as usize;
        ensure!(authentic == count, "a message has a wrong tag");
        Ok(())
    }

    fn compare(&mut self, packet: &[u8]) -> Result<usize> {
        let number = packet[self.workload.headers_len()..].first_chunk();
        let number = u32::from_le_bytes(*number.context("a packet is cut short")?) as usize;
        let spec = *self.specs.get(number).context("a packet is damaged")?;
        self.expected.resize(ethernet::HEADER_LEN + spec.len, 0);
        (self.workload).write_plain(spec, number, true, &mut self.expected);
        let is_intact = packet.starts_with(&self.expected[ethernet::HEADER_LEN..]);
        ensure!(is_intact, "a packet is damaged");
        let latest = self.latest.insert((spec.prefix, spec.flow), number);
        self.reordered += usize::from(latest >= Some(number));
        Ok(number)
    }
}

//! Receive offload for TCP: a [`Run`] with a copy of its payloads.

use super::run::MAX_LEN;
use super::{Offload, Run};

/// One super-packet in the making.
pub struct Coalescer {
    run: Run,
    bytes: Vec<u8>,
}

impl Default for Coalescer {
    fn default() -> Self {
        Self {
            run: Run::of_tcp(),
            bytes: Vec::with_capacity(MAX_LEN),
        }
    }
}

impl Coalescer {
    pub fn pieces(&self) -> usize {
        self.run.pieces()
    }

    /// As [`Run::push`].
    pub fn push(&mut self, packet: &[u8]) -> bool {
        if !self.run.push(packet) {
            return false;
        }
        if self.pieces() == 1 {
            self.bytes.clear();
            self.bytes.extend_from_slice(packet);
        } else {
            (self.bytes).extend_from_slice(&packet[self.run.headers_len()..]);
        }
        true
    }

    /// Leaves it empty.
    pub fn finish(&mut self) -> (Offload, &[u8]) {
        let (offload, headers) = self.run.finish();
        self.bytes[..headers.len()].copy_from_slice(headers);
        (offload, &self.bytes)
    }
}

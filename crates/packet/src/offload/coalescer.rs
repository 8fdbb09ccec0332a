//! GRO into one buffer: a [`GroFlow`] together with a copy of its payloads.

use super::gro::MAX_LEN;
use super::{GroFlow, VirtioNetHdr};

/// Builds one GSO packet from consecutive packets of one flow.
pub struct Coalescer {
    run: GroFlow,
    bytes: Vec<u8>,
}

impl Default for Coalescer {
    fn default() -> Self {
        Self {
            run: GroFlow::default(),
            bytes: Vec::with_capacity(MAX_LEN),
        }
    }
}

impl Coalescer {
    pub fn segments(&self) -> usize {
        self.run.segments()
    }

    /// Like [`GroFlow::push`], and copies the payload.
    pub fn push(&mut self, packet: &[u8]) -> bool {
        if !self.run.push(packet) {
            return false;
        }
        if self.segments() == 1 {
            self.bytes.clear();
            self.bytes.extend_from_slice(packet);
        } else {
            (self.bytes).extend_from_slice(&packet[self.run.headers_len()..]);
        }
        true
    }

    /// Returns the GSO packet with its virtio-net header, and resets the coalescer.
    pub fn finish(&mut self) -> (VirtioNetHdr, &[u8]) {
        let (offload, headers) = self.run.finish();
        self.bytes[..headers.len()].copy_from_slice(headers);
        (offload, &self.bytes)
    }
}

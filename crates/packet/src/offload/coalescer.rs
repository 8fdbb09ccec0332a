//! GRO without a copy: a [`GroFlow`] together with the packets that hold its payloads.

use std::iter;
use std::ops::Deref;

use super::{GroFlow, VirtioNetHdr};

/// Builds one GSO packet from up to `MAX` consecutive packets of one flow.
pub struct Coalescer<P, const MAX: usize> {
    run: GroFlow,
    packets: Vec<P>,
}

impl<P, const MAX: usize> Default for Coalescer<P, MAX> {
    fn default() -> Self {
        Self {
            run: GroFlow::default(),
            packets: Vec::with_capacity(MAX),
        }
    }
}

impl<P: Deref<Target = [u8]>, const MAX: usize> Coalescer<P, MAX> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Like [`GroFlow::push`]. Returns a packet that it cannot add.
    #[inline]
    pub fn push(&mut self, packet: P) -> Result<(), P> {
        if self.packets.len() == MAX || !self.run.push(&packet) {
            return Err(packet);
        }
        self.packets.push(packet);
        Ok(())
    }

    /// Returns the virtio-net header, and the GSO packet in parts: its headers, and each payload.
    /// [`Self::drain`] must follow.
    pub fn finish(&mut self) -> (VirtioNetHdr, impl Iterator<Item = &[u8]>) {
        let (offload, headers) = self.run.finish();
        let payloads = self.packets.iter().map(|it| &it[headers.len()..]);
        (offload, iter::once(headers).chain(payloads))
    }

    pub fn drain(&mut self) -> impl Iterator<Item = P> {
        self.run.clear();
        self.packets.drain(..)
    }
}

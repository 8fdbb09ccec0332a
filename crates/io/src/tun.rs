//! Reads and writes IP packets and GSO packets on a tunnel's TUN device, without blocking.

use std::io::{self, ErrorKind, IoSlice};

use arrayvec::ArrayVec;
use tightwire_dataplane::BATCH;
use tightwire_host::Tun;
use tightwire_packet::offload::VirtioNetHdr;

/// Returns the `virtio_net_hdr` and the packet, which begins [`VirtioNetHdr::LEN`] bytes into `buffer`.
pub fn read<'a>(
    tun: &Tun,
    queue: usize,
    buffer: &'a mut [u8],
) -> io::Result<(VirtioNetHdr, &'a mut [u8])> {
    let len = rustix::io::read(&tun.queues[queue], &mut *buffer)?.min(buffer.len());
    let (header, packet) = buffer[..len]
        .split_first_chunk_mut()
        .ok_or(ErrorKind::InvalidData)?;
    Ok((VirtioNetHdr::from_bytes(*header), packet))
}

/// Writes one packet, which may be in a part for its headers and a part for each packet of a batch.
pub fn write<'a>(
    tun: &Tun,
    offload: VirtioNetHdr,
    packet: impl IntoIterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    let header = offload.to_bytes();
    let mut parts = ArrayVec::<_, { BATCH + 2 }>::new();
    parts.push(IoSlice::new(&header));
    for part in packet {
        parts.push(IoSlice::new(part));
    }
    Ok(rustix::io::writev(&tun.writer, &parts)?)
}

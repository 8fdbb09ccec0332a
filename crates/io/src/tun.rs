//! Reads and writes IP packets and GSO packets on a tunnel's TUN device, without blocking.

use std::io::{self, ErrorKind, IoSlice};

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

pub fn write(tun: &Tun, offload: VirtioNetHdr, packet: &[u8]) -> io::Result<usize> {
    let header = offload.to_bytes();
    let parts = [&header, packet].map(IoSlice::new);
    Ok(rustix::io::writev(&tun.writer, &parts)?)
}

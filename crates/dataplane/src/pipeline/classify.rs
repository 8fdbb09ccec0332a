//! Finds each packet's peer: by allowed IPs for plaintext, by receiver index for a data message.

use std::ops::Range;

use tightwire_crypto::TAG_LEN;
use tightwire_packet::{Datagram, Ecn, IpPacket, claims_ipv4};
use tightwire_protocol::{Endpoint, PeerId, data};

use super::{Action, Batch, Packet, Peers};
use crate::buffer::prefetch_lookups;
use crate::forward::Tables;
use crate::{DropReason, Frame, Ingress, TunnelId};

/// The last receiver index that was looked up, with its tunnel and its peer.
type LastSession = Option<(TunnelId, u32, PeerId)>;

#[inline(never)]
pub(super) fn classify(batch: &mut Batch, tables: &Tables, peers: &Peers, lane: u8) {
    if peers.had_many_in_last_batch() && tables.has_large_allowed_ips() {
        prefetch_destinations(&batch.packets.0, tables);
    }
    let mut last_session = None;
    for packet in &mut batch.packets.0 {
        let outcome = match packet.ingress.is_encrypted() {
            true => classify_message(packet, peers, &mut last_session),
            false if claims_ipv4(&packet.frame) => classify_plaintext(packet, true, tables),
            false => classify_plaintext(packet, false, tables),
        };
        packet.rx_lane = lane;
        // `translate` may have dropped the packet already.
        if let Err(reason) = outcome
            && !matches!(packet.action, Action::Drop(_))
        {
            packet.action = Action::Drop(reason);
        }
    }
}

/// Finds the peer by allowed IPs, lowers the TTL of a forwarded packet, clamps the MSS, and pads.
#[inline(always)]
fn classify_plaintext(
    packet: &mut Packet,
    is_ipv4: bool,
    tables: &Tables,
) -> Result<(), DropReason> {
    let tunnel = tables.tunnel(packet.tunnel);
    let mut ip =
        IpPacket::parse_as(&mut *packet.frame, is_ipv4).ok_or(DropReason::MalformedInner)?;
    let (len, ecn) = (ip.bytes().len(), ip.ecn().encapsulated());
    let peer = tunnel.allowed_ips.lookup(ip.destination()).copied();
    if let Ingress::PortPlain { virtual_nic } = packet.ingress {
        ip.decrement_ttl();
        if virtual_nic {
            ip.complete_offloaded_checksum();
        }
    }
    (packet.peer, packet.ecn) = (peer.ok_or(DropReason::NoPeer)?, ecn);
    if tunnel.clamp_mss {
        ip.clamp_mss(tunnel.mtu);
    }
    // Ethernet's padding is removed. A packet from the TUN device keeps any trailing bytes, as in
    // kernel WireGuard.
    let len = match packet.ingress {
        Ingress::Tun => packet.frame.len(),
        _ => len,
    };
    let padded = tables
        .forwarding()
        .padded_len(&packet.frame, len, tunnel.mtu);
    pad(&mut packet.frame, len, padded)
}

/// Pads the first `len` bytes with zeros, and adds room for the tag.
#[inline(always)]
fn pad(frame: &mut Frame, len: usize, padded: usize) -> Result<(), DropReason> {
    if frame.headroom() < data::HEADER_LEN || !frame.resize(padded + TAG_LEN) {
        return Err(DropReason::Oversized);
    }
    // Padding is shorter than a tag, so one store of fixed size clears it.
    frame[len..len + TAG_LEN].fill(0);
    frame.prefetch_headroom();
    Ok(())
}

#[inline(always)]
fn classify_message(
    packet: &mut Packet,
    peers: &Peers,
    last_session: &mut LastSession,
) -> Result<(), DropReason> {
    let (message, ecn) = find_message(packet).ok_or(DropReason::Truncated)?;
    let header = (packet.frame.get(message.clone())).and_then(data::Header::parse);
    let data::Header { receiver, counter } = header.ok_or(DropReason::Truncated)?;
    packet.peer = match *last_session {
        Some((tunnel, index, peer)) if (tunnel, index) == (packet.tunnel, receiver) => peer,
        _ => {
            let peer = peers.find_session(packet.tunnel, receiver);
            let peer = peer.ok_or(DropReason::UnknownIndex)?;
            *last_session = Some((packet.tunnel, receiver, peer));
            peer
        }
    };
    packet.frame.truncate(message.end);
    // The longest outer header is IPv4's with options, so the offset is at most 84.
    packet.text_offset = (message.start + data::HEADER_LEN) as u8;
    (packet.receiver, packet.counter, packet.ecn) = (receiver, counter, ecn);
    packet.action = Action::Decrypt;
    Ok(())
}

/// Returns where the data message lies in the frame, and the outer header's ECN field.
#[inline(always)]
fn find_message(packet: &Packet) -> Option<(Range<usize>, Ecn)> {
    match packet.ingress {
        Ingress::Socket { ecn } => Some((Endpoint::LEN..packet.frame.len(), ecn)),
        _ => Datagram::parse(&packet.frame).map(|it| (it.payload, it.ecn)),
    }
}

#[inline(never)]
fn prefetch_destinations(packets: &[Packet], tables: &Tables) {
    let is_plaintext = |it: &&Packet| !it.ingress.is_encrypted();
    prefetch_lookups(packets.iter().filter(is_plaintext).filter_map(|packet| {
        let destination = IpPacket::parse(&*packet.frame)?.destination();
        Some((&*tables.tunnel(packet.tunnel).allowed_ips, destination))
    }));
}

//! The deliberate differences. `docs/reference/differences.md` gives the reason for each.

use tightwire_tests::Tunnel;
use tightwire_tests::network::Family;
use tightwire_tests::traffic::{octets, sum};

use super::addresses::{BROADCAST, LEARNT_MTU, Net, Port, ROUTERS, is_gateway};
use super::outer_packet::{OuterAnomaly, OuterPacket};
use super::output::{Outer, Output, clear_random_fields};
use super::stream::Arrival;
use super::wire::{self, ETHERNET_LEN, ICMP, ICMP_V6, TCP, UDP, word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exception {
    OuterUdpChecksum,
    OuterUdpLength,
    PartialChecksum,
    UnreachableSource,
    UnreachableToBroadcast,
    QuotedChecksum,
    InnerChecksum,
    LearntMtuPadding,
    MultipathMember,
    Refragmented,
    InvalidSegment,
    LiberalEntry,
}

/// Returns an input that Tightwire may treat as equal to this one. Tightwire's output must then
/// match Linux's output for the returned input.
pub fn equivalent(arrival: &Arrival) -> Option<(Exception, Arrival)> {
    let mut equivalent = arrival.clone();
    let exception = match &mut equivalent {
        Arrival::Sealed { outer, .. } => remove_unchecked_anomaly(outer)?,
        Arrival::Plain { frame, .. } => finish_checksum(&mut frame[ETHERNET_LEN..])?,
    };
    Some((exception, equivalent))
}

fn remove_unchecked_anomaly(outer: &mut OuterPacket) -> Option<Exception> {
    match outer.anomaly.take()? {
        OuterAnomaly::BadUdpChecksum => Some(Exception::OuterUdpChecksum),
        OuterAnomaly::UdpLength(0) if outer.path.from.is_ipv6() => Some(Exception::OuterUdpLength),
        _ => None,
    }
}

fn finish_checksum(packet: &mut [u8]) -> Option<Exception> {
    let ip = wire::parse(packet)?;
    let (header, segment) = (ip.header, ip.header_len..ip.len);
    let segment = packet.get_mut(segment)?;
    let field = header.checksum_field()?;
    let is_unfinished = matches!(header.protocol, TCP | UDP)
        && segment.len() >= field + 2
        && word(segment, field) == header.pseudo_header_sum(segment.len());
    header.set_checksum(segment);
    is_unfinished.then_some(Exception::PartialChecksum)
}

/// The exceptions that make Tightwire's outputs equal to Linux's, or `None` if none do.
pub fn reconcile(
    arrival: &Arrival,
    linux: &[Output],
    tightwire: &[Output],
) -> Option<Vec<Exception>> {
    if linux == tightwire {
        return Some(Vec::new());
    }
    if tightwire.is_empty() && is_corrupt_and_for_gateway(arrival) == Some(true) {
        return Some(vec![Exception::InnerChecksum]);
    }
    if tightwire.is_empty() && is_unreachable_to_broadcast(linux) == Some(true) {
        return Some(vec![Exception::UnreachableToBroadcast]);
    }
    if is_reassembled_alike(arrival, linux, tightwire) == Some(true) {
        return Some(vec![Exception::Refragmented]);
    }
    let (mut outputs, mut exceptions) = (tightwire.to_vec(), Vec::new());
    for (output, model) in outputs.iter_mut().zip(linux) {
        exceptions.extend(adopt_quoted_checksum(arrival, output, model));
        exceptions.extend(adopt_source(output, model));
        exceptions.extend(adopt_member(output, model));
        exceptions.extend(adopt_padding(output, model));
    }
    (outputs == linux).then_some(exceptions)
}

fn is_corrupt_and_for_gateway(arrival: &Arrival) -> Option<bool> {
    let Arrival::Sealed { plaintext, .. } = arrival else {
        return None;
    };
    let ip = wire::parse(plaintext)?;
    let (header, segment) = ip.transport()?;
    let field = segment.get(header.checksum_field()?..)?;
    let is_optional = header.protocol == UDP && header.source.is_ipv4();
    let is_corrupt = header.checksum(segment) != 0 && !(is_optional && field.starts_with(&[0, 0]));
    let to = header.destination;
    let is_anycast = to == Net::Lan.host(Family::V6, 0);
    Some(is_corrupt && (is_gateway(to) || is_anycast || to.is_multicast()))
}

/// An older Linux reports a missing peer even to a sender that claims a broadcast address.
fn is_unreachable_to_broadcast(linux: &[Output]) -> Option<bool> {
    let [output] = linux else { return None };
    let ip = wire::parse(&output.packet)?;
    let quoted = quoted_for_missing_peer(&ip)?;
    let broadcast = output.port.net().host(Family::V4, BROADCAST);
    Some(ip.header.destination == broadcast && quoted.header.source == broadcast)
}

/// Returns the quoted packet, if `ip` is the ICMP unreachable for a packet without a peer.
fn quoted_for_missing_peer<'a>(ip: &wire::Parsed<'a>) -> Option<wire::Parsed<'a>> {
    let quoted = match (ip.header.protocol, ip.payload.split_at_checked(8)?) {
        (ICMP, ([3, 1, ..], quoted)) | (ICMP_V6, ([1, 3, ..], quoted)) => wire::parse(quoted)?,
        _ => return None,
    };
    [Net::NoPeer, Net::NoEndpoint, Net::Tunnel, Net::Internet]
        .iter()
        .any(|net| net.contains(quoted.header.destination))
        .then_some(quoted)
}

/// Conntrack reassembles IPv6 fragments. Linux then fragments the packet again under a random ID,
/// and cuts it elsewhere if the output device needs more headroom, as kernel WireGuard's does.
fn is_reassembled_alike(arrival: &Arrival, linux: &[Output], tightwire: &[Output]) -> Option<bool> {
    let sent = wire::parse(arrival.packet())?.header;
    let (fragment, reassembled) = (sent.fragment?, reassemble(linux)?);
    let keeps_id = wire::parse(&linux[0].packet)?.header.family() == Family::V4
        || linux[0].packet.get(44..48) == arrival.packet().get(44..48);
    Some(!fragment.more && !keeps_id && reassemble(tightwire)? == reassembled)
}

/// Returns the packet that these fragments make, unless they differ in their headers or paths.
fn reassemble(outputs: &[Output]) -> Option<Output> {
    let mut fragments = Vec::new();
    for output in outputs {
        let ip = wire::parse(&output.packet)?;
        fragments.push((ip.header.fragment?, ip, output));
    }
    fragments.sort_by_key(|it| it.0.offset);
    let mut payload = Vec::new();
    for (place, (fragment, ip, _)) in fragments.iter().enumerate() {
        let is_last = place + 1 == fragments.len();
        (usize::from(fragment.offset) == payload.len() && fragment.more != is_last).then_some(())?;
        payload.extend(ip.payload);
    }
    let mut wholes = fragments.into_iter().map(|(_, mut ip, output)| {
        let mut whole = output.clone();
        ip.header.fragment = None;
        whole.packet = ip.header.packet(&payload);
        if let Some(outer) = &mut whole.outer {
            outer.ip_headers.clear();
            outer.udp[2] = 0;
        }
        whole
    });
    let first = wholes.next()?;
    wholes.all(|whole| whole == first).then_some(first)
}

/// In the ICMP unreachable for a packet without a peer, Tightwire quotes a masqueraded packet as it
/// was sent. Linux restores only the quoted source address, and keeps NAT's checksums.
fn adopt_quoted_checksum(
    arrival: &Arrival,
    output: &mut Output,
    model: &Output,
) -> Option<Exception> {
    let Arrival::Plain { frame, .. } = arrival else {
        return None;
    };
    let sent = wire::parse(frame.get(ETHERNET_LEN..)?)?;
    let ip = wire::parse(&output.packet)?;
    let quoted = wire::parse(ip.payload.get(8..)?)?;
    let at = ip.header_len + 8 + quoted.header_len + quoted.header.checksum_field()?;
    let theirs = model.packet.get(at..at + 2)?;
    let is_as_meant = ip.header.protocol == wire::icmp_of(ip.header.family())
        && ip.header.source == sent.header.destination
        && ip.header.checksum(ip.payload) == 0
        && sent.payload.starts_with(quoted.payload)
        && output.packet.get(at..at + 2)? != theirs;
    if !is_as_meant {
        return None;
    }
    let quoted_header = ip.header_len + 8..ip.header_len + 8 + quoted.header_len;
    let has_right_ipv4_header =
        quoted.header.source.is_ipv4() && sum(&output.packet[quoted_header.clone()]) == 0xffff;
    let (header, segment) = (ip.header, ip.header_len..ip.len);
    output.packet[at..at + 2].copy_from_slice(theirs);
    if has_right_ipv4_header {
        let field = quoted_header.start + 10..quoted_header.start + 12;
        output.packet[field.clone()].copy_from_slice(model.packet.get(field)?);
    }
    header.set_checksum(output.packet.get_mut(segment)?);
    Some(Exception::QuotedChecksum)
}

/// Tightwire's ICMP unreachable for a packet without a peer comes from that packet's destination.
fn adopt_source(output: &mut Output, model: &Output) -> Option<Exception> {
    let source = wire::parse(&model.packet)?.header.source;
    let ip = wire::parse(&output.packet)?;
    let quoted = quoted_for_missing_peer(&ip)?;
    let is_as_meant = is_gateway(source)
        && ip.header.source == quoted.header.destination
        && ip.header.checksum(ip.payload) == 0;
    if !is_as_meant {
        return None;
    }
    let (mut header, segment) = (ip.header, ip.header_len..ip.len);
    header.source = source;
    header.set_checksum(output.packet.get_mut(segment)?);
    let field = if source.is_ipv4() { 12..16 } else { 8..24 };
    wire::edit_header(&mut output.packet, |header| {
        header[field].copy_from_slice(&octets(source));
    });
    clear_random_fields(&mut output.packet);
    Some(Exception::UnreachableSource)
}

fn adopt_member(output: &mut Output, model: &Output) -> Option<Exception> {
    let members = ROUTERS.map(|router| Port::Lan.mac(router));
    let (ours, theirs) = (&output.ethernet[..6], &model.ethernet[..6]);
    let is_member = |mac: &[u8]| members.iter().any(|member| member == mac);
    let is_multipath = Net::BehindBoth.contains(wire::parse(&output.packet)?.header.destination);
    if !(is_multipath && ours != theirs && is_member(ours) && is_member(theirs)) {
        return None;
    }
    output.ethernet[..6].copy_from_slice(theirs);
    Some(Exception::MultipathMember)
}

/// Linux pads for a path MTU that it has learnt, and Tightwire as if there were none.
fn adopt_padding(output: &mut Output, model: &Output) -> Option<Exception> {
    let length = wire::parse(&output.packet)?.len;
    let last_unit = length % LEARNT_MTU;
    let for_learnt = length - last_unit + last_unit.next_multiple_of(16).min(LEARNT_MTU);
    let usual = length.next_multiple_of(16).min(Tunnel::MTU);
    // Another length may also mean other fragments.
    let rest_of_header = |outer: &Outer| {
        let header = wire::parse(&outer.ip_headers[0])?.header;
        let ends = (header.source, header.destination);
        Some((
            ends,
            header.ttl,
            header.tos,
            header.id,
            header.dont_fragment,
        ))
    };
    let (ours, theirs) = (output.outer.as_mut()?, model.outer.as_ref()?);
    let is_as_meant = usual != for_learnt
        && (output.packet.len(), model.packet.len()) == (usual, for_learnt)
        && output.packet.get(length..)?.iter().all(|&byte| byte == 0)
        && rest_of_header(ours) == rest_of_header(theirs);
    if !is_as_meant {
        return None;
    }
    output.packet.resize(for_learnt, 0);
    ours.ip_headers.clone_from(&theirs.ip_headers);
    ours.udp[2] = theirs.udp[2];
    Some(Exception::LearntMtuPadding)
}

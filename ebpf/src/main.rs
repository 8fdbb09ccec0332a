//! Tightwire's XDP program: it hands the common case to the lanes and everything else to Linux.
//!
//! Every check fails towards `XDP_PASS`. The program drops nothing and changes no frame that it
//! passes, so Linux deals with whatever is odd, and sends the ICMP error if one is due.
//!
//! All functions are inlined. Calls cost time, and their symbols would make the object depend on
//! where the standard library's sources lie.

#![no_std]
#![no_main]

mod checksum;
mod frame;
mod ip;
mod ipv4;
mod ipv6;
mod maps;
mod recent;
mod route;
mod stack;

use aya_ebpf::bindings::xdp_action::{XDP_PASS, XDP_REDIRECT};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::checksum::Checksums;
use crate::frame::{ETHERNET_HEADER, Frame, field};
use crate::ip::{IpHeader, UDP, UDP_HEADER};
use crate::ipv4::Ipv4;
use crate::ipv6::Ipv6;
use crate::recent::Place;
use crate::route::Flow;
use tightwire_xdp_abi::{self as abi, Interface, Kind, Plain, RpFilter, Tag, UNTAGGED};

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_VLAN: u16 = 0x8100;
const VLAN_ID: u16 = 0x0fff;
/// The index of `lo`, in every network namespace.
const LOOPBACK: u32 = 1;
/// WireGuard's message type 4 with its three reserved bytes.
const DATA_MESSAGE: [u8; 4] = [4, 0, 0, 0];

/// For kernels whose sockets take a frame in pieces. Drivers allow it a larger MTU. It reads only
/// headers, and leaves a frame to Linux whose first piece does not have them all.
#[xdp(frags)]
pub fn tightwire(context: XdpContext) -> u32 {
    verdict(&context)
}

/// For older kernels, whose sockets would get only the first piece.
#[xdp]
pub fn tightwire_whole(context: XdpContext) -> u32 {
    verdict(&context)
}

#[inline(always)]
fn verdict(context: &XdpContext) -> u32 {
    match receive(Frame::new(context)) {
        Some(()) => XDP_REDIRECT,
        None => XDP_PASS,
    }
}

/// Redirects the frame to its queue's socket, if it is one for the fast path.
#[inline(always)]
fn receive(mut frame: Frame) -> Option<()> {
    let (slot, tag, checksums) = if frame.ether_type()? == ETHERTYPE_VLAN {
        let vlan = u16::from_be_bytes(*frame.bytes(ETHERNET_HEADER)?) & VLAN_ID;
        take(&frame.tagged(), vlan)
    } else {
        take(&frame, UNTAGGED)
    }?;
    // Only here, so that the verifier goes through its loops once for all kinds of frame.
    if !checksums.suit_a_lane(&frame) {
        return None;
    }
    let socket = abi::socket_index(slot, frame.queue())?;
    let macs = frame.bytes_mut(0)?;
    maps::redirect(socket)?;
    // Not sooner: without a socket the frame goes to Linux, which needs the MAC.
    *macs = tag.to_bytes();
    Some(())
}

/// The slot of the frame's port, and what its headers say.
#[inline(always)]
fn take(frame: &Frame, vlan: u16) -> Option<(u8, Tag, Checksums)> {
    let interface = maps::interface(frame.ifindex(), vlan)?;
    if *frame.bytes(0)? != interface.mac || frame.len() > usize::from(interface.max_frame) {
        return None;
    }
    let (tag, checksums) = match frame.ether_type()? {
        ETHERTYPE_IPV4 => classify::<Ipv4>(frame, &interface),
        ETHERTYPE_IPV6 => classify::<Ipv6>(frame, &interface),
        _ => None,
    }?;
    Some((interface.slot, tag, checksums))
}

#[inline(always)]
fn classify<'a, H: IpHeader<'a>>(
    frame: &'a Frame,
    interface: &Interface,
) -> Option<(Tag, Checksums)> {
    let ip = H::parse(frame)?;
    if !frame.holds(H::LEN + ip.payload_len()) {
        return None;
    }
    let (kind, tunnel) = match sealed_for(frame, &ip) {
        Some(_) if interface.flags & Interface::TAKES_SEALED == 0 => return None,
        Some(tunnel) => {
            check_reverse_path(frame, &ip, interface, tunnel)?;
            (Kind::Sealed, tunnel)
        }
        None => (Kind::Plain, routed_into(frame, &ip, interface)?),
    };
    if ip.source_is_local() {
        return None;
    }
    let checksums = match kind {
        Kind::Plain if interface.flags & Interface::IS_VIRTUAL != 0 => Checksums::of(frame, &ip),
        _ => Checksums::ForLane,
    };
    let device = interface.device;
    Some((
        Tag {
            kind,
            tunnel,
            device,
        },
        checksums,
    ))
}

/// The tunnel that this packet brings a data message for.
#[inline(always)]
fn sealed_for<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> Option<u16> {
    const NEEDED: usize = UDP_HEADER + DATA_MESSAGE.len();
    if ip.protocol() != UDP || ip.is_fragment() || ip.payload_len() < NEEDED {
        return None;
    }
    let udp = frame.packet_bytes::<NEEDED>(H::LEN)?;
    if field(udp, UDP_HEADER) != DATA_MESSAGE
        || usize::from(u16::from_be_bytes(field(udp, 4))) != ip.payload_len()
        || (H::NEEDS_UDP_CHECKSUM && field(udp, 6) == [0, 0])
    {
        return None;
    }
    let tunnel = maps::tunnel_listening_on(u16::from_be_bytes(field(udp, 2)))?;
    ip.destination_takes_sealed().then_some(tunnel)
}

/// Fails unless the reverse-path filter is sure to accept this data message.
#[inline(always)]
fn check_reverse_path<'a, H: IpHeader<'a>>(
    frame: &Frame,
    ip: &H,
    interface: &Interface,
    tunnel: u16,
) -> Option<()> {
    if !H::HAS_RP_FILTER || interface.rp_filter == RpFilter::Off as u8 {
        return Some(());
    }
    let flow = Flow::of(frame, ip);
    let key = flow.key(interface.device);
    // A length of 0 keeps `routed_into` from ever recalling this entry.
    let place = Place::of(&key);
    if place.as_ref().and_then(|it| it.recall(&key, 0)).is_some() {
        return Some(());
    }
    let answer = flow.reversed();
    let back = answer.egress(frame, LOOPBACK, 0)?;
    if interface.rp_filter == RpFilter::Strict as u8 && back != interface.device {
        // Under a full tunnel, Linux sees the message with the tunnel's mark, which leads past the
        // tunnel's table to the main one. The helper takes a mark only since Linux 6.10.
        if maps::tunnel_device(back)?.tunnel != tunnel
            || answer.egress_by_main_table(frame, LOOPBACK)? != interface.device
        {
            return None;
        }
    }
    if let Some(place) = place {
        place.note(&key, 0, interface.device);
    }
    Some(())
}

/// The tunnel that Linux would forward this packet into, as it is.
#[inline(always)]
fn routed_into<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H, interface: &Interface) -> Option<u16> {
    let is_forwarded = H::FAMILY == Ipv4::FAMILY || interface.flags & Interface::FORWARDS_IPV6 != 0;
    if !is_forwarded || ip.hop_limit() <= 1 || interface.plain == Plain::None as u8 {
        return None;
    }
    let (flow, len) = (Flow::of(frame, ip), H::LEN + ip.payload_len());
    let key = flow.key(interface.device);
    let place = Place::of(&key);
    let known = place.as_ref().and_then(|it| it.recall(&key, len));
    let egress = match known {
        Some(egress) => egress,
        None => flow.egress(frame, interface.device, len)?,
    };
    let device = maps::tunnel_device(egress)?;
    let is_filtered = device.is_filtered != 0 || interface.plain != Plain::All as u8;
    if len > device.mtu.into() || (is_filtered && !flow.bypasses()) {
        return None;
    }
    if known.is_some() {
        return Some(device.tunnel);
    }

    let checks_source = interface.rp_filter != RpFilter::Off as u8 || device.checks_source != 0;
    if H::HAS_RP_FILTER && checks_source {
        // Like Linux, ask for the way of an answer that comes out of the tunnel. There is none to a
        // local or broadcast address.
        let back = flow.reversed().egress(frame, egress, 0)?;
        if interface.rp_filter == RpFilter::Strict as u8 && back != interface.device {
            return None;
        }
    }
    if let Some(place) = place {
        place.note(&key, len, egress);
    }
    Some(device.tunnel)
}

/// The kernel offers `bpf_fib_lookup` only to programs under a GPL-compatible licence.
#[allow(unsafe_code)]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never linked in: the verifier would refuse a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

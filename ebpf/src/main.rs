//! Tightwire's XDP program: it hands the common case to the lanes and everything else to Linux.
//!
//! Every failed check leads to `XDP_PASS`. The program drops nothing and changes no frame that it
//! passes, so Linux handles every unusual packet, and sends any ICMP error that is due.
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
mod offload;
mod route;
mod route_cache;
mod sample;
mod volatile;

use aya_ebpf::bindings::xdp_action::{XDP_PASS, XDP_REDIRECT};
use aya_ebpf::macros::xdp;
use aya_ebpf::programs::XdpContext;

use crate::checksum::Checksums;
use crate::frame::{ETH_HLEN, Frame, field};
use crate::ip::{IpHeader, UDP, UDP_HEADER};
use crate::ipv4::Ipv4;
use crate::ipv6::Ipv6;
use crate::route::Flow;
use crate::route_cache::Slot;
use tightwire_xdp_abi::{self as abi, Interface, Kind, Plain, RpFilter, Tag, UNTAGGED};

const ETH_P_IP: u16 = 0x0800;
const ETH_P_IPV6: u16 = 0x86dd;
const ETH_P_8021Q: u16 = 0x8100;
const VLAN_VID_MASK: u16 = 0x0fff;
/// The index of `lo`, in every network namespace.
const LOOPBACK_IFINDEX: u32 = 1;
/// WireGuard's message type 4 with its three reserved bytes.
const DATA_MESSAGE: [u8; 4] = [4, 0, 0, 0];

/// The entry point for kernels with multi-buffer AF_XDP, where drivers allow a larger MTU. A frame
/// whose headers are not all in its first buffer goes to Linux.
#[xdp(frags)]
pub fn tightwire(context: XdpContext) -> u32 {
    verdict(&context)
}

/// The entry point for older kernels, whose sockets would get only a frame's first buffer.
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

/// Redirects the frame to its queue's AF_XDP socket, if it qualifies for the fast path.
#[inline(always)]
fn receive(mut frame: Frame) -> Option<()> {
    let (nic_index, tag, checksums) = if frame.ether_type()? == ETH_P_8021Q {
        let vlan = u16::from_be_bytes(*frame.bytes(ETH_HLEN)?) & VLAN_VID_MASK;
        match_interface(&frame.tagged(), vlan)
    } else {
        match_interface(&frame, UNTAGGED)
    }?;
    // The check is made after the branches join, so that the verifier walks its loops only once.
    if !checksums.allow_fast_path(&frame) {
        return None;
    }
    let socket = abi::socket_index(nic_index, frame.queue())?;
    let macs = frame.bytes_mut(0)?;
    maps::redirect(socket)?;
    // The tag is written last: without a socket the frame goes to Linux, which needs the MACs.
    *macs = tag.to_bytes();
    Some(())
}

/// Finds the frame's interface and classifies its packet. Also returns the index of its NIC.
#[inline(always)]
fn match_interface(frame: &Frame, vlan: u16) -> Option<(u8, Tag, Checksums)> {
    let interface = maps::interface(frame.ifindex(), vlan)?;
    if *frame.bytes(0)? != interface.mac || frame.len() > usize::from(interface.max_frame) {
        return None;
    }
    let (tag, checksums) = match frame.ether_type()? {
        ETH_P_IP => classify::<Ipv4>(frame, &interface),
        ETH_P_IPV6 => classify::<Ipv6>(frame, &interface),
        _ => None,
    }?;
    Some((interface.nic_index, tag, checksums))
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
    let (kind, tunnel) = match offload::permitted(frame, &ip, interface) {
        Some(permitted) => permitted,
        None => classify_stateless(frame, &ip, interface)?,
    };
    let checksums = match kind {
        Kind::Sealed => Checksums::Lane,
        _ if interface.flags & Interface::IS_VIRTUAL != 0 => Checksums::of(frame, &ip),
        _ => Checksums::Lane,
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

/// Finds the kind and the tunnel of a packet that no firewall needs to see.
#[inline(always)]
fn classify_stateless<'a, H: IpHeader<'a>>(
    frame: &Frame,
    ip: &H,
    interface: &Interface,
) -> Option<(Kind, u16)> {
    let found = match data_message_for(frame, ip) {
        Some(_) if interface.flags & Interface::TAKES_SEALED == 0 => return None,
        Some(tunnel) => {
            check_reverse_path(frame, ip, interface, tunnel)?;
            (Kind::Sealed, tunnel)
        }
        None => (Kind::Plain, routed_into(frame, ip, interface)?),
    };
    (!ip.source_is_local()).then_some(found)
}

/// If the packet is a WireGuard data message for a local tunnel, returns that tunnel.
#[inline(always)]
fn data_message_for<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> Option<u16> {
    if !is_data_message(frame, ip) {
        return None;
    }
    let port = u16::from_be_bytes(*frame.packet_bytes(H::LEN + 2)?);
    let tunnel = maps::tunnel_listening_on(port)?;
    ip.destination_is_accelerated().then_some(tunnel)
}

#[inline(always)]
fn is_data_message<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> bool {
    const NEEDED: usize = UDP_HEADER + DATA_MESSAGE.len();
    if ip.protocol() != UDP || ip.is_fragment() || ip.payload_len() < NEEDED {
        return false;
    }
    let Some(udp) = frame.packet_bytes::<NEEDED>(H::LEN) else {
        return false;
    };
    field(udp, UDP_HEADER) == DATA_MESSAGE
        && usize::from(u16::from_be_bytes(field(udp, 4))) == ip.payload_len()
        && !(H::NEEDS_UDP_CHECKSUM && field(udp, 6) == [0, 0])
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
    // The entry is cached with length 0, so that `routed_into` never gets a hit on it.
    let slot = Slot::of(&key);
    if slot.as_ref().and_then(|it| it.lookup(&key, 0)).is_some() {
        return Some(());
    }
    let reply = flow.reversed();
    let reverse = reply.egress(frame, LOOPBACK_IFINDEX, 0)?;
    if interface.rp_filter == RpFilter::Strict as u8 && reverse != interface.device {
        // Under a full tunnel, Linux checks the message with the tunnel's mark, which skips the
        // tunnel's table for the main table. `bpf_fib_lookup` takes a mark only since Linux 6.10.
        if maps::tunnel_device(reverse)?.tunnel != tunnel
            || reply.egress_by_main_table(frame, LOOPBACK_IFINDEX)? != interface.device
        {
            return None;
        }
    }
    if let Some(slot) = slot {
        slot.insert(&key, 0, interface.device);
    }
    Some(())
}

/// The tunnel into which Linux would forward this packet unchanged.
#[inline(always)]
fn routed_into<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H, interface: &Interface) -> Option<u16> {
    let is_forwarded = H::FAMILY == Ipv4::FAMILY || interface.flags & Interface::FORWARDS_IPV6 != 0;
    if !is_forwarded || ip.hop_limit() <= 1 || interface.plain == Plain::None as u8 {
        return None;
    }
    let (flow, len) = (Flow::of(frame, ip), H::LEN + ip.payload_len());
    let key = flow.key(interface.device);
    let slot = Slot::of(&key);
    let cached = slot.as_ref().and_then(|it| it.lookup(&key, len));
    let egress = match cached {
        Some(egress) => egress,
        None => flow.egress(frame, interface.device, len)?,
    };
    let device = maps::tunnel_device(egress)?;
    let is_filtered = device.is_filtered != 0 || interface.plain != Plain::All as u8;
    if len > device.mtu.into() || (is_filtered && !flow.bypasses()) {
        return None;
    }
    if cached.is_some() {
        return Some(device.tunnel);
    }

    let checks_source = interface.rp_filter != RpFilter::Off as u8 || device.checks_source != 0;
    if H::HAS_RP_FILTER && checks_source {
        // Like `fib_validate_source`, look up the route of a reply that arrives from the tunnel.
        // The lookup fails if the source is a local or broadcast address.
        let reverse = flow.reversed().egress(frame, egress, 0)?;
        if interface.rp_filter == RpFilter::Strict as u8 && reverse != interface.device {
            return None;
        }
    }
    if let Some(slot) = slot {
        slot.insert(&key, len, egress);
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

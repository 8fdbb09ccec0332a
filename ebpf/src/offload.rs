//! Finds the packets of offloaded flows, which may skip the firewall.

#![allow(unsafe_code)]

use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::macros::btf_map;
use tightwire_xdp_abi::{FlowKey, Interface, Kind, MAX_FLOWS, OffloadSettings, Permit};

use crate::frame::{Frame, field};
use crate::ip::{IpHeader, TCP, TCP_FLAGS, TCP_HEADER, UDP, UDP_HEADER};
use crate::volatile::{read_once, store};
use crate::{is_data_message, maps};

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const URG: u8 = 0x20;

#[btf_map]
static FLOWS: HashMap<FlowKey, Permit, { MAX_FLOWS as usize }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();
#[btf_map]
pub static OFFLOAD: Array<OffloadSettings, 1> = Array::new();

/// Returns the packet's kind and tunnel if its flow has a permit. Linux has been seen to route the
/// flow, so that needs no route lookup and no reverse-path check.
#[inline(always)]
pub fn permitted<'a, H: IpHeader<'a>>(
    frame: &Frame,
    ip: &H,
    interface: &Interface,
) -> Option<(Kind, u16)> {
    if interface.flags & Interface::OFFLOADS == 0 || ip.is_fragment() {
        return None;
    }
    let (ports, flags) = read_mid_flow_packet(frame, ip)?;
    let permit = look_up(ip, ports, interface.device)?;
    let device = maps::tunnel_device(permit.device)?;
    if permit.is_outer != 0 {
        return is_data_message(frame, ip).then_some((Kind::Sealed, device.tunnel));
    }
    let is_forwarded_unchanged = ip.hop_limit() > 1
        && H::LEN + ip.payload_len() <= device.mtu.into()
        // A stack may send its resets with another DSCP.
        && (u16::from(ip.dscp()) == permit.dscp || flags & RST != 0);
    is_forwarded_unchanged.then_some((Kind::Offloaded, device.tunnel))
}

/// Returns the ports, and TCP's flags. A lane must check every FIN and RST, since the flow's
/// conntrack entry would believe any. Linux gets malformed packets, and the other segments for whose
/// flags the rules have not been judged.
#[inline(always)]
fn read_mid_flow_packet<'a, H: IpHeader<'a>>(frame: &Frame, ip: &H) -> Option<([u8; 4], u8)> {
    let start = frame.packet_bytes::<UDP_HEADER>(H::LEN)?;
    let (least, claimed, flags) = match ip.protocol() {
        UDP => (UDP_HEADER, u16::from_be_bytes(field(start, 4)).into(), 0),
        TCP => {
            let &[offset, flags] = frame.packet_bytes(H::LEN + TCP_FLAGS - 1)?;
            let is_ordinary = flags & (SYN | URG) == 0
                && flags & (ACK | RST) != 0
                && flags & (FIN | RST) != FIN | RST;
            is_ordinary.then_some((TCP_HEADER, usize::from(offset >> 4) * 4, flags))?
        }
        _ => return None,
    };
    (least <= claimed && claimed <= ip.payload_len()).then(|| (field(start, 0), flags))
}

#[inline(always)]
fn look_up<'a, H: IpHeader<'a>>(ip: &H, ports: [u8; 4], device: u32) -> Option<Permit> {
    let (([a, b, c, d], [e, f, g, h]), mut key) = ((ip.source(), ip.destination()), [0; 10]);
    let device = FlowKey::device_and_protocol(device, ip.protocol() == TCP);
    store(
        &[a, b, c, d, e, f, g, h, u32::from_ne_bytes(ports), device],
        &mut key,
    );
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "a copy would be made with misaligned stores"
    )]
    // SAFETY: a `FlowKey` is these ten words. The permit is copied at once, since the kernel reuses
    // the memory of a removed entry.
    let permit = unsafe { FLOWS.get_ptr(&*(&raw const key).cast::<FlowKey>())?.read() };
    (permit.epoch == read_once(&OFFLOAD.get(0)?.epoch)).then_some(permit)
}

//! Socket filters that show user space which flows netfilter lets pass.
//!
//! They need no rule of their own and change no packet. A sample goes into a ring, not the socket.

#![allow(unsafe_code)]

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::bindings::bpf_hdr_start_off::{BPF_HDR_START_MAC, BPF_HDR_START_NET};
use aya_ebpf::btf_maps::{PerCpuArray, RingBuf};
use aya_ebpf::helpers::generated::{
    bpf_get_prandom_u32, bpf_ktime_get_boot_ns, bpf_ktime_get_coarse_ns, bpf_skb_load_bytes,
    bpf_skb_load_bytes_relative,
};
use aya_ebpf::macros::{btf_map, socket_filter};
use aya_ebpf::programs::SkBuffContext;
use tightwire_xdp_abi::{LANE_PRIORITY, Sample};

use crate::frame::{ETH_HLEN, field};
use crate::ip::{TCP, TCP_FLAGS, UDP, UDP_HEADER};
use crate::offload::OFFLOAD;
use crate::volatile::read_once;
use crate::{DATA_MESSAGE, ETH_P_IP, ETH_P_IPV6, ipv6, maps};

const PACKET_OUTGOING: u32 = 4;
/// A filter returns how many of the packet's bytes the socket gets.
const NO_BYTES: i64 = 0;
const ALL_BYTES: i64 = u32::MAX as i64;
/// A tick is 2²² ns, or about 4 ms.
const TICK_SHIFT: u32 = 22;

#[repr(C)]
struct Pace {
    tick: u32,
    packets: u32,
}

/// Room for 3,000 samples. Further ones are lost, which only delays an offload. The ring has no
/// type, because libbpf refuses one that has.
#[btf_map]
static SAMPLES: RingBuf<(), { 256 << 10 }> = RingBuf::new();
#[btf_map]
static SAMPLE_PACE: PerCpuArray<Pace, 1> = PerCpuArray::new();

/// For a `SOCK_DGRAM` packet socket, which sees each packet as a device sends it, from the IP
/// header on.
#[socket_filter]
pub fn sample_sent(context: SkBuffContext) -> i64 {
    sent(Skb(context.as_ptr().cast()), 0);
    NO_BYTES
}

/// The same for a `SOCK_RAW` packet socket on an Ethernet device.
#[socket_filter]
pub fn sample_sent_frame(context: SkBuffContext) -> i64 {
    sent(Skb(context.as_ptr().cast()), ETH_HLEN);
    NO_BYTES
}

/// For a tunnel's UDP socket, whose filter runs after the input hook, from the UDP header on.
#[socket_filter]
pub fn sample_delivered(context: SkBuffContext) -> i64 {
    delivered(Skb(context.as_ptr().cast()));
    ALL_BYTES
}

#[inline(always)]
fn sent(skb: Skb, link_header_len: usize) -> Option<()> {
    // A VLAN's packets are sampled on the VLAN's own device.
    let fields = skb.fields();
    if fields.pkt_type != PACKET_OUTGOING
        || fields.vlan_present != 0
        || fields.priority == LANE_PRIORITY
    {
        return None;
    }
    let (input, output) = (fields.ingress_ifindex, fields.ifindex);
    let is_inner = maps::tunnel_device(output).is_some() || maps::tunnel_device(input).is_some();
    let header_len = link_header_len + if skb.is_ipv4()? { 20 } else { 40 };
    if !is_inner && (input != 0 || skb.load(header_len + UDP_HEADER)? != DATA_MESSAGE) {
        return None;
    }
    let mut sample = skb.choose()?;
    if !is_inner && sample.protocol != UDP.into() {
        return None;
    }
    sample.output = output;
    sample.mac = skb.load_from(BPF_HDR_START_MAC).unwrap_or_default();
    sample.ports = skb.load(header_len).unwrap_or_default();
    if sample.protocol == TCP.into() {
        let [flags] = skb.load(header_len + TCP_FLAGS)?;
        sample.tcp_flags = flags.into();
    }
    submit(&sample)
}

#[inline(always)]
fn delivered(skb: Skb) -> Option<()> {
    let mut sample = skb.choose()?;
    sample.ports = skb.load(0)?;
    submit(&sample)
}

#[inline(always)]
fn submit(sample: &Sample) -> Option<()> {
    SAMPLES.output_untyped::<Sample>(sample, 0).ok()
}

#[derive(Clone, Copy)]
struct Skb(*mut __sk_buff);

impl Skb {
    #[inline(always)]
    fn fields(&self) -> &__sk_buff {
        // SAFETY: the pointer is the context that the kernel called us with.
        unsafe { &*self.0 }
    }

    #[inline(always)]
    fn is_ipv4(self) -> Option<bool> {
        match u16::from_be(self.fields().protocol as u16) {
            ETH_P_IP => Some(true),
            ETH_P_IPV6 => Some(false),
            _ => None,
        }
    }

    /// Decides whether to sample the packet, and if so reads its IP header. At low rates every
    /// packet is taken. The samples then grow only with the logarithm of the rate.
    #[inline(always)]
    fn choose(self) -> Option<Sample> {
        let wanted = read_once(&OFFLOAD.get(0)?.samples_per_tick);
        let pace = SAMPLE_PACE.get_ptr_mut(0)?;
        // SAFETY: the helpers take nothing, and the entry is plain integers of this CPU's own.
        let (packets, random) = unsafe {
            let tick = (bpf_ktime_get_coarse_ns() >> TICK_SHIFT) as u32;
            let earlier = if (*pace).tick == tick {
                (*pace).packets
            } else {
                0
            };
            let packets = earlier.saturating_add(1);
            *pace = Pace { tick, packets };
            (packets, bpf_get_prandom_u32())
        };
        if wanted == 0 || random % packets >= wanted {
            return None;
        }
        let mut sample = Sample {
            // SAFETY: the helper takes nothing.
            time: unsafe { bpf_ktime_get_boot_ns() },
            input: self.fields().ingress_ifindex,
            weight: self.fields().gso_segs.max(1) * ((packets + wanted / 2) / wanted).max(1),
            ..Sample::default()
        };
        self.read_ip_header(&mut sample)?;
        Some(sample)
    }

    #[inline(always)]
    fn read_ip_header(self, sample: &mut Sample) -> Option<()> {
        let word = |header: &[u8], offset| u32::from_ne_bytes(field(header, offset));
        if self.is_ipv4()? {
            let header: [u8; 20] = self.load_from(BPF_HDR_START_NET)?;
            let is_plain = header[0] == 0x45 && u16::from_be_bytes(field(&header, 6)) << 2 == 0;
            (sample.is_ipv4, sample.dscp) = (1, (header[1] >> 2).into());
            sample.protocol = if is_plain { header[9].into() } else { 0 };
            (sample.addresses[0], sample.addresses[4]) = (word(&header, 12), word(&header, 16));
        } else {
            let header: [u8; 40] = self.load_from(BPF_HDR_START_NET)?;
            sample.dscp = ipv6::dscp(field(&header, 0)).into();
            sample.protocol = header[6].into();
            for index in 0..8 {
                sample.addresses[index] = word(&header, 8 + 4 * index);
            }
        }
        Some(())
    }

    /// `offset` counts from the first byte that the socket would get.
    #[inline(always)]
    fn load<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        // SAFETY: the context is the kernel's, and the buffer has room for `N` bytes.
        load_with(|to| unsafe { bpf_skb_load_bytes(self.0.cast(), offset as u32, to, N as u32) })
    }

    #[inline(always)]
    fn load_from<const N: usize>(self, header: u32) -> Option<[u8; N]> {
        // SAFETY: the context is the kernel's, and the buffer has room for `N` bytes.
        load_with(|to| unsafe {
            bpf_skb_load_bytes_relative(self.0.cast(), 0, to, N as u32, header)
        })
    }
}

#[inline(always)]
fn load_with<const N: usize>(helper: impl FnOnce(*mut c_void) -> i64) -> Option<[u8; N]> {
    /// The verifier refuses a misaligned access to the stack.
    #[repr(align(8))]
    struct Aligned<const N: usize>([u8; N]);

    let mut buffer = Aligned([0; N]);
    (helper(buffer.0.as_mut_ptr().cast()) == 0).then_some(buffer.0)
}

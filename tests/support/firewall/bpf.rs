//! BPF programs that give one verdict for every packet.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use libbpf_rs::libbpf_sys as sys;

use crate::network::Namespace;

/// An attachment point. The numbers are interface indexes, or an `NF_INET_*` hook of IPv4.
#[derive(Clone, Copy)]
pub enum Hook {
    TcxIngress(u32),
    TcxEgress(u32),
    GenericXdp(u32),
    Netfilter(i32),
}

/// Returns the BPF link, which detaches the program on drop, or `None` if the kernel lacks the
/// hook.
pub fn attach(namespace: &Namespace, hook: Hook, verdict: u32) -> Option<OwnedFd> {
    let mut link_options = sys::bpf_link_create_opts {
        sz: size_of::<sys::bpf_link_create_opts>() as _,
        ..Default::default()
    };
    let (kind, attach_type, device) = match hook {
        Hook::TcxIngress(device) => (sys::BPF_PROG_TYPE_SCHED_CLS, sys::BPF_TCX_INGRESS, device),
        Hook::TcxEgress(device) => (sys::BPF_PROG_TYPE_SCHED_CLS, sys::BPF_TCX_EGRESS, device),
        Hook::GenericXdp(device) => {
            link_options.flags = sys::XDP_FLAGS_SKB_MODE;
            (sys::BPF_PROG_TYPE_XDP, sys::BPF_XDP, device)
        }
        Hook::Netfilter(number) => {
            link_options.__bindgen_anon_1.netfilter.pf = libc::NFPROTO_IPV4 as u32;
            link_options.__bindgen_anon_1.netfilter.hooknum = number as u32;
            (sys::BPF_PROG_TYPE_NETFILTER, sys::BPF_NETFILTER, 0)
        }
    };
    let mut load_options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as _,
        expected_attach_type: match kind {
            sys::BPF_PROG_TYPE_SCHED_CLS => 0,
            _ => attach_type,
        },
        ..Default::default()
    };
    // r0 = verdict; exit
    let code = [u64::from(verdict) << 32 | 0xb7, 0x95].map(u64::to_le);
    let (licence, code) = (c"MIT".as_ptr(), code.as_ptr().cast());
    // SAFETY: `code` holds two instructions, the name may be null, and the options state their size.
    let program =
        unsafe { sys::bpf_prog_load(kind, ptr::null(), licence, code, 2, &mut load_options) };
    let program = owned(program)?;
    let options = (&raw const link_options).expose_provenance();
    let link = || {
        let options = ptr::with_exposed_provenance(options);
        // SAFETY: the options outlive the call, and state their size.
        unsafe { sys::bpf_link_create(program.as_raw_fd(), device as i32, attach_type, options) }
    };
    namespace.enter(|| Ok(owned(link()))).unwrap()
}

fn owned(result: i32) -> Option<OwnedFd> {
    // SAFETY: libbpf returns an error, or a descriptor that nothing else owns.
    (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result) })
}

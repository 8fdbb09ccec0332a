#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use aya::util::KernelVersion;
use libbpf_rs::libbpf_sys::{
    BPF_PROG_TYPE_SCHED_CLS, BPF_TCX_EGRESS, BPF_TCX_INGRESS, bpf_link_create, bpf_prog_load,
};
use tightwire_linux::firewall::Place::*;

use crate::host::*;

/// `r0 = 0; exit`
const PASS: [u64; 2] = [0xb7_u64.to_le(), 0x95_u64.to_le()];

fn owned(result: i32) -> Option<OwnedFd> {
    // SAFETY: libbpf returns an error, or a descriptor that nothing else owns.
    (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result) })
}

fn attach(host: &Host, device: u32, hook: u32) -> Option<OwnedFd> {
    let (kind, licence, code) = (
        BPF_PROG_TYPE_SCHED_CLS,
        c"MIT".as_ptr(),
        PASS.as_ptr().cast(),
    );
    // SAFETY: `code` holds two instructions, and the name and the options may be null.
    let program = unsafe { bpf_prog_load(kind, ptr::null(), licence, code, 2, ptr::null_mut()) };
    let program = owned(program).unwrap();
    // SAFETY: the options may be null.
    let link =
        || unsafe { bpf_link_create(program.as_raw_fd(), device.cast_signed(), hook, ptr::null()) };
    host.namespace.enter(|| Ok(owned(link()))).unwrap()
}

#[test]
fn programs_are_followed_where_the_kernel_has_tcx() {
    let host = Host::new();
    let (expect, lan, wan) = (host.follow(), host.index("lan0"), host.index("wan0"));
    let ingress = attach(&host, lan, BPF_TCX_INGRESS);
    let egress = attach(&host, wan, BPF_TCX_EGRESS);
    if KernelVersion::current().unwrap() < KernelVersion::new(6, 6, 0) {
        assert!(ingress.is_none() && egress.is_none());
        return assert_eq!(host.survey(), []);
    }
    let both = [
        obstacle(Ingress(lan), "a tcx program on lan0"),
        obstacle(Egress(wan), "a tcx program on wan0"),
    ];
    expect(&both);
    drop(ingress);
    expect(&both[1..]);
}

//! Finds BPF programs on a device's tcx hooks, which exist since Linux 6.6.

#![allow(unsafe_code)]

use std::io;

use libbpf_rs::libbpf_sys::{
    BPF_TCX_EGRESS, BPF_TCX_INGRESS, bpf_attach_type, bpf_prog_query_opts,
};

use super::devices::DeviceNames;
use super::{FilterHook, Place};

pub(super) fn scan(devices: &DeviceNames) -> io::Result<Vec<FilterHook>> {
    let mut found = Vec::new();
    for (&index, name) in devices {
        for (hook, place) in [
            (BPF_TCX_INGRESS, Place::Ingress(index)),
            (BPF_TCX_EGRESS, Place::Egress(index)),
        ] {
            match count_programs(index, hook) {
                // The device has just gone, or an early version of tcx reports an unused hook.
                Ok(0) | Err(libc::ENODEV | libc::ENOENT) => {}
                Ok(_) => found.push(FilterHook::new(place, format!("a tcx program on {name}"))),
                // The kernel has no tcx.
                Err(libc::EINVAL | libc::ENOSYS) => return Ok(found),
                Err(code) => return Err(io::Error::from_raw_os_error(code)),
            }
        }
    }
    Ok(found)
}

/// Calls libbpf, because aya's query also opens each program, which takes `CAP_SYS_ADMIN`.
fn count_programs(device: u32, hook: bpf_attach_type) -> Result<u32, i32> {
    let mut query = bpf_prog_query_opts {
        sz: size_of::<bpf_prog_query_opts>() as _,
        ..Default::default()
    };
    // SAFETY: `query` outlives the call and states its own size. Its pointers are null, so the
    // kernel only counts.
    match unsafe { bpf_prog_query_opts(device.cast_signed(), hook, &mut query) } {
        // SAFETY: the union's two members are names for one integer.
        0.. => Ok(unsafe { query.__bindgen_anon_1.count }),
        negated => Err(-negated),
    }
}

//! The two things that aya does not offer safely.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libbpf_rs::libbpf_sys::{BPF_XDP, XDP_FLAGS_DRV_MODE, bpf_link_create, bpf_link_create_opts};

/// Attaches `program` in the driver, for as long as the returned descriptor is open.
///
/// aya's own call answers EINVAL by attaching over netlink. That would outlive the process and
/// replace another program.
pub(crate) fn create_native_link(program: BorrowedFd, ifindex: u32) -> io::Result<OwnedFd> {
    let options = bpf_link_create_opts {
        sz: size_of::<bpf_link_create_opts>() as _,
        flags: XDP_FLAGS_DRV_MODE,
        ..Default::default()
    };
    // SAFETY: `options` outlives the call and states its own size.
    let result = unsafe {
        bpf_link_create(
            program.as_raw_fd(),
            ifindex.cast_signed(),
            BPF_XDP,
            &options,
        )
    };
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result));
    }
    // SAFETY: the kernel has just opened this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}

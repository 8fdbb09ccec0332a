//! The calls for which aya has no safe form, made through libbpf.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libbpf_rs::libbpf_sys::{
    BPF_XDP, XDP_FLAGS_DRV_MODE, bpf_link_create, bpf_link_create_opts, bpf_link_detach,
    bpf_link_update, bpf_prog_test_run_opts, bpf_test_run_opts,
};

/// Attaches `program` in the driver, for as long as the returned descriptor is open.
///
/// On EINVAL, aya falls back to attaching over netlink. Such an attachment would outlive the
/// process, and would replace another program.
pub(crate) fn create_native_link(program: BorrowedFd, ifindex: u32) -> io::Result<OwnedFd> {
    let options = bpf_link_create_opts {
        sz: size_of::<bpf_link_create_opts>() as _,
        flags: XDP_FLAGS_DRV_MODE,
        ..Default::default()
    };
    let (program, ifindex) = (program.as_raw_fd(), ifindex.cast_signed());
    // SAFETY: `options` outlives the call and states its own size.
    let link = checked(unsafe { bpf_link_create(program, ifindex, BPF_XDP, &options) })?;
    // SAFETY: the kernel has just opened this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Runs `program` on one frame `repeat` times. Returns the last action and the mean nanoseconds.
pub(super) fn test_run(program: BorrowedFd, frame: &[u8], repeat: u32) -> io::Result<(u32, u32)> {
    let mut options = bpf_test_run_opts {
        sz: size_of::<bpf_test_run_opts>() as _,
        data_in: frame.as_ptr().cast(),
        data_size_in: frame.len() as _,
        repeat: repeat.cast_signed(),
        ..Default::default()
    };
    // SAFETY: `options` states its own size, and its only pointer is to the frame, which is read.
    checked(unsafe { bpf_prog_test_run_opts(program.as_raw_fd(), &raw mut options) })?;
    Ok((options.retval, options.duration))
}

/// Replaces the link's program atomically. Unlike attaching, that makes no driver reset its NIC.
pub(crate) fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the options may be null, and the call only reads the two descriptors.
    checked(unsafe { bpf_link_update(link.as_raw_fd(), program.as_raw_fd(), std::ptr::null()) })?;
    Ok(())
}

/// Detaches the link's program now, even if another descriptor keeps the link open.
pub(crate) fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call only reads the descriptor.
    checked(unsafe { bpf_link_detach(link.as_raw_fd()) })?;
    Ok(())
}

/// Libbpf reports a failure as a negative errno.
fn checked(result: i32) -> io::Result<i32> {
    match result {
        ..0 => Err(io::Error::from_raw_os_error(-result)),
        _ => Ok(result),
    }
}

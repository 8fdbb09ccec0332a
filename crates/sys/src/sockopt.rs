//! Socket options that neither rustix nor socket2 wraps.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::AsRawFd;

use crate::error::check;

pub fn set<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of::<T>() as _);
    // SAFETY: the kernel reads at most `len` bytes of `value`, and checks any pointer in them.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) }).map(drop)
}

/// Reads the option's first `N` words.
pub fn get<const N: usize>(
    socket: &impl AsRawFd,
    level: c_int,
    name: c_int,
) -> io::Result<[u32; N]> {
    let (mut value, mut len) = ([0u32; N], size_of::<[u32; N]>() as libc::socklen_t);
    let fd = socket.as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    check(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

/// Sets both buffer sizes: beyond `rmem_max` and `wmem_max` if privileged, and else up to them.
pub fn set_buffers(socket: &impl AsRawFd, bytes: c_int) -> io::Result<()> {
    let options = [
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    ];
    options.into_iter().try_for_each(|(forced, limited)| {
        set(socket, libc::SOL_SOCKET, forced, bytes)
            .or_else(|_| set(socket, libc::SOL_SOCKET, limited, bytes))
    })
}

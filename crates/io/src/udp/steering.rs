//! The `SO_REUSEPORT` filter: data messages go to the lanes, and all else to the control thread.

use std::io;

use libc::{BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_H, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD};
use libc::{BPF_MISC, BPF_MOD, BPF_MUL, BPF_RET, BPF_RSH, BPF_TAX, BPF_W, BPF_X};
use socket2::Socket;
use tightwire_sys::sockopt;

/// The type and reserved bytes of a data message, as classic BPF loads them.
const DATA_MESSAGE: u32 = 0x0400_0000;
/// 2³² over the golden ratio, which spreads neighbouring numbers.
const MIXER: u32 = 0x9e37_79b1;

/// The sender's address and port choose the lane, not its session, so a rekey reorders nothing.
pub fn attach(first: &Socket, is_ipv4: bool, readers: usize) -> io::Result<()> {
    let (address_end, port) = if is_ipv4 { (12, 20) } else { (20, 40) };
    let in_ip_packet = |offset: i32| (libc::SKF_NET_OFF + offset) as u32;
    let step = |code: u32, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    };
    // The filter returns a socket's index in the order of binding. A datagram that is too short for
    // a load gives zero.
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0),
        libc::sock_filter {
            jt: 1,
            ..step(BPF_JMP | BPF_JEQ | BPF_K, DATA_MESSAGE)
        },
        step(BPF_RET | BPF_K, 0),
        step(BPF_LD | BPF_W | BPF_ABS, in_ip_packet(address_end)),
        step(BPF_MISC | BPF_TAX, 0),
        step(BPF_LD | BPF_H | BPF_ABS, in_ip_packet(port)),
        step(BPF_ALU | BPF_ADD | BPF_X, 0),
        step(BPF_ALU | BPF_MUL | BPF_K, MIXER),
        step(BPF_ALU | BPF_RSH | BPF_K, 16),
        step(BPF_ALU | BPF_MOD | BPF_K, readers as u32),
        step(BPF_ALU | BPF_ADD | BPF_K, 1),
        step(BPF_RET | BPF_A, 0),
    ];
    let program = SockFprog {
        len: filter.len() as u16,
        padding: [0; _],
        filter: filter.as_mut_ptr(),
    };
    let option = libc::SO_ATTACH_REUSEPORT_CBPF;
    sockopt::set(first, libc::SOL_SOCKET, option, program)
}

/// Linux's `struct sock_fprog`. Its padding is a field, so that no uninitialised byte goes to the
/// kernel.
#[repr(C)]
struct SockFprog {
    len: u16,
    padding: [u8; size_of::<usize>() - size_of::<u16>()],
    filter: *mut libc::sock_filter,
}

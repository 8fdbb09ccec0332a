//! BPF programs on netfilter's hooks, for kernels that cannot [list their hooks](super::hook_list).
//!
//! Listing BPF links by system call takes `CAP_SYS_ADMIN`, and does not give a link's network
//! namespace. A BPF iterator over the links takes only the capabilities that the XDP program needs.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr;

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::{Func, MemberAttr, Struct};
use libbpf_rs::libbpf_sys::{self as sys, bpf_insn};

use super::FilterHook;
use crate::provision;

pub(super) const BPF_PROGRAM: &str = "a BPF program on a netfilter hook";

pub(super) struct BpfLinks {
    /// Reading the iterator yields the namespace cookie of each netfilter link.
    iterator: OwnedFd,
    own_cookie: [u8; 8],
}

/// Offsets in the running kernel's structures, in bytes.
struct Offsets {
    link_type: i16,
    link_net: i32,
    net_cookie: i32,
}

impl BpfLinks {
    /// Returns `None` if the kernel cannot have such programs, which need BTF and Linux 6.4.
    pub(super) fn open() -> io::Result<Option<Self>> {
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Ok(None);
        }
        let btf = Btf::from_vmlinux().map_err(io::Error::other)?;
        let Some(link_net) = offset(&btf, "bpf_nf_link", "net") else {
            return Ok(None);
        };
        let unknown = || io::Error::other("the kernel's BTF lacks a type");
        let offsets = Offsets {
            link_type: offset(&btf, "bpf_link", "type").ok_or_else(unknown)? as i16,
            link_net,
            net_cookie: offset(&btf, "net", "net_cookie").ok_or_else(unknown)?,
        };
        let target: Func = btf.type_by_name("bpf_iter_bpf_link").ok_or_else(unknown)?;
        let own_cookie = provision::namespace_cookie().map_err(io::Error::other)?;
        Ok(Some(Self {
            iterator: attach(&program(&offsets), target.type_id().into())?,
            own_cookie: own_cookie.to_ne_bytes(),
        }))
    }

    pub(super) fn scan(&self) -> io::Result<Vec<FilterHook>> {
        // SAFETY: the call takes only a descriptor.
        let run = owned(unsafe { sys::bpf_iter_create(self.iterator.as_raw_fd()) })?;
        let mut cookies = Vec::new();
        File::from(run).read_to_end(&mut cookies)?;
        let is_here = cookies.as_chunks().0.contains(&self.own_cookie);
        Ok(Vec::from_iter(
            is_here.then(|| FilterHook::everywhere(BPF_PROGRAM)),
        ))
    }
}

fn offset(btf: &Btf, structure: &str, member: &str) -> Option<i32> {
    let structure: Struct = btf.type_by_name(structure)?;
    let mut members = structure.iter();
    match members.find(|it| it.name == Some(member.as_ref()))?.attr {
        MemberAttr::Normal { offset: bits } => (bits / 8).try_into().ok(),
        MemberAttr::BitField { .. } => None,
    }
}

/// Assembles the iterator's program, because the offsets are known only at run time. In C:
///
/// ```c
/// if (ctx->link && ctx->link->type == BPF_LINK_TYPE_NETFILTER)
///     bpf_seq_write(ctx->meta->seq, &((struct bpf_nf_link *)ctx->link)->net->net_cookie, 8);
/// return 0;
/// ```
fn program(at: &Offsets) -> Vec<bpf_insn> {
    use sys::{BPF_ADD, BPF_ALU64, BPF_CALL, BPF_DW, BPF_EXIT, BPF_JEQ, BPF_JMP, BPF_JNE};
    use sys::{BPF_LDX, BPF_MEM, BPF_MOV, BPF_W, BPF_X};
    const FRAME_POINTER: u8 = 10;

    let instruction = |code: u32, to: u8, from: u8, off: i16, imm: i32| bpf_insn {
        code: code as u8,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(to, from),
        off,
        imm,
    };
    let load = |size, to, from, off| instruction(BPF_LDX | BPF_MEM | size, to, from, off, 0);
    let set = |to, value| instruction(BPF_ALU64 | BPF_MOV, to, 0, 0, value);
    let add = |to, value| instruction(BPF_ALU64 | BPF_ADD, to, 0, 0, value);
    let call = |helper: u32| instruction(BPF_JMP | BPF_CALL, 0, 0, 0, helper.cast_signed());
    let skip_if = |test, register, value, rest: &[bpf_insn]| {
        let jump = instruction(BPF_JMP | test, register, 0, rest.len() as i16, value);
        [&[jump], rest].concat()
    };
    // Passes the one word of stack as a pointer and a length, in `first` and the next register.
    let pass_word = |first: u8| {
        let copy = instruction(BPF_ALU64 | BPF_MOV | BPF_X, first, FRAME_POINTER, 0, 0);
        [copy, add(first, -8), set(first + 1, 8)]
    };
    // Reads the word at r3 + offset onto the stack, and into r3.
    let follow = |offset| {
        let read = call(sys::BPF_FUNC_probe_read_kernel);
        let fetch = load(BPF_DW, 3, FRAME_POINTER, -8);
        [&[add(3, offset)][..], &pass_word(1), &[read, fetch]].concat()
    };

    let write_cookie = [
        &follow(at.link_net)[..],
        &follow(at.net_cookie),
        &[load(BPF_DW, 1, 6, 0)],
        &pass_word(2),
        &[call(sys::BPF_FUNC_seq_write)],
    ];
    let netfilter = sys::BPF_LINK_TYPE_NETFILTER.cast_signed();
    let look_at_link = [
        &[load(BPF_W, 2, 3, at.link_type)][..],
        &skip_if(BPF_JNE, 2, netfilter, &write_cookie.concat()),
    ];
    [
        // r6 is `ctx->meta`, and r3 `ctx->link`.
        &[load(BPF_DW, 6, 1, 0), load(BPF_DW, 3, 1, 8)][..],
        &skip_if(BPF_JEQ, 3, 0, &look_at_link.concat()),
        &[set(0, 0), instruction(BPF_JMP | BPF_EXIT, 0, 0, 0, 0)],
    ]
    .concat()
}

/// Loads and attaches the iterator. `target` is the BTF id of the function that names its kind.
fn attach(code: &[bpf_insn], target: u32) -> io::Result<OwnedFd> {
    let mut options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as _,
        expected_attach_type: sys::BPF_TRACE_ITER,
        attach_btf_id: target,
        ..Default::default()
    };
    let (name, licence) = (c"tightwire_links", c"Dual MIT/GPL");
    // SAFETY: all pointers outlive the call, `code` has that length, and `options` states its size.
    let program = owned(unsafe {
        sys::bpf_prog_load(
            sys::BPF_PROG_TYPE_TRACING,
            name.as_ptr(),
            licence.as_ptr(),
            code.as_ptr(),
            code.len() as _,
            &mut options,
        )
    })?;
    // SAFETY: the options may be null.
    owned(unsafe { sys::bpf_link_create(program.as_raw_fd(), 0, sys::BPF_TRACE_ITER, ptr::null()) })
}

fn owned(result: i32) -> io::Result<OwnedFd> {
    match result {
        // SAFETY: libbpf has just opened the descriptor, and nothing else owns it.
        0.. => Ok(unsafe { OwnedFd::from_raw_fd(result) }),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}

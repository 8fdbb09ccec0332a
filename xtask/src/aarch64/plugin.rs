//! A plugin for qemu-user that counts or traces the instructions of a guest's thread.
//!
//! xtask compiles this file alone, as a shared library. The guest's side is
//! `crates/crypto/src/tests/qemu.rs`. The declarations follow `qemu-plugin.h` of QEMU 7.2.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

/// The guest's requests are system calls that Linux does not have.
const START_COUNTING: i64 = 0x7477_0000;
const START_TRACING: i64 = 0x7477_0001;
/// Writes the count and then the trace to the file descriptor in the first argument.
const STOP: i64 = 0x7477_0002;

const QEMU_PLUGIN_CB_NO_REGS: c_int = 0;
const QEMU_PLUGIN_MEM_RW: c_int = 3;

type Handle = *mut c_void;

unsafe extern "C" {
    fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, callback: extern "C" fn(u64, Handle));
    fn qemu_plugin_register_vcpu_syscall_cb(
        id: u64,
        callback: extern "C" fn(u64, c_uint, i64, u64, u64, u64, u64, u64, u64, u64, u64),
    );
    fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Handle,
        callback: extern "C" fn(c_uint, u64),
        flags: c_int,
        data: u64,
    );
    fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Handle,
        callback: extern "C" fn(c_uint, u32, u64, u64),
        flags: c_int,
        accesses: c_int,
        data: u64,
    );
    fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;
}

// qemu-user runs each thread of the guest on a thread of its own.
thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
    static TRACE: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(export_name = "qemu_plugin_version")]
static VERSION: c_int = 1;

#[unsafe(no_mangle)]
extern "C" fn qemu_plugin_install(id: u64, _: Handle, _: c_int, _: Handle) -> c_int {
    // SAFETY: the callbacks have the signatures that QEMU declares.
    unsafe {
        qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
        qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
    }
    0
}

extern "C" fn on_translation(_: u64, block: Handle) {
    let (flags, accesses) = (QEMU_PLUGIN_CB_NO_REGS, QEMU_PLUGIN_MEM_RW);
    // SAFETY: the block and its instructions are valid during this call.
    unsafe {
        for index in 0..qemu_plugin_tb_n_insns(block) {
            let instruction = qemu_plugin_tb_get_insn(block, index);
            let pc = qemu_plugin_insn_vaddr(instruction);
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, on_instruction, flags, pc);
            qemu_plugin_register_vcpu_mem_cb(instruction, on_access, flags, accesses, pc);
        }
    }
}

extern "C" fn on_instruction(_: c_uint, pc: u64) {
    COUNT.set(COUNT.get() + 1);
    record(pc, 0);
}

extern "C" fn on_access(_: c_uint, _: u32, address: u64, pc: u64) {
    record(pc, address);
}

fn record(pc: u64, address: u64) {
    if IS_TRACING.get() {
        TRACE.with_borrow_mut(|trace| trace.extend([pc, address]));
    }
}

#[rustfmt::skip]
extern "C" fn on_system_call(
    _: u64, _: c_uint, number: i64, fd: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64,
) {
    match number {
        START_COUNTING | START_TRACING => {
            COUNT.set(0);
            IS_TRACING.set(number == START_TRACING);
        }
        STOP => {
            IS_TRACING.set(false);
            let words = [COUNT.get()].into_iter().chain(TRACE.take());
            let answer = Vec::from_iter(words.flat_map(u64::to_le_bytes));
            // SAFETY: the guest shares QEMU's file descriptors, and keeps this one open.
            let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd as c_int) });
            file.write_all(&answer).expect("the guest's file is writable");
        }
        _ => {}
    }
}

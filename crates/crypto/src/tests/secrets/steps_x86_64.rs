//! Records the steps of an x86-64 CPU, with its trap flag.

use std::arch::asm;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::{mem, ptr, slice};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

const TRAP_FLAG: u64 = 0x100;
const LONGEST_INSTRUCTION: usize = 15;
/// In the order of Linux's signal context.
const REGISTERS: [Register; 17] = {
    use Register::*;
    [
        R8, R9, R10, R11, R12, R13, R14, R15, RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP,
    ]
};

/// The registers before one instruction.
type Snapshot = [i64; REGISTERS.len()];

static SNAPSHOTS: Mutex<Vec<Snapshot>> = Mutex::new(Vec::new());

extern "C" fn note_step(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: that is what Linux passes to a handler with SA_SIGINFO.
    let registers = unsafe { (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    // The traced code holds neither this lock nor the allocator's.
    SNAPSHOTS.lock().unwrap().extend(registers.first_chunk());
}

/// The steps that `action` takes.
pub(super) fn steps(action: &mut dyn FnMut()) -> Vec<Step> {
    single_step(action);
    let (mut snapshots, mut decoded) = (SNAPSHOTS.lock().unwrap(), HashMap::new());
    (snapshots.drain(..).map(|it| Step::of(&it, &mut decoded))).collect()
}

#[inline(never)]
fn single_step(action: &mut dyn FnMut()) {
    // SAFETY: zeros are an empty mask, and the handler has the signature for these flags. The trap
    // flag raises that signal after each instruction, on this thread, and does nothing else.
    unsafe {
        let mut handler: libc::sigaction = mem::zeroed();
        handler.sa_sigaction = note_step as *const () as usize;
        handler.sa_flags = libc::SA_SIGINFO;
        assert_eq!(libc::sigaction(libc::SIGTRAP, &handler, ptr::null_mut()), 0);
        asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
        action();
        asm!("pushfq", "xor qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
    }
}

/// The properties of one executed instruction that affect timing.
#[derive(PartialEq)]
pub(super) struct Step {
    pub(super) pc: u64,
    stack: u64,
    /// For each operand; zero unless it is in memory.
    addresses: [u64; 5],
}

impl Step {
    fn of(snapshot: &Snapshot, decoded: &mut HashMap<u64, Instruction>) -> Step {
        let [.., stack, rip] = snapshot.map(|value| value as u64);
        let instruction = decoded.entry(rip).or_insert_with(|| decode(rip));
        let value = |register, _, _| match REGISTERS.iter().position(|it| *it == register) {
            Some(index) => Some(snapshot[index] as u64),
            None => (Register::ES..=Register::GS)
                .contains(&register)
                .then_some(0),
        };
        let mut addresses = [0; _];
        if !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop) {
            for (operand, address) in (0..instruction.op_count()).zip(&mut addresses) {
                *address = (instruction.virtual_address(operand, 0, value))
                    .expect("an address comes from a vector, which is not traced");
            }
        }
        Step {
            pc: rip,
            stack,
            addresses,
        }
    }
}

fn decode(rip: u64) -> Instruction {
    let start = ptr::with_exposed_provenance(rip as usize);
    // SAFETY: the CPU has just run this code, and read-only data follows the code of each object.
    let bytes = unsafe { slice::from_raw_parts(start, LONGEST_INSTRUCTION) };
    let instruction = Decoder::with_ip(64, bytes, rip, DecoderOptions::NONE).decode();
    assert!(!instruction.is_invalid(), "cannot decode {bytes:02x?}");
    instruction
}

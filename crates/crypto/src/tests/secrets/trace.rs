//! Runs the cipher one instruction at a time, under different secrets. The instructions must be the
//! same, and so must the addresses that they touch.
//!
//! This proves less than memcheck, since it sees only the secrets that it tries. But it runs on the
//! CPU itself, and Valgrind does not know AVX-512.

use std::arch::asm;
use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;
use std::{mem, ptr, slice};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

use super::*;
use crate::Backend;
use crate::tests::testable_backends;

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
struct Step {
    rip: u64,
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
            rip,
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

/// Seals, calls `between`, and opens.
#[inline(never)]
fn trace(secret: u64, work: &mut Work, cipher: &mut Cipher, between: Leak) -> Vec<Step> {
    match secret {
        0 => work.set_secrets(|bytes| bytes.fill(0)),
        1 => work.set_secrets(|bytes| bytes.fill(0xff)),
        _ => work.set_secrets(random(secret)),
    }
    single_step(&mut || {
        work.seal(cipher);
        between(work);
    });
    // aws-lc-rs logs failures in a ring, at changing addresses. Only memcheck tests its forgeries.
    let expected = match cipher.backend() {
        Backend::Portable => work.all(),
        _ => work.forge(&mut StdRng::seed_from_u64(secret)),
    };
    let mut authentic = 0;
    single_step(&mut || authentic = work.open(cipher));
    assert_eq!(authentic, expected);
    let (mut snapshots, mut decoded) = (SNAPSHOTS.lock().unwrap(), HashMap::new());
    (snapshots.drain(..).map(|it| Step::of(&it, &mut decoded))).collect()
}

struct Difference {
    kind: &'static str,
    /// The address of the instruction that causes the difference.
    rip: u64,
}

impl Difference {
    /// Both traces end in the same instruction, so neither is a prefix of the other.
    fn between(ours: &[Step], theirs: &[Step]) -> Option<Self> {
        let at = ours.iter().zip(theirs).position(|(a, b)| a != b)?;
        let (kind, rip) = match ours[at].rip == theirs[at].rip {
            true => ("address", ours[at].rip),
            false => ("branch", ours[at - 1].rip),
        };
        Some(Self { kind, rip })
    }
}

/// The file and the offset, as `addr2line` takes them.
fn locate(rip: u64) -> String {
    // SAFETY: zeros are null pointers. The code at `place` is loaded, so the call names its file.
    unsafe {
        let mut file: libc::Dl_info = mem::zeroed();
        assert_ne!(libc::dladdr(rip as *const c_void, &mut file), 0);
        let offset = rip - file.dli_fbase as u64;
        format!("{:?} {offset:#x}", CStr::from_ptr(file.dli_fname))
    }
}

/// The number of steps, or where the traces first differ.
fn compare(mut work: Work, cipher: &mut Cipher, between: Leak) -> Result<usize, Difference> {
    // The first calls run any lazy initialisation.
    work.seal(cipher);
    black_box(work.open(cipher));
    let mut first = None;
    for secret in 0..secrets() {
        let theirs = trace(secret, &mut work, cipher, between);
        let Some(ours): &Option<Vec<Step>> = &first else {
            first = Some(theirs);
            continue;
        };
        Difference::between(ours, &theirs).map_or(Ok(()), Err)?;
    }
    Ok(first.map_or(0, |steps| steps.len()))
}

/// Release builds, which users run, are checked with more secrets.
fn secrets() -> u64 {
    if cfg!(debug_assertions) { 3 } else { 16 }
}

#[test]
#[ignore = "slow in an emulator"]
fn other_secrets_take_the_same_steps() {
    for backend in testable_backends() {
        let cipher = Cipher::forcing_kernels(backend).or(Cipher::with_backend(backend));
        let cipher = &mut cipher.unwrap();
        for (kind, leak) in LEAKS {
            let found = compare(Work::new(1, [1]), cipher, leak).map_err(|it| it.kind);
            assert_eq!(found, Err(kind), "{backend}: a planted leak is missed");
        }
        // Every length of a last block, and groups that are full, ragged and long.
        let batches = [Work::new(3, 1..), Work::new(1, [1420, 200, 129, 64, 0])];
        let steps = batches.map(|work| match compare(work, cipher, |_| {}) {
            Ok(steps) => steps,
            Err(it) => panic!("{backend}: a leak by {} in {}", it.kind, locate(it.rip)),
        });
        let (steps, secrets) = (steps.iter().sum::<usize>(), secrets());
        println!("{backend}: the same {steps} steps under {secrets} secrets");
    }
}

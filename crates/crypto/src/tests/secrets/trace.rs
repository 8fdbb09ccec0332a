//! Runs the cipher one instruction at a time, under different secrets. The instructions must be the
//! same, and so must the addresses that they touch.
//!
//! This proves less than memcheck, since it sees only the secrets that it tries. But on x86-64 it runs
//! on the CPU itself, and Valgrind does not know AVX-512.

use std::ffi::{CStr, c_void};
use std::mem;

use super::steps::{Step, steps};
use super::*;
use crate::Backend;
use crate::tests::testable_backends;

/// Seals, calls `between`, and opens.
#[inline(never)]
fn trace(secret: u64, work: &mut Work, cipher: &mut Cipher, between: Leak) -> Vec<Step> {
    match secret {
        0 => work.set_secrets(|bytes| bytes.fill(0)),
        1 => work.set_secrets(|bytes| bytes.fill(0xff)),
        _ => work.set_secrets(random(secret)),
    }
    let mut taken = steps(&mut || {
        work.seal(cipher);
        between(work);
    });
    // aws-lc-rs logs failures in a ring, at changing addresses. Only memcheck tests its forgeries.
    let expected = match cipher.backend() {
        Backend::Portable => work.all(),
        _ => work.forge(&mut StdRng::seed_from_u64(secret)),
    };
    let mut authentic = 0;
    taken.extend(steps(&mut || authentic = work.open(cipher)));
    assert_eq!(authentic, expected);
    taken
}

struct Difference {
    kind: &'static str,
    /// The address of the instruction that causes the difference.
    pc: u64,
}

impl Difference {
    /// Both traces end in the same instruction, so neither is a prefix of the other.
    fn between(ours: &[Step], theirs: &[Step]) -> Option<Self> {
        let at = ours.iter().zip(theirs).position(|(a, b)| a != b)?;
        let (kind, pc) = match ours[at].pc == theirs[at].pc {
            true => ("address", ours[at].pc),
            false => ("branch", ours[at - 1].pc),
        };
        Some(Self { kind, pc })
    }
}

/// The file and the offset, as `addr2line` takes them.
fn locate(pc: u64) -> String {
    // SAFETY: zeros are null pointers. The code at `place` is loaded, so the call names its file.
    unsafe {
        let mut file: libc::Dl_info = mem::zeroed();
        assert_ne!(libc::dladdr(pc as *const c_void, &mut file), 0);
        let offset = pc - file.dli_fbase as u64;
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
        // Every length of a last block, and groups that are full, ragged, long and in lockstep.
        let batches = [
            Work::new(3, 1..),
            Work::new(1, [1420, 200, 129, 64, 0]),
            Work::new(2, 305..321),
        ];
        let steps = batches.map(|work| match compare(work, cipher, |_| {}) {
            Ok(steps) => steps,
            Err(it) => panic!("{backend}: a leak by {} in {}", it.kind, locate(it.pc)),
        });
        let (steps, secrets) = (steps.iter().sum::<usize>(), secrets());
        println!("{backend}: the same {steps} steps under {secrets} secrets");
    }
}

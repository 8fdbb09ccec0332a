//! Valgrind's memcheck reports each branch and address that depends on undefined memory. So secrets
//! are marked undefined, and the reports are counted.

use std::arch::asm;

use super::*;
use crate::tests::ciphers;

/// From valgrind.h and memcheck.h.
const COUNT_ERRORS: usize = 0x1201;
const MAKE_MEM_UNDEFINED: usize = 0x4d43_0001;

/// Makes a Valgrind client request. Returns zero when not run under Valgrind.
fn client_request(request: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to two full turns, so to a CPU all this does nothing. Valgrind
    // recognises it, reads the request and answers in the register of `answer`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &request,
            inout("rdx") answer,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ror x12, x12, 3", "ror x12, x12, 13", "ror x12, x12, 51", "ror x12, x12, 61",
            "orr x10, x10, x10",
            in("x4") &request,
            inout("x3") answer,
            options(nostack),
        );
    }
    answer
}

fn reports_during(action: impl FnOnce()) -> usize {
    let so_far = || client_request([COUNT_ERRORS, 0, 0, 0, 0, 0]);
    let before = so_far();
    action();
    so_far() - before
}

fn with_marked_secrets(mut work: Work) -> Work {
    let mut fill = random(1);
    work.set_secrets(|bytes| {
        fill(bytes);
        let address = bytes.as_mut_ptr().expose_provenance();
        client_request([MAKE_MEM_UNDEFINED, address, bytes.len(), 0, 0, 0]);
    });
    work
}

/// Every length of a frame, and every size of a batch, under one key and many.
fn batches() -> impl Iterator<Item = Work> {
    let lengths = (0..2048)
        .step_by(MAX_BATCH)
        .map(|first| Work::new(1 + first % 3, first..));
    let sizes = (1..=MAX_BATCH).map(|size| Work::new(1 + size % 2 * 4, (0..size).map(|i| i * 5)));
    lengths.chain(sizes).chain([Work::new(2, [65535, 9000, 0])])
}

#[test]
#[ignore = "needs Valgrind"]
fn only_a_tags_verdict_depends_on_secrets() {
    let mut rng = StdRng::seed_from_u64(2);
    for cipher in &mut ciphers() {
        let backend = cipher.backend();
        for (kind, leak) in LEAKS {
            let mut work = with_marked_secrets(Work::new(1, [48; 8]));
            work.seal(cipher);
            assert!(
                reports_during(|| leak(&work)) > 0,
                "{backend}: a leak by {kind} is missed"
            );
        }
        let mut packets = 0;
        for mut work in batches().map(with_marked_secrets) {
            let (count, first) = (work.packets.len(), work.packets[0].plain.len());
            let batch = format!("{backend}, {count} packets from {first} bytes");
            assert_eq!(reports_during(|| work.seal(cipher)), 0, "sealing: {batch}");
            let (expected, mut authentic) = (work.forge(&mut rng), 0);
            // Each tag comparison causes one report. An early exit would cause more.
            let reports = reports_during(|| authentic = work.open(cipher));
            assert_eq!((reports, authentic), (count, expected), "opening: {batch}");
            packets += count;
        }
        println!("{backend}: {packets} packets, no report but for their verdicts");
    }
}

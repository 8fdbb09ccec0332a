//! ChaCha20's double round for AVX2, in assembly.
//!
//! The state has sixteen words and a rotation needs a scratch register, but AVX2 has only sixteen
//! registers. Here words 8 and 11 share one: in the order below, each is needed twice in a row. That
//! costs two stores in a double round, where LLVM's allocation has seven moves.

use std::arch::asm;
use std::arch::x86_64::__m256i;

use super::words::ROTATIONS;
use crate::simd::chacha::State;

/// One add-XOR-rotate step of two quarter rounds. The operands are numbers of registers: the sum,
/// the addend and the rotated word. `$from` is the sum's old value.
macro_rules! steps {
    ($bits:tt: $([$sum:tt = $from:expr, $addend:tt, $rotated:tt])+) => {
        concat!(
            $("vpaddd ymm", $sum, ", ymm", $addend, ", ", $from, "\n",)+
            $("vpxor ymm", $rotated, ", ymm", $rotated, ", ymm", $sum, "\n",)+
            $(rotate!($rotated, $bits),)+
        )
    };
}

macro_rules! rotate {
    ($x:tt, 16) => {
        concat!("vpshufb ymm", $x, ", ymm", $x, ", [{rotations} + 64]\n")
    };
    ($x:tt, 8) => {
        concat!("vpshufb ymm", $x, ", ymm", $x, ", [{rotations} + 32]\n")
    };
    ($x:tt, $bits:tt) => {
        concat!(
            concat!("vpsrld ymm11, ymm", $x, ", 32 - ", $bits, "\n"),
            concat!("vpslld ymm", $x, ", ymm", $x, ", ", $bits, "\n"),
            concat!("vpor ymm", $x, ", ymm", $x, ", ymm11\n"),
        )
    };
}

/// Two quarter rounds, each with its four registers and the place of its third word.
macro_rules! quarter_rounds {
    ($([$a:tt, $b:tt, $c:tt = $from:expr, $d:tt]),+) => {
        concat!(
            steps!(16: $([$a = concat!("ymm", $a), $b, $d])+),
            steps!(12: $([$c = $from, $d, $b])+),
            steps!(8: $([$a = concat!("ymm", $a), $b, $d])+),
            steps!(7: $([$c = concat!("ymm", $c), $d, $b])+),
        )
    };
}

/// `count` is not zero.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn double_rounds(x: &mut State<__m256i>, count: usize) {
    // Word 8 starts and ends in its register, and word 11 in the second of these places.
    let mut parked = [x[8], x[11]];
    // SAFETY: the instructions read the two shuffles, and access only `parked` and their operands.
    unsafe {
        asm!(
            "2:",
            quarter_rounds!([0, 4, 8 = "ymm8", 12], [1, 5, 9 = "ymm9", 13]),
            "vmovdqa [{parked}], ymm8",
            quarter_rounds!([2, 6, 10 = "ymm10", 14], [3, 7, 8 = "[{parked} + 32]", 15]),
            quarter_rounds!([0, 5, 10 = "ymm10", 15], [1, 6, 8 = "ymm8", 12]),
            "vmovdqa [{parked} + 32], ymm8",
            quarter_rounds!([2, 7, 8 = "[{parked}]", 13], [3, 4, 9 = "ymm9", 14]),
            "dec {count}",
            "jnz 2b",
            count = inout(reg) count => _,
            parked = in(reg) &raw mut parked,
            rotations = in(reg) &raw const ROTATIONS,
            inout("ymm0") x[0],
            inout("ymm1") x[1],
            inout("ymm2") x[2],
            inout("ymm3") x[3],
            inout("ymm4") x[4],
            inout("ymm5") x[5],
            inout("ymm6") x[6],
            inout("ymm7") x[7],
            inout("ymm8") x[8],
            inout("ymm9") x[9],
            inout("ymm10") x[10],
            out("ymm11") _,
            inout("ymm12") x[12],
            inout("ymm13") x[13],
            inout("ymm14") x[14],
            inout("ymm15") x[15],
            options(nostack),
        );
    }
    x[11] = parked[1];
}

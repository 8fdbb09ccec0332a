//! The TCP header: what window tracking reads, and MSS clamping.

use crate::checksum::Sum;

pub(crate) const HEADER_LEN: usize = 20;
pub(crate) const CHECKSUM: usize = 16;
const TCPOPT_EOL: u8 = 0;
const TCPOPT_NOP: u8 = 1;
const MSS_OPTION: [u8; 2] = [2, 4];

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const URG: u8 = 0x20;
pub const ECE: u8 = 0x40;
pub const CWR: u8 = 0x80;

/// Whether an offloaded flow's segment with these flags may take the fast path. The firewall's rules
/// are judged for exactly these flags.
#[inline(always)]
pub fn is_offloadable(flags: u8) -> bool {
    flags == RST || matches!((flags & !(PSH | ECE | CWR)) ^ ACK, 0 | FIN | RST)
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub seq: u32,
    pub ack: u32,
    /// The bytes of data.
    pub len: u32,
    /// As in the header: not yet scaled.
    pub window: u16,
    pub flags: u8,
}

impl Segment {
    #[inline(always)]
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let header = bytes.first_chunk::<HEADER_LEN>()?;
        let (words, _) = header.as_chunks();
        let header_len = usize::from(header[12] >> 4) * 4;
        let len = bytes.len().checked_sub(header_len)?;
        (header_len >= HEADER_LEN).then(|| Self {
            seq: u32::from_be_bytes(words[1]),
            ack: u32::from_be_bytes(words[2]),
            len: len as u32,
            window: u16::from_be_bytes([header[14], header[15]]),
            flags: header[13],
        })
    }
}

/// Lowers the MSS of a SYN to `limit`. A wrong checksum stays wrong.
pub(crate) fn clamp_mss(segment: &mut [u8], limit: u16) {
    let Some(at) = find_mss(segment) else {
        return;
    };
    let old = u16::from_be_bytes([segment[at], segment[at + 1]]);
    if old <= limit {
        return;
    }
    segment[at..at + 2].copy_from_slice(&limit.to_be_bytes());
    // Options need not be aligned, and at an odd offset a value counts with its bytes swapped.
    let term = |value: u16| Sum::word(value.rotate_left(8 * (at % 2) as u32));
    let checksum = u16::from_be_bytes([segment[CHECKSUM], segment[CHECKSUM + 1]]);
    let sum = Sum::word(!checksum) + term(!old) + term(limit);
    segment[CHECKSUM..CHECKSUM + 2].copy_from_slice(&sum.checksum());
}

/// The offset of a SYN's MSS value. Both of its bytes lie within the segment.
fn find_mss(segment: &[u8]) -> Option<usize> {
    let fixed = segment.first_chunk::<HEADER_LEN>()?;
    if fixed[13] & SYN == 0 {
        return None;
    }
    let header = segment.get(..usize::from(fixed[12] >> 4) * 4)?;
    let mut at = HEADER_LEN;
    loop {
        at += match *header.get(at..)? {
            [kind, len, _, _, ..] if [kind, len] == MSS_OPTION => return Some(at + 2),
            [TCPOPT_NOP, ..] => 1,
            [kind, len @ 2..=u8::MAX, ..] if kind != TCPOPT_EOL => len.into(),
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Builds a segment whose checksum is right if the pseudo-header sums to zero.
    fn segment(flags: u8, options: &[u8]) -> Vec<u8> {
        let mut bytes = [&[0x5a; HEADER_LEN], options, b"\x02\x04\xff\xffdata"].concat();
        (bytes[12], bytes[13]) = (((HEADER_LEN + options.len()) as u8 / 4) << 4, flags);
        bytes[CHECKSUM..CHECKSUM + 2].fill(0);
        let checksum = Sum::of(&bytes).checksum();
        bytes[CHECKSUM..CHECKSUM + 2].copy_from_slice(&checksum);
        bytes
    }

    fn clamped(mut segment: Vec<u8>) -> Vec<u8> {
        clamp_mss(&mut segment, 1380);
        segment
    }

    #[test]
    fn a_larger_mss_is_lowered_wherever_it_stands() {
        let surroundings: [(&[u8], &[u8]); 3] =
            [(&[], &[]), (&[1], &[1, 1, 0]), (&[3, 3, 7, 4, 2], &[0; 3])];
        for (before, after) in surroundings {
            for flags in [SYN, SYN | 0x10] {
                let with = |mss: u16| {
                    segment(
                        flags,
                        &[before, &MSS_OPTION, &mss.to_be_bytes(), after].concat(),
                    )
                };
                for (mss, expected) in [(1200, 1200), (1380, 1380), (1381, 1380), (65535, 1380)] {
                    assert_eq!(clamped(with(mss)), with(expected));
                }
            }
        }
    }

    #[test]
    fn what_only_looks_like_the_option_is_left_alone() {
        let cases: [(u8, &[u8]); 6] = [
            (0x10, &[2, 4, 9, 9]),
            (SYN, &[]),
            (SYN, &[0, 2, 2, 4, 9, 9, 0, 0]),
            (SYN, &[8, 6, 2, 4, 9, 9, 1, 1]),
            (SYN, &[8, 0, 2, 4, 9, 9, 1, 1]),
            (SYN, &[1, 1, 2, 4]),
        ];
        for (flags, options) in cases {
            assert_eq!(clamped(segment(flags, options)), segment(flags, options));
        }
    }

    #[test]
    fn any_bytes_keep_their_sum() {
        let mut random = StdRng::seed_from_u64(4);
        let mut changed = 0;
        for _ in 0..20_000 {
            let mut bytes = vec![0; random.random_range(0..64)];
            random.fill_bytes(&mut bytes);
            let options = bytes.iter_mut().skip(HEADER_LEN);
            options.for_each(|byte| *byte = [1, 2, 4, 200][usize::from(*byte % 4)]);
            let after = clamped(bytes.clone());
            assert_eq!(Sum::of(&after).folded(), Sum::of(&bytes).folded());
            changed += u32::from(after != bytes);
        }
        assert!(changed > 20, "{changed}");
    }
}

//! Both ends of a TCP connection, which send plausible segments and repeat those that are lost.

use std::collections::VecDeque;

use super::random::Random;
use super::wire::words;

const FIN: u16 = 0x01;
const SYN: u16 = 0x02;
const RST: u16 = 0x04;
const PSH: u16 = 0x08;
const ACK: u16 = 0x10;
const URG: u16 = 0x20;
const ECE: u16 = 0x40;
const CWR: u16 = 0x80;

/// Each window scale with a window. Every window holds [`MAX_IN_FLIGHT`] and a few segments more.
const WINDOWS: [(u8, u16); 4] = [(0, 20_000), (0, 65_535), (7, 502), (14, 40)];
const MAX_IN_FLIGHT: u32 = 8000;
/// A distance in sequence numbers that is far beyond each of [`WINDOWS`].
const FAR: u32 = 1 << 29;

/// The sender, which is 0 for the client and 1 for the server, and the flags.
type Step = (usize, u16);

const OPENING: [Step; 3] = [(0, SYN), (1, SYN | ACK), (0, ACK)];
/// Either side may take the part of side 0. The last connection falls silent, as after a crash.
const CLOSINGS: [&[Step]; 5] = [
    &[(0, FIN | ACK), (1, FIN | ACK), (0, ACK)],
    &[(0, FIN | ACK), (1, ACK), (1, ACK), (1, FIN | ACK), (0, ACK)],
    &[(0, RST | ACK)],
    &[(0, RST), (1, ACK)],
    &[],
];

type Change = fn(&mut Segment);

/// Real connections have these segments too.
const UNUSUAL: &[(&str, Change)] = &[
    ("retransmission", |it| {
        it.sequence = it.sequence.wrapping_sub(it.length as u32)
    }),
    ("segment after a gap", |it| {
        it.sequence = it.sequence.wrapping_add(1000)
    }),
    ("keepalive", |it| {
        (it.sequence, it.length) = (it.sequence.wrapping_sub(1), 0)
    }),
    ("old acknowledgement", |it| {
        it.acknowledgement = it.acknowledgement.wrapping_sub(1)
    }),
    ("zero window", |it| it.window = 0),
    ("urgent data", |it| it.flags |= URG),
    ("congestion flags", |it| it.flags |= ECE | CWR),
];

/// Only a third party that guesses would send these segments.
const INVALID: &[(&str, Change)] = &[
    ("far ahead of the window", |it| {
        it.sequence = it.sequence.wrapping_add(FAR)
    }),
    ("far behind the window", |it| {
        it.sequence = it.sequence.wrapping_sub(FAR)
    }),
    ("acknowledges far too much", |it| {
        it.acknowledgement = it.acknowledgement.wrapping_add(FAR)
    }),
    ("guessed reset", |it| {
        (it.flags, it.sequence, it.length) = (RST, it.sequence.wrapping_add(FAR), 0)
    }),
    ("no flags", |it| it.flags = 0),
    ("SYN with FIN", |it| it.flags = SYN | FIN),
    ("FIN without ACK", |it| it.flags = FIN),
];

#[derive(Clone, Copy)]
pub struct Segment {
    pub sender: usize,
    pub is_invalid: bool,
    sequence: u32,
    acknowledgement: u32,
    flags: u16,
    window: u16,
    scale: u8,
    length: usize,
}

pub struct Connection {
    sides: [Side; 2],
    /// What remains of the opening or of the closing.
    steps: VecDeque<Step>,
    /// All steps of the closing, once that has begun.
    closing: Option<Vec<Step>>,
}

struct Side {
    /// The other side has received all before this sequence number.
    next: u32,
    /// The end of all that this side has sent.
    highest: u32,
    acknowledged: u32,
    scale: u8,
    window: u16,
}

impl Connection {
    pub fn new(random: &mut Random) -> Self {
        let side = |_| {
            let any = u32::from(random.word()) << 16 | u32::from(random.word());
            // The last two cross the wrap-around of unsigned and of signed numbers.
            let first = random.pick(&[any, any, u32::MAX - 9000, u32::MAX / 2 - 9000]);
            let (scale, window) = random.pick(&WINDOWS);
            Side {
                next: first,
                highest: first,
                acknowledged: first,
                scale,
                window,
            }
        };
        Self {
            sides: [(); 2].map(side),
            steps: OPENING.into(),
            closing: None,
        }
    }

    /// Starts to close, once all that was sent has arrived.
    pub fn close(&mut self, random: &mut Random) {
        if self.closing.is_none() && self.steps.is_empty() && self.side_with_a_gap().is_none() {
            let first = random.below(2);
            let steps = random.pick(&CLOSINGS).iter();
            self.steps = steps.map(|&(side, flags)| (side ^ first, flags)).collect();
            self.closing = Some(self.steps.clone().into());
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closing.is_some() && self.steps.is_empty()
    }

    /// Whether the connection ends without a FIN or RST, so that its conntrack entry stays open.
    pub fn falls_silent(&self) -> bool {
        self.closing.as_ref().is_some_and(Vec::is_empty)
    }

    /// Unless the last segment was the client's reset, Linux gives a new SYN the entry of a reset
    /// connection with its old translation. An offloaded connection's entry is always replaced.
    pub fn leaves_reset_entry(&self) -> bool {
        let steps = self.closing.as_deref().unwrap_or_default();
        steps.iter().any(|it| it.1 & RST != 0) && !matches!(steps, [(0, _)])
    }

    /// `length` is a proposal for the payload. While `is_ending`, segments only fill the gaps.
    pub fn next_segment(&mut self, random: &mut Random, length: usize, is_ending: bool) -> Segment {
        let mut segment;
        if let Some(&(sender, flags)) = self.steps.front() {
            segment = self.segment(sender, flags, 0);
        } else if let Some(sender) = self.side_with_a_gap().filter(|_| is_ending) {
            let Side { next, highest, .. } = self.sides[sender];
            segment = self.segment(sender, ACK, highest.wrapping_sub(next).min(900) as usize);
        } else {
            let is_full = |side: &Side| side.next.wrapping_sub(side.acknowledged) > MAX_IN_FLIGHT;
            let sender = (self.sides.iter().position(is_full)).map(|side| 1 - side);
            let sender = sender.unwrap_or_else(|| random.below(2));
            let (flags, length) = random.pick(&[(ACK, 0), (ACK, length), (ACK | PSH, length)]);
            segment = self.segment(sender, flags, length);
            if let Some(change) = random.anomaly(4, INVALID) {
                change(&mut segment);
                segment.is_invalid = true;
                return segment;
            }
            if let Some(change) = random.anomaly(8, UNUSUAL) {
                change(&mut segment);
            }
        }
        advance(&mut self.sides[segment.sender].highest, segment.end());
        segment
    }

    pub fn deliver(&mut self, segment: Segment) {
        self.steps.pop_front();
        let side = &mut self.sides[segment.sender];
        if !is_after(segment.sequence, side.next) {
            advance(&mut side.next, segment.end());
        }
        if segment.flags & ACK != 0 {
            let other = &mut self.sides[1 - segment.sender];
            advance(&mut other.acknowledged, segment.acknowledgement);
        }
    }

    fn side_with_a_gap(&self) -> Option<usize> {
        self.sides.iter().position(|it| it.next != it.highest)
    }

    fn segment(&self, sender: usize, flags: u16, length: usize) -> Segment {
        let (side, other) = (&self.sides[sender], &self.sides[1 - sender]);
        Segment {
            sender,
            is_invalid: false,
            sequence: side.next,
            acknowledgement: if flags & ACK == 0 { 0 } else { other.next },
            flags,
            // The window of a SYN is not scaled.
            window: if flags & SYN == 0 {
                side.window
            } else {
                20_000
            },
            scale: side.scale,
            length,
        }
    }
}

impl Segment {
    /// The header, without its checksum, and a random payload.
    pub fn to_bytes(self, random: &mut Random, from: u16, to: u16) -> Vec<u8> {
        let options = match self.flags & SYN {
            0 => [words(&[0x0101, 0x080a]), random.bytes(8)].concat(),
            // These are the MSS, SACK and the window scale.
            _ => words(&[
                0x0204,
                1380,
                0x0101,
                0x0402,
                0x0103,
                0x0300 | u16::from(self.scale),
            ]),
        };
        let urgent = u16::from(self.flags & URG != 0);
        [
            words(&[from, to]),
            [self.sequence, self.acknowledgement]
                .map(u32::to_be_bytes)
                .concat(),
            words(&[0x8000 | self.flags, self.window, 0, urgent]),
            options,
            random.bytes(self.length),
        ]
        .concat()
    }

    fn end(self) -> u32 {
        let length = self.length as u32 + u32::from(self.flags & (SYN | FIN) != 0);
        self.sequence.wrapping_add(length)
    }
}

fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() > 0
}

fn advance(number: &mut u32, to: u32) {
    if is_after(to, *number) {
        *number = to;
    }
}

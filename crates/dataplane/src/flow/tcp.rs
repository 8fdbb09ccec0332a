//! Tracks the windows of an offloaded TCP connection, in conntrack's place.
//!
//! The lanes see every segment of the connection, on either path, but join it in the middle. They
//! drop nothing until each side's numbers have been confirmed by the other's, which a sender who
//! can only guess cannot bring about. From then on, a segment passes if it fits what the other side
//! has said, or follows on from its own side's last. So a lucky guess cannot lock a true segment out.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use tightwire_packet::tcp::{ACK, FIN, RST, SYN, Segment, URG, is_offloadable};

/// Added to every window, like conntrack's `MAXACKWINCONST`. It covers probes of a closed window.
const SLACK: u32 = 66_000;
/// RFC 7323, section 2.3.
const MAX_SCALE: u8 = 14;

// The bits of `TcpState::flags`.
const IS_SEEN: u8 = 1;
const IS_CONFIRMED: u8 = 1 << 1;
const SENT_FIN: u8 = 1 << 2;
const SENT_RST: u8 = 1 << 3;
/// This side has answered a SYN, so the tuple belongs to a new connection.
const REOPENED: u8 = 1 << 4;
/// The writer clears these two when it has seen them.
const SENT_UNVERIFIED_END: u8 = 1 << 5;
const SENT_OUT_OF_WINDOW: u8 = 1 << 6;
const UNTRACKED: u8 = 1 << 7;

/// What conntrack knows of one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpSide {
    /// The scale of the windows that this side announces. `None` if conntrack missed the SYN.
    pub scale: Option<u8>,
    pub has_sent_fin: bool,
}

/// How far the lanes have followed a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpProgress {
    /// The sides' numbers agree, so the lanes drop what lies outside the windows.
    pub is_guarded: bool,
    /// By direction.
    pub fins: [bool; 2],
    pub is_reset: bool,
    /// The tuple has been taken by a new connection.
    pub is_reopened: bool,
}

impl TcpProgress {
    pub fn has_ended(&self) -> bool {
        self.fins == [true; 2] || self.is_reset || self.is_reopened
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    /// The fast path may carry the segment.
    Ordinary,
    /// The segment's flags are not among those for which the rules were judged, or the lanes do not
    /// guard the connection.
    ForLinux,
    OutOfWindow,
}

/// One side of a connection. The other side changes it only with a FIN or a reset.
#[derive(Default)]
pub(super) struct TcpState {
    /// The highest sequence number sent, plus one.
    end: AtomicU32,
    /// The highest acknowledgement sent.
    ack: AtomicU32,
    /// The acknowledgement that would answer this side's last SYN, or zero.
    syn_end: AtomicU32,
    /// The largest window announced, not yet scaled.
    window: AtomicU16,
    scale: AtomicU8,
    flags: AtomicU8,
}

impl TcpState {
    pub fn start(&self, side: Option<TcpSide>) {
        let scale = side.and_then(|it| it.scale).unwrap_or(MAX_SCALE);
        self.scale.store(scale.min(MAX_SCALE), Relaxed);
        let flags = side.map_or(UNTRACKED, |it| u8::from(it.has_sent_fin) * SENT_FIN);
        self.syn_end.store(0, Relaxed);
        self.flags.store(flags, Relaxed);
    }

    pub fn stop(&self) {
        self.set(UNTRACKED);
    }

    pub fn note_fin(&self) {
        self.set(SENT_FIN);
    }

    /// Whether this side has sent a SYN since the last FIN or reset that was tracked.
    pub fn has_sent_syn(&self) -> bool {
        self.syn_end.load(Relaxed) != 0
    }

    pub fn learn_again(&self) {
        self.flags.fetch_and(!IS_CONFIRMED, Relaxed);
    }

    /// Whether a segment has been out of the window since the last call. This also lets the next
    /// unverified FIN or RST cause a notice.
    pub fn take_rejections(&self) -> bool {
        const BOTH: u8 = SENT_UNVERIFIED_END | SENT_OUT_OF_WINDOW;
        self.has(BOTH) && self.flags.fetch_and(!BOTH, Relaxed) & SENT_OUT_OF_WINDOW != 0
    }

    #[inline(always)]
    fn has(&self, flag: u8) -> bool {
        self.flags.load(Relaxed) & flag != 0
    }

    fn set(&self, flag: u8) {
        if !self.has(flag) {
            self.flags.fetch_or(flag, Relaxed);
        }
    }

    #[inline(always)]
    fn scaled(&self, window: u16) -> u32 {
        (u32::from(window) << self.scale.load(Relaxed)) + SLACK
    }

    /// Whether `number` lies within this side's window ahead of `base`. Behind `base`, it may be as
    /// far as the window scale allows: a retransmission may date from a larger window than the lanes
    /// have seen, and an old duplicate changes nothing.
    #[inline(always)]
    fn covers(&self, base: u32, number: u32) -> bool {
        let (behind, ahead) = (
            self.scaled(u16::MAX),
            self.scaled(self.window.load(Relaxed)),
        );
        number.wrapping_sub(base).wrapping_add(behind) <= behind + ahead
    }

    #[inline(always)]
    fn advance(&self, segment: &Segment, end: u32) {
        // A store that changes nothing would still take the cache line from the other side's lane.
        for (field, number) in [(&self.end, end), (&self.ack, segment.ack)] {
            if number.wrapping_sub(field.load(Relaxed)).cast_signed() > 0 {
                field.store(number, Relaxed);
            }
        }
        if segment.window > self.window.load(Relaxed) {
            self.window.store(segment.window, Relaxed);
        }
    }
}

#[inline(always)]
fn is_in_window(sender: &TcpState, receiver: &TcpState, segment: &Segment) -> bool {
    receiver.covers(receiver.ack.load(Relaxed), segment.seq)
        && sender.covers(receiver.end.load(Relaxed), segment.ack)
}

/// Holds for the segments of a side whose answers have begun to take another way round this host.
fn follows_on(sender: &TcpState, receiver: &TcpState, segment: &Segment) -> bool {
    receiver.covers(sender.end.load(Relaxed), segment.seq)
        && sender.covers(sender.ack.load(Relaxed), segment.ack)
}

/// Handles a plain segment within the windows of a guarded connection. Returns false for any other.
#[inline(always)]
pub(super) fn track_ordinary(sender: &TcpState, receiver: &TcpState, segment: &Segment) -> bool {
    let (ours, theirs) = (sender.flags.load(Relaxed), receiver.flags.load(Relaxed));
    let is_guarded = ours & theirs & (IS_CONFIRMED | SENT_FIN) == IS_CONFIRMED
        && (ours | theirs) & (SENT_RST | REOPENED | UNTRACKED) == 0;
    let is_ordinary = is_guarded
        && segment.flags & (FIN | SYN | RST | ACK | URG) == ACK
        && is_in_window(sender, receiver, segment);
    if is_ordinary {
        sender.advance(segment, segment.seq.wrapping_add(segment.len));
    }
    is_ordinary
}

pub(super) fn track(sender: &TcpState, receiver: &TcpState, segment: &Segment) -> Check {
    let passes = match is_offloadable(segment.flags) {
        true => Check::Ordinary,
        false => Check::ForLinux,
    };
    if sender.has(UNTRACKED) {
        return passes;
    }
    if segment.flags & SYN != 0 {
        track_syn(sender, receiver, segment);
        return Check::ForLinux;
    }
    let progress = progress(sender, receiver);
    // Conntrack finds these flags invalid, however liberal its entry is.
    let is_impossible = segment.flags & (ACK | RST) == 0
        || segment.flags & RST != 0 && segment.flags & (FIN | URG) != 0;
    if progress.has_ended() || is_impossible {
        return Check::ForLinux;
    }
    if !progress.is_guarded {
        learn(sender, receiver, segment);
        return Check::ForLinux;
    }
    if segment.flags & RST != 0 {
        if track_reset(sender, receiver, segment) {
            return passes;
        }
    } else if is_in_window(sender, receiver, segment) || follows_on(sender, receiver, segment) {
        accept(sender, receiver, segment);
        return passes;
    } else {
        sender.set(SENT_OUT_OF_WINDOW);
    }
    Check::OutOfWindow
}

fn accept(sender: &TcpState, receiver: &TcpState, segment: &Segment) {
    let has_fin = segment.flags & FIN != 0;
    let end = segment.seq.wrapping_add(segment.len + u32::from(has_fin));
    sender.advance(segment, end);
    // A FIN for data that the receiver already has is not this connection's.
    if has_fin && end.wrapping_sub(receiver.ack.load(Relaxed)).cast_signed() >= 0 {
        note_end(sender, receiver, SENT_FIN);
    }
}

/// A SYN from before a FIN or reset has not begun the next connection, so it is forgotten.
fn note_end(sender: &TcpState, receiver: &TcpState, flag: u8) {
    sender.syn_end.store(0, Relaxed);
    receiver.syn_end.store(0, Relaxed);
    sender.set(flag);
}

/// A side is confirmed by a segment that fits the other side's numbers. A segment that does not
/// fit starts its side anew, so a forged one is forgotten with the next true one.
fn learn(sender: &TcpState, receiver: &TcpState, segment: &Segment) {
    if segment.flags & RST != 0 {
        if receiver.has(IS_SEEN) && segment.seq == receiver.ack.load(Relaxed) {
            note_end(sender, receiver, SENT_RST);
        }
        return;
    }
    let fits = receiver.has(IS_SEEN) && is_in_window(sender, receiver, segment);
    if !sender.has(IS_CONFIRMED) || !fits {
        sender.learn_again();
        (sender.end).store(segment.seq.wrapping_add(segment.len), Relaxed);
        sender.ack.store(segment.ack, Relaxed);
        sender.window.store(segment.window, Relaxed);
        sender.set(IS_SEEN);
    }
    // The sender's window, which bounds its acknowledgement, may have become known only now.
    if receiver.has(IS_SEEN) && is_in_window(sender, receiver, segment) {
        accept(sender, receiver, segment);
        sender.set(IS_CONFIRMED);
    }
}

/// As in conntrack and RFC 5961, only the exact number ends the connection. A reset elsewhere in
/// the window passes, and the receiver's challenge ACK brings an exact one if it was true.
fn track_reset(sender: &TcpState, receiver: &TcpState, segment: &Segment) -> bool {
    let expected = receiver.ack.load(Relaxed);
    if segment.seq == expected || segment.seq == sender.end.load(Relaxed) {
        note_end(sender, receiver, SENT_RST);
        return true;
    }
    segment.seq.wrapping_sub(expected) <= receiver.scaled(receiver.window.load(Relaxed))
}

/// A SYN alone may be forged. Only its answer shows that the old connection is gone.
fn track_syn(sender: &TcpState, receiver: &TcpState, segment: &Segment) {
    let awaited = receiver.syn_end.load(Relaxed);
    if segment.flags & ACK == 0 {
        sender.syn_end.store(segment.seq.wrapping_add(1), Relaxed);
    // The answer may also acknowledge data that came with the SYN.
    } else if awaited != 0 && segment.ack.wrapping_sub(awaited) < SLACK {
        sender.set(REOPENED);
    }
}

/// Records a FIN or RST that tracking has not accepted as one. Returns whether that is news.
#[inline(always)]
pub(super) fn note_unverified_end(
    sender: &TcpState,
    receiver: &TcpState,
    segment: &Segment,
) -> bool {
    if segment.flags & (FIN | RST) == 0 {
        return false;
    }
    let progress = progress(sender, receiver);
    let is_unverified = segment.flags & RST != 0 || !sender.has(SENT_FIN);
    let is_news =
        is_unverified && !progress.has_ended() && !sender.has(SENT_UNVERIFIED_END | UNTRACKED);
    if is_news {
        sender.set(SENT_UNVERIFIED_END);
    }
    is_news
}

pub(super) fn progress(first: &TcpState, second: &TcpState) -> TcpProgress {
    let [first, second] = [first, second].map(|it| it.flags.load(Relaxed));
    TcpProgress {
        is_guarded: first & second & IS_CONFIRMED != 0,
        fins: [first, second].map(|it| it & SENT_FIN != 0),
        is_reset: (first | second) & SENT_RST != 0,
        is_reopened: (first | second) & REOPENED != 0,
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use tightwire_packet::tcp::PSH;

    use super::*;

    const WINDOW: u32 = 500 << 7;

    /// Two true ends, and the tracker between them.
    struct Connection {
        states: [TcpState; 2],
        next: [u32; 2],
    }

    impl Connection {
        fn new() -> Self {
            let side = TcpSide {
                scale: Some(7),
                has_sent_fin: false,
            };
            let states = [(); 2].map(|()| TcpState::default());
            states.iter().for_each(|it| it.start(Some(side)));
            let next = [u32::MAX - 5000, 77];
            Self { states, next }
        }

        fn guarded() -> Self {
            let mut connection = Self::new();
            for side in [0, 1, 0] {
                assert_eq!(connection.send(side, ACK, 100), Check::ForLinux);
            }
            assert!(connection.progress().is_guarded);
            connection
        }

        fn send(&mut self, side: usize, flags: u8, len: u32) -> Check {
            let check = self.forge(side, flags, len, 0, 0);
            self.next[side] = self.next[side].wrapping_add(len + u32::from(flags & FIN));
            check
        }

        /// A segment whose numbers are off by these amounts.
        fn forge(&self, side: usize, flags: u8, len: u32, seq: u32, ack: u32) -> Check {
            let segment = Segment {
                seq: self.next[side].wrapping_add(seq),
                ack: self.next[1 - side].wrapping_add(ack),
                len,
                window: 500,
                flags,
            };
            let (sender, receiver) = (&self.states[side], &self.states[1 - side]);
            match track_ordinary(sender, receiver, &segment) {
                true => Check::Ordinary,
                false => track(sender, receiver, &segment),
            }
        }

        fn progress(&self) -> TcpProgress {
            progress(&self.states[0], &self.states[1])
        }
    }

    #[test]
    fn guesses_neither_pass_nor_disturb_a_connection_that_wraps_around() {
        let (mut random, mut connection) = (StdRng::seed_from_u64(1), Connection::guarded());
        let rounds = if cfg!(miri) { 100 } else { 100_000 };
        for _ in 0..rounds {
            let side = random.random_range(0..2);
            let flags = [ACK, ACK | FIN, RST, ACK | RST, ACK | PSH][random.random_range(0..5)];
            let far = random.random_range(1 << 24..u32::MAX - (1 << 24));
            assert_eq!(connection.forge(side, flags, 0, far, 0), Check::OutOfWindow);
            assert_eq!(connection.forge(side, ACK, 9, 0, far), Check::OutOfWindow);
            assert_eq!(connection.forge(side, SYN, 0, far, 0), Check::ForLinux);
            assert_eq!(connection.send(0, ACK | PSH, WINDOW), Check::Ordinary);
            assert_eq!(
                connection.forge(0, ACK, 9, WINDOW.wrapping_neg(), 0),
                Check::Ordinary
            );
            assert_eq!(connection.send(1, ACK, 0), Check::Ordinary);
        }
        assert!(!connection.progress().has_ended());
        assert_eq!(connection.send(1, RST, 0), Check::Ordinary);
        assert!(connection.progress().is_reset);
    }

    #[test]
    fn guesses_at_the_start_are_forgotten() {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..if cfg!(miri) { 5 } else { 2000 } {
            let mut connection = Connection::new();
            let forger = random.random_range(0..2);
            for _ in 0..12 {
                let [seq, ack] = [(); 2].map(|()| random.random_range(1 << 28..15 << 28));
                if random.random() {
                    connection.forge(forger, ACK, 10, seq, ack);
                } else {
                    let check = connection.send(random.random_range(0..2), ACK, 100);
                    assert_ne!(check, Check::OutOfWindow);
                }
            }
            let checks = [0, 1, 0, 1, 0].map(|side| connection.send(side, ACK, 100));
            assert_eq!(checks[3..], [Check::Ordinary; 2]);
        }
    }

    #[test]
    fn only_an_exact_reset_ends_the_connection() {
        let mut connection = Connection::guarded();
        connection.send(1, ACK, 0);
        for (flags, offset, expected) in [
            (RST, 1, Check::Ordinary),
            (RST, WINDOW, Check::Ordinary),
            (RST, WINDOW + SLACK + 1, Check::OutOfWindow),
            (RST, u32::MAX, Check::OutOfWindow),
            (RST | PSH, 1 << 31, Check::OutOfWindow),
            (RST | ACK | FIN, 0, Check::ForLinux),
        ] {
            assert_eq!(connection.forge(0, flags, 0, offset, 0), expected);
            assert!(!connection.progress().has_ended());
        }
        // The reset follows data that has not been acknowledged yet.
        connection.send(0, ACK, 1000);
        connection.send(0, RST | ACK, 0);
        assert!(connection.progress().is_reset);
    }

    #[test]
    fn a_half_closed_connection_goes_on_until_the_second_fin() {
        let mut connection = Connection::guarded();
        assert_eq!(connection.send(0, ACK | FIN, 10), Check::Ordinary);
        assert_eq!(connection.send(1, ACK, 1000), Check::Ordinary);
        assert_eq!(connection.send(0, ACK, 0), Check::Ordinary);
        assert_eq!(connection.progress().fins, [true, false]);
        assert_eq!(connection.send(1, ACK | FIN, 0), Check::Ordinary);
        assert!(connection.progress().has_ended());
        assert_eq!(connection.send(0, ACK, 0), Check::ForLinux);
    }

    #[test]
    fn a_side_goes_on_when_its_answers_take_another_way() {
        let mut connection = Connection::guarded();
        for _ in 0..1000 {
            assert_eq!(connection.send(0, ACK, WINDOW), Check::Ordinary);
            connection.next[1] = connection.next[1].wrapping_add(WINDOW);
        }
        assert_eq!(connection.send(1, ACK, 0), Check::Ordinary);
        assert_eq!(connection.forge(0, ACK, 0, 1 << 30, 0), Check::OutOfWindow);
    }

    #[test]
    fn a_syn_after_the_end_is_still_noticed() {
        let mut connection = Connection::guarded();
        connection.send(0, RST, 0);
        connection.forge(0, SYN, 0, 7, 0);
        connection.forge(1, SYN | ACK, 0, 0, 8);
        assert!(connection.progress().is_reopened);
    }

    #[test]
    fn an_answered_syn_hands_the_tuple_to_a_new_connection() {
        let connection = Connection::guarded();
        assert_eq!(connection.forge(0, SYN, 0, 1 << 31, 0), Check::ForLinux);
        connection.forge(1, SYN | ACK, 0, 1 << 30, 1 << 30);
        assert!(!connection.progress().has_ended());
        connection.forge(1, SYN | ACK, 0, 1 << 30, (1 << 31) + 1);
        assert!(connection.progress().is_reopened);
        assert_eq!(
            connection.forge(0, ACK, 0, 1 << 31, 1 << 30),
            Check::ForLinux
        );
    }
}

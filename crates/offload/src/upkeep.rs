//! Keeps each flow and its conntrack entry in step: the entry lives while the flow does, ends when
//! the flow ends, and takes the flow with it if it is deleted.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::time::Duration;

use tightwire_dataplane::{Direction, FlowId, TcpProgress};
use tightwire_packet::{Transport, Tuple};
use tightwire_protocol::Instant;

use crate::Kernel;
use crate::conntrack::{Entry, IPS_ASSURED, IPS_SEEN_REPLY, TcpState, Update};
use crate::flows::{EntryState, Flows, Record};

/// The time between two checks of a busy flow, on a host with few flows.
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// A check takes two netlink requests, so the interval grows with the flows to bound the CPU time.
const INTERVAL_PER_FLOW: Duration = Duration::from_micros(30);
/// Conntrack deletes an entry 10 s after a reset, so a forged reset must be undone before then.
const MAX_INTERVAL: Duration = Duration::from_secs(8);
/// An idle flow is checked this many times less often.
const IDLE_FACTOR: u32 = 8;
/// Linux takes over a flow that has been idle for this long. A liberal one stays until its entry ends.
const MAX_IDLE: Duration = Duration::from_secs(10);
/// With many flows on the kernel path, the sample that permits a flow may take this long to come.
const MAX_WAIT: Duration = Duration::from_secs(30);
/// If the lanes have only dropped a flow's segments for this long, it may have gone round this host
/// for a while, so they learn its windows again.
const MAX_REJECTING: Duration = Duration::from_secs(30);
/// Time-outs are read in whole seconds, and a moment after they were set.
const TIMEOUT_TOLERANCE: Duration = Duration::from_secs(2);
/// An answered UDP flow counts as a stream from this age on, as in `nf_conntrack_udp_packet`.
const STREAM_AGE: Duration = Duration::from_secs(2);

/// When to check each flow. An item whose time is no longer its flow's is skipped.
#[derive(Default)]
pub(crate) struct Schedule(BinaryHeap<Reverse<(Instant, FlowId)>>);

impl Schedule {
    /// For a flow that has just been added or permitted.
    pub fn check_soon(&mut self, id: FlowId, flows: &mut Flows, now: Instant) {
        let (due, planned) = (now + interval(flows.len()), flows.get(id).check_due);
        if planned <= now || due < planned {
            self.set(id, flows, due);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.peek().map(|it| it.0.0)
    }

    /// Handles one item that is due. Returns whether there was one.
    pub fn run_one(&mut self, flows: &mut Flows, kernel: &mut impl Kernel) -> bool {
        if self.next_due().is_none_or(|due| due > kernel.now()) {
            return false;
        }
        if let Some(Reverse((due, id))) = self.0.pop()
            && flows.is_live(id)
            && flows.get(id).check_due == due
            && let Some(pause) = check(id, flows, kernel)
        {
            self.set(id, flows, kernel.now() + pause);
        }
        true
    }

    fn set(&mut self, id: FlowId, flows: &mut Flows, due: Instant) {
        flows.get_mut(id).check_due = due;
        self.0.push(Reverse((due, id)));
    }
}

fn interval(flows: usize) -> Duration {
    (INTERVAL_PER_FLOW * flows as u32).clamp(MIN_INTERVAL, MAX_INTERVAL)
}

/// Returns the time until the next check, or `None` if the flow has been retired.
pub(crate) fn check(id: FlowId, flows: &mut Flows, kernel: &mut impl Kernel) -> Option<Duration> {
    let now = kernel.now();
    let is_active = note_traffic(id, flows, now);
    let pause = match is_active {
        true => interval(flows.len()),
        false => MAX_INTERVAL.min(interval(flows.len()) * IDLE_FACTOR),
    };
    let remaining = match flows.get(id).entry {
        None => Some(Duration::MAX),
        Some(_) => fetch(id, flows, kernel).and_then(|it| sync(id, &it, is_active, flows, kernel)),
    };
    // An idle flow must have left before its entry expires. Time-outs are in whole seconds.
    let remaining = remaining.filter(|it| !it.is_zero() && !is_idle_for_long(id, flows, now));
    if remaining.is_none() && flows.is_live(id) {
        flows.retire(id, kernel);
    }
    Some(pause.min(remaining? / 4))
}

/// Whether the flow's entry is still as its record says, and open. If not, this revokes or retires it.
pub(crate) fn confirm_entry(id: FlowId, flows: &mut Flows, kernel: &mut impl Kernel) -> bool {
    let known_since = flows.get(id).known_since;
    if flows.get(id).entry.is_none() {
        return true;
    }
    let Some(entry) = fetch(id, flows, kernel) else {
        flows.retire(id, kernel);
        return false;
    };
    flows.get(id).known_since == known_since && entry.tcp.is_none_or(|it| it.state.is_open())
}

/// Call this before each permit of a tracked TCP flow. Any segment that conntrack has found within
/// its stale window has set flags again that the entry must not have.
pub(crate) fn make_liberal(
    id: FlowId,
    flows: &mut Flows,
    kernel: &mut impl Kernel,
) -> io::Result<()> {
    let timeout = kernel
        .timeouts()
        .of_tcp(state_of(flows.table.tcp_progress(id)));
    let update = Update {
        timeout: Some(timeout),
        makes_liberal: true,
        ..Update::default()
    };
    kernel.update_entry(flows.tuples(id)[0], update)?;
    let record = flows.get_mut(id);
    (record.is_liberal, record.expires_at) = (true, kernel.now() + timeout);
    Ok(())
}

/// The time-out that refreshes will give a flow at least.
pub(crate) fn timeout_of_new(tuple: Tuple, kernel: &mut impl Kernel) -> Duration {
    let timeouts = kernel.timeouts();
    match tuple.transport {
        Transport::Tcp => timeouts.established,
        Transport::Udp => timeouts.udp.min(timeouts.udp_stream),
    }
}

/// Returns whether the lanes have carried a packet since the last call.
fn note_traffic(id: FlowId, flows: &mut Flows, now: Instant) -> bool {
    let mut is_active = false;
    for direction in Direction::BOTH {
        let packets = flows.table.traffic(id, direction).packets;
        let record = &mut flows.get_mut(id).directions[direction as usize];
        if std::mem::replace(&mut record.packets, packets) != packets {
            (record.active_at, is_active) = (now, true);
        }
    }
    if is_active {
        flows.set_unauthenticated(id, false);
    }
    is_active
}

fn is_idle_for_long(id: FlowId, flows: &Flows, now: Instant) -> bool {
    let record = flows.get(id);
    let limit = match record.directions.iter().any(|it| it.packets > 0) {
        true => MAX_IDLE,
        false => MAX_WAIT,
    };
    !record.is_liberal && (record.directions.iter()).all(|it| now >= it.active_at + limit)
}

/// Returns the flow's entry, unless it is gone or no longer plain. If the rules could now judge the
/// flow differently, this revokes its permits.
fn fetch(id: FlowId, flows: &mut Flows, kernel: &mut impl Kernel) -> Option<Entry> {
    let (known, tuples) = (flows.get(id).entry?, flows.tuples(id));
    let entry = kernel.entry(tuples[0]).ok()??;
    if (entry.id, entry.tuples) != (known.id, tuples) || !entry.is_plain() {
        return None;
    }
    let state = EntryState::of(&entry);
    if !state.is_judged_like(&known) {
        flows.revoke_both(id, kernel);
        flows.get_mut(id).known_since = kernel.now();
    }
    flows.get_mut(id).entry = Some(state);
    // Conntrack checks a FIN as long as the entry is not liberal.
    if let Some(tcp) = entry.tcp.filter(|_| !flows.get(id).is_liberal) {
        let closed = Direction::BOTH
            .into_iter()
            .filter(|&it| tcp.sides[it as usize].has_sent_fin);
        closed.for_each(|direction| flows.table.note_fin(id, direction));
    }
    Some(entry)
}

/// Tells conntrack what the lanes have seen. Returns the time for which the entry will now live, or
/// `None` if the flow is over.
fn sync(
    id: FlowId,
    entry: &Entry,
    is_active: bool,
    flows: &mut Flows,
    kernel: &mut impl Kernel,
) -> Option<Duration> {
    let progress = flows.table.tcp_progress(id);
    let update = match entry.tcp {
        Some(tcp) => {
            follow_rejections(id, is_active, flows, kernel.now());
            let known = (tcp.state, entry.timeout);
            tcp_update(flows.get_mut(id), known, progress, is_active, kernel)?
        }
        None if is_active => udp_update(entry, flows.get(id).added_at, kernel),
        None => Update::default(),
    };
    // The lanes go on watching for a SYN until the caller retires the flow.
    if progress.has_ended() {
        flows.revoke_both(id, kernel);
    }
    if update != Update::default() {
        kernel.update_entry(entry.tuples[0], update).ok()?;
    }
    if let Some((written, _)) = update.tcp_state
        && let Some(race) = race_with_closing(id, written, flows, kernel)
    {
        kernel
            .update_entry(entry.tuples[0], race.correction())
            .ok()?;
        if matches!(race, Race::ClosedNewConnection { .. }) {
            return None;
        }
    }
    (!progress.has_ended()).then(|| update.timeout.unwrap_or(entry.timeout))
}

/// The outcome of a race between a packet and our update to a closing state. `timeout` is the
/// time-out that the entry should have.
#[derive(Clone, Copy)]
enum Race {
    /// Ctnetlink finds an entry by its tuple alone, so a handshake can overtake our update.
    ClosedNewConnection { timeout: Duration },
    /// `ctnetlink_change_conntrack` sets the time-out before the state. A segment in between
    /// refreshes the entry as an established one, which by default lasts five days.
    ExtendedTimeout { timeout: Duration },
}

impl Race {
    fn correction(self) -> Update {
        match self {
            // The TCP handshake may advance during this update. ESTABLISHED admits all its segments,
            // whereas SYN_SENT would make the last ACK invalid. Later segments extend the time-out.
            Self::ClosedNewConnection { timeout } => Update {
                timeout: Some(timeout),
                tcp_state: Some((TcpState::Established, [false; 2])),
                makes_liberal: true,
                ..Update::default()
            },
            Self::ExtendedTimeout { timeout } => Update {
                timeout: Some(timeout),
                ..Update::default()
            },
        }
    }
}

/// Reads the entry back after an update to a closing state, and returns any race that it shows.
///
/// One race remains. Conntrack refreshes an entry after it has released the entry's lock, so a CPU
/// that stalls between the two can extend the time-out after this read. The entry then expires late.
fn race_with_closing(
    id: FlowId,
    written: TcpState,
    flows: &Flows,
    kernel: &mut impl Kernel,
) -> Option<Race> {
    if written == TcpState::Established {
        return None;
    }
    // A SYN from the server does not count. Conntrack finds it invalid on an open entry, and the
    // rules must judge its retransmission as a new connection.
    let is_reconnecting = flows.table.is_client_reconnecting(id);
    let is_reopened = flows.table.tcp_progress(id).is_reopened;
    let entry = kernel.entry(flows.tuples(id)[0]).ok()??;
    if entry.tcp?.state != written {
        return None;
    }
    // A SYN from a port replaces a closed entry before it reaches a lane.
    let is_replaced = flows.get(id).entry?.id != entry.id;
    let timeout = if is_reopened || is_replaced && entry.status & IPS_SEEN_REPLY != 0 {
        kernel.timeouts().established
    } else if is_replaced || is_reconnecting {
        kernel.timeouts().syn_sent
    } else {
        let timeout = exceeded_timeout(written, entry.timeout, kernel)?;
        return Some(Race::ExtendedTimeout { timeout });
    };
    Some(Race::ClosedNewConnection { timeout })
}

/// Returns the time-out of a closing state, if an entry in that state has more time left.
fn exceeded_timeout(
    state: TcpState,
    remaining: Duration,
    kernel: &mut impl Kernel,
) -> Option<Duration> {
    if state == TcpState::Established {
        return None;
    }
    Some(kernel.timeouts().of_tcp(state)).filter(|&limit| remaining > limit)
}

fn udp_update(entry: &Entry, added_at: Instant, kernel: &mut impl Kernel) -> Update {
    let is_assured = entry.status & IPS_ASSURED != 0;
    let is_stream =
        is_assured || entry.status & IPS_SEEN_REPLY != 0 && kernel.now() >= added_at + STREAM_AGE;
    let timeouts = kernel.timeouts();
    Update {
        timeout: Some(if is_stream {
            timeouts.udp_stream
        } else {
            timeouts.udp
        }),
        // A full table drops unassured entries to make room.
        status: (is_stream && !is_assured).then_some(entry.status | IPS_ASSURED),
        ..Update::default()
    }
}

/// Returns `None` if conntrack alone is to track the connection from now on.
///
/// A liberal entry believes any FIN or RST that reaches it, so the lanes' state is the true one.
fn tcp_update(
    record: &mut Record,
    (state, remaining): (TcpState, Duration),
    progress: TcpProgress,
    is_active: bool,
    kernel: &mut impl Kernel,
) -> Option<Update> {
    let now = kernel.now();
    if !record.is_liberal {
        return (state.is_open() && !progress.has_ended()).then(Update::default);
    }
    let mut update = Update {
        makes_liberal: true,
        ..Update::default()
    };
    // The new connection's first segments may have gone round conntrack, but its state is Linux's.
    if progress.is_reopened {
        return Some(update);
    } else if state == TcpState::Opening {
        return None;
    }
    let true_state = state_of(progress);
    let states_agree = match true_state {
        TcpState::CloseWait => matches!(state, TcpState::FinWait | TcpState::CloseWait),
        TcpState::TimeWait => matches!(state, TcpState::TimeWait | TcpState::Close),
        _ => state == true_state,
    };
    // Conntrack shortens the time-out after any reset, and if its stale state shows retransmissions
    // or a zero window.
    let is_cut_short = now + remaining + TIMEOUT_TOLERANCE < record.expires_at;
    if !states_agree {
        update.tcp_state = Some((true_state, progress.fins.map(|it| it || progress.is_reset)));
    } else if progress.has_ended() || !(is_active || is_cut_short) {
        // If our last refresh came just after conntrack saw a FIN or a reset, the closing entry still
        // has an established connection's time-out.
        return Some(Update {
            timeout: exceeded_timeout(state, remaining, kernel),
            ..Update::default()
        });
    }
    record.expires_at = now + *update.timeout.insert(kernel.timeouts().of_tcp(true_state));
    Some(update)
}

fn follow_rejections(id: FlowId, is_active: bool, flows: &mut Flows, now: Instant) {
    let has_rejected = flows.table.take_rejections(id);
    let since = &mut flows.get_mut(id).rejecting_since;
    if is_active {
        *since = None;
    } else if has_rejected && now >= *since.get_or_insert(now) + MAX_REJECTING {
        *since = None;
        flows.table.learn_windows_again(id);
    }
}

fn state_of(progress: TcpProgress) -> TcpState {
    match progress.fins {
        _ if progress.is_reset => TcpState::Close,
        [true, true] => TcpState::TimeWait,
        [false, false] => TcpState::Established,
        _ => TcpState::CloseWait,
    }
}

//! The flows in the lanes' table, with all that the lanes need not know of them.
//!
//! A lane cannot give a frame back to its port. So a flow enters the lanes' table before the XDP
//! program's map, and leaves that table only a while after it has left the map.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use tightwire_dataplane::{Direction, FlowId, FlowWriter, MAX_FLOWS, TcpSide, TunnelId};
use tightwire_packet::Tuple;
use tightwire_protocol::Instant;

use crate::conntrack::{Entry, IPS_ASSURED};
use crate::devices::{Gate, Path};
use crate::refusals::RefusalId;
use crate::{Kernel, XdpPermit};

/// Far longer than a frame waits in a receive ring.
const RETIREMENT: Duration = Duration::from_secs(2);
/// A client may add a flow while `its flows < CLIENT_SHARE × free slots`. One client alone can thus
/// have 254,000 flows, and still leaves 7,900 slots to the others.
const CLIENT_SHARE: usize = 32;
/// Anyone can make an outer flow with forged sources, but no data message of it is authentic.
const MAX_UNAUTHENTICATED: usize = 16_384;

/// What the rules can read of a conntrack entry, and which entry it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EntryState {
    pub id: u32,
    pub status: u32,
    pub mark: u32,
}

impl EntryState {
    pub fn of(entry: &Entry) -> Self {
        let &Entry {
            id, status, mark, ..
        } = entry;
        Self { id, status, mark }
    }

    /// `IPS_ASSURED` is ignored, because the rules have been judged for both of its values.
    pub fn is_judged_like(&self, other: &Self) -> bool {
        (self.status | IPS_ASSURED, self.mark) == (other.status | IPS_ASSURED, other.mark)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decision {
    Permitted,
    Refused(RefusalId),
}

pub(crate) struct DirectionRecord {
    /// Until the direction has been sampled, this is the reverse of the other's.
    pub path: Path,
    /// A decision holds only in the epoch in which it was made.
    decision: Option<(u32, Decision)>,
    /// Whether the XDP program's map has an entry, of whatever epoch, for `path.input`.
    is_in_map: bool,
    pub decided_at: Instant,
    /// The lanes' count at the last check, and when that count last grew.
    pub packets: u64,
    pub active_at: Instant,
}

pub(crate) struct Record {
    /// The index of the tunnel's device, and the tunnel.
    pub tunnel: (u32, TunnelId),
    /// `None` if conntrack does not track the flow.
    pub entry: Option<EntryState>,
    /// An earlier sample may have been judged in another conntrack state.
    pub known_since: Instant,
    pub added_at: Instant,
    pub check_due: Instant,
    /// Conntrack no longer checks the connection's windows, so the lanes must.
    pub is_liberal: bool,
    /// When a liberal entry expires by the time-out that we last gave it.
    pub expires_at: Instant,
    /// Since when the lanes have dropped segments of the flow, and carried none.
    pub rejecting_since: Option<Instant>,
    /// The flow was added for arriving data messages, and the lanes have counted none yet.
    pub is_unauthenticated: bool,
    pub directions: [DirectionRecord; 2],
}

impl Record {
    /// `paths` are by direction.
    pub fn new(
        tunnel: (u32, TunnelId),
        entry: Option<EntryState>,
        paths: [Path; 2],
        now: Instant,
    ) -> Self {
        let direction = |path| DirectionRecord {
            path,
            decision: None,
            is_in_map: false,
            decided_at: now,
            packets: 0,
            active_at: now,
        };
        Self {
            tunnel,
            entry,
            known_since: now,
            added_at: now,
            check_due: now,
            is_liberal: false,
            expires_at: now,
            rejecting_since: None,
            is_unauthenticated: false,
            directions: paths.map(direction),
        }
    }

    pub fn direction(&self, direction: Direction) -> &DirectionRecord {
        &self.directions[direction as usize]
    }
}

/// The methods that take a [`FlowId`] panic if the flow has been retired, except [`Self::is_live`].
pub(crate) struct Flows {
    /// For what concerns only the lanes' side of a flow.
    pub table: FlowWriter,
    /// By flow. A retired flow has none.
    records: Vec<Option<Record>>,
    retired: VecDeque<(Instant, FlowId)>,
    by_client: HashMap<IpAddr, usize>,
    by_tunnel: Vec<usize>,
    unauthenticated: usize,
}

impl Flows {
    pub fn new(table: FlowWriter) -> Self {
        Self {
            table,
            records: Vec::new(),
            retired: VecDeque::new(),
            by_client: HashMap::new(),
            by_tunnel: Vec::new(),
            unauthenticated: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len() - self.retired.len()
    }

    pub fn counts_by_tunnel(&self) -> &[usize] {
        &self.by_tunnel
    }

    pub fn ids(&self) -> impl Iterator<Item = FlowId> {
        let all = (0..self.records.len() as u32).map(FlowId);
        all.filter(|&id| self.is_live(id))
    }

    pub fn is_live(&self, id: FlowId) -> bool {
        matches!(self.records.get(id.0 as usize), Some(Some(_)))
    }

    pub fn get(&self, id: FlowId) -> &Record {
        self.records[id.0 as usize].as_ref().expect("it is live")
    }

    pub fn get_mut(&mut self, id: FlowId) -> &mut Record {
        self.records[id.0 as usize].as_mut().expect("it is live")
    }

    /// The flow and the direction whose packets arrive with this tuple.
    pub fn find(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        self.table.find(tuple).filter(|it| self.is_live(it.0))
    }

    pub fn tuples(&self, id: FlowId) -> [Tuple; 2] {
        Direction::BOTH.map(|it| self.table.tuple(id, it))
    }

    pub fn decision(&self, id: FlowId, direction: Direction) -> Option<Decision> {
        let (epoch, decision) = self.get(id).direction(direction).decision?;
        (epoch == self.table.epoch()).then_some(decision)
    }

    /// A full table never pushes a flow out. `path` is that of the sampled packet.
    pub fn has_room_for(&self, original: Tuple, path: &Path) -> bool {
        let held = self.by_client.get(&client_of(original)).unwrap_or(&0);
        *held < CLIENT_SHARE * (MAX_FLOWS - self.table.len())
            && (path.output.is_some() || self.unauthenticated < MAX_UNAUTHENTICATED)
    }

    pub fn set_unauthenticated(&mut self, id: FlowId, is_so: bool) {
        let was_so = std::mem::replace(&mut self.get_mut(id).is_unauthenticated, is_so);
        self.unauthenticated = self.unauthenticated + usize::from(is_so) - usize::from(was_so);
    }

    pub fn add(
        &mut self,
        tuples: [Tuple; 2],
        tcp: Option<[TcpSide; 2]>,
        record: Record,
        kernel: &mut impl Kernel,
    ) -> Option<FlowId> {
        // A flow that shares only one tuple had another translation, so its entry is gone.
        for tuple in tuples {
            if let Some((old, _)) = self.find(tuple) {
                self.retire(old, kernel);
            }
        }
        let id = self.table.insert(tuples, tcp)?;
        *self.by_client.entry(client_of(tuples[0])).or_default() += 1;
        let (index, tunnel) = (id.0 as usize, usize::from(record.tunnel.1.0));
        (self.by_tunnel).resize(self.by_tunnel.len().max(tunnel + 1), 0);
        self.by_tunnel[tunnel] += 1;
        (self.records).resize_with(self.records.len().max(index + 1), || None);
        self.records[index] = Some(record);
        Some(id)
    }

    pub fn permit(
        &mut self,
        (id, direction): (FlowId, Direction),
        path: Path,
        gate: Gate,
        kernel: &mut impl Kernel,
    ) -> io::Result<()> {
        if self.get(id).direction(direction).path.input != path.input {
            self.revoke(id, direction, kernel);
        }
        match gate {
            Gate::Lanes(sender, egress) => self.table.permit(id, direction, sender, egress),
            Gate::Xdp(input) => {
                let permit = XdpPermit {
                    epoch: self.table.epoch(),
                    tunnel: path.output.unwrap_or(self.get(id).tunnel.0),
                    is_outer: path.is_outer(),
                    dscp: path.dscp,
                };
                kernel.permit(self.table.tuple(id, direction), input, permit)?;
                self.get_mut(id).directions[direction as usize].is_in_map = true;
            }
        }
        self.decide((id, direction), path, Decision::Permitted, kernel.now());
        Ok(())
    }

    pub fn refuse(
        &mut self,
        (id, direction): (FlowId, Direction),
        path: Path,
        refusal: RefusalId,
        kernel: &mut impl Kernel,
    ) {
        self.revoke(id, direction, kernel);
        self.decide(
            (id, direction),
            path,
            Decision::Refused(refusal),
            kernel.now(),
        );
    }

    fn decide(
        &mut self,
        (id, direction): (FlowId, Direction),
        path: Path,
        decision: Decision,
        now: Instant,
    ) {
        let epoch = self.table.epoch();
        let record = &mut self.get_mut(id).directions[direction as usize];
        (record.path, record.decision) = (path, Some((epoch, decision)));
        (record.decided_at, record.active_at) = (now, now);
    }

    /// Sends both directions through Linux until they are sampled again.
    pub fn revoke_both(&mut self, id: FlowId, kernel: &mut impl Kernel) {
        for direction in Direction::BOTH {
            self.revoke(id, direction, kernel);
        }
    }

    fn revoke(&mut self, id: FlowId, direction: Direction, kernel: &mut impl Kernel) {
        self.table.revoke(id, direction);
        let tuple = self.table.tuple(id, direction);
        let record = &mut self.get_mut(id).directions[direction as usize];
        record.decision = None;
        if std::mem::take(&mut record.is_in_map)
            && let Some(input) = record.path.input
        {
            kernel.revoke(tuple, input);
        }
    }

    /// Ends all decisions in a time that does not depend on their number.
    pub fn revoke_all(&mut self, kernel: &mut impl Kernel) {
        self.table.revoke_all();
        kernel.set_epoch(self.table.epoch());
    }

    pub fn retire(&mut self, id: FlowId, kernel: &mut impl Kernel) {
        self.revoke_both(id, kernel);
        self.table.retire(id);
        self.set_unauthenticated(id, false);
        let tunnel = self.get(id).tunnel.1;
        self.by_tunnel[usize::from(tunnel.0)] -= 1;
        self.records[id.0 as usize] = None;
        self.retired.push_back((kernel.now() + RETIREMENT, id));
    }

    /// Frees the place of one flow whose retirement is over. Returns whether there was one.
    pub fn free_one(&mut self, now: Instant) -> bool {
        let Some((_, id)) = self.retired.pop_front_if(|it| it.0 <= now) else {
            return false;
        };
        let client = client_of(self.table.tuple(id, Direction::Original));
        match self.by_client.get_mut(&client) {
            Some(held @ 2..) => *held -= 1,
            _ => _ = self.by_client.remove(&client),
        }
        self.table.remove(id);
        true
    }

    /// When [`Self::free_one`] will have work.
    pub fn next_free(&self) -> Option<Instant> {
        self.retired.front().map(|it| it.0)
    }
}

/// An IPv6 host can pick any address of its /64.
fn client_of(original: Tuple) -> IpAddr {
    match original.source.ip() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

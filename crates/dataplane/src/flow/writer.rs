//! The one handle that adds flows to the table, permits them and removes them.

use std::collections::VecDeque;
use std::iter;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::Waker;

use crossbeam::queue::ArrayQueue;
use tightwire_packet::{FlowKey, Tuple};

use super::huge_page::{HugePage, HugePageAdvice};
use super::table::{CHUNK, END_OF_CHAIN, MAX_CHAIN, MAX_NOTICES};
use super::{
    Direction, Egress, Entry, FlowId, FlowTable, MAX_FLOWS, Sender, SharedFlows, TcpProgress,
    TcpSide, tcp,
};

/// What the lanes have carried in one direction. The bytes are those of whole IP packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

/// The methods that take a [`FlowId`] panic unless [`Self::insert`] has returned it.
pub struct FlowWriter {
    shared: SharedFlows,
    secret: [u64; 4],
    waker: Waker,
    advise: HugePageAdvice,
    epoch: u32,
    /// The places below this one have been used.
    fresh: u32,
    /// The place that was freed longest ago is used first, since a lane may still be passing it.
    free: VecDeque<FlowId>,
}

impl FlowWriter {
    pub(crate) fn new(
        shared: SharedFlows,
        secret: [u64; 4],
        waker: Waker,
        advise: HugePageAdvice,
    ) -> Self {
        Self {
            shared,
            secret,
            waker,
            advise,
            epoch: 1,
            fresh: 0,
            free: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.fresh as usize - self.free.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a flow without permits. `tuples` are conntrack's: the original and the reply direction,
    /// each as it arrives. They hide any older flow's. With `tcp`, the lanes track the windows.
    /// Returns `None` if the table is full.
    pub fn insert(&mut self, tuples: [Tuple; 2], tcp: Option<[TcpSide; 2]>) -> Option<FlowId> {
        let table = self.shared.get_or_init(|| self.new_table());
        let keys = tuples.map(FlowKey::from);
        if (keys.iter()).any(|key| links(table, key).count() >= MAX_CHAIN) {
            return None;
        }
        let id = match self.free.pop_front() {
            Some(id) => id,
            None => {
                let chunk = table.chunks.get(2 * self.fresh as usize / CHUNK)?;
                chunk.get_or_init(|| HugePage::new(self.advise, Entry::default));
                self.fresh += 1;
                FlowId(self.fresh - 1)
            }
        };
        table.len.store(self.len(), Relaxed);
        for direction in Direction::BOTH {
            let side = tcp.map(|sides| sides[direction as usize]);
            self.entry(id, direction).tcp.start(side);
        }
        for direction in Direction::BOTH {
            let (entry, key) = (self.entry(id, direction), &keys[direction as usize]);
            entry.fill(key, &keys[direction.opposite() as usize].inverse());
            let head = table.head(key);
            entry.next.store(head.load(Relaxed), Relaxed);
            head.store(index(id, direction), Release);
        }
        Some(id)
    }

    /// Lets the lanes carry the direction's packets from `sender`, if their route leads to `egress`.
    pub fn permit(&mut self, id: FlowId, direction: Direction, sender: Sender, egress: Egress) {
        self.entry(id, direction).grant(self.epoch, sender, egress);
    }

    pub fn revoke(&mut self, id: FlowId, direction: Direction) {
        self.entry(id, direction).revoke();
    }

    /// Ends every permit. The lanes go on tracking TCP.
    pub fn revoke_all(&mut self) {
        self.epoch = self.epoch.wrapping_add(1).max(1);
        if let Some(table) = self.shared.get() {
            table.epoch.store(self.epoch, Relaxed);
        }
    }

    /// The number of the permits that are given now. It is never zero.
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Ends the flow's permits and its tracking. The lanes still translate those of its frames that
    /// the XDP program has already taken, until [`Self::remove`].
    pub fn retire(&mut self, id: FlowId) {
        for direction in Direction::BOTH {
            let entry = self.entry(id, direction);
            entry.revoke();
            entry.tcp.stop();
        }
    }

    pub fn remove(&mut self, id: FlowId) {
        self.free.push_back(id);
        let table = self.table();
        for direction in Direction::BOTH {
            let entry = self.entry(id, direction);
            let is_to_entry = |link: &&AtomicU32| link.load(Relaxed) == index(id, direction);
            if let Some(link) = links(table, &entry.key()).find(is_to_entry) {
                link.store(entry.next.load(Relaxed), Release);
            }
            entry.free();
        }
        table.len.store(self.len(), Relaxed);
    }

    /// The newest flow that has a direction whose packets arrive with this tuple.
    pub fn find(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        let index = self.shared.get()?.find(&tuple.into())?.index();
        Some((FlowId(index / 2), Direction::BOTH[index as usize % 2]))
    }

    /// The tuple with which the direction's packets arrive.
    pub fn tuple(&self, id: FlowId, direction: Direction) -> Tuple {
        self.entry(id, direction).key().into()
    }

    pub fn traffic(&self, id: FlowId, direction: Direction) -> Traffic {
        let [packets, bytes] = self.entry(id, direction).counters();
        Traffic { packets, bytes }
    }

    /// Counts what an earlier process has carried. Call this before the direction is permitted.
    pub fn add_traffic(&mut self, id: FlowId, direction: Direction, traffic: Traffic) {
        (self.entry(id, direction)).count(traffic.packets as usize, traffic.bytes as usize);
    }

    pub fn tcp_progress(&self, id: FlowId) -> TcpProgress {
        let [original, reply] = Direction::BOTH.map(|it| &self.entry(id, it).tcp);
        tcp::progress(original, reply)
    }

    /// Whether the connection has ended, and its client has sent a SYN since.
    pub fn is_client_reconnecting(&self, id: FlowId) -> bool {
        self.tcp_progress(id).has_ended() && self.entry(id, Direction::Original).tcp.has_sent_syn()
    }

    /// For a FIN that conntrack has checked, and that the lanes may have missed.
    pub fn note_fin(&mut self, id: FlowId, direction: Direction) {
        self.entry(id, direction).tcp.note_fin();
    }

    /// Makes the lanes drop nothing until the two sides' numbers have confirmed each other again.
    pub fn learn_windows_again(&mut self, id: FlowId) {
        Direction::BOTH
            .iter()
            .for_each(|&it| self.entry(id, it).tcp.learn_again());
    }

    /// Whether the lanes have dropped a segment other than a reset since the last call.
    pub fn take_rejections(&mut self, id: FlowId) -> bool {
        Direction::BOTH.map(|it| self.entry(id, it).tcp.take_rejections()) != [false; 2]
    }

    /// The next flow whose [`Self::tcp_progress`] has changed, or whose conntrack entry has seen a
    /// FIN or RST that the lanes have not accepted. The flow may have been removed since.
    pub fn poll_notice(&mut self) -> Option<FlowId> {
        self.shared.get()?.notices.pop()
    }

    fn new_table(&self) -> FlowTable {
        FlowTable {
            heads: HugePage::new(self.advise, || AtomicU32::new(END_OF_CHAIN)),
            chunks: [const { OnceLock::new() }; 2 * MAX_FLOWS / CHUNK],
            secret: self.secret,
            epoch: self.epoch.into(),
            len: 0.into(),
            notices: ArrayQueue::new(MAX_NOTICES),
            writer: self.waker.clone(),
        }
    }

    fn table(&self) -> &FlowTable {
        self.shared.get().expect("a flow has been inserted")
    }

    fn entry(&self, id: FlowId, direction: Direction) -> &Entry {
        let found = self.table().at(index(id, direction));
        found.expect("the flow has been inserted").entry
    }
}

fn index(id: FlowId, direction: Direction) -> u32 {
    2 * id.0 + direction as u32
}

/// The links of the key's chain, from its head to the one that ends it.
fn links<'a>(table: &'a FlowTable, key: &FlowKey) -> impl Iterator<Item = &'a AtomicU32> + use<'a> {
    iter::successors(Some(table.head(key)), |link| {
        Some(&table.at(link.load(Relaxed))?.entry.next)
    })
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use tightwire_packet::Transport;

    use super::*;

    /// Clients with neighbouring addresses and ports, behind masquerade.
    fn tuples(number: u32) -> [Tuple; 2] {
        let end = |network: u32, host: u32, port: u32| match number % 2 {
            0 => SocketAddr::new((network << 24 | host).to_be_bytes().into(), port as u16),
            _ => SocketAddr::new(
                (u128::from(network) << 120 | u128::from(host))
                    .to_be_bytes()
                    .into(),
                port as u16,
            ),
        };
        let server = end(198, number >> 15, 443);
        let original = Tuple {
            transport: Transport::Udp,
            source: end(10, number >> 8, number & 0xff),
            destination: server,
        };
        let source = end(192, 1, number & 0x7fff);
        [original, Tuple { source, ..original }.inverse()]
    }

    #[test]
    #[cfg_attr(miri, ignore = "too slow")]
    fn a_full_table_finds_every_flow_and_takes_more_only_after_a_removal() {
        let secret = [1_u64, 2, 3, 4].map(|it| it.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut writer =
            FlowWriter::new(SharedFlows::default(), secret, Waker::noop().clone(), drop);
        let all = 0..MAX_FLOWS as u32;
        for number in all.clone() {
            assert_eq!(writer.insert(tuples(number), None), Some(FlowId(number)));
        }
        assert_eq!(writer.insert(tuples(all.end), None), None);
        let is_removed = |number: u32| number % 3 == 1;
        (all.clone().filter(|&it| is_removed(it))).for_each(|it| writer.remove(FlowId(it)));
        for number in all.clone() {
            for (tuple, direction) in tuples(number).into_iter().zip(Direction::BOTH) {
                let expected = (!is_removed(number)).then_some((FlowId(number), direction));
                assert_eq!(writer.find(tuple), expected);
            }
        }
        assert_eq!(writer.insert(tuples(all.end), None), Some(FlowId(1)));
        assert_eq!(
            writer.tuple(FlowId(1), Direction::Reply),
            tuples(all.end)[1]
        );
    }
}

//! Checks what the gateways send and deliver, from outside and with none of their code.

use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet, FxHasher};
use tightwire_engine_rig::{Family, Packet};

use crate::config::lan_host;

/// Every packet has zeros here, so its ciphertext shows the key stream.
const ZEROS: Range<usize> = 56..64;
pub const SHORTEST: usize = ZEROS.end;
const DATA_HEADER_LEN: usize = 16;
const KEEPALIVE_LEN: usize = 32;

/// Everything that makes up a packet, except for its number.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub from: usize,
    pub to: usize,
    /// The site that its source address belongs to. Unless that is `from`, it must never arrive.
    pub claims: usize,
    pub family: Family,
    pub port: u16,
    pub len: usize,
}

impl Flow {
    fn packet(self, number: usize) -> Packet {
        let end = |site| SocketAddr::new(lan_host(site, self.family), self.port);
        let mut payload = vec![0; self.len - self.family.header_len() - 8];
        payload[..8].copy_from_slice(&(number as u64).to_le_bytes());
        Packet::new(end(self.claims), end(self.to), payload)
    }
}

#[derive(Default)]
pub struct Audit {
    /// Each packet's flow by its number, and whether the packet has arrived.
    packets: Vec<(Flow, bool)>,
    /// The senders and counters that each receiver index has had.
    counters: FxHashMap<u32, FxHashSet<(usize, u64)>>,
    /// Samples of key streams, of keepalives' tags and of ephemeral keys.
    unique: FxHashSet<u64>,
    history: FxHasher,
}

impl Audit {
    pub fn history(&self) -> u64 {
        self.history.finish()
    }

    pub fn next_number(&self) -> usize {
        self.packets.len()
    }

    pub fn issue(&mut self, flow: Flow) -> Packet {
        self.packets.push((flow, false));
        flow.packet(self.packets.len() - 1)
    }

    /// The flows of the packets in this range that have yet to arrive.
    pub fn missing(&self, numbers: Range<usize>) -> impl Iterator<Item = Flow> {
        let packets = self.packets[numbers].iter();
        packets.filter_map(|&(flow, has_arrived)| (!has_arrived).then_some(flow))
    }

    /// Panics unless the packet is one that was issued, and unchanged but for its TTL.
    pub fn identify(&self, packet: &Packet) -> (usize, Flow) {
        let number = word(&packet.payload, 0) as usize;
        let ttl = packet.ttl;
        let known = self.packets.get(number).map(|&(flow, _)| flow);
        let known = known.filter(|flow| {
            Packet {
                ttl,
                ..flow.packet(number)
            } == *packet
        });
        let flow = known.unwrap_or_else(|| panic!("integrity: nobody sent {packet:?}"));
        (number, flow)
    }

    pub fn note_delivered(&mut self, now: Duration, site: usize, number: usize) {
        (now, site, number).hash(&mut self.history);
        let (flow, has_arrived) = &mut self.packets[number];
        assert!(
            flow.to == site && flow.claims == flow.from,
            "wrong side: gateway {site} delivered packet {number} of {flow:?}"
        );
        assert!(
            !std::mem::replace(has_arrived, true),
            "delivered twice: packet {number} of {flow:?}"
        );
    }

    /// A repeated nonce shows in the header. If the header lies, or a key is repeated, it shows in
    /// the ciphertext.
    pub fn note_sent(&mut self, now: Duration, site: usize, datagram: &Packet) {
        let message = &datagram.payload;
        (now, site, datagram.to.port(), message).hash(&mut self.history);
        let index = |at| word(message, at) as u32;
        let (what, at) = match message[0] {
            1 => ("an ephemeral key", 8),
            2 => {
                // The indices are random, so an old session may have had them.
                self.counters.remove(&index(4));
                self.counters.remove(&index(8));
                ("an ephemeral key", 12)
            }
            3 => ("a cookie reply's nonce", 8),
            _ => {
                let (index, counter) = (index(4), word(message, 8));
                assert!(
                    (self.counters.entry(index).or_default()).insert((site, counter)),
                    "nonce: gateway {site} sent counter {counter} twice to index {index:#x}"
                );
                match message.len() {
                    KEEPALIVE_LEN => ("a keepalive's tag", DATA_HEADER_LEN),
                    _ => ("a key stream", DATA_HEADER_LEN + ZEROS.start),
                }
            }
        };
        let is_new = self.unique.insert(word(message, at));
        assert!(is_new, "nonce: gateway {site} repeated {what}");
    }
}

/// Describes a message for the printed history.
pub fn describe(message: &[u8]) -> String {
    let index = |at| word(message, at) as u32;
    match message[0] {
        1 => format!("initiation from {:08x}", index(4)),
        2 => format!("response from {:08x} for {:08x}", index(4), index(8)),
        3 => format!("cookie for {:08x}", index(4)),
        _ => {
            let (counter, len) = (word(message, 8), message.len() - KEEPALIVE_LEN);
            format!("data for {:08x}, counter {counter}, {len} bytes", index(4))
        }
    }
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

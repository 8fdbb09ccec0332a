//! The packets of one turn, on their way through the cipher.

use std::sync::Arc;

use arrayvec::ArrayVec;
use tightwire_crypto::{Cipher, Job, Key, TAG_LEN};
use tightwire_packet::{Ecn, UdpTemplate};
use tightwire_protocol::data::{HEADER_LEN, Header};

use crate::counters::Tally;
use crate::parcel::Label;
use crate::{BATCH, Cause, Frame, PortId, PortRoute};

/// Packets that follow each other, under one key.
pub(crate) struct Run {
    /// That of the first packet.
    pub label: Label,
    /// Keeps the key alive while another thread has the batch, even if its session ends meanwhile.
    pub key: Arc<Key>,
    /// That of the first packet.
    pub header: Header,
    pub len: usize,
}

pub(crate) struct OutboundRun {
    pub run: Run,
    pub route: Option<PortRoute>,
}

pub(crate) struct InboundRun {
    pub run: Run,
    /// The port by which its packets are expected to leave.
    pub exit: Option<PortId>,
}

/// A packet to be sealed or opened.
pub(crate) struct Packet {
    /// The text and the tag, or room for that. Sealing adds the headers.
    pub frame: Frame,
    /// Where the packet is instead, if it changes arenas.
    pub source: Option<Frame>,
    pub counter: u64,
    /// Its run's place in the batch.
    pub run: u8,
    pub ecn: Ecn,
    pub tally: Tally,
    pub refusal: Option<Cause>,
    /// Whether it takes its run's route, and so gets the outer headers.
    pub to_port: bool,
}

#[derive(Default)]
pub(crate) struct Batch {
    /// Its place among all of its lane.
    pub number: usize,
    pub outbound: ArrayVec<Packet, BATCH>,
    pub outbound_runs: ArrayVec<OutboundRun, BATCH>,
    pub inbound: ArrayVec<Packet, BATCH>,
    pub inbound_runs: ArrayVec<InboundRun, BATCH>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }

    pub fn room(&self) -> usize {
        BATCH - self.outbound.len() - self.inbound.len()
    }

    /// All the work that needs no peer's state.
    pub fn run(&mut self, cipher: &mut Cipher) {
        if !self.outbound.is_empty() {
            self.seal(cipher);
        }
        if !self.inbound.is_empty() {
            self.open(cipher);
        }
    }

    /// The same on a core that has none of the packets in its cache.
    pub fn run_from_afar(&mut self, cipher: &mut Cipher) {
        for packet in self.outbound.iter().chain(&self.inbound) {
            packet.frame.prefetch_headers();
        }
        self.run(cipher);
    }

    fn seal(&mut self, cipher: &mut Cipher) {
        let runs = &self.outbound_runs;
        cipher.seal(self.outbound.iter_mut().map(|packet| {
            let key = &runs[usize::from(packet.run)].run.key;
            match &packet.source {
                None => Job::in_place(key, packet.counter, &mut packet.frame),
                Some(text) => Job::copying(key, packet.counter, text, &mut packet.frame),
            }
        }));
        for packet in &mut self.outbound {
            let OutboundRun { run, route } = &runs[usize::from(packet.run)];
            let template = route.as_ref().map(|route| &route.template);
            packet.add_headers(run.header.receiver, template.filter(|_| packet.to_port));
        }
    }

    fn open(&mut self, cipher: &mut Cipher) {
        let authentic = cipher.open(self.inbound.iter_mut().map(|packet| {
            let key = &self.inbound_runs[usize::from(packet.run)].run.key;
            match &packet.source {
                None => Job::in_place(key, packet.counter, &mut packet.frame),
                Some(sealed) => {
                    let text = &mut packet.frame[..sealed.len() - TAG_LEN];
                    Job::copying(key, packet.counter, sealed, text)
                }
            }
        }));
        if authentic.count_ones() as usize != self.inbound.len() {
            for (packet, place) in self.inbound.iter_mut().zip(0..) {
                packet.refusal = (authentic >> place & 1 == 0).then_some(Cause::BadTag);
            }
        }
    }
}

impl Packet {
    #[inline(always)]
    fn add_headers(&mut self, receiver: u32, template: Option<&UdpTemplate>) {
        let counter = self.counter;
        let header = Header { receiver, counter };
        let Some(template) = template else {
            self.frame.grow_front(HEADER_LEN);
            return self.frame[..HEADER_LEN].copy_from_slice(&header.to_bytes());
        };
        self.frame.grow_front(template.headers_len() + HEADER_LEN);
        // An IPv4 ID from what is public anyway, and unique among the peer's recent packets.
        let id = (counter as u16).wrapping_add(receiver as u16);
        template.write(&mut self.frame, &header.to_bytes(), self.ecn, id);
    }
}

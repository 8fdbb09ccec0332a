//! The packets of one turn, and all the work on them that needs no peer's state.

use std::sync::Arc;

use arrayvec::ArrayVec;
use tightwire_crypto::{Cipher, Job, Key, TAG_LEN};
use tightwire_packet::{Ecn, UdpTemplate};
use tightwire_protocol::Endpoint;
use tightwire_protocol::data::{HEADER_LEN, Header};

use crate::counters::Tally;
use crate::parcel::Label;
use crate::policy::{Fate, Policy};
use crate::{BATCH, DropReason, Frame, PortRoute, origin};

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

/// A packet to be sealed.
pub(crate) struct Outbound {
    /// The text and room for the tag. Sealing adds the headers.
    pub frame: Frame,
    /// Where the text is instead, if the packet changes UMEMs.
    pub source: Option<Frame>,
    pub counter: u64,
    /// Its run's place in the batch.
    pub run: u8,
    pub ecn: Ecn,
    pub tally: Tally,
    /// Whether it takes its run's route, and so gets the outer headers.
    pub to_port: bool,
}

/// A packet to be opened.
pub(crate) struct Inbound {
    /// The text and the tag. Opening leaves what the fate says.
    pub frame: Frame,
    /// Where they are instead, if the packet is expected to change UMEMs.
    pub source: Option<Frame>,
    pub counter: u64,
    /// Of the text, with its padding.
    pub len: u16,
    pub run: u8,
    pub ecn: Ecn,
    pub fate: Fate,
}

#[derive(Default)]
pub(crate) struct Batch {
    /// Its place among all of its lane.
    pub number: usize,
    pub policy: Option<Arc<Policy>>,
    /// After `run`, bit i tells whether `inbound[i]` is authentic.
    pub authentic: u64,
    pub outbound: ArrayVec<Outbound, BATCH>,
    pub outbound_runs: ArrayVec<OutboundRun, BATCH>,
    pub inbound: ArrayVec<Inbound, BATCH>,
    pub inbound_runs: ArrayVec<Run, BATCH>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }

    pub fn room(&self) -> usize {
        BATCH - self.outbound.len() - self.inbound.len()
    }

    /// With fewer, fetching their state ahead costs more than it saves.
    pub(crate) fn has_many_peers(&self) -> bool {
        self.outbound_runs.len() + self.inbound_runs.len() > 8
    }

    pub fn run(&mut self, cipher: &mut Cipher) {
        if !self.outbound.is_empty() {
            self.seal(cipher);
        }
        if !self.inbound.is_empty() {
            self.open(cipher);
        }
    }

    /// The same on a core that has none of the packets in its cache.
    pub(crate) fn run_from_afar(&mut self, cipher: &mut Cipher) {
        for Outbound { frame, .. } in &self.outbound {
            frame.prefetch_headers();
            frame.prefetch_headroom();
        }
        (self.inbound.iter()).for_each(|packet| packet.frame.prefetch_headers());
        self.run(cipher);
    }

    #[inline(never)]
    fn seal(&mut self, cipher: &mut Cipher) {
        let runs = &self.outbound_runs;
        cipher.seal(self.outbound.iter_mut().map(|packet| {
            let key = &runs[usize::from(packet.run)].run.key;
            match &packet.source {
                None => Job::in_place(key, packet.counter, &mut packet.frame),
                Some(text) => Job::copying(key, packet.counter, text, &mut packet.frame),
            }
        }));
        let mut packets = self.outbound.iter_mut();
        for OutboundRun { run, route } in runs {
            let template = route.as_ref().map(|route| &route.template);
            for packet in packets.by_ref().take(run.len) {
                packet.add_headers(run.header.receiver, template.filter(|_| packet.to_port));
            }
        }
    }

    #[inline(never)]
    fn open(&mut self, cipher: &mut Cipher) {
        let runs = &self.inbound_runs;
        self.authentic = cipher.open(self.inbound.iter_mut().map(|packet| {
            let key = &runs[usize::from(packet.run)].key;
            match &packet.source {
                None => Job::in_place(key, packet.counter, &mut packet.frame),
                Some(sealed) => {
                    let text = &mut packet.frame[..sealed.len() - TAG_LEN];
                    Job::copying(key, packet.counter, sealed, text)
                }
            }
        }));
        let Some(policy) = &self.policy else { return };
        if self.has_many_peers() && policy.has_large_table {
            let tunnel = |packet: &Inbound| runs[usize::from(packet.run)].label.peer().tunnel;
            let opened = self.inbound.iter().enumerate();
            let opened = opened.filter(|(place, _)| self.authentic >> place & 1 == 1);
            policy.prefetch_sources(opened.map(|(_, it)| (tunnel(it), &*it.frame)));
        }
        let (mut packets, mut authentic) = (self.inbound.iter_mut(), self.authentic);
        for run in runs {
            let mut judge = policy.judge(run.label.peer());
            for packet in packets.by_ref().take(run.len) {
                if authentic & 1 == 1 {
                    packet.frame.truncate(packet.len.into());
                    packet.fate = match run.len {
                        1 => judge.decide::<false>(&mut packet.frame, packet.ecn),
                        _ => judge.decide::<true>(&mut packet.frame, packet.ecn),
                    };
                }
                authentic >>= 1;
            }
        }
    }
}

impl Outbound {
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

impl Inbound {
    /// Until it has been opened.
    pub(crate) const UNPROVEN: Fate = Fate::KernelDrops(DropReason::BadTag);

    /// Where it came from.
    #[inline(always)]
    pub fn origin(&mut self) -> Option<Endpoint> {
        match (&mut self.source, self.fate) {
            (Some(source), _) => origin::read(source, 0),
            (None, Fate::Port(_, header)) => origin::read(&mut self.frame, header.into()),
            (None, _) => origin::read(&mut self.frame, 0),
        }
    }
}

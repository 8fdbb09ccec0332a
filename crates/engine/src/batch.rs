//! The packets of one turn, on their way through the cipher.

use std::sync::Arc;

use arrayvec::ArrayVec;
use tightwire_crypto::{Cipher, Job, Key, TAG_LEN};
use tightwire_packet::{Ecn, UdpTemplate};
use tightwire_protocol::{Endpoint, PeerId, data};

use crate::{BATCH, Frame, PortId, TunnelId};

/// A peer among those of all tunnels.
#[derive(Clone, Copy)]
pub(crate) struct PeerRef {
    pub tunnel: TunnelId,
    pub peer: PeerId,
}

/// A key's place in its batch.
#[derive(Clone, Copy)]
pub(crate) struct KeyRef(u8);

/// A packet to be sealed.
pub(crate) struct Outbound {
    /// Headers, then the text from `text_start` on, then room for the tag.
    pub frame: Frame,
    /// Where the text and room for a tag are instead, if the packet changes arenas.
    pub source: Option<Frame>,
    pub text_start: u8,
    pub key: KeyRef,
    pub counter: u64,
    pub to: PeerRef,
    /// Without a port, the frame holds only the data message.
    pub port: Option<PortId>,
    pub ecn: Ecn,
    pub from_port: bool,
}

/// A packet to be opened.
pub(crate) struct Inbound {
    /// The text and the tag.
    pub frame: Frame,
    /// Where they are instead, if the packet is expected to change arenas.
    pub source: Option<Frame>,
    pub key: KeyRef,
    pub header: data::Header,
    pub from: PeerRef,
    pub endpoint: Endpoint,
    pub ecn: Ecn,
    pub from_port: bool,
}

#[derive(Default)]
pub(crate) struct Batch {
    pub outbound: ArrayVec<Outbound, BATCH>,
    pub inbound: ArrayVec<Inbound, BATCH>,
    /// After `run`, bit i tells whether `inbound[i]` is authentic.
    pub authentic: u64,
    /// Keeps keys alive while a worker has the batch, even if their sessions end meanwhile.
    pub keys: ArrayVec<Arc<Key>, BATCH>,
}

impl Batch {
    /// A run of packets under one key takes one reference.
    #[inline]
    pub fn refer(&mut self, key: &Arc<Key>) -> KeyRef {
        if !self.keys.last().is_some_and(|last| Arc::ptr_eq(last, key)) {
            self.keys.push(Arc::clone(key));
        }
        KeyRef(self.keys.len() as u8 - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }

    /// All the work that grows with a packet's length, and needs no peer's state.
    pub fn run(&mut self, cipher: &mut Cipher) {
        if !self.outbound.is_empty() {
            self.seal(cipher);
        }
        if !self.inbound.is_empty() {
            self.open(cipher);
        }
    }

    fn seal(&mut self, cipher: &mut Cipher) {
        cipher.seal(self.outbound.iter_mut().map(|packet| {
            let key = &self.keys[usize::from(packet.key.0)];
            let message = &mut packet.frame[packet.text_start.into()..];
            match &packet.source {
                None => Job::in_place(key, packet.counter, message),
                Some(text) => {
                    Job::copying(key, packet.counter, &text[..text.len() - TAG_LEN], message)
                }
            }
        }));
        for packet in &mut self.outbound {
            if packet.port.is_some() {
                let message_start = usize::from(packet.text_start) - data::HEADER_LEN;
                UdpTemplate::complete(&mut packet.frame, message_start);
            }
        }
    }

    fn open(&mut self, cipher: &mut Cipher) {
        self.authentic = cipher.open(self.inbound.iter_mut().map(|packet| {
            let (key, counter) = (&self.keys[usize::from(packet.key.0)], packet.header.counter);
            match &packet.source {
                None => Job::in_place(key, counter, &mut packet.frame),
                Some(sealed) => {
                    let text = &mut packet.frame[..sealed.len() - TAG_LEN];
                    Job::copying(key, counter, sealed, text)
                }
            }
        }));
    }
}

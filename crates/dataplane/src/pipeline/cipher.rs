//! Encrypts and decrypts a batch. This stage changes no peer's state, so any thread can run it.

use arrayvec::ArrayVec;
use tightwire_crypto::{Cipher, Job, TAG_LEN};
use tightwire_protocol::Instant;
use tightwire_protocol::data::{HEADER_LEN, Header};

use super::batch::{CipherWork, OwnedKeys, Run, RunKeys, split_runs};
use super::{Action, Batch, Packet, Peers};
use crate::{BATCH, DropReason, PortRoute};

/// Where the runs' keys are.
#[derive(Clone, Copy)]
enum Keys<'a> {
    Borrowed(&'a Peers, Instant),
    Owned(&'a [OwnedKeys]),
}

impl<'a> Keys<'a> {
    #[inline(always)]
    fn of(self, run: &Run) -> RunKeys<'a> {
        match self {
            Self::Borrowed(peers, now) => peers.keys_of(now, run),
            Self::Owned(all) => RunKeys {
                key: &all[run.keys].key,
                route: all[run.keys].route.as_ref(),
            },
        }
    }
}

impl Batch {
    /// Runs the cipher on the lane, straight after `assign_keys`.
    #[inline]
    pub fn crypt_on_lane(&mut self, now: Instant, cipher: &mut Cipher, peers: &Peers) {
        match self.keys.is_empty() {
            true => self.crypt_with(cipher, Keys::Borrowed(peers, now)),
            false => self.crypt(cipher),
        }
    }

    /// Runs the cipher on a core that has none of the packets in its cache.
    pub fn crypt_elsewhere(&mut self, cipher: &mut Cipher) {
        for packet in &self.packets.0 {
            packet.frame.prefetch_at(packet.text_offset.into());
            if packet.action == Action::Encrypt {
                packet.frame.prefetch_headroom();
            }
        }
        self.crypt(cipher);
    }

    /// Starts to fetch what the later stages read of a batch that another core has decrypted.
    pub fn prefetch_decrypted(&self) {
        if self.to_decrypt > 0 {
            (self.packets.0.iter()).for_each(|it| it.frame.prefetch_headers());
        }
    }

    /// Runs the cipher with the batch's own references to the keys.
    pub fn crypt(&mut self, cipher: &mut Cipher) {
        let owned = std::mem::take(&mut self.keys);
        self.crypt_with(cipher, Keys::Owned(&owned));
        self.keys = owned;
    }

    #[inline(always)]
    fn crypt_with(&mut self, cipher: &mut Cipher, keys: Keys) {
        if self.to_encrypt > 0 {
            self.encrypt(cipher, keys);
        }
        if self.to_decrypt > 0 {
            self.decrypt(cipher, keys);
        }
    }

    #[inline(never)]
    fn encrypt(&mut self, cipher: &mut Cipher, keys: Keys) {
        let is_ours = |it: &(&Run, &mut [Packet])| it.0.work == CipherWork::Encrypt;
        let (mut jobs, mut routes) = (ArrayVec::new(), ArrayVec::<_, BATCH>::new());
        for (run, packets) in split_runs(&self.runs, &mut self.packets).filter(is_ours) {
            let RunKeys { key, route } = keys.of(run);
            routes.push(route);
            jobs.extend((run.header.counter..).zip(packets).map(
                #[inline(always)]
                |(counter, packet)| {
                    match packet
                        .input_frame
                        .map(|index| &self.input_frames[usize::from(index)])
                    {
                        None => Job::in_place(key, counter, &mut packet.frame),
                        Some(text) => Job::copying(
                            key,
                            counter,
                            &text[..text.len() - TAG_LEN],
                            &mut packet.frame,
                        ),
                    }
                },
            ));
        }
        cipher.seal_batch(&mut jobs);
        drop(jobs);
        let runs = split_runs(&self.runs, &mut self.packets).filter(is_ours);
        for ((run, packets), &route) in runs.zip(&routes) {
            encapsulate(packets, run.header, route);
        }
    }

    #[inline(never)]
    fn decrypt(&mut self, cipher: &mut Cipher, keys: Keys) {
        let is_ours = |it: &(&Run, &mut [Packet])| it.0.work == CipherWork::Decrypt;
        let mut jobs = ArrayVec::new();
        for (run, packets) in split_runs(&self.runs, &mut self.packets).filter(is_ours) {
            let key = keys.of(run).key;
            jobs.extend(packets.iter_mut().map(
                #[inline(always)]
                |packet| {
                    let (start, counter) = (usize::from(packet.text_offset), packet.counter);
                    match packet
                        .input_frame
                        .map(|index| &self.input_frames[usize::from(index)])
                    {
                        None => Job::in_place(key, counter, &mut packet.frame[start..]),
                        Some(message) => {
                            let text = &mut packet.frame[start..message.len() - TAG_LEN];
                            Job::copying(key, counter, &message[start..], text)
                        }
                    }
                },
            ));
        }
        let authentic = cipher.open_batch(&mut jobs);
        drop(jobs);
        if (authentic.count_ones() as usize) < self.to_decrypt {
            let packets = (self.packets.0.iter_mut()).filter(|it| it.action == Action::Decrypt);
            for (_, forged) in packets
                .enumerate()
                .filter(|(job, _)| authentic >> job & 1 == 0)
            {
                forged.action = Action::Drop(DropReason::BadTag);
            }
        }
    }
}

/// Adds the WireGuard header, and with a route also the UDP, IP and Ethernet headers. This follows
/// the cipher because the UDP checksum covers the ciphertext.
#[inline(never)]
fn encapsulate(packets: &mut [Packet], first: Header, route: Option<&PortRoute>) {
    // The commonest layout gets its own copy of the loop, in which every offset is a constant.
    match route {
        Some(it) if it.template.is_untagged_ipv4() => add_headers(packets, first, Some(it)),
        _ => add_headers(packets, first, route),
    }
}

#[inline(always)]
fn add_headers(packets: &mut [Packet], first: Header, route: Option<&PortRoute>) {
    for (counter, packet) in (first.counter..).zip(packets) {
        let (frame, header) = (&mut packet.frame, Header { counter, ..first }.to_bytes());
        let Some(PortRoute { port, template, .. }) = route.filter(|_| packet.uses_port) else {
            frame.grow_front(HEADER_LEN);
            frame[..HEADER_LEN].copy_from_slice(&header);
            packet.action = Action::SendUdp;
            continue;
        };
        frame.grow_front(template.headers_len() + HEADER_LEN);
        // The IPv4 ID is made of public values, and is unique among the peer's recent packets.
        let id = (counter as u16).wrapping_add(first.receiver as u16);
        template.write(frame, &header, packet.ecn, id);
        packet.action = Action::Transmit(*port);
    }
}

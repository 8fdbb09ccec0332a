//! A process's writable memory, searched for keys.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use tightwire_crypto::{Cipher, Job, Key};
use tightwire_protocol::data::{HEADER_LEN, Header};

use crate::Gateway;
use crate::network::{Family, Site};
use crate::rig::{DATA, Network, message_type};
use crate::traffic::Pipe;

const PAGE: usize = 4096;

pub type Secret = [u8; 32];

/// Each mapping, without its pages of zeros.
pub struct MemoryDump(Vec<Region>);

struct Region {
    /// The mapping's line in `/proc/PID/maps`.
    name: String,
    bytes: Vec<u8>,
}

impl MemoryDump {
    pub fn of(process: u32) -> Self {
        let memory = File::open(format!("/proc/{process}/mem")).unwrap();
        let region = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
            let mut all = vec![0; (end - start) as usize];
            // The read fails if the mapping has gone, or is a socket's ring. If the mapping has only
            // shrunk meanwhile, its start has been read all the same.
            if memory.read_exact_at(&mut all, start).is_err() && all.iter().all(|&it| it == 0) {
                return None;
            }
            let pages = all.chunks(PAGE).filter(|page| **page != [0; PAGE]);
            Some(Region {
                name: line.into(),
                bytes: Vec::from_iter(pages).concat(),
            })
        };
        let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
        let writable = maps.lines().filter(|line| line.contains(" rw"));
        Self(writable.filter_map(region).collect())
    }

    /// Tries every 32 bytes that look random and are aligned like a key on the heap.
    pub fn find(&self, mut is_it: impl FnMut(&Secret) -> bool) -> Option<Secret> {
        let looks_random = |bytes: &Secret| {
            let mut is_seen = [false; 256];
            (bytes.iter()).for_each(|&byte| is_seen[usize::from(byte)] = true);
            let high = bytes.iter().filter(|&&byte| byte >= 0x80).count();
            high >= 3 && is_seen.iter().filter(|&&it| it).count() >= 22
        };
        let private = self.0.iter().filter(|it| it.name.contains(" rw-p"));
        let windows = private.flat_map(|it| it.bytes.windows(32).step_by(8));
        let candidates = windows.map(|it| Secret::try_from(it).unwrap());
        candidates.filter(looks_random).find(|it| is_it(it))
    }

    /// The key that opens this data message.
    pub fn key_of(&self, message: &[u8]) -> Option<Secret> {
        let (counter, mut cipher) = (Header::parse(message).unwrap().counter, Cipher::new());
        self.find(|candidate| {
            let (key, mut sealed) = (Key::new(candidate), message[HEADER_LEN..].to_vec());
            cipher.open([Job::in_place(&key, counter, &mut sealed)]) == 1
        })
    }

    /// The mappings that hold at least three of the secret's eight words, in any place and order,
    /// because SIMD code spreads a key over its registers.
    pub fn mappings_with(&self, secret: &Secret) -> Vec<&str> {
        let words = secret.as_chunks::<4>().0;
        let mut begins_word = [false; 256];
        (words.iter()).for_each(|word| begins_word[usize::from(word[0])] = true);
        self.places(|bytes| {
            let windows = bytes
                .windows(4)
                .filter(|it| begins_word[usize::from(it[0])]);
            let found = windows.filter_map(|it| words.iter().position(|word| word == it));
            found.fold(0u8, |all, word| all | 1 << word).count_ones() >= 3
        })
    }

    /// The mappings that have the end of this text. The allocator overwrites a freed block's start.
    pub fn mappings_with_text(&self, text: &str) -> Vec<&str> {
        let end = &text.as_bytes()[text.len() - 20..];
        self.places(|bytes| (bytes.windows(end.len())).any(|it| it[0] == end[0] && it == end))
    }

    fn places(&self, has_it: impl Fn(&[u8]) -> bool) -> Vec<&str> {
        let regions = self.0.iter().filter(|it| has_it(&it.bytes));
        regions.map(|it| it.name.as_str()).collect()
    }
}

/// Finds the gateway's send key and receive key for a site in its memory.
pub fn session_keys(network: &Network, gateway: &Gateway, site: &Site) -> [Secret; 2] {
    let (near, far) = (network.near.host(Family::V4), site.host(Family::V4));
    let messages = [(&near, &far), (&far, &near)].map(|(from, to)| {
        let tap = network.wan_tap();
        Pipe::open(from, to).unwrap().carry(&[7; 100]).unwrap();
        let found = tap.find(|it| message_type(it) == Some(DATA) && it.payload.len() == 160);
        found.unwrap().payload
    });
    let dump = MemoryDump::of(gateway.id());
    messages.map(|message| dump.key_of(&message).expect("a key in use is in memory"))
}

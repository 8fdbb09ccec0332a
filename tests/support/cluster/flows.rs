//! Steady traffic while something fails, and a capture of what the WAN has carried meanwhile.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::network::{Host, Link};
use crate::rig::{DATA, INITIATION, message_type};
use crate::traffic::{Pipe, Tap, UdpFrame};
use crate::{Guest, wait_until};

/// The flows for each pair of hosts. They miss one of three next hops less than once in 100,000
/// runs.
pub const FLOWS: usize = 32;
const MARKER: &[u8] = b"PLAINTXT";
const INTERVAL: Duration = Duration::from_millis(100);

/// UDP flows that each send ten datagrams a second, until this is dropped.
pub struct Flows(Arc<Mutex<State>>);

struct State {
    start: Instant,
    /// Each flow, and the send time of its latest datagram that has arrived.
    pipes: Vec<(Pipe, Option<Instant>)>,
    taps: Vec<(Tap, Vec<Vec<u8>>)>,
}

impl Flows {
    /// Each flow of a pair has a distinct length, which identifies it even when encrypted.
    pub fn start(pairs: &[(Host, Host)], watched: &[Link]) -> Self {
        let open = |(from, to): &(Host, Host)| {
            let pipe = Pipe::open(from, to).unwrap();
            pipe.sink.set_nonblocking(true).unwrap();
            (pipe, None)
        };
        let each = pairs.iter().flat_map(|pair| [pair; FLOWS]);
        let tap = |link| (Tap::open(link).unwrap(), Vec::new());
        let state = Arc::new(Mutex::new(State {
            start: Instant::now(),
            pipes: each.map(open).collect(),
            taps: watched.iter().map(tap).collect(),
        }));
        let weak = Arc::downgrade(&state);
        thread::spawn(move || keep_sending(weak));
        Self(state)
    }

    /// Waits until each flow has delivered a datagram that was sent after this call.
    #[track_caller]
    pub fn wait_for_all(&self) {
        let start = Some(Instant::now());
        let have_arrived = || (self.0.lock().unwrap().pipes.iter()).all(|(_, sent)| *sent > start);
        wait_until("all flows", have_arrived);
    }

    /// Every flow must resume within five seconds of `failure`, except on an emulated machine.
    #[track_caller]
    pub fn assert_survive(&self, what: &str, failure: impl FnOnce()) {
        let start = Instant::now();
        failure();
        self.wait_for_all();
        let took = start.elapsed();
        println!("all flows were back {took:.1?} after {what}");
        assert!(took < Duration::from_secs(5) || Guest::current().is_some());
    }

    /// The datagrams that have crossed one of the watched links so far.
    pub fn captured(&self, link: usize) -> Vec<UdpFrame> {
        let mut state = self.0.lock().unwrap();
        state.collect();
        let frames = state.taps[link].1.iter();
        frames.filter_map(|it| UdpFrame::parse(it)).collect()
    }

    pub fn assert_no_plaintext(&self) {
        let mut state = self.0.lock().unwrap();
        state.collect();
        for (_, frames) in &state.taps {
            assert!(!frames.is_empty());
            let is_plain = |frame: &&Vec<u8>| frame.windows(MARKER.len()).any(|it| it == MARKER);
            assert_eq!(frames.iter().find(is_plain), None);
        }
    }

    /// `link` must carry each message once. The receiver index identifies a session key, and
    /// session keys differ if their ephemeral keys do.
    pub fn assert_no_nonce_reused(&self, link: usize) {
        let (mut nonces, mut ephemerals) = (HashSet::new(), HashSet::new());
        for frame in self.captured(link) {
            let is_new = match message_type(&frame) {
                Some(DATA) => nonces.insert(frame.payload[4..16].to_vec()),
                Some(INITIATION) => ephemerals.insert(frame.payload[8..40].to_vec()),
                _ => true,
            };
            assert!(is_new, "{frame:?}");
        }
        assert!(nonces.len() > FLOWS && !ephemerals.is_empty());
    }
}

fn keep_sending(state: Weak<Mutex<State>>) {
    while let Some(state) = state.upgrade() {
        state.lock().unwrap().send_round();
        thread::sleep(INTERVAL);
    }
}

impl State {
    fn send_round(&mut self) {
        self.collect();
        let now = (self.start.elapsed().as_nanos() as u64).to_le_bytes();
        for (number, (pipe, _)) in self.pipes.iter().enumerate() {
            let padding = vec![0; 16 * (number % FLOWS)];
            pipe.send(&[&now, MARKER, &padding].concat()).unwrap();
        }
    }

    fn collect(&mut self) {
        let mut stamp = [0; 8];
        for (pipe, sent) in &mut self.pipes {
            while pipe.sink.recv(&mut stamp).is_ok() {
                *sent = Some(self.start + Duration::from_nanos(u64::from_le_bytes(stamp)));
            }
        }
        for (tap, frames) in &mut self.taps {
            frames.extend(tap.drain().unwrap());
        }
    }
}

//! Handshakes with a side that is under load, and so demands a cookie.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use blake2::digest::consts::U16;
use blake2::digest::{KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac, Digest};
use rand::Rng;
use tightwire_tests::network::{Family, Site};
use tightwire_tests::rig::{
    COOKIE, INITIATION, Initiator, Network, Setup, exclusive_cpus, message_type,
};
use tightwire_tests::traffic::{Pipe, Tap, UdpFrame};
use tightwire_tests::{Tunnel, wait_until};

const INITIATION_LENGTH: usize = 148;
const MAC1: usize = 116;
const MAC2: usize = 132;
/// Twice the queue length that puts Linux under load. The load state lasts a second, so the pauses
/// leave time for genuine messages without ending it.
const BURST: usize = 1024;
const PAUSE: Duration = Duration::from_millis(100);
/// Each retry takes five seconds, and a burst may crowd out a few.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);
/// The load state sometimes lapses, and a handshake may then succeed without a cookie.
const ATTEMPTS: usize = 5;

/// A flood of initiations from the router, in which only mac1 is valid.
struct Load {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    cookies: AtomicU64,
}

impl Load {
    /// Returns once `tunnel` on `site` answers with cookies.
    fn start(network: &Network, site: &Site, tunnel: &Tunnel) -> Self {
        let outer = network.setup.outer;
        let socket = network.router.host(site, outer).udp_socket().unwrap();
        let target = (site.outside(outer).address, tunnel.listen_port).into();
        let message = initiation(tunnel.private_key.public_key().as_bytes());
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread = thread::spawn(move || send_bursts(&socket, target, &message, &theirs));
        let load = Self {
            shared,
            thread: Some(thread),
        };
        load.wait_for_cookies();
        load
    }

    fn wait_for_cookies(&self) {
        let cookies = || self.shared.cookies.load(Relaxed);
        let before = cookies();
        wait_until("cookie replies", || cookies() > before);
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        // If the thread has panicked, it has printed why, and the test fails for lack of cookies.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn initiation(responder: &[u8; 32]) -> [u8; INITIATION_LENGTH] {
    let mut message = [0; INITIATION_LENGTH];
    message[..4].copy_from_slice(&INITIATION.to_le_bytes());
    rand::rng().fill_bytes(&mut message[4..MAC1]);
    let key = Blake2s256::digest([&b"mac1----"[..], responder].concat());
    let mac = Blake2sMac::<U16>::new_from_slice(&key)
        .unwrap()
        .chain_update(&message[..MAC1]);
    message[MAC1..MAC2].copy_from_slice(&mac.finalize().into_bytes());
    message
}

fn send_bursts(socket: &UdpSocket, target: SocketAddr, message: &[u8], shared: &Shared) {
    let mut reply = [0; 256];
    while !shared.stop.load(Relaxed) {
        socket.set_nonblocking(false).unwrap();
        for _ in 0..BURST {
            socket.send_to(message, target).unwrap();
        }
        thread::sleep(PAUSE);
        socket.set_nonblocking(true).unwrap();
        while let Ok(length) = socket.recv(&mut reply) {
            // A cookie reply names the initiation's sender.
            if length == 64 && reply[..4] == COOKIE.to_le_bytes() && reply[4..8] == message[4..8] {
                shared.cookies.fetch_add(1, Relaxed);
            }
        }
    }
}

/// Opens a session by sending through `pipe`. Returns whether the initiation that succeeded, as
/// seen by `tap`, carried a cookie.
fn connects_with_a_cookie(pipe: &Pipe, tap: &Tap) -> bool {
    pipe.send(b"through the crowd").unwrap();
    let arrived = pipe.receive(HANDSHAKE_LIMIT).unwrap();
    assert_eq!(arrived.as_deref(), Some(&b"through the crowd"[..]));
    let frames = tap.drain().unwrap();
    let mut frames = frames.iter().filter_map(|frame| UdpFrame::parse(frame));
    let last = frames
        .rfind(|frame| message_type(frame) == Some(INITIATION))
        .unwrap();
    last.payload[MAC2..] != [0; 16]
}

#[test]
fn gateway_under_load_gives_cookies_and_admits_the_peer_that_returns_one() {
    let _exclusive = exclusive_cpus();
    for outer in Family::BOTH {
        let attempt = |_| {
            let network = Setup::FAST
                .over(outer)
                .initiated_by(Initiator::Stock)
                .network();
            let gateway = network.start();
            let load = Load::start(&network, &network.near, &network.ours);
            let tap = Tap::open(&network.router.link(&network.far).unwrap()).unwrap();
            let used_cookie = connects_with_a_cookie(&network.inbound(Family::V4), &tap);

            // The load is still there, and the fast path works beside it.
            load.wait_for_cookies();
            network.warm_up(&gateway);
            let handshakes = gateway.status().unwrap().handshakes;
            assert!(handshakes.cookies_sent > 0);
            assert_eq!(handshakes.completed, 1);
            used_cookie
        };
        assert!((0..ATTEMPTS).any(attempt), "the peer never needed a cookie");
    }
}

#[test]
fn gateway_returns_the_cookie_of_a_peer_under_load() {
    let _exclusive = exclusive_cpus();
    let attempt = |_| {
        let network = Setup::FAST.network();
        let gateway = network.start();
        let load = Load::start(&network, &network.far, &network.theirs);
        let tap = network.wan_tap();
        let used_cookie = connects_with_a_cookie(&network.outbound(Family::V4), &tap);

        load.wait_for_cookies();
        let handshakes = gateway.status().unwrap().handshakes;
        assert_eq!(handshakes.cookies_received > 0, used_cookie);
        assert_eq!(handshakes.completed, 1);
        used_cookie
    };
    assert!(
        (0..ATTEMPTS).any(attempt),
        "the gateway never needed a cookie"
    );
}

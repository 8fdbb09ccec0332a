//! Handshake floods, and thousands of peers at once.

use std::iter;
use std::net::{Ipv4Addr, SocketAddr};

use tightwire_protocol::{Action, Endpoint, PeerConfig, PeerId, PrivateKey, Tunnel};

use crate::sim::*;

const INITIATION: u8 = 1;
const RESPONSE: u8 = 2;
const COOKIE: u8 = 3;
/// More than any queue of a tunnel with one peer holds.
const FLOOD: u32 = 5_000;

fn attacker(number: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(0xc612_0000 + number), 9).into()
}

fn tunnel(side: usize, peer: PeerConfig) -> Tunnel {
    let mut tunnel = Tunnel::new(private_key(side), [side as u8; 32]);
    tunnel.set_wall_clock(at(0), START);
    tunnel.add_peer(at(0), PEER, peer).unwrap();
    tunnel
}

fn arrive(tunnel: &mut Tunnel, millis: u64, from: SocketAddr, message: &[u8]) {
    tunnel.handle_datagram(at(millis), Endpoint::new(from, None), message);
}

/// Sends initiations in which only mac1 is valid.
fn flood(tunnel: &mut Tunnel, millis: u64, sources: impl Iterator<Item = SocketAddr>) {
    let mut message = [9; 148];
    message[..4].copy_from_slice(&[INITIATION, 0, 0, 0]);
    repair_mac1(&mut message, public_key(B));
    sources.for_each(|from| arrive(tunnel, millis, from, &message));
}

fn sent(tunnel: &mut Tunnel) -> Vec<(SocketAddr, Vec<u8>)> {
    let sends = iter::from_fn(|| tunnel.poll_action()).filter_map(|action| match action {
        Action::Send { to, message, .. } => Some((to.remote(), message.to_vec())),
        _ => None,
    });
    sends.collect()
}

/// Processes B's whole queue, and returns the first message for A.
fn answer(b: &mut Tunnel, millis: u64) -> Option<Vec<u8>> {
    while b.process_handshakes(at(millis), 16) {}
    let mut answers = sent(b).into_iter();
    answers.find(|it| it.0 == addr(A)).map(|it| it.1)
}

/// A, and its first initiation.
fn initiator() -> (Tunnel, Vec<u8>) {
    let mut a = tunnel(A, peer_config(B));
    a.initiate(at(0), PEER);
    let initiation = sent(&mut a).remove(0).1;
    (a, initiation)
}

/// Tunnel B, with no endpoint configured for A.
fn hub() -> Tunnel {
    let (endpoint, config) = (None, peer_config(A));
    tunnel(B, PeerConfig { endpoint, ..config })
}

/// The hub, and A's second initiation, which has its cookie at 6 s.
fn hub_and_initiation_with_cookie() -> (Tunnel, Vec<u8>) {
    let ((mut a, first), mut b) = (initiator(), hub());
    flood(&mut b, 0, (0..512).map(attacker));
    arrive(&mut b, 0, addr(A), &first);
    arrive(&mut a, 0, addr(B), &answer(&mut b, 0).unwrap());
    a.handle_timeout(at(6_000));
    (b, sent(&mut a).remove(0).1)
}

/// Whether A's initiation gets a cookie if it comes right after a flood.
fn gets_a_cookie(b: &mut Tunnel, sources: impl Iterator<Item = SocketAddr>) -> bool {
    flood(b, 0, sources);
    arrive(b, 0, addr(A), &initiator().1);
    answer(b, 0).is_some_and(|message| message[0] == COOKIE)
}

#[test]
fn a_flood_from_a_hundred_sources_leaves_room_for_a_newcomer() {
    let sources = (0..FLOOD).map(|number| attacker(number % 100));
    assert!(gets_a_cookie(&mut hub(), sources));
}

#[test]
fn a_flood_from_ever_new_sources_leaves_room_for_the_address_of_a_peer() {
    let (mut b, forged) = (hub(), || (0..FLOOD).map(attacker));
    assert!(!gets_a_cookie(&mut b, forged()));
    assert_eq!(counter(&b, "cookies_sent"), 3_072);

    // A NAT may have given the peer another port.
    b.set_endpoint(at(0), PEER, (addr(A).ip(), 1).into());
    assert!(gets_a_cookie(&mut b, forged()));
    b.set_endpoint(at(0), PEER, address("192.0.2.9:1"));
    assert!(!gets_a_cookie(&mut b, forged()));

    b.remove_peer(PEER);
    b.add_peer(at(0), PEER, peer_config(A)).unwrap();
    assert!(gets_a_cookie(&mut b, forged()));
    b.remove_peer(PEER);
    assert!(!gets_a_cookie(&mut b, forged()));
}

#[test]
fn a_peer_whose_address_is_forged_can_use_the_shared_class() {
    let mut b = hub();
    flood(&mut b, 0, iter::repeat_n(addr(A), FLOOD as usize));
    b.process_handshakes(at(0), 1);
    let refused = counter(&b, "handshake_queue_full");
    arrive(&mut b, 0, addr(A), &initiator().1);
    assert_eq!(counter(&b, "handshake_queue_full"), refused);
}

/// A gateway that is short of CPU time needs longer for a full queue than the sender waits.
#[test]
fn a_cookie_does_not_wait_behind_a_flood() {
    for (mut b, sources) in [(hub(), 1), (tunnel(B, peer_config(A)), FLOOD)] {
        flood(&mut b, 0, (0..FLOOD).map(|it| attacker(it % sources)));
        // This frees slots in every class that the flood has filled.
        b.process_handshakes(at(0), 1);
        arrive(&mut b, 0, addr(A), &initiator().1);
        b.process_handshakes(at(0), 1);
        let is_for_a = |(to, message): &(_, Vec<u8>)| (*to, message[0]) == (addr(A), COOKIE);
        assert!(sent(&mut b).iter().any(is_for_a), "{sources} sources");
    }
}

#[test]
fn no_cookie_is_made_for_a_sender_that_has_given_up() {
    for (millis, cookies) in [(4_500, 512), (4_501, 0)] {
        let mut b = hub();
        flood(&mut b, 0, (0..512).map(attacker));
        answer(&mut b, millis);
        assert_eq!(counter(&b, "cookies_sent"), cookies);
        assert_eq!(counter(&b, "handshake_queue_full"), 512 - cookies);
    }
}

#[test]
fn a_message_with_a_cookie_passes_all_that_have_none() {
    let (mut b, initiation) = hub_and_initiation_with_cookie();
    flood(&mut b, 6_000, (0..FLOOD).map(attacker));
    arrive(&mut b, 6_000, addr(A), &initiation);
    assert!(b.process_handshakes(at(6_000), 1));
    let (to, message) = sent(&mut b).pop().unwrap();
    assert_eq!((to, message[0]), (addr(A), RESPONSE));
}

#[test]
fn a_cookie_counts_also_if_it_came_just_before_the_load() {
    let (mut b, initiation) = hub_and_initiation_with_cookie();
    arrive(&mut b, 6_000, addr(A), &initiation);
    flood(&mut b, 6_000, (0..FLOOD).map(attacker));
    assert_eq!(answer(&mut b, 6_000).unwrap()[0], RESPONSE);
}

#[test]
fn no_work_is_spent_on_a_message_whose_sender_has_given_up() {
    for (millis, answers) in [(4_500, 1), (4_501, 0)] {
        let mut b = hub();
        arrive(&mut b, 0, addr(A), &initiator().1);
        answer(&mut b, millis);
        assert_eq!(counter(&b, "responses_sent"), answers);
        assert_eq!(counter(&b, "handshake_queue_full"), 1 - answers);
    }
}

fn with_peers(count: u32, endpoint: impl Fn(u32) -> Option<SocketAddr>) -> Tunnel {
    let mut b = Tunnel::new(private_key(B), [0; 32]);
    for number in 0..count {
        let mut key = [7; 32];
        key[1..5].copy_from_slice(&number.to_le_bytes());
        let config = PeerConfig {
            public_key: PrivateKey::from_bytes(key).public_key(),
            endpoint: endpoint(number),
            ..peer_config(A)
        };
        b.add_peer(at(0), PeerId(number), config).unwrap();
    }
    b
}

#[test]
fn the_queue_has_room_for_all_peers_at_once() {
    let mut b = with_peers(FLOOD, |_| None);
    flood(&mut b, 0, (0..FLOOD).map(attacker));
    assert_eq!(counter(&b, "handshake_queue_full"), 0);
}

#[test]
fn initiations_go_out_in_small_bursts_and_once_for_each_peer() {
    let mut b = with_peers(100, |number| Some(attacker(number)));
    for number in (0..100).chain(0..100) {
        b.initiate(at(0), PeerId(number));
    }
    b.remove_peer(PeerId(99));
    let mut rounds = vec![sent(&mut b)];
    while b.poll_timeout() == Some(at(0)) {
        b.handle_timeout(at(0));
        rounds.push(sent(&mut b));
    }
    assert!(rounds.iter().all(|round| round.len() <= 8));
    let called = rounds.concat().into_iter().map(|it| it.0);
    assert!(called.eq((0..99).map(attacker)));
}

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use tightwire_sys::PollSet;

use super::*;

/// Returns each datagram with its origin and TOS byte.
fn receive(sockets: &Sockets, count: usize) -> Vec<(Vec<u8>, Endpoint, u8)> {
    let (mut set, mut inbox, mut all) = (PollSet::default(), Inbox::default(), Vec::new());
    sockets.iter().for_each(|socket| _ = set.add(socket));
    while all.len() < count {
        set.wait(Some(Duration::from_secs(10)));
        assert!(
            sockets.iter().any(|socket| inbox.fill(socket).is_ok()),
            "no datagram came"
        );
        while let Some(Datagram { bytes, from, tos }) = inbox.pop() {
            all.push((bytes.to_vec(), from, tos));
        }
    }
    all
}

fn next(sockets: &Sockets) -> (Vec<u8>, Endpoint, u8) {
    receive(sockets, 1).remove(0)
}

#[test]
fn data_goes_to_the_lane_and_all_else_to_the_control_thread() {
    let listener = Listener::bind(None, None, 1).unwrap();
    let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
    let messages: [&[u8]; 4] = [b"\x01\0\0\0hello", b"\x04\0\0\x01", b"\x04", b""];
    for message in messages {
        sender
            .send_to(message, ("127.0.0.1", listener.port))
            .unwrap();
        assert_eq!(next(&listener.control).0, message);
    }
    sender
        .send_to(b"\x04\0\0\0data", ("127.0.0.1", listener.port))
        .unwrap();
    assert_eq!(next(&listener.lane).0, b"\x04\0\0\0data");
}

#[test]
fn senders_are_spread_over_the_lanes_and_each_keeps_to_one() {
    const READERS: usize = 3;
    let listener = Listener::bind(None, None, READERS).unwrap();
    let senders = [(); 64].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    for (sender, session) in senders.iter().flat_map(|it| [(it, 1), (it, 2), (it, 3)]) {
        let to = ("127.0.0.1", listener.port);
        sender.send_to(&[4, 0, 0, 0, session, 0, 0, 0], to).unwrap();
    }
    let mut heard = Vec::new();
    for socket in listener.lane.iter().take(READERS) {
        let (mut set, mut inbox, mut ports) = (PollSet::default(), Inbox::default(), Vec::new());
        set.add(socket);
        set.wait(Some(Duration::from_secs(10)));
        while inbox.fill(socket).is_ok() {
            ports.extend(std::iter::from_fn(|| Some(inbox.pop()?.from.remote())));
        }
        assert!(!ports.is_empty());
        heard.extend(ports.chunk_by(|a, b| a == b).map(<[_]>::len));
    }
    assert_eq!(heard, [3; 64]);
}

#[test]
fn both_addresses_and_the_tos_travel_with_a_datagram() {
    let [near, far] = [(); 2].map(|()| Listener::bind(None, None, 1).unwrap());
    let [source, destination]: [IpAddr; 2] = [[127, 0, 0, 2].into(), [127, 0, 0, 3].into()];
    let to = Endpoint::new((destination, far.port).into(), Some(source));
    near.lane.send(&to, 0x8a, b"hi").unwrap();
    let (_, from, tos) = next(&far.control);
    let back = Endpoint::new((source, near.port).into(), Some(destination));
    // The loopback device is always the first.
    assert_eq!((from, tos), (back.arriving_on(1), 0x8a));
}

#[test]
fn a_source_address_that_is_gone_is_replaced() {
    let [near, far] = [(); 2].map(|()| Listener::bind(None, None, 1).unwrap());
    let gone = Some([192, 0, 2, 77].into());
    let to = Endpoint::new((Ipv4Addr::LOCALHOST, far.port).into(), gone);
    near.control.send(&to, 0, b"hi").unwrap();
    assert_eq!(next(&far.control).1.remote().ip(), Ipv4Addr::LOCALHOST);
}

#[test]
fn a_port_in_use_is_not_joined() {
    let first = Listener::bind(None, None, 1).unwrap();
    let error = Listener::try_bind(Some(first.port), None, 1).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::AddrInUse);
}

#[test]
fn an_outbox_keeps_every_datagram_and_the_order_and_counts_the_refused() {
    let [near, far] = [(); 2].map(|()| Listener::bind(None, None, 1).unwrap());
    let to = |source: [u8; 4], port| {
        Endpoint::new((Ipv4Addr::LOCALHOST, port).into(), Some(source.into()))
    };
    near.lane.set_rules_allow_gso(true);
    far.lane.set_gro(true);
    let (here, gone, nowhere) = (
        to([127, 0, 0, 2], far.port),
        to([192, 0, 2, 77], far.port),
        to([127, 0, 0, 2], 0),
    );
    let runs = [
        (here, 0, 100, 70),
        (here, 0, 50, 2),
        (here, 2, 50, 2),
        (nowhere, 0, 50, 3),
        (gone, 0, 60, 3),
        (here, 0, 1452, 50),
    ];
    let (mut outbox, mut sent, mut refused) = (Outbox::default(), Vec::new(), 0);
    for (to, tos, len, count) in runs {
        for _ in 0..count {
            let mut message = vec![sent.len() as u8; len];
            message[..4].copy_from_slice(b"\x04\0\0\0");
            if outbox.is_full() {
                refused += outbox.send(&near.lane);
                outbox.drain().for_each(drop);
            }
            outbox.push(&near.lane, &to, tos, message.clone());
            sent.extend((to != nowhere).then_some((message, tos)));
        }
    }
    assert_eq!(refused + outbox.send(&near.lane), 3);
    let received = receive(&far.lane, sent.len())
        .into_iter()
        .map(|(bytes, _, tos)| (bytes, tos));
    assert!(received.eq(sent));
}

#[test]
fn a_batch_that_waits_while_gro_is_turned_off_is_still_split() {
    let [near, far] = [(); 2].map(|()| Listener::bind(None, None, 1).unwrap());
    let to = Endpoint::new((Ipv4Addr::LOCALHOST, far.port).into(), None);
    near.lane.set_rules_allow_gso(true);
    for lengths in [&[32, 32, 32][..], &[1452, 1452, 96], &[100, 32], &[1452]] {
        far.lane.set_gro(true);
        let message = |(number, &length)| {
            let mut message = vec![number as u8; length];
            message[..8].copy_from_slice(b"\x04\0\0\0peer");
            message
        };
        let (sent, mut outbox) = (lengths.iter().enumerate().map(message), Outbox::default());
        (sent.clone()).for_each(|it| outbox.push(&near.lane, &to, 0, it));
        assert_eq!(outbox.send(&near.lane), 0);
        let (socket, mut set) = (far.lane.socket_for(&to).unwrap(), PollSet::default());
        set.add(socket);
        set.wait(Some(Duration::from_secs(10)));

        far.lane.set_gro(false);
        let mut inbox = Inbox::default();
        far.lane.receive(0, &mut inbox).unwrap();
        assert!(std::iter::from_fn(|| Some(inbox.pop()?.bytes.to_vec())).eq(sent.clone()));

        // Now that the socket has been emptied, one datagram is one message again.
        let joined = sent.flatten().collect::<Vec<_>>();
        near.lane.send(&to, 0, &joined).unwrap();
        set.wait(Some(Duration::from_secs(10)));
        far.lane.receive(0, &mut inbox).unwrap();
        assert_eq!(inbox.pop().unwrap().bytes, joined);
    }
}

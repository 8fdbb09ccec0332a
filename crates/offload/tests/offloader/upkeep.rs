//! A conntrack entry lives while its flow does, and ends when the flow ends.

use std::net::IpAddr;
use std::time::Duration;

use tightwire_dataplane::{DropReason, Ingress};
use tightwire_engine_rig::*;
use tightwire_offload::conntrack::{IPS_ASSURED, IPS_SEEN_REPLY, TcpState};
use tightwire_packet::checksum::Sum;
use tightwire_packet::tcp::{ACK, FIN, RST, SYN};
use tightwire_packet::{Transport, Tuple};

use crate::host::*;

const FAR: u32 = 1 << 30;

/// An empty segment. Both sides stay at sequence number 1000, and `offset` is added to that.
fn segment(tuple: Tuple, flags: u8, offset: u32) -> Vec<u8> {
    let (IpAddr::V4(from), IpAddr::V4(to)) = (tuple.source.ip(), tuple.destination.ip()) else {
        unreachable!();
    };
    let mut bytes = [
        &[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0][..],
        &from.octets(),
        &to.octets(),
    ]
    .concat();
    let checksum = Sum::of(&bytes).checksum();
    bytes[10..12].copy_from_slice(&checksum);
    bytes.extend(
        [tuple.source, tuple.destination]
            .map(|it| it.port().to_be_bytes())
            .concat(),
    );
    bytes.extend([1000 + offset, 1000].map(u32::to_be_bytes).concat());
    bytes.extend([0x50, flags, 0x10, 0, 0, 0, 0, 0]);
    bytes
}

impl Host {
    /// A segment arrives in the original direction, from A.
    fn send_original(&mut self, flow: Flow, flags: u8, offset: u32) {
        self.rig.sites[A].arrive_on_lan(TUNNEL, &segment(flow[0], flags, offset));
        self.rig.settle();
    }

    /// XDP takes a segment of the reply direction.
    fn send_reply(&mut self, flow: Flow, flags: u8, offset: u32) {
        let ingress = Ingress::PortOffloaded { virtual_nic: false };
        self.rig.sites[B].arrive(LAN, TUNNEL, ingress, &segment(flow[1], flags, offset));
        self.rig.settle();
    }

    /// Linux forwards a segment of the reply direction.
    fn forward_reply(&mut self, flow: Flow, flags: u8, offset: u32) {
        self.rig.sites[B].arrive_on_tun(&segment(flow[0].inverse(), flags, offset));
        self.rig.settle();
    }

    fn state(&mut self, flow: Flow) -> &mut TcpState {
        &mut self.tracked(flow).entry.tcp.as_mut().unwrap().state
    }

    fn lifetime(&mut self, flow: Flow) -> Duration {
        let now = self.kernel.now;
        self.tracked(flow).expires.saturating_duration_since(now)
    }
}

fn connected() -> (Host, Flow) {
    let (mut host, flow) = (Host::new(), flow(Transport::Tcp, 10, 1000));
    host.add(flow);
    (0..2).for_each(|direction| host.sample(flow, direction));
    assert_eq!(host.reasons(flow), WAITING, "the windows are unknown");
    assert!(!host.tracked(flow).is_liberal);
    for _ in 0..2 {
        host.send_original(flow, ACK, 0);
        host.forward_reply(flow, ACK, 0);
    }
    (0..2).for_each(|direction| host.sample(flow, direction));
    assert_eq!(host.reasons(flow), FAST);
    assert!(host.tracked(flow).is_liberal);
    (host, flow)
}

#[test]
fn a_udp_entry_outlives_its_last_packet_by_its_time_out() {
    let (mut host, flow) = (Host::new(), flow(Transport::Udp, 10, 1000));
    host.add(flow);
    (0..2).for_each(|direction| host.sample(flow, direction));
    for _ in 0..200 {
        host.rig.send(
            A,
            &[Packet::new(flow[0].source, flow[0].destination, vec![1])],
        );
        host.wait_ms(1000);
    }
    assert_eq!(
        (host.reasons(flow), host.rig.sites[B].take_lan().len()),
        (FAST, 200)
    );
    assert_ne!(host.tracked(flow).entry.status & IPS_ASSURED, 0);
    host.wait_ms(20_000);
    assert_eq!((host.reasons(flow), host.kernel.permits.len()), (None, 0));
    assert!((98..102).contains(&host.lifetime(flow).as_secs()));
    assert_eq!(host.offloader.next_work(), None);
}

#[test]
fn an_entry_that_is_deleted_replaced_or_marked_ends_the_permits() {
    let changes: [(fn(&mut Tracked), _); 4] = [
        (|it| it.expires = Default::default(), None),
        (|it| it.entry.id += 1, None),
        (|it| it.entry.has_extension = true, None),
        (|it| it.entry.mark = 7, WAITING),
    ];
    for (change, expected) in changes {
        let (mut host, flow) = connected();
        change(host.tracked(flow));
        host.wait_ms(300);
        assert_eq!(host.reasons(flow), expected);
    }
}

#[test]
fn an_idle_connection_stays_guarded_until_just_before_its_entry_expires() {
    let (mut host, flow) = connected();
    host.wait_ms(990_000);
    assert_eq!(host.reasons(flow), FAST);
    while host.reasons(flow).is_some() {
        host.wait_ms(100);
    }
    assert!(!host.lifetime(flow).is_zero());
}

#[test]
fn fins_and_a_true_reset_close_the_entry() {
    let (mut host, flow) = connected();
    host.send_original(flow, ACK | FIN, 0);
    host.wait_ms(0);
    assert_eq!(
        (*host.state(flow), host.reasons(flow)),
        (TcpState::CloseWait, FAST)
    );
    assert_eq!(host.lifetime(flow), TIMEOUTS.close_wait);
    host.send_reply(flow, ACK | FIN, 0);
    host.wait_ms(0);
    assert_eq!(
        (*host.state(flow), host.reasons(flow)),
        (TcpState::TimeWait, None)
    );
    assert_eq!(host.lifetime(flow), TIMEOUTS.time_wait);

    let (mut host, flow) = connected();
    host.send_reply(flow, RST, 0);
    host.wait_ms(0);
    assert_eq!(
        (*host.state(flow), host.reasons(flow)),
        (TcpState::Close, None)
    );
    assert_eq!(
        (host.lifetime(flow), host.rig.drops(B)),
        (TIMEOUTS.close, vec![])
    );
}

/// The entry's state and time-out after a reset and after both FINs, if `overtake` runs before
/// the offloader closes the entry.
fn entries_after_overtaken_ends(overtake: fn(&mut Host, Flow)) -> [(TcpState, Duration); 2] {
    [RST, ACK | FIN].map(|flags| {
        let (mut host, flow) = connected();
        host.send_original(flow, flags, 0);
        host.send_reply(flow, flags, 0);
        overtake(&mut host, flow);
        host.wait_ms(0);
        assert_eq!(host.reasons(flow), None);
        (*host.state(flow), host.lifetime(flow))
    })
}

#[test]
fn a_segment_during_the_closing_update_does_not_prolong_the_entry() {
    assert_eq!(
        entries_after_overtaken_ends(|host, _| host.kernel.segment_races_next_update = true),
        [
            (TcpState::Close, TIMEOUTS.close),
            (TcpState::TimeWait, TIMEOUTS.time_wait)
        ]
    );

    let (mut host, flow) = connected();
    host.send_original(flow, ACK | FIN, 0);
    host.kernel.segment_races_next_update = true;
    host.wait_ms(0);
    assert_eq!(
        (*host.state(flow), host.lifetime(flow)),
        (TcpState::CloseWait, TIMEOUTS.close_wait)
    );
}

#[test]
fn a_refresh_just_after_conntrack_has_seen_the_end_does_not_prolong_the_entry() {
    for (flags, state, timeout) in [
        (RST, TcpState::Close, TIMEOUTS.close),
        (ACK | FIN, TcpState::TimeWait, TIMEOUTS.time_wait),
    ] {
        let (mut host, flow) = connected();
        host.send_original(flow, flags, 0);
        host.send_reply(flow, flags, 0);
        *host.state(flow) = state;
        host.tracked(flow).expires = host.kernel.now + TIMEOUTS.established;
        host.wait_ms(0);
        assert_eq!((*host.state(flow), host.lifetime(flow)), (state, timeout));
    }
}

#[test]
fn a_refresh_just_after_conntrack_has_seen_one_fin_does_not_prolong_the_entry() {
    for (state, timeout) in [
        (TcpState::FinWait, TIMEOUTS.fin_wait),
        (TcpState::CloseWait, TIMEOUTS.close_wait),
    ] {
        let (mut host, flow) = connected();
        host.offloader.revoke_all(&mut host.kernel);
        host.wait_ms(1000);
        host.forward_reply(flow, ACK | FIN, 0);
        *host.state(flow) = state;
        host.tracked(flow).expires = host.kernel.now + TIMEOUTS.established;
        host.wait_ms(0);
        assert_eq!((*host.state(flow), host.lifetime(flow)), (state, timeout));
    }
}

#[test]
fn the_end_of_a_connection_does_not_close_the_next_with_its_tuple() {
    assert_eq!(
        entries_after_overtaken_ends(|host, _| {
            host.kernel.before_update = Some(|it| it.entry.id += 1);
        }),
        [(TcpState::Established, TIMEOUTS.established); 2]
    );
}

#[test]
fn an_unanswered_syn_keeps_the_entry_only_for_the_time_of_a_handshake() {
    let overtakings: [fn(&mut Host, Flow); 2] = [
        |host, flow| host.send_original(flow, SYN, FAR),
        |host, _| {
            host.kernel.before_update = Some(|it| {
                it.entry.id += 1;
                it.entry.status &= !IPS_SEEN_REPLY;
            });
        },
    ];
    for overtake in overtakings {
        assert_eq!(
            entries_after_overtaken_ends(overtake),
            [(TcpState::Established, TIMEOUTS.syn_sent); 2]
        );
    }
}

#[test]
fn a_syn_from_the_server_does_not_open_an_ended_connection() {
    assert_eq!(
        entries_after_overtaken_ends(|host, flow| host.forward_reply(flow, SYN, FAR)),
        [
            (TcpState::Close, TIMEOUTS.close),
            (TcpState::TimeWait, TIMEOUTS.time_wait)
        ]
    );
}

#[test]
fn a_guessed_syn_does_not_keep_the_entry_from_closing_later() {
    let (mut host, flow) = connected();
    host.send_original(flow, SYN, FAR);
    host.send_reply(flow, RST, 0);
    host.wait_ms(0);
    assert_eq!(*host.state(flow), TcpState::Close);
}

#[test]
fn a_guessed_reset_is_dropped_and_undone_on_any_path() {
    let (mut host, flow) = connected();
    host.send_original(flow, RST, FAR);
    host.send_reply(flow, RST, FAR);
    host.wait_ms(1000);
    assert_eq!(
        (*host.state(flow), host.reasons(flow)),
        (TcpState::Established, FAST)
    );

    // The liberal entry believes one that has gone round XDP and never reaches a lane.
    *host.state(flow) = TcpState::Close;
    host.wait_ms(3000);
    assert_eq!(
        (*host.state(flow), host.reasons(flow)),
        (TcpState::Established, FAST)
    );

    host.offloader.revoke_all(&mut host.kernel);
    *host.state(flow) = TcpState::Close;
    host.forward_reply(flow, RST, FAR);
    host.wait_ms(0);
    assert_eq!(*host.state(flow), TcpState::Established);
    assert_eq!(host.lifetime(flow), TIMEOUTS.established);
    assert_eq!(host.rig.drops(B), [(DropReason::OutOfWindow, 3)]);
}

#[test]
fn a_time_out_that_conntrack_has_cut_short_is_restored() {
    let (mut host, flow) = connected();
    host.offloader.revoke_all(&mut host.kernel);
    host.wait_ms(100_000);
    assert!(host.lifetime(flow) <= TIMEOUTS.established - Duration::from_secs(99));
    host.tracked(flow).expires = host.kernel.now + TIMEOUTS.close;
    host.wait_ms(3000);
    assert!(host.lifetime(flow) >= TIMEOUTS.established - Duration::from_secs(3));
}

#[test]
fn a_connection_that_has_gone_round_the_gateway_is_learnt_again() {
    let (mut host, flow) = connected();
    let mut seconds = 0;
    while host.rig.drops(B) == [(DropReason::OutOfWindow, seconds)] || seconds == 0 {
        host.send_reply(flow, ACK, FAR);
        host.wait_ms(1000);
        seconds += 1;
        assert!(seconds < 40);
    }
    assert!(seconds > 30);
    host.send_reply(flow, RST, FAR);
    host.wait_ms(3000);
    assert_eq!(*host.state(flow), TcpState::Established);
}

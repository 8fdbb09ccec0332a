//! Each timer fires on time, although traffic is reported to the tunnel 100 ms late.

use std::collections::BTreeSet;

use tightwire_protocol::{Refusal, Tunnel};

use crate::sim::Kind::{Data, Initiation, Keepalive, Response};
use crate::sim::*;

#[test]
fn initiations_repeat_every_5_s_with_jitter_and_stop_after_20() {
    let mut sim = Sim::new();
    sim.lose(|_| true);
    sim.send(A);
    sim.run_until(99_000);
    assert_eq!(sim.nodes[A].staged_dropped, 0);
    sim.run_until(1_000_000);

    let initiations = sim.sent(A, Initiation);
    assert_eq!(initiations.len(), 20);
    let gaps = initiations.windows(2).map(|w| w[1].millis - w[0].millis);
    let gaps: BTreeSet<_> = gaps.collect();
    gaps.iter()
        .for_each(|&gap| assert_within(gap, 5_000..=5_334));
    assert!(gaps.len() > 10, "no jitter");
    let ephemerals: BTreeSet<_> = initiations.iter().map(|s| &s.bytes[8..40]).collect();
    assert_eq!(ephemerals.len(), 20);

    assert_eq!(sim.nodes[A].staged_dropped, 1);
    assert_eq!(sim.counter(A, "abandoned"), 1);
    assert_eq!(sim.nodes[A].tunnel.poll_timeout(), None);
}

#[test]
fn new_traffic_resets_the_count_but_not_the_pace() {
    let mut sim = Sim::new();
    sim.lose(|_| true);
    sim.stream_until(&[A], 10, 200_000);
    let times = sim.times(A, Initiation);
    assert!(times.len() > 35);
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 5_000));
    assert_eq!(sim.nodes[A].events, 200, "one request a second");

    sim.heal();
    sim.run_until(210_000);
    assert_eq!(sim.nodes[B].delivered, Vec::from_iter(19_872..20_000));
    assert_eq!(sim.nodes[A].staged_dropped, 19_872);
}

#[test]
fn a_retry_that_the_5_s_limit_holds_back_is_still_sent() {
    let mut sim = Sim::new();
    sim.lose(|sent| sent.side == A);
    sim.send(A);
    sim.run_until(4_000);
    sim.send(B);
    sim.run_until(4_100);
    assert_eq!(sim.times(A, Response), [4_010]);

    sim.lose(|sent| sent.side == B && sent.kind == Initiation);
    sim.run_until(20_000);
    assert_within(sim.times(A, Initiation)[1], 9_010..=9_343);
    sim.assert_nothing_lost();
}

#[test]
fn data_is_acknowledged_after_10_s_and_keepalives_are_not() {
    let mut sim = Sim::connected();
    sim.send(A);
    sim.run_until(170_000);
    let wire: Vec<_> = sim.wire.iter().map(|s| (s.millis, s.kind)).collect();
    assert_eq!(wire, [(30_000, Data), (40_010, Keepalive)]);
}

#[test]
fn the_keepalive_timer_runs_from_the_first_data_and_once_more_for_the_rest() {
    // The second packet is in the same summary as the first, or in a later one.
    for second in [30_050, 35_000] {
        let mut sim = Sim::connected();
        sim.nodes[B].channel_delay = ms(3);
        sim.send(A);
        sim.run_until(second);
        sim.send(A);
        sim.run_until(110_000);
        assert_eq!(sim.times(B, Keepalive), [40_013, 50_016]);
    }
}

#[test]
fn an_answer_cancels_the_keepalive_even_at_the_last_moment() {
    for answer in [30_010, 30_050, 35_000, 40_009] {
        let mut sim = Sim::connected();
        sim.send(A);
        sim.run_until(answer);
        sim.send(B);
        sim.run_until(110_000);
        assert_eq!(sim.times(B, Keepalive), [0; 0]);
        assert_eq!(sim.times(A, Keepalive), [answer + 10_010]);
    }
}

#[test]
fn data_that_follows_an_answer_in_one_summary_is_acknowledged() {
    let mut sim = Sim::connected();
    for (millis, side) in [(30_000, A), (30_020, B), (30_040, A)] {
        sim.run_until(millis);
        sim.send(side);
    }
    sim.run_until(110_000);
    assert_eq!(sim.times(B, Keepalive), [40_050]);
    assert_eq!(sim.times(A, Keepalive), [0; 0]);
}

#[test]
fn fifteen_seconds_of_silence_start_a_handshake_from_any_source() {
    let mut sim = Sim::connected();
    sim.lose(|_| true);
    sim.stream_until(&[A], 10, 46_000);
    let [initiation] = &sim.sent(A, Initiation)[..] else {
        panic!("expected one initiation");
    };
    assert_within(initiation.millis, 45_000..=45_333);
    assert_eq!(sim.wire[0].to.local(), Some(addr(A).ip()));
    assert_eq!(initiation.to.local(), None);
    assert_eq!(sim.endpoint(A).local(), None);
}

#[test]
fn an_answer_at_the_last_moment_ends_the_silence() {
    for seed in 0..20 {
        let mut sim = Sim::with(seed, |_, _| {});
        sim.lose(|sent| sent.kind == Keepalive);
        sim.send(A);
        sim.run_until(15_009);
        sim.send(B);
        sim.run_until(16_000);
        assert_eq!(sim.times(A, Initiation), [0]);
    }
}

#[test]
fn silence_counts_from_the_first_unanswered_data_not_from_the_last_reception() {
    let mut sim = Sim::connected();
    for millis in [50_000, 75_000, 100_000] {
        sim.run_until(millis);
        sim.send(A);
    }
    sim.run_until(119_000);
    assert_eq!(sim.times(A, Initiation), [0; 0]);
}

#[test]
fn a_response_answers_data_that_is_reported_after_it() {
    let mut sim = Sim::connected();
    sim.run_until(130_000);
    sim.lose(|sent| sent.side == B && sent.kind == Keepalive);
    sim.send(A);
    sim.run_until(130_010);
    sim.send(A);
    sim.run_until(200_000);
    assert_eq!(sim.times(A, Initiation), [130_000]);
}

#[test]
fn a_retransmission_forgets_the_source_address() {
    let mut sim = Sim::connected();
    sim.run_until(200_000);
    sim.lose(|_| true);
    sim.send(A);
    sim.run_until(206_000);
    let sources: Vec<_> = sim.wire.iter().map(|sent| sent.to.local()).collect();
    assert_eq!(sources, [Some(addr(A).ip()), None]);
}

#[test]
fn keys_are_erased_540_s_after_the_last_were_derived() {
    let mut sim = Sim::connected();
    sim.run_until(130_000);
    sim.send(A);
    for (millis, pairs) in [(670_009, [2, 2]), (670_010, [2, 0]), (670_020, [0, 0])] {
        sim.run_until(millis);
        assert_eq!([A, B].map(|side| sim.nodes[side].indices.len()), pairs);
    }
    assert_eq!(sim.nodes[A].tunnel.poll_timeout(), None);

    let old = sim.sent(A, Data).remove(0).bytes;
    sim.inject(B, addr(A), &old);
    assert_eq!(sim.nodes[B].refusals, [Refusal::UnknownIndex]);
}

#[test]
fn a_persistent_keepalive_connects_at_once_and_fills_every_gap() {
    let mut sim = Sim::with(0, |b, _| b.persistent_keepalive = Some(ms(7_000)));
    // Traffic in either direction restarts the timer, however late it comes.
    for (millis, side) in [(21_000, A), (32_000, B)] {
        sim.run_until(millis);
        sim.send(side);
    }
    sim.run_until(50_000);
    assert_eq!(sim.times(A, Initiation), [0]);
    assert_eq!(sim.times(B, Keepalive), [31_010]);
    let expected = [20, 7_020, 14_020, 28_000, 39_010, 46_010];
    assert_eq!(sim.times(A, Keepalive), expected);
}

#[test]
fn a_persistent_keepalive_outlasts_an_outage() {
    for interval in [1_000, 25_000, 300_000] {
        let mut sim = Sim::with(0, |b, _| b.persistent_keepalive = Some(ms(interval)));
        sim.lose(|_| true);
        sim.run_until(700_000);
        sim.heal();
        sim.run_until(706_000 + interval);
        assert!(sim.counter(B, "completed") > 0);
    }
}

#[test]
fn a_persistent_keepalive_waits_for_an_endpoint_without_waking() {
    let mut sim = Sim::with(0, |b, _| {
        (b.endpoint, b.persistent_keepalive) = (None, Some(ms(25_000)));
    });
    assert_eq!(sim.nodes[A].tunnel.poll_timeout(), None);
    sim.run_until(1_000);
    sim.control(A, |tunnel, now| tunnel.set_endpoint(now, PEER, addr(B)));
    sim.run_until(2_000);
    assert_eq!(sim.times(A, Keepalive), [1_020]);
}

#[test]
fn a_persistent_keepalive_of_zero_is_off() {
    let sim = Sim::with(0, |b, _| b.persistent_keepalive = Some(ms(0)));
    assert!(sim.wire.is_empty());
    assert_eq!(sim.nodes[A].tunnel.poll_timeout(), None);
}

#[test]
fn a_tunnel_reconnects_after_a_suspend() {
    let mut sim = Sim::with(0, |b, _| b.persistent_keepalive = Some(ms(25_000)));
    sim.stream_until(&[A, B], 1_000, 5_000);
    sim.wire.clear();
    sim.now = at(86_400_000);
    sim.control(A, Tunnel::handle_timeout);
    sim.send(A);
    sim.run_until(86_400_100);
    assert_eq!(sim.times(A, Initiation), [86_400_000]);
    sim.assert_nothing_lost();
}

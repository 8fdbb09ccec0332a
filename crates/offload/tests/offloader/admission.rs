//! Which samples lead to a permit.

use std::sync::Arc;
use std::time::Duration;

use tightwire_engine_rig::*;
use tightwire_offload::conntrack::IPS_EXPECTED;
use tightwire_offload::{Sample, SlowReason};
use tightwire_packet::{PrefixTable, Transport, Tuple};

use crate::host::*;

fn udp() -> Flow {
    flow(Transport::Udp, 10, 1000)
}

fn offloaded() -> Host {
    let mut host = Host::new();
    host.add(udp());
    (0..2).for_each(|direction| host.sample(udp(), direction));
    assert_eq!(host.reasons(udp()), FAST);
    host
}

#[test]
fn each_direction_needs_a_sample_that_is_newer_than_the_entry_we_know() {
    let mut host = Host::new();
    let early = host.sample_of(udp(), 1);
    host.add(udp());
    host.handle(early);
    host.handle(Sample {
        is_mid_flow: false,
        ..host.sample_of(udp(), 1)
    });
    assert_eq!(host.reasons(udp()), WAITING);
    host.sample(udp(), 1);
    assert_eq!(host.reasons(udp()), Some([Some(SlowReason::NewFlow), None]));
}

#[test]
fn short_flows_cost_no_request() {
    let mut host = Host::new();
    for number in 0..10_000 {
        host.wait_ms(1);
        let sample = host.sample_of(flow(Transport::Tcp, 10, number), 0);
        (0..10).for_each(|_| host.handle(sample));
    }
    assert_eq!(
        (host.kernel.requests, host.offloader.summary().flows),
        (0, 0)
    );
    assert_eq!(host.packets(SlowReason::NewFlow), 200_000);
}

#[test]
fn a_packet_that_may_have_met_the_old_rules_proves_nothing() {
    let mut host = offloaded();
    let old = [0, 1].map(|direction| host.sample_of(udp(), direction));
    host.offloader
        .set_rules(Some(Arc::default()), &mut host.kernel);
    old.into_iter().for_each(|sample| host.handle(sample));
    assert_eq!(host.reasons(udp()), WAITING);

    (host.kernel.have_rules_changed, host.kernel.has_backlog) = (true, true);
    (0..2).for_each(|direction| host.sample(udp(), direction));
    assert_eq!(host.reasons(udp()), WAITING);

    host.kernel.have_rules_changed = false;
    (0..100).for_each(|number| host.sample(udp(), number % 2));
    assert_eq!(host.reasons(udp()), Some([Some(SlowReason::NewFlow), None]));
    host.kernel.has_backlog = false;
    (0..2).for_each(|_| host.sample(udp(), 0));
    assert_eq!(host.reasons(udp()), FAST);
}

#[test]
fn a_changed_route_ends_only_the_permits_that_it_covers() {
    let mut host = offloaded();
    for (prefix, expected) in [("10.7.0.0/16", FAST), ("10.1.0.10/32", WAITING)] {
        let changed: PrefixTable<()> = [(prefix.parse().unwrap(), ())].into_iter().collect();
        let earlier = host.sample_of(udp(), 1);
        host.offloader.revoke_within(changed, &mut host.kernel);
        host.handle(earlier);
        assert_eq!(host.reasons(udp()), expected);
    }
}

#[test]
fn a_known_tuple_on_another_port_gets_no_permit() {
    let mut host = offloaded();
    host.wait_ms(1000);
    host.handle(Sample {
        input: Some(WAN_DEVICE),
        ..host.sample_of(udp(), 1)
    });
    assert_eq!((host.reasons(udp()), host.kernel.permits.len()), (FAST, 1));
    assert_eq!(host.packets(SlowReason::Device), 2);
}

#[test]
fn an_entry_that_conntrack_does_more_for_is_left_alone_and_seldom_asked_for() {
    for (status, has_extension) in [(IPS_EXPECTED, false), (0, true)] {
        let mut host = Host::new();
        let entry = &mut host.track(udp()).entry;
        (entry.status, entry.has_extension) = (status, has_extension);
        (0..300).for_each(|_| host.sample(udp(), 0));
        assert_eq!((host.reasons(udp()), host.kernel.requests), (None, 2));
        assert_eq!(host.packets(SlowReason::Conntrack), 2 * 299);
    }
}

#[test]
fn forged_data_messages_take_only_a_part_of_the_table() {
    let mut host = Host::new();
    for _ in 0..20 {
        host.kernel.now += Duration::from_millis(200);
        for number in 0..30_000_u32 {
            let tuple = Tuple {
                transport: Transport::Udp,
                source: (number.to_be_bytes(), 1).into(),
                destination: host.rig.sites[B].socket(TUNNEL),
            };
            host.handle(Sample {
                input: Some(WAN_DEVICE),
                output: None,
                tuple: Some(tuple),
                ..host.sample_of(udp(), 0)
            });
        }
    }
    assert_eq!(host.offloader.summary().flows, 16_384);
}

#[test]
fn a_client_that_fills_the_table_pushes_nobody_out_and_leaves_room() {
    let mut host = offloaded();
    // The clock stands nearly still, so that no flow is idle for long.
    for _ in 0..2 {
        for flows in
            Vec::from_iter((0..270_000).map(|it| flow(Transport::Udp, 11, it))).chunks(10_000)
        {
            flows.iter().for_each(|&flow| _ = host.track(flow));
            for _ in 0..2 {
                host.kernel.now += Duration::from_millis(5);
                flows
                    .iter()
                    .for_each(|&flow| host.handle(host.sample_of(flow, 0)));
            }
        }
    }
    assert!((250_000..255_000).contains(&host.offloader.summary().flows));
    assert!(host.packets(SlowReason::TableFull) > 0);
    assert_eq!(host.reasons(udp()), FAST);

    let other = flow(Transport::Udp, 12, 1);
    host.add(other);
    (0..60).for_each(|number| host.sample(other, number % 2));
    assert_eq!(host.reasons(other), FAST);
}

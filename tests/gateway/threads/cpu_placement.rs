//! The CPUs that threads are pinned to, and forwarding from those CPUs.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use tightwire_tests::affinity::{affinities, sleeps, start_with};
use tightwire_tests::checks::{assert_fast_exchange, assert_ping};
use tightwire_tests::machine;
use tightwire_tests::network::{Family, LAN, Nic};
use tightwire_tests::overload::{assert_recovers, during_flood, get_through};
use tightwire_tests::rig::{Setup, exclusive_cpus, wait_for_status};

const TWO_QUEUES: Setup = Setup::FAST.on(Nic::veth(2));

fn two_cpus() -> [usize; 2] {
    *machine::cpus()
        .unwrap()
        .first_chunk()
        .expect("these tests need two CPUs")
}

#[test]
fn a_list_pins_the_lanes_and_then_the_workers() {
    let [first, second] = two_cpus();
    for (threading, lanes) in [("inline", 2), ("rss", 2), ("pipeline", 1)] {
        let network = TWO_QUEUES.with_threading(threading).network();
        let gateway = start_with(&network, &format!("cpus = [{second}, {first}]"));
        let expected = [vec![second], vec![first]];
        let shown = gateway.status().unwrap().threads;
        let text = gateway
            .command(&["show", network.ours.name.as_str()])
            .unwrap()
            .stdout;
        for words in [&format!("{}: on CPU {first}\n", shown[1].name), " pages"] {
            assert!(text.contains(words), "{text}");
        }
        assert_eq!(affinities(&gateway, "lane"), expected[..lanes]);
        assert_eq!(affinities(&gateway, "crypto"), expected[lanes..]);
        assert_eq!(
            Vec::from_iter(shown.into_iter().map(|it| it.cpus)),
            expected
        );
        assert_eq!(
            affinities(&gateway, "tightwire")[0],
            machine::cpus().unwrap()
        );
    }
}

#[test]
fn auto_gives_each_lane_a_cpu_of_its_own_and_the_default_pins_nothing() {
    let network = Setup::ON_VETH.network();
    let pinned = affinities(&start_with(&network, "lanes = 2\ncpus = \"auto\""), "lane");
    assert!(pinned.iter().all(|cpus| cpus.len() == 1), "{pinned:?}");
    assert_eq!(BTreeSet::from_iter(pinned).len(), 2);

    let all = machine::cpus().unwrap();
    assert_eq!(
        affinities(&start_with(&network, "lanes = 2"), "lane"),
        [&all[..]; 2]
    );
}

#[test]
fn a_start_without_the_cpus_for_it_is_refused() {
    let mut network = Setup::ON_VETH.network();
    network.near.gateway = network.near.gateway.confined_to(two_cpus()[0]);
    for (options, words) in [
        (&["lanes = 2", "cpus = \"auto\""][..], "2 in all, and has 1"),
        (&["interrupts = [1023]"], "CPU 1023"),
    ] {
        network.setup.dataplane.options = options;
        let refusal = network.refusal();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_nic_without_interrupts_brings_a_warning_and_forwards() {
    let network = Setup::ON_VETH.network();
    let gateway = start_with(&network, "interrupts = \"lanes\"");
    network.warm_up(&gateway);
    let log = gateway.log();
    assert_eq!(
        log.matches("cannot place the interrupts of lan0").count(),
        1,
        "{log}"
    );
    assert!(gateway.status().unwrap().interrupts.is_empty());
}

#[test]
fn a_busy_polling_lane_never_sleeps_and_serves_both_paths() {
    let _exclusive = exclusive_cpus();
    let network = Setup::FAST.with_threading("single").network();
    let mut gateway = start_with(&network, "busy_poll = true");
    assert!(gateway.status().unwrap().busy_poll);
    network.warm_up(&gateway);

    let before = sleeps(&gateway, "lane");
    for _ in 0..100 {
        thread::sleep(Duration::from_millis(2));
        network
            .outbound(Family::V4)
            .carry(b"after a pause")
            .unwrap();
    }
    // The lane may still sleep on a lock in the kernel.
    assert!(sleeps(&gateway, "lane") < before + 20);

    assert_fast_exchange(&network, &gateway, Family::V4);
    assert_ping(
        &network.far.host(Family::V4),
        &network.near.inside(Family::V4),
        &[],
    );
    gateway.terminate().unwrap().success().unwrap();
}

/// On veth the receiving softirq runs on the sender's CPU.
#[test]
fn a_lane_that_shares_a_flooded_core_with_the_softirq_keeps_forwarding() {
    const ROUNDS: u64 = 5;
    /// Several times what the receive ring holds.
    const PACKETS: u64 = 10_000;

    let _exclusive = exclusive_cpus();
    let cpu = two_cpus()[1];
    for busy_poll in [false, true] {
        let mut network = Setup::ON_VETH.network();
        let gateway = start_with(
            &network,
            &format!("cpus = [{cpu}]\nbusy_poll = {busy_poll}"),
        );
        network.warm_up(&gateway);
        let sender = &mut network.near.host_link;
        *sender = sender
            .namespace()
            .confined_to(cpu)
            .link(sender.name())
            .unwrap();
        during_flood(&network, LAN, || {
            for _ in 0..ROUNDS {
                let before = gateway.status().unwrap().packets;
                wait_for_status(&gateway, "the flood to be forwarded", |status| {
                    status.packets.since(before).fast.encrypted > PACKETS
                });
                get_through(&network.inbound(Family::V4));
            }
        });
        assert_recovers(&network, &gateway);
    }
}

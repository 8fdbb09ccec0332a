//! The kernel path on several lanes.

use tightwire_tests::Gateway;
use tightwire_tests::checks::{DATAGRAMS, assert_streams};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Setup, ip};

fn on_lanes() -> Setup {
    let mut setup = Setup::KERNEL.with_threading("rss");
    setup.dataplane.options = &["lanes = 3"];
    setup
}

/// Under `rss`, a lane seals what it has read.
fn lanes_that_sealed(gateway: &Gateway) -> usize {
    let threads = gateway.status().unwrap().threads;
    (threads.iter().filter(|it| it.packets > DATAGRAMS / 50)).count()
}

#[test]
fn every_lane_reads_a_queue_of_the_device_and_flows_keep_their_order() {
    let (network, gateway) = on_lanes().connect();
    let (near, far) = network.hosts(Family::V4);
    assert_streams(&near, &far);
    assert_eq!(lanes_that_sealed(&gateway), 3);
}

#[test]
fn a_device_of_one_queue_that_an_earlier_release_has_left_is_taken_over() {
    let network = on_lanes().network();
    let (namespace, name) = (&network.near.gateway, &network.ours.name);
    ip(namespace, &format!("tuntap add dev {name} mode tun"));
    ip(namespace, &format!("link set {name} alias tightwire"));
    let index = || {
        ip(namespace, &format!("link show {name}"))
            .split(':')
            .next()
            .map(String::from)
    };
    let before = index();
    let _gateway = network.start();
    network.greet();
    let (near, far) = network.hosts(Family::V4);
    assert_streams(&near, &far);
    assert_eq!(index(), before);
}

//! The kernel path on several lanes.

use tightwire_tests::Gateway;
use tightwire_tests::checks::{DATAGRAMS, assert_streams};
use tightwire_tests::network::Family;
use tightwire_tests::rig::Setup;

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

//! Ports that differ in mode or queues, so that packets must move between frames.

use tightwire_tests::Dataplane;
use tightwire_tests::checks::assert_fast_exchange;
use tightwire_tests::network::{Family, LAN, Nic, Veth, WAN};
use tightwire_tests::overload::assert_recovers;
use tightwire_tests::rig::{Setup, wait_for_port};

use crate::guest;

const FOUR_QUEUES: Nic = Nic::Usual { queues: 4 };

fn between(lan: Nic, wan: Nic) -> Setup {
    Setup {
        lan: Some(lan),
        wan,
        ..Setup::FAST
    }
}

/// `connect` asserts each port's mode and queues.
fn assert_works(setup: Setup) {
    let (network, gateway) = setup.connect();
    assert_fast_exchange(&network, &gateway, Family::V6);
    assert_recovers(&network, &gateway);
}

#[test]
fn zero_copy_lan_and_copying_wan_each_keep_their_mode() {
    assert_works(between(FOUR_QUEUES, Nic::CopyOnly));
}

#[test]
fn copying_lan_and_zero_copy_wan_each_keep_their_mode() {
    assert_works(between(Nic::CopyOnly, Nic::USUAL).with_threading("pipeline"));
    assert_works(between(Nic::Veth(Veth::WIRE), Nic::USUAL));
}

#[test]
fn ports_with_unequal_queues_each_keep_theirs() {
    assert_works(between(FOUR_QUEUES, Nic::USUAL));
    assert_works(between(Nic::USUAL, FOUR_QUEUES).with_threading("pipeline"));
}

#[test]
fn copy_mode_can_be_chosen_on_any_nic() {
    assert_works(Setup::FAST.with_dataplane(Dataplane::COPY));
}

#[test]
fn virtio_without_zero_copy_is_left_to_linux_if_it_has_hardware_gro() {
    let network = between(Nic::USUAL, Nic::CopyOnly).network();
    let wan = network.near.gateway.link(WAN).unwrap();
    wan.set_features(&[("rx-gro-hw", true)]).unwrap();
    let gateway = network.start();
    let port = wait_for_port(&gateway, WAN, |port| port.kernel_path_chosen);
    assert_eq!(port.path, "kernel");
    network.establish();

    wan.set_features(&[("rx-gro-hw", false)]).unwrap();
    wait_for_port(&gateway, WAN, |port| port.path == "copy");
    network.warm_up(&gateway);
}

#[test]
fn insisting_on_zero_copy_fails_with_the_port_and_the_reason() {
    let mut setup = between(Nic::USUAL, Nic::CopyOnly);
    setup.dataplane.xdp = "zero-copy";
    let (port, reason) = match guest().zero_copy {
        true => (WAN, "iommu_platform=on"),
        false => (LAN, "has no zero-copy"),
    };
    let mut network = setup.network();
    let refusal = network.refusal();
    let cause = format!("port {port} cannot have zero-copy mode");
    assert!(
        refusal.contains(&cause) && refusal.contains(reason),
        "{refusal}"
    );

    // Under `auto`, the port falls back to another mode and gives the same reason.
    network.setup.dataplane = Dataplane::AUTO;
    let gateway = network.start();
    assert!(
        gateway
            .status()
            .unwrap()
            .port(port)
            .unwrap()
            .reason()
            .contains(reason)
    );
    network.warm_up(&gateway);
}

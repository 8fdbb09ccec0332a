//! Which path each port gets, and what the gateway says about it.

use tightwire_tests::checks::{assert_fast_exchange, assert_kernel, counted, exchange};
use tightwire_tests::network::{Family, LAN, Nic, WAN};
use tightwire_tests::overload::{assert_recovers, flood_frame};
use tightwire_tests::rig::{Initiator, Setup};
use tightwire_tests::traffic::Flood;
use tightwire_tests::{Dataplane, Gateway, Tunnel, binary};

#[test]
fn without_ports_the_kernel_path_carries_everything() {
    let cases = [
        (Family::V4, Initiator::Tightwire, "single"),
        (Family::V6, Initiator::Stock, "pipeline"),
    ];
    for (outer, initiator, threading) in cases {
        let dataplane = Dataplane {
            threading,
            ..Dataplane::KERNEL
        };
        let (network, gateway) = Setup::FAST
            .over(outer)
            .initiated_by(initiator)
            .with_dataplane(dataplane)
            .connect();
        for inner in Family::BOTH {
            let (near, far) = network.hosts(inner);
            assert_kernel(counted(
                || gateway.status().unwrap(),
                || exchange(&near, &far),
            ));
        }
        assert!(
            !network
                .near
                .gateway
                .link(LAN)
                .unwrap()
                .has_xdp_program()
                .unwrap()
        );
        assert!(
            gateway.log().contains("ports = "),
            "the log names no line to add"
        );
    }
}

#[test]
fn auto_settles_for_copy_mode_on_veth_and_says_why() {
    let (network, gateway) = Setup::ON_VETH.connect();
    let status = gateway.status().unwrap();
    let text = gateway
        .command(&["show", &status.name])
        .unwrap()
        .success()
        .unwrap();
    for name in [LAN, WAN] {
        let port = status.port(name).unwrap();
        assert_eq!(port.path, "copy");
        assert!(port.reason().contains("zero-copy"), "{port:?}");
        assert!(text.contains(port.reason()), "{text}");
    }
    assert_fast_exchange(&network, &gateway, Family::V4);
}

#[test]
fn insisting_on_zero_copy_fails_on_veth_and_leaves_nothing() {
    let mut setup = Setup::ON_VETH;
    setup.dataplane.xdp = "zero-copy";
    let refusal = setup.network().refusal();
    let names_both = |line: &str| line.contains(LAN) && line.contains("zero-copy");
    assert!(refusal.lines().any(names_both), "{refusal}");
}

/// A NIC takes one XDP program, and here another gateway's is on the LAN port already.
#[test]
fn port_that_cannot_have_xdp_takes_the_kernel_path_and_says_why() {
    let network = Setup::FAST.network();
    let namespace = &network.near.gateway;
    let other = Tunnel {
        listen_port: 4000,
        addresses: Vec::new(),
        ..Tunnel::new(&network.near)
    };
    let lan_only = Dataplane {
        ports: &[LAN],
        ..Dataplane::COPY
    };
    let holder = Gateway::start(binary(), namespace, &[other], lan_only).unwrap();

    let tunnels = [network.ours.clone()];
    let refusal = Gateway::start(binary(), namespace, &tunnels, Dataplane::COPY).err();
    let refusal = format!("{:#}", refusal.expect("`xdp = \"copy\"` must insist"));
    assert!(
        refusal.contains("exit status: 1") && refusal.contains(LAN),
        "{refusal}"
    );

    let gateway = network.start();
    let status = gateway.status().unwrap();
    let lan = status.port(LAN).unwrap();
    assert_eq!(lan.path, "kernel");
    assert!(lan.reason().contains("another XDP program"), "{lan:?}");
    assert_eq!(status.port(WAN).unwrap().path, Nic::USUAL.best_path());
    network.establish();
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        assert_kernel(counted(
            || gateway.status().unwrap(),
            || exchange(&near, &far),
        ));
    }

    drop(holder);
    assert_recovers(&network, &gateway);
}

#[test]
fn queue_that_another_program_holds_is_named_with_the_cure() {
    let mut network = Setup::ON_VETH.network();
    let lan = network.near.gateway.link(LAN).unwrap();
    // The flood only binds the queue, and never sends.
    let _holder = Flood::new(&lan, &flood_frame(&network, LAN).1).unwrap();
    let is_clear = |text: &str| ["queue 0", "busy", "ss --xdp"].map(|part| text.contains(part));

    network.setup.dataplane = Dataplane::COPY;
    let refusal = network.refusal();
    assert!(refusal.contains(LAN), "{refusal}");
    assert_eq!(is_clear(&refusal), [true; 3], "{refusal}");

    network.setup.dataplane = Dataplane::AUTO;
    let gateway = network.start();
    let status = gateway.status().unwrap();
    let port = status.port(LAN).unwrap();
    assert_eq!(port.path, "kernel");
    assert_eq!(is_clear(port.reason()), [true; 3], "{port:?}");
    assert_eq!(status.port(WAN).unwrap().path, "copy");
    assert!(!lan.has_xdp_program().unwrap());
    network.establish();
}

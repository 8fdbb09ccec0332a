//! The testbed's own networks and traffic, through plain Linux routers. These tests need root.

use std::time::Duration;

use tightwire_tests::TIMEOUT;
use tightwire_tests::network::{Family, LAN, Namespace, Router, Site, Veth, borrow_nic};
use tightwire_tests::traffic::{Flood, Pipe, Stream, Tally, Tap, UdpFrame, transfer};

#[test]
fn gateways_reach_each_other_through_the_router_but_hosts_do_not() {
    let router = Router::new().unwrap();
    let near = router.add_one_armed_site(0, &Veth::WIRE).unwrap();
    let far = router.add_site(1, &Veth::WIRE).unwrap();
    for family in Family::BOTH {
        let (from, to) = (near.outside(family), far.outside(family));
        let stream = Stream {
            flows: 4,
            window: 16,
            lengths: 8..=1400,
        };
        let tally = stream.run(&from, &to, |sent| sent < 500).unwrap();
        assert_eq!(
            tally,
            Tally {
                delivered: 500,
                lost: 0,
                reordered: 0
            }
        );
        assert_eq!(
            transfer(&to, &from, |sent| sent < 1 << 20).unwrap(),
            1 << 20
        );

        let hosts = Pipe::open(&near.host(family), &far.host(family)).unwrap();
        hosts.send(b"no tunnel").unwrap();
        assert_eq!(hosts.receive(Duration::from_millis(100)).unwrap(), None);
    }
}

#[test]
fn captured_frame_is_accepted_again_from_a_tap_and_from_a_flood() {
    let site = Site::new(0, &Veth::WIRE).unwrap();
    let lan = site.gateway.link(LAN).unwrap();
    let mut flooded = None;
    for family in Family::BOTH {
        let mut gateway = site.inside(family);
        gateway.address = site.lan_address(family, 1).addr();
        let pipe = Pipe::open(&site.host(family), &gateway).unwrap();
        let tap = Tap::open(&site.host_link).unwrap();
        pipe.carry(b"first").unwrap();
        let captured = tap.find(|frame| frame.payload == b"first").unwrap();
        assert_eq!(captured.destination_mac, lan.mac().unwrap());

        // The kernel delivers it only if the checksums are right.
        let frame = UdpFrame {
            payload: b"odd length!".into(),
            ..captured
        };
        tap.inject(&frame).unwrap();
        assert_eq!(
            pipe.receive(TIMEOUT).unwrap().as_ref(),
            Some(&frame.payload)
        );
        flooded = Some((pipe, frame));
    }

    let (pipe, frame) = flooded.unwrap();
    let mut flood = Flood::new(&site.host_link, &frame).unwrap();
    let mut offered = 0;
    while offered < 1000 {
        offered += flood.run(Duration::from_millis(5)).unwrap();
    }
    // This is more than the flood's 128 frames, so frames were reused with their contents intact.
    for _ in 0..200 {
        assert_eq!(
            pipe.receive(TIMEOUT).unwrap().as_ref(),
            Some(&frame.payload)
        );
    }
}

#[test]
fn the_router_keeps_its_mac_when_a_device_with_a_lower_one_joins_its_switch() {
    let router = Router::new().unwrap();
    let site = router.add_one_armed_site(0, &Veth::WIRE).unwrap();
    let switch = router.link(&site).unwrap();
    let (before, name) = (switch.mac().unwrap(), switch.name());
    let member = format!("link add member0 address 2:0:0:0:0:1 master {name} type veth");
    router.namespace().ip(&member).unwrap();
    assert_eq!(switch.mac().unwrap(), before);
}

#[test]
fn only_an_unused_nic_is_borrowed() {
    let [machine, borrower] = [(); 2].map(|()| Namespace::new().unwrap());
    let borrow = |name| machine.enter(|| borrow_nic(&borrower, name));
    let ip = |words| machine.ip(words).unwrap();
    ip("link add up0 up type veth peer name spare0");
    ip("link add addressed0 type veth peer name member0");
    ip("address add 192.0.2.1/24 dev addressed0");
    ip("link add bridge0 type bridge");
    ip("link set member0 master bridge0");
    for name in ["up0", "addressed0", "member0"] {
        let refusal = borrow(name).err().unwrap().to_string();
        assert!(refusal.contains("may be in use"), "{refusal}");
        machine.link(name).unwrap();
    }
    borrow("spare0").unwrap();
    assert!(machine.link("spare0").is_err());
}

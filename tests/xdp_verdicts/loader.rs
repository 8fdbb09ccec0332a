//! Loading and attaching, and what the user is told when they fail.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tightwire_io::xdp::{
    DeviceSettings, InterfaceSettings, MAX_LOCAL_ADDRESSES, MAX_PORTS, MAX_QUEUES, MAX_TUNNELS,
    Program, XdpError,
};
use tightwire_tests::kernel_is_at_least;
use tightwire_tests::xdp::frames::V4;
use tightwire_tests::xdp::gateway::*;

#[track_caller]
fn assert_fails_with<T>(result: Result<T, XdpError>, parts: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    assert!(!message.contains('\n'), "{message}");
}

/// Capabilities belong to a thread, so other tests keep theirs.
fn keep_only(effective: CapabilitySet) {
    let mut sets = capabilities(None).unwrap();
    sets.effective = effective;
    set_capabilities(None, sets).unwrap();
}

#[test]
fn dropping_the_attachment_frees_the_port() {
    let gateway = Gateway::new();
    let attachment = gateway.program.code.attach(gateway.lan).unwrap();
    let first = attached_program(gateway.lan).expect("native mode");
    drop(attachment);
    let _attachment = Program::load().unwrap().code.attach(gateway.lan).unwrap();
    assert!(attached_program(gateway.lan).is_some_and(|second| second != first));
}

/// The verifier refuses a program at a million instructions, and a new loop can silently get close.
#[test]
fn the_program_stays_far_below_the_verifiers_limit() {
    let gateway = Gateway::new();
    let _attachment = gateway.program.code.attach(gateway.lan).unwrap();
    let id = attached_program(gateway.lan).unwrap();
    let mut programs = aya::programs::loaded_programs().flatten();
    let program = programs.find(|it| it.id() == id).unwrap();
    let verified = program.verified_instruction_count().unwrap();
    assert!(verified < 150_000, "{verified} instructions");
}

#[test]
fn another_program_is_not_displaced() {
    let gateway = Gateway::new();
    let _other = Program::load().unwrap().code.attach(gateway.lan).unwrap();
    let other = attached_program(gateway.lan);
    let result = gateway.program.code.attach(gateway.lan);
    assert_fails_with(result, &["another XDP program", "os error 16"]);
    assert_eq!(attached_program(gateway.lan), other);
}

#[test]
fn attaching_waits_for_a_predecessor_to_go() {
    let gateway = Gateway::new();
    let predecessor = Program::load().unwrap().code.attach(gateway.lan).unwrap();
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(100));
        drop(predecessor);
    });
    let result = gateway.program.code.attach(gateway.lan);
    assert!(result.is_ok(), "{result:?}");
}

#[test]
fn a_driver_that_refuses_is_explained() {
    let gateway = Gateway::new();
    let result = gateway.program.code.attach(ifindex("lo"));
    assert_fails_with(result, &["no native XDP", "os error 95"]);

    ip("link set lan-peer mtu 65000");
    let result = gateway.program.code.attach(gateway.lan);
    if kernel_is_at_least(6, 7, 0) {
        drop(result.unwrap());
    } else {
        assert_fails_with(result, &["MTU is too large", "os error 34"]);
    }

    ip("link add few numrxqueues 1 numtxqueues 1 type veth peer many numrxqueues 4 numtxqueues 4");
    let result = gateway.program.code.attach(ifindex("few"));
    assert_fails_with(result, &["too few queues", "os error 28"]);
}

#[test]
fn sys_admin_is_not_needed_and_a_missing_capability_is_named() {
    let gateway = Gateway::new();
    let essential = CapabilitySet::BPF | CapabilitySet::NET_ADMIN;
    keep_only(essential | CapabilitySet::PERFMON);
    let _attachment = Program::load().unwrap().code.attach(gateway.lan).unwrap();

    keep_only(essential);
    let result = Program::load();
    if result.is_err() {
        assert!(!kernel_is_at_least(6, 12, 0), "{:?}", result.err());
        assert_fails_with(result, &["needs CAP_PERFMON", "os error 13"]);
    }
    for (held, missing) in [
        (CapabilitySet::BPF, "needs CAP_NET_ADMIN;"),
        (CapabilitySet::NET_ADMIN, "needs CAP_BPF;"),
        (CapabilitySet::empty(), "needs CAP_BPF and CAP_NET_ADMIN;"),
    ] {
        keep_only(held);
        assert_fails_with(Program::load(), &[missing, "os error 1)"]);
    }
}

#[test]
fn features_are_the_drivers_or_unknown() {
    let gateway = Gateway::new();
    let [veth, loopback] = ["lan", "lo"].map(|name| {
        let features = gateway.program.code.features(ifindex(name)).unwrap();
        (features.native, features.zero_copy)
    });
    if kernel_is_at_least(6, 3, 0) {
        assert_eq!(veth, (Some(true), Some(false)));
        assert_eq!(loopback, (Some(false), Some(false)));
    } else {
        assert_eq!([veth, loopback], [(None, None); 2]);
    }
}

#[test]
fn limits_are_stated() {
    let Gateway {
        mut program, lan, ..
    } = Gateway::new();
    let socket = tightwire_io::xdp::timing::unbound_socket().unwrap();
    let nic_index = MAX_PORTS as u8;
    let result = program.set_interface((lan, None), InterfaceSettings { nic_index, ..PORT });
    assert_fails_with(result, &["64 ports"]);
    assert_fails_with(
        program.set_socket(nic_index, 0, socket.as_fd()),
        &["64 ports"],
    );
    let result = program.set_socket(0, MAX_QUEUES, socket.as_fd());
    assert_fails_with(result, &["256 queues"]);
    let result = program.set_tunnel(
        lan,
        1,
        DeviceSettings {
            tunnel: MAX_TUNNELS as u16,
            ..DEVICE
        },
    );
    assert_fails_with(result, &["64 tunnels"]);
}

#[test]
fn a_full_set_of_local_addresses_can_be_replaced_by_another() {
    let addresses = |first: u32, count: u32| -> BTreeMap<IpAddr, bool> {
        (first..first + count)
            .map(|bits| (Ipv4Addr::from_bits(bits).into(), true))
            .collect()
    };
    let mut gateway = Gateway::new();
    for first in [0x0a10_0000, 0x0a20_0000] {
        let full = addresses(first, MAX_LOCAL_ADDRESSES);
        gateway.program.set_local_addresses(&full).unwrap();
    }
    let too_many = addresses(0x0a30_0000, MAX_LOCAL_ADDRESSES + 1);
    let result = gateway.program.set_local_addresses(&too_many);
    assert_fails_with(result, &["65536 local addresses"]);
    gateway.expect(PASSED, "replaced", V4.sealed().to("10.16.0.1"));
    gateway.expect(SEALED, "the last one", V4.sealed().to("10.32.255.255"));
}

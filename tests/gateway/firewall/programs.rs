//! Other BPF programs on a packet's path.

use libbpf_rs::libbpf_sys::XDP_DROP;
use tightwire_host::netlink::Netlink;
use tightwire_tests::firewall::bpf::{Hook, attach};
use tightwire_tests::firewall::*;
use tightwire_tests::kernel_is_at_least;
use tightwire_tests::network::Family;
use tightwire_tests::rig::Setup;

#[test]
fn an_xdp_program_on_the_tunnels_device_drops() {
    let (network, gateway) = Setup::FAST.connect();
    let (namespace, name) = (&network.near.gateway, network.ours.name.as_str());
    let device = namespace.enter(|| Ok(Netlink::open()?.link_named(name)?));
    let hook = Hook::GenericXdp(device.unwrap().unwrap().index);
    let link = attach(namespace, hook, XDP_DROP).unwrap();
    wait_for_reason(&gateway, &format!("an XDP program on {name}"));
    for family in Family::BOTH {
        assert_nothing_arrives(&network.inbound(family));
    }
    drop(link);
    network.warm_up(&gateway);
}

#[test]
fn a_bpf_program_on_a_netfilter_hook_drops() {
    let (network, gateway) = Setup::FAST.connect();
    let hook = Hook::Netfilter(libc::NF_INET_FORWARD);
    let Some(link) = attach(&network.near.gateway, hook, libc::NF_DROP as u32) else {
        return assert!(!kernel_is_at_least(6, 4, 0));
    };
    wait_for_reason(&gateway, "a BPF program on a netfilter hook");
    assert_nothing_arrives(&network.inbound(Family::V4));
    assert_nothing_arrives(&network.outbound(Family::V4));
    drop(link);
    network.warm_up(&gateway);
}

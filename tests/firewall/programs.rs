//! BPF programs on tcx, XDP and netfilter hooks.

use libbpf_rs::libbpf_sys::XDP_PASS;
use tightwire_host::firewall::Place::*;
use tightwire_tests::firewall::bpf::{Hook, attach};
use tightwire_tests::firewall::survey::*;
use tightwire_tests::kernel_is_at_least;

#[test]
fn programs_are_followed_where_the_kernel_has_tcx() {
    let host = Host::new();
    let (expect, lan, wan) = (host.follow(), host.index("lan0"), host.index("wan0"));
    let ingress = attach(&host.namespace, Hook::TcxIngress(lan), 0);
    let egress = attach(&host.namespace, Hook::TcxEgress(wan), 0);
    if !kernel_is_at_least(6, 6, 0) {
        assert!(ingress.is_none() && egress.is_none());
        return assert_eq!(host.survey(), []);
    }
    let both = [
        filter_hook(Ingress(lan), "a tcx program on lan0"),
        filter_hook(Egress(wan), "a tcx program on wan0"),
    ];
    expect(&both);
    drop(ingress);
    expect(&both[1..]);
}

#[test]
fn an_xdp_program_on_a_tun_device_is_followed_although_no_event_tells_of_it() {
    let host = Host::new();
    host.run("ip tuntap add tun0 mode tun");
    let (expect, tun) = (host.follow(), host.index("tun0"));
    let link = attach(&host.namespace, Hook::GenericXdp(tun), XDP_PASS).unwrap();
    expect(&[filter_hook(Ingress(tun), "an XDP program on tun0")]);
    drop(link);
    expect(&[]);
}

#[test]
fn a_program_on_a_netfilter_hook_is_found_beside_rules_and_conntrack() {
    let host = Host::new();
    let mut expected = host.survey_after("iptables-nft -A FORWARD -m conntrack --ctstate NEW");
    assert_eq!(
        expected,
        [offloadable("the nftables chain `ip filter FORWARD`")]
    );
    let hook = Hook::Netfilter(libc::NF_INET_POST_ROUTING);
    let link = attach(&host.namespace, hook, libc::NF_ACCEPT as u32);
    assert_eq!(link.is_some(), kernel_is_at_least(6, 4, 0));
    let program = filter_hook(Everywhere, "a BPF program on a netfilter hook");
    expected.splice(..0, link.as_ref().map(|_| program));
    assert_eq!(host.survey(), expected);
}

#[test]
fn a_program_on_a_netfilter_hook_counts_in_its_own_namespace_only() {
    let (host, other) = (Host::new(), Host::new());
    let (expect, hook) = (host.follow(), Hook::Netfilter(libc::NF_INET_FORWARD));
    let link = attach(&host.namespace, hook, libc::NF_ACCEPT as u32);
    assert_eq!(other.survey(), []);
    if !kernel_is_at_least(6, 4, 0) {
        return assert!(link.is_none());
    }
    let program = [filter_hook(Everywhere, "a BPF program on a netfilter hook")];
    expect(&program);
    assert_eq!(host.survey_as(ROOT, ROOT, GATEWAY), program);
    drop(link);
    expect(&[]);
}

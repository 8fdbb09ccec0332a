//! The firewall on a kernel that has modules, VLANs, bonds and all the qdiscs.

use std::fs;
use std::net::SocketAddr;

use tightwire_host::firewall::Place::{BridgeInput, BridgeOutput, Egress, Everywhere};
use tightwire_tests::firewall::survey::*;
use tightwire_tests::firewall::*;
use tightwire_tests::kernel_is_at_least;
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Network, Setup, shell};

use crate::guest;

#[test]
fn qdiscs_count_if_they_shape_delay_or_classify() {
    guest();
    let host = Host::new();
    let wan = Egress(host.index("wan0"));
    for (kind, options, counts) in [
        ("fq", "", false),
        ("fq_codel", "", false),
        ("codel", "", false),
        ("fq", "maxrate 10mbit", true),
        ("netem", "delay 1ms", true),
        ("cake", "bandwidth 10mbit", true),
        ("prio", "", true),
    ] {
        let found = host.survey_after(&format!("tc qdisc add dev wan0 root {kind} {options}"));
        let expected = counts.then(|| filter_hook(wan, &format!("the {kind} qdisc on wan0")));
        assert_eq!(found, Vec::from_iter(expected), "{kind} {options}");
        host.run("tc qdisc del dev wan0 root");
    }
}

#[test]
fn the_default_qdisc_counts_only_with_a_filter() {
    const SETTING: &str = "/proc/sys/net/core/default_qdisc";
    guest();
    let host = Host::new();
    let usual = fs::read_to_string(SETTING).unwrap();
    fs::write(SETTING, "sfq").unwrap();
    let qdiscs =
        host.run("ip tuntap add tap0 mode tap; ip link set tap0 up; tc qdisc show dev tap0");
    fs::write(SETTING, usual).unwrap();
    assert!(qdiscs.contains("sfq"), "{qdiscs}");
    assert_eq!(host.survey(), []);

    let found = host.survey_after("tc filter add dev tap0 matchall action drop");
    assert_eq!(
        found,
        [filter_hook(
            Egress(host.index("tap0")),
            "a tc filter on tap0"
        )]
    );
}

#[test]
fn the_chains_of_legacy_ebtables_count_for_bridges_and_load_no_module() {
    guest();
    let host = Host::new();
    let modules = || host.run("grep -o '^ebtable_[a-z]*' /proc/modules || true");
    host.run("/modprobe br_netfilter; ip link add br0 up type bridge");
    assert_eq!((host.survey(), modules()), (vec![], String::new()));
    // Debian's newest kernel is built without the legacy tables, but its oldest has them.
    if !host
        .run("cat /kernel/lib/modules/*/modules.order")
        .contains("ebtable_filter")
    {
        return assert!(kernel_is_at_least(6, 2, 0));
    }
    host.run("/modprobe ebtable_filter");
    let switched = "ebtables-legacy -A FORWARD -p 0x800 -j DROP";
    assert_eq!(host.survey_after(&format!("{switched}; {switched}")), []);
    assert_eq!(modules(), "ebtable_filter\n");
    let found = host.survey_after(
        "ebtables-legacy -P OUTPUT DROP; ebtables-legacy -t broute -A BROUTING -j DROP",
    );
    let expected = [
        (BridgeInput, "the ebtables-legacy chain `broute BROUTING`"),
        (BridgeOutput, "the ebtables-legacy chain `filter OUTPUT`"),
    ];
    assert_eq!(
        found,
        expected.map(|(place, what)| filter_hook(place, what))
    );
    // Other tests survey without the privilege to read these tables.
    host.run(
        "ebtables-legacy --init-table; ebtables-legacy -t broute --init-table
         /modprobe --remove ebtable_broute ebtable_filter",
    );
}

#[test]
fn legacy_modules_stay_unloaded_and_an_unused_one_stops_no_user() {
    const MODULES: &str = "grep -Eo '^ip6?(table_[a-z]+|_tables)' /proc/modules || true";
    guest();
    let host = Host::new();
    host.run(&format!(
        "for module in $({MODULES}); do /modprobe --remove $module; done"
    ));
    assert_eq!(host.survey(), []);
    assert_eq!(host.run(MODULES), "");

    host.run("/modprobe ip_tables");
    assert_eq!(host.survey(), []);
    assert_eq!(host.survey_as(NOBODY, NOBODY, GATEWAY), []);
    assert_eq!(host.run(MODULES), "ip_tables\n");
}

#[test]
fn hooks_count_only_if_they_can_act_without_rules() {
    guest();
    let host = Host::new();
    let found = host.survey_after(
        "for table in raw mangle nat filter security; do
             iptables-legacy -w -t $table -nL; ip6tables-legacy -w -t $table -nL
         done
         nft 'table inet t { chain a { type filter hook forward priority 0; }
             chain b { type nat hook postrouting priority 0; }
             chain c { type route hook output priority 0; }; }'",
    );
    assert_eq!(found, []);
    let hook = bpf::Hook::Netfilter(libc::NF_INET_LOCAL_IN);
    let link = bpf::attach(&host.namespace, hook, libc::NF_ACCEPT as u32);
    // Linux 6.1 has no such programs.
    let expected =
        (link.as_ref()).map(|_| filter_hook(Everywhere, "a BPF program on a netfilter hook"));
    assert_eq!(host.survey(), Vec::from_iter(expected));
}

#[test]
fn replies_of_an_ipvs_service_are_translated() {
    guest();
    let (network, gateway) = Setup::FAST.connect();
    let pipe = network.inbound(Family::V4);
    let server = pipe.sink.local_addr().unwrap();
    let service = SocketAddr::new(network.near.lan_address(Family::V4, 1).addr(), 8053);
    run(
        &network,
        &format!(
            "/modprobe ip_vs; ipvsadm -A -u {service} -s rr; ipvsadm -a -u {service} -r {server} -m"
        ),
    );
    wait_for_reason(&gateway, "an IPVS service");
    assert_eq!(ask(&pipe, service), pipe.source.local_addr().unwrap());
    run(&network, "ipvsadm -C");
    network.warm_up(&gateway);
}

/// Moves the LAN to the VLAN `office`, which the gateway has on a bond.
fn stack_the_lan(network: &Network) {
    let site = &network.near;
    let addressed = |host| {
        let [v4, v6] = Family::BOTH.map(|family| site.lan_address(family, host));
        format!(
            "ip address add {v4} dev office; ip address add {v6} dev office; ip link set office up"
        )
    };
    run(
        network,
        &format!(
            "ethtool -K lan0 rxvlan off txvlan off
         ip link set lan0 down; ip address flush lan0
         ip link add bond0 up type bond mode active-backup
         ip link set lan0 master bond0
         ip link add office link bond0 type vlan id 7
         {}",
            addressed(1)
        ),
    );
    let [v4, v6] = Family::BOTH.map(|family| site.lan_address(family, 1).addr());
    let script = format!(
        "ethtool -K eth0 rxvlan off txvlan off
         ip address flush eth0; ip -6 route flush default
         ip link add office link eth0 type vlan id 7
         {}
         ip route add default via {v4}; ip route add default via {v6}",
        addressed(10)
    );
    shell(&site.host, &script);
}

#[test]
fn rules_hold_on_every_layer_of_a_vlan_on_a_bond() {
    guest();
    let network = Setup::ON_VETH.network();
    stack_the_lan(&network);
    let gateway = network.start();
    network.warm_up(&gateway);

    let (near, far) = network.hosts(Family::V4);
    let rules = format!("udp sport != {ADMITTED_PORT} drop");
    for (hook, device, from, to) in [
        ("ingress", "office", &near, &far),
        ("egress", "office", &far, &near),
        ("ingress", "bond0", &near, &far),
        ("egress", "bond0", &far, &near),
        ("ingress", "lan0", &near, &far),
        ("egress", "lan0", &far, &near),
    ] {
        let (name, hook) = (
            format!("{device}_{hook}"),
            format!("filter hook {hook} device {device}"),
        );
        load(&network, &chain("netdev", &name, &hook, &rules));
        wait_for_reason(&gateway, &name);
        assert_filtered(from, to);
    }
}

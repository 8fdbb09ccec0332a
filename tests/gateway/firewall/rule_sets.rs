//! Hosts with Docker, ufw and firewalld.
//!
//! Each script is a short model of what the program sets up by default: it uses the same tables,
//! hooks and policies, with fewer rules. One rule admits the test's traffic, where the program
//! would put a user's. The models follow Docker 20.10, ufw 0.36 and firewalld 1.3.

use tightwire_tests::checks::assert_fast_exchange;
use tightwire_tests::firewall::*;
use tightwire_tests::network::Family;
use tightwire_tests::rig::Setup;

const DOCKER: &str = "
    ipt='iptables-nft'
    $ipt -t nat -N DOCKER
    for chain in PREROUTING OUTPUT; do
        $ipt -t nat -A $chain -m addrtype --dst-type LOCAL -j DOCKER
    done
    $ipt -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
    $ipt -N DOCKER-USER
    $ipt -A DOCKER-USER -p udp --sport $port -j ACCEPT
    $ipt -A FORWARD -j DOCKER-USER
    $ipt -A FORWARD -o docker0 -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
    $ipt -A FORWARD -i docker0 -j ACCEPT
    $ipt -P FORWARD DROP";

const UFW: &str = "
    for ipt in iptables-nft ip6tables-nft; do
        for chain in INPUT FORWARD OUTPUT; do
            $ipt -N user-$chain
            $ipt -A $chain -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
            $ipt -A $chain -j user-$chain
        done
        $ipt -A user-INPUT -p ipv6-icmp -j ACCEPT
        $ipt -A user-INPUT -p udp --dport 51820 -j ACCEPT
        $ipt -A user-FORWARD -p udp --sport $port -j ACCEPT
        $ipt -P INPUT DROP
        $ipt -P FORWARD DROP
    done";

const FIREWALLD: &str = "
    nft add table inet firewalld
    hook() {
        nft add chain inet firewalld $1 { type $2 hook $3 priority $4 \\; }
        nft add chain inet firewalld $1_zone
        nft add rule inet firewalld $1 jump $1_zone
    }
    hook mangle_PREROUTING filter prerouting -140
    hook nat_PREROUTING nat prerouting -90
    hook nat_OUTPUT nat output -90
    hook nat_POSTROUTING nat postrouting 110
    hook filter_PREROUTING filter prerouting 10
    hook filter_INPUT filter input 10
    hook filter_FORWARD filter forward 10
    hook filter_OUTPUT filter output 10
    for chain in filter_INPUT filter_FORWARD; do
        nft insert rule inet firewalld $chain ct state established,related accept
        nft add rule inet firewalld $chain reject with icmpx admin-prohibited
    done
    nft add rule inet firewalld filter_INPUT_zone icmpv6 type 133-136 accept
    nft add rule inet firewalld filter_INPUT_zone udp dport 51820 accept
    nft add rule inet firewalld filter_FORWARD_zone udp sport $port accept";

/// The rules hold, and the ports stay on AF_XDP. Once the user admits the sites' traffic with `admit_all`
/// and lists them in `bypass_prefixes`, that traffic is fast.
fn assert_respected_then_bypassed(rules: &str, admit_all: &str) {
    let mut network = Setup::FAST.network();
    run(&network, &format!("port={ADMITTED_PORT}\n{rules}"));
    let mut gateway = network.start();
    wait_for_rules(&gateway, true);
    network.setup.assert_paths(&gateway);
    let (near, far) = network.hosts(Family::V4);
    assert_filtered(&near, &far);
    assert_filtered(&far, &near);
    gateway.terminate().unwrap();

    run(&network, admit_all);
    network.setup = Setup::FAST.with_dataplane_options(&[BYPASS_BOTH_LANS]);
    let gateway = network.start();
    network.warm_up(&gateway);
    assert_fast_exchange(&network, &gateway, Family::V4);
}

#[test]
fn dockers_rules_hold_until_the_sites_bypass_them() {
    let admit_all = "iptables-nft -I DOCKER-USER -j ACCEPT";
    assert_respected_then_bypassed(DOCKER, admit_all);
}

#[test]
fn ufws_rules_hold_until_the_sites_bypass_them() {
    let admit_all =
        "iptables-nft -I user-FORWARD -j ACCEPT; ip6tables-nft -I user-FORWARD -j ACCEPT";
    assert_respected_then_bypassed(UFW, admit_all);
}

#[test]
fn firewallds_rules_hold_until_the_sites_bypass_them() {
    let admit_all = "nft add rule inet firewalld filter_FORWARD_zone accept";
    assert_respected_then_bypassed(FIREWALLD, admit_all);
}

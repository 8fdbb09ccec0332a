//! The set-ups, each a test.

use tightwire_tests::network::{Family, LAN};

use super::addresses::{HOSTS, LISTEN_PORT, Net, ROUTERS};
use super::assert_gateways_agree;
use super::layout::Layout;
use super::packets::PORTS;
use super::random_rules::Tool;
use super::rules::{self, Firewall, bans, masquerade, port_forwards, redirect, stateful_firewall};
use super::wire::{TCP, UDP};

pub struct Setup {
    pub seed: u64,
    pub inputs: usize,
    /// Peer A has the default routes.
    pub is_full_tunnel: bool,
    pub layout: Layout,
    /// Sysctls below `/proc/sys/net`, which are set before the tunnel's device exists.
    pub settings: &'static [(&'static str, &'static str)],
    /// Lines for `ip`, given the tunnel's device.
    pub routing: fn(Family, &str) -> Vec<String>,
    pub firewall: Firewall,
    /// The percentage of the inputs that belong to long flows. The others are unrelated.
    pub flow_percent: u32,
    /// The port to which the peers send their messages.
    pub endpoint_port: u16,
    /// The destinations of packets whose addresses are not anomalous.
    pub from_ports_to: &'static [Net],
    pub from_peers_to: &'static [Net],
    /// The minimum percentages of the inputs without rules that the fast path must encrypt and
    /// decrypt.
    pub fast_percent: [u64; 2],
    /// The same for the inputs under rules.
    pub offloaded_percent: [u64; 2],
}

impl Setup {
    pub fn has_rules(&self) -> bool {
        !matches!(self.firewall, Firewall::None)
    }
}

const USUAL: Setup = Setup {
    seed: 0,
    inputs: 2000,
    is_full_tunnel: false,
    layout: Layout::Nics,
    settings: &[],
    routing: |_, _| Vec::new(),
    firewall: Firewall::None,
    flow_percent: 0,
    endpoint_port: LISTEN_PORT,
    from_ports_to: &[Net::SiteA, Net::SiteB],
    from_peers_to: &[Net::Lan, Net::Lan, Net::BehindLan],
    fast_percent: [15, 15],
    offloaded_percent: [5, 12],
};

#[test]
fn site_to_site() {
    assert_gateways_agree(&USUAL);
}

#[test]
fn hub_between_spokes() {
    assert_gateways_agree(&Setup {
        seed: 1,
        from_peers_to: &[Net::SiteA, Net::SiteB],
        ..USUAL
    });
}

#[test]
fn destinations_without_a_peer() {
    assert_gateways_agree(&Setup {
        seed: 11,
        from_ports_to: &[Net::SiteA, Net::NoPeer, Net::NoEndpoint],
        from_peers_to: &[Net::BehindBoth, Net::NoPeer, Net::NoEndpoint],
        fast_percent: [5, 5],
        ..USUAL
    });
}

#[test]
fn full_tunnel() {
    assert_gateways_agree(&Setup {
        seed: 2,
        is_full_tunnel: true,
        from_ports_to: &[Net::Internet, Net::Internet, Net::SiteB],
        ..USUAL
    });
}

/// Table 100 reroutes the usual destinations, and table 101 throws some of them to the next rule.
fn further_tables(family: Family, device: &str) -> Vec<String> {
    let net = |net: Net| net.prefix(family);
    let [lan, wan] = [Net::Lan, Net::Wan].map(|net| net.host(family, ROUTERS[1]));
    vec![
        format!("route add {} via {wan} table 100", net(Net::SiteA)),
        format!("route add {} via {lan} table 100", net(Net::BehindLan)),
        format!("route add {} dev {device} table 100", net(Net::Internet)),
        format!("route add throw {} table 101", net(Net::SiteA)),
        format!("route add throw {} table 101", net(Net::Lan)),
        format!("route add prohibit {} table 101", net(Net::SiteB)),
        format!("route add {} via {wan} table 101", net(Net::BehindLan)),
    ]
}

/// No rule may match ICMP unreachables, because Tightwire's have another source and input device.
#[test]
fn rules_by_source_and_device() {
    assert_gateways_agree(&Setup {
        seed: 3,
        routing: |family, device| {
            let host = |net: Net, place: usize| net.host(family, HOSTS[place]);
            let rules = [
                format!("from {} table 100", host(Net::Lan, 1)),
                format!("from {} table 100", host(Net::SiteA, 1)),
                format!("iif {LAN} from {} table 101", host(Net::Lan, 2)),
                format!("iif {device} from {} table 101", host(Net::SiteA, 2)),
                format!("iif {device} from {} prohibit", host(Net::SiteB, 2)),
                format!("iif lo from {} blackhole", host(Net::SiteB, 0)),
            ];
            let rules = rules.map(|rule| format!("rule add {rule}"));
            [further_tables(family, device), rules.into()].concat()
        },
        fast_percent: [10, 10],
        ..USUAL
    });
}

#[test]
fn rules_by_tos_and_port() {
    assert_gateways_agree(&Setup {
        seed: 4,
        routing: |family, device| {
            let rules = [
                "tos 0x10 table 100".into(),
                format!("ipproto {UDP} dport {} table 101", PORTS[0]),
                format!("ipproto {TCP} sport {} table 100", PORTS[1]),
                format!("dport {} unreachable", PORTS[2]),
            ];
            let rules = rules.map(|rule| format!("rule add {rule}"));
            [further_tables(family, device), rules.into()].concat()
        },
        fast_percent: [5, 0],
        ..USUAL
    });
}

#[test]
fn routes_with_their_own_mtu() {
    assert_gateways_agree(&Setup {
        seed: 5,
        routing: |family, device| {
            let router = Net::Lan.host(family, ROUTERS[0]);
            let paths = [
                (Net::SiteA, format!("dev {device}")),
                (Net::Lan, format!("dev {LAN}")),
                (Net::BehindLan, format!("via {router}")),
            ];
            let routes = paths.iter().flat_map(|(net, path)| {
                let route =
                    |host, mtu| format!("route add {} {path} mtu {mtu}", net.host(family, host));
                [route(HOSTS[1], "1300"), route(HOSTS[2], "lock 1350")]
            });
            routes.collect()
        },
        ..USUAL
    });
}

#[test]
fn narrow_path_to_the_peers() {
    assert_gateways_agree(&Setup {
        seed: 6,
        routing: |family, _| {
            let (endpoints, router) = (
                Net::Endpoints.prefix(family),
                Net::Wan.host(family, ROUTERS[1]),
            );
            vec![format!("route add {endpoints} via {router} mtu 1400")]
        },
        fast_percent: [10, 15],
        ..USUAL
    });
}

#[test]
fn vlans() {
    assert_gateways_agree(&Setup {
        seed: 12,
        layout: Layout::Vlans,
        ..USUAL
    });
}

#[test]
fn one_bridge_for_both_ports() {
    assert_gateways_agree(&Setup {
        seed: 19,
        layout: Layout::OneBridge,
        inputs: 1000,
        ..USUAL
    });
}

#[test]
fn vlan_aware_bridge_on_bonds_into_a_full_tunnel() {
    assert_gateways_agree(&Setup {
        seed: 20,
        layout: Layout::VlanAwareBridge,
        is_full_tunnel: true,
        from_ports_to: &[Net::Internet, Net::Internet, Net::SiteB],
        inputs: 1000,
        ..USUAL
    });
}

#[test]
fn bridges_under_br_netfilter_with_firewall_and_nat() {
    assert_gateways_agree(&Setup {
        seed: 21,
        layout: Layout::Bridges,
        settings: &[("bridge/bridge-nf-call-iptables", "1")],
        firewall: Firewall::Fixed(&[
            &[],
            &[stateful_firewall],
            &[stateful_firewall, masquerade, port_forwards],
        ]),
        inputs: 1500,
        flow_percent: 50,
        ..USUAL
    });
}

#[test]
fn strict_reverse_path_filter() {
    assert_gateways_agree(&Setup {
        seed: 7,
        settings: &[("ipv4/conf/all/rp_filter", "1")],
        ..USUAL
    });
}

#[test]
fn loose_reverse_path_filter() {
    assert_gateways_agree(&Setup {
        seed: 8,
        settings: &[("ipv4/conf/all/rp_filter", "2")],
        ..USUAL
    });
}

#[test]
fn ipv4_forwarding_off() {
    assert_gateways_agree(&Setup {
        seed: 9,
        settings: &[("ipv4/ip_forward", "0")],
        fast_percent: [7, 7],
        ..USUAL
    });
}

#[test]
fn ipv6_forwarding_off() {
    assert_gateways_agree(&Setup {
        seed: 10,
        settings: &[("ipv6/conf/all/forwarding", "0")],
        fast_percent: [7, 7],
        ..USUAL
    });
}

#[test]
fn firewall_and_nat_that_come_and_go() {
    assert_gateways_agree(&Setup {
        seed: 13,
        firewall: Firewall::Fixed(&[
            &[],
            &[stateful_firewall],
            &[stateful_firewall, masquerade, port_forwards],
            &[stateful_firewall, masquerade, port_forwards, bans],
            &[],
            &[bans],
            &[masquerade, port_forwards],
            &[],
        ]),
        flow_percent: 50,
        // The bans must see every outer packet, and two of the five rule sets have them.
        offloaded_percent: [3, 5],
        ..USUAL
    });
}

#[test]
fn redirected_listen_port() {
    assert_gateways_agree(&Setup {
        seed: 14,
        firewall: Firewall::Fixed(&[
            &[redirect],
            &[redirect, stateful_firewall],
            &[redirect, stateful_firewall, masquerade, bans],
            &[redirect, port_forwards],
        ]),
        flow_percent: 50,
        endpoint_port: rules::REDIRECTED_PORT,
        ..USUAL
    });
}

/// Unrelated packets would clash under these rules' NAT, so all inputs belong to flows.
fn random_rules(seed: u64, tool: Tool, is_stateful: bool) -> Setup {
    let other_seed = std::env::var("TIGHTWIRE_DIFFERENTIAL_SEED").map(|it| it.parse().unwrap());
    Setup {
        seed: other_seed.unwrap_or(seed),
        firewall: Firewall::Random { tool, is_stateful },
        inputs: 1200,
        flow_percent: 100,
        ..USUAL
    }
}

#[test]
fn random_nftables_rules() {
    assert_gateways_agree(&random_rules(15, Tool::Nftables, true));
}

#[test]
fn random_iptables_nft_rules() {
    assert_gateways_agree(&random_rules(16, Tool::IptablesNft, true));
}

#[test]
fn random_legacy_iptables_rules() {
    assert_gateways_agree(&random_rules(17, Tool::IptablesLegacy, true));
}

#[test]
fn random_stateless_rules() {
    assert_gateways_agree(&random_rules(18, Tool::Nftables, false));
}

use tightwire_engine::{ArenaId, PortId};

use super::*;
use crate::netlink::{LOCAL_TABLE, MAIN_TABLE, Neighbour, Rule};
use crate::routing::Limits;

const LAN: u32 = 2;
const NO_PORT: u32 = 3;
const TUNNEL: u32 = 4;

fn route(table: u32, prefix: &str, index: u32, gateway: &str) -> Route {
    let gateway = gateway.parse().ok();
    Route::new(
        table,
        prefix.parse().unwrap(),
        0,
        Via::Device { index, gateway },
    )
}

fn rule(selector: Selector, table: u32) -> Rule {
    Rule {
        priority: None,
        ipv4: true,
        selector,
        table: Some(table),
        suppress_prefix_len: None,
        is_ours: false,
    }
}

/// A router on 192.0.2.0/24, whose neighbours .10 and .254 are resolved.
fn host() -> View {
    let neighbour = |address: &str| {
        let (device, address) = (LAN, address.parse().unwrap());
        let (mac, is_stale) = ([2; 6], false);
        (NeighbourId { device, address }, Neighbour { mac, is_stale })
    };
    View {
        routes: vec![
            Route::new(LOCAL_TABLE, "192.0.2.1/32".parse().unwrap(), 0, Via::Local),
            route(MAIN_TABLE, "0.0.0.0/0", LAN, "192.0.2.254"),
            route(MAIN_TABLE, "192.0.2.0/24", LAN, ""),
            route(MAIN_TABLE, "198.51.100.0/24", TUNNEL, ""),
        ],
        rules: vec![
            rule(Selector::All, LOCAL_TABLE),
            rule(Selector::All, MAIN_TABLE),
        ],
        neighbours: ["192.0.2.10", "192.0.2.254"].map(neighbour).into(),
        ..View::default()
    }
}

/// The next hop's address, or else the kind of target.
fn target(view: &View, address: &str) -> String {
    let limits = Limits { mtu: 1500, ttl: 64 };
    let exit = Exit {
        device: LAN,
        port: PortId(0),
        arena: ArenaId::KERNEL,
        mac: [4; 6],
        ipv4: limits,
        ipv6: limits,
    };
    let (table, neighbours) = next_hops(view, &[exit], &[TUNNEL]);
    match table.targets.lookup(address.parse().unwrap()) {
        Some(&Target::Hop(hop)) => neighbours[hop as usize].address.to_string(),
        other => format!("{:?}", other.unwrap_or(&Target::Kernel)),
    }
}

#[test]
fn plain_routes_lead_to_their_neighbours() {
    let view = host();
    assert_eq!(target(&view, "192.0.2.10"), "192.0.2.10");
    assert_eq!(target(&view, "192.0.2.11"), "Kernel");
    assert_eq!(target(&view, "192.0.2.1"), "Local");
    assert_eq!(target(&view, "203.0.113.1"), "192.0.2.254");
    assert_eq!(target(&view, "198.51.100.7"), "Tunnel(TunnelId(0))");
    assert_eq!(target(&view, "2001:db8::1"), "Kernel");
}

#[test]
fn a_neighbour_counts_only_where_its_route_wins() {
    let mut view = host();
    view.routes
        .push(route(MAIN_TABLE, "192.0.2.8/29", NO_PORT, ""));
    assert_eq!(target(&view, "192.0.2.10"), "Kernel");
    view.routes
        .push(route(MAIN_TABLE, "192.0.2.10/31", LAN, "192.0.2.254"));
    assert_eq!(target(&view, "192.0.2.10"), "192.0.2.254");
}

#[test]
fn the_lowest_metric_wins_unless_it_is_in_doubt() {
    let rival = route(MAIN_TABLE, "0.0.0.0/0", LAN, "192.0.2.10");
    let cases = [
        (5, false, "192.0.2.254"),
        (0, false, "Kernel"),
        (5, true, "Kernel"),
    ];
    for (metric, is_conditional, expected) in cases {
        let mut view = host();
        view.routes.insert(
            0,
            Route {
                metric,
                is_conditional,
                ..rival
            },
        );
        assert_eq!(target(&view, "203.0.113.1"), expected);
    }
}

#[test]
fn a_full_tunnel_takes_only_the_default_route() {
    let mut view = host();
    view.routes.push(route(51820, "0.0.0.0/0", TUNNEL, ""));
    let suppress = Rule {
        suppress_prefix_len: Some(0),
        ..rule(Selector::All, MAIN_TABLE)
    };
    view.rules
        .splice(1..1, [suppress, rule(Selector::NotMark(51820), 51820)]);
    assert_eq!(target(&view, "192.0.2.10"), "192.0.2.10");
    assert_eq!(target(&view, "203.0.113.1"), "Tunnel(TunnelId(0))");
}

#[test]
fn a_rule_that_is_not_modelled_leaves_its_prefix_to_linux() {
    let mut view = host();
    view.rules.insert(1, rule(Selector::MarkedOrLocal, 7));
    assert_eq!(target(&view, "192.0.2.10"), "192.0.2.10");
    view.rules.insert(
        1,
        rule(Selector::Within("192.0.2.0/25".parse().unwrap()), 7),
    );
    assert_eq!(target(&view, "192.0.2.10"), "Kernel");
    assert_eq!(target(&view, "192.0.2.1"), "Local");
    assert_eq!(target(&view, "203.0.113.1"), "192.0.2.254");
    view.rules.insert(
        1,
        Rule {
            table: None,
            ..rule(Selector::All, 0)
        },
    );
    assert_eq!(target(&view, "203.0.113.1"), "Kernel");
}

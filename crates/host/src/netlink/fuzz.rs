//! Fuzz target: routes, rules, links, addresses and neighbours.

use std::net::Ipv6Addr;

use netlink_packet_core::NetlinkDeserializable;
use netlink_packet_route::RouteNetlinkMessage::{NewAddress, NewLink, NewNeighbour};
use netlink_packet_route::RouteNetlinkMessage::{NewRoute, NewRule};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{InfoData, InfoKind, InfoVlan};
use netlink_packet_route::link::{LinkAttribute, LinkInfo, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use netlink_packet_route::route::{RouteNextHop, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use tightwire_fuzz::fuzz;

use super::*;

pub(crate) fn deserialize<M: NetlinkDeserializable>(bytes: &[u8]) -> Option<M> {
    connection::decode(bytes).ok()?
}

fn samples() -> [Vec<u8>; 6] {
    let (ip, inet6) = (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1), family(false));
    let mut hop = RouteNextHop::default();
    hop.attributes = vec![RouteAttribute::Gateway(ip.into())];
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.kind) = (inet6, RouteType::Unicast);
    route.attributes = vec![
        RouteAttribute::Destination(ip.into()),
        RouteAttribute::Oif(2),
        RouteAttribute::Metrics(vec![RouteMetric::Mtu(1400), RouteMetric::Hoplimit(9)]),
        RouteAttribute::MultiPath(vec![hop, RouteNextHop::default()]),
    ];
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (inet6, RuleAction::ToTable);
    rule.attributes = vec![
        RuleAttribute::Destination(ip.into()),
        RuleAttribute::Iifname("lan0".into()),
        RuleAttribute::FwMark(0),
        RuleAttribute::SuppressPrefixLen(0),
    ];
    let mut link = LinkMessage::default();
    let vlan = LinkInfo::Data(InfoData::Vlan(vec![InfoVlan::Id(7)]));
    link.attributes = vec![
        LinkAttribute::IfName("lan0.7".into()),
        LinkAttribute::Address(vec![2; 6]),
        LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Vlan), vlan]),
    ];
    let mut address = AddressMessage::default();
    address.header.family = inet6;
    address.attributes = vec![AddressAttribute::Address(ip.into())];
    let mut neighbour = NeighbourMessage::default();
    neighbour.header.family = inet6;
    neighbour.attributes = vec![
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)),
        NeighbourAttribute::LinkLayerAddress(vec![2; 6]),
    ];
    let mut learnt = NeighbourMessage::default();
    learnt.header.family = AddressFamily::Bridge;
    learnt.attributes = vec![
        NeighbourAttribute::LinkLayerAddress(vec![2; 6]),
        NeighbourAttribute::Controller(3),
        NeighbourAttribute::Vlan(7),
    ];
    let messages = [
        NewNeighbour(learnt),
        NewRoute(route),
        NewRule(rule),
        NewLink(link),
        NewAddress(address),
        NewNeighbour(neighbour),
    ];
    messages.map(|message| connection::serialize(message, 0, 0))
}

#[test]
fn route_messages() {
    fuzz(20_000, &samples(), |input| match deserialize(input) {
        Some(NewRoute(message)) => Route::read(message).is_some_and(|route| {
            if let Via::Multipath(members) = route.via {
                assert!(members.is_sorted() && members.iter().all(|it| it.weight > 0));
            }
            true
        }),
        Some(NewRule(message)) => Rule::read(message)
            .inspect(|rule| assert_ne!(rule.selector, Selector::NotMark(0)))
            .is_some(),
        Some(NewLink(message)) => {
            assert_ne!(Link::from(message).kind, LinkKind::Vlan(Some(0)));
            true
        }
        Some(NewAddress(message)) => Address::read(message).is_some(),
        Some(NewNeighbour(message)) => {
            FdbEntry::read(&message).is_some() || Neighbour::read(message).is_some()
        }
        _ => false,
    });
}

//! Checks the routes that the tunnels would install, for conflicts and routing loops.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::peers::label;
use crate::draft::{PeerDraft, Placed, TunnelDraft};
use crate::error::Warnings;
use crate::model::MAIN_TABLE;
use crate::source::Place;
use crate::{Endpoint, Error, Format, Table, limits};

/// `default`, `main` and `local`, which every packet consults whatever its mark.
const SYSTEM_TABLES: RangeInclusive<u32> = 253..=255;

#[derive(Default)]
pub(super) struct Routes<'a> {
    /// The value says whether the route's tunnel is `multipath`.
    by_table: HashMap<(u32, IpNet), Placed<'a, bool>>,
    /// Default routes under `table = "auto"`, whose rules claim every packet without their mark.
    full_tunnels: HashMap<IpNet, Place<'a>>,
}

impl<'a> Routes<'a> {
    /// The routes of the last tunnel are not recorded, since no tunnel has a prefix twice.
    pub(super) fn add(
        &mut self,
        tunnel: &TunnelDraft<'a>,
        is_last: bool,
        warnings: &mut Warnings,
    ) -> Result<(), Error> {
        if tunnel.table != Table::Off && !is_last {
            self.by_table.reserve(tunnel.prefix_count());
        }
        for &prefix in tunnel.peers.iter().flat_map(|peer| &peer.allowed_ips) {
            let mark = fwmark(tunnel).map(|mark| mark.value);
            let Some(table) = tunnel.table.for_prefix(prefix.value, mark) else {
                return Ok(());
            };
            let claim = prefix.place.holding(tunnel.is_multipath());
            let earlier = match is_last {
                true => self.by_table.get(&(table, prefix.value)).copied(),
                false => self.by_table.insert((table, prefix.value), claim),
            };
            if claim.value && earlier.is_some_and(|it| it.value) {
                continue;
            }
            if tunnel.table.is_full_tunnel(prefix.value) {
                self.add_full_tunnel(tunnel, prefix)?;
            }
            if let Some(Placed { place: first, .. }) = earlier {
                let table = match table {
                    MAIN_TABLE => "the main table".to_owned(),
                    number => format!("table {number}"),
                };
                return Err(Error::new(
                    format!(
                        "{} is already routed in {table} by the tunnel at {first}",
                        prefix.value
                    ),
                    tunnel.wording(
                        "remove it from one tunnel, give that one another `table` or \"off\", \
                         or set multipath = true in both to share it",
                        "remove it from one tunnel, or give that one another Table, or Table = off",
                    ),
                )
                .at(prefix.place));
            }
        }
        check_endpoints(tunnel, warnings)
    }

    fn add_full_tunnel(
        &mut self,
        tunnel: &TunnelDraft<'a>,
        default: Placed<'a, IpNet>,
    ) -> Result<(), Error> {
        if let Some(first) = self.full_tunnels.insert(default.value, default.place) {
            return Err(Error::new(
                format!(
                    "the tunnel at {first} already takes {} under {}",
                    default.value,
                    tunnel.wording(r#"table = "auto""#, "Table = auto")
                ),
                format!(
                    "give one of them a {} number, and choose between them with `ip rule`{}",
                    tunnel.wording("`table`", "Table"),
                    tunnel.wording("; or give both multipath = true and one `fwmark`", "")
                ),
            )
            .at(default.place));
        }
        match fwmark(tunnel) {
            Some(mark) if SYSTEM_TABLES.contains(&mark.value) => Err(Error::new(
                format!(
                    "{} {} would put {} into one of Linux's own routing tables",
                    tunnel.wording("fwmark", "FwMark"),
                    mark.value,
                    default.value
                ),
                "choose a mark other than 253, 254 and 255",
            )
            .at(mark.place)),
            _ => Ok(()),
        }
    }
}

fn fwmark<'a>(tunnel: &TunnelDraft<'a>) -> Option<Placed<'a, u32>> {
    tunnel.fwmark.filter(|mark| mark.value != 0)
}

/// Finds routing loops. A route in the main table that covers an endpoint sends the tunnel's outer
/// packets back into the tunnel. That works only if they go to another peer that is reachable.
///
/// A narrower route or a rule can prevent the loop, but the file shows neither. So the loop is only
/// a warning if there is a fwmark or an up hook, or in a `.conf`, since wg-quick accepts it.
fn check_endpoints(tunnel: &TunnelDraft<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    let shortest_in_main = match tunnel.table {
        Table::Auto => 1,
        Table::Number(MAIN_TABLE) => 0,
        Table::Number(_) | Table::Off => return Ok(()),
    };
    if tunnel.peers.iter().all(|it| endpoint_address(it).is_none()) {
        return Ok(());
    }
    let mut routes = HashMap::new();
    for peer in &tunnel.peers {
        let prefixes = peer.allowed_ips.iter();
        let in_main = prefixes.filter(|prefix| prefix.value.prefix_len() >= shortest_in_main);
        routes.extend(in_main.map(|prefix| (prefix.value, (prefix, peer))));
    }
    let lengths: BTreeSet<_> = routes.keys().map(IpNet::prefix_len).collect();
    // The prefix that covers a peer's endpoint, and the peer that has this prefix.
    let route_to = |peer: &PeerDraft<'_>| {
        let address = endpoint_address(peer)?.value;
        let route = |&length| routes.get(&IpNet::new(address, length).ok()?.trunc());
        lengths.iter().rev().find_map(route).copied()
    };

    let is_conf = tunnel.source.format() == Format::WgQuick;
    let may_be_intended = fwmark(tunnel).is_some() || tunnel.hooks.has_up_hook() || is_conf;

    for peer in &tunnel.peers {
        let Some((endpoint, first)) = endpoint_address(peer).zip(route_to(peer)) else {
            continue;
        };
        let mut chain = std::iter::successors(Some(first), |&(_, peer)| route_to(peer));
        if chain.nth(limits::NESTED_PEERS).is_none() {
            continue;
        }
        let (address, endpoint_place) = (endpoint.value, endpoint.place);
        let (prefix, place) = (first.0.value, first.0.place);
        let problem = |cure: &str| {
            let cause = format!(
                "{prefix} covers {address}, the endpoint of {} at {endpoint_place}, \
                 so the tunnel's own packets would loop back into it",
                label(peer)
            );
            Error::new(cause, cure).at(place)
        };
        if !may_be_intended {
            return Err(problem(
                "leave the endpoint out of `allowed_ips`; or keep it outside the tunnel \
                 with a narrower route or an `ip rule`, and set `fwmark` to say so",
            ));
        }
        warnings.add(|| problem("make sure that a narrower route or an `ip rule` prevents that"));
    }
    Ok(())
}

pub(super) fn endpoint_address<'a>(peer: &PeerDraft<'a>) -> Option<Placed<'a, IpAddr>> {
    let endpoint = peer.endpoint.as_ref()?;
    match endpoint.value {
        Endpoint::Address(address) => Some(endpoint.place.holding(address.ip())),
        Endpoint::Name { .. } => None,
    }
}

//! Chooses a new peer's addresses, and refuses those that are taken.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::Failure;
use crate::api::status::{Peer, is_host};
use crate::text::escape;

#[derive(Debug)]
pub struct Assignment {
    /// The peer's own addresses in the tunnel.
    pub addresses: Vec<IpNet>,
    /// Those addresses, and the networks behind the peer.
    pub allowed_ips: Vec<IpNet>,
}

/// `own` has the tunnel's addresses, whose prefixes are the pools. A family in which nothing is
/// `wanted` gets the first free address that is not `reserved`.
pub fn assign(
    own: &[IpNet],
    others: &[Peer],
    reserved: &[IpNet],
    wanted: &[IpAddr],
    behind: &[IpNet],
) -> Result<Assignment, Failure> {
    let wanted = wanted.iter().map(|&address| IpNet::from(address));
    let is_in_pool = |net: &IpNet| is_host(net) && own.iter().any(|pool| pool.contains(net));
    let (in_pool, behind): (Vec<_>, Vec<_>) = behind.iter().map(IpNet::trunc).partition(is_in_pool);
    let mut addresses = Vec::from_iter(wanted.chain(in_pool));
    for net in addresses.iter().chain(&behind) {
        refuse_taken(*net, own, others)?;
    }
    for is_ipv4 in [true, false] {
        let is_of_family = |net: &&IpNet| net.addr().is_ipv4() == is_ipv4;
        let mut pools = own
            .iter()
            .filter(is_of_family)
            .filter(|it| !is_host(it))
            .peekable();
        let Some(&&first) = pools
            .peek()
            .filter(|_| !addresses.iter().any(|it| is_of_family(&it)))
        else {
            continue;
        };
        let free = pools.find_map(|&pool| first_free(pool, own, others, reserved));
        addresses.push(free.ok_or_else(|| {
            Failure::new(
                format_args!("{} has no free address", first.trunc()),
                "widen the prefix of the tunnel's `address`, or choose one with --address",
            )
        })?);
    }
    let addresses = distinct(addresses);
    let allowed_ips = distinct([&addresses[..], &behind].concat());
    if allowed_ips.is_empty() {
        return Err(Failure::new(
            "the tunnel has no network from which the peer could get an address",
            "give the tunnel an `address` such as 10.8.0.1/24, or use --address or --allowed-ips",
        ));
    }
    Ok(Assignment {
        addresses,
        allowed_ips,
    })
}

fn distinct(mut prefixes: Vec<IpNet>) -> Vec<IpNet> {
    prefixes.sort();
    prefixes.dedup();
    prefixes
}

/// A prefix that is wider than a pool, such as a default route, claims none of the pool's addresses.
fn claims(prefix: &IpNet, net: &IpNet, own: &[IpNet]) -> bool {
    let is_around = |pool: &IpNet| pool.contains(net) && prefix.prefix_len() < pool.prefix_len();
    prefix == net || prefix.contains(net) && prefix.prefix_len() > 0 && !own.iter().any(is_around)
}

fn refuse_taken(net: IpNet, own: &[IpNet], others: &[Peer]) -> Result<(), Failure> {
    if own.iter().any(|it| IpNet::from(it.addr()) == net) {
        let cause = format_args!("{} is the tunnel's own address", net.addr());
        return Err(Failure::new(cause, "choose another"));
    }
    for peer in others {
        if let Some(prefix) = peer.allowed_ips.iter().find(|it| claims(it, &net, own)) {
            return Err(Failure::new(
                format_args!("{net} is taken: peer {} has {prefix}", escape(peer.title())),
                "choose another, or remove that peer first",
            ));
        }
    }
    Ok(())
}

/// Skips whole prefixes, since a pool or a peer may have 2^64 addresses.
fn first_free(pool: IpNet, own: &[IpNet], others: &[Peer], reserved: &[IpNet]) -> Option<IpNet> {
    let prefixes = others.iter().flat_map(|peer| &peer.allowed_ips).copied();
    // A comment that has the whole pool is the example of a client's file.
    let reserved = reserved.iter().copied().filter(|it| !it.contains(&pool));
    let taken = prefixes
        .chain(reserved)
        .chain(own.iter().map(|it| it.addr().into()));
    let mut taken = Vec::from_iter(taken.filter(|it| pool.contains(it)).map(bounds));
    taken.sort_unstable();
    let (mut first, mut last) = bounds(pool);
    // The first address names the network, and IPv4's last is its broadcast, except between two hosts.
    if last - first > 1 {
        first += 1;
        last -= u128::from(pool.addr().is_ipv4());
    }
    for (start, end) in taken {
        if (start..=end).contains(&first) {
            first = end.checked_add(1)?;
        }
    }
    let address: IpAddr = match pool {
        _ if first > last => return None,
        IpNet::V4(_) => Ipv4Addr::from_bits(first as u32).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(first).into(),
    };
    Some(address.into())
}

fn bounds(net: IpNet) -> (u128, u128) {
    let number = |address| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    (number(net.network()), number(net.broadcast()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::list;

    fn assigned(own: &str, taken: &str, behind: &str) -> String {
        let nets =
            |text: &str| Vec::from_iter(text.split_whitespace().map(|it| it.parse().unwrap()));
        let other = Peer {
            name: Some("other".into()),
            allowed_ips: nets(taken),
            ..Peer::default()
        };
        match assign(&nets(own), &[other], &[], &[], &nets(behind)) {
            Ok(assignment) => list(assignment.allowed_ips),
            Err(failure) => failure.cause,
        }
    }

    #[test]
    fn each_family_gets_its_first_free_address() {
        for (own, taken, expected) in [
            ("10.0.0.1/24 fd00::1/64", "", "10.0.0.2/32, fd00::2/128"),
            (
                "10.0.0.9/24",
                "10.0.0.2/32 10.0.0.1/32 10.0.0.4/32",
                "10.0.0.3/32",
            ),
            ("10.0.0.1/24", "10.0.0.0/25 10.0.0.7/32", "10.0.0.128/32"),
            ("10.0.0.1/24", "0.0.0.0/0 10.0.0.0/8", "10.0.0.2/32"),
            ("fd00::1/64", "fd00::/65", "fd00::8000:0:0:0/128"),
            ("10.0.0.1/31", "", "10.0.0.0/32"),
            ("10.0.0.1/30 10.1.0.1/24", "10.0.0.2/32", "10.1.0.2/32"),
            (
                "10.0.0.1/30",
                "10.0.0.2/32",
                "10.0.0.0/30 has no free address",
            ),
            ("ffff::1/16", "ffff::/16", "ffff::/16 has no free address"),
        ] {
            assert_eq!(assigned(own, taken, ""), expected);
        }
    }

    #[test]
    fn a_reserved_address_is_given_only_on_request() {
        let [own, whole, reserved] =
            ["10.0.0.1/24", "10.0.0.0/24", "10.0.0.2/32"].map(|it| it.parse::<IpNet>().unwrap());
        let assigned = |wanted: &[IpAddr]| {
            list(
                assign(&[own], &[], &[whole, reserved], wanted, &[])
                    .unwrap()
                    .addresses,
            )
        };
        assert_eq!(assigned(&[]), "10.0.0.3/32");
        assert_eq!(assigned(&[reserved.addr()]), "10.0.0.2/32");
    }

    #[test]
    fn what_is_given_is_used_unless_it_is_taken() {
        let (own, taken) = ("10.0.0.1/24", "10.0.0.2/32 10.5.0.0/16 0.0.0.0/0");
        for (behind, expected) in [
            ("10.6.0.9/24", "10.0.0.3/32, 10.6.0.0/24"),
            ("10.0.0.7/32 10.0.0.7/32", "10.0.0.7/32"),
            ("10.0.0.1/32", "10.0.0.1 is the tunnel's own address"),
            (
                "10.0.0.2/32",
                "10.0.0.2/32 is taken: peer other has 10.0.0.2/32",
            ),
            (
                "10.5.1.0/24",
                "10.5.1.0/24 is taken: peer other has 10.5.0.0/16",
            ),
            ("0.0.0.0/0", "0.0.0.0/0 is taken: peer other has 0.0.0.0/0"),
        ] {
            assert_eq!(assigned(own, taken, behind), expected);
        }
        assert_eq!(assigned("10.0.0.1/32", "", "10.6.0.0/24"), "10.6.0.0/24");
        assert!(assigned("10.0.0.1/32", "", "").contains("no network"));
    }
}

//! Finds the largest echo request that passes through a tunnel and is answered.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tightwire_host::netlink::{Flow, Netlink};
use tightwire_host::provision;
use tightwire_sys::Context;

use super::echo::Echo;
use crate::Failure;
use crate::api::status::Status;

/// This size holds the headers of either family, and fits any link.
const SMALL: u16 = 64;
/// Each source that the peer does not allow costs a timeout.
const MAX_SOURCES: usize = 8;
/// The size above the result is tried in this many further bursts, to rule out mere loss.
const CONFIRMATIONS: usize = 2;

pub struct Path<'a> {
    pub tunnel: &'a Status,
    pub endpoint: Option<SocketAddr>,
    pub address: IpAddr,
    pub source: Option<IpAddr>,
    pub timeout: Duration,
}

impl Path<'_> {
    pub fn largest_packet(&self) -> Result<u16, Failure> {
        let (name, address) = (&self.tunnel.name, self.address);
        for source in self.sources()? {
            let mut echo = Echo::open(name, source, address)?;
            let mut passes = |size| echo.is_answered(size, self.timeout);
            if passes(SMALL) || passes(SMALL) {
                return Ok(search(self.tunnel.mtu, passes));
            }
        }
        Err(Failure::new(
            format_args!("{address} answers no echo request"),
            "try another address, or a `--source` that the peer allows",
        ))
    }

    /// The tunnel's own addresses come first. A tunnel between sites often has none, and the peer
    /// then allows the LAN's address, but hardly the one from which we reach its endpoint.
    fn sources(&self) -> Result<Vec<IpAddr>, Failure> {
        let (name, mut netlink) = (&self.tunnel.name, Netlink::open()?);
        let link = netlink
            .link_named(name)
            .to(format_args!("look for the device {name}"))?;
        let link = link.filter(provision::is_ours).ok_or_else(|| {
            Failure::new(
                format_args!("{name} runs in another network namespace"),
                "run ping there",
            )
        })?;
        if let Some(source) = self.source {
            return Ok(vec![source]);
        }
        let outer = self.endpoint.and_then(|destination| {
            let flow = Flow {
                source: None,
                source_port: self.tunnel.listen_port,
                destination,
                mark: self.tunnel.fwmark,
            };
            netlink.route_for(&flow)?.source
        });
        let mut addresses = netlink.addresses().to("list the host's addresses")?;
        addresses.retain(|it| {
            let is_link_local =
                matches!(it.net.addr(), IpAddr::V6(it) if it.is_unicast_link_local());
            it.net.addr().is_ipv4() == self.address.is_ipv4()
                && !(it.net.addr().is_loopback() || it.is_tentative || is_link_local)
        });
        addresses.sort_by_key(|it| (it.device != link.index, Some(it.net.addr()) == outer));
        Ok(addresses
            .iter()
            .map(|it| it.net.addr())
            .take(MAX_SOURCES)
            .collect())
    }
}

/// A binary search from [`SMALL`], which has passed. An answer is proof, but silence may be loss.
fn search(mtu: u16, mut passes: impl FnMut(u16) -> bool) -> u16 {
    let mut largest = SMALL;
    while largest < mtu && !passes(mtu) {
        let mut too_large = mtu;
        while too_large - largest > 1 {
            let middle = largest.midpoint(too_large);
            match passes(middle) {
                true => largest = middle,
                false => too_large = middle,
            }
        }
        if !(0..CONFIRMATIONS).any(|_| passes(too_large)) {
            return largest;
        }
        largest = too_large;
    }
    mtu
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_each_limit_whichever_attempt_is_lost() {
        for limit in SMALL..=1500 {
            for lost in 0..16 {
                let mut attempt = 0;
                let found = search(1420, |size| {
                    attempt += 1;
                    size <= limit && attempt != lost
                });
                assert_eq!(found, limit.min(1420), "attempt {lost} lost");
            }
        }
    }
}

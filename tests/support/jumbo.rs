//! A network with jumbo frames, and traffic for it.

use crate::checks::{assert_all_on_path, payload_for};
use crate::network::{Family, Host, LAN, Site, WAN};
use crate::rig::{Network, Setup, ip};
use crate::traffic::{Stream, Tally, pattern};
use crate::{Gateway, TIMEOUT, kernel_is_at_least, wait_for};

pub const JUMBO: u32 = 9000;
/// A tunnel's MTU on jumbo links.
pub const JUMBO_TUNNEL: usize = 8920;

pub fn has_multi_buffer() -> bool {
    kernel_is_at_least(6, 6, 11)
}

/// Sets both ends of a site's two links.
pub fn set_mtus(network: &Network, site: &Site, [lan, wan]: [u32; 2]) {
    let ends = [
        (site.gateway.link(LAN).unwrap(), lan),
        (site.host_link.clone(), lan),
        (site.gateway.link(WAN).unwrap(), wan),
        (network.router.link(site).unwrap(), wan),
    ];
    ends.iter()
        .for_each(|(end, mtu)| end.set_mtu(*mtu).unwrap());
    ends.iter()
        .for_each(|(end, _)| end.wait_until_usable().unwrap());
}

/// Gives jumbo MTUs to the links and the tunnel device of a site with stock WireGuard.
pub fn enable_jumbo_at(network: &Network, site: &Site) {
    set_mtus(network, site, [JUMBO; 2]);
    let near = network.near.host(Family::V4).address;
    let route = ip(&site.gateway, &format!("route get {near}"));
    let tunnel = route.split(' ').skip_while(|&word| word != "dev").nth(1);
    let tunnel = site.gateway.link(tunnel.unwrap()).unwrap();
    tunnel.set_mtu(JUMBO_TUNNEL as u32).unwrap();
}

pub fn enable_jumbo(network: &Network) {
    set_mtus(network, &network.near, [JUMBO; 2]);
    enable_jumbo_at(network, &network.far);
}

/// Waits, after a change of MTU, until a packet of `size` bytes takes the fast path each way.
pub fn wait_for_fast_packets(network: &Network, gateway: &Gateway, size: usize) {
    let pipes = [network.outbound(Family::V4), network.inbound(Family::V4)];
    let payload = pattern(0, payload_for(size, Family::V4));
    wait_for("long packets to be on the fast path", || {
        let (before, mut have_arrived) = (gateway.status()?.packets, true);
        // Some packets are lost while the sockets are rebound.
        for pipe in &pipes {
            pipe.send(payload)?;
            have_arrived &= pipe.receive(TIMEOUT / 100)?.as_deref() == Some(payload);
        }
        let fast = gateway.status()?.packets.since(before).fast;
        Ok((have_arrived && (fast.encrypted, fast.decrypted) == (1, 1)).then_some(()))
    })
    .unwrap();
    network.warm_up(gateway);
}

/// Sends datagrams of all lengths each way on `path`, enough to wrap around the rings.
#[track_caller]
pub fn assert_long_streams(path: Setup, gateway: &Gateway, first: &Host, second: &Host) {
    const DATAGRAMS: u64 = 700;
    let stream = Stream {
        flows: 64,
        // About half of what wireguard-go's socket holds.
        window: 6,
        lengths: 8..=payload_for(JUMBO_TUNNEL, Family::V6),
    };
    let intact = Tally {
        delivered: DATAGRAMS,
        ..Tally::default()
    };
    assert_all_on_path(path, gateway, 2 * DATAGRAMS, || {
        for (from, to) in [(first, second), (second, first)] {
            assert_eq!(
                stream.run(from, to, |sent| sent < DATAGRAMS).unwrap(),
                intact
            );
        }
    });
}

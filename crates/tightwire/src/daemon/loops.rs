//! Tells routing loops from tunnels within tunnels.
//!
//! A peer's endpoint may be routed into a tunnel, and its messages are then encrypted again for the
//! peer whose allowed IPs have that endpoint. That is a loop only if they never reach another device.

use tightwire_config::limits::NESTED_PEERS;
use tightwire_dataplane::Lanes;
use tightwire_protocol::PeerId;

use super::router::Router;
use super::tunnel::Tunnel;

/// Tells the lanes which peers are in a loop, if routes, endpoints or allowed IPs have changed.
pub fn follow(tunnels: &mut [Tunnel], router: &mut Router, lanes: &Lanes) {
    let changed = tunnels.iter_mut().map(|it| it.routes.take_nesting_change());
    if changed.filter(|&has_changed| has_changed).count() == 0 {
        return;
    }
    for place in 0..tunnels.len() {
        let tunnel = &tunnels[place];
        let verdict = |peer| (peer, is_loop(tunnels, tunnel, peer));
        let verdicts: Vec<_> = tunnel.routes.nested_peers().map(verdict).collect();
        for (peer, is_loop) in verdicts {
            tunnels[place].routes.set_loop(peer, is_loop, router, lanes);
        }
    }
}

fn is_loop(tunnels: &[Tunnel], own: &Tunnel, peer: PeerId) -> bool {
    let (mut tunnel, mut peer) = (own, peer);
    for _ in 0..=NESTED_PEERS {
        let Some((route, _)) = tunnel.routes.way(peer) else {
            return false;
        };
        let device = route.neighbour().map(|next| next.device);
        let Some(next) = tunnels.iter().find(|it| Some(it.identity.device) == device) else {
            return false;
        };
        match next.peers.find(route.flow().destination.ip()) {
            Some((_, carrier)) => (tunnel, peer) = (next, carrier),
            // Back in the peer's own tunnel with no peer to go to, the route is what is wrong.
            None => return next.identity.id == own.identity.id,
        }
    }
    true
}

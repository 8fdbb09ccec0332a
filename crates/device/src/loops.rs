//! Distinguishes routing loops from nested tunnels.
//!
//! A peer's endpoint may be routed into a tunnel. Its packets are then encrypted again for the peer
//! whose allowed IPs contain that endpoint. This is a loop only if they never leave the tunnels.

use tightwire_config::limits::NESTED_PEERS;
use tightwire_protocol::PeerId;

use crate::Device;

/// Marks the peers that are in a loop, if routes, endpoints or allowed IPs have changed. `devices`
/// are all those of the process, since a loop may pass through several.
pub fn detect_loops(devices: &mut [&mut Device]) {
    let changes = devices.iter_mut().map(|it| it.routes.take_nesting_change());
    if changes.filter(|&has_changed| has_changed).count() == 0 {
        return;
    }
    for index in 0..devices.len() {
        let verdict = |peer| (peer, is_loop(devices, devices[index], peer));
        let verdicts: Vec<_> = devices[index].routes.nested_peers().map(verdict).collect();
        let Device { routes, peers, .. } = devices[index];
        for (peer, is_loop) in verdicts {
            routes.set_loop(peers, peer, is_loop);
        }
    }
}

fn is_loop(devices: &[&mut Device], own: &Device, peer: PeerId) -> bool {
    let (mut device, mut peer) = (own, peer);
    for _ in 0..=NESTED_PEERS {
        let Some(route) = device.peers.get(peer).and_then(|it| it.route.as_ref()) else {
            return false;
        };
        let is_next = |it: &&&mut Device| Some(it.identity().ifindex) == route.ifindex();
        let Some(next) = devices.iter().find(is_next) else {
            return false;
        };
        match next.peers.find(route.destination()) {
            Some((_, outer_peer)) => (device, peer) = (next, outer_peer),
            // A route back into the peer's own tunnel is reported even if no peer matches there.
            None => return next.identity().id == own.identity().id,
        }
    }
    true
}

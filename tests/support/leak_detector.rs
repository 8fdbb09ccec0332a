//! Detects plaintext on the WAN.

use crate::network::Family;
use crate::rig::{Network, ip};
use crate::traffic::{Pipe, Tap};
use crate::wait_until;

const SECRET: &[u8] = b"for the far site's eyes only";

/// Sends the secret from the host and from the gateway itself, and counts it on the WAN.
pub struct LeakDetector {
    senders: Vec<Pipe>,
    /// Plain traffic from the gateway to the router.
    markers: [Pipe; 2],
    wan: Tap,
}

impl LeakDetector {
    pub fn new(network: &Network) -> Self {
        let open = |from, to| Pipe::open(&from, &to).unwrap();
        let (near, far) = (&network.near, &network.far);
        let senders = Family::BOTH.into_iter().flat_map(|family| {
            [near.host(family), near.outside(family)].map(|from| open(from, far.host(family)))
        });
        let markers = Family::BOTH
            .map(|family| open(near.outside(family), network.router.host(near, family)));
        Self {
            senders: senders.collect(),
            markers,
            wan: network.wan_tap(),
        }
    }

    /// The number of datagrams that [`Self::send`] sends.
    pub fn flows(&self) -> usize {
        self.senders.len()
    }

    pub fn send(&self) {
        for pipe in &self.senders {
            // Where the guard holds, the gateway's own sockets are told "unreachable".
            let _ = pipe.send(SECRET);
        }
    }

    /// Sends the secret, and checks that none has crossed the WAN since the last check.
    #[track_caller]
    pub fn assert_no_leak(&self, network: &Network, when: &str) {
        self.send();
        assert_eq!(self.leaked(network).len(), 0, "{when}");
    }

    /// The frames with the secret that have crossed the WAN since the last call.
    pub fn leaked(&self, network: &Network) -> Vec<Vec<u8>> {
        // These markers follow the secrets through each link, so no secret is still in flight.
        for (family, marker) in Family::BOTH.into_iter().zip(&self.markers) {
            let (host, gateway) = (network.near.host(family), network.near.outside(family));
            Pipe::open(&host, &gateway)
                .unwrap()
                .carry(b"marker")
                .unwrap();
            marker.carry(b"marker").unwrap();
        }
        let has_secret = |frame: &Vec<u8>| frame.windows(SECRET.len()).any(|part| part == SECRET);
        let frames = self.wan.drain().unwrap();
        frames.into_iter().filter(has_secret).collect()
    }
}

/// The kernel marks a TUN device's routes `linkdown` up to a second after its process has exited.
pub fn wait_for_no_carrier(network: &Network) {
    wait_until("the tunnel's routes to be marked", || {
        ip(&network.near.gateway, "route").contains("linkdown")
    });
}
